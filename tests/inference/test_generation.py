"""The decode hparams that steer a search, through `t2t.load` and the decoder."""

import json

import numpy as np
import pytest
import tensorflow as tf

import t2t
from t2t import UserError
from t2t.layers.module import Context
from t2t.models.decoding import Decoding
from t2t.models.limits import fitted
from t2t.search.options import DecodeOptions
from tests import helpers
from tests.pretrained.checkpoints import changed


@pytest.fixture(scope="module")
def colours(trained):
    return t2t.load(trained)


@pytest.fixture(scope="module")
def llama(imported):
    return t2t.load(imported("llama"))


def test_banned_words_a_prefix_and_each_tokens_log_probability(colours):
    assert colours.decode(["red green red"], beam_size=1) == ["rot grün rot"]
    how = {"banned_words": ["grün", "blau rot"], "target_prefix": "blau", "beam_size": 1}
    [found] = colours.predict(["blue red green white"], **how)
    words = found["text"].split()
    assert words[0] == "blau" and words[1] != "rot" and "grün" not in words
    vocabulary = colours.model.vocabulary_of("targets")
    assert found["ids"] == vocabulary.encode_with_eos(found["text"])
    batch = helpers.batch_of(colours.model, [found["input_ids"]], [found["ids"]])
    expected = helpers.log_softmax(colours.model.logits(batch, Context())[0])
    expected = expected[range(len(found["ids"])), found["ids"]]
    assert found["log_probs"] == pytest.approx(expected, abs=1e-4)
    assert found["score"] == pytest.approx(expected[1:].sum(), abs=1e-4)  # The prefix is free.


@pytest.mark.parametrize("beam", [1, 3])
def test_a_stop_string_ends_a_hypothesis_where_it_appears(colours, beam):
    inputs, how = ["red green blue red", "black"], {"stop": ["n bl", "x"], "beam_size": beam}
    stopped, whole = colours.predict(inputs, **how)
    assert (stopped["text"], whole["text"]) == ("rot grü", "schwarz")
    penalty = 1 if beam == 1 else (8 / 6) ** 0.6
    assert stopped["score"] == pytest.approx(sum(stopped["log_probs"][:3]) / penalty, abs=1e-4)
    pieces = list(colours.stream(inputs[0], **how))
    assert "".join(pieces) == "rot grü" and (beam > 1 or pieces == ["rot", " grü"])


def test_a_stream_of_bytes_joins_to_the_text(llama):
    for seed in range(4):
        how = {"temperature": 1 + seed / 2, "top_p": 0.9, "seed": seed, "max_length": 20}
        assert "".join(llama.stream("tea", **how)) == llama.decode(["tea"], **how)[0]
    assert len(llama.decoding._graphs._traces) == 2  # No new heat needs a new trace.


def test_prompts_of_any_lengths_go_through_the_model_in_one_pass(imported, monkeypatch):
    model, widths = t2t.load(imported("gpt2")).model, []
    body = type(model).body

    def watched(self, x, *rest):
        with tf.control_dependencies([tf.numpy_function(widths.append, [tf.shape(x)[1]], [])]):
            return body(self, tf.identity(x), *rest)

    monkeypatch.setattr(type(model), "body", watched)
    options = DecodeOptions.create("min_length=3,max_length=3")
    Decoding(model).decode([{"targets": [5] * n} for n in (2, 40, 17)], options, range(3))
    assert widths == [41, 1, 1]


def test_the_decoder_takes_chats_pairs_and_gives_json(cli, llama, imported):
    flags = f"--output_dir={imported('llama')}", "--chat", "--format=json"
    found = cli("decoder", *flags, '--decode_hparams=max_length=9,stop=["\\n, "]', stdin=b"tea\n\n")
    expected = llama.predict([[{"role": "user", "content": "tea"}]], max_length=9)
    assert [json.loads(line) for line in found.lines] == [*expected, {"text": "", "score": None}]
    run = f"--output_dir={imported('bert')}"
    [line] = cli("decoder", run, "--format=json", stdin=b"the\told boat").lines
    assert json.loads(line)["input_ids"] == [2, 5, 3, 6, 7, 3]
    assert "no chat template" in cli.fails("decoder", run, "--chat", stdin=b"tea")
    message = cli.fails("decoder", run, "--decode_hparams=stop=[a]", stdin=b"tea")
    assert "stop is for models that write token by token" in message


def test_spans_and_vectors(imported, colours):
    text = "  the old boats, tea"
    [found] = t2t.load(imported("bert_tags")).predict([text])
    assert found["spans"] and all(text[x["start"] : x["end"]] == x["text"] for x in found["spans"])
    assert {x["start"] for x in found["spans"]} <= {2, 6, 10, 15, 17}
    model = t2t.load(imported("xlm_roberta"))
    vectors = model.embed(["tea", "", "the boat " * 99])
    assert (vectors.shape, vectors.dtype, model.embed([]).shape) == ((3, 16), np.float32, (0, 16))
    assert model.predict(["tea"])[0]["vector"] == pytest.approx(vectors[0], abs=1e-5)
    assert model.embed(["tea"], precision="int8")[0] == pytest.approx(vectors[0], abs=0.05)
    with pytest.raises(UserError, match="Embedding needs a model that can turn a text into"):
        colours.embed(["red"])


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        ("", {"temperature": 0.7, "top_k": 50, "top_p": 0.8, "beam_size": 1, "max_length": 512}),
        ("top_k=3", {"temperature": 0.7, "top_k": 3, "top_p": 0.8}),
        ("temperature=0,top_p=0.5", {"temperature": 0, "beam_size": 1}),
        ("beam_size=3", {"temperature": 0, "top_k": 0, "length_penalty": 1}),
        ("beam_size=3,alpha=1", {"length_penalty": None, "max_total_length": 30}),
        ("extra_length=4", {"max_length": None, "banned_ids": ("5 6", "7")}),
    ],
)
def test_a_checkpoints_settings_are_defaults(cli, tmp_path, given, expected):
    settings = {"do_sample": True, "temperature": 0.7, "top_p": 0.8, "max_length": 30}
    settings |= {"bad_words_ids": [[5, 6], [1]], "suppress_tokens": [7]}
    folder = changed("qwen3", tmp_path, generation_config=settings)
    cli("import", f"--pretrained={folder}", f"--output_dir={tmp_path / 'run'}")
    model = t2t.load(tmp_path / "run").model
    options = fitted(model, DecodeOptions.create(given))
    assert expected.items() <= options.values().items() and fitted(model, options) == options


@pytest.mark.parametrize("name", ["bart", "gpt2", "xlm_roberta"])
def test_a_saved_model_takes_ids(cli, imported, tmp_path, name):
    flags = f"--output_dir={imported(name)}", f"--export_dir={tmp_path}"
    [path] = cli("exporter", *flags, "--decode_hparams=max_length=6").lines
    found = t2t.load(imported(name)).predict(["tea", "the old boat " * 9], max_length=6)
    ids, lengths = helpers.Padded.from_rows(each["input_ids"] for each in found)
    served = tf.saved_model.load(path).signatures["serving_default"](
        inputs=ids, inputs_lengths=lengths
    )
    for row, each in enumerate(found):
        if "vector" in each:
            np.testing.assert_allclose(served["vectors"][row], each["vector"], atol=1e-4)
        else:
            own = served["outputs"][row, : served["outputs_lengths"][row]].numpy().tolist()
            assert own == each["ids"][: len(own)] and len(own) >= len(each["ids"]) - 1
