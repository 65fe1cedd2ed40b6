"""The kernels behind the layers: against their twins, against NumPy, and on malformed input."""

import contextlib
import os
import subprocess
import sys

import numpy as np
import pytest
import tensorflow as tf

from t2t.backend import primitives
from t2t.backend.arguments import BeamStep
from t2t.backend.packing import PackedWeights, in_int16
from t2t.backend.plain import Plain
from t2t.dims import Dim
from t2t.layers import attention, dense
from t2t.layers.attention import Span
from t2t.layers.cache import Cache, KeysValues
from t2t.layers.dropout import draw, dropout
from t2t.layers.embedding import Embedding
from t2t.layers.losses import cross_entropy
from t2t.layers.module import Context, Module
from t2t.layers.norm import LayerNorm, RMSNorm
from t2t.ops import fused, libraries
from t2t.search.base import Hypotheses
from t2t.search.beam import BeamSearch
from t2t.search.options import DecodeOptions
from t2t.state import State
from tests.helpers import ROOT, log_softmax

DTYPES = pytest.mark.parametrize("dtype", [tf.float32, tf.bfloat16], ids=["float32", "bfloat16"])
# Rows, inputs and outputs: below a vector, past a tile, a panel, a chunk and a block, and empty.
SHAPES = [(1, 1, 1), (5, 3, 17), (13, 67, 130), (151, 263, 7), (270, 33, 321), (0, 5, 3)]


@pytest.fixture(autouse=True)
def library(monkeypatch):
    monkeypatch.delenv("T2T_OPS_TWINS", raising=False)
    return libraries.kernels("layers")


def noise(*shape, seed=0):
    """Values that bfloat16 holds exactly."""
    values = np.random.default_rng([seed, *shape]).normal(size=shape)
    return tf.cast(tf.constant(values, tf.bfloat16), tf.float32)


def shaken(root):
    for seed, each in enumerate(root.inventory.parameters.values()):
        shape = each.shape
        each.variable.assign(noise(*shape, seed=seed + 9) / 2 ** round(np.log2(shape[0]) / 2))
    return [each.variable for each in root.inventory.parameters.values()]


def with_gradients(function, inputs, variables, dtype):
    inputs = [tf.cast(each, dtype) for each in inputs]
    with tf.GradientTape() as tape:
        tape.watch(inputs)
        outputs = [tf.cast(each, tf.float32) for each in tf.nest.flatten(function(*inputs))]
        total = sum(tf.reduce_sum(x * noise(*x.shape, seed=i + 5)) for i, x in enumerate(outputs))
    gradients = tape.gradient(total, [*inputs, *variables])
    return outputs + [tf.cast(tf.convert_to_tensor(each), tf.float32) for each in gradients]


def assert_like_twin(function, inputs, variables, dtype, twin=None):
    """The twin runs in float32. A difference counts against the largest value of its tensor."""
    found = with_gradients(function, inputs, variables, dtype)
    with libraries.twins():
        expected = with_gradients(twin or function, inputs, variables, tf.float32)
    for index, (x, y) in enumerate(zip(found, expected, strict=True)):
        tolerance = (2e-5 if dtype == tf.float32 else 3e-2) * max(np.abs(y).max(initial=0), 0.1)
        np.testing.assert_allclose(x, y, 0, tolerance, err_msg=f"result {index}")


def factors(shape, rate):
    """What the kernel multiplies by, at a call's first draw."""
    return dropout(tf.ones(shape), rate, Context(training=True))


@DTYPES
@pytest.mark.parametrize(("rows", "inputs", "outputs"), SHAPES)
def test_dense(rows, inputs, outputs, dtype):
    root, x = Module(), noise(rows, 1, inputs)
    layers = [
        dense.Dense(root, f"d{i}", Dim("in", inputs), Dim("out", outputs + i)) for i in (0, 1)
    ]
    variables = shaken(root)
    assert_like_twin(lambda x: dense.together(layers, x), [x], variables, dtype)
    mask = factors([rows, 1, outputs], 0.3)
    assert_like_twin(
        lambda x: dense.together(layers[:1], x, True, draw(0.3, Context(training=True)))[0],
        [x],
        variables[:2],
        dtype,
        lambda x: tf.nn.relu(layers[0](x)) * mask,
    )


