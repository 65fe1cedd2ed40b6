import collections

import numpy as np
import pytest
import tensorflow as tf

from t2t import UserError, ops
from tests.helpers import log_softmax
from tests.ops import references
from tests.ops.references import gradients, normal, spoiled

FRAMES, COUNTS = [5, 4, 3, 0, 5], [3, 2, 0, 0, 1]
LABELS = np.array([[1, 2, 2], [2, 2, 9], [9, 9, 9], [9, 9, 9], [1, -7, 9]])
LOGITS = 2 * normal(5, 5, 4)


@pytest.mark.parametrize("label_loop", [True, False])
@pytest.mark.parametrize("blank", [0, -1])
def test_the_loss_and_its_gradient_match_brute_force(blank, label_loop):
    def reference(logits, b):
        totals = references.ctc_by_brute_force(log_softmax(logits), blank % 4, label_loop)
        return -totals[tuple(LABELS[b, : COUNTS[b]])]

    def ours(logits):
        return ops.ctc_loss(logits, LABELS, FRAMES, COUNTS, blank, label_loop)

    logits = spoiled(LOGITS, FRAMES)
    expected = [reference(LOGITS[b, :n], b) if n else 0 for b, n in enumerate(FRAMES)]
    np.testing.assert_allclose(ours(logits), expected, atol=1e-5)
    [found] = gradients(lambda x: ours(x) * [1, 3, 1, 1, 1], logits)
    [slopes] = references.finite_differences(lambda x: reference(x, 1), LOGITS[1, :4])
    np.testing.assert_allclose(found[1, :4], 3 * slopes, atol=1e-5)
    np.testing.assert_array_equal(found, spoiled(found, FRAMES, 0))


def test_flat_labels_of_any_integer_type_match_tensorflow():
    generator = np.random.default_rng(0)
    frames, counts = generator.integers(60, 91, 9), generator.integers(1, 31, 9)
    labels, logits = generator.integers(1, 19, [9, 30]), 3 * normal(9, 90, 19)
    flat = np.concatenate([row[:n] for row, n in zip(labels, counts, strict=True)])

    def theirs(x):
        return tf.nn.ctc_loss(labels, x, counts, frames, logits_time_major=False, blank_index=0)

    @tf.function(input_signature=[tf.TensorSpec([None, None, 19])], autograph=False)
    def ours(x):
        loss = ops.ctc_loss(x, flat.astype(np.uint8), frames.astype(np.int16), counts)
        assert loss.shape == [9]
        return loss

    np.testing.assert_allclose(ours(logits), theirs(logits), rtol=1e-5)
    np.testing.assert_allclose(gradients(ours, logits), gradients(theirs, logits), atol=3e-4)


@pytest.mark.parametrize(
    ("frames", "count", "scale"), [(10_000, 300, 1), (10_000, 40, 100), (60, 20, 1e4)]
)
def test_long_sequences_and_sharp_peaks_stay_accurate(frames, count, scale):
    logits, labels = scale * normal(1, frames, 8), np.random.default_rng(0).integers(1, 8, count)
    loss, gradient = references.ctc_by_recurrence(log_softmax(logits[0].astype(float)), labels)

    def ours(x):
        return ops.ctc_loss(x, [labels], [frames], [count])

    np.testing.assert_allclose(ours(logits), [loss], rtol=2e-7)
    np.testing.assert_allclose(gradients(ours, logits)[0][0], gradient, atol=1e-4)


def test_a_sure_model_has_a_tiny_loss_and_an_impossible_one_an_infinite_loss():
    def loss_and_gradient(logits):
        def loss(x):
            return ops.ctc_loss(x, [[1, 2]], [3], [2])

        logits = np.array([logits], np.float32)
        return float(loss(logits)[0]), gradients(loss, logits)[0]

    assert 0 <= loss_and_gradient(50 * np.eye(3)[[1, 0, 2]])[0] < 1e-6
    loss, gradient = loss_and_gradient([[0, 0, -np.inf]] * 3)
    assert loss == np.inf and not gradient.any()
    for poison in np.nan, np.inf:
        loss, gradient = loss_and_gradient([[0, 0, 0], [0, poison, 0], [0, 0, 0]])
        assert np.isnan(loss) and np.isnan(gradient).all()


