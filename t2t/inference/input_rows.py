"""What the decoder is given: lines, or the rows of a table of the kind that training reads."""

import dataclasses
import re
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path

from t2t import logs, registry
from t2t.data_generators import tables, text_files
from t2t.data_generators.tables import cells
from t2t.data_generators.tables.cells import Row
from t2t.data_generators.tables.columns import are_positions
from t2t.data_generators.tables.table_file import TableFile, TableOptions
from t2t.experiment.run_dir import RunDir
from t2t.experiment.saved_settings import SavedSettings
from t2t.inference.input_reader import InputReader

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
    source: str, encoding: str, columns: str, run: RunDir, model: InputReader | None, count: int
) -> Iterator[Row] | None:
    """The first `count` of each row's input and target. None if the file is only lines.

    `model` is None where the inputs are images to code.
    """
    if not source or not Path(source).is_file():
        return None
    holds = "recordings" if not model or model.takes_files else "texts"
    holds = "labels" if model and model.is_classifier and holds == "texts" else holds
    options = TableOptions(None, None, None, encoding, "--", holds)
    if columns:
        given: list = [int(x) if re.fullmatch("[0-9]+", x) else x for x in columns.split(",")]
        if len(given) == 1 == count:  # No header has a column of this name.
            given.append(given[0] + 1 if are_positions(given) else "\0")
        named = dataclasses.replace(options, columns=given)
        return tables.rows_of(TableFile(Path(source), named, range(count)))
    sides: Sequence[int] = ((1, 0) if run.reverse else (0, 1))[:count]
    trained = dataclasses.replace(options, columns=_trained_columns(run))
    for table in (TableFile(Path(source), each, sides) for each in (trained, options)):
        if tables.has_header(table):
            return tables.rows_of(table)
    # With no header, a TSV file of one cell a row, or of pairs to score, is read as its lines.
    has_cells = table.suffix == ".tsv" and count == 1 and tables.looks_like_table(table)
    is_quoted = table.suffix == ".tsv" and cells.is_quoted_tsv(table)
    is_table = table.suffix in (".csv", *tables.JSON_SUFFIXES) or has_cells or is_quoted
    return tables.rows_of(table) if is_table else None


def _trained_columns(run: RunDir) -> Sequence[str] | None:
    """The names that the run's own tables were read by."""
    problem = registry.PROBLEMS.entries().get(run.problem)
    options = SavedSettings.read(run.path).values.get(problem.__name__ if problem else "", {})
    return None if are_positions(columns := options.get("columns")) else columns
