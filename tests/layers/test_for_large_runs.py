"""Experts, batch norm and recomputation, on one device."""

import numpy as np
import pytest
import tensorflow as tf

from t2t.dims import Dim
from t2t.layers.experts import MixtureOfExperts
from t2t.layers.feed_forward import Widths
from t2t.layers.module import Context, Module, glorot
from t2t.layers.norm import BatchNorm
from t2t.models.model import checked_outputs
from t2t.state import State
from tests.helpers import batch_of, log_softmax, make_model, random_rows

X = np.random.default_rng(0).normal(size=[2, 12, 6]).astype("f")
LENGTHS = [12, 7]
MASK = tf.sequence_mask(LENGTHS)


@pytest.mark.parametrize("training", [False, True])
def test_experts_match_a_loop_over_positions(training):
    widths = Widths(Dim("hidden", 6), Dim("inner", 5), 0, glorot())
    layer = MixtureOfExperts(Module(), "moe", True, widths, Dim("experts", 4), 1, 3)
    context = Context(training).over(MASK)
    found, _ = layer.step(tf.constant(X), State.start(), context)
    probabilities, dropped = np.exp(log_softmax(X @ layer.router.kernel.numpy())), 0
    for row, length in enumerate(LENGTHS):
        taken = np.zeros(4)
        for x, p, output in zip(X[row, :length], probabilities[row], found[row], strict=False):
            expected, best = np.zeros(6), np.argsort(p)[-2:]
            for expert in best:
                if training and taken[expert] >= 2 * length / 4:
                    dropped += 1
                    continue
                taken[expert] += 1
                y = np.maximum(x @ layer.widen[expert].numpy(), 0) @ layer.narrow[expert].numpy()
                expected += p[expert] / p[best].sum() * y
            np.testing.assert_allclose(output, expected, atol=1e-5)
    if training:
        [(_, total, count)], real = context.notes.losses, probabilities[MASK]
        shares = np.bincount(real.argmax(1), minlength=4) / 19
        assert dropped and float(total / count) == pytest.approx(
            3 * 4 * shares @ real.mean(0), 1e-5
        )


def test_batch_norm_leaves_out_padding_and_keeps_averages():
    layer, real = BatchNorm(Module(), "norm", Dim("hidden", 6), 1e-5, 0.75), 100 + X[MASK]
    context = Context(True).over(MASK)
    found = layer(tf.constant(100 + X), context)[MASK]
    np.testing.assert_allclose(found, (real - real.mean(0)) / real.std(0), atol=1e-3)
    for variable, value in context.notes.updates:
        variable.assign(value)
    expected = (X - 0.25 * real.mean(0)) / np.sqrt(0.75 + 0.25 * real.var(0))
    np.testing.assert_allclose(layer(tf.constant(X), Context()), expected, rtol=1e-4)


def test_recomputation_runs_blocks_twice_for_the_same_gradients():
    results = []
    for recomputes in False, True:
        model = make_model(f"ffn_layer=moe,moe_loss_coef=1,recompute_activations={recomputes}")
        batch = batch_of(model, random_rows([4, 7]), random_rows([6, 3]))

        @tf.function(autograph=False)
        def gradients(model=model, batch=batch):
            with tf.GradientTape() as tape:
                losses = checked_outputs(model, batch, Context(training=True)).losses
                loss = sum(total / count for total, count in losses.values())
            found = tape.gradient(loss, {path: x.variable for path, x in model.parameters.items()})
            return {path: tf.convert_to_tensor(each) for path, each in found.items()}

        operations = gradients.get_concrete_function().graph.get_operations()
        results.append((gradients(), sum(op.type == "Relu" for op in operations)))
    (plain, once), (recomputed, twice) = results
    assert (once, twice) == (2, 4)
    for path in plain:
        np.testing.assert_allclose(recomputed[path], plain[path], atol=1e-5, err_msg=path)
