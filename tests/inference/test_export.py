"""What is particular to exports. test_every_model.py exports each model."""

import dataclasses
import functools
import json
import subprocess
import sys

import numpy as np
import pytest
import tensorflow as tf
from hypothesis import given, settings
from hypothesis import strategies as st
from tensorflow.python.tools import saved_model_utils

from t2t import UserError
from t2t.data_generators import vocabularies
from t2t.data_generators.subwords import SubwordVocabulary
from t2t.data_generators.vocabularies import graph_tokenizers, sentences
from t2t.data_generators.vocabularies.old_vocabularies import OldTokens
from t2t.inference.export import graphs, versions
from t2t.inference.runs import Run
from t2t.models.transformer import Transformer
from t2t.search.options import DecodeOptions
from tests import helpers

CORPUS = [" ".join(pair) for pair in helpers.toy_pairs(50)]
VOCABULARIES = {
    "subwords": SubwordVocabulary.build(CORPUS, 300),
    "tokens": vocabularies.TokenVocabulary.build(CORPUS, 30),
    "character": vocabularies.CharacterVocabulary.build(CORPUS, 30),
    "bytes": vocabularies.ByteVocabulary(),
    "old tokens": OldTokens(["<pad>", "<EOS>", "red", "?", "red"], "?"),
}
PARTS = st.sampled_from(["red", "grün", *" \n\t\u2581\x85\u3000\x1c.?\0\ufeff", "<UNK>"])
TEXTS = st.lists(st.lists(PARTS | st.characters(codec="utf-8")).map("".join), min_size=1)

WITHOUT_T2T = """
import json, sys
sys.modules["t2t"] = None
import tensorflow as tf, tensorflow_text
lines, found = json.loads(sys.argv[1]), []
for path in sys.argv[2:]:
    for library in json.load(open(path + "/assets.extra/t2t.json"))["op_libraries"]:
        tf.load_op_library(path + "/" + library)
    served = tf.saved_model.load(path).signatures
    texts = served["serving_default"](inputs=tf.constant(lines))["outputs"].numpy()
    name = served["model_id"](inputs=tf.constant([""]))["model_id"].numpy()
    found.append([*map(bytes.decode, [*name, *texts])])
print(json.dumps(found))
"""


@functools.cache
def traced(name):
    tokenizer = VOCABULARIES[name].graph_tokenizer()
    texts, ids = tf.TensorSpec([None], tf.string), tf.RaggedTensorSpec([None, None], tf.int64)
    rows = functools.partial(graph_tokenizers.sentence_rows, tokenizer=tokenizer, width=3, end=1)
    functions = (tokenizer.encode, texts), (tokenizer.decode, ids), (rows, texts)
    return [tf.function(function, [spec], autograph=False) for function, spec in functions]


@pytest.mark.parametrize("name", VOCABULARIES)
@settings(max_examples=60)
@given(TEXTS, st.lists(st.integers(2, 300)))
def test_the_tokenizers_in_the_graph_match_those_in_python(name, texts, ids):
    vocabulary, (encode, decode, rows) = VOCABULARIES[name], traced(name)
    cased = [x.translate(str.maketrans(getattr(vocabulary, "other_cases", {}))) for x in texts]
    assert encode(texts).to_list() == [*map(vocabulary.encode, cased)]
    ids = [2 + each % (vocabulary.vocab_size - 2) for each in ids]
    ragged = tf.ragged.constant([ids, []], tf.int64)
    assert [*map(bytes.decode, decode(ragged).numpy())] == [vocabulary.decode(ids), ""]
    feature = helpers.label_features(words=3)["inputs"]
    feature = dataclasses.replace(feature, vocabulary=vocabulary)
    assert rows(texts).to_list() == [sentences.encode(text, feature) for text in cased]


