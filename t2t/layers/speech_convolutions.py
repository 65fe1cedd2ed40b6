"""The convolutions that come before the blocks of Whisper and of wav2vec 2.0."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from t2t.backend import primitives
from t2t.dims import Dim
from t2t.features import Padded
from t2t.layers.dense import Dense
from t2t.layers.frames import SpecAugment
from t2t.layers.module import Context, Module, glorot, normal, ones, zeros
from t2t.layers.norm import LayerNorm

# The taps and the stride of each. Together they give a position for every 320 samples.
WAVE_LAYERS = ((10, 5), *[(3, 2)] * 4, *[(2, 2)] * 2)
_EPSILON = 1e-5


class Conv1D(Module):
    """Over [batch, time, channels], with no padding."""

    def __init__(
        self, parent: Module, name: str, dims: Sequence[Dim], stride: int, bias: bool = True
    ) -> None:
        """The dims are those of its taps, its inputs and its outputs."""
        super().__init__(parent, name)
        self.taps, self.stride = dims[0].size or 0, stride
        self.kernel = self.param("kernel", [dims[0], dims[1].with_priority(1), dims[2]], glorot(2))
        self.biases = [self.param("bias", dims[2:], zeros)] if bias else []

    def __call__(self, x: tf.Tensor) -> tf.Tensor:
        y = tf.nn.conv1d(tf.cast(x, tf.float32), self.kernel, self.stride, "VALID")
        return tf.cast(tf.nn.bias_add(y, *self.biases) if self.biases else y, x.dtype)


def _gelu(x: tf.Tensor) -> tf.Tensor:
    return primitives.activate(x, tf.nn.gelu)


class MelConvolutions(Module):
    """Two of width 3, which halve the frames. With a `window`, the last frame repeats up to it."""

    stride = 2

    def __init__(
        self, parent: Module, name: str, channels: Dim, hidden: Dim, window: int, masks: SpecAugment
    ) -> None:
        super().__init__(parent, name)
        self._window, self._masks, taps = window, masks, Dim("taps", 3)
        self.first = Conv1D(self, "first_filter", [taps, channels, hidden], 1)
        self.second = Conv1D(self, "second_filter", [taps, hidden, hidden], self.stride)

    def __call__(self, frames: Padded, context: Context) -> Padded:
        values, lengths = frames.zero_padded, frames.lengths
        x = self._masks(Padded(values, lengths), context)
        if self._window:
            x = tf.pad(x, [[0, 0], [0, self._window - tf.shape(x)[1]], [0, 0]])
            last = tf.gather(values, tf.maximum(lengths[:, None] - 1, 0), batch_dims=1)
            x = tf.where(tf.sequence_mask(lengths, self._window)[..., None], x, last)
            lengths = self._window * tf.sign(lengths)
        around = [[0, 0], [1, 1], [0, 0]]
        x = _gelu(self.first(tf.pad(tf.cast(x, context.dtype), around)))
        x = _gelu(self.second(tf.pad(Padded(x, lengths).zero_padded, around)))
        return Padded(x, (lengths + 1) // self.stride)


class _TimeNorm(LayerNorm):
    """Normalises each channel of a recording over its own time."""

    def over(self, x: Padded) -> tf.Tensor:
        mask = tf.cast(x.mask, tf.float32)[:, None]
        shares = mask / tf.maximum(tf.reduce_sum(mask, 2, keepdims=True), 1)
        centred = (values := tf.cast(x.values, tf.float32)) - shares @ values
        gain = self.scale * tf.math.rsqrt(shares @ tf.square(centred) + self.epsilon)
        return tf.cast(centred * gain + self.bias, x.values.dtype)


class WaveConvolutions(Module):
    """Seven over the samples, and a projection. A frame is 160 samples, and how many are real."""

    stride = 2

    def __init__(
        self, parent: Module, name: str, width: Dim, hidden: Dim, bias: bool, norms_each: bool
    ) -> None:
        """Each has a layer norm, or else only the first has a norm, over time."""
        super().__init__(parent, name)
        self._layers: list[tuple[Conv1D, Any]] = []
        for index, (taps, stride) in enumerate(WAVE_LAYERS):
            dims = Dim("taps", taps), width if index else Dim("samples", 1), width
            kind = LayerNorm if norms_each else None if index else _TimeNorm
            norm = kind and kind(self, f"norm_{index}", width, _EPSILON)
            self._layers.append((Conv1D(self, f"wave_{index}_filter", dims, stride, bias), norm))
        self.norm = LayerNorm(self, "norm", width, _EPSILON)
        self.projection = Dense(self, "projection", width, hidden)

    def __call__(self, frames: Padded, context: Context) -> Padded:
        values = frames.zero_padded
        lengths = tf.cast(tf.reduce_sum(values[..., -1], 1), tf.int32)
        x = tf.cast(tf.reshape(values[..., :-1], [tf.shape(values)[0], -1, 1]), context.dtype)
        for layer, norm in self._layers:
            x, lengths = layer(x), tf.maximum((lengths - layer.taps) // layer.stride + 1, 0)
            if norm is not None:
                x = norm.over(Padded(x, lengths)) if isinstance(norm, _TimeNorm) else norm(x)
            x = _gelu(x)
        return Padded(self.projection(self.norm(x)), lengths)


class ConvPositions(Module):
    """Adds the GELU of a wide convolution in groups of channels. Each tap has its own length."""

    def __init__(self, parent: Module, name: str, hidden: Dim, taps: int, groups: int) -> None:
        super().__init__(parent, name)
        self._taps, self._groups, along = taps, groups, Dim("taps", taps)
        dims = [along, Dim("group", (hidden.size or 0) // groups), hidden]
        size = np.sqrt(4 * (hidden.size or 0) / groups / taps)
        self.kernel = self.param("kernel", dims, normal(1.0))
        self.lengths = self.param("lengths", [along], lambda r, shape: size * ones(r, shape))
        self.bias = self.param("bias", [hidden], zeros)

    def __call__(self, x: tf.Tensor, start: Any, context: Context) -> tf.Tensor:
        values = tf.cast(x, tf.float32)
        values *= 1.0 if context.mask is None else tf.cast(context.mask, tf.float32)[..., None]
        values = tf.pad(values, [[0, 0], [self._taps // 2, (self._taps - 1) // 2], [0, 0]])
        kernel = self.lengths[:, None, None] * tf.nn.l2_normalize(self.kernel, [1, 2])
        pairs = zip(*(tf.split(each, self._groups, 2) for each in (values, kernel)), strict=True)
        y = tf.concat([tf.nn.conv1d(*each, 1, "VALID") for each in pairs], 2) + self.bias
        return x + _gelu(tf.cast(y, x.dtype))
