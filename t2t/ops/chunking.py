"""Cutting sequences into overlapping windows, and joining those again."""

from typing import Any

import tensorflow as tf

from t2t.errors import UserError
from t2t.ops.libraries import checked_lengths


def _check(size: Any, step: int) -> None:
    if step < 1 or (isinstance(size, int) and size < step):
        raise UserError(f"Chunks need 1 <= step <= size, but have size {size} and step {step}.")


def _where(mask: tf.Tensor, x: tf.Tensor) -> tf.Tensor:
    return tf.where(
        mask[(..., *[None] * (x.shape.rank - mask.shape.rank))], x, tf.zeros([], x.dtype)
    )


def chunk(x: Any, lengths: Any, size: int, step: int) -> tuple[tf.Tensor, tf.Tensor]:
    """Cuts [B, T, ...] into [B, n, size, ...], and returns those with their mask, [B, n, size].

    A sequence of length T has `max(T - size + step - 1, 0) // step + 1` windows, as it would alone.

    Args:
        x: Padded [B, T, ...].
        lengths: [B], the frames of each sequence.
        size: The frames in a window.
        step: From the start of one window to the next.
    """
    _check(size, step)
    x = tf.convert_to_tensor(x)
    lengths, time = checked_lengths("lengths", lengths, x), tf.shape(x)[1]

    def windows(length: tf.Tensor) -> tf.Tensor:
        return tf.maximum(length - size + step - 1, 0) // step + 1

    frames = step * tf.range(windows(time))[:, None] + tf.range(size)
    mask = (frames < lengths[:, None, None]) & tf.sequence_mask(windows(lengths), windows(time))[
        ..., None
    ]
    padded = tf.pad(x, [[0, 0], [0, size]] + [[0, 0]] * (x.shape.rank - 2))
    return _where(mask, tf.gather(padded, frames, axis=1)), mask


def unchunk(chunks: Any, mask: Any, step: int, time: Any) -> tf.Tensor:
    """Joins float [B, n, size, ...] into [B, time, ...], with the mean where windows overlap.

    Args:
        chunks: As `chunk` gave them, or a function of them.
        mask: As `chunk` gave it.
        step: That of `chunk`.
        time: The number of frames.
    """
    chunks, mask = tf.convert_to_tensor(chunks), tf.convert_to_tensor(mask)
    batch, count, size = tf.unstack(tf.shape(mask), 3)
    _check(mask.shape[2] or size, step)
    # Each frame gathers from the windows that may hold it. ONNX has no sum over segments.
    frames = tf.range(time)[:, None]
    windows = frames // step - tf.range((size + step - 1) // step)  # [time, overlap]
    offsets = frames - step * windows
    inside = (windows >= 0) & (windows < count) & (offsets < size)
    places = tf.where(inside, size * windows + offsets, 0)

    def at_places(x: tf.Tensor) -> tf.Tensor:
        flat = tf.reshape(x, tf.concat([[batch, count * size], tf.shape(x)[3:]], 0))
        return tf.gather(tf.ensure_shape(flat, [None, None, *x.shape[3:]]), places, axis=1)

    held = at_places(mask) & inside
    counts = tf.maximum(tf.reduce_sum(tf.cast(held, chunks.dtype), 2), 1)
    sums = tf.reduce_sum(_where(held, at_places(chunks)), 2)
    return sums / counts[(..., *[None] * (chunks.shape.rank - 3))]
