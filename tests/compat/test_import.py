import json

import numpy as np
import pytest
import tensorflow as tf

import t2t
from tests import helpers
from tests.compat.old_files import (
    SUBTOKENS,
    ids_of,
    old_weights,
    write_model,
    write_shard,
    write_subwords,
)

SIZE = len(SUBTOKENS)
POST_NORM = {"layer_preprocess_sequence": "none", "layer_postprocess_sequence": "dan"}
UNTIED = {"shared_embedding_and_softmax_weights": False}


@pytest.mark.parametrize(
    "name",
    [
        "transformer",
        "transformer_relative",
        *(f"universal_transformer_{x}" for x in ("basic", "act")),
    ],
)
def test_the_recorded_scores_and_text(cli, shared, tmp_path, name):
    folder, run = shared / "t2t1" / name, f"--output_dir={tmp_path / 'run'}"
    said = cli(
        "import", f"--model_dir={folder}", f"--vocab_file={next(folder.glob('vocab.*'))}", run
    )
    assert "--target_space_id=0" in said.err and "Warning" not in said.err
    cases = [*map(json.loads, (folder / "cases.jsonl").read_text().splitlines())]
    pairs = "".join(f"{x['inputs_text']}\t{x['targets_text']}\n" for x in cases).encode()
    scores = cli("decoder", run, "--score_file=-", stdin=pairs).lines
    np.testing.assert_allclose([*map(float, scores)], [x["log_prob"] for x in cases], 0, 1e-4)
    lines = "".join(f"{x['inputs_text']}\n" for x in cases).encode()
    for search, beam in [("greedy", 1), ("beam", 4)] * (name == "transformer"):
        found = cli(
            "decoder", run, f"--decode_hparams=beam_size={beam},extra_length=50", stdin=lines
        )
        assert found.lines == [x[f"{search}_text"] for x in cases]


def flags_for(folder, weights=None, **hparams):
    write_model(folder / "old", weights or old_weights([("shared", SIZE)]), **hparams)
    vocabulary = write_subwords(folder / "data/vocab.colours.64.subwords")
    return (
        f"--model_dir={folder / 'old'}",
        f"--vocab_file={vocabulary}",
        f"--output_dir={folder / 'run'}",
    )


def table(weights, scope, size=SIZE):
    start = f"transformer/symbol_modality_{size}_8/{scope}/weights_"
    return np.concatenate([weights[f"{start}{index}"] for index in range(16)])


def test_it_decodes_quantises_evaluates_fine_tunes_and_exports(cli, tmp_path):
    flags, run = flags_for(tmp_path), tmp_path / "run"
    cli("import", *flags)
    model, texts = t2t.load(run), ["red blue", "grey"]
    assert model.step == 70
    exact = model.score(texts, texts)
    assert 0 < np.abs(np.subtract(model.score(texts, texts, precision="int8"), exact)).max() < 0.5

    examples = [{"inputs": ids_of(a), "targets": ids_of(b)} for a, b in helpers.toy_pairs(40)]
    for split in "train", "dev":
        write_shard(tmp_path / f"data/colours-{split}-00000-of-00001", examples)
    cli("datagen", "--adopt", "--problem=colours", f"--data_dir={tmp_path / 'data'}")
    short = "--decode_hparams=max_length=5"
    before = json.loads(cli("eval", flags[2], short).out)["log_perplexity"]
    rate = "--hparams=learning_rate_schedule=constant,learning_rate_constant=0.01"
    tuned = f"--gin_file={run}/config.gin", f"--output_dir={tmp_path / 'tuned'}"
    assert "0 skipped" in cli("trainer", *tuned, rate, short, "--train_steps=20").err
    assert helpers.metrics_of(tmp_path / "tuned", "eval")[-1]["log_perplexity"] < before - 1

    [path] = cli("exporter", flags[2], f"{short},return_beams=true").lines
    assert (run / "export/1/assets.extra/vocab.inputs.t2t1.subwords").read_text().count(
        "\n"
    ) == SIZE
    ids = tf.ragged.constant([*map(ids_of, texts)], tf.int64)
    found = tf.saved_model.load(path).signatures["serving_default"](
        inputs=ids.to_tensor(), inputs_lengths=tf.constant([3, 2])
    )
    vocabulary = model.model.vocabulary_of("targets")
    best = [vocabulary.decode(row[0]) for row in found["outputs"].numpy()]
    assert best == model.decode(texts, max_length=5)


