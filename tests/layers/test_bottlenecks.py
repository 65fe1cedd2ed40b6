import math

import numpy as np
import pytest
import tensorflow as tf

from t2t import UserError, metrics, registry
from t2t.dims import Dim
from t2t.features import Padded
from t2t.layers.module import Context, Module
from t2t.models.bottleneck_hparams import make_bottleneck
from t2t.training.step import TrainStep
from tests.helpers import batch_of, image_features, make_model, random_rows

KINDS = [n for n, cls in registry.BOTTLENECKS.entries().items() if registry.is_built_in(cls)]
RANDOM = np.random.default_rng(0)
X = Padded(tf.constant(RANDOM.normal(size=[3, 40, 6]), tf.float32), tf.constant([40, 25, 0]))
Z, REAL = tf.constant(RANDOM.normal(size=[50, 4]), tf.float32), tf.ones(50)


def build(kind, overrides=""):
    hparams = registry.hparams("autoencoder_vq_small").parse("z_size=4,code_size=4")
    return make_bottleneck(
        Module(), Dim("hidden", 6), hparams.parse(f"bottleneck_kind={kind},{overrides}")
    )


def trained_once(layer, z=Z, weights=REAL):
    context = Context(training=True)
    vectors, codes = layer.quantize(z, weights, context)
    for variable, value in context.notes.updates:
        variable.assign(value)
    return vectors.numpy(), codes.numpy(), context


def nearest(z, table):
    return np.square(np.asarray(z)[:, None] - table).sum(2).argmin(1)


@pytest.mark.parametrize("kind", KINDS)
def test_outside_training_the_codes_carry_everything(kind):
    layer, context = build(kind), Context()
    values, codes = layer(X, context)
    np.testing.assert_allclose(values[X.mask], layer.embed(codes)[X.mask], atol=1e-6)
    assert len(np.unique(layer.embed(tf.range(16)), axis=0)) == 16
    assert not context.notes.updates
    [(_, counts)] = context.notes.code_counts
    np.testing.assert_array_equal(counts, np.bincount(codes[X.mask], minlength=16))


@pytest.mark.parametrize("kind", KINDS)
def test_padding_reaches_no_statistic_or_loss(kind):
    def notes(filler):
        context = Context(training=True)
        build(kind)(Padded(tf.where(X.mask[..., None], X.values, filler), X.lengths), context)
        found = context.notes
        return [x for each in (*found.losses, *found.updates) for x in each[1:]]

    for first, second in zip(notes(0.0), notes(1e6), strict=True):
        np.testing.assert_array_equal(first, second)


@pytest.mark.parametrize("kind", KINDS)
def test_gradients_pass_and_images_are_learned(kind):
    overrides = f"bottleneck_kind={kind},num_hidden_layers=0,z_size=6,temperature_warmup_steps=100"
    model = make_model(
        overrides,
        name="autoencoder_vq",
        base="autoencoder_vq_small",
        features=image_features(4, 4, 1),
    )
    batch, update = batch_of(model, random_rows([3, 4, 5, 6]), []), TrainStep(model)
    before = model.from_pixels.kernel.numpy()
    for step in range(1, 301):
        update([batch], step, 0.01 * (1 - step / 300))
    assert model(batch, Context()).metrics["psnr"].total / 4 > 18  # Plain grey scores 10.8.
    assert np.abs(model.from_pixels.kernel - before).max() > 0.01


def test_vq_picks_the_nearest_and_pays_both_losses():
    layer = build("vq", "beta=0.5")
    table = layer.table[0].numpy()
    with tf.GradientTape(persistent=True) as tape:
        tape.watch(Z)
        vectors, codes = layer.quantize(Z, REAL, context := Context())
        [(_, total, count)] = context.notes.losses
    error = Z.numpy() - table[codes]
    np.testing.assert_array_equal(codes, nearest(Z, table))
    np.testing.assert_allclose([total, count], [1.5 * np.square(error).mean(1).sum(), 50], 1e-5)
    np.testing.assert_array_equal(tape.gradient(vectors, Z), np.ones([50, 4]))
    np.testing.assert_allclose(tape.gradient(total, Z), 0.5 * 2 * error / 4, atol=1e-6)
    pull = np.zeros_like(table)
    np.add.at(pull, codes, -2 * error / 4)
    np.testing.assert_allclose(tape.gradient(total, layer.table)[0], pull, atol=1e-5)


