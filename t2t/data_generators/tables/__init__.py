"""Reads texts from one TSV, CSV or JSON Lines file. It names any doubt."""

import itertools
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from t2t import logs
from t2t.data_generators import text_files
from t2t.data_generators.tables.cells import Row, is_quoted_tsv, read_rows
from t2t.data_generators.tables.columns import are_positions, might_be_header, plain
from t2t.data_generators.tables.json_lines import first_keys, json_rows
from t2t.data_generators.tables.table_file import (
    OtherColumns,
    TableFile,
    TableOptions,
    lacking_for_template,
)
from t2t.errors import UserError, excerpt

__all__ = ["TableOptions", "read_pairs"]

_log = logs.said_once(__name__)

JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")
SUFFIXES = (".csv", ".tsv", *JSON_SUFFIXES)

_DELIMITERS = "\t,;|"
_LINES_SAMPLED = 200
_ROWS_ABOVE_HEADER = 10


def read_pairs(
    path: text_files.StrPath, options: TableOptions | None = None
) -> Iterator[tuple[str, str]]:
    """Yields (source, target) for each row that is not blank.

    Args:
        path: A TSV, CSV or JSON Lines file.
        options: Its columns, delimiter, quoting and encoding, where they cannot be worked out.
    """
    rows = rows_of(TableFile(Path(path), options or TableOptions()))
    return ((row.cells[0], row.cells[1]) for row in rows)


def rows_of(table: TableFile) -> Iterator[Row]:
    """The rows that are not blank, each with a cell for each side that was asked for."""
    first = next((line.strip() for line in table.lines() if line.strip()), "")
    is_json = table.suffix in JSON_SUFFIXES or (
        table.suffix not in SUFFIXES and first.startswith('{"')
    )
    return json_rows(table) if is_json else _cell_rows(table)


def looks_like_table(table: TableFile) -> bool:
    """Whether most of its first lines have several cells, as those of plain text do not."""
    if table.suffix in JSON_SUFFIXES:
        return True
    sample = [x for x in itertools.islice(table.lines(), _LINES_SAMPLED) if x.strip()]
    if table.suffix in SUFFIXES and has_header(table):
        return True
    marks = table.options.delimiter or (_DELIMITERS if table.suffix == ".csv" else "\t")
    return any(2 * sum(mark in line.strip() for line in sample) > len(sample) for mark in marks)


def has_header(table: TableFile) -> bool:
    """Whether it names the sides to read. A file with no table's suffix must have tabs for that."""
    sample = list(itertools.islice(table.lines(), _LINES_SAMPLED))
    if table.suffix in JSON_SUFFIXES:
        return bool(table.locate(first_keys(sample)))
    is_named = table.suffix in SUFFIXES
    marks = table.options.delimiter or (_DELIMITERS if is_named else "\t")
    headers = (_header(table, _sampled_rows(table, sample, mark)) for mark in marks)
    return any(found and (is_named or found[0].width > 1) for found in headers)


def _cell_rows(table: TableFile) -> Iterator[Row]:
    sample = list(itertools.islice(table.lines(), _LINES_SAMPLED))
    # Excel names its delimiter in a first line of this form.
    declared = re.fullmatch(r'"?sep=(.)"?\W*', sample[0], re.IGNORECASE) if sample else None
    delimiter = table.options.delimiter or (declared and declared[1]) or _delimiter(table, sample)
    quoted = table.options.quoted
    if quoted is None:
        quoted = delimiter != "\t" or is_quoted_tsv(table)
    rows = (row for row in read_rows(table, table.lines(), delimiter, quoted) if row.width)
    start = list(itertools.islice(rows, bool(declared), _LINES_SAMPLED))
    if not start:
        return
    header, found = _header(table, start) or (None, _headless_columns(table, start))
    if header:
        _check_title(table, [row for row in start if row.line < header.line], header, sample)
    table.header, table.delimiter = header.cells if header else None, delimiter
    widest, others = header.width if header else len(found), OtherColumns(table)
    last = max(found[side] for side in table.sides)
    for row in itertools.chain(start, rows):
        if header and (row.line <= header.line or row.cells == header.cells):
            continue
        too_wide = row.width > widest and not are_positions(table.columns)
        if too_wide or len(row.cells) <= last:
            raise table.error(
                row.line,
                f"expected {max(widest, last + 1)} cells with {delimiter!r} "
                f"between them, but found {len(row.cells)}: {excerpt(row.cells)}.",
            )
        others.add(header.cells if header else (), row.cells, found)
        yield Row(row.line, table.joined([row.cells[found[x]] for x in table.sides]), row.cells)
    others.check()


