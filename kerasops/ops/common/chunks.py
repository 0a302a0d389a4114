"""Runs a step over rows in chunks of a bounded size, and skips the rows that do not count."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from keras import ops

from kerasops.backends import backend
from kerasops.backends.base import Tensor, Tensors
from kerasops.backends.primitives import primitives
from kerasops.backends.primitives.base import Size
from kerasops.ops.common.layout import select

Specs = Mapping[str, tuple[Sequence[int], str]]  # Shapes and types, by name.

# A trace cannot fit its last chunk to the rows left, so it ends in chunks this many times smaller.
_TAIL_PARTS = 8
_TILE_ROWS = 128  # What a matmul works on at a time.


def chunk_count(rows: Size, most: int) -> Size:
    return _divided_up(rows, most - most % _granule(most))


@dataclass
class Chunks:
    # From some rows, and the sums so far, to those rows' results and the new sums. Untraced, the
    # first chunk gets no sums.
    step: Callable[[Tensors, Tensors], Tensors]
    by_row: Specs  # The results that each row has, without the rows' axis.
    summed: Specs  # The results that are sums over the rows.
    most: int  # Rows in a chunk.

    def over_all(self, rows: Tensors) -> Tensors:
        """The results for tensors with a common first axis."""
        count = primitives.row_count(next(iter(rows.values())))
        if primitives.is_tracing():
            return self._traced(rows, count, None)
        return self._untraced(rows, count, count)

    def over_live(self, rows: Tensors, skip: bool) -> Tensors:
        """The same, but the step gets zeros where `rows["live"]` is false, and must give zeros.

        `skip` spares it those rows, at the price of one wait for the device.
        """
        if not (skip and primitives.can_wait(rows["live"])):
            return self.over_all(_zeroed(rows))
        count = primitives.row_count(rows["live"])
        live_count, order, places = _live_first(rows["live"])
        if primitives.is_tracing():
            results = self._traced(_zeroed(_taken(rows, order)), count, live_count)
        elif (live_count := int(live_count)) == count:
            return self.over_all(rows)
        else:
            results = self._untraced(_taken(rows, order[:live_count]), count, live_count)
        return {**results, **_taken({name: results[name] for name in self.by_row}, places)}

    def _untraced(self, rows: Tensors, count: int, live_count: int) -> Tensors:
        state = _zeros(self.by_row, rows, count)
        if live_count == 0:
            return {**state, **_zeros(self.summed, rows)}
        return self._loop(rows, state, 0, live_count, self._size(live_count))

    def _traced(self, rows: Tensors, count: Size, live_count: Tensor) -> Tensors:
        if isinstance(count, int) and 0 < count <= self.most and live_count is None:
            return self.step(rows, {})
        given, size = ops.shape(next(iter(rows.values())))[0], self._size(count)
        room = _at_least_one(_divided_up(count, size)) * size
        rows = {
            name: primitives.pad(x, [room - given, *[0] * (len(x.shape) - 1)])
            for name, x in rows.items()
        }
        state = _zeros(self.by_row, rows, room)
        if live_count is None and isinstance(count, int) and count > 2 * size:
            # The first chunk makes the sums, which spares writing and reading their zeros. With
            # only one left, XLA would unroll the loop, and might hold both chunks at once.
            state = self._loop(rows, self._body(rows, size)(0, state), size, count, size)
        elif live_count is None:
            state = self._loop(rows, {**state, **_zeros(self.summed, rows)}, 0, count, size)
        else:
            state.update(_zeros(self.summed, rows))
            part = _at_least_one(size // _TAIL_PARTS)
            # Small chunks are slower by the row, so a chunk that is nearly full is taken whole.
            whole = (live_count + size // 4) // size * size
            state = self._loop(rows, state, 0, whole, size)
            state = self._loop(rows, state, whole, live_count, part)
        return {name: x[:given] if name in self.by_row else x for name, x in state.items()}

    def _size(self, count: Size) -> Size:
        """Spreads the rows evenly over as few chunks as will do."""
        even = _divided_up(count, _at_least_one(chunk_count(count, self.most)))
        granule = _granule(self.most)
        return _at_least_one(_divided_up(even, granule)) * granule

    def _loop(self, rows: Tensors, state: Tensors, start: Size, stop: Size, size: Size) -> Tensors:
        return primitives.loop(self._body(rows, size), state, start, stop, size)

    def _body(self, rows: Tensors, size: Size) -> Callable[[Size, Tensors], Tensors]:
        read = primitives.row_reader(size)

        def body(at: Size, state: Tensors) -> Tensors:
            sums = {name: state.pop(name) for name in self.summed if name in state}
            results = self.step({name: read(x, at) for name, x in rows.items()}, sums)
            for name in self.by_row:
                results[name] = primitives.write_rows(state[name], at, results[name])
            return results

        return body


def _granule(most: int) -> int:
    """What a chunk's rows are a multiple of."""
    return _TILE_ROWS if most >= 4 * _TILE_ROWS else 1


def _divided_up(value: Size, divisor: Size) -> Size:
    return (value + divisor - 1) // divisor


def _at_least_one(value: Size) -> Size:
    return max(value, 1) if isinstance(value, int) else ops.maximum(value, 1)


def _live_first(live: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The number of live rows, an order that has them first, and each row's place in that."""
    flags = backend.cast(live, "int32")
    count = ops.sum(flags)
    places = ops.where(live, ops.cumsum(flags) - 1, count + ops.cumsum(1 - flags) - 1)
    return count, ops.argsort(places), places


def _taken(rows: Tensors, indices: Tensor) -> Tensors:
    return {name: primitives.take_rows(x, indices) for name, x in rows.items()}


def _zeroed(rows: Tensors) -> Tensors:
    """A matmul would turn a NaN in a row that does not count into NaNs in the sums."""
    live = rows["live"][:, None]
    return {name: select(live, x, 0) if len(x.shape) == 2 else x for name, x in rows.items()}


def _zeros(specs: Specs, rows: Tensors, *leading: Size) -> Tensors:
    like = next(iter(rows.values()))
    return {
        name: primitives.zeros([*leading, *shape], dtype, like)
        for name, (shape, dtype) in specs.items()
    }
