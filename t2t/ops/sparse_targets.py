"""Soft targets as lists of (time, class, weight)."""

from typing import Any, NamedTuple

import tensorflow as tf

from t2t.ops.libraries import checked_lengths, floats, integers, require


class SparseTargets(NamedTuple):
    """Entries with the same time and class add up.

    Attributes:
        times: [B, N]
        classes: [B, N]
        weights: [B, N]
        counts: [B], the entries of each sequence.
    """

    times: Any
    classes: Any
    weights: Any
    counts: Any

    def to_dense(self, time: Any, num_classes: Any) -> tf.Tensor:
        """Returns the weights as [B, time, num_classes].

        Args:
            time: The number of frames.
            num_classes: The number of classes.
        """
        indices, weights = self._entries(time, num_classes)
        return tf.scatter_nd(indices, weights, self._shape(time, num_classes))

    def max_and_argmax(self, time: Any, num_classes: Any) -> tuple[tf.Tensor, tf.Tensor]:
        """Each frame's largest weight and its class, the lowest of equals. Both are [B, time].

        Args:
            time: The number of frames.
            num_classes: The number of classes.
        """
        dense = self.to_dense(time, num_classes)
        return tf.reduce_max(dense, 2), tf.argmax(dense, 2)

    def cross_entropy(self, logits: Any) -> tf.Tensor:
        """[B, T] for logits of [B, T, C]. A frame's weights need not sum to 1.

        Args:
            logits: [B, T, C], not normalised.
        """
        logits = floats("logits", logits)
        _, time, num_classes = tf.unstack(tf.shape(logits), 3)
        indices, weights = self._entries(time, num_classes)
        # Only frames with an entry are read.
        frames, shape = indices[:, :2], self._shape(time)
        used = tf.scatter_nd(frames, tf.ones_like(weights), shape) > 0
        log_probs = tf.nn.log_softmax(tf.where(used[..., None], logits, 0.0))
        terms = tf.math.multiply_no_nan(tf.gather_nd(log_probs, indices), weights)
        return tf.scatter_nd(frames, -terms, shape)

    def _shape(self, *sizes: Any) -> tf.Tensor:
        return tf.stack([tf.cast(x, tf.int64) for x in (tf.shape(self.counts)[0], *sizes)])

    def _entries(self, time: Any, num_classes: Any) -> tuple[tf.Tensor, tf.Tensor]:
        """Checked indices into [B, T, C], and their weights."""
        times, classes = integers("times", self.times), integers("classes", self.classes)
        weights = floats("weights", self.weights)
        shapes = tf.stack([tf.shape(each) for each in (times, classes, weights)])
        require(
            tf.reduce_all(shapes == shapes[0]),
            "times, classes and weights differ in shape:",
            shapes,
        )
        mask = tf.sequence_mask(checked_lengths("counts", self.counts, times), shapes[0, 1])
        for name, values, size in ("time", times, time), ("class", classes, num_classes):
            fits = (values >= 0) & (values < tf.cast(size, tf.int64))
            require(fits | ~mask, f"A {name} is out of range for a size of", size)
        return tf.stack([tf.where(mask)[:, 0], times[mask], classes[mask]], 1), weights[mask]
