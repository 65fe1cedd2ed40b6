"""The layers whose gradients or randomness are our own. The Transformer's tests cover the rest."""

import numpy as np
import pytest
import tensorflow as tf

from t2t import UserError
from t2t.dims import Dim
from t2t.layers.dense import Dense
from t2t.layers.dropout import dropout
from t2t.layers.embedding import Embedding
from t2t.layers.losses import cross_entropy
from t2t.layers.module import Context, Module, initialized_from, zeros
from t2t.layers.norm import LayerNorm, RMSNorm

HIDDEN = Dim("hidden", 7)


def normal(*shape):
    return tf.constant(np.random.default_rng(shape).normal(size=shape), tf.float32)


def assert_same_with_gradients(ours, reference, sources):
    results = []
    for function in ours, reference:
        with tf.GradientTape() as tape:
            tape.watch(sources)
            y = function()
            weighted = tf.reduce_sum(y * normal(*y.shape))
        results.append([y, *map(tf.convert_to_tensor, tape.gradient(weighted, sources))])
    for found, expected in zip(*results, strict=True):
        np.testing.assert_allclose(found, expected, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("kind", [LayerNorm, RMSNorm])
def test_norms(kind):
    norm, x = kind(Module(), "norm", HIDDEN, 1e-2), normal(2, 3, 7) + 1
    norm.scale.assign(normal(7))

    def reference():
        if kind is RMSNorm:
            return norm.scale * x / tf.sqrt(tf.reduce_mean(x * x, -1, keepdims=True) + 1e-2)
        mean, variance = tf.nn.moments(x, -1, keepdims=True)
        return tf.nn.batch_normalization(x, mean, variance, norm.bias, norm.scale, 1e-2)

    assert_same_with_gradients(lambda: norm(x), reference, [x, *norm.variables])


@pytest.mark.parametrize(("smoothing", "scale"), [(0.0, 1), (0.2, 1), (0.2, 100)])
def test_cross_entropy_is_the_divergence_from_the_smoothed_target(smoothing, scale):
    head, x = Embedding(Module(), "head", Dim("vocab", 11), HIDDEN), normal(5, 7) * scale
    labels = tf.constant([0, 3, 3, 10, 1])
    target = tf.one_hot(labels, 11, 1 - smoothing, smoothing / 10)

    def reference():
        entropy = -tf.reduce_sum(tf.math.xlogy(target, target), 1)
        return tf.nn.softmax_cross_entropy_with_logits(target, head.logits(x)) - entropy

    def ours():
        return cross_entropy(x, head, labels, smoothing).smoothed

    assert_same_with_gradients(ours, reference, [x, head.table])


@pytest.mark.parametrize("rate", [0.001, 0.1, 0.9])
def test_dropout_drops_its_share_and_keeps_the_mean(rate):
    y = dropout(tf.ones([999, 501]), rate, Context(training=True)).numpy()
    assert (y == 0).mean() == pytest.approx(rate, abs=4 * (rate * (1 - rate) / y.size) ** 0.5)
    assert y.max() == pytest.approx(1 / (1 - rate), rel=1e-4)
    assert abs(np.corrcoef(y.ravel()[:-1], y.ravel()[1:])[0, 1]) < 0.01


def test_dropout_depends_on_the_seed_the_batch_and_the_call():
    def masks(**options):
        context = Context(**{"training": True, **options})
        return [dropout(tf.ones([64]), 0.5, context).numpy().tobytes() for _ in range(2)]

    assert masks() == masks()
    assert len({*masks(), *masks(seed=1), *masks(batch_index=1)}) == 6
    assert masks(training=False) == [np.ones(64, "f").tobytes()] * 2


def test_a_variable_depends_only_on_the_seed_and_its_path():
    def kernels(seed, names):
        with initialized_from(seed):
            root = Module()
            return {
                name: Dense(root, name, HIDDEN, HIDDEN).kernel.numpy().tolist() for name in names
            }

    first = kernels(1, "ab")
    assert first["a"] != first["b"] == kernels(1, "b")["b"] != kernels(2, "b")["b"]


def test_paths_are_unique_and_dims_are_static_and_distinct():
    root = Module()
    Dense(Module(root, "outer"), "inner", HIDDEN, HIDDEN)
    assert list(root.inventory.parameters) == ["outer/inner/kernel", "outer/inner/bias"]
    with pytest.raises(UserError, match="outer/inner/kernel is made twice"):
        Dense(Module(root, "outer"), "inner", HIDDEN, HIDDEN)
    with pytest.raises(UserError, match="needs static dims"):
        root.param("a", [Dim("time")], zeros)
    with pytest.raises(ValueError, match="occurs twice"):
        root.param("b", [HIDDEN, HIDDEN], zeros)
    with pytest.raises(ValueError, match="batch"):
        root.slot("c", [HIDDEN])
