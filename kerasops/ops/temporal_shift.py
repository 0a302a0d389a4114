"""Temporal shift: some channels of each frame come from the frame before it or after it."""

import operator
from collections.abc import Callable, Collection
from typing import Any

import keras
import numpy as np
from keras import ops

from kerasops import settings
from kerasops.backends import backend
from kerasops.backends.base import Tensor, Tensors
from kerasops.ops.common import arguments, dispatch
from kerasops.ops.common.arguments import Shape
from kerasops.ops.common.layout import checked_data_format, float_spec, part
from kerasops.ops.common.symbolic import symbolic

_FRAMES_RANK = 4
Channels = tuple[int, int]  # From the first, up to the second.


def _output_spec(x: Any, *args: Any, **kwargs: Any) -> keras.KerasTensor:
    Shift(*args, **kwargs).plan(x.shape)
    return float_spec(x.shape, x.dtype)


@symbolic(_output_spec)
def temporal_shift(
    x: Any,
    shift_ratio: float = 0.25,
    num_segments: int | None = None,
    convention: str = "paddle",
    causal: bool = False,
    data_format: str | None = None,
) -> Tensor:
    """Moves two groups of channels one step in time, in opposite directions.

    Frames from outside the clip are zeros. `kerasops.layers.TemporalShift` describes the options.

    Args:
        x: Clips `(N, T, H, W, C)` or `(N, T, C, H, W)`, sequences `(N, T, C)`, or with
            `num_segments=T` frames `(N*T, H, W, C)` or `(N*T, C, H, W)`.

    Example:

    >>> x = np.array([[[1.0] * 4, [2.0] * 4, [3.0] * 4]])
    >>> keras.ops.convert_to_numpy(kerasops.ops.temporal_shift(x)).tolist()
    [[[0.0, 2.0, 1.0, 1.0], [1.0, 3.0, 2.0, 2.0], [2.0, 0.0, 3.0, 3.0]]]
    """
    return Shift(shift_ratio, num_segments, convention, causal, data_format).apply(x)


class Shift:
    """The options of a shift, which are checked once."""

    def __init__(
        self,
        shift_ratio: float = 0.25,
        num_segments: int | None = None,
        convention: str = "paddle",
        causal: bool = False,
        data_format: str | None = None,
    ) -> None:
        if convention not in ("paddle", "tsm"):
            raise ValueError(
                f"`convention` must be 'paddle' or 'tsm'. Received: convention={convention!r}."
            )
        self.shift_ratio = arguments.number("shift_ratio", shift_ratio, 0, 0.5)
        self.num_segments = (
            None if num_segments is None else arguments.integer("num_segments", num_segments, 1)
        )
        self.convention, self.causal = convention, bool(causal)
        self.data_format = checked_data_format(data_format)

    def get_config(self) -> dict[str, Any]:
        return dict(vars(self))

    def apply(self, x: Any, before: Tensor = None) -> Tensor:
        """`before`, of shape `(N, 1, ...)`, is the frame that precedes each clip."""
        x = arguments.float_tensor(x)
        op, inputs = self.plan(backend.shape(x)), {"x": x}
        if before is not None:
            inputs["before"] = ops.stop_gradient(arguments.as_type(before, backend.dtype(x)))
        # A compiler drops the reshapes, and needs the clips' axis to shard the work.
        if op.segments and (before is not None or backend.fuses()):
            return op.on_clips(_ShiftOp(op.axis, op.past, op.future, None).run, inputs)
        return op.run(inputs)

    def plan(self, shape: Shape) -> "_ShiftOp":
        """Checks the input's shape, and returns the op for it."""
        self._check_time(shape)
        frames = len(shape) == _FRAMES_RANK
        axis = len(shape) - 1 if self.data_format == "channels_last" else 2 - frames
        channels = shape[axis]
        if channels is None:
            raise ValueError(
                f"A temporal shift must know the number of channels. Received: shape "
                f"{tuple(shape)} with data_format={self.data_format!r}. Give axis {axis} a size."
            )
        # These two conversions make `torch.compile` fix values that it would leave symbolic.
        count, fraction = operator.index(channels), self.shift_ratio.as_integer_ratio()
        past, future = backend.call_untraced(_groups, count, fraction, self.convention, self.causal)
        if self.shift_ratio and past[1] == future[1] == 0:
            raise ValueError(
                f"shift_ratio={self.shift_ratio} moves none of the {channels} channels on axis "
                f"{axis} of shape {tuple(shape)}. Raise the ratio, or check `data_format`, which "
                f"is {self.data_format!r}."
            )
        return _ShiftOp(axis + frames, past, future, self.num_segments if frames else None)

    def _check_time(self, shape: Shape) -> None:
        segments = self.num_segments
        if len(shape) not in (3, _FRAMES_RANK, 5):
            raise ValueError(
                "A temporal shift takes sequences (rank 3), frames (rank 4) or clips (rank 5). "
                f"Received: shape {tuple(shape)}."
            )
        if len(shape) != _FRAMES_RANK:
            if segments is not None and shape[1] is not None and shape[1] != segments:
                raise ValueError(
                    f"num_segments={segments}, but shape {tuple(shape)} has {shape[1]} frames on "
                    "axis 1. Clips and sequences need no `num_segments`: leave it out."
                )
        elif segments is None:
            raise ValueError(
                f"An input of rank 4 is a batch of frames. Received: shape {tuple(shape)} and "
                "num_segments=None. Set `num_segments` to the frames per clip, or pass clips of "
                "rank 5."
            )
        elif shape[0] is not None and shape[0] % segments:
            raise ValueError(
                f"`num_segments` must divide the number of frames. Received: {shape[0]} frames "
                f"and num_segments={segments}. Pass whole clips."
            )


