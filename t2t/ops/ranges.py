"""Gathering ranges of a flat array into dense tensors."""

from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from t2t.ops.libraries import integers, require


def ranges_to_dense(
    data: Any, ranges: Any, lengths: Sequence[int], key: Any = None
) -> list[tf.Tensor]:
    """Returns a tensor of [B, lengths[f]] for each feature f.

    Args:
        data: [N]
        ranges: [B, F, 2], a start and a length for each example and feature. The length is the
            feature's own, or 0, which gives zeros.
        lengths: Each feature's.
        key: [N]. If given, each example's values are sorted by it, in a stable order.
    """
    data, ranges = tf.ensure_shape(tf.convert_to_tensor(data), [None]), integers("ranges", ranges)
    ranges, size = tf.ensure_shape(ranges, [None, len(lengths), 2]), tf.size(data, tf.int64)
    if key is not None:
        key = tf.convert_to_tensor(key)
        require(tf.size(key, tf.int64) == size, "key needs one entry for each of the data:", size)
    dense = []
    for feature, length in enumerate(lengths):
        start, count = tf.unstack(ranges[:, feature], axis=1)
        fits = (count == length) & (start >= 0) & (start <= size - length)
        message = f"A range of feature {feature} must be empty, or {length} long within a size of"
        require(fits | (count == 0), message, size)
        # An empty range reads a zero that is put after the data.
        places = tf.where(
            count[:, None] > 0, start[:, None] + tf.range(length, dtype=tf.int64), size
        )
        if key is not None:
            order = tf.argsort(tf.gather(tf.pad(key, [[0, 1]]), places), stable=True)
            places = tf.gather(places, order, batch_dims=1)
        dense.append(tf.gather(tf.concat([data, tf.zeros([1], data.dtype)], 0), places))
    return dense
