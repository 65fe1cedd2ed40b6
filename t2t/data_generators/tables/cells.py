"""Splits the lines of a CSV or TSV file into cells, with or without quoting."""

import re
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from t2t import logs
from t2t.data_generators import text_files
from t2t.data_generators.tables.table_file import TableFile

_log = logs.said_once(__name__)

_QUOTED = re.compile(r'(?:[^"]|"")*+')


class Row(NamedTuple):
    line: int
    cells: list[Any]
    whole: Any = None  # Where `cells` are only those asked for: all of them, or a line of JSON.

    @property
    def width(self) -> int:
        """The number of cells, less empty ones at the end."""
        return max((i + 1 for i, cell in enumerate(self.cells) if cell.strip()), default=0)


def read_rows(
    table: TableFile, lines: Iterable[str], delimiter: str, quoted: bool
) -> Iterator[Row]:
    """A quoted cell stays as it is, and any other loses the whitespace around it.

    The csv module does not tell which cells were quoted.
    """
    numbered = enumerate(lines, 1)
    for number, line in numbered:
        if not quoted or '"' not in line:
            yield Row(number, [cell.strip() for cell in line.split(delimiter)])
        elif cells := _cells(line, delimiter, (each for _, each in numbered)):
            yield Row(number, cells)
        else:
            raise table.error(
                number,
                "a quoted cell is not closed properly. If quotes are plain text in this file, set "
                f"{table.options.owner}quoted to False.",
            )


def _cells(line: str, delimiter: str, more: Iterator[str]) -> list[str] | None:
    """A quoted cell may take `more` lines. None if one is not closed, or text follows it."""
    cells, position, opening = [], 0, re.compile('"' if delimiter == " " else ' *"')
    while position <= len(line):
        if opened := opening.match(line, position):
            parts, position, size = [], opened.end(), 0
            while (end := _QUOTED.match(line, position).end()) == len(line):  # type: ignore[union-attr]
                parts.append(line[position:])
                following, size = next(more, None), size + len(line) + 1
                if following is None or size > text_files.LONGEST_LINE:
                    return None
                line, position = following, 0
            cells.append("\n".join([*parts, line[position:end]]).replace('""', '"'))
            position = end + 1
        end = line.find(delimiter, position) % (len(line) + 1)
        if not opened:
            cells.append(line[position:end].strip())
        elif line[position:end].strip():
            return None
        position = end + 1
    return cells


def is_quoted_tsv(table: TableFile) -> bool:
    """Spreadsheets quote some cells of a TSV file, but in a corpus a quote is just text.

    It counts as quoted if every quote in it follows the spreadsheets' rules, and some cell
    shows a reason for its quotes.
    """
    cell = re.compile(r'"((?:[^"]|"")*+)"(?=\t|\Z)|([^\t"]*+)(?=\t|\Z)')
    has_reason, every_cell, doubt, record = False, True, 0, ""
    joins_lines, widths = False, set()
    for number, line in enumerate(table.lines(), 1):
        if line.strip():
            widths.add(min(line.count("\t"), 1))
        record += line
        if record.count('"') % 2:
            if len(record) > 2**16 or not re.search(r'(?:^|\t)"', record):
                return False
            record, joins_lines = record + "\n", True
            continue
        position = 0
        while position < len(record):
            if not (match := cell.match(record, position)):
                return False
            has_reason |= bool(match[1] and re.search('["\t\n]', match[1]))
            every_cell &= not match[2]
            doubt = doubt or (number if match[1] is not None else 0)
            position = match.end() + 1
        record = ""
    if record or not doubt:
        return False
    if joins_lines and widths == {1}:
        raise table.error(
            doubt,
            "quotes here could be text, or could join lines into one cell. Set "
            f"{table.options.owner}quoted to False or True.",
        )
    if not (has_reason or every_cell):
        _log.warning(
            "%s, line %d: a whole cell is in quotes, and they are kept as text. If a "
            "spreadsheet added them, set %squoted to True.",
            table.path,
            doubt,
            table.options.owner,
        )
    return has_reason or every_cell
