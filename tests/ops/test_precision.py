"""Each kernel and twin, and its gradient, against float64, on inputs like a trained model's.

A reference is the formula in TensorFlow's float64 ops, which differentiate it too.
"""

import contextlib
import re

import numpy as np
import pytest
import tensorflow as tf

from t2t import ops, registry
from t2t.backend import primitives
from t2t.backend.packing import PackedWeights, in_int16
from t2t.backend.plain import tanh_gelu
from t2t.dims import Dim
from t2t.layers import attention, convolution, dense
from t2t.layers.attention import Span
from t2t.layers.dropout import draw, dropout
from t2t.layers.embedding import Embedding
from t2t.layers.losses import cross_entropy
from t2t.layers.module import Context, Module
from t2t.layers.norm import LayerNorm, RMSNorm
from t2t.ops import libraries, recurrent, toolchain
from t2t.state import State
from t2t.training.optimizers import make_optimizer
from tests.helpers import log_softmax
from tests.ops import references
from tests.training.test_optimizers import RATE, adam, orthogonal

DTYPES = pytest.mark.parametrize("dtype", [tf.float32, tf.bfloat16], ids=["float32", "bfloat16"])
# As a share of the norm of the result. bfloat16 rounds one value by up to 0.4%.
TOLERANCES = {tf.float32: 2e-5, tf.bfloat16: 0.01}
# test_edit_distances.py and test_fused.py compare these exactly.
EXACT = {"T2tEditDistance", "T2tEditDistanceRows", "T2tEditDistanceReduce", "T2tBeamStep"}
COVERED = set()


def covers(*names, has_twin=True):
    """Runs a test on the kernels, where it must reach these ops, and on their twins."""
    COVERED.update(f"T2t{name}" for name in names)
    paths = {"kernel": {f"T2t{name}" for name in names}} | ({"twin": None} if has_twin else {})
    return pytest.mark.parametrize("run", paths.values(), ids=paths, indirect=True)


@pytest.fixture
def run(request, monkeypatch):
    """Traces and calls a function, and notes the ops of ours that it holds."""
    monkeypatch.delenv("T2T_OPS_TWINS", raising=False)
    wanted, seen = request.param, set()

    def traced(function):
        with libraries.twins() if wanted is None else contextlib.nullcontext():
            concrete = tf.function(function, autograph=False).get_concrete_function()
        seen.update(re.findall(r'op: "(T2t\w+)"', str(concrete.graph.as_graph_def().library)))
        seen.update(op.type for op in concrete.graph.get_operations() if op.type[:3] == "T2t")
        return concrete()

    yield traced
    assert not seen if wanted is None else wanted <= seen


def test_every_kernel_is_covered():
    source = "".join(path.read_text() for path in toolchain.KERNELS.glob("*/*"))
    assert set(re.findall(r'REGISTER_OP\("(\w+)"\)', source)) == COVERED | EXACT


def drawn(*shape, mean=0.0, spread=1.0, seed=0):
    """Float64 values that bfloat16 holds exactly."""
    values = np.random.default_rng([seed, *shape]).normal(mean, spread, shape)
    return tf.cast(tf.cast(values, tf.bfloat16), tf.float64)


def assigned(variables, values):
    for variable, value in zip(variables, values, strict=True):
        variable.assign(tf.cast(value, tf.float32))
    return variables


def with_gradients(function, inputs, variables=(), mean=0.5):
    """Upstream gradients lean one way, as real ones do, so that their sums grow large."""
    with tf.GradientTape() as tape:
        tape.watch(inputs)
        outputs = [tf.cast(each, tf.float64) for each in tf.nest.flatten(function(*inputs))]
        total = sum(tf.reduce_sum(x * drawn(*x.shape, mean=mean, seed=9)) for x in outputs)
    found = tape.gradient(total, [*inputs, *variables])
    return outputs + [tf.cast(tf.convert_to_tensor(each), tf.float64) for each in found]


