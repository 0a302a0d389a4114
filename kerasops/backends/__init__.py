"""One module per framework calls kernels by name and attaches gradients. None knows a kernel."""

import keras

from kerasops.backends.base import Backend


def _choose() -> Backend:
    # Keras imports JAX on other backends too, so what is imported says nothing.
    name = keras.backend.backend()
    if name == "torch":
        from kerasops.backends.torch import TorchBackend

        return TorchBackend()
    if name == "tensorflow":
        from kerasops.backends.tensorflow import TensorFlowBackend

        return TensorFlowBackend()
    if name == "jax":
        from kerasops.backends.jax import JaxBackend

        return JaxBackend()
    return Backend()


backend = _choose()
