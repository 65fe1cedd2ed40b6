"""The way in for frames of speech: SpecAugment (Park et al., 2019), then subsampling in time."""

import dataclasses

import tensorflow as tf

from t2t.dims import Dim
from t2t.features import Padded
from t2t.layers.dense import Dense
from t2t.layers.module import Context, Module, glorot


@dataclasses.dataclass(frozen=True)
class SpecAugment:
    """How many spans of time and of channels are zeroed, and the greatest share of each span."""

    time_masks: int = 0
    time_share: float = 0.0
    channel_masks: int = 0
    channel_share: float = 0.0

    def __call__(self, x: Padded, context: Context) -> tf.Tensor:
        """For [batch, time, channels]."""
        values, (_, time, channels) = x.values, tf.unstack(tf.shape(x.values))
        if context.training and self.time_masks:
            kept = _outside_spans(x.lengths, time, self.time_masks, self.time_share, context)
            values *= kept[:, :, None]
        if context.training and self.channel_masks:
            sizes, count = 0 * x.lengths + channels, self.channel_masks
            values *= _outside_spans(sizes, channels, count, self.channel_share, context)[
                :, None, :
            ]
        return values


def _outside_spans(
    sizes: tf.Tensor, padded_size: tf.Tensor, count: int, share: float, context: Context
) -> tf.Tensor:
    """[batch, padded size]: 0 within `count` random spans of each row's size, and 1 elsewhere."""
    size, shape = tf.cast(sizes, tf.float32)[:, None, None], [tf.shape(sizes)[0], count, 1]
    most = tf.floor(share * size)
    widths = tf.floor(tf.random.stateless_uniform(shape, context.next_seed()) * (most + 1))
    starts = tf.floor(tf.random.stateless_uniform(shape, context.next_seed()) * (size - widths + 1))
    places = tf.cast(tf.range(padded_size), tf.float32)
    return tf.reduce_min(tf.cast((places < starts) | (places >= starts + widths), tf.float32), 1)


class FrameEmbedding(Module):
    """Gives one vector for each `stride` frames, from those and the `stride` on either side."""

    def __init__(
        self, parent: Module, name: str, channels: Dim, hidden: Dim, stride: int, masks: SpecAugment
    ) -> None:
        super().__init__(parent, name)
        self.stride, self._masks = stride, masks
        window = 3 * (Dim("stride", stride) * channels)
        self.filter = Dense(self, "filter", window, hidden, init=glorot(2))
        self.mix = Dense(self, "mix", hidden, hidden)

    def __call__(self, frames: Padded, context: Context) -> Padded:
        x = self._masks(Padded(frames.zero_padded, frames.lengths), context)
        stride, (batch, time, _) = self.stride, tf.unstack(tf.shape(x))
        x = tf.pad(tf.cast(x, context.dtype), [[0, 0], [stride, stride + -time % stride], [0, 0]])
        groups = tf.reshape(x, [batch, tf.shape(x)[1] // stride, stride * frames.values.shape[2]])
        windows = tf.concat([groups[:, :-2], groups[:, 1:-1], groups[:, 2:]], 2)
        lengths = (frames.lengths + stride - 1) // stride
        return Padded(self.mix(tf.nn.relu(self.filter(windows))), lengths)
