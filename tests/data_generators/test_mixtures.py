import json
import os
import shutil
import signal
import subprocess

import numpy as np
import pytest

import t2t
from t2t import UserError
from t2t.data_generators.reading import mixing
from t2t.data_generators.reading.batching import Batching
from t2t.data_generators.reading.corpus import Corpus
from t2t.data_generators.reading.streams import Position
from tests import helpers
from tests.helpers import arrays_of, assert_identical, metrics_of, quick_run

PAIRS = "text2text_files"
KILLED = """
import os

@gin.configurable
class KillMixture(Hook):
    def after_step(self, step, model):
        if step == 13 and "KILL" in os.environ:
            os.kill(os.getpid(), 9)
"""


@pytest.fixture(scope="module")
def mixed(cli, toy, tmp_path_factory):
    """The flags of both directions of the toy translation. The names are not in sorted order."""
    files = {split: str(toy.folder / f"{split}.tsv") for split in ("train", "dev")}
    parts = {
        "there": {"problem": PAIRS, "input_prefix": "<de> ", **files},
        "back": {"problem": f"{PAIRS}_rev", "input_prefix": "<en> ", **files},
    }
    data = f"--data_dir={tmp_path_factory.mktemp('mixed')}"
    cli(
        "datagen",
        data,
        f"--gin_param=Mixture.parts={parts}",
        "--gin_param=Mixture.approx_vocab_size=320",
    )
    return data, f"--hparams={helpers.TINY}"


def drawn(run):
    return [
        sum(x[f"{part}/examples"] for x in metrics_of(run, "train")) for part in ("there", "back")
    ]


def test_one_model_learns_both_directions_and_reports_each(cli, mixed, tmp_path):
    run = f"--output_dir={tmp_path}"
    cli("trainer", *mixed, run, "--train_steps=350", "--eval_early_stopping_metric=back/bleu")
    [found] = metrics_of(tmp_path, "eval")
    assert min(found["there/accuracy"], found["back/accuracy"]) > 0.8
    assert found["bleu"] == pytest.approx((found["there/bleu"] + found["back/bleu"]) / 2)
    assert (found["examples"], found["back/examples"]) == (80, 40)
    model = t2t.load(tmp_path)
    assert model.decode(["red"], part="there") == model.decode(["<de> red"]) == ["rot"]
    assert cli("decoder", run, "--decode_hparams=part=back", stdin=b"rot").lines == ["red"]
    assert "part to one of: there, back" in cli.fails("decoder", run, stdin=b"rot")
    pairs = [pair[::-1] for pair in helpers.toy_pairs(40, "dev")]
    new = t2t.evaluate(tmp_path, data=pairs, decode_hparams={"part": "back"})
    assert (new["loss"], new["bleu"]) == pytest.approx((found["back/loss"], found["back/bleu"]))


def test_nine_to_one_is_drawn_so_and_a_kill_changes_no_bit(cli, mixed, tmp_path):
    usr = helpers.user_dir(tmp_path, KILLED), "--gin_param=Experiment.hooks=[@KillMixture()]"
    hparams = "--hparams=mixture_weights=[9,1],batch_size=2048,subword_dropout=0.1,ema_decay=0.9"
    flags = *mixed, *usr, hparams, "--train_steps=30", "--local_eval_frequency=0"
    flags += "--save_checkpoints_steps=5", "--log_step_count_steps=5"
    whole, killed, split = (tmp_path / name for name in ("whole", "killed", "split"))
    cli("trainer", *flags, f"--output_dir={whole}")
    there, back = drawn(whole)
    assert there + back > 2500 and there / back == pytest.approx(9, rel=0.05)

    command = helpers.command("trainer", *flags, f"--output_dir={killed}")
    done = subprocess.run(command, env=os.environ | {"KILL": "1"}, capture_output=True)
    assert (done.returncode, helpers.saved_steps(killed)) == (-signal.SIGKILL, [5, 10])
    shutil.copytree(killed, split)
    cli("trainer", f"--gin_file={killed / 'config.gin'}")
    assert_identical(arrays_of(killed, 30, ""), arrays_of(whole, 30, ""))
    cli("trainer", *flags, f"--output_dir={split}", "--logical_cpus=2")
    assert drawn(killed) == drawn(split) == [there, back]

    # The same data serves other weights, and the saved settings keep the order of the parts.
    again = (
        f"--gin_file={whole / 'config.gin'}",
        "--train_steps=5",
        "--hparams=mixture_weights=[0,1]",
    )
    other = tmp_path / "other"
    cli(
        "trainer",
        *again,
        f"--output_dir={other}",
        f"--data_dir={other / 'data'}",
        "--generate_data",
    )
    assert drawn(other)[0] == 0 < drawn(other)[1]


