"""A file of pairs and the options for reading it, as the readers of each format share them."""

import dataclasses
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from t2t import logs
from t2t.data_generators import text_files
from t2t.data_generators.columns import Columns, are_positions, plain
from t2t.errors import UserError, excerpt

_log = logs.said_once(__name__)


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
    def __init__(self, path: Path, options: TableOptions) -> None:
        self.path, self.options = path, options
        self.suffix = Path(re.sub(r"\.(gz|bz2|xz)$", "", path.name.lower())).suffix
        self._has_warned = False
        self.columns_hint = f"{options.owner}columns, as two names or two positions from 0"

    def lines(self) -> Iterator[str]:
        option = f"{self.options.owner}encoding"
        return text_files.read_lines(self.path, self.options.encoding, option)

    def error(self, line: int, message: str) -> UserError:
        return UserError(f"{self.path}, line {line}: {message}")

    def warn_of_choice(self, names: list[str], found: tuple[int, int]) -> None:
        """Among more columns than two, the usual names may mean something else."""
        others = [x for i, x in enumerate(names) if i not in found and plain(x) not in ("", "id")]
        if others and self.options.columns is None and not self._has_warned:
            self._has_warned = True
            _log.warning(
                "%s: taking %r as the source and %r as the target, and ignoring %s. See %scolumns.",
                self.path,
                names[found[0]],
                names[found[1]],
                excerpt(others),
                self.options.owner,
            )
