"""Optimal completion distillation (Sabour et al., 2019)."""

import tensorflow as tf

from t2t.features import Padded
from t2t.layers.losses import Sum
from t2t.ops.edit_distances import optimal_successors


def optimal_completion_loss(logits: tf.Tensor, samples: Padded, targets: Padded) -> Sum:
    """After each prefix of a sample, the divergence from a uniform choice of optimal next token.

    A token is optimal if the least edit distance to the target can still be reached after it.
    `logits`, of [batch, time, vocab], are the model's at each position of `samples`.
    """
    columns = tf.cast(optimal_successors(*samples, *targets), tf.float32)
    hits = columns @ tf.one_hot(targets.zero_padded, logits.shape[2])
    optimal = tf.minimum(hits, 1.0)  # One token can be optimal at several columns.
    policy = tf.math.divide_no_nan(optimal, tf.reduce_sum(optimal, 2, keepdims=True))
    divergence = tf.math.xlogy(policy, policy) - policy * tf.nn.log_softmax(logits)
    return Sum(tf.reduce_sum(divergence), tf.reduce_sum(tf.reduce_max(optimal, 2)))
