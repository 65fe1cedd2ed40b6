import pytest

from t2t.data_generators.writing.held_out import HeldOut, place_of
from tests import helpers
from tests.data_generators.test_generation import texts

PAIRS = [(f"source {n}", f"target {n}") for n in range(1500)]


def splits(cli, folder, pairs):
    cli("datagen", *helpers.files_flags(folder, pairs, vocab_type="bytes"))
    return [set(texts(helpers.read_records(folder / "data", x))) for x in ("train", "dev")]


def test_copies_stay_together_and_new_rows_move_none(cli, tmp_path):
    train, dev = splits(cli, tmp_path, PAIRS)
    assert train | dev == set(PAIRS) and 15 < len(dev) < 50
    more = [("new", "neu"), *PAIRS[::-1], *((a.upper(), "another") for a, _ in PAIRS)]
    train, now = splits(cli, tmp_path, more)
    assert now & set(PAIRS) == dev
    assert not {a.lower() for a, _ in train} & {a.lower() for a, _ in now}


def test_dev_and_test_inputs_that_are_also_in_train_are_counted(cli, tmp_path):
    dev = helpers.write_tsv(tmp_path / "dev.tsv", [*PAIRS[:3], ("source 3", "x"), ("new", "neu")])
    test = helpers.write_tsv(tmp_path / "test.tsv", [("other", "target 1")])
    err = cli("datagen", *helpers.files_flags(tmp_path, PAIRS, dev=str(dev), test=str(test))).err
    assert "4 of 5 dev inputs are also in train" in err and err.count("also in train") == 2


@pytest.mark.parametrize(
    ("inputs", "shares", "most", "expected"),
    [
        ("a", {"eval": 0.02}, 0, [1, 0, 0]),
        ("ab", {"eval": 0.02, "test": 0.02}, 0, [1, 1, 0]),
        ("abc", {"eval": 0.5, "test": 0.5}, 0, [1, 1, 1]),
        ("a" * 50 + "b" * 50 + "c", {"eval": 0.02}, 0, [100, 1, 0]),
        ("ab" * 50, {"eval": 0.1}, 0, [90, 10, 0]),
        (range(5000), {"eval": 0.5}, 100, [4900, 100, 0]),
        (range(5000), {"eval": 0.1, "test": 0.2}, 0, pytest.approx([3500, 500, 1000], rel=0.1)),
    ],
)
def test_the_sizes_of_the_splits(inputs, shares, most, expected):
    places = [*map(place_of, inputs)]
    found = [*map(HeldOut(places, shares, most).split_of, range(len(places)), places)]
    assert [found.count(split) for split in ("train", "eval", "test")] == expected
