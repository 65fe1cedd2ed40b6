"""`t2t.train` and `t2t.evaluate`, and the tutorial's notebook."""

import json
import logging
import os
import pickle
import random
import re
import signal
import subprocess
import sys

import gin
import nbclient
import nbformat
import numpy as np
import pandas as pd
import pytest

import t2t
from t2t import UserError
from t2t.training.hooks import Hook
from tests import helpers
from tests.helpers import ROOT, arrays_of, assert_identical, quick_run

PAIRS = helpers.toy_pairs(50)


@gin.configurable
def a_function_of_the_caller(value=None):
    return value


@gin.configurable
class CtrlC(Hook):
    def after_step(self, step, model):
        os.kill(os.getpid(), signal.SIGINT)


def test_it_does_what_the_commands_do_and_leaves_no_state(cli, tmp_path):
    flags = *helpers.files_flags(tmp_path, PAIRS), f"--hparams={helpers.TINY}", "--generate_data"
    cli(
        "trainer",
        *flags,
        f"--output_dir={tmp_path / 'shell'}",
        "--train_steps=3",
        "--local_eval_frequency=0",
    )
    gin.clear_config()
    gin.bind_parameter("a_function_of_the_caller.value", 5)
    states = random.getstate(), np.random.get_state()[1].tolist(), gin.config_str()
    handlers = list(logging.getLogger("t2t").handlers), signal.getsignal(signal.SIGINT)

    other = {
        "options": {"vocab_type": "bytes"},
        "random_seed": 3,
        "gin_param": "hparams.pos='rotary'",
    }
    quick_run(
        tmp_path / "other", 1, train=pd.DataFrame(PAIRS, columns=["source", "target"]), **other
    )
    with pytest.raises(UserError, match="Unknown hparam 'num_head'"):
        t2t.train(tmp_path / "failed", train=PAIRS, hparams={"num_head": 2})
    quick_run(tmp_path / "python", 2, train=iter(PAIRS))
    model = t2t.train(tmp_path / "python", train=PAIRS, train_steps=3)
    assert_identical(arrays_of(tmp_path / "python"), arrays_of(tmp_path / "shell"))
    assert (model.step, model.hparams["pos"], model.labels) == (3, "timing", [])
    assert model.vocabulary.decode(model.vocabulary.encode("red ☃")) == "red ☃"
    assert re.fullmatch(r"<t2t Transformer of .*python, step 3, [\d,]+ weights>", repr(model))
    found = t2t.evaluate(tmp_path / "python", decode_hparams={"max_length": 2, "stop": ["a,b"]})
    assert (random.getstate(), np.random.get_state()[1].tolist(), gin.config_str()) == states
    assert (logging.getLogger("t2t").handlers, signal.getsignal(signal.SIGINT)) == handlers
    printed = cli("eval", f"--output_dir={tmp_path / 'shell'}", "--decode_hparams=max_length=2").out
    assert found == json.loads(printed)


def test_ctrl_c_saves_and_comes_back_as_an_exception(tmp_path):
    with pytest.raises(KeyboardInterrupt):
        quick_run(tmp_path, 9, train=PAIRS, gin_param="Experiment.hooks=[@CtrlC()]")
    assert helpers.saved_steps(tmp_path) == [1]


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"train": PAIRS, "trainsteps": 3}, "Did you mean train_steps"),
        ({"train": PAIRS, "train_steps": -1}, "train_steps"),
        ({"train": []}, "must be files or a list of examples"),
        ({"train": [("a", "b"), ("c",)]}, r"train\[1\] must be an input and a target"),
        ({"train": [("a", object())]}, "no text, number or list"),
        ({"train": "nowhere.tsv"}, "nowhere.tsv does not exist"),
    ],
)
def test_mistakes_are_named(tmp_path, keywords, message):
    with pytest.raises(UserError, match=message):
        t2t.train(tmp_path, **keywords)


def test_a_model_is_handed_to_another_process_at_its_step(trained, monkeypatch):
    monkeypatch.chdir(trained.parent)
    model = t2t.load(trained.name, checkpoint_path=100)
    program = "import pickle, sys; x = pickle.load(sys.stdin.buffer)"
    program += "; print(x.step, *x.score(['red'], ['rot']))"
    done = subprocess.run(
        [sys.executable, "-c", program], input=pickle.dumps(model), capture_output=True, cwd=ROOT
    )
    assert list(map(float, done.stdout.split())) == pytest.approx(
        [100, *model.score(["red"], ["rot"])]
    )


def test_the_tutorials_notebook_runs_and_shows_a_bar(tmp_path):
    notebook = nbformat.read(ROOT / "examples/tutorial.ipynb", 4)
    assert not any(cell.get("outputs") for cell in notebook.cells)
    [cell] = (each for each in notebook.cells if "train_steps=1200" in each.source)
    cell.source = cell.source.replace("train_steps=1200", "train_steps=30")
    nbclient.NotebookClient(
        notebook, timeout=300, resources={"metadata": {"path": tmp_path}}
    ).execute()
    shown = json.dumps([each.get("outputs") for each in notebook.cells], ensure_ascii=False)
    assert "30/30 [" in shown and "image/png" in shown and "exact_match" in shown
