"""Fine-tuning the tiny checkpoints, in full and by LoRA, and writing them back."""

import json
import shutil

import numpy as np
import pytest
import safetensors.numpy

import t2t
from t2t.features import Padded
from t2t.layers.module import Context
from t2t.pretrained.source import Pretrained
from tests import helpers
from tests.helpers import arrays_of, assert_identical, metrics_of
from tests.pretrained.checkpoints import TINY, changed

PAIRS = [("the ferry", "a boat"), ("old bridge", "the port")]
FAST = "--hparams=learning_rate_constant=0.02,learning_rate_warmup_steps=5"
QUIET = "--generate_data", "--local_eval_frequency=0"


def pairs_flags(folder):
    table = helpers.write_tsv(folder / "pairs.tsv", PAIRS * 4)
    return [f"--gin_param=Text2TextFiles.{x} = '{table}'" for x in ("train", "dev")]


@pytest.fixture(scope="module")
def lora(cli, tmp_path_factory):
    """It is made by the documented command, and its source is then deleted."""
    folder = tmp_path_factory.mktemp("lora")
    flags = [
        f"--pretrained={changed('t5', folder)}",
        "--problem=text2text_files",
        "--generate_data",
    ]
    flags += [*pairs_flags(folder), "--gin_param=Text2TextFiles.input_prefix = 'tea '"]
    flags += ["--hparams=lora_rank=4,lora_alpha=16", "--save_checkpoints_steps=40"]
    cli("trainer", *flags, "--keep_checkpoint_max=9", f"--output_dir={folder / 'run'}")
    shutil.rmtree(folder / "t5")
    return folder / "run"


def test_the_defaults_need_no_tuning(lora):
    hparams, evaluations = (
        json.loads((lora / "hparams.json").read_bytes()),
        metrics_of(lora, "eval"),
    )
    assert (hparams["learning_rate_constant"], hparams["learning_rate_decay_steps"]) == (5e-3, 100)
    assert [each["step"] for each in evaluations] == [0, 100]
    assert evaluations[1]["loss"] < 0.9 * evaluations[0]["loss"]


def test_lora_saves_and_changes_only_its_adapters(lora, imported):
    own, original = arrays_of(lora), arrays_of(imported("t5"))
    assert {tuple(x.split("/")[-2:]) for x in own} == {
        (layer, part) for layer in ("query", "value") for part in ("lora_a", "lora_b")
    }
    assert {x.rpartition("/")[0] for x in arrays_of(lora, group="slots/")} == own.keys()
    with np.load(lora / "frozen.npz") as frozen:
        assert_identical({path: frozen[f"weights/{path}"] for path in original}, original)
    merged = t2t.load(lora).model.parameters
    assert merged.keys() == original.keys()
    for path, value in original.items():
        down, up = (own.get(path.replace("kernel", f"lora_{x}")) for x in "ab")
        change = 0 if down is None else 16 / 4 * down @ up
        assert down is None or np.abs(change).max() > 0.01
        np.testing.assert_allclose(merged[path].read(), value + change, atol=1e-6)


def test_the_merged_model_scores_as_training_did_and_adds_the_prefix(cli, lora, imported):
    model, [*_, last] = t2t.load(lora), metrics_of(lora, "eval")
    scores = model.score(*zip(*PAIRS, strict=True), per_token=True)
    assert -np.mean(np.concatenate(scores)) == pytest.approx(last["log_perplexity"], abs=1e-4)
    plain = t2t.load(imported("t5")).model.vocabulary_of("inputs").encode_with_eos("tea the ferry")
    assert model.predict(["the ferry"])[0]["input_ids"] == plain


def test_lora_resumes_exactly_and_can_be_averaged(cli, lora, tmp_path):
    shutil.copytree(lora, copy := tmp_path / "copy")
    for step in 80, 100:
        (copy / f"checkpoints/model.ckpt-{step}.npz").unlink()
    cli("trainer", f"--output_dir={copy}", "--local_eval_frequency=0")
    for group in "weights/", "slots/":
        assert_identical(arrays_of(copy, group=group), arrays_of(lora, group=group))
    cli("avg_all", f"--model_dir={copy}", f"--output_dir={tmp_path / 'mean'}", "--n=2")
    both = [t2t.load(copy, checkpoint_path=step).model.parameters for step in (80, 100)]
    for path, each in t2t.load(tmp_path / "mean").model.parameters.items():
        np.testing.assert_allclose(each.read(), sum(x[path].read() for x in both) / 2, atol=1e-6)
    assert "lora_rank: 4 before" in cli.fails(
        "trainer", f"--output_dir={copy}", "--hparams=lora_rank=2"
    )
    (copy / "frozen.npz").unlink()
    assert "needs its run's" in cli.fails("decoder", f"--output_dir={copy}")


