"""Tables as people have them: each trains on its whole task, and is decoded back to a table."""

import csv
import json
import unicodedata

import pytest

import t2t
from t2t import UserError
from t2t.data_generators.tables import TableOptions, read_pairs
from t2t.inference import paragraphs
from tests import helpers
from tests.helpers import CASES, quick_run

CLASSES = "text2class_files"
# The problem, its options, and how far the outputs may be from the last column.
WHOLE = {
    "instructions.jsonl": ("text2text_files", {"input_template": "{instruction}\n{input}"}, None),
    "question_pairs.tsv": (CLASSES, {"columns": ("question", "passage", "label")}, None),
    "several_labels.csv": (CLASSES, {"task": "multi"}, None),
    "scores.csv": (CLASSES, {"task": "regression"}, 0.3),
    "excel_ansi.csv": (CLASSES, {"encoding": "cp1252"}, None),
}


def rows_in(path, encoding="utf-8-sig"):
    text = path.read_text(encoding)
    if path.suffix == ".jsonl":
        return [list(json.loads(line).values()) for line in text.splitlines()]
    delimiter = max(",;\t", key=text.partition("\n")[0].count)
    return list(csv.reader(text.splitlines(keepends=True), delimiter=delimiter))[1:]


@pytest.mark.parametrize("name", WHOLE)
def test_a_table_trains_on_its_whole_task_and_comes_back_row_for_row(cli, tmp_path, name):
    (problem, options, tolerance), table = WHOLE[name], CASES / name
    if "encoding" not in options:
        with pytest.raises(UserError, match=rf"Text2\w+Files\.{min(options)} to "):
            quick_run(tmp_path / "doubt", train=table, problem=problem)
    run, out, encoding = tmp_path / "run", tmp_path / name, options.get("encoding", "utf-8")
    model = {"model": "transformer_encoder"} if name == "question_pairs.tsv" else {}
    given = {"train": table, "dev": table, "problem": problem, "options": options, **model}
    quick_run(run, 200, f"{helpers.NO_DROPOUT},min_length_bucket=32,batch_size=1024", **given)
    files = f"--decode_from_file={table}", f"--decode_to_file={out}", f"--encoding={encoding}"
    cli("decoder", f"--output_dir={run}", "--format=table", *files)
    before, after = rows_in(table, encoding), rows_in(out)
    assert [row[:-1] for row in after] == before
    for *_, wanted, found in after:
        if tolerance:
            assert float(found) == pytest.approx(float(wanted), abs=tolerance)
        else:
            assert sorted(found.split(", ")) == sorted(wanted.split(", "))
    new = t2t.evaluate(run, data=table, encoding=encoding, verbosity="error")
    assert new["examples"] == len(before) and new.get("accuracy", new.get("pearson")) > 0.98


@pytest.fixture(scope="module")
def parts(tmp_path_factory):
    run = tmp_path_factory.mktemp("parts")
    tables = [CASES / "part_a.tsv", CASES / "part_b.tsv"]
    quick_run(run, 100, helpers.NO_DROPOUT, train=tables, dev=tables)
    return f"--output_dir={run}", "--format=table"


def test_a_table_keeps_its_form_and_its_text_stays_text(cli, parts, tmp_path):
    found = cli("decoder", *parts, f"--decode_from_file={CASES / 'part_b.tsv'}").lines
    assert found == ["four\tvier\tvier", "five\tfünf\tfünf", "six\tsechs\tsechs"]
    assert cli("decoder", *parts, stdin=b"one\n\n=2\n").lines[:3] == [
        "input\toutput",
        "one\teins",
        "\t",
    ]

    out, reviews = tmp_path / "out.csv", CASES / "new_reviews.csv"
    cli(
        "decoder",
        *parts,
        f"--decode_from_file={reviews}",
        f"--decode_to_file={out}",
        "--columns=review",
    )
    assert out.read_bytes().startswith("\ufeffID;Review;output\n".encode())
    assert [row[:2] for row in rows_in(out)] == rows_in(reviews)

    cells = ["=1+1", "@SUM(A1)", "+a", "-2.5", " =x", 'a "b", c', "-"]
    with (table := tmp_path / "in.csv").open("w", newline="") as file:
        rows = [
            ["A title"],
            [],
            ["source", "output", "=note"],
            *(["two", "", x] for x in cells),
            [],
        ]
        csv.writer(file, quoting=csv.QUOTE_ALL).writerows(rows)
    flags = *parts, f"--decode_from_file={table}", "--columns=source"
    cli("decoder", *flags, f"--decode_to_file={out}")
    assert out.read_text().startswith("source,output,'=note,output_2\n")
    safe = ["'=1+1", "'@SUM(A1)", "'+a", "-2.5", "' =x", 'a "b", c', "-"]
    assert rows_in(out) == [["two", "", cell, "zwei"] for cell in safe]
    cli("decoder", *flags, f"--decode_to_file={tmp_path / 'out.jsonl'}")
    assert rows_in(tmp_path / "out.jsonl") == [["two", "", cell, "zwei"] for cell in cells]

    (table := tmp_path / "in.jsonl").write_text('{"id": [1], "source": "one", "target": "eins"}\n')
    [line] = cli("decoder", *parts, f"--score_file={table}").lines
    assert json.loads(line)["id"] == [1] and -1 < float(json.loads(line)["score"]) < 0