def test_too_few_frames_raise_or_are_skipped():
    arguments = [[1, 1, 2], [1, 2, 1]], [3, 3], [3, 3]
    with pytest.raises(
        tf.errors.InvalidArgumentError, match="Sequence 0 has no alignment: its 3 labels need 4"
    ):
        ops.ctc_loss(LOGITS[:2], *arguments)
    loss, skipped = ops.ctc_loss_and_skipped(LOGITS[:2], *arguments)
    assert skipped.numpy().tolist() == [True, False] and loss[0] == 0 < loss[1]
    [gradient] = gradients(lambda x: ops.ctc_loss(x, *arguments, infeasible="skip"), LOGITS[:2])
    assert not gradient[0].any() and gradient[1].any()
    assert ops.ctc_loss(LOGITS[:2], *arguments, label_loop=False)[0] > 0


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"labels": [[[1]]]}, "but has rank 3"),
        ({"labels": [1, 2]}, "2 flat labels, but the sum of label_lengths is 3"),
        (
            {"labels": [[1, 2]]},
            "Batch sizes differ: 2 in axis 0 of logits, but 1 in axis 0 of labels",
        ),
        ({"logit_lengths": [5, -1]}, "Sequence 1: logit_lengths is negative: -1"),
        (
            {"logit_lengths": [2**32 + 1, 5]},
            "Sequence 0: logit_lengths is 4294967297, but there is room for 5",
        ),
        ({"label_lengths": [2, 3]}, "Sequence 1: label_lengths is 3"),
        (
            {"labels": [[1, 2**32 + 1], [1, 1]]},
            "Sequence 0: label 1 is 4294967297, out of range for 4",
        ),
        ({"labels": [[1, 2], [0, 1]]}, "Sequence 1: label 0 is 0, which is the blank"),
        ({"blank": -5}, "The blank is -5, but there are 4 classes"),
        ({"logits": LOGITS[0]}, "logits must have rank 3"),
        ({"labels": [[1.0, 2.0], [1.0, 1.0]]}, "labels must be integers"),
        ({"infeasible": "ignore"}, "Choose from: error, skip"),
    ],
)
def test_each_mistake_has_its_own_message(change, message):
    good = {
        "logits": LOGITS[:2],
        "labels": [[1, 2], [3, 0]],
        "logit_lengths": [5, 5],
        "label_lengths": [2, 1],
    }
    with pytest.raises((tf.errors.InvalidArgumentError, UserError), match=message):
        ops.ctc_loss(**good | change)


def test_a_table_that_is_too_large_is_refused():
    with pytest.raises(tf.errors.InvalidArgumentError, match="exceeds the limit"):
        ops.ctc_loss(tf.zeros([1, 90_000, 2]), tf.ones([1, 40_000], tf.int32), [90_000], [40_000])


@pytest.mark.parametrize("label_loop", [True, False])
@pytest.mark.parametrize("blank", [0, -1])
def test_decoding_matches_brute_force(blank, label_loop):
    logits = spoiled(LOGITS, FRAMES)
    greedy, counts = ops.ctc_greedy_decode(logits, FRAMES, blank, label_loop)
    beams = ops.ctc_beam_search(logits, FRAMES, 400, blank, label_loop)
    for b, frames in enumerate(FRAMES):
        expected = references.collapse(LOGITS[b, :frames].argmax(1), blank % 4, label_loop)
        assert tuple(greedy[b, : counts[b]].numpy()) == expected
        totals = references.ctc_by_brute_force(
            log_softmax(LOGITS[b])[:frames], blank % 4, label_loop
        )
        labels, lengths, scores = (part[b].numpy() for part in beams)
        found = {
            tuple(x[:n]): s for x, n, s in zip(labels, lengths, scores, strict=True) if s > -np.inf
        }
        assert (
            found == pytest.approx(totals, abs=1e-4) and (np.diff(scores[: len(found)]) <= 0).all()
        )


def plain_prefix_search(probabilities, width):
    """Each prefix has the probability of ending in a blank, and of ending in its last label."""
    beam = {(): np.array([1.0, 0.0])}
    for frame in probabilities:
        grown = collections.defaultdict(lambda: np.zeros(2))
        for prefix, ends in beam.items():
            grown[prefix] += [ends.sum() * frame[0], ends[1] * frame[prefix[-1]] if prefix else 0]
            for c in range(1, len(frame)):
                grown[*prefix, c][1] += (ends[0] if prefix[-1:] == (c,) else ends.sum()) * frame[c]
        beam = dict(sorted(grown.items(), key=lambda item: -item[1].sum())[:width])
    return beam


def test_a_narrow_beam_matches_a_plain_one():
    logits = 2 * normal(6, 40, 5)
    for row, *found in zip(logits, *ops.ctc_beam_search(logits, [40] * 6, 4), strict=True):
        expected = plain_prefix_search(np.exp(log_softmax(row)), 4)
        assert [tuple(x[:n].numpy()) for x, n in zip(*found[:2], strict=True)] == list(expected)
        np.testing.assert_allclose(
            found[2], np.log([x.sum() for x in expected.values()]), rtol=1e-5
        )
