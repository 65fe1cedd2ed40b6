import gzip
import json
import re
import shutil
import tarfile

import numpy as np
import pytest

from t2t.data_generators.reading.corpus import Corpus
from t2t.data_generators.vocabularies import sentences
from tests import helpers
from tests.helpers import read_records


def flags(problem, folder, **options):
    name = "".join(map(str.capitalize, problem.split("_")))
    bindings = [f"--gin_param={name}.{key} = {value!r}" for key, value in options.items()]
    return [f"--problem={problem}", f"--data_dir={folder}/data", f"--tmp_dir={folder}", *bindings]


def texts(folder, problem, split):
    features = Corpus(folder / "data", problem).features
    return [
        tuple(features[name].vocabulary.decode(each[name]) for name in ("inputs", "targets"))
        for each in read_records(folder / "data", split)
    ]


def backwards_sum(text):
    return str(sum(int(number[::-1]) for number in text.split("+")))[::-1]


@pytest.mark.parametrize(
    ("name", "solve"), [("copy", str), ("reverse", lambda x: x[::-1]), ("addition", backwards_sum)]
)
def test_algorithmic_tasks(cli, tmp_path, name, solve):
    problem = f"algorithmic_{name}"
    sizes = {"train_size": 300, "dev_size": 20, "test_size": 10}
    cli("datagen", *flags(problem, tmp_path, train_length=8, test_length=30, **sizes))
    shortest = 3 if name == "addition" else 1
    for split, lengths in ("train", range(shortest, 9)), ("dev", [8]), ("test", [30]):
        pairs = texts(tmp_path, problem, split)
        assert len(pairs) == sizes[f"{split}_size"]
        assert {len(source) for source, _ in pairs} == set(lengths)
        assert all(target == solve(source) for source, target in pairs)
    assert "test_length must be from" in cli.fails(
        "datagen", *flags(problem, tmp_path, test_length=0)
    )


def test_sentences_are_cut_at_marks_and_line_breaks():
    found = sentences.split(" It costs 3.50 here.  Why? No mark\n\nGo !\n")
    assert found == ["It costs 3.50 here .", "Why ?", "No mark", "Go !"]


def test_a_babi_example_is_the_facts_so_far_and_one_question(cli, tmp_path):
    folder = helpers.write_babi(tmp_path)
    with tarfile.open(tmp_path / "babi/tasks_1-20_v1-2.tar.gz", "w:gz") as archive:
        archive.add(folder, "tasks_1-20_v1-2/en-10k")
    shutil.rmtree(folder.parent)
    assert "Where is" in cli("datagen", *flags("babi_qa", tmp_path, task=2), "--describe").out
    train, dev, test = (texts(tmp_path, "babi_qa", split) for split in ("train", "dev", "test"))
    assert [len(train), len(dev), len(test)] == [36, 4, 40]
    assert ("Mary went to the red room . John0 moved to green . Where is John0 ?", "green") in train
    assert not any(re.search("John1[89]", story) for story, _ in train)
    feature = Corpus(tmp_path / "data", "babi_qa").features["inputs"]
    rows = sentences.encode("Where is Mary? " + "to " * 9, feature)
    assert [row.index(1) for row in rows] == [4, 7, 2] and np.shape(rows) == (3, 8)

    assert "from 1 to 20" in cli.fails("datagen", *flags("babi_qa", tmp_path, task=21))
    assert "qa3_*_train.txt" in cli.fails("datagen", *flags("babi_qa", tmp_path, task=3))
    next(helpers.write_babi(tmp_path, 4).glob("*train*")).write_text("1 Fine.\nNot fine.\n")
    assert "line 2: not a numbered" in cli.fails("datagen", *flags("babi_qa", tmp_path, task=4))


def test_mnist_keeps_pixels_labels_and_splits(cli, tmp_path):
    parts = helpers.write_mnist(tmp_path / "mnist")
    cli("datagen", *flags("image_mnist", tmp_path))
    for split, part, rows in (
        ("train", "train", np.s_[:44]),
        ("dev", "train", np.s_[44:]),
        ("test", "t10k", np.s_[:]),
    ):
        found = [(x["inputs"], x["targets"]) for x in read_records(tmp_path / "data", split)]
        images, labels = (each[rows] for each in parts[part])
        assert sorted(found) == sorted(
            ([a.tobytes()], [b]) for a, b in zip(images, labels, strict=True)
        )


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda data: b"<html>", "Not a gzipped file"),
        (lambda data: data[:-20], "ended before"),
        (lambda data: gzip.compress(gzip.decompress(data)[:-1]), "does not hold the 48 items"),
        (lambda data: gzip.compress(b"\0\0\x08\x01" + bytes(99)), "does not describe bytes"),
        (lambda data: gzip.compress(b"\0\0\x08\x03\x7f" + gzip.decompress(data)[5:]), "the limit"),
    ],
)
def test_damaged_idx_files_are_named(cli, tmp_path, damage, message):
    helpers.write_mnist(tmp_path / "mnist")
    path = tmp_path / "mnist/train-images-idx3-ubyte.gz"
    path.write_bytes(damage(path.read_bytes()))
    found = cli.fails("datagen", *flags("image_mnist", tmp_path))
    assert str(path) in found and message in found


@pytest.mark.parametrize(
    ("problem", "name", "options", "counts"),
    [
        ("babi_qa", "babi", {"task": 8, "size": "1k"}, [900, 100, 1000]),
        ("sentiment_sst2", "sst2", {"vocab_type": "tokens"}, [6920, 872, 1821]),
    ],
)
def test_the_real_sets_have_their_published_sizes(
    cli, shared, tmp_path, problem, name, options, counts
):
    shutil.copytree(shared / "data" / name, tmp_path / name, copy_function=shutil.copyfile)
    (tmp_path / name).chmod(0o755)
    cli("datagen", *flags(problem, tmp_path, **options))
    assert [len(read_records(tmp_path / "data", x)) for x in ("train", "dev", "test")] == counts


def test_the_last_tenth_of_shakespeare_is_dev(cli, tmp_path):
    problem, text = "languagemodel_shakespeare_characters", "to be\n\nor\n" * 9 + "or not be\n"
    (tmp_path / "tinyshakespeare").mkdir()
    (tmp_path / "tinyshakespeare/input.txt").write_text(text.replace("not", "bot"))
    cli("datagen", *flags(problem, tmp_path, packed_length=45))
    manifest = json.loads((tmp_path / f"data/{problem}.manifest.json").read_text())
    assert manifest["splits"]["train"]["tokens"]["targets"] == 91
    assert read_records(tmp_path / "data", "dev")[0]["targets_text"] == [b"or bot be\n"]
