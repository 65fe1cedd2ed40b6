"""The transducer's loss and its searches, against every path."""

import itertools

import numpy as np
import pytest
import tensorflow as tf

from t2t import ops
from t2t.dims import Dim
from t2t.features import Padded
from t2t.layers.module import Module
from t2t.layers.topologies import Alphabet
from t2t.layers.transducer import Transducer
from t2t.ops import transducer


def brute_force(logits, labels):
    """For [T, U + 1, C]. TensorFlow gives its gradient."""
    log_probs, totals = tf.nn.log_softmax(tf.cast(logits, tf.float64)), []
    for frames in itertools.combinations_with_replacement(range(len(logits)), len(labels)):
        steps = [(t, u, labels[u]) for u, t in enumerate(frames)]
        steps += [(t, sum(x <= t for x in frames), 0) for t in range(len(logits))]
        totals.append(tf.reduce_sum(tf.gather_nd(log_probs, steps)))
    return -tf.cast(tf.reduce_logsumexp(totals), tf.float32)


def with_gradients(function, *arrays):
    tensors = [tf.constant(each, tf.float32) for each in arrays]
    with tf.GradientTape() as tape:
        tape.watch(tensors)
        losses = function(*tensors)
        total = tf.reduce_sum(losses * tf.range(1.0, 1 + tf.size(losses, tf.float32)))
    return [losses, *map(tf.convert_to_tensor, tape.gradient(total, tensors))]


def test_the_known_answers():
    t, u, k = np.ogrid[:3, :3, :3]
    logits = np.stack([np.sin(1 + t + 2 * u + 3 * k)] * 3)
    given = [[1, 2], [2, 2], [0, 0]], [3, 1, 3], [2, 2, 0]
    losses, gradient = with_gradients(lambda x: ops.transducer_loss(x, *given), logits)
    np.testing.assert_allclose(losses, [5.236415, 3.905857, 2.603244], atol=1e-5)
    np.testing.assert_allclose(gradient[0, 0, 0], [-0.184996, -0.223866, 0.408861], atol=1e-5)
    np.testing.assert_allclose(gradient[0, 1, 1], [-0.036679, 0.269185, -0.232507], atol=1e-5)


@pytest.mark.parametrize("piece", [1, 200, 2**19])
def test_loss_and_gradients_equal_brute_force_in_pieces_of_any_size(monkeypatch, piece):
    monkeypatch.setattr(transducer, "_PIECE", piece)
    random = np.random.default_rng(0)
    frames, counts, labels = [5, 1, 3], [2, 3, 0], [[3, 3, -7], [1, 2, 1], [9, 9, 9]]
    parts = [random.normal(size=x) for x in ([3, 5, 6], [3, 4, 6], [6, 4], [4])]

    def logits(a, b, kernel, bias):
        return tf.tanh(a[:, :, None] + b[:, None]) @ kernel + bias

    def exact(*parts):
        rows = zip(logits(*parts), frames, counts, labels, strict=True)
        return tf.stack([brute_force(x[:t, : u + 1], y[:u]) for x, t, u, y in rows])

    expected = with_gradients(exact, *parts)
    whole = with_gradients(
        lambda *x: ops.transducer_loss(logits(*x), labels, frames, counts), *parts
    )
    parts[0][1, 1:] = parts[1][2, 1:] = np.nan  # Padding is never read.
    joint = tf.function(lambda *x: ops.transducer_joint_loss(*x, labels, frames, counts))
    for found in whole, with_gradients(joint, *parts):
        for ours, theirs in zip(found, expected, strict=True):
            np.testing.assert_allclose(ours, theirs, atol=1e-4)


def test_edge_cases_and_mistakes():
    logits = np.zeros([3, 2, 2, 3], "f")
    logits[2, 0, 0] = np.nan
    losses = ops.transducer_loss(logits, [[1]] * 3, [0, 0, 2], [1, 0, 1])
    np.testing.assert_array_equal(losses, [np.inf, 0, np.nan])
    for given, message in (
        (([[1], [3], [1]], [2] * 3, [1] * 3), "Sequence 1: Labels must be from 1 to 2"),
        (([[1, 1]] * 3, [2] * 3, [1] * 3), "one more prediction"),
        (([[1]] * 3, [2, 3, 2], [1] * 3), "Sequence 1: logit_lengths is 3"),
    ):
        with pytest.raises(tf.errors.InvalidArgumentError, match=message):
            ops.transducer_loss(logits, *given)


def test_the_searches_and_the_alignment():
    layer = Transducer(Module(), "own", Alphabet(Dim("vocab", 4), 1), width=6, history=2)
    layer.offsets.assign([1.5, 0, 0, 0])
    scores = Padded(tf.random.stateless_normal([2, 3, 6], [1, 2]) * 2, tf.constant([3, 2]))
    every = [list(x) for n in range(7) for x in itertools.product([2, 3], repeat=n)]
    beams, [(greedy, _)] = layer.search(scores, 24, 0.0), layer.search(scores, 1, -2.0)
    for row, time in enumerate([3, 2]):
        copies = Padded(*(tf.gather(each, [row] * len(every)) for each in scores))
        totals = layer.log_total(copies, Padded.from_rows(every)).numpy()
        found = [x.values[row, : x.lengths[row]].numpy().tolist() for x, _ in beams[:3]]
        assert found == [every[index] for index in np.argsort(-totals)[:3]]
        ids, frames = [0, 0], []
        for t in range(time):
            for _ in range(8):
                step = layer._log_probs(scores.values[row, t][None], tf.constant([[ids[-2:]]]))
                if not (best := int(np.argmax(step[0, 0] + [0, 2, 2, 2]))):
                    break
                ids.append(best)
        assert greedy.values[row, : greedy.lengths[row]].numpy().tolist() == ids[2:] != []
    frames = layer.align(scores, Padded.from_rows([[2, 3, 3, 2], [3, 2, 2, 3]])).frames.numpy()
    assert (np.diff(frames) >= 0).all() and (frames < [[3], [2]]).all()
