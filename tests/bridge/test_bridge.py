"""Data, losses and automata from child processes, and children that fail."""

import json
import shlex
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest
import tensorflow as tf

from t2t import UserError
from t2t.bridge.server import Server
from t2t.layers.module import Context
from tests import helpers
from tests.bridge.stand_in import segment
from tests.helpers import batch_of, make_model, read_records
from tests.ops.references import levenshtein_row


def program(*words):
    return shlex.join(
        [sys.executable, str(Path(__file__).with_name("stand_in.py")), *map(str, words)]
    )


def speech_model(overrides):
    overrides = f"hidden_size=8,num_hidden_layers=1,{overrides}"
    return make_model(
        overrides, name="lstm_ctc", base="lstm_ctc_speech", features=helpers.speech_features()
    )


def loss_and_gradients(model):
    """The last transcript is too long for its frames."""
    batch = batch_of(model, [[3, 4, 4], [5], [2]], [[3, 4, 4, 1], [5, 1], [2, 2, 2, 1]])
    with tf.GradientTape() as tape:
        outputs = model(batch, Context(training=True))
    assert outputs.skipped == {"unalignable": 1}
    total, count = outputs.losses["ctc"]
    return [total, count, *tape.gradient(total, model.trainable_variables)]


@pytest.mark.parametrize("served", ["loss", "automaton"])
def test_a_served_loss_has_the_gradients_of_our_own(served):
    model = speech_model(f"served={served}")
    with pytest.raises(UserError, match="Pass --server_command"):
        loss_and_gradients(model)
    with Server(program("ctc"), False, 60) as model.loss.server:
        found = loss_and_gradients(model)
    for ours, theirs in zip(loss_and_gradients(speech_model("")), found, strict=True):
        np.testing.assert_allclose(theirs, ours, atol=2e-5)


@pytest.fixture(scope="module")
def rasr(cli, tmp_path_factory):
    data = "--problem=speech_rasr", f"--data_dir={tmp_path_factory.mktemp('rasr')}"
    options = f"train={program('rasr')!r}", "vocab_type='tokens'", "train_shards=1"
    cli("datagen", *data, *(f"--gin_param=SpeechRasr.{each}" for each in options))
    return data


def test_rasr_feeds_a_problem(cli, rasr):
    folder = Path(rasr[1].partition("=")[2])
    records = read_records(folder, "train") + read_records(folder, "dev")
    assert len(records) == 12
    for record in records:
        frames, text, alignment = segment(int(record["name"][0].rstrip(b"\0")[2:]))
        assert record["inputs"] == frames.ravel().tolist() and record["alignment"] == list(
            alignment
        )
        assert len(record["targets"]) == len(text.split()) + 1
    # The manifest names the command, and is not trusted with it.
    assert "needs --gin_param" in cli.fails("datagen", *rasr)


