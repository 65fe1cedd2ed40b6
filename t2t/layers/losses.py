"""Losses. Each is a total and a count, so that batches and replicas add up before dividing."""

import math
from typing import NamedTuple

import tensorflow as tf

from t2t.backend import primitives
from t2t.layers.embedding import Embedding
from t2t.layers.module import overrides

__all__ = ["Sum", "cross_entropy"]


class Sum(NamedTuple):
    """Stands for the mean `total / count`.

    Attributes:
        total: A scalar, such as the nats of all the tokens of a batch.
        count: A scalar, such as the number of those tokens.
    """

    total: tf.Tensor
    count: tf.Tensor


class CrossEntropy(NamedTuple):
    """One value for each row, in nats."""

    exact: tf.Tensor
    smoothed: tf.Tensor


def cross_entropy(
    x: tf.Tensor, head: Embedding, labels: tf.Tensor, smoothing: float = 0.0
) -> CrossEntropy:
    """The cross-entropy of `head.logits(x)`.

    The smoothed target gives `1 - smoothing` to the label and shares the rest among the other
    ids. Its own entropy is subtracted, so that the best loss is 0 (Szegedy et al., 2016).

    Args:
        x: [rows, hidden].
        head: The output layer.
        labels: [rows], the true ids.
        smoothing: From 0, and below 1.

    Returns:
        The pair `exact` and `smoothed`, each [rows], in nats.
    """
    if overrides(head, Embedding, "logits", "masked"):
        sums = primitives.logit_sums(head.logits(x), labels, head.vocab)
    else:
        sums = tuple(primitives.output_sums(x, head.table, head.biases, labels, head.vocab))
    log_partition, label_logit, logit_sum = sums
    exact = log_partition - label_logit
    if not smoothing or head.size == 1:
        return CrossEntropy(exact, exact)
    low = smoothing / (head.size - 1)
    entropy = -(1 - smoothing) * math.log(1 - smoothing) - smoothing * math.log(low)
    return CrossEntropy(exact, exact + (smoothing + low) * label_logit - low * logit_sum - entropy)
