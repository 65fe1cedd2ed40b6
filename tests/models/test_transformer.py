import importlib
import json
import re

import numpy as np
import pytest
import tensorflow as tf

from t2t import UserError, registry
from t2t.backend.packing import PackedWeights
from t2t.layers.module import Context
from t2t.models import declarations
from t2t.ops import libraries
from t2t.training.schedules import learning_rate
from tests.helpers import (
    NO_DROPOUT,
    batch_of,
    log_softmax,
    make_model,
    picture_features,
    random_rows,
    speech_features,
)
from tests.models import numpy_transformer

INPUTS, TARGETS = random_rows([4, 7], seed=1), random_rows([6, 3], seed=2)
UNTIED = "shared_embedding_and_softmax_weights=false"
SETS = ["base", "base_single_gpu", "big", "small", "tiny", "relative"]
SETS = [f"transformer_{name}" for name in SETS]
SETS += [f"{a}universal_transformer_{b}" for a in ("", "adaptive_") for b in ("base", "tiny")]


@pytest.mark.parametrize("has_inputs", [True, False])
@pytest.mark.parametrize(
    "overrides",
    [
        "num_encoder_layers=1,num_decoder_layers=2",
        "layer_preprocess_sequence=none,layer_postprocess_sequence=dan",
        UNTIED,
        "pos=rotary,num_kv_heads=2",
        "pos=none,self_attention_type=dot_product_relative,max_relative_position=2,num_kv_heads=1",
        "norm_type=rms,ffn_layer=swiglu",
        "ffn_layer=dense_gelu_dense,attention_window=3",
        "ffn_layer=sepconv",
    ],
)
def test_logits_and_metrics_match_numpy(overrides, has_inputs):
    model = make_model(overrides, inputs=has_inputs)
    weights = {path: each.variable.numpy() for path, each in model.parameters.items()}
    batch = batch_of(model, INPUTS, TARGETS)
    found, scores, right = model.logits(batch, Context()), [], 0
    for row, (inputs, targets) in enumerate(zip(INPUTS, TARGETS, strict=True)):
        expected = numpy_transformer.logits(
            weights, model.hparams, inputs if has_inputs else None, targets
        )
        np.testing.assert_allclose(found[row, : len(targets)], expected, atol=1e-4)
        scores.append(log_softmax(expected)[range(len(targets)), targets].sum())
        right += (expected.argmax(1) == targets).sum()
    np.testing.assert_allclose(model.score(batch, Context()), scores, atol=1e-4)
    metrics = model(batch, Context()).metrics
    np.testing.assert_allclose(metrics["log_perplexity"], [-sum(scores), 9], atol=1e-4)
    assert metrics["accuracy"] == (right, 9)


@pytest.mark.parametrize(
    ("overrides", "tables"),
    [
        ("", {"embedding"}),
        (UNTIED, {"embedding", "input_embedding", "head"}),
        (f"{UNTIED},shared_embedding=true", {"embedding", "head"}),
    ],
)
def test_which_embeddings_are_shared(overrides, tables):
    paths = make_model(overrides).parameters
    assert {path.removesuffix("/table") for path in paths if path.endswith("/table")} == tables


@pytest.mark.parametrize(
    "name", ["layer_prepostprocess_dropout", "attention_dropout", "relu_dropout"]
)
def test_each_dropout_acts_only_in_training(name):
    def score(overrides, training):
        model = make_model(overrides)
        return model.score(batch_of(model, INPUTS, TARGETS), Context(training)).numpy().tolist()

    with_one = f"{NO_DROPOUT},{name}=0.3"
    assert score(NO_DROPOUT, True) == score(with_one, False) != score(with_one, True)


def test_bfloat16_is_near_float32():
    model = make_model()
    batch = batch_of(model, INPUTS, TARGETS)
    exact, rough = (model.score(batch, Context(dtype=each)) for each in (tf.float32, tf.bfloat16))
    assert 0 < np.abs(rough / exact - 1).max() < 0.02


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("num_heads=5", r"num_heads \(5\) must divide hidden_size \(32\)"),
        ("num_kv_heads=3", "must divide num_heads"),
        ("pos=rotery", "Did you mean rotary"),
        ("pos=rotary,num_heads=32", "needs an even"),
        ("norm_type=group", "Choose from: batch, layer, rms"),
        ("layer_postprocess_sequence=dan", "pre-norm"),
        ("self_attention_type=dot_product_relative", "needs max_relative_position"),
    ],
)
def test_impossible_settings(overrides, message):
    with pytest.raises(UserError, match=message):
        make_model(overrides)