def test_rasr_serves_a_trainer_and_an_evaluation(cli, rasr, tmp_path):
    flags = *rasr, "--model=lstm_ctc", "--hparams_set=lstm_ctc_speech", "--train_steps=3"
    flags += (
        "--hparams=hidden_size=8,num_hidden_layers=1,subsample_inputs=2",
        "--local_eval_frequency=0",
    )
    serving = f"--server_command={program('rasr')}", "--server_is_rasr"
    cli("trainer", *flags, f"--output_dir={tmp_path / 'own'}")
    cli("trainer", *flags, *serving, "--hparams=served=loss", f"--output_dir={tmp_path / 'served'}")
    own, served = (helpers.arrays_of(tmp_path / x, group="slots/") for x in ("own", "served"))
    for path in own:
        np.testing.assert_allclose(served[path], own[path], atol=1e-5)

    saved = tmp_path / "served/hparams.json"
    saved.write_text(saved.read_text().replace('"served": "loss"', '"served": "automaton"'))
    run = f"--output_dir={saved.parent}", "--decode_hparams=beam_size=1"
    assert "Pass --server_command" in cli.fails("eval", *run)
    records = helpers.read_records(Path(rasr[1].partition("=")[2]), "dev")
    dev = [segment(int(each["name"][0].rstrip(b"\0")[2:])) for each in records]
    for index, (frames, _, _) in enumerate(dev):
        np.save(tmp_path / f"{index}.npy", frames)
    paths = "\n".join(f"{tmp_path}/{index}.npy" for index in range(len(dev)))
    lines = cli("decoder", *run, stdin=paths.encode()).lines
    results = json.loads(cli("eval", *run, *serving).out)
    edits = (levenshtein_row(x.split(), y[1].split())[-1] for x, y in zip(lines, dev, strict=True))
    words = sum(len(text.split()) for _, text, _ in dev)
    assert results["wer"] == pytest.approx(sum(edits) / words)
    outputs = sum(-(-len(frames) // 2) for frames, _, _ in dev)
    cost = 0.25 * outputs / (words + len(dev))  # Each edge costs a quarter.
    assert results["loss"] - results["log_perplexity"] == pytest.approx(cost, abs=1e-4)
    wrong = f"--server_command={program('wrong')}"
    assert "' emissions that are not" in cli.fails("eval", *run, wrong)


def test_a_wrong_gradient_is_named():
    model = speech_model("served=loss")
    failure = pytest.raises(UserError, match=r"a gradient that is not finite floats of \[6, 12\]")
    with failure, Server(program("wrong"), False, 60) as model.loss.server:
        loss_and_gradients(model)


def test_any_problem_can_be_fed(cli, tmp_path):
    code = """
    from t2t.data_generators.program_problems import ProgramProblem

    @registry.register_problem
    class FedTexts(ProgramProblem, text_problems.Text2TextProblem):
        vocab_type = "bytes"
    """
    flags = helpers.user_dir(tmp_path, code), "--problem=fed_texts", f"--data_dir={tmp_path}"
    cli(
        "datagen",
        *flags,
        *(f"--gin_param=FedTexts.{x}={program('texts')!r}" for x in ("train", "dev")),
    )
    dev = read_records(tmp_path, "dev")
    assert {(*x["inputs_text"], *x["targets_text"]) for x in dev} == {
        (b"in %d" % i, "é\n".encode()) for i in range(3)
    }


def is_running(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2][0] not in "ZX"
    except OSError:
        return False


@pytest.mark.parametrize(
    ("how", "message"),
    [
        ("dies", "exited with status 3"),
        ("late", "exited with status 3"),
        ("quits", "exited with status 0 before it was done"),
        ("killed", "was ended by signal 9"),
        ("torn", "has stalled: no whole message within SpeechProgram.timeout_secs=3"),
        ("garbage", "is not a message: it starts with b'\\x80"),
        ("huge", "the limits are"),
        ("lying", "its header does not describe it"),
        ("other", "of the kind 'loss', and not sample or end"),
    ],
)
def test_a_failing_child_is_named_and_leaves_no_process(cli, tmp_path, how, message):
    options = (
        f"train={program('misbehave', how, tmp_path / 'pids')!r}",
        f"timeout_secs={3 if how == 'torn' else 60}",
    )
    flags = "--problem=speech_program", f"--data_dir={tmp_path / 'data'}"
    found = cli.fails("datagen", *flags, *(f"--gin_param=SpeechProgram.{x}" for x in options))
    assert message in found and found.endswith("Its last output: my last words")
    assert have_ended(tmp_path / "pids") and not list(tmp_path.glob("data/*.json"))


def have_ended(pid_file):
    pids, deadline = pid_file.read_text().split(), time.monotonic() + 10
    while any(map(is_running, pids)) and time.monotonic() < deadline:
        time.sleep(0.01)
    return len(pids) == 2 and not any(map(is_running, pids))


def test_a_parent_that_is_killed_leaves_no_process(tmp_path):
    code = (
        "import os, sys; from t2t.bridge.process import Child; "
        "child = Child(sys.argv[1], 60, ''); child.receive('loss'); os.kill(os.getpid(), 9)"
    )
    child = program("misbehave", "other", tmp_path / "pids")
    assert subprocess.run([sys.executable, "-c", code, child]).returncode == -9
    assert have_ended(tmp_path / "pids")


def test_a_program_that_is_not_there(cli, tmp_path):
    flags = "--problem=speech_program", f"--data_dir={tmp_path}"
    message = cli.fails("datagen", *flags, "--gin_param=SpeechProgram.train='./no-such-thing -x'")
    assert "Cannot start the program './no-such-thing -x': No such file" in message
