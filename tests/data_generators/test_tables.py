import ast
import csv
import gzip
import io
import json
import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from t2t import UserError
from t2t.data_generators.tables import TableOptions, read_pairs
from tests.helpers import CASES

PAIRS = [
    ("Hello, world", "Hallo; Welt"),
    ('She said "no"', '"Nein", sagte sie'),
    ("=1+1 | 007", "größer als\u2028null"),
    ("a\\tb 'c'", "null und NA"),
]
HEADER = [("source", "target")]


def saved(rows, delimiter=",", **options):
    file = io.StringIO()
    csv.writer(file, delimiter=delimiter, **options).writerows(rows)
    return file.getvalue()


def raw_tsv(rows):
    return "".join("\t".join(row) + "\n" for row in rows)


@pytest.fixture
def read(tmp_path):
    def read(name, content, **options):
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return list(read_pairs(tmp_path / name, TableOptions(**options)))

    return read


FORMS = {
    "plain.csv": saved(HEADER + PAIRS),
    "headless.csv": saved(PAIRS),
    "semicolons.CSV": saved(HEADER + PAIRS, ";").encode("utf-8-sig"),
    "all_quoted.csv": saved(HEADER + PAIRS, quoting=csv.QUOTE_ALL),
    "declared.csv": "sep=;\r\n" + saved(PAIRS, ";"),
    "header_case.csv": saved([(" Source Text ", "TARGET"), *PAIRS]),
    "title.csv": saved([("My corpus, v2",), (), ("Exported today", ""), *HEADER, *PAIRS], ";"),
    "empty_rows.csv": saved([*HEADER, ("", ""), *PAIRS[:2], (), *PAIRS[2:], ("", "")]),
    "empty_columns.csv": saved([(*row, "", "") for row in HEADER + PAIRS]),
    "reordered.csv": saved([("id", "targets", "inputs"), *((7, b, a) for a, b in PAIRS)]),
    "joined.csv": saved(HEADER + PAIRS[:2] + HEADER + PAIRS[2:]),
    "qualified.csv": saved([("Target (DE)", "Source language"), *((b, a) for a, b in PAIRS)]),
    "tabs.csv": saved(HEADER + PAIRS, "\t"),
    "raw.tsv": raw_tsv(PAIRS),
    "raw_header.tsv.gz": gzip.compress(raw_tsv(HEADER + PAIRS).encode()),
    "spreadsheet.tsv": saved(PAIRS, "\t"),
    "unicode_text.txt": saved(HEADER + PAIRS, "\t").encode("utf-16"),
    "plain.jsonl": "".join(json.dumps({"inputs": a, "targets": b}) + "\n" for a, b in PAIRS),
    "loose.txt": "\r\n\r\n".join(
        json.dumps({"id": 1, "Target": b, "SRC": a}, ensure_ascii=False) for a, b in PAIRS
    ),
    "arrays.jsonl": "\n".join(map(json.dumps, PAIRS)),
}


@pytest.mark.parametrize("name", FORMS)
def test_every_form_gives_the_same_pairs(read, name):
    assert read(name, FORMS[name]) == PAIRS


cells = st.text('ab ,;"\n\t|', min_size=1).map(lambda text: f"x {text}y")


@given(st.lists(st.tuples(cells, cells), min_size=1, max_size=5), st.sampled_from(",;|\t"))
def test_whatever_the_csv_module_writes_is_read_back(tmp_path_factory, pairs, delimiter):
    path = tmp_path_factory.mktemp("csv") / "pairs.csv"
    path.write_bytes(saved(HEADER + pairs, delimiter).encode())
    assert list(read_pairs(path, TableOptions(quoted=True))) == pairs


def test_options_name_the_columns(read):
    table = saved([("de", "id", "EN"), *((b, 1, a) for a, b in PAIRS)])
    assert read("a.csv", table, columns=("en", "de")) == PAIRS
    assert read("a.csv", table, columns=(2, 0)) == [("EN", "de"), *PAIRS]
    nested = "\n".join(json.dumps({"translation": {"en": a, "de": b}}) for a, b in PAIRS)
    assert read("a.jsonl", nested, columns=("translation.en", "translation.de")) == PAIRS


def test_a_choice_among_more_columns_is_reported(read, caplog):
    assert read("a.jsonl", '{"instruction": "a", "input": "b", "output": "c"}') == [("b", "c")]
    assert "taking 'input' as the source and 'output' as the target, and ignoring" in caplog.text


@pytest.mark.parametrize("name", ["instructions.jsonl", "question_pairs.tsv"])
def test_an_unused_column_of_running_text_is_a_doubt(name):
    with pytest.raises(UserError, match="holds running text too") as error:
        list(read_pairs(CASES / name))
    columns = ast.literal_eval(re.search(r"columns to (.*)\.$", str(error.value))[1])
    assert len(list(read_pairs(CASES / name, TableOptions(columns)))) == 12


