"""What the decoder is given: lines, or the rows of a table of the kind that training reads."""

import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from t2t import logs
from t2t.data_generators import tables, text_files
from t2t.data_generators.tables import tag_files
from t2t.data_generators.tables.cells import Row
from t2t.data_generators.tables.table_file import TableFile, TableOptions
from t2t.experiment import new_tables
from t2t.experiment.run_dir import RunDir

_log = logs.said_once(__name__)


class Line(Row):
    """A row that is a whole line, and not a table's."""


def lines(source: str, encoding: str, interactive: bool) -> Iterator[Row]:
    """An empty `source` is standard input. Each row has the whole line as its one cell."""
    if source:
        read = text_files.read_lines(source, encoding, "--encoding")
    elif interactive and sys.stdin.isatty():
        read = _typed_lines()
    else:
        read = text_files.stream_lines(sys.stdin.buffer, "standard input", encoding, "--encoding")
    return (Line(number, [line]) for number, line in enumerate(read, 1))


def _typed_lines() -> Iterator[str]:
    _log.info("Type a line and press Enter. Ctrl-D ends.")
    sys.stdin.reconfigure(errors="replace")  # type: ignore[union-attr]
    while True:
        print("> ", end="", file=sys.stderr, flush=True)
        if not (line := sys.stdin.readline()):
            print(file=sys.stderr)
            return
        yield line.rstrip("\r\n")


def table_rows(
    source: str, flags: Any, run: RunDir, part: str, count: int
) -> tuple[Iterator[Row], TableFile | None] | None:
    """The first `count` of each row's input and target, and their table. None if it has lines."""
    if not source or not (path := Path(source)).is_file():
        return None
    if "targets" in run.features and run.features["targets"].task == "tags":
        table = TableFile(path, TableOptions(None, None, None, flags.encoding, "--"), [0])
        if not flags.columns and tag_files.holds_sentences(table):
            found = tag_files.read(table)
            rows = (Row(each.line, [" ".join(each.words)], each.json or None) for each in found)
            return rows, table if table.suffix in tables.JSON_SUFFIXES else None
    if other := new_tables.table_of(path, run, count, flags.encoding, flags.columns, part):
        return tables.rows_of(other), other
    return None
