import errno
import json
import os
import resource
import shutil
import signal
import subprocess

import numpy as np
import pytest

import t2t
from t2t.training.checkpoints import Checkpoint, Checkpoints
from tests import helpers
from tests.helpers import arrays_of, assert_identical, command, metrics_of, saved_steps

# 20 steps of this size span more than one epoch. Dropout is on.
FLAGS = "--hparams=batch_size=1024", "--train_steps=20", "--log_step_count_steps=1"
NO_EVALUATION = "--local_eval_frequency=0"
SIGNAL_HOOK = """
import os

@gin.configurable
class SignalAt(Hook):
    def __init__(self, step):
        self.step = step

    def after_step(self, step, model):
        if step == self.step and "SIGNAL" in os.environ:
            os.kill(os.getpid(), int(os.environ["SIGNAL"]))
"""


@pytest.fixture(scope="module")
def undisturbed(cli, toy, tmp_path_factory):
    run = tmp_path_factory.mktemp("undisturbed")
    cli("trainer", *toy.flags, *FLAGS, NO_EVALUATION, f"--output_dir={run}")
    return run


@pytest.fixture(scope="module")
def signal_flags(tmp_path_factory):
    usr = helpers.user_dir(tmp_path_factory.mktemp("signals"), SIGNAL_HOOK)
    return usr, "--gin_param=Experiment.hooks=[@SignalAt()]", "--gin_param=SignalAt.step=13"


def assert_same_run(run, undisturbed):
    assert_identical(arrays_of(run, 20, ""), arrays_of(undisturbed, 20, ""))
    losses = [
        [(x["step"], x["loss"]) for x in metrics_of(each, "train")] for each in (run, undisturbed)
    ]
    assert losses[0] == losses[1]


def test_evaluations_and_restarts_change_nothing(cli, toy, undisturbed, tmp_path):
    flags = (
        *toy.flags,
        *FLAGS,
        f"--output_dir={tmp_path}",
        "--decode_hparams=max_length=3,beam_size=1",
    )
    cli("trainer", *flags, "--local_eval_frequency=3", "--train_steps=10")
    assert "Warning: Changed" not in cli("trainer", *flags, "--local_eval_frequency=7").err
    assert_same_run(tmp_path, undisturbed)
    assert [line["step"] for line in metrics_of(tmp_path, "eval")] == [3, 6, 9, 10, 14, 20]


def test_another_seed_gives_another_run(cli, toy, undisturbed, tmp_path):
    cli("trainer", *toy.flags, *FLAGS, NO_EVALUATION, f"--output_dir={tmp_path}", "--random_seed=1")
    assert (
        arrays_of(tmp_path)["embedding/table"] != arrays_of(undisturbed)["embedding/table"]
    ).all()


@pytest.mark.parametrize(
    ("number", "status", "last_saved"), [(signal.SIGKILL, -9, 10), (signal.SIGTERM, 143, 13)]
)
def test_a_killed_run_resumes_exactly(
    cli, toy, undisturbed, signal_flags, tmp_path, number, status, last_saved
):
    flags = *toy.flags, *FLAGS, *signal_flags, NO_EVALUATION, "--save_checkpoints_steps=5"
    flags = *flags, f"--output_dir={tmp_path}"
    killed = subprocess.run(
        command("trainer", *flags), env={**os.environ, "SIGNAL": str(number.value)}
    )
    assert (killed.returncode, saved_steps(tmp_path)[-1]) == (status, last_saved)
    # What a kill in the middle of a write would leave.
    (tmp_path / "checkpoints/.model.ckpt-15.npz.1.partial").write_bytes(b"PK")
    with (tmp_path / "metrics.jsonl").open("a") as file:
        file.write('{"step": 1')
    cli("trainer", *flags)
    assert_same_run(tmp_path, undisturbed)
    assert not list(tmp_path.glob("checkpoints/.*"))


def test_a_full_disk_keeps_the_last_whole_checkpoint(toy, run_copy):
    def limit_file_size():
        resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, 100_000))

    flags = *toy.flags, "--train_steps=302", NO_EVALUATION, f"--output_dir={run_copy}"
    done = subprocess.run(
        command("trainer", *flags), preexec_fn=limit_file_size, capture_output=True, text=True
    )
    assert done.returncode == 1 and "Traceback" not in done.stderr
    assert f"model.ckpt-302.npz: {os.strerror(errno.EFBIG)}" in done.stderr
    assert t2t.load(run_copy).step == 300
    assert not list(run_copy.glob("checkpoints/.*"))