@DTYPES
@pytest.mark.parametrize("kind", [LayerNorm, RMSNorm])
@pytest.mark.parametrize("shape", [(3, 5), (2, 7, 33), (700, 130), (0, 4)])
def test_norm(kind, shape, dtype):
    root = Module()
    norm = kind(root, "norm", Dim("hidden", shape[-1]))
    assert_like_twin(norm, [2 * noise(*shape)], shaken(root), dtype)


@DTYPES
@pytest.mark.parametrize("shape", [(1,), (3, 2, 19), (600, 70)])
def test_dropout_and_the_residual(shape, dtype):
    def both(x, y):
        context = Context(training=True)
        x, again = primitives.fork(x)
        return primitives.dropout(y * again, draw(0.4, context), residual=x)

    mask, inputs = factors(shape, 0.4), [noise(*shape), noise(*shape, seed=1)]
    assert_like_twin(both, inputs, [], dtype, lambda x, y: x + y * x * mask)


def test_the_generator_is_uniform_and_independent(library):
    def kept(seed, rate):
        return library.t2t_dropout(tf.ones([1024, 1024]), seed, [], int(rate * 65536)).numpy() > 0

    for rate in 1 / 64, 0.25, 0.875:
        draws, spread = kept([7, 1], rate), (rate * (1 - rate)) ** 0.5
        assert abs(draws.mean() - (1 - rate)) < 4 * spread / 1024
        for axis in 0, 1:  # The means of rows, and of columns, vary as much as chance has them.
            assert draws.mean(axis).std() == pytest.approx(spread / 32, rel=0.1)
    signs = kept([7, 1], 0.5) * 2.0 - 1
    others = [kept(seed, 0.5) * 2.0 - 1 for seed in ([7, 2], [8, 1], [1, 7])]
    shifts = [(0, 1), (0, 2), (0, 16), (0, 512), (1, 0), (2, 0), (1, 1), (1, -1), (256, 0)]
    for other in others + [np.roll(signs, each, (0, 1)) for each in shifts]:
        assert abs((signs * other).mean()) < 4 / 1024
    counts = np.bincount(np.packbits(signs > 0), minlength=256)
    assert 180 < ((counts - 512) ** 2 / 512).sum() < 340  # Chi-squared, with 255 degrees.


@DTYPES
@pytest.mark.parametrize(("rows", "hidden", "vocab"), SHAPES)
def test_loss(rows, hidden, vocab, dtype):
    root = Module()
    head = Embedding(root, "head", Dim("vocab", vocab), Dim("hidden", hidden))
    labels, x = tf.constant(np.arange(rows) * 7 % vocab), noise(rows, hidden) / 4
    assert_like_twin(lambda x: cross_entropy(x, head, labels, 0.1), [x], shaken(root), dtype)


def self_attention(heads, kv_heads, head, rate=0.0):
    root, dims = Module(), {"heads": heads, "kv_heads": kv_heads, "head": head, "hidden": 9}
    dims = {name: Dim(name, size) for name, size in dims.items()}
    options = attention.AttentionOptions(**dims, attention_dropout=rate)
    return attention.SelfAttention(root, "own", options, True), shaken(root)