def test_each_round_has_its_shares_and_each_part_is_read_round_and_round(
    cli, tmp_path, monkeypatch
):
    sizes = {"large": 90, "small": 10}
    parts = {}
    for name, size in sizes.items():
        path = str(helpers.write_tsv(tmp_path / name, [(f"{name}{i} .", "x") for i in range(size)]))
        parts[name] = {"problem": PAIRS, "train": path, "dev": path}
    bindings = f"--gin_param=Mixture.parts={parts}", "--gin_param=Mixture.vocab_type='tokens'"
    cli("datagen", f"--data_dir={tmp_path / 'data'}", *bindings)
    cli("datagen", f"--data_dir={tmp_path / 'tasks'}", *bindings, "--num_tasks=1", "--task_id=0")
    corpus, hparams = Corpus(tmp_path / "data", "mixture"), t2t.registry.hparams("basic_1")
    assert corpus.fingerprint("train") == Corpus(tmp_path / "tasks", "mixture").fingerprint("train")
    assert mixing.shares_of(corpus, hparams) == pytest.approx([0.9, 0.1])
    shares = mixing.shares_of(corpus, hparams.parse("mixture_temperature=2"))
    assert shares == pytest.approx([0.75, 0.25])
    monkeypatch.setattr(mixing, "ROUND_EXAMPLES", 50)
    stream, seen = mixing.MixedStream(corpus, Batching(64), 0, shares=shares), []
    for batch, position in stream.batches(Position()):
        if position.epoch == 6:
            break
        seen += map(corpus.features["inputs"].vocabulary.decode, batch["inputs"].values.numpy())
    counts = {name: {seen.count(f"{name}{i} .") for i in range(n)} for name, n in sizes.items()}
    assert counts == {"large": {5}, "small": {15}}
    for wrong, message in (
        ("mixture_weights=[1]", "for each of large, small"),
        ("mixture_weights=[1,1],mixture_temperature=2", "not both"),
    ):
        with pytest.raises(UserError, match=message):
            mixing.shares_of(corpus, t2t.registry.hparams("basic_1").parse(wrong))


def labelled(folder, name, labels):
    rows = [(source, labels[len(source) % 2]) for source, _ in helpers.toy_pairs(40)]
    return {"problem": "text2class_files", "train": helpers.write_tsv(folder / name, rows)}


def test_classes_are_pooled_or_beside_texts_are_written(toy, tmp_path):
    parts = {"a": labelled(tmp_path, "a.tsv", "xy"), "b": labelled(tmp_path, "b.tsv", "yz")}
    given = {"problem": "mixture", "local_eval_frequency": 2}
    model = quick_run(tmp_path / "classes", options={"parts": parts}, **given)
    assert (
        model.labels == ["x", "y", "z"]
        and "b/classes" in metrics_of(tmp_path / "classes", "eval")[0]
    )
    parts["b"] = {"problem": PAIRS, "train": toy.folder / "dev.tsv"}
    given["decode_hparams"] = {"max_length": 2, "beam_size": 1}
    model = quick_run(
        tmp_path / "texts", 2, "", xla_compile=True, options={"parts": parts}, **given
    )
    stored = helpers.read_records(tmp_path / "texts/data", "train-a")
    assert {model.vocabulary.decode(each["targets"]) for each in stored} == {"x", "y"}
    assert np.isfinite(metrics_of(tmp_path / "texts", "eval")[0]["a/exact_match"])


@pytest.mark.parametrize(
    ("second", "message"),
    [
        ({"problem": "text2self_files"}, "text2text_files and text2self_files cannot be mixed"),
        ({"problem": PAIRS, "vocab_type": "bytes"}, "Set Mixture.vocab_type"),
        ({"problem": PAIRS, "colums": (0, 1)}, "'b' of Mixture.parts: Unknown option.*columns"),
        ({"problem": "image_files"}, "image_files cannot be mixed"),
        ({}, "a dict with a 'problem'"),
    ],
)
def test_parts_that_do_not_mix_are_named(cli, toy, tmp_path, second, message):
    first = {"problem": PAIRS, "train": str(toy.folder / "dev.tsv")}
    parts = {"a": first, "b": {"train": first["train"]} | second}
    with pytest.raises(UserError, match=message):
        quick_run(tmp_path, problem="mixture", options={"parts": parts})


def test_data_is_out_of_date_when_a_part_or_their_order_changes(cli, tmp_path):
    parts = {"a": labelled(tmp_path, "a.tsv", "xy"), "b": labelled(tmp_path, "b.tsv", "yz")}
    parts, data = json.loads(json.dumps(parts, default=str)), f"--data_dir={tmp_path / 'data'}"
    cli("datagen", data, f"--gin_param=Mixture.parts={parts}")
    assert "up to date" in cli("datagen", data).err
    swapped = f"--gin_param=Mixture.parts={dict(reversed(parts.items()))}"
    assert "out of date: parts was" in cli.fails("trainer", data, swapped, "--dry_run")
    labelled(tmp_path, "b.tsv", "vw")
    assert "b.tsv has changed" in cli.fails("trainer", data, "--dry_run")
