"""Reads pairs of texts from one TSV, CSV or JSON Lines file. It names any doubt."""

import itertools
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from t2t import logs
from t2t.data_generators import text_files
from t2t.data_generators.cells import Row, is_quoted_tsv, read_rows
from t2t.data_generators.columns import are_positions, locate, might_be_header, plain
from t2t.data_generators.json_lines import json_pairs
from t2t.data_generators.table_file import TableFile, TableOptions
from t2t.errors import UserError, excerpt

__all__ = ["TableOptions", "read_pairs"]

_log = logs.said_once(__name__)

_DELIMITERS = "\t,;|"
_LINES_SAMPLED = 200
_ROWS_ABOVE_HEADER = 10


def read_pairs(
    path: text_files.StrPath, options: TableOptions | None = None
) -> Iterator[tuple[str, str]]:
    """Yields (source, target) for each row that is not blank."""
    table = TableFile(Path(path), options or TableOptions())
    first = next((line.strip() for line in table.lines() if line.strip()), "")
    is_json = table.suffix in (".jsonl", ".ndjson", ".json") or (
        table.suffix not in (".csv", ".tsv") and first.startswith('{"')
    )
    return json_pairs(table) if is_json else _cell_pairs(table)


def _cell_pairs(table: TableFile) -> Iterator[tuple[str, str]]:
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
    header, (source, target) = _header(table, start) or (None, _headless_columns(table, start))
    if header:
        table.warn_of_choice(header.cells, (source, target))
    widest = header.width if header else 2
    for row in itertools.chain(start, rows):
        if header and (row.line <= header.line or row.cells == header.cells):
            continue
        too_wide = row.width > widest and not are_positions(table.options.columns)
        if too_wide or len(row.cells) <= max(source, target):
            raise table.error(
                row.line,
                f"expected {max(widest, source + 1, target + 1)} cells with {delimiter!r} "
                f"between them, but found {len(row.cells)}: {excerpt(row.cells)}.",
            )
        yield row.cells[source], row.cells[target]


def _delimiter(table: TableFile, sample: list[str]) -> str:
    """The one under which a header shows, or else the one that splits every row."""
    scores = {}
    for delimiter in _DELIMITERS:
        rows: list[Row] = []
        try:
            rows.extend(
                r for r in read_rows(table, sample, delimiter, delimiter != "\t") if r.width
            )
        except UserError:
            if len(sample) < _LINES_SAMPLED or len(rows) < _ROWS_ABOVE_HEADER:
                rows = rows[:_ROWS_ABOVE_HEADER] if _header(table, rows) else []
        if _header(table, rows):
            return delimiter
        scores[delimiter] = sum(len(row.cells) > 1 for row in rows) / max(len(rows), 1)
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


def _header(table: TableFile, rows: list[Row]) -> tuple[Row, tuple[int, int]] | None:
    """The header, if the file has one. Whatever stands above it is a title."""
    if not are_positions(table.options.columns):
        for index, row in enumerate(rows[:_ROWS_ABOVE_HEADER]):
            if found := locate(row.cells, table.options.columns, table.options.holds):
                if any(above.width >= row.width for above in rows[:index]):
                    _log.warning(
                        "%s: skipping all above its header, line %d.", table.path, row.line
                    )
                return row, found
    return None


def _headless_columns(table: TableFile, rows: list[Row]) -> Any:
    first, columns = rows[0], table.options.columns
    if are_positions(columns):
        return columns
    if columns is not None:
        raise table.error(
            first.line, f"found no header with the columns {columns}: {excerpt(first.cells)}."
        )
    if first.width > 2 or first.width == 1:
        raise table.error(
            first.line,
            f"cannot tell the source and the target from {excerpt(first.cells)}. Add a header "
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
    return 0, 1


def _looks_like_header(first: Row, others: list[Row]) -> bool:
    """Whether a row is two bare names, above rows that are nearly all phrases."""
    names = [plain(cell) for cell in first.cells[:2]]
    if not all(re.fullmatch(r"[^\W\d]\w{0,19}", name) for name in names):
        return False
    if any(" " in cell.strip() for cell in first.cells):
        return False
    phrases = sum(any(" " in cell.strip() for cell in row.cells) for row in others)
    return bool(others) and phrases >= 0.9 * len(others)