def assert_near(found, expected, tolerance):
    for index, (x, y) in enumerate(zip(found, expected, strict=True)):
        error = np.linalg.norm(np.asarray(x, float) - y) / np.linalg.norm(y)
        assert error < tolerance, f"result {index} is off by {error:.2g}"


def compare(run, dtype, function, reference, inputs, variables=(), slack=1):
    """`reference` takes the inputs and then the variables."""
    found = run(lambda: with_gradients(function, [tf.cast(x, dtype) for x in inputs], variables))
    expected = with_gradients(reference, [*inputs, *(tf.cast(x, tf.float64) for x in variables)])
    assert_near(found, expected, slack * TOLERANCES[dtype])


@DTYPES
@covers("Dense", "DenseGrad")
@pytest.mark.parametrize(("rows", "inputs"), [(8192, 24), (16, 4096)])
def test_dense(run, dtype, rows, inputs):
    layer = dense.Dense(Module(), "dense", Dim("in", inputs), Dim("out", 40))
    variables = assigned([layer.kernel, layer.bias], [drawn(inputs, 40, mean=0.3), drawn(40)])
    x = drawn(rows, inputs, mean=1)
    compare(run, dtype, layer, lambda x, w, b: x @ w + b, [x], variables)


@pytest.mark.parametrize("precision", ["float32", "bfloat16", "int8"])
@covers("Pack", "PackedDense")
def test_packed_products(run, precision):
    x, matrix = drawn(9, 4096, mean=1), drawn(4096, 40, mean=0.3)
    variable = tf.Variable(tf.cast(matrix, tf.float32))
    dtype = tf.bfloat16 if precision == "bfloat16" else tf.float32

    def product():
        with PackedWeights(precision == "int8", contextlib.nullcontext, {}).in_use():
            return primitives.linear(tf.cast(x, dtype), [variable], dtype=tf.float32)

    assert_near(
        run(product), [x @ matrix], {"float32": 2e-5, "bfloat16": 0.005, "int8": 0.02}[precision]
    )


@DTYPES
@covers("Norm", "NormGrad")
@pytest.mark.parametrize("kind", [LayerNorm, RMSNorm])
@pytest.mark.parametrize(("rows", "width"), [(8192, 32), (8, 4096)])
def test_norm(run, dtype, kind, rows, width):
    """A trained model's activations are far from 0, and one channel dwarfs the others."""
    norm = kind(Module(), "norm", Dim("hidden", width))
    variables = [each for each in (norm.scale, norm.bias) if each is not None]
    assigned(variables, [drawn(width, mean=1, seed=i) for i in range(len(variables))])

    def reference(x, scale, bias=None):
        x = x if bias is None else x - tf.reduce_mean(x, 1, True)
        y = scale * x / tf.sqrt(tf.reduce_mean(x * x, 1, True) + 1e-6)
        return y if bias is None else y + bias

    x = drawn(rows, width, mean=30, spread=4) * np.r_[16, np.ones(width - 1)]
    compare(run, dtype, norm, reference, [x], variables)


@DTYPES
@covers("Dropout", "Fork")
def test_dropout_and_the_residual(run, dtype):
    def both(x, y):
        context = Context(training=True)
        x, again = primitives.fork(x)
        return primitives.dropout(y + again, draw(0.1, context), residual=x)

    kept = run(lambda: dropout(tf.ones([4096, 24]), 0.1, Context(training=True))) > 0
    scale = tf.cast(kept, tf.float64) * 65536 / (65536 - 6554)
    inputs = [drawn(4096, 24, mean=100), drawn(4096, 24)]
    compare(run, dtype, both, lambda x, y: x + (y + x) * scale, inputs)