def _sampled_rows(table: TableFile, sample: list[str], delimiter: str) -> list[Row]:
    rows: list[Row] = []
    try:
        rows.extend(r for r in read_rows(table, sample, delimiter, delimiter != "\t") if r.width)
    except UserError:
        if len(sample) < _LINES_SAMPLED or len(rows) < _ROWS_ABOVE_HEADER:
            return rows[:_ROWS_ABOVE_HEADER] if _header(table, rows) else []
    return rows


def _delimiter(table: TableFile, sample: list[str]) -> str:
    """The one under which a header shows, or else the one that splits every row."""
    sampled = {each: _sampled_rows(table, sample, each) for each in _DELIMITERS}
    headers = {each: found[0] for each, rows in sampled.items() if (found := _header(table, rows))}
    if headers:
        return max(headers, key=lambda each: headers[each].width)
    scores = {k: sum(len(r.cells) > 1 for r in x) / max(len(x), 1) for k, x in sampled.items()}
    best = [each for each in _DELIMITERS if scores[each] == max(scores.values()) > 0]
    if "\t" in best or (table.suffix == ".tsv" and (scores["\t"] or not best)):
        return "\t"
    if len(best) > 1:
        raise UserError(
            f"{table.path}: both {best[0]!r} and {best[1]!r} split its rows. Set "
            f"{table.options.owner}delimiter, or add a header such as source,target."
        )
    if table.suffix == ".tsv" and scores[best[0]] < 1:
        return "\t"
    if table.suffix not in (".csv", ".tsv") and any(sample):
        raise UserError(
            f"{table.path} has no header and no tabs. Give two parallel files, or set "
            f"{table.options.owner}delimiter."
        )
    return best[0] if best else ","


def _header(table: TableFile, rows: list[Row]) -> tuple[Row, dict[int, int]] | None:
    """The header, if the file has one, and the position of each side in it."""
    for index, row in enumerate(rows[:_ROWS_ABOVE_HEADER]):
        # One usual name alone, far down, is likelier a text.
        if index and row.width == 1:
            continue
        if not are_positions(table.columns) and (found := table.locate(row.cells)):
            return row, found
    return None


def _check_title(table: TableFile, above: list[Row], header: Row, lines: list[str]) -> None:
    """What stands above a header is a title, if it is narrower or an empty row sets it apart."""
    full = [row for row in above if row.width >= header.width]
    is_apart = len(full) < 3 and not "".join(lines[header.line - 2 :][:1]).strip(f'" {_DELIMITERS}')
    if full and not (table.columns or is_apart):
        names = tuple(header.cells[index] for index in (table.locate(header.cells) or {}).values())
        raise table.error(
            header.line,
            f"{excerpt(header.cells)} may be a header or an example like those above it. For a "
            f"header, set {table.options.owner}columns to {names}; otherwise to (0, 1).",
        )
    if full:
        _log.warning("%s: skipping all above its header, line %d.", table.path, header.line)


def _headless_columns(table: TableFile, rows: list[Row]) -> dict[int, Any]:
    first, columns = rows[0], table.columns
    if are_positions(columns):
        return dict(enumerate(columns or ()))
    if table.options.template:
        widest = max(rows[:_ROWS_ABOVE_HEADER], key=lambda row: row.width)
        raise table.error(widest.line, lacking_for_template(table, widest.cells))
    if columns is not None:
        columns = table.options.columns
        raise table.error(
            first.line, f"found no header with the columns {columns}: {excerpt(first.cells)}."
        )
    if len(table.sides) == 1 == max(row.width for row in rows):
        _log.info("%s has no header. Its first row is %s.", table.path, excerpt(first.cells[0]))
        return {table.sides[0]: 0}
    if first.width > 2 or first.width == 1:
        raise table.error(
            first.line,
            f"cannot tell {table.wanted} from {excerpt(first.cells)}. Add a header "
            f"such as source,target, or set {table.columns_hint}.",
        )
    for row in rows[:3]:
        if might_be_header(row.cells[:2]) or (row is first and _looks_like_header(row, rows[1:])):
            raise table.error(
                row.line,
                f"{excerpt(row.cells[:2])} may be a header or an example. For a header, set "
                f"{table.options.owner}columns to {tuple(row.cells[:2])}; otherwise to (0, 1).",
            )
    _log.info("%s has no header. Its first pair is %s.", table.path, excerpt(first.cells[:2], 160))
    return {0: 0, 1: 1}


def _looks_like_header(first: Row, others: list[Row]) -> bool:
    """Whether a row is two bare names, above rows that are nearly all phrases."""
    names = [plain(cell) for cell in first.cells[:2]]
    if not all(re.fullmatch(r"[^\W\d]\w{0,19}", name) for name in names):
        return False
    if any(" " in cell.strip() for cell in first.cells):
        return False
    phrases = sum(any(" " in cell.strip() for cell in row.cells) for row in others)
    return bool(others) and phrases >= 0.9 * len(others)
