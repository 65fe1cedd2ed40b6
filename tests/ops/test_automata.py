import numpy as np
import pytest
import tensorflow as tf

from t2t import UserError, ops
from tests.helpers import log_softmax
from tests.ops.references import finite_differences, gradients, normal, spoiled

FRAMES, COUNTS = [4, 3, 0, 4, 2], [9, 6, 9, 0, 8]


def random_automaton():
    generator = np.random.default_rng(3)
    ends = [spoiled(generator.integers(0, 3, [5, 9]), COUNTS, -99) for _ in range(3)]
    finals = np.where([[1, 0, 1]] * 5, normal(5, 3), -np.inf).astype("f")
    return ops.Automaton(*ends, spoiled(normal(5, 9), COUNTS), COUNTS, [0, 1, 2, 0, 1], finals)


AUTOMATON = random_automaton()


def paths(b, segment_scores, state=None, t=0):
    """Yields each whole path's score, and its (start, length less 1, emission) for each edge."""
    state = AUTOMATON.start[b] if state is None else state
    if t == FRAMES[b]:
        yield float(AUTOMATON.final_weights[b, state]), []
    edges = zip(*(field[b, : COUNTS[b]] for field in AUTOMATON[:4]), strict=True)
    for source, target, emission, weight in edges:
        for extra in range(min(segment_scores.shape[1], FRAMES[b] - t) if source == state else 0):
            for score, rest in paths(b, segment_scores, target, t + extra + 1):
                step = t, extra, emission
                yield score + float(weight) + float(segment_scores[step]), [step, *rest]


def total(b, segment_scores):
    return np.logaddexp.reduce([-np.inf, *(score for score, _ in paths(b, segment_scores))])


