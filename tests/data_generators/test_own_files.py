"""Classification and language modelling on users' files. Pairs are in test_problems.py."""

import json

import numpy as np
import pytest

import t2t
from t2t.data_generators.reading.corpus import Corpus
from tests.helpers import CASES, COLOURS, NO_DROPOUT, TINY, read_records, toy_pairs


def flags(kind, folder, name, contents, **options):
    (folder / name).write_text(contents, "utf-8")
    options = {"train": str(folder / name), "vocab_type": "tokens", **options}
    bindings = [f"--gin_param=Text2{kind}Files.{k} = {v!r}" for k, v in options.items()]
    return [f"--problem=text2{kind.lower()}_files", f"--data_dir={folder / 'data'}", *bindings]


def labelled(folder):
    features = Corpus(folder / "data", "text2class_files").features
    records = read_records(folder / "data", "train") + read_records(folder / "data", "dev")
    return sorted(
        tuple(f.vocabulary.decode(x[name]) for name, f in features.items()) for x in records
    )


@pytest.mark.parametrize(
    ("name", "contents"),
    [
        ("a.csv", "Target;Sentence\n1;a b\n0;a\n1;b\n;b b\n"),
        ("a.tsv", "a b\t1\na\t0\nb\t 1\n"),
        (
            "a.jsonl",
            '{"text": "a b", "label": 1}\n{"text": "a", "label": 0.0}\n{"text": "b", "label": "1"}',
        ),
    ],
)
def test_labelled_tables(cli, tmp_path, name, contents):
    cli("datagen", *flags("Class", tmp_path, name, contents))
    assert labelled(tmp_path) == [("a", "0"), ("a b", "1"), ("b", "1")]


def test_doubtful_labels(cli, tmp_path):
    swapped = "".join(f"{i % 2}\tnumber {i}\n" for i in range(30))
    assert "columns to (1, 0)" in cli.fails("datagen", *flags("Class", tmp_path, "a.tsv", swapped))
    cli("datagen", *flags("Class", tmp_path, "a.tsv", swapped, columns=(1, 0)))
    assert "1 label(s)" in cli.fails("datagen", *flags("Class", tmp_path, "a.tsv", "a\tx\nb\tx\n"))
    rows = "a\tgood\nb\tGood\nc\tbad\n"
    assert "look alike" in cli("datagen", *flags("Class", tmp_path, "a.tsv", rows)).err
    (tmp_path / "dev.tsv").write_text("a\tbadd\n")
    message = cli.fails(
        "datagen", *flags("Class", tmp_path, "a.tsv", rows, dev=f"{tmp_path}/dev.tsv")
    )
    assert "dev sample 1: Unknown class label 'badd'" in message
    rows = "Review Text,Star Rating\n" + "a b,1\na,0\nb,1.0\n" * 5
    err = cli("datagen", *flags("Class", tmp_path, "a.csv", rows)).err
    assert "only once: ['Star Rating']" in err and "apart: [['1', '1.0']]" in err


def test_a_classifier_is_trained_and_prints_labels(cli, tmp_path):
    rows = "".join(f"{a}\t{'has red' if 'red' in a else 'none'}\n" for a, _ in toy_pairs(400))
    run = f"--output_dir={tmp_path / 'run'}"
    cli(
        "trainer",
        *flags("Class", tmp_path, "a.tsv", rows),
        *(run, "--generate_data", "--model=transformer_encoder", "--train_steps=100"),
        f"--hparams={TINY}",
    )
    assert cli("decoder", run, stdin=b"blue red grey\n\nblue green\n").lines == [
        "has red",
        "",
        "none",
    ]
    scores = t2t.load(tmp_path / "run").score(["red", "red"], ["has red", "none"])
    assert np.exp(scores).sum() == pytest.approx(1, abs=1e-5)


