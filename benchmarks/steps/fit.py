"""The time and the memory of a `fit` step, on one batch that stays on the device."""

import itertools
import math
import statistics
import sys
import time
from typing import Any

import keras
import numpy as np

from benchmarks.interfaces import BACKEND, peak_bytes_above
from benchmarks.jobs import Input
from benchmarks.steps import Workload

EPOCHS = 3
WARM_UP_STEPS = 2  # The optimizer's first step may differ from the rest.
framework = sys.modules[BACKEND]


class Fit:
    """A model that is built, compiled and warmed up."""

    def __init__(self, workload: Workload, stock: bool, jit_compile: bool | str = "auto") -> None:
        keras.config.set_dtype_policy(workload.policy)
        keras.utils.set_random_seed(0)
        self.batch = workload.data()
        self.model, arguments = workload.model(stock)
        self.model.compile(**arguments, jit_compile=jit_compile)
        self.dataset = self._bypass_tf_data() if BACKEND == "tensorflow" else None
        earlier_programs = _jax_programs()
        self.first_loss = self._fit(1, 1)[0]
        self.programs = [program for program in _jax_programs() if program not in earlier_programs]
        self._fit(1, WARM_UP_STEPS)

    def seconds_per_step(self, seconds: float) -> float:
        """The median of epochs that last about `seconds` in all. Only their ends wait."""
        steps = WARM_UP_STEPS
        while (rough := self._epoch_seconds(1, steps)[0]) < seconds / 25:
            steps *= 4
        steps = math.ceil(steps * seconds / EPOCHS / rough)
        return statistics.median(self._epoch_seconds(EPOCHS, steps)) / steps

    def peak_bytes(self) -> int:
        """With the weights, the optimizer's state and the batch."""
        held = [
            *self.model.weights,
            *self.model.optimizer.variables,
            *keras.tree.flatten(self.batch),
        ]
        sizes = [Input(tuple(x.shape), keras.backend.standardize_dtype(x.dtype)) for x in held]
        return sum(size.bytes for size in sizes) + self._transient_bytes()

    def _transient_bytes(self) -> int:
        if BACKEND == "jax":  # Its allocator's peak cannot be reset, and includes the autotuner's.
            plans = [program.get_compiled_memory_stats() for program in self.programs]
            return max(
                plan.temp_size_in_bytes + plan.output_size_in_bytes - plan.alias_size_in_bytes
                for plan in plans
            )
        if BACKEND == "torch":
            self.model.zero_grad()
        return peak_bytes_above(lambda: self._fit(1, 1))

    def _epoch_seconds(self, epochs: int, steps: int) -> list[float]:
        times: list[float] = []

        def note(epoch: int, logs: dict[str, Any]) -> None:
            times.append(time.perf_counter())

        self._fit(epochs, steps, keras.callbacks.LambdaCallback(note, note))
        return list(np.diff(times)[::2])

    def _fit(self, epochs: int, steps: int, *callbacks: Any) -> list[float]:
        """Each epoch's loss. Reading it raises the error of a failed step, which `fit` hides."""
        batches = self.dataset or (self.batch for _ in itertools.count())
        options = {"verbose": 0, "shuffle": False, "callbacks": list(callbacks)}
        run = self.model.fit(batches, epochs=epochs, steps_per_epoch=steps, **options)
        return list(map(float, run.history["loss"]))

    def _bypass_tf_data(self) -> Any:
        """`tf.data` would bring each batch from the host, where TensorFlow also keeps int32."""
        self.batch = keras.tree.map_structure(
            lambda x: framework.cast(x, "int64") if x.dtype == "int32" else x, self.batch
        )
        self.model.make_train_function()
        step, batches = self.model.train_function, itertools.repeat(self.batch)
        self.model.train_function = lambda _: step(batches)
        return framework.data.Dataset.from_tensors(self.batch).repeat()  # For its shapes.


def _jax_programs() -> list[Any]:
    return framework.devices()[0].client.live_executables() if BACKEND == "jax" else []