@DTYPES
@covers("LogitSums", "LogitSumsGrad")
@pytest.mark.parametrize(("peak", "smoothing"), [(12, 0), (12, 0.1), (20, 0), (40, 0), (40, 0.1)])
def test_the_loss_of_a_sure_model(run, dtype, peak, smoothing):
    vocab, rows = 32000, 64
    head = Embedding(Module(), "head", Dim("vocab", vocab), Dim("hidden", 64))
    table = tf.cast(tf.cast(tf.math.l2_normalize(drawn(vocab, 64), 1), tf.bfloat16), tf.float64)
    labels = np.arange(rows) * 499
    x = tf.cast(tf.cast(peak * tf.gather(table, labels), tf.bfloat16), tf.float64)
    assigned([head.table], [table])
    wanted = tf.one_hot(labels, vocab, 1 - smoothing, smoothing / (vocab - 1), dtype=tf.float64)

    def reference(x, table):
        log_probs = tf.nn.log_softmax(tf.matmul(x, table, transpose_b=True))
        return tf.reduce_sum(tf.math.xlogy(wanted, wanted) - wanted * log_probs, 1)

    def ours():
        def smoothed(x):
            return cross_entropy(x, head, tf.constant(labels), smoothing).smoothed

        return with_gradients(smoothed, [tf.cast(x, dtype)], [head.table])

    found, expected = run(ours), with_gradients(reference, [x, table])
    assert np.min(found[0]) >= 0
    # A logit of 20 is rounded by up to 1/16 in bfloat16. In float32 a sum near 1 drops tiny
    # probabilities, so a row's loss may be off by 1e-4.
    share = 1e-4 if dtype == tf.float32 else 0.06
    for x, y, unit in zip(found, expected, [1, 1, peak], strict=True):
        assert np.linalg.norm(x - y) < share * np.linalg.norm(y) + 1e-4 * rows**0.5 * unit


ACTIVATIONS = {"gelu": tf.nn.gelu, "tanh_gelu": tanh_gelu, "silu": tf.nn.silu}


@DTYPES
@covers("Activation", "ActivationGrad")
@pytest.mark.parametrize("name", ACTIVATIONS)
def test_activations(run, dtype, name):
    function, x = ACTIVATIONS[name], drawn(64, 67, spread=3)
    x = tf.tensor_scatter_nd_update(x, [[0, 0], [0, 1], [0, 2]], [-256.0, 0.0, 256.0])

    def gated(x, gate):
        return primitives.activate(x, function, gate), primitives.activate(gate, function)

    def reference(x, gate):
        return function(x) * gate, function(gate)

    compare(run, dtype, gated, reference, [x, drawn(64, 67, seed=1)])


@DTYPES
@covers("Rotate")
def test_rotation(run, dtype):
    frequencies = (0.5 ** np.arange(11)).astype("f")
    turns = np.exp(1j * np.arange(900, 940)[:, None, None] * frequencies)

    def reference(x):
        turned = tf.complex(*tf.split(tf.reshape(x, [2, 40, 3, 22]), 2, 3)) * turns
        return tf.reshape(tf.concat([tf.math.real(turned), tf.math.imag(turned)], 3), x.shape)

    compare(
        run, dtype, lambda x: primitives.rotate(x, 900, frequencies), reference, [drawn(2, 40, 66)]
    )


@covers("Likeliest")
def test_likeliest(run):
    logits = drawn(16, 32000, mean=40, spread=8)
    log_probs, ids = run(lambda: primitives.top_k(tf.cast(logits, tf.float32), 8))
    np.testing.assert_array_equal(ids, np.argsort(-logits, 1, "stable")[:, :8])
    assert_near([log_probs], [np.take_along_axis(log_softmax(logits), ids.numpy(), 1)], 1e-5)


