import json
import shutil
import zipfile
from pathlib import Path

import numpy as np
import pytest

import t2t
from t2t.training import averaging
from t2t.training.checkpoints import Checkpoints
from tests import helpers
from tests.helpers import arrays_of


def test_a_moved_run_decodes_and_evaluates_with_no_other_flag(cli, tmp_path):
    data = [
        flag
        for flag in helpers.files_flags(tmp_path, helpers.toy_pairs(60))
        if "data_dir" not in flag
    ]
    odd = f"--hparams={helpers.TINY},pos=rotary", "--decode_hparams=max_length=4"
    cli(
        "trainer", *data, *odd, "--generate_data", "--train_steps=2", f"--output_dir={tmp_path}/run"
    )
    before = t2t.load(tmp_path / "run").score(["red"], ["rot"])
    (tmp_path / "train.tsv").unlink()
    moved = shutil.move(tmp_path / "run", tmp_path / "with space [1]")
    assert json.loads(cli("eval", f"--output_dir={moved}", odd[1]).out)["examples"] >= 1
    shutil.rmtree(moved / "data")
    assert t2t.load(moved).score(["red"], ["rot"]) == before
    assert "Pass --data_dir" in cli.fails("eval", f"--output_dir={moved}")


@pytest.mark.parametrize("name", ["decoder", "eval"])
def test_a_wrong_directory_is_an_error(cli, run_copy, tmp_path, name):
    assert "Pass --output_dir" in cli.fails(name)
    assert "is not a directory" in cli.fails(name, f"--output_dir={run_copy}x")
    assert "has no run.json" in cli.fails(name, f"--output_dir={tmp_path}")
    assert "100, 150, 200, 300" in cli.fails(
        name, f"--output_dir={run_copy}", "--checkpoint_path=7"
    )
    shutil.rmtree(run_copy / "checkpoints")
    assert "no checkpoint yet" in cli.fails(name, f"--output_dir={run_copy}")


@pytest.mark.parametrize(
    ("name", "edit", "message"),
    [
        (
            "run.json",
            lambda x: x.replace('"format_version": 1', '"format_version": 2'),
            "Upgrade t2t",
        ),
        ("run.json", lambda x: x[:40], "run.json is damaged"),
        (
            "hparams.json",
            lambda x: x.replace('"num_heads": 4', '"num_heads": 2'),
            "num_heads: 4 before",
        ),
        ("vocab.inputs.tokens.json", lambda x: x.replace("red", "tan"), "has changed"),
    ],
)
def test_an_edited_run_is_refused(cli, run_copy, name, edit, message):
    (run_copy / name).write_text(edit((run_copy / name).read_text("utf-8")), "utf-8")
    assert message in cli.fails("decoder", f"--output_dir={run_copy}")


def test_a_checkpoint_is_never_unpickled(cli, run_copy):
    path = run_copy / "checkpoints/model.ckpt-400.npz"
    with (
        zipfile.ZipFile(path.with_name("model.ckpt-300.npz")) as old,
        zipfile.ZipFile(path, "w") as new,
    ):
        new.writestr("state", old.read("state"))
        for name in old.namelist()[1:]:
            with new.open(name, "w") as member:
                np.save(member, np.array([{}], object))
    assert "allow_pickle" in cli.fails("decoder", f"--output_dir={run_copy}")


def test_the_trainer_overwrites_no_other_tools_files(cli, toy, tmp_path):
    (tmp_path / "hparams.json").write_text("precious")
    for mode in "--dry_run", "--nodry_run":
        assert "is not a t2t run" in cli.fails(
            "trainer", *toy.flags, f"--output_dir={tmp_path}", mode
        )
    assert (tmp_path / "hparams.json").read_text() == "precious"


def test_averaging_writes_a_run_with_the_mean(cli, trained, tmp_path):
    mean = tmp_path / "mean"
    flags = f"--model_dir={trained}", f"--output_dir={mean}"
    cli("avg_all", *flags, "--n=3")
    sources = [arrays_of(trained, step) for step in (150, 200, 300)]
    assert arrays_of(mean).keys() == sources[0].keys()
    for path, value in arrays_of(mean).items():
        np.testing.assert_allclose(value, np.mean([each[path] for each in sources], 0), atol=1e-6)
    assert json.loads(cli("eval", f"--output_dir={mean}").out)["accuracy"] > 0.7
    assert "is not empty" in cli.fails("avg_all", *flags)
    assert "holds only weights" in cli.fails("trainer", f"--gin_file={mean}/config.gin")
    assert "has only 4" in cli("avg_all", flags[0], f"--output_dir={tmp_path / 'all'}").err


def test_a_run_and_its_data_from_format_1_still_open_and_resume(cli, tmp_path):
    run = shutil.copytree(Path(__file__).with_name("format_1"), tmp_path / "run")
    [recorded] = helpers.metrics_of(run, "eval")
    found = json.loads(cli("eval", f"--output_dir={run}").out)
    for name in "step", "examples", "loss", "log_perplexity", "accuracy", "wer":
        assert found[name] == pytest.approx(recorded[name], rel=1e-4)
    flags = f"--gin_file={run}/config.gin", f"--output_dir={run}", "--train_steps=301"
    assert "Warning" not in cli("trainer", *flags).err
    assert helpers.saved_steps(run) == [300, 301]


def test_a_codebook_is_not_averaged_since_its_codes_restart(tmp_path):
    saved, names = Checkpoints(tmp_path / "run"), ["bottleneck/table", "bottleneck/usage", "w"]
    for step in 1, 3:
        state = {"step": step, "model": "any", "hparams": {}, "features": {}}
        saved.save(state, ((f"weights/{name}", np.float32([step])) for name in names))
    averaging.save_average([saved.find(1), saved.find(3)], Checkpoints(tmp_path))
    assert [arrays_of(tmp_path)[name].item() for name in names] == [3, 3, 2]
