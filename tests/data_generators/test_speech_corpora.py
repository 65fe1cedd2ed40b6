"""Corpora of speech in their own forms give what a table of the same utterances does."""

import json

import numpy as np
import pytest
import soundfile

from tests.helpers import read_records, tones

TEXTS = ["red blue", '"grey" she said', "blue"]
SOUNDS = [tones(["red", "blue"]), tones(["grey"]), tones(["blue"], gap=0.2)]
EDGES = np.cumsum([0, *map(len, SOUNDS)]) / 8000


@pytest.fixture
def folder(tmp_path):
    for name in "clips", "data/train":
        (tmp_path / name).mkdir(parents=True)
    for name, samples in (*enumerate(SOUNDS), ("all", np.concatenate(SOUNDS))):
        soundfile.write(tmp_path / f"clips/{name}.wav", samples, 8000)
    rows = list(zip(range(3), TEXTS, EDGES, [*EDGES[1:3], -1], strict=False))
    files = {
        "plain.jsonl": [json.dumps({"path": f"clips/{i}.wav", "text": x}) for i, x, _, _ in rows],
        "train.tsv": ["client_id\tpath\tsentence_id\tsentence\tup_votes"]
        + [f"ann\t{i}.wav\t{i}\t{x}\t2" for i, x, _, _ in rows],
        "manifest.json": [
            json.dumps(
                {"audio_filepath": "clips/all.wav", "text": x, "offset": start}
                | ({"duration": end - start} if end > 0 else {})
            )
            for _, x, start, end in rows
        ],
        "data/train/text": ["", *(f"u{i}\t{x}" for i, x, _, _ in rows)],
        "data/train/segments": [f"u{i} talk  {start} {end}" for i, _, start, end in rows],
        "data/train/wav.scp": ["talk clips/all.wav"],
    }
    for name, lines in files.items():
        (tmp_path / name).write_text("\r\n".join(lines), "utf-8-sig")
    return tmp_path


def flags(folder, name):
    options = {"train": str(folder / name), "dev": str(folder / name), "sample_rate": 8000}
    own = (f"--gin_param=SpeechFiles.{k} = {x!r}" for k, x in (options | {"mel_bins": 8}).items())
    return "--problem=speech_files", f"--data_dir={folder / 'out' / name}", *own


def examples(cli, folder, name):
    cli("datagen", *flags(folder, name))
    found = read_records(folder / "out" / name, "dev")
    return sorted((list(each["targets"]), list(each["inputs"])) for each in found)


@pytest.mark.parametrize("name", ["train.tsv", "manifest.json", "data/train"])
def test_each_form_gives_the_same(cli, folder, name):
    expected = examples(cli, folder, "plain.jsonl")
    assert examples(cli, folder, name) == expected and len(expected) == 3


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("wav.scp", "talk touch {folder}/ran |", "is a command, which t2t never runs"),
        ("wav.scp", "other clips/all.wav", "wav.scp has no recording 'talk'"),
        ("text", "u0 red\nu0 blue", "line 2: 'u0' is there twice"),
        ("text", "u7 red", "segments has no utterance 'u7'"),
        ("segments", "u0 talk 0 9\nu1 talk 0 1\nu2 talk 0 1", "has no part from 0.0 to 9.0"),
        ("segments", "u0 talk 1 0.5", "line 1: no part of a recording"),
    ],
)
def test_a_fault_in_a_kaldi_directory_is_named(cli, folder, name, text, message):
    (folder / "data/train" / name).write_text(text.format(folder=folder))
    assert message in cli.fails("datagen", *flags(folder, "data/train"))
    assert not (folder / "ran").exists()
