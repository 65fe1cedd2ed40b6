"""Whisper and wav2vec 2.0, against what Transformers says."""

import json
import os
import shutil

import numpy as np
import pytest
import soundfile
import tensorflow as tf

import t2t
from t2t import UserError
from tests.pretrained.checkpoints import TINY_SPEECH, changed, decode_hparams

NAMES = sorted(each.name for each in TINY_SPEECH.iterdir())
TARGET = "the old ferry"


def sound(count):
    time = np.arange(count) / 16000
    return (np.sin(3000 * time + 900 * np.sin(3 * time)) * np.sin(7 * time) ** 4 / 2).astype("f")


def written(folder, samples, name="a"):
    soundfile.write(path := folder / f"{name}.wav", samples, 16000, "FLOAT")
    return str(path)


@pytest.mark.parametrize("name", NAMES)
def test_a_tiny_checkpoint_gives_what_transformers_does(imported, name, tmp_path):
    model, cases = (
        t2t.load(imported(name)),
        json.loads((TINY_SPEECH / name / "answers.json").read_text()),
    )
    paths = [written(tmp_path, sound(each["samples"]), index) for index, each in enumerate(cases)]
    for index, case in enumerate(cases):  # Each is in a batch with the other.
        settings = case["settings"]
        found = model.predict(paths, **settings, **({"max_length": 8} if settings else {}))[index]
        assert {key: found[key] for key in case["expect"]} == case["expect"]
        assert " ".join(each["word"] for each in found["words"]).split() == found["text"].split()
        score = model.score(paths, [TARGET] * 2, **settings)[index]
        assert score == pytest.approx(case["score"], abs=2e-3)
    assert model.score(paths[1:], [TARGET], precision="int8", **settings) == pytest.approx(
        [score], 0.1
    )


@pytest.mark.parametrize(("name", "hparams"), [("whisper", "lora_rank=2"), ("wav2vec2", "")])
def test_it_is_tuned_and_goes_back(cli, tmp_path, name, hparams):
    rows = [(written(tmp_path, sound(9000 + 99 * i), i), "The old ferry.") for i in range(4)]
    given = {"train": rows, "dev": rows[:1], "train_steps": 6, "local_eval_frequency": 0}
    given |= {"pretrained": TINY_SPEECH / name, "problem": "speech_files", "verbosity": "error"}
    rate = "learning_rate_constant=0.02,learning_rate_warmup_steps=1"
    model = t2t.train(tmp_path / "run", hparams=[rate, hparams], **given)
    folder = cli("exporter", f"--output_dir={tmp_path / 'run'}", "--format=huggingface").out.strip()
    scores = []
    for source in TINY_SPEECH / name, folder:
        cli("import", f"--pretrained={source}", f"--output_dir={tmp_path / str(len(scores))}")
        scores += t2t.load(tmp_path / str(len(scores))).score([rows[0][0]], [rows[0][1]])
    assert len(model.hparams["frozen_prefixes"]) == 7 * (name == "wav2vec2")
    [own] = model.score([rows[0][0]], [rows[0][1]])
    assert scores[0] + 1 < own == pytest.approx(scores[1], abs=1e-3)


@pytest.mark.parametrize("name", ["whisper", "wav2vec2"])
def test_an_export_takes_a_waveform(cli, imported, tmp_path, name):
    run, limit = shutil.copytree(imported(name), tmp_path / "run"), {"max_length": 5}
    cli("exporter", f"--output_dir={run}", "--decode_hparams=max_length=5,beam_size=1")
    served = tf.saved_model.load(str(next(run.glob("export/**/saved_model.pb")).parent))
    rows = np.stack([sound(20_001), 0 * sound(20_001)])
    found = served.signatures["waveform"](inputs=rows, inputs_lengths=tf.constant([15_000, 20_001]))
    limit["max_length"] -= 3 * (name == "whisper")  # In an export it counts the prompt.
    [expected] = t2t.load(run).decode([written(tmp_path, rows[0, :15_000])], **limit)
    assert [each.decode() for each in found["outputs"].numpy()] == [expected, ""] and expected


def test_whisper_goes_through_a_long_recording_and_skips_silence(imported, tmp_path):
    model, noise = t2t.load(imported("whisper")), np.random.default_rng(0).normal(0, 0.1, 80_000)
    assert model.decode([written(tmp_path, noise), written(tmp_path, 0 * noise, "b")]) == ["", ""]
    path = written(tmp_path, np.r_[np.zeros(480_000), sound(100_000)])
    [found] = model.predict([path], language="en", max_length=6)
    times = [
        x[side] for key in ("words", "segments") for x in found[key] for side in ("start", "end")
    ]
    assert found["text"] and min(times) >= 30 and max(times) <= 36.25
    with pytest.raises(UserError, match="Unknown language 'xx'"):
        model.decode([path], language="xx")


@pytest.mark.parametrize(
    ("name", "files", "message"),
    [
        ("wav2vec2", {"config": {"pad_token_id": 7}}, "pad_token_id = 7"),
        ("wav2vec2", {"config": {"conv_stride": [5, 2, 2, 2, 2, 2, 1]}}, "conv_stride"),
        ("wav2vec2", {"config": {"architectures": ["Wav2Vec2Model"]}}, "architectures"),
        ("wav2vec2", {"preprocessor_config": {"do_normalize": False}}, "do_normalize"),
        ("whisper", {"preprocessor_config": {"hop_length": 128}}, "hop_length = 128"),
    ],
)
def test_what_cannot_be_honoured_is_refused(cli, tmp_path, name, files, message):
    flags = f"--pretrained={changed(name, tmp_path, **files)}", f"--output_dir={tmp_path / 'run'}"
    assert message in cli.fails("import", *flags)


@pytest.mark.parametrize("name", ["whisper-tiny", "whisper-base", "wav2vec2-base-960h"])
def test_a_real_checkpoint_gives_its_known_answers(cli, shared, tmp_path, name):
    if name != "whisper-tiny" and not os.environ.get("T2T_TEST_ALL_MODELS"):
        pytest.skip("set T2T_TEST_ALL_MODELS")
    known, run = json.loads((shared / f"pretrained/{name}.json").read_bytes()), tmp_path / "run"
    done = cli.attempt("import", f"--pretrained={known['model']}", f"--output_dir={run}")
    if done.status and any(x in done.err for x in ("The hub", "no such model", "download")):
        pytest.skip(f"needs a download: {done.err.strip()}")
    model = t2t.load(run)
    for case in known["cases"]:
        parts = [
            soundfile.read(shared / each)[0]
            if isinstance(each, str)
            else np.zeros(int(16000 * each))
            for each in case["audio"]
        ]
        path, expect = written(tmp_path, np.concatenate(parts)), case["expect"]
        settings = decode_hparams(case.get("settings", {}))
        settings |= {"timestamps": settings.pop("return_timestamps")} if settings else {}
        # Transformers writes a word for silence.
        assert model.decode([path], **settings) == [
            expect["text"].strip() * np.any(parts[0]).item()
        ]
        if "target" in case:
            score = model.score([path], [case["target"]], **settings)
            assert score == pytest.approx([expect["log_prob"]], abs=5e-3)
