"""Convolutions, augmentation and crops, against NumPy and TensorFlow's own ops."""

import itertools

import numpy as np
import pytest
import tensorflow as tf

from t2t import UserError, registry
from t2t.backend import primitives
from t2t.dims import Dim
from t2t.distribute.layouts import Layout
from t2t.distribute.planning import Plan
from t2t.features import Padded
from t2t.layers.augmentation import Augmentation
from t2t.layers.module import Context, Module
from t2t.layers.resnet_blocks import ConvNorm, Form
from t2t.models.model import build_model
from tests.helpers import make_model, picture_features
from tests.ops.references import normal

ON_A_MESH = {"placement": Plan(Layout({}, {}))}


@pytest.mark.parametrize("where", [{}, ON_A_MESH], ids=["one device", "as on a mesh"])
@pytest.mark.parametrize(
    ("window", "strides"), [((3, 3, 3), (2, 2, 2)), ((1, 4, 5), (1, 1, 2)), ((1, 1, 1), (2, 2, 2))]
)
def test_a_convolution_is_tensorflows_in_three_dimensions(window, strides, where):
    layer, x = ConvNorm(Module(), "conv", Form(2, 3, window, strides, 0.9)), normal(2, 5, 6, 7, 2)
    padded = np.pad(x, [(0, 0), *((n // 2, (n - 1) // 2) for n in window), (0, 0)])
    expected = tf.nn.conv3d(padded, layer.kernel, [1, *strides, 1], "VALID")
    np.testing.assert_allclose(layer(tf.constant(x), Context(**where)), expected, atol=1e-4)


@pytest.mark.parametrize("strides", [(1, 1, 1), (1, 2, 2)])
def test_a_convolutions_gradients_in_bfloat16_are_rounded_only_once(strides):
    given = [tf.cast(normal(*x) + 1, tf.bfloat16) for x in ([32, 1, 16, 16, 8], [1, 3, 3, 8, 16])]

    def gradients(dtype):
        with tf.GradientTape() as tape:
            tape.watch(sides := [tf.cast(each, dtype) for each in given])
            y = primitives.convolve(*sides, strides, Dim("outputs", 16))
        return [tf.cast(each, tf.float32) for each in tape.gradient(y, sides)]

    for found, exact in zip(gradients(tf.bfloat16), gradients(tf.float32), strict=True):
        np.testing.assert_allclose(found, exact, rtol=2**-8)


@pytest.mark.parametrize(
    ("name", "side", "classes", "published"),
    [("resnet_50", 224, 1000, 25_557_032 - 1000), ("resnet_cifar_32", 32, 10, 466_906 - 10)],
)
def test_the_published_number_of_weights(name, side, classes, published):
    """Our output layer has no bias. The second figure is with projections as shortcuts."""
    features = picture_features(side, side, 3, classes=classes)
    model = build_model("resnet", registry.hparams(name), features, **ON_A_MESH)
    assert (
        sum(np.prod(x.shape) for x in model.parameters.values() if x.variable.trainable)
        == published
    )


@pytest.mark.parametrize("where", [{}, ON_A_MESH], ids=["one device", "as on a mesh"])
def test_crop_and_mirror_are_drawn_once_a_clip(where):
    clip, augmentation = normal(3, 3, 4, 2), Augmentation((2, 4, 3), padding=1, mirror=True)
    padded = np.pad(clip, [(0, 0), (1, 1), (1, 1), (0, 0)])
    possible = {
        padded[t : t + 2, y : y + 4, x : x + 3][:, :, ::way].round(4).tobytes()
        for t, y, x, way in itertools.product(range(2), range(2), range(4), [1, -1])
    }
    drawn = augmentation.drawn(tf.constant(np.stack([clip] * 400)), Context(True, **where))
    assert {(each.round(4) + 0).tobytes() for each in drawn.numpy()} == possible


def test_colours_change_once_a_clip_and_only_in_rgb():
    x = tf.constant(np.tile(np.abs(normal(1, 1, 2, 2, 3)), [4000, 2, 1, 1, 1]))
    jittered = Augmentation((2, 2, 2), jitter=0.4).drawn(x, Context(True)).numpy()
    luma = (jittered @ [0.299, 0.587, 0.114]).mean((1, 2, 3)) / np.mean(
        x[0].numpy() @ [0.299, 0.587, 0.114]
    )
    assert (luma.min(), luma.max()) == pytest.approx((0.6, 1.4), abs=0.01)
    np.testing.assert_array_equal(jittered[:, 0], jittered[:, 1])
    noise = (
        (Augmentation((2, 2, 2), lighting=0.5).drawn(x, Context(True)) - x)
        .numpy()
        .reshape(4000, 8, 3)
    )
    assert np.ptp(noise, axis=1).max() < 1e-5
    deviations = np.sqrt(np.linalg.eigvalsh(np.cov(noise[:, 0].T)))[::-1]
    np.testing.assert_allclose(deviations, 0.5 * np.array([0.2175, 0.0188, 0.0045]), rtol=0.05)
    flow = Augmentation((2, 2, 2), jitter=0.4, lighting=0.5).drawn(x[..., :2], Context(True))
    np.testing.assert_array_equal(flow, x[..., :2])


def test_14_crops_average_their_probabilities():
    def resnet(overrides, *sizes):
        overrides += ",layer_sizes=[1],filter_sizes=[4,4],crop_padding=0"
        return make_model(
            overrides, name="resnet", base="resnet_3d_tiny", features=picture_features(*sizes)
        )

    cropping, plain = (
        resnet("crop_height=4,crop_width=6", 2, 8, 12, 2),
        resnet("mirror=0", 2, 4, 6, 2),
    )
    clip = np.random.default_rng(0).integers(0, 256, [2, 8, 12, 2])
    corners = [(2, 3), *itertools.product([0, 4], [0, 3, 6])]
    crops = [clip[:, y : y + 4, x : x + 6][:, :, ::way] for y, x in corners for way in (1, -1)]
    each = np.exp(plain.classify({"inputs": Padded.from_rows(crops)}, Context()))
    for count, expected in (1, each[0]), (14, each.mean(0)):
        found = cropping.classify({"inputs": Padded.from_rows([clip])}, Context(crops=count))
        np.testing.assert_allclose(np.exp(found[0]), expected, atol=1e-5)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [("crop_height=13", "the inputs have only 12"), ("layer_sizes=[1]", "one for each of")],
)
def test_impossible_settings(overrides, message):
    with pytest.raises(UserError, match=message):
        make_model(overrides, name="resnet", base="resnet_tiny", features=picture_features(8, 8, 3))
