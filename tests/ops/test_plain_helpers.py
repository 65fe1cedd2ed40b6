import numpy as np
import pytest
import tensorflow as tf
from hypothesis import given
from hypothesis import strategies as st

from t2t import UserError, ops
from tests.helpers import log_softmax
from tests.ops.references import finite_differences, gradients, normal, spoiled

TARGETS = ops.SparseTargets(
    times=[[0, 0, 2, 0], [1, 99, 99, 99]],
    classes=[[3, 1, 0, 1], [2, -1, -1, -1]],
    weights=[[0.5, 0.25, 2.0, 0.5], [0.1, np.nan, np.nan, np.nan]],
    counts=[4, 1],
)
DENSE = np.array([[[0, 0.75, 0, 0.5], [0] * 4, [2, 0, 0, 0]], [[0] * 4, [0, 0, 0.1, 0], [0] * 4]])


def test_the_known_numbers_of_chunks():
    lengths, counts = [1, 50, 51, 60, 61, 100, 101], [1, 1, 2, 2, 3, 6, 7]
    assert [ops.chunk(np.ones([1, n]), [n], 50, 10)[0].shape[1] for n in lengths] == counts
    _, mask = ops.chunk(np.ones([7, 101]), lengths, 50, 10)
    assert mask.numpy().any(2).sum(1).tolist() == counts


@given(st.lists(st.integers(0, 12), min_size=1, max_size=3), st.integers(1, 4), st.integers(0, 3))
def test_unchunk_undoes_chunk(lengths, step, overlap):
    x = normal(len(lengths), 12, 2)
    chunks, mask = ops.chunk(spoiled(x, lengths), lengths, step + overlap, step)
    for b, n, i in np.argwhere(mask):
        assert (chunks.numpy()[b, n, i] == x[b, n * step + i]).all()
    np.testing.assert_allclose(
        ops.unchunk(chunks, mask, step, 12), spoiled(x, lengths, 0), atol=1e-6
    )


def test_unchunk_averages_overlaps():
    joined = ops.unchunk([[[1.0, 2, 3], [5, 6, 7]]], np.ones([1, 2, 3], bool), 2, 5)
    assert joined.numpy().tolist() == [[1, 2, 4, 6, 7]]
    with pytest.raises(UserError, match="step <= size"):
        ops.chunk(np.ones([1, 9]), [9], 2, 3)


def test_sparse_targets():
    np.testing.assert_allclose(TARGETS.to_dense(3, 4), DENSE)
    largest, best = TARGETS.max_and_argmax(3, 4)
    np.testing.assert_allclose(largest, DENSE.max(2))
    np.testing.assert_array_equal(best, DENSE.argmax(2))

    def reference(logits):
        return -(DENSE * log_softmax(logits)).sum(2)

    logits = normal(2, 3, 4)
    garbled = spoiled(logits, [3, 2])
    np.testing.assert_allclose(TARGETS.cross_entropy(garbled), reference(logits), atol=1e-6)
    np.testing.assert_allclose(
        gradients(TARGETS.cross_entropy, garbled), finite_differences(reference, logits), atol=1e-5
    )
    with pytest.raises(tf.errors.InvalidArgumentError, match=r"Sequence 0:.*class is out of range"):
        TARGETS.to_dense(3, 3)


def test_ranges_to_dense():
    data, ranges = np.arange(1, 9), [[[2, 4], [0, 2]], [[0, 0], [6, 2]]]
    found = [x.numpy().tolist() for x in ops.ranges_to_dense(data, ranges, [4, 2])]
    assert found == [[[3, 4, 5, 6], [0, 0, 0, 0]], [[1, 2], [7, 8]]]
    found = [
        x.numpy().tolist()
        for x in ops.ranges_to_dense(data, ranges, [4, 2], [1, 0, 3, 2, 2, 0, 5, 5])
    ]
    assert found == [[[6, 4, 5, 3], [0, 0, 0, 0]], [[2, 1], [7, 8]]]
    for bad in [7, 2], [-1, 2], [0, 1]:
        with pytest.raises(tf.errors.InvalidArgumentError, match="must be empty, or 2 long"):
            ops.ranges_to_dense(data, [[bad]], [2])
