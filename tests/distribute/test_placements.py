import numpy as np
import pytest
import tensorflow as tf
from tensorflow.experimental import dtensor

from t2t import UserError, registry
from t2t.dims import Dim
from t2t.distribute import devices
from t2t.distribute.layouts import Layout
from t2t.distribute.placement import ONE_DEVICE
from t2t.distribute.workers import Workers
from t2t.layers.dropout import dropout
from t2t.layers.module import Context
from t2t.models.model import build_model
from t2t.training.step import TrainStep
from tests import helpers
from tests.helpers import NO_DROPOUT, SIZES, batch_of, random_rows, text_features

USUAL = "batch:batch;vocab:model;d_ff:model;heads:model"
ROWS = {"x": tf.TensorSpec([None, 64])}


def on(layout):
    """A mesh of 2 by 2, or with no layout 2 replicas."""
    mesh = Layout.parse("batch:2;model:2", layout) if layout else None
    return devices.start(Workers(), mesh, devices.choose(2, 4, bool(mesh)))


def build(name, overrides, placement, features=None):
    base = {"autoencoder_vq": "autoencoder_vq_small", "resnet": "resnet_3d_tiny"}.get(name)
    hparams = registry.hparams(base or f"{name}_tiny")
    hparams.parse("" if base else f"{SIZES},{NO_DROPOUT}")
    hparams.parse(f"precision=float32,optimizer_adam_epsilon=1e-3,{overrides}")
    return build_model(name, hparams, features or text_features(13), 0, placement)


LANGUAGE, IMAGES = text_features(13, inputs=False), helpers.image_features(8, 8, 1)
STATISTICS = "ffn_layer=moe,moe_num_experts=4,moe_loss_coef=1,norm_type=batch"
CASES = {
    "experts, batch norm and LARS on replicas": (
        "transformer",
        f"{STATISTICS},optimizer=lars,optimizer_multistep_accumulate_steps=2",
        LANGUAGE,
        "",
    ),
    "experts, batch norm, recomputation and Adafactor on a mesh": (
        "transformer",
        f"{STATISTICS},optimizer=adafactor,recompute_activations=true,pos=rotary",
        LANGUAGE,
        "batch:batch;experts:model;vocab:model",
    ),
    "halting, accumulation and a split width on a mesh": (
        "universal_transformer",
        "recurrence_type=act,act_max_steps=2,act_halting_bias_init=0,optimizer=adamw,"
        "weight_decay=0.1,optimizer_multistep_accumulate_steps=2",
        LANGUAGE,
        "batch:batch;d_model:model",
    ),
    "the latent model on a mesh": (
        "transformer_ae",
        "num_prior_layers=1,num_compress_layers=0,z_dropout=0,unmasked_percentage=0,z_size=3,"
        "num_compress_steps=1,optimizer=row_adam",
        None,
        USUAL,
    ),
    "a ResNet of clips, with its channels split": (
        "resnet",
        "layer_sizes=[1,1],filter_sizes=[4,4,6],stem_size=3,stem_pool=true,crop_padding=0,mirror=false,"
        "color_jitter=0,lighting_noise=0",
        helpers.picture_features(2, 5, 6, 3, classes=13),
        "batch:batch;channels:model;vocab:model",
    ),
    "moving codebooks on replicas": (
        "autoencoder_vq",
        "num_hidden_layers=0,z_size=4,bottleneck_kind=dvq",
        IMAGES,
        "",
    ),
    "a learned codebook on replicas": (
        "autoencoder_vq",
        # With more entries, two start at the same vector, and rounding chooses between them.
        "num_hidden_layers=0,z_size=2,bottleneck_kind=vq",
        IMAGES,
        "",
    ),
}