def test_other_columns_of_names_times_or_one_text_are_no_doubt(read):
    others = [("Ann Lee", f"Mon Apr 06 22:19:4{n} PDT", "Free for any use.") for n in range(4)]
    rows = [(*pair, *more) for pair, more in zip(PAIRS, others, strict=True)]
    assert read("a.csv", saved([("source", "target", "by", "at", "terms"), *rows])) == PAIRS


def test_quoted_cells_stay_as_they_are(read):
    assert list(read_pairs(CASES / "inch_mark.csv"))[1] == ("line one  \nline two", "b")
    assert read("a.csv", 'source,target\n a , "  b "  \n') == [("a", "  b ")]


def test_usual_names_below_other_rows_are_a_doubt(read):
    path = CASES / "header_words_in_row_4.tsv"
    with pytest.raises(UserError, match=r"line 4: .* may be a header or an example"):
        list(read_pairs(path))
    assert len(list(read_pairs(path, TableOptions((0, 1))))) == 5
    assert read("a.csv", saved([("Export", "March"), ("", ""), *HEADER, *PAIRS])) == PAIRS


def test_a_cr_inside_a_cell_stays_there(read):
    assert read("a.csv", "source,target\na\rb,c\n") == [("a\rb", "c")]


def test_quotes_in_a_raw_tsv_are_text(read, caplog):
    pairs = [('"Go on', '"Weiter'), ("he said", "sagte er"), ('now" he said', 'jetzt" sagte er')]
    assert read("a.tsv", raw_tsv(pairs)) == pairs
    pairs = [('"Go on."', "Mach weiter."), ("he said", "sagte er")]
    assert read("a.tsv", raw_tsv(pairs)) == pairs
    assert "line 1: a whole cell is in quotes" in caplog.text
    assert read("a.tsv", raw_tsv(pairs), quoted=True)[0] == ("Go on.", "Mach weiter.")


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        (
            "a.csv",
            saved([("English", "German"), *PAIRS]),
            "line 1: .* may be a header or an example",
        ),
        ("a.csv", "English sentence,German sentence\nyes,ja\n", "line 1: .* may be a header"),
        ("a.csv", "Export, March 2024\nEnglish,German\nyes,ja\n", "line 2: .* may be a header"),
        ("a.csv", "a b,c;d e\nf g,h;i j\n", "both ',' and ';' split its rows"),
        ("a.csv", "source,target\na,b\nc,d,e\n", "line 3: expected 2 cells .* found 3"),
        ("a.csv", 'source,target\na,b\nc,"d\ne,f\n', "line 3: a quoted cell is not closed"),
        ("a.csv", "id,en,de\n1,a,b\n", "line 1: cannot tell the source and the target"),
        ("a.csv", "source,source,target\na,b,c\n", "line 1: cannot tell the source and the target"),
        ("a.tsv", "My corpus\na b\tc d\n", "line 1: cannot tell the source and the target"),
        ("a.tsv", "a b\tc d\ne\tf\tg\n", "line 2: expected 2 cells"),
        ("a.tsv", "a b\tc d\nno tab\n", "line 2: expected 2 cells"),
        ("a.tsv", 'a b\t"c\nd"\te f\n', "line 2: quotes here could be text"),
        ("a.en", "One, two\nThree, four\n", "no header and no tabs"),
        (
            "a.jsonl",
            '{"inputs": "a", "targets": "b"}\n{"inputs": "a"',
            "line 2: JSON Lines has one whole",
        ),
        ("a.jsonl", '{"en": "a", "de": "b"}', r"line 1: .* keys \['en', 'de'\]"),
        ("a.jsonl", '{"inputs": "a", "targets": 3}', "line 1: 3 is not text"),
        ("a.jsonl", '{"inputs": "a", "targets": "\\ud800"}', "line 1: .* is not text"),
        ("a.jsonl", '{"inputs": "a", "inputs": "b", "targets": "c"}', "occurs twice"),
        ("a.jsonl", "[" * 100_000, "line 1: JSON Lines has one whole"),
        (
            "a.json",
            '[{"inputs": "a", "targets": "b"}]',
            "line 1: each line must be one JSON object",
        ),
    ],
    ids=lambda value: value[:20],
)
def test_doubts_are_named(read, name, content, message):
    with pytest.raises(UserError, match=message):
        read(name, content)


@pytest.mark.parametrize("columns", ["en", ("a",), (0, 0), (0, "b"), (-1, 0)])
def test_bad_columns(columns):
    with pytest.raises(UserError, match="two names or two positions"):
        TableOptions(columns)