def attention_layer():
    """Its projections change nothing, so that no rounding comes before the logits."""
    sizes = {"heads": 2, "kv_heads": 2, "head": 32, "hidden": 64}
    options = attention.AttentionOptions(**{name: Dim(name, n) for name, n in sizes.items()})
    layer = attention.SelfAttention(Module(), "own", options, True)
    matrices = [each.kernel for each in (layer.query, layer.key, layer.value, layer.output)]
    assigned(matrices, [np.eye(64), np.roll(np.eye(64), 1, 0), np.eye(64), np.eye(64)])
    return layer, matrices


def causal_attention(x, *matrices):
    q, k, v = (tf.reshape(x @ each, [*x.shape[:2], 2, 32]) for each in matrices[:3])
    hidden = np.triu(np.full([x.shape[1]] * 2, -np.inf), 1)
    weights = tf.nn.softmax(tf.einsum("bqhd,bkhd->bhqk", q, k) / 32**0.5 + hidden)
    return tf.reshape(tf.einsum("bhqk,bkhd->bqhd", weights, v), x.shape) @ matrices[3]


@DTYPES
@covers("Attention", "AttentionGrad")
@pytest.mark.parametrize(("time", "spread"), [(1024, 0.5), (256, 3)], ids=["flat", "peaked"])
def test_attention(run, dtype, time, spread):
    (layer, matrices), x = attention_layer(), drawn(1, time, 64, mean=spread / 2, spread=spread)

    def attend(x):
        return layer(x, Span.causal(0, time, 0, None), State.start(), Context())[0]

    compare(run, dtype, attend, causal_attention, [x], matrices, slack=2)


@DTYPES
@covers("AttentionStep", "CacheAppend")
def test_a_step_of_attention(run, dtype):
    (layer, matrices), x = attention_layer(), drawn(2, 1024, 64, mean=1.5, spread=3)

    def last():
        before, new = tf.split(tf.cast(x, dtype), [1023, 1], 1)
        _, state = layer(before, Span.causal(0, 1023, 0, None), State.start(), Context())
        return layer(new, Span.causal(1023, 1, 0, None), state, Context())[:1]

    expected = causal_attention(x, *(tf.cast(each, tf.float64) for each in matrices))[:, -1:]
    assert_near(run(last), [expected], TOLERANCES[dtype])


@DTYPES
@pytest.mark.parametrize("run", [None], indirect=True)
def test_convolutions(run, dtype):
    full = convolution.Conv2D(Module(), "full", Dim("in", 8), Dim("out", 8), 3)
    variables = assigned([full.kernel, full.bias], [drawn(3, 3, 8, 8), drawn(8)])

    def reference(x, kernel, bias):
        return tf.nn.conv2d(x, kernel, 1, "SAME") + bias

    compare(run, dtype, full, reference, [drawn(16, 24, 24, 8, mean=1)], variables)

    each = convolution.Depthwise(Module(), "each", Dim("channels", 8), 3, False)

    def filtered(x, taps):
        padded = tf.pad(x, [[0, 0], [1, 1], [0, 0]])
        return sum(padded[:, i : i + 4096] * taps[i] for i in range(3))

    x, variables = drawn(2, 4096, 8, mean=1), assigned([each.kernel], [drawn(3, 8)])
    compare(run, dtype, lambda x: each(x, State.start(), Context())[0], filtered, [x], variables)


@covers("Adam")
def test_adam(run):
    root, steps = Module(), 200
    variable = root.param("w", [Dim("rows", 300), Dim("columns", 70)], lambda _, n: drawn(*n))
    optimizer = make_optimizer(registry.hparams("basic_1"), root.inventory.parameters)
    # Most rows of an embedding have a gradient at few steps.
    gradients = drawn(steps, 300, 70, mean=0.5) * 10.0 ** np.linspace(-7, 2, 70)
    gradients *= tf.cast(drawn(steps, 300, 1) > 1, tf.float64)

    def train():
        def step(t):
            optimizer.apply({"w": tf.cast(gradients[t], tf.float32)}, RATE, t + 1)
            return [t + 1]

        tf.while_loop(lambda t: t < steps, step, [0])

    run(train)
    assert_near([variable.numpy()], [adam(drawn(300, 70).numpy(), gradients.numpy())], 1e-4)