@pytest.mark.parametrize("case", CASES)
def test_weights_and_statistics_match_one_device(case):
    name, overrides, features, layout = CASES[case]
    found = []
    for placement in ONE_DEVICE, on(layout):
        model = build(name, overrides, placement, features)
        batch, update = (
            batch_of(model, random_rows([4, 8, 3]), random_rows([7, 2, 3])),
            TrainStep(model),
        )
        losses = [update([batch] * update.batches_per_step, step, 0.01).loss for step in (1, 2, 3)]
        found.append({"losses": losses} | {path: x.read() for path, x in model.parameters.items()})
    for path, value in found[0].items():
        np.testing.assert_allclose(found[1][path], value, atol=5e-5, err_msg=path)


def test_each_device_holds_only_its_share():
    model = build("transformer", "", on(USUAL))
    parameters = model.parameters | TrainStep(model).optimizer.slots
    shares = {
        "embedding/table": (7, 32),
        "encoder/layer_0/self_attention/query/kernel": (32, 16),
        "decoder/layer_0/cross_attention/output/kernel": (16, 32),
        "decoder/layer_0/feed_forward/widen/kernel": (32, 24),
        "decoder/layer_0/feed_forward/widen/bias": (24,),
        "decoder/norm/scale": (32,),
    }
    for path, shape in shares.items():
        for name in path, f"{path}/adam_m", f"{path}/adam_v":
            parts = dtensor.unpack(parameters[name].variable.read_value())
            assert [tuple(part.shape) for part in parts] == [shape] * 4
            assert len({part.device for part in parts}) == 4
    whole = build("transformer", "", ONE_DEVICE).parameters["embedding/table"].read()
    np.testing.assert_array_equal(parameters["embedding/table"].read(), whole, strict=True)


@pytest.mark.parametrize("layout", ["", USUAL], ids=["replicas", "mesh"])
def test_the_halves_of_a_batch_draw_different_masks(layout):
    placement = on(layout)

    def masks(batch):
        kept = dropout(batch["x"], 0.5, Context(True, placement=placement))
        if placement.is_mesh:
            return kept
        own = tf.one_hot(placement.replica(), 2)[:, None]
        return placement.total(own * kept)

    first, second = np.array(placement.compile(masks, [ROWS], False)({"x": tf.ones([2, 64])}))
    assert set(first) == set(second) == {0, 2} and 16 < (first != second).sum() < 48


def add_and_read_back(mesh):
    variables = [mesh.zeros(f"v{index}", [Dim("channels", 64)]).variable for index in range(3)]

    def function(batch):
        values = []
        for index, variable in enumerate(variables, 1):
            variable.assign_add(tf.reduce_sum(batch["x"] * index, 0), read_value=False)
            values.append(tf.reduce_max(variable))
        return tf.stack(values)

    return function


def test_the_guard_keeps_dtensor_from_giving_stale_values():
    """Where DTensor may combine these all-reduces, it gives 0, 0 and 24."""
    mesh = on(USUAL)
    x = mesh.split(np.ones([8, 64], "f"), ["batch", None], [8, 64])
    values = tf.function(add_and_read_back(mesh), autograph=False)({"x": x})
    assert mesh.whole(values).tolist() == [8, 16, 24]


def test_a_step_that_reads_back_or_would_crash_dtensor_is_refused():
    mesh, batch = on(USUAL), {"x": tf.ones([2, 64])}
    with pytest.raises(UserError, match="reads a variable after assigning it"):
        mesh.compile(add_and_read_back(mesh), [ROWS], False)(batch)
    with pytest.raises(UserError, match="must cover every axis"):
        mesh.compile(lambda batch: batch["x"][:, None] * 2, [ROWS], False)(batch)
    with pytest.raises(UserError, match=r"DTensor cannot run this model.*LowerBound"):
        mesh.compile(lambda batch: tf.searchsorted(batch["x"], batch["x"]), [ROWS], False)(batch)


def test_the_first_rule_gets_an_axis_that_two_dims_ask_for():
    layout = Layout.parse("model:2", "batch:batch;experts:model;d_ff:model")
    experts, inner, heads = Dim("experts", 4), Dim("filter_size", 8), Dim("heads", 2)
    assert layout.axes([inner, experts]) == [None, "model"]
    assert layout.axes([heads * inner, inner * heads]) == [None, "model"]
