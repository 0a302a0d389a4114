"""Carries a buffer from a compiled forward pass to its backward pass, out of the compiler's sight.

`torch.compile` lets no backward op overwrite a saved tensor. So the overload `deposit` returns a
one-byte ticket in place of the output for reuse, and `redeem` takes the ticket as that input. The
buffer lives as long as the ticket's storage. A ticket that was copied or already used has none,
and `redeem` then computes into fresh memory.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch

from kerasops.backends.base import REUSE, Tensor
from kerasops.native.signature import Signature

_BUFFER = "kerasops_buffer"
_library = torch.library.Library("kerasops", "FRAGMENT")


def register(signature: Signature, fake: Callable[..., list[Tensor]]) -> None:
    """Adds both overloads to a kernel that has the input `REUSE`."""
    ops = getattr(torch.ops.kerasops, signature.name)
    position = list(signature.inputs).index(REUSE)
    bit = [spec.overwrites for spec in signature.outputs.values()].index(REUSE)

    def place(arguments: tuple[Any, ...]) -> int:
        """Of the buffer among the results. The last argument has a bit for each of those."""
        return (arguments[-1] % (1 << bit)).bit_count()

    def replaced(arguments: tuple[Any, ...], buffer: Tensor) -> tuple[Any, ...]:
        return (*arguments[:position], buffer, *arguments[position + 1 :])

    def deposit(launch: Callable[..., list[Tensor]], *arguments: Any) -> list[Tensor]:
        results, at = launch(*arguments), place(arguments)
        buffer, results[at] = results[at], results[at].new_empty(1, dtype=torch.uint8)
        setattr(results[at].untyped_storage(), _BUFFER, buffer)
        return results

    def redeem(*arguments: Any) -> list[Tensor]:
        buffer = vars(arguments[position].untyped_storage()).pop(_BUFFER, None)
        if buffer is None:
            return ops.default(*replaced(arguments, None))
        results = ops.overwrite(*replaced(arguments, buffer))
        results.insert(place(arguments), buffer)
        return results

    schema = str(ops.default._schema).removeprefix(ops.default.name())
    for overload, real, imitation in [
        ("deposit", functools.partial(deposit, ops.default), functools.partial(deposit, fake)),
        ("redeem", redeem, lambda *arguments: fake(*replaced(arguments, None))),
    ]:
        name = f"{signature.name}.{overload}"
        _library.define(name + schema, tags=[torch.Tag.cudagraph_unsafe])
        _library.impl(name, real, "CompositeExplicitAutograd")
        torch.library.register_fake(f"kerasops::{name}", imitation)