@DTYPES
@pytest.mark.parametrize(
    ("time", "heads", "kv_heads", "head", "window"),
    [(1, 1, 1, 1, 0), (7, 6, 2, 5, 3), (19, 2, 2, 32, 0), (101, 2, 1, 64, 0), (270, 1, 1, 67, 99)],
)
def test_attention(time, heads, kv_heads, head, window, dtype):
    layer, variables = self_attention(heads, kv_heads, head)
    starts = tf.constant([[0] * time, [t // 4 * 4 for t in range(time)]])
    for span in Span.up_to([time, -(-time // 2)]), Span.causal(0, time, window, starts):
        assert_like_twin(
            lambda x, span=span: layer(x, span, State.start(), Context())[0],
            [noise(2, time, 9)],
            variables,
            dtype,
        )


@DTYPES
@pytest.mark.parametrize(("time", "reach"), [(1, 1), (23, 4), (110, 128)])
def test_attention_with_a_bias_by_distance(time, reach, dtype):
    bias = tf.Variable(noise(4, 2 * reach + 1))
    inputs = [noise(3, time, width, seed=i) / 2 for i, width in enumerate([20, 10, 10])]
    for span in Span.up_to([time, 1, -(-time // 2)]), Span.causal(0, time, 9, None):

        def attend(q, k, v, span=span):
            return primitives.attend(q, KeysValues(k, v), span, 5, scale=0.7, by_distance=bias)

        assert_like_twin(attend, inputs, [bias], dtype)


@DTYPES
def test_an_activation_with_dropout(dtype):
    inputs, mask = [noise(37, 19), noise(37, 19, seed=1)], factors([37, 19], 0.3)

    def dropped(x, gate):
        return primitives.activate(x, tf.nn.silu, gate, draw(0.3, Context(training=True)))

    assert_like_twin(dropped, inputs, [], dtype, lambda x, gate: tf.nn.silu(x) * gate * mask)


def test_a_frozen_matrix_gets_no_gradient():
    matrix, bias = (tf.Variable(noise(*shape), trainable=False) for shape in ([5, 7], [7]))

    def layer(x):
        return primitives.linear(x, [matrix], [bias], relu=True)

    assert_like_twin(layer, [noise(9, 5)], [], tf.float32)
    traced = tf.function(
        lambda: with_gradients(layer, [noise(9, 5)], [], tf.float32), autograph=False
    )
    ops = traced.get_concrete_function().graph.get_operations()
    assert [op.get_attr("frozen") for op in ops if op.type == "T2tDenseGrad"] == [True]


@DTYPES
def test_attention_with_dropout(dtype, monkeypatch):
    (layer, variables), span = self_attention(4, 2, 5, 0.3), Span.up_to([21, 8, 1])
    mask = tf.transpose(factors([3, 21, 4, 21], 0.3), [0, 2, 1, 3])
    monkeypatch.setattr(Plain, "_kept", lambda *_: mask > 0)  # The twin's.

    def attend(x):
        return layer(x, span, State.start(), Context(training=True))[0]

    assert_like_twin(attend, [noise(3, 21, 9)], variables, dtype)


@DTYPES
@pytest.mark.parametrize(("rows", "kv_heads", "head"), [(1, 4, 5), (9, 2, 32), (3, 1, 64)])
def test_steps_equal_the_whole_sequence(rows, kv_heads, head, dtype):
    (layer, _), x = self_attention(4, kv_heads, head), noise(rows, 20, 9)
    with libraries.twins():
        whole, _ = layer(x, Span.causal(0, 20, 6, None), State.start(), Context())
    state, parts = State.start(), []
    for part in tf.split(tf.cast(x, dtype), [2, 1, 3, 7, *[1] * 7], 1):
        y, state = layer(
            part, Span.causal(state.position, part.shape[1], 6, None), state, Context()
        )
        state = state._replace(position=state.position + part.shape[1])
        parts.append(tf.cast(y, tf.float32))
    np.testing.assert_allclose(tf.concat(parts, 1), whole, 0, 1e-5 if dtype == tf.float32 else 0.1)


def test_a_cache_that_is_still_held_is_not_overwritten():
    cache, state = Cache(Module(), "cache", Dim("width", 1)), State.start()

    def append(value, state):
        return cache.append(KeysValues(*[tf.fill([1, 1, 1], value)] * 2), state)

    for value in 1.0, 2.0:
        _, state = append(value, state)
    branches = [append(value, state)[0] for value in (3.0, 4.0)]
    assert [x.whole()[0].numpy().ravel().tolist() for x in branches] == [[1, 2, 3], [1, 2, 4]]


def as_int8(x, is_weights):
    """Each row, turned in blocks of 64, and rounded. NaN where that could go either way."""
    x, depth = x.astype(float), x.shape[1]
    signs = np.array([[(-1) ** (i & j).bit_count() for i in range(64)] for j in range(64)])
    for first in range(0, depth - 63, 64):
        x[:, first : first + 64] = x[:, first : first + 64] @ signs / 8
    most, largest = 127, np.abs(x).max(1, initial=1e-30)
    if is_weights:
        fours = [
            [i + j for j in (0, 1, 4, 5) if i + j < depth] for i in range(depth) if i % 8 in (0, 2)
        ]
        sums = [np.maximum(sign * x[:, four], 0).sum(1) for four in fours for sign in (1, -1)]
        most, largest = 126, np.max(sums, 0, initial=1e-30)
    x *= (np.float32(most) / largest.astype("f"))[:, None]
    is_tie = np.isclose(x % 1, 0.5, 0, 1e-5) & (x % 1 != 0.5)
    return np.where(is_tie, np.nan, np.round(x)) * largest[:, None] / most


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize(
    ("rows", "inputs", "outputs"), [*SHAPES, (4, 1030, 65), (150, 1024, 330), (4, 40, 4)]
)
def test_packed_products(rows, inputs, outputs, transposed):
    # These are turned with no rounding, in any order.
    drawn = (np.random.default_rng(0).normal(size=n) for n in ([rows, inputs], [inputs, outputs]))
    x, matrix = (np.round(each * 2**13).astype("f") / 2**13 for each in drawn)
    x[1:2], matrix[:, 1:2] = 0, 0
    x[2:3], matrix[:, 2:3], x[3:4], matrix[:, 3:4] = -1, 1, 1, -1  # Every product is the largest.
    variable, bias = tf.Variable(matrix.T if transposed else matrix), tf.Variable(noise(outputs))

    def product(is_int8, dtype=tf.float32, x=x):
        with PackedWeights(is_int8, tf.init_scope, {}).in_use():
            given = {"transposed": transposed, "relu": True, "dtype": tf.float32}
            return primitives.linear(tf.cast(x, dtype), [variable], [bias], **given)[0].numpy()

    def halved(x):
        return tf.cast(x, tf.bfloat16).numpy().astype(float)

    def check(found, left, right):
        is_known = ~np.isnan(expected := np.maximum(left @ right + bias.numpy(), 0))
        assert is_known.sum() >= 0.7 * is_known.size
        np.testing.assert_allclose(found[is_known], expected[is_known], 1e-5, 2e-4)

    check(product(False), x, matrix.astype(float))
    check(product(False, tf.bfloat16), halved(x), halved(matrix))
    with libraries.twins():
        twin = product(True)
    for found in product(True), twin:
        if transposed:  # Over a channel's deviation, any value may lie near a tie.
            rounding = 0.05 * np.linalg.norm(x, axis=1, keepdims=True) + 1e-5
            assert (np.abs(found - product(False)) < 2 * rounding).all()
        else:
            exact = np.argsort(-np.abs(matrix).max(1), kind="stable")[: 16 * (inputs >= 1024)]
            is_rounded = ~np.isin(np.arange(inputs), exact)
            left, right = as_int8(x * is_rounded, False), as_int8(matrix.T * is_rounded, True).T
            check(found, np.hstack([left, x[:, exact]]), np.vstack([right, matrix[exact]]))
    for is_int8 in False, True:  # The other rows do not change one bit.
        np.testing.assert_array_equal(product(is_int8, x=x[-1:]), product(is_int8)[-1:])


@pytest.mark.parametrize("way", [contextlib.nullcontext, libraries.twins])
def test_in_int8_what_all_ids_share_gives_none_a_bias(way):
    """As in T5, a large channel of x meets a channel of the table that hardly varies."""
    x, table = noise(8, 130).numpy(), noise(200, 130).numpy()
    x[:, 7], table[:, 7], table[:, 8] = 300, 2 + table[:, 7] / 300, -5
    with way(), PackedWeights(True, tf.init_scope, {}).in_use():
        [found] = primitives.linear(tf.constant(x), [tf.Variable(table)], transposed=True)
    exact = x.astype(float) @ table.T
    assert 0.002 < np.std(found - exact) / exact.std(1).mean() < 0.02
    np.testing.assert_allclose(np.mean(found, 1), exact.mean(1), 1e-4)


@pytest.mark.parametrize("precision", ["float32", "bfloat16", "int8"])
@pytest.mark.parametrize("has_norm", [False, True])
def test_rows_that_repeat_give_what_each_gives_alone(library, precision, has_norm):
    counts = np.random.default_rng(0).choice([1, 1, 2, 9], 200)
    x = tf.cast(tf.repeat(noise(200, 67), counts, 0), precision.replace("int8", "float32"))
    packed, residual = library.t2t_pack(noise(45, 67), precision, True), noise(len(x), 45)
    rest = [packed], [noise(45)], [noise(67)] * has_norm
    given = {"precision": precision, "depth": 67, "widths": [45], "dtype": tf.float32}

    def product(x, residual):
        return library.t2t_packed_dense(x, *rest, [residual], transposed=True, **given)[0]

    alone = [product(x[r : r + 1], residual[r : r + 1])[0] for r in range(len(x))]
    np.testing.assert_array_equal(product(x, residual), alone)


@pytest.mark.parametrize("way", [contextlib.nullcontext, libraries.twins])
def test_in_int8_massive_inputs_with_large_weights_are_not_rounded(way):
    """As at T5's first position. Rounded, they would bring an error of over 100."""
    x, matrix, massive = noise(5, 2048).numpy(), noise(2048, 70).numpy(), [0, 700, 2047]
    x[:, massive], matrix[massive, 5] = 1e4, -9

    @tf.function(autograph=False)
    def block(x, variable):
        with PackedWeights(True, tf.init_scope, {}).in_use():
            return primitives.dropout(primitives.linear(x, [variable])[0], None, x[:, :70])

    with way():
        found = block(tf.constant(x[[0, 1, 1, 1, 2, 3, 4]]), tf.Variable(matrix))
    expected = (x[:, :70] + x.astype(float) @ matrix)[[0, 1, 1, 1, 2, 3, 4]]
    assert 0.1 < np.std(found - expected) < 1


def test_in_int8_an_outlying_channel_does_not_drown_the_others():
    x, matrix = noise(8, 512).numpy(), noise(512, 64).numpy()
    x[:, 7], matrix[7] = 300, 0  # A step of 300 / 127 would lose most of the others.
    with PackedWeights(True, tf.init_scope, {}).in_use():
        [found] = primitives.linear(tf.constant(x), [tf.Variable(matrix)])
    assert np.linalg.norm(found - x @ matrix) < 0.25 * np.linalg.norm(x @ matrix)


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize(("rows", "inputs", "outputs"), [*SHAPES, (1100, 1030, 530)])
def test_products_in_int16_and_their_gradients(rows, inputs, outputs, transposed):
    """Rows of very different sizes each keep their digits. Equal values give the largest sums."""
    x, matrix = noise(rows, inputs).numpy(), noise(inputs, outputs, seed=1).numpy()
    x[1:2], x[2:3], matrix[:, 2:3] = 0, 1, 1
    x[3:4] *= 2.0**-40
    variable = tf.Variable(matrix.T if transposed else matrix)

    def product(x):
        return primitives.linear(x, [variable], transposed=transposed)

    exact = with_gradients(product, [x], [variable], tf.float32)
    with in_int16(True):
        found = with_gradients(product, [x], [variable], tf.float32)
        np.testing.assert_array_equal(product(tf.constant(x[-1:]))[0], found[0][-1:])
    np.testing.assert_allclose(exact[0], x.astype(float) @ matrix, 1e-4, 1e-3)
    for rough, wanted in zip(found, exact, strict=True):
        errors, sizes = (np.linalg.norm(each, axis=1) for each in (rough - wanted, wanted))
        assert (errors <= 2e-3 * sizes).all() and (rows < 5 or errors.any())


def test_a_cache_writes_over_what_no_hypothesis_has(library):
    """At each step all four rows go on from one of them, as a beam often does."""
    keys = values = tf.zeros([0, 1])
    entries, history = tf.zeros([4, 0], tf.int32), []
    for step in range(200):
        new = tf.reshape(tf.range(4.0) + 4 * step, [4, 1, 1])
        keys, values, entries = library.t2t_cache_append(keys, values, entries, new, -new, True)
        entries, history = tf.gather(entries, [step % 4] * 4), [*history, 4 * step + step % 4]
    np.testing.assert_array_equal(tf.gather(keys, entries)[..., 0], [history] * 4)
    np.testing.assert_array_equal(-tf.gather(values, entries)[..., 0], [history] * 4)
    assert len(keys) < 2 * 200


@pytest.mark.parametrize(("vocab", "count"), [(2, 1), (19, 18), (1001, 10)])
def test_likeliest(vocab, count):
    logits = np.round(4 * noise(37, vocab).numpy())  # With many ties.
    logits[:, 0] = -np.inf
    order = np.argsort(-logits, 1, "stable")[:, :count]
    log_probs, ids = primitives.top_k(tf.constant(logits), count)
    np.testing.assert_array_equal(ids, order)
    np.testing.assert_allclose(
        log_probs, np.take_along_axis(log_softmax(logits), order, 1), 0, 1e-5
    )


@pytest.mark.parametrize("is_strict", [False, True])
@pytest.mark.parametrize(("width", "each", "ranked"), [(3, 7, 9), (1, 7, 6), (3, 2, 6)])
def test_a_step_of_the_beam_is_its_twin_even_at_ties(width, each, ranked, is_strict):
    random, batch, beam = np.random.default_rng(0), 200, 3

    def whole(most, *shape):
        return tf.constant(random.integers(0, most, [batch, *shape]), tf.int32)

    def scores(*shape):
        return tf.constant(random.choice([-np.inf, -3, -2, -1, -0.5], [batch, *shape]), tf.float32)

    alive, ended = (Hypotheses(whole(9, beam, 4), whole(5, beam), scores(beam)) for _ in range(2))
    each_example = whole(5, 1) > 0, whole(4, 1), whole(4, 1), tf.cast(whole(2, 1) + 1, tf.float32)
    given = BeamStep(
        *(scores(width, each), whole(5, width, each), *each_example, tf.constant(5), alive, ended),
        *(ranked, [1, 2], is_strict),
    )
    twin = BeamSearch(None, None, DecodeOptions.create(f"beam_size={beam}"), [], [1, 2])._next_beams
    found, expected = (tf.nest.flatten(x) for x in (primitives.beam_step(given, None), twin(given)))
    for x, y in zip(found, expected, strict=True):
        np.testing.assert_array_equal(x, y)


@pytest.mark.parametrize("is_int8", [False, True])
@pytest.mark.parametrize("kind", [LayerNorm, RMSNorm])
def test_a_packed_product_takes_over_its_norm_and_residual(kind, is_int8):
    root, width = Module(), Dim("width", 67)
    norm, layer = kind(root, "norm", width), dense.Dense(root, "dense", width, Dim("same", 67))
    shaken(root)

    def block(x):
        with PackedWeights(is_int8, tf.init_scope, {}).in_use():
            return primitives.dropout(layer(norm(x)), None, residual=x)

    traced = tf.function(block, autograph=False).get_concrete_function(x := noise(3, 5, 67))
    last = traced.outputs[0].op.inputs[0].op
    assert (last.type, last.inputs[0].op.type) == ("T2tPackedDense", "Placeholder")
    np.testing.assert_allclose(traced(x), block(x), 0, 1e-6)  # An eager call runs three kernels.


def test_nan_is_never_hidden(library):
    x = tf.tensor_scatter_nd_update(noise(2, 1, 20), [[0, 0, 18]], [np.nan])
    matrix, none, flat = noise(20, 20), fused.no_seed(), x[:, 0]
    given = {"precision": "int8", "depth": 20, "widths": [20], "dtype": tf.float32, "relu": True}
    for result in (
        library.t2t_dense(tf.cast(x, tf.bfloat16), [matrix], [], none, relu=True)[0],
        library.t2t_dense(x, [matrix], [], none, relu=True, fixed_point=True)[0],
        library.t2t_packed_dense(x, [library.t2t_pack(matrix, "int8", False)], [], [], [], **given)[
            0
        ],
        library.t2t_norm(x, matrix[0], [], 1e-6),
        *(library.t2t_activation(x[..., 18:19], [], none, f, 0) for f in ("gelu", "silu")),
        library.t2t_attention(x, x, x, [[0]], [[1]], none, [], head=20),
        library.t2t_attention_step(x, x, x, [[0]], [[1]], [], [], head=20),
        library.t2t_logit_sums(flat, [0, 0]).log_partition,
        library.t2t_likeliest(flat, 3).log_probs,
    ):
        first, second = tf.cast(result, tf.float32).numpy()
        assert np.isnan(first).all() and np.isfinite(second).all()


X, W, V = tf.ones([2, 3, 4]), tf.ones([4, 4]), tf.ones([4])
SPAN, SEED = ([[0]], [[3]]), [1, 2]
MISTAKES = {
    r"kernel must have shape \[4,\?\]": lambda k: k.t2t_dense(X, [W[:3]], [], SEED),
    r"bias must have shape \[4\]": lambda k: k.t2t_dense(X, [W], [V[:3]], SEED),
    "a bias for every matrix": lambda k: k.t2t_dense(X, [W, W], [V], SEED),
    "Dropout needs relu": lambda k: k.t2t_dense(X, [W], [], SEED, dropped=5),
    "dy must have shape": lambda k: k.t2t_dense_grad(X, [W], [], [X], [X[:1]], False, 0),
    "packed must have shape": lambda k: k.t2t_packed_dense(
        X, [[1]], [], [], [], "int8", 4, [4], tf.float32
    ),
    "must be the only one": lambda k: k.t2t_packed_dense(
        X, [[1], [1]], [], [], [], "int8", 4, [4, 4], tf.float32, transposed=True
    ),
    "cannot have 5 outliers": lambda k: k.t2t_pack(W, "int8", False, 5),
    "no scalar": lambda k: k.t2t_norm(1.0, V, [], 1e-6),
    "scale must have shape": lambda k: k.t2t_norm(X, V[:3], [], 1e-6),
    "seed must have shape": lambda k: k.t2t_dropout(X, [1], [], 5),
    "out of range": lambda k: k.t2t_dropout(X, SEED, [], 65536),
    "residual must have shape": lambda k: k.t2t_dropout(X, SEED, [X[:1]], 5),
    "Heads of 3 do not fit": lambda k: k.t2t_attention(X, X, X, *SPAN, SEED, [], head=3),
    "v must have shape": lambda k: k.t2t_attention(X, X, X[:1], *SPAN, SEED, [], head=2),
    "q has 1 rows": lambda k: k.t2t_attention(X[:1], X, X, *SPAN, SEED, [], head=2),
    "Spans of shape": lambda k: k.t2t_attention(X, X, X, [[0, 0]], [[3]], SEED, [], head=2),
    "no entry 4": lambda k: k.t2t_attention_step(X, W, W, *SPAN, [[[0], [4]]], [], head=2),
    "of odd width": lambda k: k.t2t_attention(X, X, X, *SPAN, SEED, [W[:2]], head=2),
    "gate must have shape": lambda k: k.t2t_activation(X, [X[:1]], SEED, "gelu", 0),
    "4 frequencies do not fit": lambda k: k.t2t_rotate(X, 0, V),
    "no entry -1": lambda k: k.t2t_cache_append(W, W, [[0], [-1]], X, X),
    "The label 4 is not in": lambda k: k.t2t_logit_sums(W, [0, 1, 4, 2]),
    "x must have shape": lambda k: k.t2t_orthogonal([X], False),
    "do not fit a beam of 3": lambda k: k.t2t_beam_step(
        *(
            X[:, :2],
            0,
            True,
            0,
            0,
            1.0,
            0,
            [tf.cast(X, tf.int32)] * 2,
            [0, 0],
            [0.0, 0.0],
            6,
            [],
            False,
        )
    ),
    "fewer than 5": lambda k: k.t2t_likeliest(W, 5),
    "does not fit its variable": lambda k: k.t2t_adam([V], *[[VARIABLE.handle]] * 3, [0.0] * 7),
}
VARIABLE = tf.Variable(W)


@pytest.mark.parametrize("message", MISTAKES)
def test_malformed_input_is_refused(library, message):
    with pytest.raises(tf.errors.InvalidArgumentError, match=message):
        MISTAKES[message](library)


def test_adam_leaves_a_value_that_was_read_before(library):
    variables = [tf.Variable(tf.ones([3])) for _ in range(3)]
    before = variables[0].read_value()
    library.t2t_adam([V[:3]], *([each.handle] for each in variables), [1, 0, 0, 0.5, 0, 0, 0])
    assert (before.numpy().tolist(), variables[0].numpy().tolist()) == ([1] * 3, [0.5] * 3)


@pytest.mark.skipif("T2T_OPS_PORTABLE" in os.environ, reason="this is that run")
def test_all_of_this_without_vector_extensions_and_on_five_threads():
    """A process can hold only one build of an op."""
    variables = {**os.environ, "T2T_OPS_PORTABLE": "1", "TF_NUM_INTRAOP_THREADS": "5"}
    command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", __file__]
    done = subprocess.run(command, cwd=ROOT, env=variables, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout[-3000:]


def test_a_graph_that_grappler_finds_large_runs_one_op_at_a_time():
    """The parts are too large to fold, and only their sum's corner is kept."""

    @tf.function(autograph=False)
    def corner(x):
        parts = [tf.fill([2**24], x + each) for each in range(5)]
        return tf.add_n([tf.sqrt(each) for each in parts])[0]

    with fused.one_op_at_a_time():
        assert float(corner(tf.constant(1.0))) == pytest.approx(np.sqrt([1, 2, 3, 4, 5]).sum())
