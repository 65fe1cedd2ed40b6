"""Users' own recordings, from a table to transcripts and alignments."""

import json
import os
import re
import shutil
import tarfile

import numpy as np
import pytest
import soundfile

import t2t
from t2t.data_generators import audio
from t2t.features import FilterBank
from t2t.inference.rasr_layer import SprintNnPythonLayer
from tests import helpers
from tests.helpers import read_records, tones

SMALL = "hidden_size=32,num_hidden_layers=1,batch_size=800,learning_rate_warmup_steps=10"


def options(**values):
    values = {"sample_rate": 8000, "mel_bins": 20, "normalization": "utterance"} | values
    return [
        "--problem=speech_files",
        *(f"--gin_param=SpeechFiles.{k} = {v!r}" for k, v in values.items()),
    ]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder, rows = tmp_path_factory.mktemp("speech"), ["File;Transcript"]
    (folder / "my audio").mkdir()
    for index, (text, _) in enumerate(helpers.toy_pairs(120)):
        gap = 0.06 + index % 4 * 0.04
        soundfile.write(folder / f"my audio/{index}.wav", tones(text.split()[:3], gap=gap), 8000)
        rows.append(f"my audio\\{index}.wav;{' '.join(text.split()[:3])}")
    (folder / "train.csv").write_text("\r\n".join([*rows, "my audio/0.wav;" + "red blue " * 40]))
    soundfile.write(folder / "new one.FLAC", np.c_[[tones(["grey", "red"], 22050)] * 2].T, 22050)
    (folder / "bad.wav").write_text("not sound")
    return folder


@pytest.fixture(scope="module")
def run(cli, folder):
    err = cli(
        "trainer",
        *options(train=str(folder / "train.csv"), vocab_type="tokens"),
        *(
            "--model=lstm_ctc",
            "--hparams_set=lstm_ctc_speech",
            "--generate_data",
            "--train_steps=250",
        ),
        f"--hparams={SMALL},learning_rate_constant=0.02,sequence_loss=full_sum,label_prior_scale=0.5",
        "--hparams=specaugment_channel_masks=0,hmm_states=2",
        f"--output_dir={folder / 'run'}",
    ).err
    assert (
        "skipped_unalignable" in err and helpers.metrics_of(folder / "run", "eval")[0]["wer"] == 0
    )
    return f"--output_dir={folder / 'run'}"


def test_a_list_of_files_is_transcribed(cli, folder, run):
    (folder / "list.txt").write_text('"new one.FLAC"\n\nbad.wav\n')
    flags = run, f"--decode_from_file={folder / 'list.txt'}"
    assert re.search("bad.wav: .*not sound.*--skip_bad_files", cli.fails("decoder", *flags))
    done = cli("decoder", *flags, "--skip_bad_files")
    assert done.lines == ["grey red", "", ""] and "1 bad file(s) were skipped" in done.err
    model, paths = t2t.load(folder / "run"), [str(folder / "new one.FLAC")] * 2
    right, wrong = model.score(paths, ["grey red", "red grey"])
    assert wrong + 5 < right <= 0


def test_words_are_aligned_as_ctm(cli, folder, run):
    path = folder / "new one.FLAC"
    lines = f"{path}\tgrey red\n{path}\t{'red ' * 30}\n{path}\n"
    done = cli("decoder", run, "--align", stdin=lines.encode())
    assert done.lines[:2] == done.lines[2:]
    for line, word, middle in zip(done.lines, ["grey", "red"], [0.2, 0.5], strict=False):
        name, channel, start, duration, found = line.split(" ")
        assert (name, channel, found) == ("new_one", "1", word)
        assert abs(float(start) + float(duration) / 2 - middle) < 0.1
    assert "too short for its transcript" in done.err and "1 recording(s) could not" in done.err


def test_recordings_of_one_name_stay_apart_in_the_ctm(cli, folder, run, tmp_path):
    paths = folder / "new one.FLAC", shutil.copy(folder / "new one.FLAC", tmp_path)
    done = cli("decoder", run, "--align", stdin="".join(f"{x}\tgrey\n" for x in paths).encode())
    assert [line.split()[0] for line in done.lines] == ["new_one", "new_one-2"]


def test_a_long_recording_is_cut_at_a_pause_and_a_channel_can_be_chosen(cli, folder, run, tmp_path):
    soundfile.write(tmp_path / "two.wav", np.stack([tones(["red"]), tones(["grey"])], 1), 8000)
    lines = f"{tmp_path}/two.wav\n{folder}/new one.FLAC\n".encode()
    done = cli("decoder", run, "--decode_hparams=channel=1,max_input_size=20", stdin=lines)
    assert done.lines == ["grey", "grey red"]


def test_only_speech_is_aligned(cli, trained):
    assert "--align needs a model that can score each frame" in cli.fails(
        "decoder", f"--output_dir={trained}", "--align"
    )


