"""The contenders in summing over paths: the CTC kernel, and Baum-Welch on CTC's automaton."""

import numpy as np

import t2t
from benchmarks.speed.turns import Entry

BATCH, FRAMES, CLASSES, LABELS = 32, 500, 64, 100


def loss_and_gradient(by_automaton: bool) -> Entry:
    t2t.runtime.tune_for_command()
    ops, random = t2t.ops, np.random.default_rng(0)
    import tensorflow as tf

    logits = tf.constant(random.standard_normal([BATCH, FRAMES, CLASSES], np.float32))
    labels = random.integers(1, CLASSES, [BATCH, LABELS])
    frames, counts = [FRAMES] * BATCH, [LABELS] * BATCH
    automaton = ops.ctc_automaton(labels, counts)

    @tf.function(autograph=False)
    def both(x: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        if by_automaton:
            loss = -ops.forward_backward(tf.nn.log_softmax(x), frames, automaton)[0]
        else:
            loss = ops.ctc_loss(x, labels, frames, counts)
        return tf.reduce_mean(loss), tf.gradients(loss, x)[0]

    return lambda: both(logits), lambda: {"loss": float(both(logits)[0])}
