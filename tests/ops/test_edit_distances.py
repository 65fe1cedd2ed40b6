import numpy as np
import pytest
import tensorflow as tf
from hypothesis import given
from hypothesis import strategies as st

from t2t import ops
from t2t.features import Padded
from t2t.layers.distillation import optimal_completion_loss
from tests.helpers import log_softmax
from tests.ops.references import levenshtein_row, normal

words = st.lists(st.integers(0, 3), max_size=7)
pairs = st.lists(st.tuples(words, words), min_size=1, max_size=4)
CANDIDATES = [0, 1, 2, 3, 4]


def padded(rows):
    a, b = (Padded.from_rows(side) for side in zip(*rows, strict=True))
    return *a, *b


@pytest.mark.parametrize(
    "alphabet", [[0, 1, 2], [-(2**63), -1, 2**32, 0, 2**63 - 1], range(9000)], ids=str
)
def test_distances_across_the_boundaries_of_words(alphabet):
    generator, sizes = np.random.default_rng(0), [0, 1, 63, 64, 65, 128, 129, 256, 257, 600]
    rows = []
    for m, n in [(m, n) for m in sizes for n in sizes]:
        b = generator.choice(np.array(alphabet), n)
        unrelated = generator.choice(np.array(alphabet), m)
        rows.append((np.where(generator.random(m) < 0.2, unrelated, np.resize(b[3:], m)), b))
    assert ops.edit_distance(*padded(rows)).numpy().tolist() == [
        levenshtein_row(*x)[-1] for x in rows
    ]


@given(pairs)
def test_optimal_completions(rows):
    found = ops.optimal_completion_edit_distance(*padded(rows))
    assert found.numpy().tolist() == [levenshtein_row(a, b).min() for a, b in rows]
    found = ops.optimal_completion_edit_distance_per_successor(*padded(rows), CANDIDATES)
    assert found.numpy().tolist() == [
        [levenshtein_row([*a, c], b).min() for c in CANDIDATES] for a, b in rows
    ]


def test_the_known_optimal_completions():
    rows = [([1], []), ([1], [1, 2]), ([1], [3, 1])]
    assert ops.optimal_completion_edit_distance(*padded(rows)).numpy().tolist() == [1, 0, 1]


@given(pairs)
def test_row_by_row(rows):
    a, a_lengths, b, b_lengths = padded(rows)
    row = ops.edit_distance_first_row(b, b_lengths)
    for i in range(a.shape[1]):
        row = ops.edit_distance_next_row(row, a[:, i], b, b_lengths, ended=i >= a_lengths)
    assert (
        row.numpy().tolist()
        == Padded.from_rows(levenshtein_row(*x) for x in rows).values.numpy().tolist()
    )
    ended = [index % 2 == 1 for index in range(len(rows))]
    for reduction, pick in ("min", min), ("last", lambda x: x[-1]):
        found = ops.edit_distance_next_row_reduced(
            row, CANDIDATES, b, b_lengths, reduction, 2, ended
        )
        assert found.numpy().tolist() == [
            [pick(levenshtein_row(x if stops or c == 2 else [*x, c], y)) for c in CANDIDATES]
            for (x, y), stops in zip(rows, ended, strict=True)
        ]


def test_distillation_aims_at_the_successors_of_the_papers_example():
    """Table 1 of Sabour et al. has the target SUNDAY and the sample SATURDAY."""
    letters = "_$SUNDAYTR"
    optimal = ["S", "U", "UN", "UND", "N", "ND", "A", "Y", "$"]
    rows = [
        [[letters.index(c) for c in word] for word in pair]
        for pair in (("SATURDAY$", "SUNDAY$"), ("", ""))
    ]
    values, logits = padded(rows), normal(2, 9, 10)
    total, count = optimal_completion_loss(logits, Padded(*values[:2]), Padded(*values[2:]))
    log_probs = log_softmax(logits[0])
    terms = [
        -np.log(len(x)) - np.mean([log_probs[i, letters.index(c)] for c in x])
        for i, x in enumerate(optimal)
    ]
    assert (float(total), float(count)) == (pytest.approx(sum(terms), rel=1e-5), 9)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: ops.edit_distance([[1]], [2], [[1]], [1]), "Sequence 0: a_lengths is 2"),
        (lambda: ops.edit_distance([[1]], [1], [[1], [2]], [1, 1]), "Batch sizes differ"),
        (lambda: ops.edit_distance_next_row([[0]], [1], [[1]], [1]), "b with one more column"),
    ],
)
def test_mistakes(call, message):
    with pytest.raises(tf.errors.InvalidArgumentError, match=message):
        call()