def test_an_import_and_the_flag_are_one_door(cli, imported, tmp_path):
    starts = {
        "a": f"--pretrained={TINY / 'marian'}",
        "b": f"--warm_start_from={imported('marian')}",
    }
    for name, start in starts.items():
        flags = *pairs_flags(tmp_path), *QUIET, "--train_steps=2"
        cli("trainer", start, *flags, f"--output_dir={tmp_path / name}")
    tuned, original = arrays_of(tmp_path / "a"), arrays_of(imported("marian"))
    assert_identical(tuned, arrays_of(tmp_path / "b"))
    kept = {path for path, value in original.items() if np.array_equal(tuned[path], value)}
    assert {x for x in kept if "key/bias" not in x} == {
        f"{stack}_entry/positions/table" for stack in ("encoder", "decoder")
    }


def test_a_language_model_learns_the_answers_of_pairs(cli, tmp_path):
    flags = f"--pretrained={TINY / 'gpt2'}", *pairs_flags(tmp_path), "--generate_data", FAST
    cli("trainer", *flags, "--train_steps=60", run := f"--output_dir={tmp_path / 'run'}")
    inputs, targets = zip(*PAIRS, strict=True)
    assert cli("decoder", run, stdin="\n".join(inputs).encode()).lines == list(targets)
    scores = np.concatenate(t2t.load(tmp_path / "run").score(inputs, targets, per_token=True))
    assert metrics_of(tmp_path / "run", "eval")[-1]["loss"] == pytest.approx(
        -scores.mean(), abs=1e-4
    )


@pytest.mark.parametrize("problem", ["Text2TextFiles", "Text2SelfFiles"])
def test_only_the_answers_of_a_chat_count(cli, tmp_path, problem):
    roles, texts = (
        ["system", "user", "assistant", "User", "assistant"],
        ["a", "b", "tea", "d", "boat"],
    )
    chat = [{"role": role, "content": text} for role, text in zip(roles, texts, strict=True)]
    (path := tmp_path / "chats.jsonl").write_text(
        "".join(f"{json.dumps({'Messages': each})}\n\n" for each in (chat, chat[:2]))
    )
    flags = [f"--gin_param={problem}.{x} = '{path}'" for x in ("train", "dev")]
    flags += [f"--data_dir={tmp_path / 'data'}"]
    assert "skipped 1 sample" in cli("datagen", f"--pretrained={TINY / 'llama'}", *flags).err
    [row] = helpers.read_records(tmp_path / "data", "train")
    spelled = Pretrained(str(TINY / "llama")).features["targets"].vocabulary._tokenizer.decode
    assert spelled(row["targets"], False) == (
        '<s><system>"a"</s>\n<user>"b"</s>\n<assistant>tea</s>\n<user>"d"</s>\n<assistant>boat</s>'
    )
    scored = np.array(row["targets"])[np.array(row["targets_scored"]) == 1]
    assert spelled(scored.tolist(), False) == "tea</s>boat</s>"
    path.write_text(path.read_text() + '{"messages": [{"role": "human", "content": "a"}]}')
    message = cli.fails("datagen", f"--pretrained={TINY / 'llama'}", *flags)
    assert "chats.jsonl, line 5: Unknown role 'human'" in message
    record = {"messages": chat}
    for text in json.dumps([record], indent=2), f"# Exported\n{json.dumps(record)}":
        path.write_text(text)  # As plain text, it would teach the model to write JSON.
        message = cli.fails("datagen", f"--pretrained={TINY / 'llama'}", *flags)
        assert 'line 1: each line must be one JSON object with "messages"' in message


def test_a_template_that_rewrites_earlier_turns_gets_a_row_for_each_answer(cli, tmp_path):
    ((folder := changed("qwen3", tmp_path)) / "chat_template.jinja").write_text(
        "{% for x in messages %}"
        "{{ x.content if loop.revindex < 3 - add_generation_prompt else '-' }}"
        "{{ eos_token }}{% endfor %}"
    )
    chat = [{"role": ["user", "assistant"][i % 2], "content": x} for i, x in enumerate("abcd")]
    (path := tmp_path / "chats.jsonl").write_text(json.dumps({"messages": chat}))
    flags = [f"--gin_param=Text2TextFiles.{x} = '{path}'" for x in ("train", "dev")]
    cli("datagen", f"--pretrained={folder}", *flags, f"--data_dir={tmp_path / 'data'}")
    spelled = Pretrained(str(folder)).features["targets"].vocabulary.decode
    rows = helpers.read_records(tmp_path / "data", "train")
    found = {(spelled(x["targets"]), sum(x["targets_scored"])) for x in rows}
    assert found == {("ab", 2), ("--cd", 2)}


def test_packed_texts_score_as_they_do_alone(cli, imported, tmp_path):
    texts = ["the old ferry", "a boat leaves the port early", "tea"]
    (path := tmp_path / "texts.txt").write_text("\n".join(texts))
    flags = [f"--gin_param=Text2SelfFiles.{x} = '{path}'" for x in ("train", "dev")]
    flags += [f"--pretrained={TINY / 'gpt2'}", "--generate_data", "--train_steps=1"]
    cli("trainer", *flags, f"--output_dir={tmp_path / 'run'}")
    scores = np.concatenate(t2t.load(imported("gpt2")).score(texts, per_token=True))
    first = metrics_of(tmp_path / "run", "eval")[0]
    assert (first["examples"], first["loss"]) == (1, pytest.approx(-scores.mean(), abs=1e-4))