def test_the_run_is_a_layer_for_rasr(folder, run):
    layer = SprintNnPythonLayer(f"output_dir:{folder / 'run'}")
    layer.setInputDimension(0, 20)
    layer.setOutputDimension(22)
    waveform = audio.Waveform(tones(["blue"]), 8000)
    frames = audio.filter_banks(waveform, FilterBank(8000, 25, 10, "utterance"), 20)
    scores = layer.forward((frames.T,))
    np.testing.assert_allclose(np.exp(scores).sum(0), np.ones(len(frames)), atol=1e-5)
    words = json.loads((folder / "run/vocab.targets.tokens.json").read_text())
    assert set(scores.argmax(0) // 2) - {0} == {3 + words.index("blue")}
    with pytest.raises(t2t.UserError, match="scores 22 classes, not 9"):
        layer.setOutputDimension(9)


def test_bad_files_stop_the_job_or_are_counted_and_changes_are_seen(cli, folder, tmp_path):
    soundfile.write(tmp_path / "a.wav", tones(["red"]), 8000)
    rows = [
        {"audio_filepath": str(x), "text": "red"}
        for x in ("a.wav", "a.wav", folder / "bad.wav", "gone.wav")
    ]
    (tmp_path / "a.jsonl").write_text("\n".join(map(json.dumps, rows)))
    flags = (
        *options(train=str(tmp_path / "a.jsonl"), dev=str(tmp_path / "a.jsonl")),
        f"--data_dir={tmp_path / 'data'}",
    )
    assert re.search(r"sample \d: .*(bad|gone).wav.*skip_bad_files", cli.fails("datagen", *flags))
    flags = *flags, "--gin_param=SpeechFiles.skip_bad_files = True"
    err = cli("datagen", *flags).err
    assert "2 skipped as unreadable" in err and "gone.wav: there is no such file" in err
    assert "up to date" in cli("datagen", *flags).err
    soundfile.write(tmp_path / "a.wav", tones(["red"]), 8000)
    assert "up to date" in cli("datagen", *flags).err
    soundfile.write(tmp_path / "a.wav", tones(["blue"]), 8000)
    assert "media files have changed" in cli.fails("trainer", *flags, "--dry_run")
    soundfile.write(tmp_path / "a.wav", tones(["red"] * 2), 8000)
    assert "media files have changed" in cli.fails("trainer", *flags, "--dry_run")
    assert "again" in cli("datagen", *flags).err
    assert len(read_records(tmp_path / "data", "train")[0]["inputs"]) == 68 * 20
    assert "_rev needs" in cli.fails("trainer", *flags, "--problem=speech_files_rev", "--dry_run")


def sphinx_table(folder, transcription, paths):
    rows = re.findall(r"^(?:<s> )?(.*?)(?: </s>)? \((.*)\)$", transcription.read_text(), re.M)
    by_name = {path.stem: str(path) for path in paths}
    table = helpers.write_tsv(folder / "all.tsv", [(by_name[name], text) for text, name in rows])
    return options(train=str(table), sample_rate=16000), *next((by_name[x], y) for y, x in rows)


@pytest.mark.parametrize(
    ("corpus", "model"),
    [("an4", "lstm_ctc"), ("librivox", "transformer"), ("librispeech", "transformer_ctc")],
)
def test_real_recordings_go_all_the_way(cli, shared, tmp_path, corpus, model):
    data = shared / "data" / corpus
    if corpus == "an4":
        with tarfile.open(data / "an4-subset.tar.xz") as archive:
            archive.extractall(tmp_path, filter="data")
        transcription = tmp_path / "an4/etc/an4_train.transcription"
        flags, path, text = sphinx_table(tmp_path, transcription, tmp_path.rglob("*.wav"))
    elif corpus == "librivox":
        flags, path, text = sphinx_table(tmp_path, data / "transcription", data.glob("*.wav"))
    else:
        parts = "train=['dev-clean']", "test=[]"
        flags = ["--problem=librispeech", f"--tmp_dir={data.parent}"]
        flags += [f"--gin_param=Librispeech.{each}" for each in parts]
        path, text = next(data.rglob("*0001.flac")), "NOR IS MISTER QUILTER'S MANNER"
    run, short = f"--output_dir={tmp_path / 'run'}", "--decode_hparams=beam_size=1,max_length=3"
    hparams = f"--hparams={SMALL}{',num_encoder_layers=1' * (model == 'transformer')}"
    training = f"--model={model}", f"--hparams_set={model}_speech", hparams, "--train_steps=1"
    cli("trainer", *flags, *training, "--generate_data", "--local_eval_frequency=0", run)
    assert helpers.metrics_of(tmp_path / "run", "train")[0]["skipped_unalignable"] == 0
    assert len(cli("decoder", run, short, stdin=os.fsencode(path)).lines) == 1
    if model != "transformer":
        ctm = cli("decoder", run, "--align", stdin=f"{path}\t{text}".encode()).lines
        assert [line.split()[4] for line in ctm] == text.split()
