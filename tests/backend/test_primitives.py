"""The primitives that only a mesh has a second form of, against NumPy.

`tests/ops/test_precision.py` compares those that have kernels with float64.
"""

import itertools

import numpy as np
import pytest
import tensorflow as tf

from t2t.backend.mesh import OnMesh
from t2t.backend.plain import Plain
from t2t.dims import Dim

RANDOM = np.random.default_rng(0)
TABLES, PICKS = RANDOM.normal(size=[2, 5, 3]).astype("f"), RANDOM.integers(0, 5, [2, 7, 4], "i")


@pytest.fixture(params=[Plain, OnMesh])
def backend(request):
    return request.param()


def test_gathers_and_scatters(backend):
    tables, picks, rows = tf.constant(TABLES), tf.constant(PICKS), RANDOM.normal(size=[2, 7, 3])
    picked, sums = np.stack([TABLES[i][PICKS[i]] for i in (0, 1)]), np.zeros([2, 5, 3])
    for table, row, index in np.ndindex(PICKS.shape):
        sums[table, PICKS[table, row, index]] += rows[table, row]
    for found, expected in (
        (backend.lookup(tf.Variable(TABLES[0]), picks[0], Dim("vocab", 5)), picked[0]),
        (backend.pick(tables, picks[:, 0], 1), picked[:, 0]),
        (backend.mean_of_picks(tables, picks), picked.mean(2)),
        (backend.sum_by_pick(tf.constant(rows, tf.float32), picks, 5), sums),
    ):
        np.testing.assert_allclose(found, expected, atol=1e-5)


@pytest.mark.parametrize("side", ["left", "right"])
def test_count_below(backend, side):
    ordered, x = np.sort(PICKS[0], 1), PICKS[1]
    found = backend.count_below(tf.constant(ordered), tf.constant(x), side == "right")
    assert found.numpy().tolist() == [
        np.searchsorted(a, b, side).tolist() for a, b in zip(ordered, x, strict=True)
    ]


@pytest.mark.parametrize(("window", "strides"), [((3, 3, 2), (2, 1, 2)), ((1, 1, 1), (1, 2, 2))])
def test_convolve(backend, window, strides):
    x, kernel = RANDOM.normal(size=[2, 4, 5, 6, 3]), RANDOM.normal(size=[*window, 3, 4])
    padded = np.pad(x, [(0, 0), *((n // 2, (n - 1) // 2) for n in window), (0, 0)])
    expected = sum(
        padded[:, a : a + 4 : strides[0], b : b + 5 : strides[1], c : c + 6 : strides[2]]
        @ kernel[a, b, c]
        for a, b, c in itertools.product(*map(range, window))
    )
    given = (tf.constant(each, tf.float32) for each in (x, kernel))
    found = backend.convolve(*given, strides, Dim("channels", 4))
    np.testing.assert_allclose(np.reshape(found, expected.shape), expected, atol=1e-4)