def test_damaged_checkpoints_are_named(cli, run_copy):
    os.truncate(run_copy / "checkpoints/model.ckpt-300.npz", 5000)
    result = cli("decoder", f"--output_dir={run_copy}")
    assert "model.ckpt-300.npz is damaged" in result.err and "ckpt-200.npz" in result.err
    path = run_copy / "checkpoints/model.ckpt-200.npz"
    data = bytearray(path.read_bytes())
    data[20_000] ^= 1
    path.write_bytes(data)
    assert t2t.load(run_copy).step == 150
    named = f"--output_dir={run_copy}", "--checkpoint_path=200"
    assert "ckpt-200.npz is damaged" in cli.fails("decoder", *named)


def test_any_changed_bit_is_damage_or_changes_nothing(tmp_path):
    weights = {"a": np.arange(6, dtype="f"), "b": np.ones([2, 2], "f")}
    state = {"step": 1, "model": "any", "hparams": {}}
    path = Checkpoints(tmp_path).save(state, ((f"weights/{k}", x) for k, x in weights.items()))
    whole = path.read_bytes()
    for bit in range(8 * len(whole)):
        path.write_bytes((int.from_bytes(whole) ^ 1 << bit).to_bytes(len(whole)))
        try:
            checkpoint = Checkpoint(path)
            found = {name: checkpoint.read(name) for name in weights}
        except t2t.UserError as error:
            assert "damaged" in str(error)
        else:
            assert checkpoint.step == 1
            assert_identical(found, weights)


def test_a_second_trainer_is_refused(cli, toy, tmp_path):
    flags = *toy.flags, NO_EVALUATION, f"--output_dir={tmp_path}"
    with subprocess.Popen(command("trainer", *flags), stderr=subprocess.PIPE, text=True) as first:
        try:
            assert any(line.startswith("step 100/") for line in first.stderr)
            assert "Another trainer is writing" in cli.fails("trainer", *flags)
        finally:
            first.send_signal(signal.SIGINT)
        assert "The same command resumes" in first.stderr.read()
    assert first.returncode == 130


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("hidden_size=64", "hidden_size: 32 before, 64 now"),
        ("num_heads=2,pos=rotary", "num_heads: 4 before, 2 now; pos: timing before, rotary now"),
        ("optimizer=momentum", "Another optimizer"),
    ],
)
def test_resuming_as_another_model_is_refused(cli, toy, trained, run_copy, overrides, message):
    assert message in cli.fails(
        "trainer", *toy.flags, f"--hparams={overrides}", f"--output_dir={run_copy}"
    )
    for name in "hparams.json", "config.gin", "metrics.jsonl":
        assert (run_copy / name).read_bytes() == (trained / name).read_bytes()


def test_resuming_with_another_vocabulary_of_the_same_size_is_refused(cli, toy, run_copy, tmp_path):
    pairs = [(a.upper(), b) for a, b in helpers.toy_pairs(1500)]
    other = helpers.files_flags(tmp_path, pairs, vocab_type="tokens")
    flags = *toy.flags, *other, f"--output_dir={run_copy}"
    assert "vocabulary lacks" in cli.fails("trainer", *flags, "--generate_data")
    assert not list(tmp_path.glob("data/[!.]*"))
    cli("datagen", *other)
    assert cli.fails("trainer", *flags).count("a tokens vocabulary of 19 (sha256") == 4


def test_evaluations_under_another_measure_are_not_compared(cli, toy, run_copy):
    changed = "--hparams=label_smoothing=0.9", "--train_steps=301", "--eval_steps=1"
    short = "--decode_hparams=max_length=2", "--decode_hparams=beam_size=1"
    err = cli("trainer", *toy.flags, *changed, *short, f"--output_dir={run_copy}").err
    assert "earlier evaluations no longer count" in err and "The best is at step 301" in err
    assert "'max_length=2,beam_size=1'" in (run_copy / "config.gin").read_text()


def test_training_settings_and_data_may_change_with_a_warning(cli, toy, run_copy, tmp_path):
    vocabulary = str(shutil.copy(run_copy / "vocab.inputs.tokens.json", tmp_path))
    other = helpers.files_flags(tmp_path, helpers.toy_pairs(60, "new"), vocab_file=vocabulary)
    changed = "--hparams=learning_rate_constant=0.001,relu_dropout=0", "--train_steps=301"
    err = cli(
        "trainer", *toy.flags, *other, *changed, "--generate_data", f"--output_dir={run_copy}"
    ).err
    assert "learning_rate_constant: 0.01 before, 0.001 now" in err and "a new epoch starts" in err
    assert metrics_of(run_copy, "train")[-1]["learning_rate"] == 0.001
    assert json.loads((run_copy / "hparams.json").read_text())["relu_dropout"] == 0
