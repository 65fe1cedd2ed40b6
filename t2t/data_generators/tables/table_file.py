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
from t2t.data_generators.tables.templates import Template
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
            For labels there may be three: two texts, and their label.
        delimiter: The one character between cells.
        quoted: Whether cells are quoted as spreadsheets do it. A CSV file's always are.
        encoding: Of a file that has no byte-order mark.
        owner: What errors put before an option's name, such as "Text2TextFiles.".
        holds: "texts", "labels" or "recordings", which says what a header's names may be. In JSON,
            labels may also be numbers, lists, true or false.
        template: Makes the source from the columns that it names, as in `{title}: {text}`. Of
            `columns`, only the last then counts.
    """

    columns: Columns | None = None
    delimiter: str | None = None
    quoted: bool | None = None
    encoding: str = "utf-8"
    owner: str = ""
    holds: str = "texts"
    template: str = ""

    def __post_init__(self) -> None:
        columns: Any = self.columns
        counts = {2, *[1] * bool(self.template), *[3] * (self.holds == "labels")}
        if columns is not None and not (
            isinstance(columns, list | tuple)
            and len(set(map(repr, columns))) == len(columns) in counts
            and (
                all(isinstance(each, str) for each in columns)
                or (are_positions(columns) and min(columns) >= 0 and not self.template)
            )
        ):
            wanted = "two names or two positions from 0, such as ('en', 'de') or (0, 1)"
            wanted = "the target's name, as in ['output']" if self.template else wanted
            raise UserError(f"{self.owner}columns must be {wanted}, but is {excerpt(columns)}.")
        if self.delimiter is not None and not re.fullmatch('[^"\r\n]', str(self.delimiter)):
            raise UserError(f"{self.owner}delimiter must be one character, not {self.delimiter!r}.")


class TableFile:
    """It is given what to read of each row: 0 is the source, and 1 the target.

    Attributes:
        columns: The source's, the target's, and then any more of the source. A target that is None
            goes by its usual names.
        sides: What is read, as indices of those.
        header: Once a row has been read, the header's cells, if there is a header.
        delimiter: By then, what parts the cells. JSON has none.
    """

    def __init__(self, path: Path, options: TableOptions, sides: Sequence[int] = (0, 1)) -> None:
        self.path, self.options, self._asked = path, options, sides
        self.suffix = suffix_of(path)
        self.columns_hint = f"{options.owner}columns, as two names or two positions from 0"
        self.wanted = " and ".join(_SIDES[side] for side in sorted(sides))
        self._template = options.template and Template(options.template, options.owner)
        *sources, target = options.columns or [None]
        sources = [*self._template.fields] if self._template else sources
        self.columns: Any = (sources[0], target, *sources[1:]) if sources else None
        self._more = range(2, len(sources) + 1)
        self.sides = [*sides, *(self._more if 0 in sides else ())]
        self.header: list[str] | None = None
        self.delimiter = ""

    def joined(self, cells: Sequence[str]) -> list[Any]:
        """From a cell for each of `sides`, those asked for. A source of two texts is a tuple."""
        found: dict[int, Any] = dict(zip(self.sides, cells, strict=True))
        if 0 in found and (self._template or self._more):
            texts = tuple(found[side] for side in (0, *self._more))
            found[0] = self._template.filled(texts) if self._template else texts
        return [found[side] for side in self._asked]

    def lines(self) -> Iterator[str]:
        option = f"{self.options.owner}encoding"
        return text_files.read_lines(self.path, self.options.encoding, option)

    def error(self, line: int, message: str) -> UserError:
        return UserError(f"{self.path}, line {line}: {message}")

    def locate(self, names: Sequence[str]) -> dict[int, int] | None:
        """The position of each side that a header names, if it has those to read."""
        for sides in (0, 1, *self._more), self.sides:
            if found := locate(names, self.columns, self.options.holds, sides):
                return dict(zip(sides, found, strict=True))
        return None


def lacking_for_template(table: TableFile, names: Sequence[str]) -> str:
    known, owner = set(map(plain, names)), table.options.owner
    if lacking := [x for x in table.columns if x is not None and plain(x) not in known]:
        return f"the input_template or columns name {lacking[0]!r}, unlike {excerpt(names)}."
    return f"cannot tell the target among {excerpt(names)}. Set {owner}columns to ['its name']."


def suffix_of(path: Path) -> str:
    return Path(re.sub(r"\.(gz|bz2|xz|zst)$", "", path.name.lower())).suffix


class OtherColumns:
    """Watches the columns that are not read. The task may need one that holds running text."""

    def __init__(self, table: TableFile) -> None:
        self._table, self._rows = table, 0
        self._names: Sequence[str] = ()
        self._taken: dict[int, str] = {}
        self._cells: dict[str, list[str]] = {}

    def add(self, names: Sequence[str], cells: Sequence[Any], found: dict[int, int]) -> None:
        if self._table.columns or len(names) <= len(found):
            return
        self._names, self._taken = names, {side: names[index] for side, index in found.items()}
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
                both = [x for x in self._names if x in (name, self._taken.get(0))]
                template = "\n".join(f"{{{each}}}" for each in both)
                way = f"set {options.owner}input_template to {template!r}"
                if options.holds == "labels":
                    way += f", or {options.owner}columns to {(*both, *taken[1:])} for a pair"
                way = "train with it" if options.owner == "--" else way
                raise UserError(
                    f"{path}: only {' and '.join(map(repr, taken))} would be read, but {name!r} "
                    f"holds running text too, as in {excerpt(max(cells, key=is_running_text), 40)}."
                    f" If the task needs it, {way}. If not, set {options.owner}columns to "
                    f"{settled}."
                )
        if others := [name for name in self._cells if plain(name) not in ("", "id")]:
            roles = " and ".join(f"{x!r} as {_SIDES[side]}" for side, x in self._taken.items())
            _log.warning("%s: taking %s, and ignoring %s.", path, roles, excerpt(others))
