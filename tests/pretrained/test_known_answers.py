"""What Transformers recorded: for a tiny checkpoint of each family, and for real ones.

Two small real ones are tested where the hub can be reached, and all with T2T_TEST_ALL_MODELS=1.
"""

import json
import os
from pathlib import Path

import numpy as np
import pytest

import t2t
from t2t.pretrained.families import FAMILIES
from tests.pretrained.checkpoints import TINY, decode_hparams

NAMES = sorted(each.name for each in TINY.iterdir())
REAL = {x.stem: x for x in sorted(Path(__file__).with_name("answers").glob("*.json"))}
SMALL = ["t5-small", "all-minilm-l6-v2"]


def test_every_family_is_enrolled():
    configs = TINY.parent.glob("tiny*/*/config.json")
    kinds = {json.loads(each.read_bytes())["model_type"] for each in configs}
    assert kinds == FAMILIES.keys()


@pytest.mark.parametrize("name", NAMES)
def test_a_tiny_checkpoint_gives_what_transformers_does(imported, name, monkeypatch):
    """The inputs are one batch here, and were recorded one at a time."""
    groups = json.loads((TINY / name / "answers.json").read_bytes())
    for twins in "0", *["1"] * (name in ("t5", "qwen3")):
        monkeypatch.setenv("T2T_OPS_TWINS", twins)
        model = t2t.load(imported(name))
        for group in groups[: 1 if twins == "1" else None]:
            inputs = [case["input"] for case in group["cases"]]
            found = model.predict(inputs, **decode_hparams(group["settings"]))
            for result, case in zip(found, group["cases"], strict=True):
                for key, value in case["expect"].items():
                    assert result[key] == pytest.approx(value, abs=2e-4), (key, group["settings"])


def check_generated(model, case):
    given, expect = case.get("messages") or case["input"], case["expect"]
    [found] = model.predict([given], **decode_hparams(case["settings"]))
    assert (found["input_ids"], found["ids"]) == (expect["input_ids"], expect["output_ids"])
    assert found["text"] == expect["text"]
    assert found["score"] == pytest.approx(expect.get("beam_score", found["score"]), abs=1e-3)
    if "target" in case:
        [each] = model.score([given], [case["target"]], per_token=True)
        assert each == pytest.approx(expect["log_probs"], abs=1e-3)
        assert model.score([given], [case["target"]]) == pytest.approx(
            [expect["log_prob"]], abs=1e-3
        )


def check_encoded(model, inputs, cases):
    for found, expect in zip(model.predict(inputs), (x["expect"] for x in cases), strict=True):
        assert found["input_ids"] == expect["input_ids"]
        if "label" in expect:
            assert found["text"] == expect["label"]
            logits = np.log([found["probabilities"][x] for x in expect["probabilities"]])
            assert np.diff(logits) == pytest.approx(np.diff(expect["logits"]), abs=1e-3)
        elif "tags" in expect:
            assert found["token_tags"] == expect["tags"]
            assert found["spans"] == [pytest.approx(x, abs=1e-3) for x in expect["spans"]]
        else:
            assert found["vector"][:8] == pytest.approx(expect["vector"], abs=1e-3)
            assert np.linalg.norm(found["vector"]) == pytest.approx(expect["norm"], abs=1e-3)


@pytest.mark.parametrize("name", REAL if os.environ.get("T2T_TEST_ALL_MODELS") else SMALL)
def test_a_real_checkpoint_gives_its_known_answers(cli, tmp_path, name):
    known = json.loads(REAL[name].read_bytes())
    done = cli.attempt("import", f"--pretrained={known['model']}", f"--output_dir={tmp_path}")
    if done.status and any(x in done.err for x in ("The hub", "no such model", "download")):
        pytest.skip(f"needs a download: {done.err.strip()}")
    assert done.status == 0, done.err
    if (
        revision := json.loads((tmp_path / "run.json").read_bytes())["pretrained"]["revision"]
    ) != known["revision"]:
        pytest.skip(f"the model has moved on to {revision}")
    model, cases = t2t.load(tmp_path), known["cases"]
    if known["task"] in ("seq2seq", "lm"):
        for case in cases:
            check_generated(model, case)
        return
    inputs = [(x["input"], x["pair"]) if "pair" in x else x["input"] for x in cases]
    check_encoded(model, inputs, cases)
    if known["task"] == "embed":
        vectors = model.embed(inputs)
        units = vectors / np.linalg.norm(vectors, axis=1, keepdims=True)
        cosines = [x["expect"]["cosines"] for x in cases]
        np.testing.assert_allclose(units @ units.T, cosines, atol=1e-3)
