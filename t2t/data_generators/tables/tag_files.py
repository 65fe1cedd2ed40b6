"""Sentences with a tag for each word, from a CoNLL or a JSON Lines file."""

import itertools
import json
import re
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from t2t.data_generators.tables import JSON_SUFFIXES
from t2t.data_generators.tables.cells import read_rows
from t2t.data_generators.tables.columns import are_positions, plain
from t2t.data_generators.tables.table_file import TableFile
from t2t.errors import UserError, excerpt

SUFFIXES = (".conll", ".conllu", ".iob", ".iob2", ".bio")

_WORDS = ("tokens", "words", "token", "word", "form")
_TAGS = ("tags", "ner_tags", "labels", "ner", "tag", "label")
_LONGEST_SENTENCE = 2**16
_IN_SPAN = re.compile(r"([BIESLU])(-.+)")
_QUOTED = re.compile(r'"([^"]|"")*"(\t"([^"]|"")*")+\s*')
_AS_BIO = str.maketrans("ESLU", "IBIB")


class Sentence(NamedTuple):
    line: int
    words: list[str]
    tags: list[str]
    json: str = ""  # Its line, if that is JSON.


def read(table: TableFile) -> Iterator[Sentence]:
    """Tags that mark ends or single words become B- and I-. With only side 0, there are none."""
    sentences = _from_json(table) if _is_json(table) else _from_columns(table)
    return (each._replace(tags=[_as_bio(tag) for tag in each.tags]) for each in sentences)


def holds_sentences(table: TableFile) -> bool:
    """Whether its name or its keys say so."""
    has_words = re.search(rf'"({"|".join(_WORDS)})"\s*:\s*\[', _first_line(table), re.IGNORECASE)
    return table.suffix in SUFFIXES or (_is_json(table) and bool(has_words))


def _first_line(table: TableFile) -> str:
    return next(filter(None, map(str.strip, table.lines())), "")


def _is_json(table: TableFile) -> bool:
    return table.suffix in JSON_SUFFIXES or _first_line(table).startswith('{"')


def _as_bio(tag: str) -> str:
    match = _IN_SPAN.fullmatch(tag)
    return match[1].translate(_AS_BIO) + match[2] if match else tag


def _place(names: Sequence[str], table: TableFile, side: int) -> int | None:
    wanted = [plain(str(table.columns[side]))] if table.columns else (_WORDS, _TAGS)[side]
    found = [plain(name) for name in names]
    return next((found.index(name) for name in wanted if name in found), None)


def _from_json(table: TableFile) -> Iterator[Sentence]:
    for number, line in (each for each in enumerate(table.lines(), 1) if each[1].strip()):
        try:
            record = json.loads(line, strict=False)
        except (ValueError, RecursionError):
            record = None
        names, values = ([*record], [*record.values()]) if isinstance(record, dict) else ([], [])
        places = [_place(names, table, side) for side in table.sides]
        lists: list[Any] = [None if place is None else values[place] for place in places]
        if not all(isinstance(x, list) and {*map(type, x)} <= {str, int} for x in lists):
            raise table.error(
                number,
                f'each line must be an object with lists of "tokens" and "tags", not '
                f"{excerpt(line)}. {table.options.owner}columns names other keys.",
            )
        if len(lists[0]) != len(lists[-1]):
            raise table.error(number, f"it has {len(lists[0])} tokens and {len(lists[1])} tags.")
        words, tags = list(map(str, lists[0])), list(map(str, lists[1] if lists[1:] else ()))
        if odd := [tag for tag in tags if tag.split() != [tag]]:
            raise table.error(number, f"a tag must be one word, unlike {excerpt(odd[0])}.")
        yield Sentence(number, words, tags, line)


