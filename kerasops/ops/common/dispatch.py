"""Chooses between an op's kernels and its fallback."""

import contextlib
import contextvars
import warnings
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any

from kerasops import settings
from kerasops.backends import backend
from kerasops.backends.base import PORTABLE, Op, Replay, Tensor, Tensors
from kerasops.native import BuildError, loader, targets
from kerasops.ops.common import arguments

# Inputs that follow from an op's options.
CONSTANTS = ("class_weight",)
_MAX_PREPARED = 512
_prepared: dict[Hashable, tuple[Replay, list[int], list[Tensor]]] = {}
_load_failures: dict[str, str | None] = {}
_warned = False
_shapes_only = contextvars.ContextVar("shapes_only", default=False)


@contextlib.contextmanager
def shapes_only() -> Iterator[None]:
    """Makes this thread alone take the fallbacks, for a trace that needs no kernel built."""
    token = _shapes_only.set(True)
    try:
        yield
    finally:
        _shapes_only.reset(token)


def run(op: Op, inputs: Tensors) -> Tensor:
    """The op's result. The first input's type and device decide the path."""
    first = next(iter(inputs.values()))
    if op.source and use_kernels(op.source, first):
        return backend.enclose(lambda inputs: backend.apply(op, inputs), inputs)
    with arguments.keeping(backend.dtype(first)):
        return backend.enclose(op.fallback, inputs)


def run_keyed(options: Hashable, op: Op, inputs: Tensors) -> Tensor:
    """`run`, with less work on the host, for an op that its type and `options` determine."""
    return prepare_and_run(
        lambda: (type(op), options, *inputs), [*inputs.values()], lambda: (op, inputs)
    )


def prepare_and_run(
    options: Callable[[], Hashable], given: Sequence[Any], prepare: Callable[[], tuple[Op, Tensors]]
) -> Tensor:
    """`run(*prepare())`. `prepare` depends on `options()` and `given` alone, so may be skipped.

    If `options()` is None, nothing is kept.
    """
    key = backend.replay_key(given)
    if key is None or settings.current.check_labels or (chosen := options()) is None:
        return run(*prepare())
    key = (chosen, settings.current.mode, key)
    found = _prepared.get(key)
    if found is None:
        op, inputs = prepare()
        constants = {name: inputs[name] for name in CONSTANTS if name in inputs}
        places = [(name, i) for name, x in inputs.items() for i, y in enumerate(given) if x is y]
        as_given = [name for name, _ in places] == [n for n in inputs if n not in constants]
        if not (as_given and op.source and use_kernels(op.source, next(iter(inputs.values())))):
            return run(op, inputs)
        if len(_prepared) >= _MAX_PREPARED:
            _prepared.clear()
        replay = backend.replayed(op, {name: inputs[name] for name, _ in places} | constants)
        found = _prepared[key] = (replay, [i for _, i in places], list(constants.values()))
    replay, indices, tensors = found
    return replay([given[index] for index in indices] + tensors)


def use_kernels(source: str, tensor: Tensor) -> bool:
    """Whether to call the kernels of `source` on this tensor. If so, they are loaded."""
    backend.note_trace()
    mode = settings.current.mode
    if (
        mode == "off"
        or backend.dtype(tensor) == "float64"
        or backend.call_untraced(_is_shapes_only)
    ):
        return False
    obstacle = backend.obstacle(tensor) or backend.call_untraced(_load_failure, source)
    if obstacle and obstacle != PORTABLE and mode == "require":
        raise RuntimeError(
            f"The kernel mode is 'require', but {obstacle.rstrip('.')}. "
            "The mode 'auto' would fall back to `keras.ops`."
        )
    return obstacle is None


def _is_shapes_only() -> bool:
    return _shapes_only.get()


def _load_failure(source: str) -> str | None:
    """Tries once to load the kernels, and returns the cause if that failed."""
    global _warned
    if source not in _load_failures:
        try:
            loader.load(targets.kernel_source(source), backend)
            _load_failures[source] = None
        except BuildError as error:
            _load_failures[source] = str(error)
    # One cause usually stops every op, so only the first fallback warns.
    if _load_failures[source] and settings.current.mode == "auto" and not _warned:
        _warned = True
        message = f"kerasops falls back to the slower `keras.ops`, since {_load_failures[source]}"
        warnings.warn(message, RuntimeWarning, stacklevel=2)
    return _load_failures[source]
