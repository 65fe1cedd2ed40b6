"""What t2t cannot honour is refused by name, and leaves no run behind."""

import numpy as np
import pytest

import t2t
from t2t import UserError
from t2t.data_generators.vocabularies import chat_worker
from t2t.pretrained.source import Pretrained
from tests.pretrained.checkpoints import TINY, changed

ONE = np.ones([1], "f")
CONFIGS = [
    ("t5", {"model_type": "longt5"}, "model_type = 'longt5', and t2t has only t5,"),
    ("t5", {"architectures": ["T5EncoderModel"]}, "architectures = .'T5EncoderModel'"),
    ("t5", {"feed_forward_proj": "gated-relu"}, "feed_forward_proj = 'gated-relu'"),
    ("t5", {"d_ff": 21}, r"wi.weight has shape \(20, 16\), but config.json implies \(21, 16\)"),
    ("t5", {"num_layers": 10**9}, "over 1,024 layers"),
    ("t5", {"d_model": "wide"}, "hidden_size must be a whole number"),
    ("bart", {"decoder_ffn_dim": 8}, "decoder_ffn_dim = '8, unlike the encoder'"),
    ("bart", {"architectures": ["BartForSequenceClassification"]}, "architectures"),
    ("gpt2", {"add_cross_attention": True}, "add_cross_attention = True"),
    ("qwen2", {"rope_scaling": {"type": "yarn", "factor": 4}}, "rope_scaling = .'type': 'yarn'"),
    ("qwen2", {"rope_parameters": {"rope_type": "linear"}}, "malformed .KeyError: 'factor'"),
    ("qwen2", {"use_sliding_window": True}, "use_sliding_window = True"),
    ("qwen3", {"quantization_config": {"bits": 4}}, "quantization_config"),
    ("qwen3", {"auto_map": {"AutoModel": "own.Model"}}, "auto_map"),
    ("qwen3", {"num_hidden_layers": 3, "layer_types": None}, "lacks the weight layers.2."),
    ("bert", {"position_embedding_type": "relative_key"}, "position_embedding_type"),
    ("bert", {"hidden_act": "mish"}, "hidden_act = 'mish'"),
    ("bert", {"problem_type": "ranking"}, "problem_type"),
    ("bert", {"id2label": {"0": "score"}}, "id2label"),
    ("bert", {"num_hidden_layers": 1}, "the weight encoder.layer.1.* has no place for"),
]
OTHERS = [
    ("t5", {"generation_config": {"typical_p": 0.5}}, "generation_config.json has typical_p"),
    ("t5", {"generation_config": {"do_sample": True, "num_beams": 2}}, "do_sample with num_beams"),
    ("t5", {"generation_config": {"eos_token_id": 64}}, "special id 64 is not below"),
    ("t5", {"tokenizer": {"model": {}}}, "tokenizer is damaged"),
    ("t5", {"tokenizer": {"post_processor": None}}, "no one token that ends a text"),
    ("t5", {"config": []}, "config.json of .* is damaged"),
    ("nllb", {"tokenizer_config": {"legacy_behaviour": True}}, "legacy_behaviour"),
    ("xlm_roberta", {"modules": [{"type": "a.Transformer"}, {"type": "a.Dense"}]}, "'a.Dense'"),
    ("xlm_roberta", {"1_Pooling/config": {"pooling_mode_max_tokens": True}}, "'cls.max'"),
    (
        "llama",
        {"model.safetensors.index": {"weight_map": {"a": "../a.safetensors"}}},
        "not its own",
    ),
    ("gpt2", {"weights": lambda x: x.pop("transformer.ln_f.bias")}, "lacks the weight ln_f.bias"),
    ("gpt2", {"weights": lambda x: x.update(extra=ONE)}, "the weight extra, which t2t has no"),
    ("bert", {"weights": lambda x: x.update({"classifier.bias": np.ones(3, "i1")})}, "is I8"),
]


@pytest.mark.parametrize(
    ("name", "changes", "message"), [*((a, {"config": b}, c) for a, b, c in CONFIGS), *OTHERS]
)
def test_it_is_refused_by_name(tmp_path, name, changes, message):
    with pytest.raises(UserError, match=message):
        Pretrained(str(changed(name, tmp_path, **changes)))