MEDIA_SETS = {
    **{f"{x}_speech": speech_features() for x in ("lstm_ctc", "transformer_ctc", "transformer")},
    **{f"conformer_{x}_speech": speech_features() for x in ("ctc", "transducer")},
    "resnet_cifar_32": picture_features(32, 32, 3),
    "resnet_50": picture_features(230, 240, 3),
}
OLD_SETS = {
    **{f"transformer_base_v{each}": "transformer" for each in (1, 2, 3)},
    **dict.fromkeys(("transformer_big_single_gpu", "transformer_tpu"), "transformer"),
    **dict.fromkeys(("lstm_attention", "lstm_luong_attention"), "lstm_seq2seq_attention"),
    "lstm_seq2seq": "lstm_seq2seq",
}


def test_every_shipped_set_builds():
    importlib.import_module("t2t.compat.hparams_sets")
    names = [n for n, f in registry.HPARAMS.entries().items() if registry.is_built_in(f)]
    # The suite for every model builds each model's own tiny set.
    tiny = {f"{model}_tiny" for model in registry.list_models()}
    assert set(names) - tiny <= {
        "basic_1",
        "mtf_transformer_base",
        "autoencoder_vq_small",
        "transformer_ae_small",
        "resnet_3d_tiny",
        *SETS,
        *MEDIA_SETS,
        *OLD_SETS,
    }
    for name, features in MEDIA_SETS.items():
        kind = re.sub("conformer.*", "transformer_ctc", re.sub("_(speech|cifar|50).*", "", name))
        model = make_model(name=kind, base=name, features=features)
        assert np.isfinite(model.score(batch_of(model, INPUTS[:1], [[2]]), Context())).all()
    for name in *SETS, "transformer_ae_small", "mtf_transformer_base", *OLD_SETS:
        family = OLD_SETS.get(name) or re.findall("(?:universal_)?transformer(?:_ae)?", name)[0]
        model = make_model("num_hidden_layers=1", name=family, base=name)
        assert np.isfinite(model.score(batch_of(model, INPUTS, TARGETS), Context())).all()


@pytest.mark.parametrize("name", SETS)
def test_the_well_known_sets_have_tensor2tensors_values(shared, name):
    known = json.loads((shared / "t2t1/hparams_sets.json").read_text())
    hparams, theirs = registry.hparams(name), known["sets"][name]
    ours = hparams.values()
    families = "newbob_", "specaugment_", "contrastive_", "chunk_"
    # What later releases add is declared with a default that changes nothing.
    later = {
        k for k, x in declarations.built_in().items() if x.since > 1 and ours.get(k) == x.before
    }
    own = ours.keys() - theirs.keys() - later
    assert {name for name in own if not name.startswith(families)} == {
        *("ctc_loss_weight", "learning_rate_control", "subsample_inputs"),
        *("cut_class_inputs", "max_dropped_share"),
        "attention_window",
        *("batch_norm_momentum", "mesh_shape", "layout", "recompute_activations"),
        *("optimizer_lars_offset", "optimizer_lars_trust"),
        "class_pooling",
        "frozen_prefixes",
        "max_position_offset",
        "num_kv_heads",
        "precision",
        "training_objective",
    }
    for key in ours.keys() & theirs.keys():
        assert ours[key] in (["none", 0] if theirs[key] is None else [theirs[key]]), key
    for step, rate in known["learning_rates"].get(name, {}).items():
        assert learning_rate(hparams, int(step), 250_000) == pytest.approx(rate, rel=1e-5)


def test_target_symbol_dropout_hides_earlier_targets_in_training_alone(monkeypatch):
    model, seen = make_model(f"{NO_DROPOUT},target_symbol_dropout=0.25"), []
    monkeypatch.setattr(model, "body", lambda x, _, state, context: (seen.append(x) or x, state))
    batch = batch_of(model, random_rows([3]), random_rows([1001]))
    losses = [model(batch, Context(training)).losses for training in (False, True)]
    whole, dropped = (x[0, 1:].numpy() for x in seen)
    is_kept = dropped.any(1)
    assert whole.any(1).all() and 700 < is_kept.sum() < 800
    np.testing.assert_array_equal(dropped[is_kept], whole[is_kept])
    assert [x.count for each in losses for x in each.values()] == [1001, 1001]


@pytest.mark.parametrize("hparams", ["pos=timing", "pos=rotary,attention_chunk=2"])
def test_in_prediction_an_encoder_has_one_row_for_all_padding(hparams):
    if libraries.kernels_unless_twin("layers") is None:
        pytest.skip("The twins multiply every row.")
    model = make_model(hparams)
    x = model._embed_inputs(batch_of(model, INPUTS, TARGETS)["inputs"], Context())
    usual = model.encoder(x, Context()).values.numpy()
    with PackedWeights(False, tf.init_scope, {}).in_use():
        found = model.encoder(x, Context()).values.numpy()
    np.testing.assert_allclose(found[x.mask], usual[x.mask], 0, 1e-5)
    assert len(np.unique(found[~x.mask], axis=0)) == 1
