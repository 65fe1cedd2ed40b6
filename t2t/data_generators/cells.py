"""Splits the lines of a CSV or TSV file into cells, with or without quoting."""

import csv
import re
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from t2t import logs
from t2t.data_generators import text_files
from t2t.data_generators.table_file import TableFile

_log = logs.said_once(__name__)

# The csv module would end a row at a CR inside a line, so one travels as this lone surrogate.
_CR = "\udc0d"


class Row(NamedTuple):
    line: int
    cells: list[str]

    @property
    def width(self) -> int:
        """The number of cells, less empty ones at the end."""
        return max((i + 1 for i, cell in enumerate(self.cells) if cell.strip()), default=0)


def read_rows(
    table: TableFile, lines: Iterable[str], delimiter: str, quoted: bool
) -> Iterator[Row]:
    if not quoted:
        yield from (Row(n, line.split(delimiter)) for n, line in enumerate(lines, 1))
        return
    csv.field_size_limit(max(csv.field_size_limit(), text_files.LONGEST_LINE))
    reader = csv.reader(
        _for_csv(lines),
        delimiter=delimiter,
        strict=True,
        skipinitialspace=delimiter != " ",
    )
    start = 1
    try:
        for cells in reader:
            yield Row(start, [cell.replace(_CR, "\r") for cell in cells])
            start = reader.line_num + 1
    except csv.Error as error:
        raise table.error(
            start,
            f"a quoted cell is not closed properly ({error}). If quotes are plain text in this "
            f"file, set {table.options.owner}quoted to False.",
        ) from None


def _for_csv(lines: Iterable[str]) -> Iterator[str]:
    is_open = False
    for line in lines:
        is_open ^= line.count('"') % 2 == 1
        # The csv module would refuse blanks after a row's last quote.
        yield (line if is_open else line.rstrip(" ")).replace("\r", _CR) + "\n"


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