def test_bad_files_leave_no_run(cli, tmp_path):
    def spoil(tensors):
        tensors["classifier.bias"][0] = np.nan

    folder, run = changed("bert", tmp_path, spoil), tmp_path / "run"
    flags, file = (f"--pretrained={folder}", f"--output_dir={run}"), folder / "model.safetensors"
    assert "classifier.bias of" in cli.fails("import", *flags)
    file.write_bytes(file.read_bytes()[:-100])
    assert "damaged or cut short" in cli.fails("import", *flags)
    file.rename(folder / "pytorch_model.bin")
    assert "Weights in a .bin file are a pickle" in cli.fails("import", *flags)
    assert "neither a folder nor a name" in cli.fails("import", f"{flags[0]}/gone", flags[1])
    assert "--oov_token is for a model of Tensor2" in cli.fails("import", *flags, "--oov_token=a")
    assert [each.name for each in tmp_path.iterdir()] == ["bert"]


def test_old_names_idle_tensors_and_a_tokenizers_own_padding_change_nothing(tmp_path):
    def rename(tensors):
        for name in list(tensors):
            old = name.replace("Norm.weight", "Norm.gamma").replace("Norm.bias", "Norm.beta")
            tensors[old.removeprefix("roberta.")] = tensors.pop(name)
        tensors |= {"embeddings.position_ids": np.arange(3), "pooler.dense.bias": ONE}

    cut = {"direction": "Right", "max_length": 3, "strategy": "LongestFirst", "stride": 0}
    folder = changed("xlm_roberta", tmp_path, rename, tokenizer={"truncation": cut})
    first, second = Pretrained(str(folder)), Pretrained(str(TINY / "xlm_roberta"))
    assert first.state["features"] == second.state["features"] and first.paths() == second.paths()
    for path in first.paths():
        np.testing.assert_array_equal(first.read(path), second.read(path))


@pytest.mark.parametrize(("name", "room"), [("bert", 138), ("bart", 138), ("gpt2", 139)])
def test_input_past_the_positions(cli, imported, name, room):
    model, run = t2t.load(imported(name)), f"--output_dir={imported(name)}"
    fits, long = "," * room, "," * (room + 1)
    with pytest.raises(
        UserError, match=rf"\[1\] are longer than {room} tokens, as .* 140 positions"
    ):
        model.decode([fits, long], max_input_size=5000)
    done = cli.attempt("decoder", run, stdin=f"{long}\n".encode())
    assert (done.status, done.out) == (
        1,
        "\n",
    ) and "not fit in the model's 140 positions" in done.err
    whole, cut = model.predict([fits, long], truncate=True)
    if name == "gpt2":  # The output ends where the positions do, and a cut leaves room for one.
        assert (len(whole["ids"]), len(cut["input_ids"])) == (1, 70)
        assert np.isnan(model.score([long])).all()
    else:
        assert whole["input_ids"] == cut["input_ids"] and len(cut["input_ids"]) == 140


@pytest.mark.parametrize(
    ("template", "message"),
    [
        ("{{ raise_exception('Roles must alternate') }}", "fails: Roles must alternate"),
        ("{{ messages.__class__.__mro__[1] }}", "unsafe"),
        ("{{ 'a' * 2 ** 31 }}", "over 1 GiB"),
        (
            "{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}",
            "seconds",
        ),
    ],
)
def test_a_chat_template_is_kept_in_bounds(tmp_path, monkeypatch, template, message):
    monkeypatch.setattr(chat_worker, "SECONDS", 0.5 if message == "seconds" else 10)
    ((folder := changed("qwen3", tmp_path)) / "chat_template.jinja").write_text(template)
    chat = [{"role": "user", "content": "tea"}]
    with pytest.raises(UserError, match=message):
        Pretrained(str(folder)).features["targets"].vocabulary.encode_chat(chat)
    monkeypatch.undo()
    usual = Pretrained(str(TINY / "qwen3")).features["targets"].vocabulary
    assert usual.decode(usual.encode_chat(chat)) == '<user>"tea"\n<assistant>'