@pytest.mark.parametrize("kind", ["any", "by state", "chain"])
def test_baum_welch_and_viterbi_match_brute_force(kind, monkeypatch):
    """Chains have code of their own, and so do others whose states each have one emission."""
    own = AUTOMATON
    if kind == "chain":
        ends = np.sort([own.sources, own.targets], 0)
        own = own._replace(sources=ends[0], targets=ends[1])
    if kind != "any":
        own = own._replace(emissions=np.asarray(own.targets) // 2 * 2)
    monkeypatch.setitem(globals(), "AUTOMATON", own)
    scores = spoiled(2 * normal(5, 4, 3) + 5, FRAMES)
    totals, posteriors = ops.forward_backward(scores, FRAMES, AUTOMATON)
    best, emissions = ops.viterbi(scores, FRAMES, AUTOMATON)
    np.testing.assert_allclose(totals, [total(b, scores[b, :, None]) for b in range(5)], rtol=1e-6)
    has_path = np.isfinite(totals)
    assert has_path.sum() >= 3 and not has_path[3] and (best[~has_path] == -np.inf).numpy().all()
    assert not (posteriors[~has_path].numpy().any() or emissions[~has_path].numpy().any())
    [d_total] = gradients(lambda x: 2 * ops.forward_backward(x, FRAMES, AUTOMATON)[0], scores)
    [d_best] = gradients(lambda x: ops.viterbi(x, FRAMES, AUTOMATON)[0], scores)
    np.testing.assert_array_equal(d_total, 2 * posteriors)
    for b in np.flatnonzero(has_path):
        [slopes] = finite_differences(lambda x, b=b: total(b, x[:, None]), np.nan_to_num(scores[b]))
        np.testing.assert_allclose(posteriors[b], slopes, atol=1e-5)
        score, steps = max(paths(b, scores[b, :, None]))
        assert best[b].numpy() == pytest.approx(score, rel=1e-6)
        assert emissions[b].numpy().tolist() == [c for _, _, c in steps] + [0] * (4 - FRAMES[b])
        assert np.argwhere(d_best[b]).tolist() == [[t, c] for t, _, c in steps]


def test_segmental_matches_brute_force():
    scores, model = normal(5, 4, 3, 3), normal(3)
    for b, t, extra in np.ndindex(5, 4, 3):
        if t + extra >= FRAMES[b]:
            scores[b, t, extra] = np.nan

    def ours(x, length_model):
        return ops.segmental_forward_backward(x, FRAMES, AUTOMATON, length_model, scale=0.5)

    def reference(x, length_model):
        return [total(b, 0.5 * x[b] + length_model[:, None]) for b in (0, 1, 2, 4)]

    totals, posteriors = ours(scores, model)
    np.testing.assert_allclose(np.delete(totals, 3), reference(scores, model), atol=1e-5)
    assert totals[3] == -np.inf
    expected = finite_differences(reference, np.nan_to_num(scores), model)
    for found, slopes in zip(
        gradients(lambda *x: ours(*x)[0], scores, model), expected, strict=True
    ):
        np.testing.assert_allclose(found, slopes, atol=1e-5)
    np.testing.assert_allclose(0.5 * posteriors, expected[0], atol=1e-5)


def test_the_known_answers():
    automaton = ops.hmm_automaton([range(5)], [5])
    log_total, posteriors = ops.forward_backward(np.full([1, 7, 5], -np.log(5)), [7], automaton)
    assert -log_total[0].numpy() == pytest.approx(8.55801582, rel=1e-6)
    rows = "15 0 0 0 0, 5 10 0 0 0, 1 8 6 0 0, 0 3 9 3 0, 0 0 6 8 1, 0 0 0 10 5, 0 0 0 0 15"
    fifteenths = [list(map(int, row.split())) for row in rows.split(",")]
    np.testing.assert_allclose(15 * posteriors[0], fifteenths, atol=1e-5)

    stretched = np.maximum(1 - abs(np.linspace(0, 4, 7)[:, None] - np.arange(5)), 0)
    score, path = ops.viterbi(tf.math.log(stretched[None]), [7], automaton)
    assert score[0].numpy() == pytest.approx(-1.6218603, rel=1e-6)
    assert path[0].numpy().tolist() == [0, 1, 1, 2, 3, 3, 4]


def test_hmm_states_and_weights():
    automaton = ops.hmm_automaton(
        [[2, 0], [1, -5]], [2, 1], 2, loop_weight=-1.0, forward_weight=-10.0
    )
    totals, _ = ops.forward_backward(np.zeros([2, 6, 6]), [6, 3], automaton)
    np.testing.assert_allclose(totals, [np.log(10) - 42, np.log(2) - 21], rtol=1e-6)
    assert ops.viterbi(np.zeros([2, 4, 6]), [4, 2], automaton)[1].numpy().tolist() == [
        [4, 5, 0, 1],
        [2, 3, 0, 0],
    ]


def test_the_lowest_edge_wins_a_tie():
    def winner(targets, emissions):
        automaton = ops.Automaton(
            [[0, 0]], [targets], [emissions], [[0.0, 0.0]], [2], [0], [[0.0, 0.0]]
        )
        return int(ops.viterbi(np.zeros([1, 1, 3]), [1], automaton)[1][0, 0])

    assert [winner([1, 1], [2, 1]), winner([1, 0], [2, 1]), winner([0, 1], [1, 2])] == [2, 2, 1]


@pytest.mark.parametrize("is_chain", [True, False])
@pytest.mark.parametrize(("blank", "label_loop"), [(0, True), (0, False), (-1, True)])
def test_the_ctc_automaton_gives_the_ctc_loss(blank, label_loop, is_chain):
    labels, counts, frames = (
        np.random.default_rng(0).integers(1, 4, [4, 50]),
        [50, 7, 0, 0],
        [3000, 20, 9, 0],
    )
    scores = log_softmax(5 * normal(4, 3000, 5)).astype("f")
    automaton = ops.ctc_automaton(
        spoiled(labels, counts, -1), counts, blank, label_loop, num_classes=5
    )
    if not is_chain:  # Its states are numbered backwards.
        last = automaton.final_weights.shape[1] - 1
        automaton = automaton._replace(
            **{name: last - getattr(automaton, name) for name in ("sources", "targets", "start")},
            final_weights=automaton.final_weights[:, ::-1],
        )
    totals, posteriors = ops.forward_backward(scores, frames, automaton)

    def loss(x):
        return ops.ctc_loss(x, labels, frames, counts, blank, label_loop)

    np.testing.assert_allclose(-totals, loss(scores), rtol=1e-5)
    expected = spoiled(np.exp(scores), frames, 0) - gradients(loss, scores)[0]
    np.testing.assert_allclose(posteriors, expected, atol=1e-4)


@pytest.mark.parametrize("op", [ops.forward_backward, ops.viterbi])
def test_nan_reaches_the_result(op):
    assert np.isnan(op([[[0.0], [np.nan], [0.0]]], [3], ops.hmm_automaton([[0]], [1]))[0][0])


@pytest.mark.parametrize("op", [ops.forward_backward, ops.viterbi, ops.segmental_forward_backward])
@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"targets": [[1, 2]]}, "Sequence 0: the target of edge 1 is 2, out of range for 2 states"),
        ({"emissions": [[3, 0]]}, "the emission of edge 0 is 3, out of range for 3 classes"),
        ({"start": [-1]}, "the start is -1"),
        ({"edge_counts": [3]}, "edge_counts is 3, but there is room for 2"),
        ({"weights": [[0, np.nan]]}, "a weight of the automaton is NaN"),
        ({"weights": [[0.0]]}, "Sizes differ: 2 in axis 1 of sources, but 1 in axis 1 of weights"),
    ],
)
def test_bad_automata(op, change, message):
    scores = np.zeros([1, 2, 1, 3] if op is ops.segmental_forward_backward else [1, 2, 3])
    with pytest.raises(tf.errors.InvalidArgumentError, match=message):
        op(scores, [2], ops.hmm_automaton([[1]], [1])._replace(**change))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (([[1], [0]], [1, 1]), r"Sequence 1:.*A label is the blank"),
        (([[-1]], [1]), "A label is out of range"),
        (([[1]], [2]), "label_lengths must be from 0"),
        (([[1]], [1, 1]), "Batch sizes differ"),
        (([[1]], [1], -1), "pass num_classes"),
    ],
)
@pytest.mark.parametrize(
    "trace", [lambda f: f, tf.function(autograph=False)], ids=["eager", "traced"]
)
def test_bad_labels(trace, arguments, message):
    with pytest.raises((tf.errors.InvalidArgumentError, UserError), match=message):
        trace(lambda: ops.ctc_automaton(*arguments))()
