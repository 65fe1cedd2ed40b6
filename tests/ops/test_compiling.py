"""What XLA compiles of a function, what it is left, and how often it compiles."""

import collections

import numpy as np
import pytest
import tensorflow as tf
from tensorflow.python.eager import context

from t2t import UserError, ops
from t2t.ops import compiling, libraries

LABELS = [[1, 2], [3, 0]], [5, 4], [2, 1]


def traced(function, *specs, total=None):
    """The function, and for each of its parts, whether it is compiled and its types of op."""
    whole = tf.function(lambda *x: compiling.Program(function, x)(x, total), specs, autograph=False)
    parts = []
    for op in whole.get_concrete_function().graph.get_operations():
        if op.type == "StatefulPartitionedCall":
            nodes = context.get_function_def(op.get_attr("f").name).node_def
            parts.append((op.get_attr("_XlaMustCompile"), collections.Counter(x.op for x in nodes)))
    return whole, parts


def test_all_but_our_op_is_compiled_and_the_update_is_the_plain_one():
    start = np.random.default_rng(0).normal(size=[3, 4]).astype("f")
    x = np.random.default_rng(1).normal(size=[2, 5, 3]).astype("f")

    def step(weights, x):
        with tf.GradientTape() as tape:
            loss = tf.reduce_sum(ops.ctc_loss(tf.tanh(x @ weights), *LABELS))
        weights.assign_sub(tape.gradient(loss, weights))
        return {"loss": loss, "rows": tf.shape(x)[0]}

    ours, plain = tf.Variable(start), tf.Variable(start)
    function, parts = traced(lambda x: step(ours, x), tf.TensorSpec([None, None, 3]))
    assert [is_compiled for is_compiled, _ in parts] == [True, False, True]
    assert (
        set(parts[1][1]) <= {"T2tCtcLoss", "Const", "Cast"} and parts[2][1]["AssignSubVariableOp"]
    )
    for _ in range(2):
        found, expected = function(x), step(plain, tf.constant(x))
        assert found["rows"] == 2 and abs(found["loss"] - expected["loss"]) < 1e-4
    np.testing.assert_allclose(ours, plain, atol=1e-5)


def test_a_part_gets_the_shape_of_an_earlier_tensor_and_not_its_values():
    def function(x):
        wide = tf.tile(x, [1, 100])
        total = compiling.sum_between_parts(tf.reduce_sum(wide))
        return tf.fill(tf.shape(wide), total)

    whole, _ = traced(function, tf.TensorSpec([None, None]), total=lambda x: 2 * x)
    np.testing.assert_array_equal(whole(tf.ones([2, 3])), np.full([2, 300], 1200))
    *_, last = (x for x in whole.get_concrete_function().graph.get_operations() if "Call" in x.type)
    assert {x.shape.rank for x in last.inputs} == {0, 3}  # Scalars, and [2, 300, 0].


def test_a_loop_with_a_gradient_may_lie_before_an_op_of_ours():
    """As the LSTM's twin does under CTC, on a GPU with no nvcc."""
    generator = np.random.default_rng(0)
    x, *weights = (
        generator.normal(size=n).astype("f") for n in ([2, 5, 3], [3, 16], [4, 16], [16])
    )

    def slope(x):
        with tf.GradientTape() as tape, libraries.twins():
            tape.watch(x)
            loss = ops.ctc_loss(ops.lstm(x, LABELS[1], *weights)[0], *LABELS)
        return tape.gradient(loss, x)

    function, _ = traced(slope, tf.TensorSpec([None, None, 3]))
    np.testing.assert_allclose(function(x), slope(tf.constant(x)), atol=1e-5)


def test_a_check_is_not_dropped():
    def function(x):
        libraries.require(x > 0, "It must be positive")
        return x + 1

    checked = libraries.named_failures()(traced(function, tf.TensorSpec([None]))[0])
    assert checked([1.0, 2.0]).numpy().tolist() == [2, 3]
    with pytest.raises(UserError, match="Sequence 1: It must be positive"):
        checked([1.0, -2.0])


def test_an_op_of_ours_in_a_loop_is_refused():
    def function(x):
        def body(n):
            return [n + ops.edit_distance([[1]], [1], [[2]], [1])[0]]

        return tf.while_loop(lambda n: n < 3, body, [x])

    with pytest.raises(UserError, match="--noxla_compile"):
        traced(function, tf.TensorSpec([], tf.int32))