def test_a_fresh_process_with_no_t2t_gives_the_decoders_text(cli, tmp_path):
    data = helpers.files_flags(tmp_path, helpers.toy_pairs(300), approx_vocab_size=300)
    data += ["--generate_data", "--local_eval_frequency=0"]
    text, ctc = f"--output_dir={tmp_path / 'text'}", f"--output_dir={tmp_path / 'ctc'}"
    cli("trainer", *data, text, f"--hparams={helpers.TINY}", "--train_steps=100")
    model = "--model=transformer_ctc", "--hparams_set=transformer_ctc_tiny"
    cli("trainer", *data, ctc, *model, f"--hparams={helpers.TINY}", "--train_steps=40")
    lines = ["red blue", "", " grey\u2581ü 😀 ", "white " * 30, "black"]
    paths, expected = [], []
    for run, model_id, beam in (text, "text_100", 1), (text, "text_100", 4), (ctc, "ctc_40", 4):
        flags = run, f"--decode_hparams=beam_size={beam},max_input_size=12,extra_length=4"
        flags += ("--decode_hparams=truncate=true",)
        done = cli("exporter", *flags)
        assert ("the export carries assets.extra/ctc.so" in done.err) == (run == ctc)
        paths += done.lines
        expected += [[model_id, *cli("decoder", *flags, stdin="\n".join(lines).encode()).lines]]
    assert paths[:2] == [str(tmp_path / f"text/export/{version}") for version in (1, 2)]
    program = [sys.executable, "-c", WITHOUT_T2T, json.dumps(lines), *paths]
    assert json.loads(subprocess.check_output(program, cwd=tmp_path)) == expected


@pytest.mark.parametrize(
    ("inputs", "overrides", "decode_hparams"),
    [
        (False, "", "max_input_size=3,truncate=true,max_length=4,temperature=1,seed=3,beam_size=2"),
        (True, "max_input_seq_length=3", "extra_length=1,min_length=2,precision=int8"),
    ],
    ids=["sampled continuations", "cut as trained"],
)
def test_decode_hparams_hold_in_the_graph(inputs, overrides, decode_hparams, monkeypatch):
    monkeypatch.setenv("T2T_OPS_TWINS", "1")
    features = helpers.text_features(inputs=inputs)
    features = {
        k: dataclasses.replace(v, vocabulary=VOCABULARIES["subwords"]) for k, v in features.items()
    }
    model = helpers.make_model(overrides, features=features)
    options, texts = (
        DecodeOptions.create(decode_hparams, "return_beams=true"),
        ["red é blue ", "", "a"],
    )
    function, specs = graphs.Graphs(model, options).signatures()["n_best"]
    run = tf.function(lambda x: function(x), specs, autograph=False)
    found = run(texts)
    for row, candidates in enumerate(helpers.candidates(model, texts, options)):
        outputs = [each.decode() for each in found["outputs"][row].numpy()]
        spare = options.beam_size - len(candidates)
        assert outputs == [each.text for each in candidates] + [""] * spare
        scores = [each.score for each in candidates] + [-np.inf] * spare
        np.testing.assert_allclose(found["scores"][row], scores, atol=1e-3)
    assert run(tf.constant([], tf.string))["outputs"].shape == (0, options.beam_size)


def test_an_export_refuses_a_long_input_and_gives_its_id_for_any(tmp_path):
    options = DecodeOptions.create("max_input_size=3,max_length=2,beam_size=1")
    path = versions.export(Run(helpers.make_model(), 1, "any_1"), options, "saved_model", tmp_path)
    served = tf.saved_model.load(str(path)).signatures
    with pytest.raises(tf.errors.InvalidArgumentError, match=r"exceed max_input_size.*\[1\]"):
        served["serving_default"](inputs=tf.constant(["w3 w4", "w3 w4 w5"]))
    described = saved_model_utils.get_meta_graph_def(str(path), "serve").signature_def["model_id"]
    assert [*described.inputs] == ["inputs"]
    assert served["model_id"](inputs=tf.constant([""]))["model_id"].numpy().tolist() == [b"any_1"]


@pytest.mark.parametrize(
    ("effect", "message"),
    [
        (lambda self: self.input_bias.assign_add(self.input_bias), "assigns to a variable"),
        (lambda self: tf.numpy_function(print, [], []), "calls Python"),
    ],
)
def test_a_graph_with_effects_is_refused(tmp_path, monkeypatch, effect, message):
    model, body = helpers.make_model(), Transformer.body
    monkeypatch.setattr(Transformer, "body", lambda *given: (effect(given[0]), body(*given))[1])
    options = DecodeOptions.create("beam_size=1,return_beams=true")
    with pytest.raises(UserError, match=message):
        versions.export(Run(model, 1, "any_1"), options, "saved_model", tmp_path)
    assert not [path for path in tmp_path.iterdir() if path.is_dir()]


def test_flags(cli, trained):
    run = f"--output_dir={trained}"
    assert "Did you mean onnx" in cli.fails("exporter", run, "--format=onx")
    assert "no checkpoint 7" in cli.fails("exporter", run, "--checkpoint_path=7")
