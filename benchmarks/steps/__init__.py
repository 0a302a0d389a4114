"""Whole `model.fit` steps. Each workload is a dataclass, whose fields are its options."""

from typing import Any, ClassVar, Protocol

import keras


class Workload(Protocol):
    policy: ClassVar[str]

    def data(self) -> tuple[Any, Any]:
        """One batch of inputs and targets, on the device."""

    def model(self, stock: bool) -> tuple[keras.Model, dict[str, Any]]:
        """With kerasops or without, and the arguments of its `compile`."""