def test_an_encoder_gets_a_new_head_and_transformers_form_keeps_it(cli, tmp_path):
    (table := tmp_path / "a.csv").write_text("text,label\n" + "the boat,sea\nold tea,land\n" * 5)
    flags = [f"--gin_param=Text2ClassFiles.{x} = '{table}'" for x in ("train", "dev")]
    flags += ["--hparams=lora_rank=2", FAST]
    flags += [f"--pretrained={TINY / 'xlm_roberta'}", *QUIET, "--train_steps=40"]
    cli("trainer", *flags, run := f"--output_dir={tmp_path / 'run'}")
    whole = {x for x in arrays_of(tmp_path / "run") if "lora" not in x}
    assert whole == {"head/table", "head/bias", "pooler/kernel", "pooler/bias"}
    [folder] = cli("exporter", run, "--format=huggingface").lines
    config = json.loads((tmp_path / folder / "config.json").read_bytes())
    assert config["architectures"] == ["XLMRobertaForSequenceClassification"]
    cli("import", f"--pretrained={folder}", f"--output_dir={tmp_path / 'again'}")
    first, second = (
        t2t.load(tmp_path / x).predict(["the boat", "old tea"]) for x in ("run", "again")
    )
    assert [each["text"] for each in first] == ["sea", "land"] and first == second


@pytest.mark.parametrize("name", sorted(each.name for each in TINY.iterdir()))
def test_an_export_gives_back_the_tensors_that_were_read(cli, imported, tmp_path, name):
    flags = f"--output_dir={imported(name)}", f"--export_dir={tmp_path}", "--format=huggingface"
    assert cli("exporter", *flags).lines == [str(tmp_path / "1")]
    written = safetensors.numpy.load_file(tmp_path / "1/model.safetensors")
    read = {}
    for file in (TINY / name).glob("*.safetensors"):
        read |= safetensors.numpy.load_file(file)
    idle = {x for x in read if name == "xlm_roberta" and x.startswith("lm_head")}
    assert read.keys() - idle <= written.keys()
    for key in read.keys() - idle:
        is_read = (
            np.s_[2:] if name in ("bart", "roberta", "xlm_roberta") and "position" in key else ...
        )
        is_read = np.s_[:1] if name == "roberta" and "token_type" in key else is_read
        np.testing.assert_allclose(written[key][is_read], read[key].astype("f")[is_read], 1e-6)
    files = [{x.name for x in each.glob("[!.]*")} for each in (TINY / name, tmp_path / "1")]
    assert all(x == "answers.json" or "safetensors" in x for x in files[0] - files[1])


def test_mistakes(cli, toy, trained, tmp_path):
    def refusal(*flags):
        given = *pairs_flags(tmp_path), *QUIET, "--train_steps=1", *flags
        return cli.fails("trainer", *given, f"--output_dir={tmp_path / 'run'}")

    t5, bart = (f"--pretrained={TINY / name}" for name in ("t5", "bart"))
    assert "and not both" in refusal(t5, f"--warm_start_from={trained}")
    assert "lora_rank needs weights to freeze" in refusal("--hparams=lora_rank=2")
    assert "Did you mean query" in refusal(t5, "--hparams=lora_rank=2,lora_targets=[querry]")
    assert "has nothing for encoder/layer_1" in refusal(t5, "--hparams=num_encoder_layers=2")
    deeper = "--hparams=num_encoder_layers=2,lora_rank=2", "--warm_start_mode=matching"
    assert "LoRA would freeze encoder/layer_1" in refusal(t5, *deeper)
    assert "past the model's 140 positions" in refusal(bart, "--hparams=max_length=141")
    export = "--format=huggingface", f"--export_dir={tmp_path / 'export'}"
    assert "goes back to --pretrained" in cli.fails("exporter", f"--output_dir={trained}", *export)
    run = f"--output_dir={tmp_path / 'shallow'}"
    cli(
        "trainer",
        t5,
        *pairs_flags(tmp_path),
        *QUIET,
        "--train_steps=0",
        run,
        "--hparams=num_decoder_layers=1",
    )
    assert "in num_decoder_layers" in cli.fails("exporter", run, *export)


def test_a_taggers_loss_is_that_of_its_tags(imported):
    model = t2t.load(imported("bert_tags")).model
    rows = {"inputs": [[2, 5, 6, 3], [2, 7, 3]], "targets": [[0, 1, 2, 0], [0, 3, 0]]}
    batch = {name: Padded.from_rows(each) for name, each in rows.items()}
    log_probs = model.tag(batch, Context()).numpy()
    total = sum(
        log_probs[i, j, tag] for i, row in enumerate(rows["targets"]) for j, tag in enumerate(row)
    )
    loss = np.array(model(batch, Context()).losses["cross_entropy"])
    assert loss == pytest.approx([-total, 7], abs=1e-4)
