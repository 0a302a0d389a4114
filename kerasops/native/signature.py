"""A kernel's signature, as its library describes it, and the outputs that follow from it."""

from __future__ import annotations

import json
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

# A size is an int, or a framework's stand-in for one that supports + and //.
Shape = Sequence[Any]


class Dim(NamedTuple):
    name: str  # Empty for a fixed size.
    group: bool
    number: int  # The fixed size, or what the named size is divided by, rounding up.


class TensorSpec(NamedTuple):
    type: str
    dims: tuple[Dim, ...]
    overwrites: str | None


@dataclass(frozen=True)
class Signature:
    name: str
    inputs: dict[str, TensorSpec]
    outputs: dict[str, TensorSpec]
    integer_options: dict[str, bool]
    workspace_bytes: int
    waits_for_device: bool
    on_host: bool

    @classmethod
    def from_json(cls, text: str) -> Signature:
        fields = json.loads(text)
        for side in ("inputs", "outputs"):
            fields[side] = {
                name: TensorSpec(type_, tuple(Dim(*dim) for dim in dims), overwrites)
                for name, type_, dims, overwrites in fields[side]
            }
        return cls(integer_options=dict(fields.pop("options")), **fields)

    def axes(self, ranks: Mapping[str, int], axis: int) -> dict[str, tuple[str, range]]:
        """For each size name: the first input that has it, and the axes that it stands for."""
        found: dict[str, tuple[str, range]] = {}
        for name, spec in self.inputs.items():
            if name not in ranks:
                continue
            open_groups = [dim for dim in spec.dims if dim.group and dim.name not in found]
            widths = [
                len(found[dim.name][1]) if dim.name in found else int(not dim.group)
                for dim in spec.dims
            ]
            spare, at = ranks[name] - sum(widths), 0
            for dim, width in zip(spec.dims, widths, strict=True):
                if dim in open_groups:
                    width = spare if dim == open_groups[-1] else axis - at
                    spare -= width
                found.setdefault(dim.name, (name, range(at, at + width)))
                at += width
        return found

    def output_types(self, inputs: Mapping[str, str], outputs: Iterable[str]) -> list[str]:
        """From the inputs' types."""
        shared = {self.inputs[name].type: dtype for name, dtype in inputs.items()}
        return [shared.get(self.outputs[name].type, self.outputs[name].type) for name in outputs]

    def infer(
        self, inputs: Mapping[str, tuple[str, Shape]], outputs: Sequence[str], axis: int
    ) -> list[tuple[str, Shape]]:
        """The outputs' types and shapes, from the inputs'. The kernel checks that those agree."""
        axes = self.axes({name: len(shape) for name, (_, shape) in inputs.items()}, axis)
        types = self.output_types({name: dtype for name, (dtype, _) in inputs.items()}, outputs)

        def sizes(dim: Dim) -> Shape:
            if not dim.name:
                return [dim.number]
            source, indices = axes[dim.name]
            whole = [inputs[source][1][index] for index in indices]
            return whole if dim.number == 1 else [(n + dim.number - 1) // dim.number for n in whole]

        return [
            (dtype, [n for dim in self.outputs[name].dims for n in sizes(dim)])
            for name, dtype in zip(outputs, types, strict=True)
        ]

    def splits(
        self, inputs: Mapping[str, Shape], outputs: Iterable[str], axis: int
    ) -> tuple[list[list[str | None]], list[list[str | None]]]:
        """For each axis of the inputs and of the outputs: a name if the work may be split there."""
        axes = self.axes({name: len(shape) for name, shape in inputs.items()}, axis)

        def along(spec: TensorSpec, shape: Shape | None = None) -> list[str | None]:
            names: list[str | None] = []
            for dim in spec.dims:
                source, indices = axes[dim.name] if dim.name else ("", range(1))
                for index in indices:
                    if shape is not None and len(names) == len(shape):
                        return names
                    split = dim.name.isupper() and dim.number == 1
                    if split and shape is not None:  # Unless it broadcasts.
                        split = shape[len(names)] == inputs[source][index]
                    names.append(f"{dim.name}{index}" if split else None)
            return names

        return (
            [along(self.inputs[name], shape) for name, shape in inputs.items()],
            [along(self.outputs[name]) for name in outputs],
        )

    def aliases(self, inputs: Sequence[str], outputs: Sequence[str]) -> dict[int, int]:
        """From the position of each input whose memory an output takes to that output's."""
        return {
            inputs.index(reused): position
            for position, name in enumerate(outputs)
            if (reused := self.outputs[name].overwrites) in inputs
        }


def select(declared: Iterable[str], chosen: Iterable[str]) -> tuple[list[str], int]:
    """The chosen names in the declared order, and a bit for each."""
    order = list(declared)
    indices = sorted([order.index(name) for name in chosen])
    return [order[index] for index in indices], sum([1 << index for index in indices])
