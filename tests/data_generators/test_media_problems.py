"""The built-in speech, image and video problems, on small stand-ins in their makers' layouts."""

import hashlib
import io
import json
import shutil
import tarfile

import numpy as np
import pytest
import soundfile

from t2t.data_generators.corpora import fsdd, librispeech
from tests import helpers
from tests.helpers import read_records


def generate(cli, folder, problem, *bindings, fails=False):
    flags = f"--problem={problem}", f"--data_dir={folder}/data", f"--tmp_dir={folder}"
    run = cli.fails if fails else cli
    return run("datagen", *flags, *(f"--gin_param={each}" for each in bindings))


def names_in(folder, split):
    return sorted(x["name"][0].rstrip(b"\0").decode() for x in read_records(folder / "data", split))


def archive_of(files):
    with tarfile.open(fileobj=(data := io.BytesIO()), mode="w:gz") as tar:
        for name, path in files.items():
            tar.add(path, name)
    return data.getvalue()


def test_fsdd_is_checked_as_it_is_fetched_and_split_by_take(cli, server, tmp_path, monkeypatch):
    source = helpers.write_fsdd(tmp_path / "source")
    server.body = archive_of({"any-commit/recordings": source})
    bindings = f"SpeechFsdd.url='{server.url}/a'", "SpeechFsdd.speeds=[0.5, 1]"
    assert "are not the expected ones" in generate(
        cli, tmp_path, "speech_fsdd", *bindings, fails=True
    )
    assert not list((tmp_path / "fsdd").iterdir())
    parts = (path.name.encode() + path.read_bytes() for path in sorted(source.iterdir()))
    monkeypatch.setattr(fsdd.SpeechFsdd, "_sha256", hashlib.sha256(b"".join(parts)).hexdigest())
    generate(cli, tmp_path, "speech_fsdd", *bindings)
    for split, takes in ("test", ["0"]), ("dev", ["9"]), ("train", ["10", "10", "11", "11"]):
        assert [name[4:] for name in names_in(tmp_path, split)] == takes * 6
    records = read_records(tmp_path / "data", "train")
    # It has 1,300 samples, and twice as many at half the speed.
    assert {len(x["inputs"]) // 40 for x in records if x["name"][0][:6] == b"0_a_10"} == {14, 31}


def test_connected_digits_come_from_their_own_split_and_know_their_frames(cli, tmp_path):
    helpers.write_fsdd(tmp_path)
    generate(cli, tmp_path, "speech_fsdd_connected")
    records = read_records(tmp_path / "data", "dev")
    assert sum(len(x["targets"]) - 1 for x in records) == 5 * 6
    words = json.loads(next(tmp_path.glob("data/vocab*")).read_text())
    for record in records:
        labels = np.array(record["alignment"])
        runs = [x for x in np.split(labels, np.flatnonzero(np.diff(labels)) + 1) if x[0]]
        assert [x[0] for x in runs] == record["targets"][:-1]
        for run in runs:  # The length of a recording tells its digit and its take, which is 9.
            assert abs(len(run) - (1290 + 100 * fsdd._WORDS.index(words[run[0] - 3])) / 80) < 1
        loudness = np.reshape(record["inputs"], [-1, 40]).max(1)
        assert np.median(loudness[labels == 0]) + 1 < loudness[labels > 0].min()


def test_librispeech_is_fetched_part_by_part(cli, server, tmp_path, monkeypatch):
    (chapter := tmp_path / "source/1/2").mkdir(parents=True)
    (chapter / "1-2.trans.txt").write_text("1-2-0000 RED BLUE \n")
    soundfile.write(chapter / "1-2-0000.flac", helpers.tones(["red", "blue"]), 8000)
    server.body = archive_of({"LibriSpeech/dev-other": tmp_path / "source"})
    monkeypatch.setitem(librispeech._SHA256, "dev-other", hashlib.sha256(server.body).hexdigest())
    shutil.copytree(tmp_path / "source", tmp_path / "librispeech/LibriSpeech/dev-clean")
    options = [f"base_url='{server.url}'", "test=[]", "train=['dev-other']"]
    generate(cli, tmp_path, "librispeech", *(f"Librispeech.{each}" for each in options))
    assert server.requests == ["/dev-other.tar.gz"] and names_in(tmp_path, "train") == ["1-2-0000"]
    assert read_records(tmp_path / "data", "dev")[0]["targets_text"] == [b"RED BLUE"]
    options.append("dev=['dev-claen']")
    message = generate(
        cli, tmp_path, "librispeech", *(f"Librispeech.{x}" for x in options), fails=True
    )
    assert "Did you mean dev-clean" in message


def test_cifar_records_are_planes_of_colour(cli, tmp_path):
    (folder := tmp_path / "cifar10/cifar-10-batches-bin").mkdir(parents=True)
    image = np.random.default_rng(0).integers(0, 256, [32, 32, 3], "B")
    record = bytes([7]) + b"".join(image[..., channel].tobytes() for channel in range(3))
    for name in *(f"data_batch_{n}" for n in range(1, 6)), "test_batch":
        (folder / f"{name}.bin").write_bytes(record * 4)
    assert "train: 18 examples" in "".join(generate(cli, tmp_path, "image_cifar10").err)
    found = read_records(tmp_path / "data", "test")[0]
    assert found["inputs"] == [image.tobytes()] and found["targets_text"] == [b"horse"]
    (folder / "test_batch.bin").write_bytes(record[:-1])
    assert "test_batch.bin is cut short" in generate(cli, tmp_path, "image_cifar10", fails=True)


def test_a_digit_moves_as_its_class_says(cli, tmp_path):
    digits = np.zeros([10, 28, 28])
    digits[:, 11:17, 4:24] = 255
    helpers.write_idx(tmp_path / "mnist/t10k-images-idx3-ubyte.gz", digits)
    sizes = "VideoMovingDigits.train_size=1", "VideoMovingDigits.test_size=150"
    generate(cli, tmp_path, "video_moving_digits", *sizes)
    changes = {}
    for record in read_records(tmp_path / "data", "test"):
        first, *_, last = np.frombuffer(record["inputs"][0], "B").reshape(8, 32, 40) > 128
        # What both frames have is mostly the digit that stands still.
        before, after = np.argwhere(first & ~last), np.argwhere(last & ~first)
        moved = after.mean(0) - before.mean(0) if len(before) and len(after) else [0, 0]
        changes.setdefault(record["targets_text"][0], []).append([*moved, len(after) - len(before)])
    down, across, area = ({k: np.array(x)[:, i] for k, x in changes.items()} for i in range(3))
    assert np.median(down[b"up"]) < -5 and np.median(down[b"down"]) > 5
    assert min(across[b"sideways"]) < -5 and max(across[b"sideways"]) > 5
    assert np.median(area[b"shrinking"]) < -15 and np.median(area[b"growing"]) > 15
    assert np.abs(np.median([down[b"turning"], area[b"turning"]], 1)).max() < 5


@pytest.mark.parametrize(
    ("problem", "counts"),
    [("speech_fsdd", [2400, 300, 300]), ("image_cifar10", [900, 100, 200])],
)
def test_the_real_sets(cli, shared, tmp_path, problem, counts):
    name = problem.split("_")[1]
    (tmp_path / name).mkdir()
    for path in (shared / "data" / name).iterdir():
        shutil.copyfile(path, tmp_path / name / path.name)
    generate(cli, tmp_path, problem)
    splits = json.loads((tmp_path / f"data/{problem}.manifest.json").read_text())["splits"]
    assert [splits[split]["examples"] for split in ("train", "eval", "test")] == counts
