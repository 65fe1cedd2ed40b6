"""A loss or an automaton that another program serves."""

import math
from collections.abc import Callable

import tensorflow as tf

from t2t.bridge.server import Server
from t2t.features import Padded
from t2t.ops.automata import Automaton


def served_log_total(server: Server, names: tf.Tensor, scores: Padded, labels: Padded) -> tf.Tensor:
    """[batch]: minus the program's loss, with its gradient, or -inf where it skips."""

    @tf.custom_gradient
    def log_total(values: tf.Tensor) -> tuple[tf.Tensor, Callable]:
        losses, gradients, skipped = tf.numpy_function(
            server.losses,
            [names, *labels, values, scores.lengths],
            [tf.float32, tf.float32, tf.bool],
        )
        totals = tf.reshape(tf.where(skipped, -math.inf, -losses), tf.shape(scores.lengths))
        gradients = tf.reshape(gradients, tf.shape(values))
        return totals, lambda upstream: -upstream[:, None, None] * gradients

    return log_total(scores.values)


def served_automaton(server: Server, names: tf.Tensor, scores: Padded, labels: Padded) -> Automaton:
    fields = tf.numpy_function(
        server.automata,
        [names, *labels, scores.values.shape[2], scores.lengths],
        [tf.float32 if "weights" in name else tf.int64 for name in Automaton._fields],
    )
    ranks = (1 if name in ("edge_counts", "start") else 2 for name in Automaton._fields)
    return Automaton(*(tf.ensure_shape(x, [None] * n) for x, n in zip(fields, ranks, strict=True)))