@covers("Orthogonal")
@pytest.mark.parametrize("is_int16", [False, True])
def test_orthogonal(run, is_int16):
    matrices = [drawn(70, 131), drawn(600, 33) * 1e-6, drawn(1, 1)]

    def ours():
        with in_int16(is_int16):
            return primitives.orthogonal(
                [tf.cast(x, tf.float32) for x in (*matrices, np.zeros([3, 2]))]
            )

    *found, zeros = run(ours)
    assert_near(found, [orthogonal(x.numpy()) for x in matrices], 5e-3 if is_int16 else 5e-5)
    assert not zeros.numpy().any()


@covers("GlobalNorm")
def test_the_global_norm(run):
    tensors = [drawn(2**22, mean=1), drawn(7, spread=100)]
    found = run(lambda: primitives.global_norm([tf.cast(each, tf.float32) for each in tensors]))
    assert_near([found], [np.linalg.norm(np.concatenate(tensors))], 1e-4)


def lstm_reference(x, kernel, recurrent_kernel, bias):
    def step(state, projected):
        i, f, g, o = tf.split(projected + state[0] @ recurrent_kernel, 4, 1)
        cell = tf.sigmoid(f) * state[1] + tf.sigmoid(i) * tf.tanh(g)
        return tf.sigmoid(o) * tf.tanh(cell), cell

    start = (tf.zeros([len(x), len(recurrent_kernel)], tf.float64),) * 2
    return tf.transpose(
        tf.scan(step, tf.einsum("btd,dh->tbh", x, kernel) + bias, start)[0], [1, 0, 2]
    )


@covers("LstmCell", "LstmCellGrad", has_twin=False)
def test_the_lstm_by_steps_as_in_a_search(run, monkeypatch):
    cell = libraries.kernels("lstm").t2t_lstm_cell
    monkeypatch.setattr(recurrent, "_fused", lambda *x: recurrent._stepwise(cell, *x[:2]))
    test_the_lstm(run)


@covers("Lstm", "LstmGrad")
def test_the_lstm(run):
    """Its gates saturate, and cells remember for hundreds of frames."""
    bias = tf.constant(np.repeat([0.0, 5, 0, 0], 8))
    inputs = [drawn(4, 400, 8, spread=2), drawn(8, 32), drawn(8, 32, spread=0.2, seed=1), bias]

    def ours(x, *weights):
        return ops.lstm(x, [400] * 4, *weights)[0]

    compare(run, tf.float32, ours, lstm_reference, inputs, slack=5)


@covers("LstmGrid", "LstmGridGrad")
def test_the_2d_lstm(run):
    def reference(x, kernel):
        zeros = (tf.zeros([2, 4], tf.float64),) * 2
        points = {}
        for r, c in np.ndindex(6, 30):
            up, left = points.get((r - 1, c), zeros), points.get((r, c - 1), zeros)
            i, f, g, o, mix = tf.split(x[:, r, c] + tf.concat([up[0], left[0]], 1) @ kernel, 5, 1)
            before = tf.sigmoid(mix) * up[1] + tf.sigmoid(-mix) * left[1]
            cell = tf.sigmoid(i) * tf.tanh(g) + tf.sigmoid(f) * before
            points[r, c] = tf.sigmoid(o) * tf.tanh(cell), cell
        return tf.reshape(tf.stack([y for y, _ in points.values()], 1), [2, 6, 30, 4])

    def ours(x, kernel):
        return ops.lstm_2d(x, [6, 6], [30, 30], kernel)[0]

    compare(run, tf.float32, ours, reference, [drawn(2, 6, 30, 20, mean=1, spread=4), drawn(8, 20)])