def test_a_template_takes_columns_by_name_and_runs_nothing(tmp_path):
    (path := tmp_path / "a.csv").write_text("Sheet\nTitle;Body.Text;Answer\na;{b};c\n;d;e\n;;f\n")
    options = TableOptions(template="{title} {{x}}: {body.text}")
    assert list(read_pairs(path, options)) == [("a {x}: {b}", "c"), ("{x}: d", "e"), ("", "f")]
    for template, message in (
        ("{title.__class__}", "name 'title.__class__', unlike"),
        ("{title!r}", "must name columns in braces"),
        ("{title", "must name columns in braces"),
        ("{answer}", "cannot tell the target"),
    ):
        with pytest.raises(UserError, match=message):
            list(read_pairs(path, TableOptions(template=template)))
    named = TableOptions(["title"], template="{answer}")
    assert next(read_pairs(path, named)) == ("c", "a")


def test_a_table_that_lacks_the_templates_columns_is_refused(cli, tmp_path):
    problem, options, _ = WHOLE["instructions.jsonl"]
    quick_run(tmp_path, train=CASES / "instructions.jsonl", problem=problem, options=options)
    (table := tmp_path / "new.csv").write_text("input\na b\n")
    message = cli.fails("decoder", f"--output_dir={tmp_path}", f"--decode_from_file={table}")
    assert "['instruction', 'input']" in message and "--columns" in message


def test_cleaning_leaves_dev_whole_and_the_run_remembers_the_unicode_form(tmp_path, cli):
    apart = unicodedata.normalize("NFD", "grün")
    rows = [("grün", "a"), (apart, "a"), ("grün", "b"), ("x", "a b c d"), ("一二三", "a b")]
    options = {"remove_duplicates": True, "max_length_ratio": 3, "unicode_normalization": "nfc"}
    options["vocab_type"] = "tokens"
    model = quick_run(tmp_path, train=rows, dev=rows, options=options)
    decode = model.vocabulary.decode
    stored = helpers.read_records(tmp_path / "data", "train")
    kept = sorted((decode(x["inputs"]), decode(x["targets"])) for x in stored)
    assert kept == [("grün", "a"), ("grün", "b"), ("一二三", "a b")]
    assert len(helpers.read_records(tmp_path / "data", "dev")) == 5
    first, second = model.predict(["grün", apart], max_length=2)
    assert first == second and model.vocabulary.unknown_id not in first["input_ids"]
    assert len({*model.score(["x", "x"], ["grün", apart])}) == 1


@pytest.mark.parametrize(
    "marked",
    [
        "  Hello there.|  How are you?|\n\nFine!\n",
        'Dr. Who met J. R. Smith, e.g. at 3.5 km.| He left...| "Why?" she asked.| (No.)| Yes',
        "1. Open it.|\r\n2. Am 3. Mai kam er.| Es war 1999.| Dann ging er.",
        "a man runs .| a dog sits .",
        "你好。|他说：“走吧！”|好",
        "A title|\nwith no mark ",
    ],
)
def test_sentences_and_their_gaps_join_to_the_text(marked):
    sentences, gaps = paragraphs.split(text := marked.replace("|", ""))
    assert sentences == [each.strip() for each in marked.split("|")]
    assert "".join(a + b for a, b in zip(gaps, [*sentences, ""], strict=True)) == text


def test_a_paragraph_is_decoded_sentence_by_sentence(cli, trained):
    model, lines = t2t.load(trained), ["red blue .", "green", "black white grey .", "red"]
    text, how = " {}  {}\n\n{}\t{}\n", {"split_sentences": True, "max_input_size": 5}
    expected = text.format(*model.decode(lines))
    assert model.decode([text.format(*lines), " ", "red"], **how) == [expected, "", "rot"]
    assert "".join(model.stream(text.format(*lines), **how)) == expected
    [whole], alone = model.predict([text.format(*lines)], **how), model.predict(lines)
    assert whole["log_probs"] == pytest.approx([x for y in alone for x in y["log_probs"]], abs=1e-4)
    with pytest.raises(UserError, match="longer than 4 words"):
        model.decode(["red .\n" + "red " * 5], **how)
    flags = f"--output_dir={trained}", "--decode_hparams=split_sentences=true", "--escape_newlines"
    assert cli("decoder", *flags, stdin=b"red\\n\\ngreen\n").lines == ["rot\\n\\ngrün"]
