import numpy as np
import pytest
import tensorflow as tf

from t2t import ops
from tests.ops import references
from tests.ops.references import finite_differences, gradients, normal, spoiled

LENGTHS = [4, 1, 0, 3]
HEIGHTS, WIDTHS = [3, 1, 0, 2], [2, 3, 2, 0]


@pytest.fixture(params=["kernel", "twin"])
def path(request, monkeypatch):
    if request.param == "twin":
        monkeypatch.setenv("T2T_OPS_TWINS", "1")


def sequence_inputs(lengths, inputs, units):
    shapes = (
        [len(lengths), max(lengths), inputs],
        [inputs, 4 * units],
        [units, 4 * units],
        [4 * units],
    )
    shapes += ([len(lengths), units],) * 2
    x, kernel, recurrent, *rest = (normal(*shape, seed=i) for i, shape in enumerate(shapes))
    return [spoiled(x, lengths), kernel / inputs**0.5, recurrent / units**0.5, *rest]


def weighted(results):
    """One number that depends on every output in its own way."""
    parts = tf.nest.flatten(results)
    return sum(tf.reduce_sum(x * normal(*x.shape, seed=i)) for i, x in enumerate(parts))


def weighted_in_numpy(results):
    return sum(np.sum(x * normal(*x.shape, seed=i)) for i, x in enumerate(results))


def assert_all_close(found, expected, atol=2e-5):
    for x, y in zip(tf.nest.flatten(found), expected, strict=True):
        np.testing.assert_allclose(x, y, atol=atol, rtol=1e-5)


@pytest.mark.parametrize("reverse", [False, True])
@pytest.mark.parametrize("low_memory", [False, True])
def test_outputs_and_gradients_match_numpy(path, reverse, low_memory):
    arrays = sequence_inputs(LENGTHS, 2, 3)

    def ours(x, kernel, recurrent, bias, *state):
        return ops.lstm(x, LENGTHS, kernel, recurrent, bias, state, reverse, low_memory)

    def reference(x, *rest):
        return references.lstm(x, LENGTHS, *rest, reverse)

    assert_all_close(ours(*arrays), reference(*arrays))
    expected = finite_differences(
        lambda *x: weighted_in_numpy(reference(*x)), np.nan_to_num(arrays[0]), *arrays[1:]
    )
    assert_all_close(gradients(lambda *x: weighted(ours(*x)), *arrays), expected)
    traced = tf.function(lambda *x: weighted(ours(*x)), autograph=False)
    assert_all_close(gradients(traced, *arrays), expected)


def test_sizes_that_fill_several_tiles_and_threads(monkeypatch):
    lengths = list(range(29))
    x, *weights, hidden, cell = arrays = sequence_inputs(lengths, 5, 75)
    found = ops.lstm(x, lengths, *weights, (hidden, cell))
    assert_all_close(found, references.lstm(x, lengths, *weights, hidden, cell, False))

    def loss(x, kernel, recurrent, bias, *state):
        return weighted(ops.lstm(x, lengths, kernel, recurrent, bias, state, reverse=True))

    with_kernel = gradients(loss, *arrays)
    monkeypatch.setenv("T2T_OPS_TWINS", "1")
    assert_all_close(with_kernel, gradients(loss, *arrays), atol=2e-4)


@pytest.mark.parametrize("reverse", [False, True])
def test_step_by_step_equals_the_whole_sequence(path, reverse):
    x, *weights, hidden, cell = sequence_inputs(LENGTHS, 2, 3)
    whole, final = ops.lstm(x, LENGTHS, *weights, (hidden, cell), reverse)
    state = hidden, cell
    for t in range(4)[:: -1 if reverse else 1]:
        output, state = ops.lstm(
            x[:, t : t + 1], np.int32(t < np.array(LENGTHS)), *weights, state, reverse
        )
        assert_all_close(output, [whole[:, t : t + 1]])
    assert_all_close(state, final)