def recording(frames=2000, count=200, classes=32):
    """Logits with sharp peaks on a path through the labels, and one frame in twenty misheard."""
    random = np.random.default_rng(0)
    labels = np.cumsum(random.integers(1, classes - 1, count)) % (classes - 1) + 1
    path = np.zeros(frames, int)
    path[np.sort(random.choice(frames, count, False))] = labels
    heard = np.where(random.random(frames) < 0.05, random.integers(classes, size=frames), path)
    return (drawn(frames, classes, spread=2) + 20 * np.eye(classes)[heard]).numpy(), labels.tolist()


@covers("CtcLoss", "ForwardBackward", "SegmentalForwardBackward", has_twin=False)
def test_sums_over_paths(run):
    logits, labels = recording()
    automaton = ops.ctc_automaton([labels], [200])
    losses = [
        lambda x: ops.ctc_loss(x, [labels], [2000], [200]),
        lambda x: -ops.forward_backward(tf.nn.log_softmax(x), [2000], automaton)[0],
        lambda x: (
            -ops.segmental_forward_backward(tf.nn.log_softmax(x)[:, :, None], [2000], automaton)[0]
        ),
    ]
    expected = references.ctc_by_recurrence(log_softmax(logits), labels)
    for loss in losses:

        def ours(loss=loss):
            with tf.GradientTape() as tape:
                tape.watch(x := tf.constant(logits[None], tf.float32))
                value = loss(x)
            return value[0], tape.gradient(value, x)[0]

        assert_near(run(ours), expected, 1e-4)


@covers("Viterbi", "CtcBeamSearch", has_twin=False)
def test_best_paths(run):
    logits, labels = recording()
    log_probs, best = log_softmax(logits), np.r_[0.0, np.full(200, -np.inf)]
    for frame in log_probs:  # Each label loops, or hands on to the next.
        best = np.r_[-np.inf, np.maximum(best[1:], best[:-1]) + frame[labels]]

    def viterbi():
        with tf.GradientTape() as tape:
            tape.watch(x := tf.constant(log_probs[None], tf.float32))
            score, _ = ops.viterbi(x, [2000], ops.hmm_automaton([labels], [200]))
        return score[0], tape.gradient(score, x)[0]

    score, on_path = run(viterbi)
    assert_near([score, np.sum(on_path.numpy() * log_probs)], [best[-1]] * 2, 1e-5)
    found, [[length, *_]], [[score, *_]] = run(lambda: ops.ctc_beam_search(logits[None], [2000], 8))
    loss, _ = references.ctc_by_recurrence(log_probs, found[0, 0, :length].numpy())
    assert float(score) == pytest.approx(-loss, abs=0.01)


@covers("TransducerSteps", "TransducerLattice", "TransducerSlopes", has_twin=False)
def test_the_transducer_loss(run):
    frames, labels = 40, [3, 3, 1, 17, 5, 2]
    logits = drawn(1, frames, len(labels) + 1, 20, mean=30.0, spread=6.0)
    with tf.GradientTape() as tape:
        tape.watch(logits)
        log_probs = tf.nn.log_softmax(logits[0])
        sums = tf.cumsum(log_probs[:, 0, 0], exclusive=True)
        for u, label in enumerate(labels):  # A whole column at a time.
            blanks = tf.cumsum(log_probs[:, u + 1, 0], exclusive=True)
            sums = blanks + tf.math.cumulative_logsumexp(sums + log_probs[:, u, label] - blanks)
        exact = -sums[-1] - log_probs[-1, -1, 0]

    def ours():
        x = tf.cast(logits, tf.float32)
        loss = ops.transducer_loss(x, [labels], [frames], [len(labels)])
        return loss[0], tf.gradients(loss, x)[0]

    for found, expected in zip(run(ours), (exact, tape.gradient(exact, logits)), strict=True):
        error = np.linalg.norm(np.ravel(found.numpy() - expected.numpy()))
        assert error < TOLERANCES[tf.float32] * np.linalg.norm(np.ravel(expected))
