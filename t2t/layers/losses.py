"""Losses. Each is a total and a count, so that batches and replicas add up before dividing."""

import functools
import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import tensorflow as tf

from t2t.dims import BATCH
from t2t.layers import products
from t2t.layers.embedding import Embedding, one_hot
from t2t.ops import fused

__all__ = ["Sum", "cross_entropy"]


class Sum(NamedTuple):
    """Stands for the mean `total / count`. Both are scalars."""

    total: tf.Tensor
    count: tf.Tensor


class CrossEntropy(NamedTuple):
    """One value for each row, in nats."""

    exact: tf.Tensor
    smoothed: tf.Tensor


def cross_entropy(
    x: tf.Tensor, head: Embedding, labels: tf.Tensor, smoothing: float = 0.0
) -> CrossEntropy:
    """The cross-entropy of `head.logits(x)`, for x of [rows, hidden] and labels of [rows].

    The smoothed target gives `1 - smoothing` to the label and shares the rest among the other
    ids. Its own entropy is subtracted, so that the best loss is 0 (Szegedy et al., 2016).
    """
    log_partition, label_logit, logit_sum = _logit_sums(x, head, labels)
    exact = log_partition - label_logit
    if not smoothing or head.size == 1:
        return CrossEntropy(exact, exact)
    low = smoothing / (head.size - 1)
    entropy = -(1 - smoothing) * math.log(1 - smoothing) - smoothing * math.log(low)
    return CrossEntropy(exact, exact + (smoothing + low) * label_logit - low * logit_sum - entropy)


def _logit_sums(x: tf.Tensor, head: Embedding, labels: tf.Tensor) -> tuple[tf.Tensor, ...]:
    """For each row: the log-partition, the label's logit, and the sum of the logits."""
    if library := fused.kernels(x.dtype):
        [logits] = products.multiply(x, [head.table], transposed=True)
        return library.t2t_logit_sums(logits, tf.cast(labels, tf.int64))
    # All three come from the same rounded logits, or the loss of a sure model could be negative.
    width = head.table.shape[0]
    is_real = (np.arange(width) < head.size).astype("f")  # A mesh may add ids.
    place = functools.partial(head.inventory.placement.place, dims=[BATCH, head.vocab])

    @tf.custom_gradient
    def sums(logits: tf.Tensor) -> tuple[tuple[tf.Tensor, ...], Callable]:
        probabilities, is_label = tf.nn.softmax(logits), place(one_hot(labels, width))
        # The largest probability is at least 1 / vocab, so its logarithm is safe.
        log_partition = tf.reduce_max(logits, 1) - tf.math.log(tf.reduce_max(probabilities, 1))
        found = log_partition, *(tf.reduce_sum(logits * x, 1) for x in (is_label, is_real))

        def gradient(*upstream: tf.Tensor) -> tf.Tensor:
            of_partition, of_label, of_sum = (tf.expand_dims(each, 1) for each in upstream)
            return probabilities * of_partition + is_label * of_label + is_real * of_sum

        return found, gradient

    return sums(head.logits(x))
