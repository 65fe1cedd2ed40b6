"""Cutting sequences into overlapping windows, and joining those again."""

from typing import Any

import tensorflow as tf

from t2t.errors import UserError
from t2t.ops.libraries import checked_lengths


def _frames(count: tf.Tensor, size: Any, step: int) -> tf.Tensor:
    if step < 1 or (isinstance(size, int) and size < step):
        raise UserError(f"Chunks need 1 <= step <= size, but have size {size} and step {step}.")
    return step * tf.range(count)[:, None] + tf.range(size)


def _where(mask: tf.Tensor, x: tf.Tensor) -> tf.Tensor:
    return tf.where(
        mask[(..., *[None] * (x.shape.rank - mask.shape.rank))], x, tf.zeros([], x.dtype)
    )


def chunk(x: Any, lengths: Any, size: int, step: int) -> tuple[tf.Tensor, tf.Tensor]:
    """Cuts [B, T, ...] into [B, n, size, ...], and returns those with their mask, [B, n, size].

    A sequence of length T has `max(T - size + step - 1, 0) // step + 1` windows, as it would alone.
    """
    x = tf.convert_to_tensor(x)
    lengths, time = checked_lengths("lengths", lengths, x), tf.shape(x)[1]

    def windows(length: tf.Tensor) -> tf.Tensor:
        return tf.maximum(length - size + step - 1, 0) // max(step, 1) + 1

    frames = _frames(windows(time), size, step)
    mask = (frames < lengths[:, None, None]) & tf.sequence_mask(windows(lengths), windows(time))[
        ..., None
    ]
    padded = tf.pad(x, [[0, 0], [0, size]] + [[0, 0]] * (x.shape.rank - 2))
    return _where(mask, tf.gather(padded, frames, axis=1)), mask


def unchunk(chunks: Any, mask: Any, step: int, time: Any) -> tf.Tensor:
    """Joins float [B, n, size, ...] into [B, time, ...], with the mean where windows overlap."""
    chunks, mask = tf.convert_to_tensor(chunks), tf.convert_to_tensor(mask)
    batch, count, size = tf.unstack(tf.shape(mask), 3)
    frames = _frames(count, mask.shape[2] or size, step)
    # A negative segment is left out.
    segments = tf.where(mask & (frames < time), time * tf.range(batch)[:, None, None] + frames, -1)
    means = tf.math.unsorted_segment_mean(chunks, segments, batch * time)
    return tf.reshape(means, tf.concat([[batch, time], tf.shape(chunks)[3:]], 0))
