"""Losses. Each is a total and a count, so that batches and replicas add up before dividing."""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import tensorflow as tf

from t2t.layers import products
from t2t.layers.embedding import Embedding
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
    if products.is_int8():
        logits = head.logits(x)
        chosen = tf.gather(logits, labels, batch_dims=1)
        return tf.reduce_logsumexp(logits, 1), chosen, tf.reduce_sum(logits, 1)
    # The last two are linear in the logits, so they come from x and the table, which are smaller.
    table = tf.convert_to_tensor(head.table)
    log_partition = _log_partition(x, tf.cast(table, x.dtype), head.masked)
    x = tf.cast(x, tf.float32)
    if table.shape[0] != head.size:  # The rows that a mesh adds must get no gradient.
        table *= (np.arange(table.shape[0]) < head.size).astype("f")[:, None]
    logit_sum = tf.linalg.matvec(x, tf.reduce_sum(table, 0))
    return log_partition, tf.reduce_sum(x * head.rows(labels), 1), logit_sum


def _log_partition(
    x: tf.Tensor, table: tf.Tensor, masked: Callable[[tf.Tensor], tf.Tensor]
) -> tf.Tensor:
    """The log-sum-exp of each row of `masked(x @ table.T)`."""

    @tf.custom_gradient
    def forward(x: tf.Tensor, table: tf.Tensor) -> tuple[tf.Tensor, Callable]:
        logits = masked(tf.matmul(x, table, transpose_b=True))
        probabilities = tf.nn.softmax(logits)
        # The largest probability is at least 1 / vocab, so its logarithm is safe.
        result = tf.reduce_max(logits, 1) - tf.math.log(tf.reduce_max(probabilities, 1))

        def gradient(upstream: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
            weights, scale = tf.cast(probabilities, x.dtype), tf.cast(upstream[:, None], x.dtype)
            return tf.matmul(weights, table) * scale, tf.matmul(weights, x * scale, True)

        return result, gradient

    return forward(x, table)
