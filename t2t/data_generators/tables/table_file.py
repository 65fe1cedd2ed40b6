"""A file of pairs and the options for reading it, as the readers of each format share them."""

import dataclasses
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from t2t import logs
from t2t.data_generators import text_files
from t2t.data_generators.tables.columns import (
    Columns,
    are_positions,
    is_running_text,
    locate,
    plain,
)
from t2t.errors import UserError, excerpt

_log = logs.said_once(__name__)

_SAMPLED = 200
_SIDES = ("the source", "the target")


@dataclasses.dataclass(frozen=True)
class TableOptions:
    """Each None is worked out from the file.

    Attributes:
        columns: The source's and the target's column: two names, or two positions from 0. With
            positions, every row is data. A name in JSON may be a path, as in `translation.en`.
        delimiter: The one character between cells.
        quoted: Whether cells are quoted as spreadsheets do it. A CSV file's always are.
        encoding: Of a file that has no byte-order mark.
        owner: What errors put before an option's name, such as "Text2TextFiles.".
        holds: "texts", "labels" or "recordings", which says what a header's names may be. In JSON,
            labels may also be whole numbers, true or false.
    """

    columns: Columns | None = None
    delimiter: str | None = None
    quoted: bool | None = None
    encoding: str = "utf-8"
    owner: str = ""
    holds: str = "texts"

    def __post_init__(self) -> None:
        columns: Any = self.columns
        if columns is not None and not (
            isinstance(columns, list | tuple)
            and len(set(map(repr, columns))) == len(columns) == 2
            and (
                all(isinstance(each, str) for each in columns)
                or (are_positions(columns) and min(columns) >= 0)
            )
        ):
            raise UserError(
                f"{self.owner}columns must be two names or two positions from 0, such as "
                f"('en', 'de') or (0, 1), but is {excerpt(columns)}."
            )
        if self.delimiter is not None and not re.fullmatch('[^"\r\n]', str(self.delimiter)):
            raise UserError(f"{self.owner}delimiter must be one character, not {self.delimiter!r}.")


class TableFile:
    """`sides` are what to read of each row: 0 is the source, and 1 the target."""

    def __init__(self, path: Path, options: TableOptions, sides: Sequence[int] = (0, 1)) -> None:
        self.path, self.options, self.sides = path, options, sides
        self.suffix = Path(re.sub(r"\.(gz|bz2|xz|zst)$", "", path.name.lower())).suffix
        self.columns_hint = f"{options.owner}columns, as two names or two positions from 0"
        self.wanted = " and ".join(_SIDES[side] for side in sorted(sides))

    def lines(self) -> Iterator[str]:
        option = f"{self.options.owner}encoding"
        return text_files.read_lines(self.path, self.options.encoding, option)

    def error(self, line: int, message: str) -> UserError:
        return UserError(f"{self.path}, line {line}: {message}")

    def locate(self, names: Sequence[str]) -> dict[int, int] | None:
        """The position of each side that a header names, if it has those to read."""
        for sides in (0, 1), self.sides:
            if found := locate(names, self.options.columns, self.options.holds, sides):
                return dict(zip(sides, found, strict=True))
        return None


class OtherColumns:
    """Watches the columns that are not read. The task may need one that holds running text."""

    def __init__(self, table: TableFile) -> None:
        self._table, self._rows = table, 0
        self._taken: dict[int, str] = {}
        self._cells: dict[str, list[str]] = {}

    def add(self, names: Sequence[str], cells: Sequence[Any], found: dict[int, int]) -> None:
        if self._table.options.columns or len(names) <= len(found):
            return
        self._taken = {side: names[index] for side, index in found.items()}
        for index, (name, cell) in enumerate(zip(names, cells, strict=False)):
            if index not in found.values() and (name in self._cells or len(self._cells) < _SAMPLED):
                sample = self._cells.setdefault(name, [])
                if len(sample) < _SAMPLED and isinstance(cell, str) and cell.strip():
                    sample.append(cell[:1000])
        self._rows += 1
        if self._rows == _SAMPLED:
            self.check()

    def check(self) -> None:
        """Call it after the last row."""
        path, options = self._table.path, self._table.options
        taken = tuple(self._taken.values())
        for name, cells in self._cells.items() if options.holds != "recordings" else ():
            is_constant = len(cells) == self._rows > 1 and len(set(cells)) == 1
            if 2 * sum(map(is_running_text, cells)) >= len(cells) > 0 and not is_constant:
                settled = ",".join(taken) if options.owner == "--" else taken
                raise UserError(
                    f"{path}: only {' and '.join(map(repr, taken))} would be read, but {name!r} "
                    f"holds running text too, as in {excerpt(max(cells, key=is_running_text), 40)}."
                    " If the task needs it, join it to the source. If not, set "
                    f"{options.owner}columns to {settled}."
                )
        if others := [name for name in self._cells if plain(name) not in ("", "id")]:
            roles = " and ".join(f"{x!r} as {_SIDES[side]}" for side, x in self._taken.items())
            _log.warning("%s: taking %s, and ignoring %s.", path, roles, excerpt(others))
