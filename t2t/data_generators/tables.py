"""Reads pairs of texts from one TSV, CSV or JSON Lines file. It names any doubt."""

import csv
import dataclasses
import itertools
import json
import logging
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from t2t.data_generators import text_files
from t2t.data_generators.columns import Columns, are_positions, locate, might_be_header, plain
from t2t.errors import UserError, excerpt

__all__ = ["TableOptions", "read_pairs"]

_log = logging.getLogger(__name__)

_DELIMITERS = "\t,;|"
_LINES_SAMPLED = 200
_ROWS_ABOVE_HEADER = 10
# The csv module would end a row at a CR inside a line, so one travels as this lone surrogate.
_CR = "\udc0d"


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
    """

    columns: Columns | None = None
    delimiter: str | None = None
    quoted: bool | None = None
    encoding: str = "utf-8"
    owner: str = ""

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


class _Row(NamedTuple):
    line: int
    cells: list[str]

    @property
    def width(self) -> int:
        """The number of cells, less empty ones at the end."""
        return max((i + 1 for i, cell in enumerate(self.cells) if cell.strip()), default=0)


def read_pairs(
    path: text_files.StrPath, options: TableOptions | None = None
) -> Iterator[tuple[str, str]]:
    """Yields (source, target) for each row that is not blank."""
    table = _Table(Path(path), options or TableOptions())
    first = next((line.strip() for line in table.lines() if line.strip()), "")
    is_json = table.suffix in (".jsonl", ".ndjson", ".json") or (
        table.suffix not in (".csv", ".tsv") and first.startswith('{"')
    )
    return table.json_pairs() if is_json else table.cell_pairs()


class _Table:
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

    def json_pairs(self) -> Iterator[tuple[str, str]]:
        for number, line in enumerate(self.lines(), 1):
            if not line.strip():
                continue
            try:
                record = json.loads(line, strict=False, object_pairs_hook=_flattened)
            except (ValueError, RecursionError) as error:
                cause = getattr(error, "msg", error)
                shown = excerpt(line, 40)
                message = f"JSON Lines has one whole object on each line, not {shown} ({cause})."
                raise self.error(number, message) from None
            source, target = (self._text(number, x) for x in self._json_values(number, record))
            yield source, target

    def _json_values(self, number: int, record: Any) -> list[Any]:
        columns: Any = self.options.columns
        if isinstance(record, dict):
            if found := locate(list(record), columns):
                self._warn_of_choice(list(record), found)
                return [list(record.values())[index] for index in found]
            raise self.error(
                number,
                f"cannot tell the source and the target among the keys {excerpt(list(record))}. "
                f"Name them with {self.options.owner}columns.",
            )
        if isinstance(record, list) and not any(isinstance(item, dict) for item in record):
            if are_positions(columns) and max(columns) < len(record):
                return [record[index] for index in columns]
            if columns is None and len(record) == 2:
                return record
        raise self.error(number, f"each line must be one JSON object, not {excerpt(record)}.")

    def _text(self, number: int, value: Any) -> str:
        if value is None:
            return ""
        if not isinstance(value, str) or re.search("[\ud800-\udfff]", value):
            raise self.error(number, f"{excerpt(value)} is not text.")
        return value

    def cell_pairs(self) -> Iterator[tuple[str, str]]:
        sample = list(itertools.islice(self.lines(), _LINES_SAMPLED))
        # Excel names its delimiter in a first line of this form.
        declared = re.fullmatch(r'"?sep=(.)"?\W*', sample[0], re.IGNORECASE) if sample else None
        delimiter = self.options.delimiter or (declared and declared[1]) or self._delimiter(sample)
        quoted = self.options.quoted
        if quoted is None:
            quoted = delimiter != "\t" or self._is_quoted_tsv()
        rows = (row for row in self._rows(self.lines(), delimiter, quoted) if row.width)
        start = list(itertools.islice(rows, bool(declared), _LINES_SAMPLED))
        if not start:
            return
        header, (source, target) = self._header(start) or (None, self._headless_columns(start))
        if header:
            self._warn_of_choice(header.cells, (source, target))
        widest = header.width if header else 2
        for row in itertools.chain(start, rows):
            if header and (row.line <= header.line or row.cells == header.cells):
                continue
            too_wide = row.width > widest and not are_positions(self.options.columns)
            if too_wide or len(row.cells) <= max(source, target):
                raise self.error(
                    row.line,
                    f"expected {max(widest, source + 1, target + 1)} cells with {delimiter!r} "
                    f"between them, but found {len(row.cells)}: {excerpt(row.cells)}.",
                )
            yield row.cells[source], row.cells[target]

    def _rows(self, lines: Iterable[str], delimiter: str, quoted: bool) -> Iterator[_Row]:
        if not quoted:
            yield from (_Row(n, line.split(delimiter)) for n, line in enumerate(lines, 1))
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
                yield _Row(start, [cell.replace(_CR, "\r") for cell in cells])
                start = reader.line_num + 1
        except csv.Error as error:
            raise self.error(
                start,
                f"a quoted cell is not closed properly ({error}). If quotes are plain text in this "
                f"file, set {self.options.owner}quoted to False.",
            ) from None

    def _delimiter(self, sample: list[str]) -> str:
        """The one under which a header shows, or else the one that splits every row."""
        scores = {}
        for delimiter in _DELIMITERS:
            rows: list[_Row] = []
            try:
                rows.extend(r for r in self._rows(sample, delimiter, delimiter != "\t") if r.width)
            except UserError:
                if len(sample) < _LINES_SAMPLED or len(rows) < _ROWS_ABOVE_HEADER:
                    rows = rows[:_ROWS_ABOVE_HEADER] if self._header(rows) else []
            if self._header(rows):
                return delimiter
            scores[delimiter] = sum(len(row.cells) > 1 for row in rows) / max(len(rows), 1)
        best = [each for each in _DELIMITERS if scores[each] == max(scores.values()) > 0]
        if "\t" in best or (self.suffix == ".tsv" and (scores["\t"] or not best)):
            return "\t"
        if len(best) > 1:
            raise UserError(
                f"{self.path}: both {best[0]!r} and {best[1]!r} split its rows. Set "
                f"{self.options.owner}delimiter, or add a header such as source,target."
            )
        if self.suffix == ".tsv" and scores[best[0]] < 1:
            return "\t"
        if self.suffix not in (".csv", ".tsv") and any(sample):
            raise UserError(
                f"{self.path} has no header and no tabs. Give two parallel files, or set "
                f"{self.options.owner}delimiter."
            )
        return best[0] if best else ","

    def _is_quoted_tsv(self) -> bool:
        """Spreadsheets quote some cells of a TSV file, but in a corpus a quote is just text.

        It counts as quoted if every quote in it follows the spreadsheets' rules, and some cell
        shows a reason for its quotes.
        """
        cell = re.compile(r'"((?:[^"]|"")*+)"(?=\t|\Z)|([^\t"]*+)(?=\t|\Z)')
        has_reason, every_cell, doubt, record = False, True, 0, ""
        joins_lines, widths = False, set()
        for number, line in enumerate(self.lines(), 1):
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
            raise self.error(
                doubt,
                "quotes here could be text, or could join lines into one cell. Set "
                f"{self.options.owner}quoted to False or True.",
            )
        if not (has_reason or every_cell):
            _log.warning(
                "%s, line %d: a whole cell is in quotes, and they are kept as text. If a "
                "spreadsheet added them, set %squoted to True.",
                self.path,
                doubt,
                self.options.owner,
            )
        return has_reason or every_cell

    def _header(self, rows: list[_Row]) -> tuple[_Row, tuple[int, int]] | None:
        """The header, if the file has one. Whatever stands above it is a title."""
        if not are_positions(self.options.columns):
            for index, row in enumerate(rows[:_ROWS_ABOVE_HEADER]):
                if found := locate(row.cells, self.options.columns):
                    if any(above.width >= row.width for above in rows[:index]):
                        _log.warning(
                            "%s: skipping all above its header, line %d.", self.path, row.line
                        )
                    return row, found
        return None

    def _headless_columns(self, rows: list[_Row]) -> Any:
        first, columns = rows[0], self.options.columns
        if are_positions(columns):
            return columns
        if columns is not None:
            raise self.error(
                first.line, f"found no header with the columns {columns}: {excerpt(first.cells)}."
            )
        if first.width > 2 or first.width == 1:
            raise self.error(
                first.line,
                f"cannot tell the source and the target from {excerpt(first.cells)}. Add a header "
                f"such as source,target, or set {self.columns_hint}.",
            )
        for row in rows[:3]:
            if might_be_header(row.cells[:2]) or (
                row is first and _looks_like_header(row, rows[1:])
            ):
                raise self.error(
                    row.line,
                    f"{excerpt(row.cells[:2])} may be a header or an example. For a header, set "
                    f"{self.options.owner}columns to {tuple(row.cells[:2])}; otherwise to (0, 1).",
                )
        _log.info(
            "%s has no header. Its first pair is %s.", self.path, excerpt(first.cells[:2], 160)
        )
        return 0, 1

    def _warn_of_choice(self, names: list[str], found: tuple[int, int]) -> None:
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


def _for_csv(lines: Iterable[str]) -> Iterator[str]:
    is_open = False
    for line in lines:
        is_open ^= line.count('"') % 2 == 1
        # The csv module would refuse blanks after a row's last quote.
        yield (line if is_open else line.rstrip(" ")).replace("\r", _CR) + "\n"


def _looks_like_header(first: _Row, others: list[_Row]) -> bool:
    """Whether a row is two bare names, above rows that are nearly all phrases."""
    names = [plain(cell) for cell in first.cells[:2]]
    if not all(re.fullmatch(r"[^\W\d]\w{0,19}", name) for name in names):
        return False
    if any(" " in cell.strip() for cell in first.cells):
        return False
    phrases = sum(any(" " in cell.strip() for cell in row.cells) for row in others)
    return bool(others) and phrases >= 0.9 * len(others)


def _flattened(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """Joins the keys of nested objects with dots."""
    flat: dict[str, Any] = {}
    for key, value in pairs:
        nested = {f"{key}.{k}": v for k, v in value.items()} if isinstance(value, dict) else None
        for name, item in (nested or {key: value}).items():
            if name in flat:
                raise ValueError(f"the key {name!r} occurs twice")
            flat[name] = item
    return flat