@pytest.mark.parametrize(("kind", "slices"), [("vq_ema", 1), ("dvq", 2)])
def test_moving_averages_follow_the_paper(kind, slices):
    layer, entries = build(kind, "decay=0.75,dead_code_threshold=0"), 2 ** (4 // slices)
    layer.usage.assign(RANDOM.uniform(0.5, 2, layer.usage.shape))
    tables, usages = layer.table.numpy(), layer.usage.numpy()
    _, codes, _ = trained_once(layer, weights=tf.sequence_mask(30, 50, tf.float32))
    for index, part in enumerate(np.split(Z.numpy(), slices, 1)):
        picks = nearest(part, tables[index])
        np.testing.assert_array_equal(codes // entries**index % entries, picks)
        chosen, even = np.eye(entries)[picks[:30]], 30 / entries
        counts = 0.75 * usages[index] * even + 0.25 * chosen.sum(0)
        sums = 0.75 * (usages[index] * even)[:, None] * tables[index] + 0.25 * chosen.T @ part[:30]
        np.testing.assert_allclose(layer.table[index], sums / counts[:, None], atol=1e-5)
        np.testing.assert_allclose(layer.usage[index], counts / even, atol=1e-5)


@pytest.mark.parametrize("kind", ["vq", "vq_ema", "soft_em"])
def test_a_dead_code_restarts_at_a_real_vector(kind):
    layer, half = build(kind, "decay=0.5"), tf.sequence_mask(25, 50, tf.float32)
    trained_once(layer, weights=half)
    real = Z.numpy()[:25].tolist()
    assert all(entry in real for entry in layer.table[0].numpy().tolist())
    layer.table[0, 3].assign([99.0] * 4)
    for _ in range(6):  # Its usage halves from 1 to below 0.03.
        trained_once(layer, weights=half)
        assert layer.table[0, 3, 0] == 99
    trained_once(layer, weights=half)
    assert layer.table[0, 3].numpy().tolist() in real


@pytest.mark.parametrize("kind", ["vq", "vq_ema"])
def test_a_batch_of_padding_changes_nothing(kind):
    layer = build(kind)
    layer.usage[0, :8].assign(tf.ones(8))
    before = layer.table.numpy(), layer.usage.numpy()
    trained_once(layer, weights=0 * REAL)
    np.testing.assert_array_equal(layer.table, before[0])
    np.testing.assert_array_equal(layer.usage, before[1])


def test_soft_em_averages_draws_from_the_softmax_of_distances():
    layer = build("soft_em", "num_samples=1000")
    table = layer.table[0].numpy()
    weights = np.exp(-np.square(Z.numpy()[:, None] - table).sum(2))
    vectors, codes, _ = trained_once(layer)
    np.testing.assert_allclose(vectors, weights / weights.sum(1, keepdims=True) @ table, atol=0.15)
    np.testing.assert_array_equal(codes, nearest(Z, table))


def test_gumbel_softmax_draws_codes_by_their_probabilities():
    layer = build("gumbel-softmax", "beta=4")
    vectors, codes, context = trained_once(layer, tf.repeat(Z[:1], 20_000, 0), tf.ones(20_000))
    expected = tf.nn.softmax(layer.logits(Z[:1]))[0].numpy()
    np.testing.assert_allclose(np.bincount(codes, minlength=16) / 20_000, expected, atol=0.01)
    np.testing.assert_allclose(vectors, layer.table.numpy()[codes], atol=1e-6)
    [(_, total, count)] = context.notes.losses
    assert float(total / count) == pytest.approx((expected * np.log(16 * expected)).sum(), abs=1e-3)


def test_semhash_gives_signs_or_in_training_sometimes_the_saturating_sigmoid():
    layer, z = build("semhash", "noise_dev=0"), Z.numpy()
    vectors, codes, _ = trained_once(layer)
    np.testing.assert_array_equal(codes, (z > 0) @ [1, 2, 4, 8])
    soft = 2 * np.clip(1.2 / (1 + np.exp(-z)) - 0.1, 0, 1) - 1
    is_soft, is_hard = (np.isclose(vectors, x, atol=1e-6).all(1) for x in (soft, np.sign(z)))
    assert (is_soft | is_hard).all() and 10 < is_soft.sum() < 40
    assert (trained_once(build("semhash"))[1] != codes).any()


@pytest.mark.parametrize(("z_size", "levels"), [(1, [2]), (8, [8, 8, 4]), (10, [8, 8, 4, 4])])
def test_fsq_rounds_each_channel_to_the_nearest_level(z_size, levels):
    z = 3 * Z.numpy()[:, : len(levels)] ** 3  # Some of these saturate.
    vectors, codes, _ = trained_once(build("fsq", f"z_size={z_size}"), tf.constant(z))
    digits = []
    for channel, count in enumerate(levels):
        grid = np.linspace(-1, 1, 2 * count + 1)[1::2]
        digits.append(nearest(np.tanh(z[:, channel, None]), grid[:, None]))
        np.testing.assert_allclose(vectors[:, channel], grid[digits[-1]], atol=1e-6)
    np.testing.assert_array_equal(codes, np.ravel_multi_index(digits, levels, order="F"))


@pytest.mark.parametrize(("frozen", "moves"), [("", True), ("bottleneck", False)])
def test_frozen_prefixes_cover_statistics(frozen, moves):
    overrides = f"num_hidden_layers=0,frozen_prefixes=[{frozen}]"
    model = make_model(
        overrides, name="autoencoder_vq", base="autoencoder_vq_small", features=image_features()
    )
    before = model.bottleneck.table.numpy()
    TrainStep(model, xla=moves)([batch_of(model, [[1], [2]], [])], 1, 0.01)
    assert (model.bottleneck.table.numpy() != before).any() == moves


def test_code_statistics():
    found = metrics.code_statistics([6, 0, 3, 3])
    assert found == {"code_use": 0.75, "code_perplexity": pytest.approx(2 * math.sqrt(2))}


@pytest.mark.parametrize(
    ("kind", "overrides", "message"),
    [
        ("vq_em", "", "Unknown bottleneck 'vq_em'. Did you mean vq_ema"),
        ("dvq", "num_blocks=3", r"num_blocks \(3\) must divide z_size \(4\)"),
        ("fsq", "z_size=40", "z_size must be below 17"),
    ],
)
def test_impossible_settings(kind, overrides, message):
    with pytest.raises(UserError, match=message):
        build(kind, overrides)