def _reshaped(x: Tensor, leading: Shape, frame_axis: int) -> Tensor:
    """With other axes before the frame's. Exporters cope with -1 better than with arithmetic."""
    frame = backend.shape(x)[frame_axis:]
    frame = ops.shape(x)[frame_axis:] if None in frame else frame
    return backend.reshape(x, [*[-1 if size is None else size for size in leading], *frame])


def _groups(
    channels: int, fraction: tuple[int, int], convention: str, causal: bool
) -> tuple[Channels, Channels]:
    """The channels that come from the previous frame, and those from the next."""
    ratio = fraction[0] / fraction[1]
    if convention == "paddle":
        edge, end = (int(np.float32(n) * np.float32(ratio)) for n in (channels, 2 * channels))
    else:
        edge = int(channels * ratio)
        end = 2 * edge
    first, second = (0, edge), (0, 0) if causal else (edge, end)
    return (first, second) if causal or convention == "paddle" else (second, first)


class _ShiftOp:
    source = "temporal_shift"

    def __init__(self, axis: int, past: Channels, future: Channels, segments: int | None) -> None:
        """`axis` is that of the channels in clips. With `segments`, the input is frames."""
        self.axis, self.past, self.future, self.segments = axis, past, future, segments

    def clips_shape(self, shape: Shape) -> Shape:
        if self.segments is None:
            return shape
        clips = None if shape[0] is None else shape[0] // self.segments
        return (clips, self.segments, *shape[1:])

    def as_clips(self, x: Tensor) -> Tensor:
        return _reshaped(x, self.clips_shape(backend.shape(x))[:2], 1) if self.segments else x

    def on_clips(self, shift: Callable[[Tensors], Tensor], inputs: Tensors) -> Tensor:
        y = shift({**inputs, "x": self.as_clips(inputs["x"])})
        return _reshaped(y, backend.shape(inputs["x"])[:1], 2) if self.segments else y

    def run(self, inputs: Tensors) -> Tensor:
        backend.note_trace()
        if settings.current.mode == "auto" and backend.fuses_ops_on(inputs["x"]):
            self.source = ""  # The compiler merges the fallback into its neighbours, and wins.
        return dispatch.run_keyed((self.axis, self.past, self.future, self.segments), self, inputs)

    def fallback(self, inputs: Tensors) -> Tensor:
        return self.on_clips(self._in_keras, inputs)

    def _in_keras(self, inputs: Tensors) -> Tensor:
        x, before, axis = inputs["x"], inputs.get("before"), self.axis
        if 0 in backend.shape(x) or self.past[1] == self.future[1] == 0:
            return x * 1
        moved = sorted(group for group in (self.past, self.future) if group[0] < group[1])
        sizes = [stop - start for start, stop in moved]
        unmoved = x.shape[axis] - sum(sizes)
        pieces = list(backend.split(x, [*sizes, unmoved] if unmoved else sizes, axis))
        for index, channels in enumerate(moved):
            group = pieces[index]
            outside = ops.zeros_like(group[:, :1])
            if channels == self.past:
                outside = outside if before is None else part(before, axis, *channels)
                pieces[index] = backend.concatenate([outside, group[:, :-1]], 1)
            else:
                pieces[index] = backend.concatenate([group[:, 1:], outside], 1)
        return backend.concatenate(pieces, axis)

    def forward(self, inputs: Tensors, needed: Collection[str]) -> tuple[Tensor, Tensors]:
        return self._launch(inputs, self.past, self.future), {}

    def backward(self, saved: Tensors, upstream: Tensor, needed: Collection[str]) -> Tensors:
        return {"x": self._launch({"x": upstream}, self.future, self.past)}

    def _launch(self, inputs: Tensors, past: Channels, future: Channels) -> Tensor:
        options = {
            "axis": self.axis,
            "past_begin": past[0],
            "past_end": past[1],
            "future_begin": future[0],
            "future_end": future[1],
        }
        kernel = "temporal_shift"
        if self.segments:  # Two reshapes would cost the host as much as the launch.
            kernel = "temporal_shift_frames"
            options.update(axis=self.axis - 1, segments=self.segments)
        return backend.launch(kernel, inputs, ["y"], options)["y"]
