"""Each topology's sums, alignments and searches, against a list of all its paths."""

import itertools

import numpy as np
import pytest
import tensorflow as tf
from numpy import logaddexp

from t2t.dims import Dim
from t2t.features import Padded
from t2t.layers import topologies
from t2t.layers.module import Context, Module
from tests.helpers import log_softmax
from tests.ops.references import normal, spoiled

VOCAB, FRAMES, LONGEST = Dim("vocab", 4), 5, 2
TRANSCRIPTS = [(2, 3), (3, 3), (2,), (), (2, 3, 2, 3, 2, 3)]


def cuts(total):
    """Every way to write it as a sum, in order."""
    if not total:
        yield ()
    for first in range(1, total + 1):
        yield from ((first, *rest) for rest in cuts(total - first))


def segmentations(frames):
    """Lists of (label, first frame, length)."""
    for lengths in cuts(frames):
        starts = [0, *itertools.accumulate(lengths)]
        for labels in itertools.product([0, 2, 3], repeat=len(lengths)):
            yield list(zip(labels, starts, lengths, strict=False))


def hmm_scores(states):
    def of(scores, label, start, length):
        if not label:
            return [scores[start, 0]] * (length == 1)
        ways = (np.repeat(range(states), x) for x in cuts(length) if len(x) == states)
        turns = length * np.log(0.5) * (states == 1)
        return [
            scores[range(start, start + length), label * states + x].sum() + turns for x in ways
        ]

    return of


def segment_scores(scores, label, start, length):
    inside, first, last = np.split(scores, 3, 1)
    whole = inside[start : start + length, label].sum() + 0.3 * length**2
    return [whole + first[start, label] + last[start + length - 1, label]] * (length <= LONGEST)


def all_paths(scores, of):
    for segments in segmentations(len(scores)):
        spoken = [each for each in segments if each[0]]
        for parts in itertools.product(*(of(scores, *each) for each in segments)):
            yield sum(parts), tuple(each[0] for each in spoken), spoken


def spans_of(path, row):
    ends = np.flatnonzero(path.closes[row])
    triples = zip(path.labels[row].numpy()[ends], [0, *(ends + 1)], ends, strict=False)
    return [(label, start, end + 1 - start) for label, start, end in triples if label]


@pytest.mark.parametrize("states", [1, 2, 0], ids=["one state", "two states", "segments"])
def test_against_brute_force(states):
    if states:
        topology, of = (
            topologies.Hmm(Module(), "hmm", topologies.Alphabet(VOCAB, 1), states),
            hmm_scores(states),
        )
    else:
        topology, of = (
            topologies.Segments(Module(), "crf", topologies.Alphabet(VOCAB, 1), LONGEST),
            segment_scores,
        )
        topology.length_model.assign(0.3 * np.arange(1, LONGEST + 1) ** 2)
    lengths = [FRAMES, FRAMES, FRAMES - 1, 2, FRAMES]
    values = log_softmax(2 * normal(5, FRAMES, topology.classes.size)).astype("f")
    scores = Padded(tf.constant(spoiled(values, lengths)), tf.constant(lengths))
    labels = Padded.from_rows(TRANSCRIPTS)
    totals, aligned = topology.log_total(scores, labels), topology.align(scores, labels)
    [(found, _)] = topology.search(scores, 4, penalty=0.7)
    for row, transcript in enumerate(TRANSCRIPTS):
        paths = list(all_paths(values[row, : lengths[row]], of))
        own = [path for path in paths if path[1] == transcript]
        whole = 0 if states else logaddexp.reduce([path[0] for path in paths])
        assert float(totals[row]) == pytest.approx(
            logaddexp.reduce([x[0] for x in own]) - whole, abs=1e-4
        )
        assert float(aligned.score[row]) == pytest.approx(max(own, default=[-np.inf])[0], abs=1e-4)
        if own and (states, transcript) != (1, (3, 3)):  # There, boundaries tie.
            assert spans_of(aligned, row) == max(own)[2]
        best = max(paths, key=lambda path: path[0] - 0.7 * len(path[1]))
        assert tuple(found.values[row, : found.lengths[row]].numpy()) == best[1]


def test_a_ctc_alignment_gives_each_label_its_frames():
    scores = Padded(tf.one_hot([[0, 2, 2, 0, 2, 3, 3, 3]], 4, 0.0, -5.0), tf.constant([7]))
    path = topologies.Ctc(Module(), "ctc", topologies.Alphabet(VOCAB, 1)).align(
        scores, Padded.from_rows([[2, 2, 3]])
    )
    assert spans_of(path, 0) == [(2, 1, 2), (2, 4, 1), (3, 5, 2)]


def test_the_prior_is_a_moving_mean_of_real_frames():
    prior, context = topologies.Prior(Module(), "prior", VOCAB, 0.5), Context(training=True)
    values = log_softmax(normal(2, 3, 4)).astype("f")
    scores = prior(Padded(tf.constant(spoiled(values, [3, 1])), tf.constant([3, 1])), context)
    np.testing.assert_allclose(scores[0], values[0] + 0.5 * np.log(4), atol=1e-6)
    [(_, mean)] = context.notes.updates
    expected = 0.99 / 4 + 0.01 * np.exp([*values[0], values[1, 0]]).mean(0)
    np.testing.assert_allclose(mean, expected, atol=1e-6)