@pytest.mark.parametrize(
    ("scopes", "hparams"),
    [
        (("input_emb", "target_emb", "softmax"), UNTIED | POST_NORM),
        (("shared", "shared", "softmax"), UNTIED | {"shared_embedding": True}),
        (("shared", "shared", "shared"), {}),
    ],
)
def test_separate_embeddings_and_vocabularies(cli, tmp_path, scopes, hparams):
    tables = dict(
        zip(
            ("input_embedding", "embedding", "head"),
            zip(scopes, (SIZE, 20, 20), strict=True),
            strict=True,
        )
    )
    weights = old_weights(tables.values(), pre_norm="layer_preprocess_sequence" not in hparams)
    flags = *flags_for(tmp_path, weights, **hparams), "--target_space_id=3"
    assert "--target_vocab_file" in cli.fails("import", *flags)
    (tokens := tmp_path / "de.tokens").write_text(
        "\n".join(["<pad>", "<EOS>", *"abcdefghijklmnopq?"])
    )
    cli("import", *flags, f"--target_vocab_file={tokens}", "--oov_token=?")
    saved = helpers.arrays_of(tmp_path / "run")
    for name, place in tables.items():
        np.testing.assert_array_equal(
            saved.get(f"{name}/table", saved["embedding/table"]), table(weights, *place)
        )
    spaces = weights["transformer/body/target_space_embedding/kernel"]
    np.testing.assert_array_equal(saved["input_bias"], spaces[3])


def test_a_language_model_of_bytes(cli, tmp_path):
    weights = old_weights([("shared", 258)], has_inputs=False)
    model_dir, _, run = flags_for(tmp_path, weights, weight_noise=0.1)
    assert "go without: weight_noise=0.1" in cli("import", model_dir, "--vocab_file=bytes", run).err
    np.testing.assert_array_equal(
        helpers.arrays_of(tmp_path / "run")["embedding/table"], table(weights, "shared", 258)
    )
    assert t2t.load(tmp_path / "run").score(["é"])[0] < 0


@pytest.mark.parametrize(
    ("hparams", "message"),
    [
        (
            {"proximity_bias": True, "vocab_divisor": 8},
            "honour: proximity_bias=True, vocab_divisor=8",
        ),
        ({"ffn_layer": "conv_relu_conv"}, "ffn_layer='conv_relu_conv'"),
        ({"pos": "emb"}, "pos='emb'"),
        ({"top": {"targets": "identity_top"}}, "top="),
        ({"self_attention_type": "local_unmasked"}, "self_attention_type='local_unmasked'"),
        ({"my_own": 1}, "--ignore_hparams=my_own"),
        ({"num_hidden_layers": 2}, "has no variable transformer/body/encoder/layer_1"),
        ({"filter_size": 16}, "has shape (8, 16), but (8, 12)"),
        ({"num_heads": "two"}, "num_heads must be a whole number"),
    ],
)
def test_a_setting_that_cannot_be_honoured_is_named(cli, tmp_path, hparams, message):
    assert message in cli.fails("import", *flags_for(tmp_path, **hparams))
    assert not (tmp_path / "run").exists()


def test_other_mistakes(cli, tmp_path):
    weights = old_weights([("shared", SIZE)])
    stray = {"transformer/body/gate": np.ones(2, "f")}
    assert "lacks: transformer/body/gate" in cli.fails(
        "import", *flags_for(tmp_path, weights | stray)
    )
    renamed = {name.replace("transformer", "my_net"): x for name, x in weights.items()}
    assert "of the model my_net" in cli.fails("import", *flags_for(tmp_path, renamed))
    broken = {name: x * np.nan for name, x in weights.items()}
    assert "NaN" in cli.fails("import", *flags_for(tmp_path, broken))

    flags = flags_for(tmp_path, my_own=1)
    assert "t2t-import converts" in cli.fails("decoder", f"--output_dir={tmp_path / 'old'}")
    flags += ("--ignore_hparams=my_own",)
    assert "below 32" in cli.fails("import", *flags, "--target_space_id=32")
    assert "no checkpoint 5" in cli.fails("import", *flags, "--checkpoint_path=5")
    other = write_subwords(tmp_path / "other.subwords", SUBTOKENS[:-1])
    assert f"for {SIZE} ids" in cli.fails("import", *flags, f"--vocab_file={other}")
    cli("import", *flags, "--checkpoint_path=model.ckpt-70.index")
    assert "not empty" in cli.fails("import", *flags)
    data = next(tmp_path.glob("old/*.data-*"))
    data.write_bytes(data.read_bytes()[:100])
    assert "is damaged" in cli.fails("import", *flags, f"--output_dir={tmp_path / 'new'}")
