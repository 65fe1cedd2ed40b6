"""How to read a table that a trained run has not seen: as it read its own, if that fits."""

import dataclasses
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from t2t.data_generators import tables
from t2t.data_generators.tables import cells
from t2t.data_generators.tables.columns import are_positions
from t2t.data_generators.tables.table_file import TableFile, TableOptions
from t2t.errors import UserError
from t2t.experiment.run_dir import RunDir


def table_of(
    path: Path, run: RunDir, count: int, encoding: str, columns: str, part: str
) -> TableFile | None:
    """It gives the first `count` of each row's input and target. None if the file is only lines.

    `columns` is the flag.
    """
    inputs, targets = run.features.get("inputs"), run.features.get("targets")
    holds = "labels" if not targets or targets.task else "texts"
    holds = "recordings" if inputs and inputs.is_media else holds
    options = TableOptions(None, None, None, encoding, "--", holds)
    is_pair = bool(inputs and inputs.is_pair)
    if columns:
        given = named(columns)
        if len(given) == 1 + is_pair and count == 1:  # No header has a column of this name.
            given.append(max(given) + 1 if are_positions(given) else "\0")
        return TableFile(path, dataclasses.replace(options, columns=given), range(count))
    sides: Sequence[int] = ((1, 0) if run.reverse else (0, 1))[:count]
    saved = run.problem_options(part)
    own, template = saved.get("columns"), saved.get("input_template", "")
    own = [own] if isinstance(own, str) else None if are_positions(own) and not is_pair else own
    trained = TableFile(path, dataclasses.replace(options, columns=own, template=template), sides)
    if tables.has_header(trained):
        return trained
    table = TableFile(path, options, sides)
    is_table = table.suffix in (".csv", *tables.JSON_SUFFIXES) or tables.has_header(table)
    if is_pair and are_positions(own) and (is_table or table.suffix == ".tsv"):
        return trained
    if is_table and (is_pair or (template and 0 in sides)):
        names = [each for index, each in enumerate(trained.columns or ()) if index != 1]
        raise UserError(
            f"The run made its inputs of the columns {names}, and {path} lacks one of those or "
            "its target. Name others with --columns."
        )
    # With no header, a TSV file of one cell a row, or of pairs, is read as its lines.
    has_cells = table.suffix == ".tsv" and count == 1 and tables.looks_like_table(table)
    is_quoted = table.suffix == ".tsv" and cells.is_quoted_tsv(table)
    return table if is_table or (not is_pair and (has_cells or is_quoted)) else None


def named(columns: str) -> list[Any]:
    """Names, or positions from 0."""
    return [int(each) if re.fullmatch("[0-9]+", each) else each for each in columns.split(",")]
