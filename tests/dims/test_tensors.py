import itertools

import numpy as np
import pytest
import tensorflow as tf

from t2t import dims
from t2t.dims import BATCH, Dim

TIME, FEATURE, OUT = Dim("time"), Dim("feature", 4), Dim("out", 5)
DIMS = (BATCH, TIME, FEATURE)
X = np.random.default_rng(0).normal(size=(2, 3, 4))
MASK = np.array([[True, True, False], [True, False, False]])

each_order = pytest.mark.parametrize(
    "x", [(X.transpose(p), [DIMS[i] for i in p]) for p in itertools.permutations(range(3))]
)


def close(named, order, expected):
    np.testing.assert_allclose(named.arranged(order), expected, atol=1e-12)


@each_order
def test_dot(x):
    weights = np.arange(20.0).reshape(4, 5)
    close(dims.dot(x, (weights, [FEATURE, OUT]), FEATURE), [BATCH, TIME, OUT], X @ weights)
    close(dims.dot((weights.T, [OUT, FEATURE]), x, FEATURE), [BATCH, TIME, OUT], X @ weights)
    close(dims.dot(x, (X, DIMS), [FEATURE, TIME]), [BATCH], (X * X).sum((1, 2)))


@each_order
def test_dot_contracts_the_higher_priority_of_a_square_weight(x):
    square, high = np.arange(16.0).reshape(4, 4), FEATURE.with_priority(1)
    close(dims.dot(x, (square, [high, FEATURE]), FEATURE), DIMS, X @ square)
    close(dims.dot(x, (square, [FEATURE, high]), FEATURE), DIMS, X @ square.T)


def test_dot_adds_no_transpose_for_feature_major_input():
    @tf.function(input_signature=[tf.TensorSpec([None, 4, None])], autograph=False)
    def project(x):
        return dims.dot((x, [BATCH, FEATURE, TIME]), (tf.ones([4, 5]), [FEATURE, OUT]), FEATURE)[0]

    assert "Transpose" not in {
        op.type for op in project.get_concrete_function().graph.get_operations()
    }


@each_order
def test_softmax_and_reduce(x):
    weights = np.exp(X) * MASK[..., None]
    close(dims.softmax(x, TIME), DIMS, np.exp(X) / np.exp(X).sum(1, keepdims=True))
    close(
        dims.softmax(x, TIME, (MASK.T, [TIME, BATCH])),
        DIMS,
        weights / weights.sum(1, keepdims=True),
    )
    close(dims.softmax(x, TIME, (np.zeros(2, bool), [BATCH])), DIMS, 0 * X)
    close(dims.reduce(x, [FEATURE, BATCH], tf.reduce_max), [TIME], X.max((0, 2)))


@each_order
def test_merge_and_split(x):
    merged = dims.merge(x, [FEATURE, TIME])
    close(merged, [BATCH, FEATURE * TIME], X.transpose(0, 2, 1).reshape(2, 12))
    close(dims.split(merged, FEATURE * TIME, [FEATURE, TIME]), DIMS, X)


@each_order
def test_pack_and_unpack(x):
    packed, packing = dims.pack(x, (MASK, [BATCH, TIME]))
    close(packed, [packing.dim, FEATURE], X[MASK])
    labels, _ = dims.pack((np.arange(6.0).reshape(2, 3).T, [TIME, BATCH]), packing)
    close(dims.dot(packed, labels, packing.dim), [FEATURE], np.array([0, 1, 3]) @ X[MASK])
    close(dims.unpack(packed, packing), DIMS, X * MASK[..., None])
    assert dims.pack(x, (~MASK, [BATCH, TIME]))[1].dim != packing.dim


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: dims.reduce((np.ones([4, 4]), [FEATURE, FEATURE]), FEATURE), "occurs twice"),
        (lambda: dims.reduce((X, DIMS), OUT), "is not among"),
        (lambda: dims.reduce((X, [BATCH, FEATURE, TIME]), TIME), "does not have the dims"),
        (lambda: dims.split((X, DIMS), FEATURE, [OUT, Dim("rest")]), "does not split"),
        (lambda: dims.split((X, DIMS), TIME, [Dim("x"), Dim("y")]), "more than one dynamic"),
        (lambda: dims.merge((X, DIMS), [TIME, TIME]), "occurs twice"),
    ],
)
def test_misuse(call, message):
    with pytest.raises(ValueError, match=message):
        call()
