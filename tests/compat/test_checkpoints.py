"""Our Transformer against the recorded outputs of Tensor2Tensor 1.15.7."""

import json

import numpy as np
import pytest
import tensorflow as tf

from t2t import UserError, registry
from t2t.compat.checkpoints import load_transformer
from t2t.layers.module import Context
from t2t.models.decoding import Decoding
from t2t.models.model import build_model, checked_outputs
from t2t.search.options import DecodeOptions
from tests.helpers import batch_of, make_model, text_features


@pytest.fixture(params=["kernels", "twins"])
def shared(shared, request, monkeypatch):
    monkeypatch.setenv("T2T_OPS_TWINS", str(int(request.param == "twins")))
    return shared


def load(folder):
    name = folder.name.partition("transformer")[0] + "transformer"
    hparams = registry.hparams(f"{name}_base")
    theirs = json.loads((folder / "hparams.json").read_text())
    del theirs["learning_rate_minimum"]
    hparams.override({name: value for name, value in theirs.items() if name in hparams})
    model = build_model(name, hparams, text_features(991))
    load_transformer(model, next(folder.glob("*.index")).with_suffix(""))
    return model, [json.loads(line) for line in (folder / "cases.jsonl").read_text().splitlines()]


@pytest.mark.parametrize(
    "name",
    [
        *("transformer", "transformer_relative"),
        *("universal_transformer_basic", "universal_transformer_act"),
    ],
)
def test_logits_and_scores(shared, name):
    model, cases = load(shared / "t2t1" / name)
    recorded = np.load(shared / "t2t1" / name / "logits.npz")
    for i in 0, 1:
        batch = batch_of(model, [recorded[f"inputs_{i}"]], [recorded[f"targets_{i}"]])
        np.testing.assert_allclose(
            model.logits(batch, Context())[0], recorded[f"logits_{i}"], rtol=0, atol=1e-4
        )
    batch = batch_of(model, *([case[side] for case in cases] for side in ("inputs", "targets")))
    np.testing.assert_allclose(
        model.score(batch, Context()), [x["log_prob"] for x in cases], rtol=0, atol=1e-4
    )


def test_ponder_cost(shared):
    model, _ = load(shared / "t2t1/universal_transformer_act")
    recorded = np.load(shared / "t2t1/universal_transformer_act/logits.npz")
    for i in 0, 1:
        batch = batch_of(model, [recorded[f"inputs_{i}"]], [recorded[f"targets_{i}"]])
        losses = checked_outputs(model, batch, Context()).losses
        cost = sum(each.total / each.count for name, each in losses.items() if "halting" in name)
        assert float(cost) == pytest.approx(float(recorded[f"act_loss_{i}"]), abs=1e-6)


@pytest.mark.parametrize(("search", "beam_size"), [("greedy", 1), ("beam", 4)])
def test_decoded_ids(shared, search, beam_size):
    model, cases = load(shared / "t2t1/transformer")
    options = DecodeOptions.create(f"beam_size={beam_size},alpha=0.6,extra_length=50")
    found = Decoding(model).decode([{"inputs": x["inputs"]} for x in cases], options, range(30))
    for [output], case in zip(found, cases, strict=True):
        assert output.ids == [i for i in case[f"{search}_ids"] if i != 1]
        assert output.score == pytest.approx(case[f"{search}_score"], abs=1e-4)


def old_language_model(path, **extra):
    """A post-norm checkpoint with separate embeddings, each variable filled with its own number."""
    layer = "transformer/body/decoder/layer_0"
    shapes = {
        f"transformer/symbol_modality_12_32/{s}/weights_{i}": [1, 32]
        for s in ("target_emb", "softmax")
        for i in range(12)
    }
    for name in "q", "k", "v", "output_transform":
        shapes[f"{layer}/self_attention/multihead_attention/{name}/kernel"] = [32, 32]
    for part in "self_attention", "ffn":
        for name in "scale", "bias":
            shapes[f"{layer}/{part}/layer_postprocess/layer_norm/layer_norm_{name}"] = [32]
    for name, shape in ("conv1", [32, 48]), ("conv2", [48, 32]):
        shapes |= {f"{layer}/ffn/{name}/kernel": shape, f"{layer}/ffn/{name}/bias": shape[1:]}
    shapes |= {"global_step": [], "training/beta1_power": [], **extra}
    tensors = [tf.fill(shape, float(number)) for number, shape in enumerate(shapes.values())]
    tf.raw_ops.SaveV2(
        prefix=str(path),
        tensor_names=list(shapes),
        shape_and_slices=[""] * len(shapes),
        tensors=tensors,
    )
    return path


def test_shards_join_in_numeric_order_and_every_weight_must_be_used(tmp_path):
    post_norm = "layer_preprocess_sequence=none,layer_postprocess_sequence=dan"
    model = make_model(f"{post_norm},shared_embedding_and_softmax_weights=false", inputs=False)
    load_transformer(model, old_language_model(tmp_path / "whole"))
    assert model.head.table[:, 0].numpy().tolist() == list(range(12, 24))
    assert model.parameters["decoder/layer_0/self_attention/value/kernel"].variable[0, 0] == 26
    with pytest.raises(UserError, match="the model lacks: stray"):
        load_transformer(model, old_language_model(tmp_path / "more", stray=[2]))
    with pytest.raises(UserError, match=r"has no variable .*shared/weights_0"):
        load_transformer(make_model(post_norm, inputs=False), tmp_path / "whole")
