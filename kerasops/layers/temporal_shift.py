"""Temporal shift."""

from typing import Any

import keras
from keras import ops

from kerasops.backends import backend
from kerasops.backends.base import Tensor
from kerasops.layers.inputs import float_input
from kerasops.ops.common import arguments
from kerasops.ops.common.arguments import Shape
from kerasops.ops.common.layout import select
from kerasops.ops.temporal_shift import Shift


@keras.saving.register_keras_serializable("kerasops")
class TemporalShift(keras.layers.Layer):
    """Moves two groups of channels one step in time, so that 2D convolutions see three frames.

    It takes clips `(N, T, H, W, C)` or `(N, T, C, H, W)`, or sequences `(N, T, C)`, and keeps the
    shape. Frames from outside the clip are zeros, and so are masked frames.

    Args:
        shift_ratio: The share of the channels in each group, in [0, 0.5].
        num_segments: The frames per clip, for an input `(N*T, H, W, C)` or `(N*T, C, H, W)`. That
            form is for the inside of a model: `fit` would shuffle frames across clips.
        convention: `"paddle"` takes the first group from the previous frame and the second from
            the next; they end at `C*r` and `2*C*r`, each rounded down in float32. `"tsm"` takes
            them the other way round, and each has `C*r` channels, rounded down.
        causal: Takes the first group from the previous frame, and moves no other.
        stateful: For `causal=True`. Keeps the last frame until the next call or `reset_state()`,
            so that a stream fed in pieces equals the whole clip. The batch and frame sizes must
            be fixed. No gradient passes from one call to the next.
        data_format: `"channels_last"`, `"channels_first"`, or None for Keras's setting.

    Example:

    >>> x = np.array([[[1.0] * 4, [2.0] * 4, [3.0] * 4]])
    >>> keras.ops.convert_to_numpy(kerasops.layers.TemporalShift()(x)).tolist()
    [[[0.0, 2.0, 1.0, 1.0], [1.0, 3.0, 2.0, 2.0], [2.0, 0.0, 3.0, 3.0]]]
    """

    def __init__(
        self,
        shift_ratio: float = 0.25,
        num_segments: int | None = None,
        convention: str = "paddle",
        causal: bool = False,
        stateful: bool = False,
        data_format: str | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.shift = Shift(shift_ratio, num_segments, convention, causal, data_format)
        if stateful and not causal:
            raise ValueError(
                "A stream has no next frame. Received: stateful=True and causal=False. "
                "Pass `causal=True`."
            )
        for name, value in self.shift.get_config().items():
            setattr(self, name, value)
        self.stateful = bool(stateful)
        self.supports_masking = True

    def build(self, input_shape: Shape) -> None:
        op = self.shift.plan(input_shape)
        if not self.stateful:
            return
        shape = _state_shape(op.clips_shape(input_shape))
        if None in shape:
            raise ValueError(
                "A stateful shift needs fixed batch and frame sizes. Received: shape "
                f"{tuple(input_shape)}. Set them with `keras.Input(shape, batch_size=...)`."
            )
        self.last_frame = self.add_weight(shape, "zeros", trainable=False, name="last_frame")

    def call(self, inputs: Tensor, mask: Tensor = None) -> Tensor:
        y, last_frame = self._shifted(inputs, mask)
        if self.stateful:  # Not within the entry point, as a replica may wait here for the others.
            self.last_frame.assign(last_frame)
        return y

    @backend.entry_point
    def _shifted(self, inputs: Tensor, mask: Tensor) -> tuple[Tensor, Tensor]:
        """The result and, for a stream, its last frame."""
        x = float_input(self, inputs)
        if mask is not None:
            mask = arguments.as_type(backend.convert(mask, x), "bool")
            x = select(mask[(..., *[None] * (len(x.shape) - len(mask.shape)))], x, 0)
        return self._continue_stream(x) if self.stateful else (self.shift.apply(x), None)

    def reset_state(self) -> None:
        """Starts a new stream: the next call's first frame has zeros before it."""
        if self.stateful and self.built:
            self.last_frame.assign(ops.zeros(self.last_frame.shape, self.last_frame.dtype))

    def load_own_variables(self, store: Any) -> None:
        """Weights pass between a causal model and its stateful twin. No state starts a stream."""
        if self.stateful and len(store.keys()):
            super().load_own_variables(store)
        else:
            self.reset_state()

    def _continue_stream(self, x: Tensor) -> tuple[Tensor, Tensor]:
        shape, expected = backend.shape(x), tuple(self.last_frame.shape)
        op = self.shift.plan(shape)
        if not arguments.shapes_agree(_state_shape(op.clips_shape(shape)), expected):
            raise ValueError(
                f"This stateful shift was built for {expected[0]} streams with frames of shape "
                f"{expected[2:]}. Received: shape {shape}. Use another layer for other sizes."
            )
        before = arguments.as_type(backend.convert(self.last_frame, x), backend.dtype(x))
        y = self.shift.apply(x, before)
        frames = backend.concatenate([before, op.as_clips(x)[:, -1:]], 1)  # `x` may be empty.
        return y, ops.stop_gradient(frames[:, -1:])

    def compute_output_shape(self, input_shape: Shape) -> Shape:
        self.shift.plan(input_shape)
        return input_shape

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), **self.shift.get_config(), "stateful": self.stateful}


def _state_shape(clips_shape: Shape) -> tuple[int | None, ...]:
    clips, _, *frame = clips_shape
    return (clips, 1, *frame)
