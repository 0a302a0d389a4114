"""What an op that is a whole algorithm needs of a framework: matmuls and loops."""

import keras

from kerasops.backends.primitives.base import Primitives


def _choose() -> Primitives:
    name = keras.backend.backend()
    if name == "torch":
        from kerasops.backends.primitives.torch import TorchPrimitives

        return TorchPrimitives()
    if name == "tensorflow":
        from kerasops.backends.primitives.tensorflow import TensorFlowPrimitives

        return TensorFlowPrimitives()
    if name == "jax":
        from kerasops.backends.primitives.jax import JaxPrimitives

        return JaxPrimitives()
    return Primitives()


primitives = _choose()
