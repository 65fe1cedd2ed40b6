"""Runs and data that commit f77013a wrote, each with its sources and that commit's answers."""

import json
import shutil
from pathlib import Path

import pytest

import t2t
from t2t.ops import fused
from tests import helpers

STORED = Path(__file__).with_name("released")
PROBLEMS = {
    "text": "text2text_files",
    "labels": "text2class_files",
    "speech": "speech_files",
    "images": "image_files",
}


@pytest.fixture
def answers(kind, tmp_path, monkeypatch):
    shutil.copytree(STORED / kind, tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)
    return json.loads(Path("answers.json").read_text("utf-8"))


@pytest.mark.parametrize("kind", PROBLEMS)
def test_a_run_gives_its_recorded_scores_and_resumes(cli, answers):
    found = json.loads(cli("eval", "--output_dir=run").out)
    for name, value in answers["evaluation"].items():
        if name != "bleu_signature":  # It holds sacreBLEU's version.
            assert found[name] == pytest.approx(value, abs=1e-4), name
    model = t2t.load("run")
    assert model.decode(answers["inputs"]) == answers["outputs"]
    scores = model.score(answers["inputs"], answers["targets"])
    assert scores == pytest.approx(answers["scores"], abs=1e-4)

    resumed = cli("trainer", "--output_dir=run", "--train_steps=102", "--log_step_count_steps=1")
    assert "Warning" not in resumed.err
    losses = [line["loss"] for line in helpers.metrics_of(Path("run"), "train")[-2:]]
    recorded = "next_losses" if fused.kernels() else "next_losses_on_twins"  # Dropout differs.
    assert losses == pytest.approx(answers[recorded], abs=1e-4)


@pytest.mark.parametrize("kind", ["text", "labels"])
def test_data_beside_its_sources_is_still_fresh(cli, answers, kind, tmp_path):
    manifest = Path(f"run/data/{PROBLEMS[kind]}.manifest.json")
    manifest.write_text(manifest.read_text().replace(f"/elsewhere/{kind}", str(tmp_path)))
    done = cli("datagen", f"--problem={PROBLEMS[kind]}", "--data_dir=run/data")
    assert "is up to date" in done.err