def test_a_classifier_cuts_long_texts_and_shows_every_class(cli, tmp_path):
    names = list(COLOURS)[:6]
    rows = "".join(f"{x} {'and ' * (n + 9 * (x == 'red'))}\t{x}\n" for x in names for n in range(5))
    run, sizes = f"--output_dir={tmp_path / 'run'}", f"--hparams={TINY},max_length=8"
    model = "--model=transformer_encoder", "--train_steps=60", "--local_eval_frequency=0"
    cli("trainer", *flags("Class", tmp_path, "a.tsv", rows), run, sizes, *model, "--generate_data")
    every = "--decode_hparams=return_beams=true,write_beam_scores=true"
    start = "red" + " and" * 7
    long, cut = cli("decoder", run, every, stdin=f"{start}{' blue' * 3000}\n{start}".encode()).lines
    fields = long.split("\t")
    assert long == cut and fields[0] == "red" and sorted(fields[::2]) == sorted(names)
    assert sum(map(float, fields[1::2])) == pytest.approx(1, abs=1e-4)
    assert len(cli("decoder", run, f"--decode_from_file={CASES}/new_reviews.csv").lines) == 3


@pytest.mark.parametrize(
    ("unit", "expected"),
    [("line", ["ab", "b", "ba"]), ("paragraph", ["ab\n b", "ba"]), ("file", ["ab\n b\n \nba\n"])],
)
def test_what_one_text_is(cli, tmp_path, unit, expected):
    options = {
        "unit": unit,
        "vocab_type": "bytes",
        "packed_length": None,
        "dev": f"{tmp_path}/a.txt",
    }
    cli("datagen", *flags("Self", tmp_path, "a.txt", "ab\n b\n \nba", **options))
    found = [
        bytes(i - 2 for i in x["targets"][:-1]).decode()
        for x in read_records(tmp_path / "data", "train")
    ]
    assert sorted(found) == expected


def test_a_packed_language_model_is_trained_and_continues_prompts(cli, tmp_path):
    verse = "red\\green\nblue"
    run, contents = f"--output_dir={tmp_path / 'run'}", f"{verse}\n\n" * 120
    cli(
        "trainer",
        *flags(
            "Self",
            tmp_path,
            "a.txt",
            contents,
            unit="paragraph",
            vocab_type="character",
            packed_length=40,
        ),
        *(run, "--generate_data", "--train_steps=100", f"--hparams={TINY},{NO_DROPOUT}"),
    )
    assert {len(x["targets"]) for x in read_records(tmp_path / "data", "dev")} == {30}
    sampling = "--decode_hparams=top_k=1"
    assert cli("decoder", run, sampling, stdin=b"re\n").lines == ["d\\green blue"]
    escaped = cli("decoder", run, sampling, "--escape_newlines", stdin=b"re\nred\\\\green\\nb\n")
    assert escaped.lines == [r"d\\green\nblue", "lue"]
    [score] = t2t.load(tmp_path / "run").score([verse])
    evaluated = json.loads(cli("eval", run).out)["log_perplexity"]
    assert evaluated == pytest.approx(-score / 15, abs=1e-4)


@pytest.mark.parametrize("unit", ["file", "paragraph"])
def test_the_end_of_running_text_is_held_out(cli, tmp_path, unit):
    (tmp_path / "b.txt").write_text("long line\n" * 999 + "the end\n")
    paths = [f"{tmp_path}/{name}.txt" for name in "ab"]
    options = {"unit": unit, "vocab_type": "bytes", "train": paths, "packed_length": 1000}
    cli("datagen", *flags("Self", tmp_path, "a.txt", "short\n", **options))
    [dev] = (x["targets_text"][0].decode() for x in read_records(tmp_path / "data", "dev"))
    assert dev.strip() == "long line\n" * 19 + "the end"
    trained = sum(i > 1 for x in read_records(tmp_path / "data", "train") for i in x["targets"])
    assert trained == 9805 + (unit == "file")


def test_packed_rows_can_be_cut_but_not_left_out(cli, tmp_path):
    data = flags("Self", tmp_path, "a.txt", "a b c\n" * 30, packed_length=20)
    run = "--generate_data", f"--output_dir={tmp_path / 'run'}", f"--hparams={TINY},max_length=10"
    assert "lower the problem's packed_length" in cli.fails("trainer", *data, *run)
    short = "--hparams=max_target_seq_length=10", "--train_steps=1", "--local_eval_frequency=0"
    assert "are cut off" in cli("trainer", *data, *run, *short).err


def test_bad_options(cli, tmp_path):
    text = " ".join(COLOURS)
    for options, message in [
        ({"packed_length": 1}, "packed_length must be from 2"),
        ({"unit": "lines"}, "Did you mean line"),
        ({"dev": 5}, "a list of files"),
    ]:
        assert message in cli.fails("datagen", *flags("Self", tmp_path, "a.txt", text, **options))