def test_xla_gets_the_twin_and_ops_with_none_say_so():
    x, *weights, _, _ = sequence_inputs(LENGTHS, 2, 3)
    compiled = tf.function(
        lambda x: ops.lstm(x, LENGTHS, *weights)[0], jit_compile=True, autograph=False
    )
    assert_all_close(compiled(x), [ops.lstm(x, LENGTHS, *weights)[0]])
    with pytest.raises(ValueError, match="--noxla_compile"):
        tf.function(
            lambda: ops.edit_distance([[1]], [1], [[1]], [1]), jit_compile=True, autograph=False
        )()


def test_huge_inputs_saturate_and_nan_spreads():
    x = np.array([[[np.inf], [1e30]], [[-1e30], [-np.inf]], [[np.nan], [0]]], "f")
    outputs, _ = ops.lstm(x, [2, 2, 2], np.ones([1, 4]), np.ones([1, 4]), np.zeros(4))
    np.testing.assert_allclose(outputs[..., 0], [np.tanh([1, 2]), [0, 0], [np.nan] * 2], atol=1e-6)


def grid_inputs(heights, widths, units):
    batch, rows, columns = len(heights), max(heights), max(widths)
    x = spoiled(normal(batch, rows, columns, 5 * units), heights)
    x = spoiled(x.swapaxes(1, 2), widths).swapaxes(1, 2)
    above = [spoiled(normal(batch, columns, units, seed=i), widths) for i in range(2)]
    return [x, normal(2 * units, 5 * units) / units**0.5, *above]


def test_the_2d_lstm_matches_numpy(path):
    arrays = grid_inputs(HEIGHTS, WIDTHS, 2)

    def ours(x, kernel, *above):
        return ops.lstm_2d(x, HEIGHTS, WIDTHS, kernel, above)

    def reference(x, *rest):
        return references.lstm_2d(x, HEIGHTS, WIDTHS, *rest)

    assert_all_close(ours(*arrays), reference(*arrays))
    expected = finite_differences(
        lambda *x: weighted_in_numpy(reference(*x)), *map(np.nan_to_num, arrays)
    )
    assert_all_close(gradients(lambda *x: weighted(ours(*x)), *arrays), expected)


def test_a_large_grid_row_by_row_and_by_its_twin(monkeypatch):
    heights, widths = [5, 3, 4] * 14, [6, 6, 5] * 14
    x, kernel, *above = arrays = grid_inputs(heights, widths, 19)
    whole, last = ops.lstm_2d(x, heights, widths, kernel, above)
    for r in range(5):
        row, above = ops.lstm_2d(
            x[:, r : r + 1], np.int32(r < np.array(heights)), widths, kernel, above
        )
        assert_all_close(row, [whole[:, r : r + 1]])
    assert_all_close(above, last)

    def loss(x, kernel, *above):
        return weighted(ops.lstm_2d(x, heights, widths, kernel, above))

    with_kernel = gradients(loss, *arrays)
    monkeypatch.setenv("T2T_OPS_TWINS", "1")
    assert_all_close(with_kernel, gradients(loss, *arrays), atol=2e-4)


def test_mistakes(monkeypatch):
    monkeypatch.delenv("T2T_OPS_TWINS", raising=False)
    x, kernel, recurrent, bias, hidden, cell = sequence_inputs(LENGTHS, 2, 3)
    for arguments, message in [
        ((x, [4, 5, 0, 0], kernel, recurrent, bias), "Sequence 1:.*lengths must be from 0"),
        ((x, LENGTHS, kernel, recurrent[:2], bias), "4 gates for each unit"),
        ((x, LENGTHS, kernel, recurrent, bias, (hidden, cell[:1])), "Batch sizes differ"),
    ]:
        with pytest.raises(tf.errors.InvalidArgumentError, match=message):
            ops.lstm(*arguments)