def _rows(table: TableFile) -> Iterator[tuple[int, list[str]]]:
    """A row with no cells ends a sentence. Quotes are text, but in CSV and around every cell."""
    lines = itertools.islice(table.lines(), 200)
    start = [x for x in lines if x.strip() and not x.startswith("#")]
    is_quoted = 2 * sum(bool(_QUOTED.fullmatch(line)) for line in start) > len(start)
    if table.suffix == ".csv" or is_quoted:
        usual = "\t" if is_quoted else max(",;\t", key="".join(start[:1]).count)
        delimiter = table.options.delimiter or usual
        rows = read_rows(table, table.lines(), delimiter, quoted=True)
        yield from ((row.line, row.cells[: row.width]) for row in rows)
        return
    has_tabs = 2 * sum("\t" in line.strip() for line in start) > len(start)
    mark = table.options.delimiter or ("\t" if has_tabs else None)
    width, is_between = len(start[-1].strip().split(mark)) if start else 0, True
    for number, line in enumerate(table.lines(), 1):
        cells = [each.strip() for each in line.rstrip().split(mark)] if line.strip() else []
        is_note = len(cells) != width or bool(re.match(r"# *\w+ *=", line))
        if not (is_between and line.startswith("#") and is_note):
            is_between = not cells
            yield number, cells


def _from_columns(table: TableFile) -> Iterator[Sentence]:
    """By default the word is first and the tag last. In CoNLL-U it is the part of speech."""
    places: Any = None
    for has_cells, group in itertools.groupby(_rows(table), lambda row: bool(row[1])):
        rows = list(itertools.islice(group, _LONGEST_SENTENCE + 1)) if has_cells else []
        if len(rows) > _LONGEST_SENTENCE:
            message = f"this sentence has over {_LONGEST_SENTENCE:,} words. A blank line ends one."
            raise table.error(rows[0][0], message)
        if not (rows := [row for row in rows if not row[1][0].upper().startswith("-DOCSTART-")]):
            continue
        has_title = rows[0][0] == len(rows[0][1]) == 1 < len(table.sides)
        if not (rows := rows[has_title:]):
            continue
        if not places:
            places, has_header = _places(table, [cells for _, cells in rows])
            width, rows = len(rows[0][1]), rows[has_header:]
        # CoNLL-U also lists contractions, and words that are not written.
        rows = [x for x in rows if not (places[0] and re.fullmatch(r"\d+[-.]\d+", x[1][0]))]
        words, tags = [], []
        for number, cells in rows:
            if len(cells) != width or not max(places) < width >= len(table.sides):
                wanted = max(width, max(places) + 1, len(table.sides))
                raise table.error(number, f"expected {wanted} cells, but found {excerpt(cells)}.")
            words.append(cells[places[0]])
            tags += [cells[places[1]]] * (1 in table.sides)
            if tags and tags[-1].split() != tags[-1:]:
                raise table.error(number, f"a tag must be one word, unlike {excerpt(tags[-1])}.")
        if rows:
            yield Sentence(rows[0][0], words, tags)


def _places(table: TableFile, rows: list[list[str]]) -> tuple[Sequence[Any], bool]:
    """Those of the word and the tag, and whether the first row is a header."""
    if are_positions(table.columns):
        return table.columns[:2], False
    if None not in (named := [_place(rows[0], table, side) for side in (0, 1)]):
        return named, True
    if table.columns:
        raise UserError(f"{table.path} has no header with the columns {table.options.columns}.")
    ids = [cells[0] for cells in rows if not re.fullmatch(r"\d+[-.]\d+", cells[0])]
    is_numbered = any(ids == [str(i) for i in range(x, x + len(ids))] for x in (0, 1))
    if len(rows[0]) < 3 or not is_numbered:
        return (0, -1), False
    if len(rows[0]) in (3, 10):
        return (1, 2 if len(rows[0]) == 3 else 3), False
    raise UserError(
        f"{table.path} numbers its words, and any of {excerpt(rows[0][2:])} may be the tag. Set "
        f"{table.options.owner}columns to two positions from 0, such as (1, 2)."
    )
