"""Writes the rows of a table again, each with one more cell."""

import codecs
import csv
import io
import itertools
import json
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from t2t.data_generators.tables import JSON_SUFFIXES
from t2t.data_generators.tables.cells import Row
from t2t.data_generators.tables.columns import plain
from t2t.data_generators.tables.table_file import TableFile, suffix_of
from t2t.errors import UserError

_FORMULA = re.compile(r"[\t\r]|\s*[=+\-@\uff1d\uff0b\uff0d\uff20]")
_NUMBER = re.compile(r"[-+]?([0-9]+[.,]?[0-9]*|[.,][0-9]+)([eE][-+]?[0-9]+)?%?|-")
# All that `str.splitlines` takes for the end of a line, and NUL, which makes a file look binary.
LINE_BREAKS = re.compile("[\0\n\r\v\f\x1c-\x1e\x85\u2028\u2029]")


def as_json(value: Any) -> str:
    """On one line, for any reader."""
    text = json.dumps(value, ensure_ascii=False)
    return LINE_BREAKS.sub(lambda match: f"\\u{ord(match[0]):04x}", text)


def as_text(cell: str) -> str:
    """With an apostrophe before what a spreadsheet would run as a formula."""
    return "'" + cell if _FORMULA.match(cell) and not _NUMBER.fullmatch(cell) else cell


class TableWriter:
    """Its form is that of the destination's name, or else the source's. Plain lines give TSV."""

    def __init__(self, source: TableFile | None, destination: str, column: str) -> None:
        self._source, self._suffix, self._column = source, suffix_of(Path(destination)), column
        self._is_file = bool(destination)
        self._names: list[str] | None = None

    def lines(self, rows: Sequence[Row], results: Sequence[str]) -> str:
        """The next rows. The first call sets the columns."""
        source = self._source
        is_json = bool(source and not source.delimiter) and self._suffix not in (".csv", ".tsv")
        records = [self._record(row) for row in rows]
        if is_json or self._suffix in JSON_SUFFIXES:
            pairs = zip(records, results, strict=True)
            return "".join(as_json(self._with_result(x, y)) + "\n" for x, y in pairs)
        text = io.StringIO()
        # With CRLF as its line's end, it quotes a cell that holds either.
        writer = csv.writer(text, delimiter=self._delimiter(), lineterminator="\r\n")
        table: list[list[Any]] = []
        if self._names is None:
            text.write("\ufeff" * self._needs_mark())
            self._names = list(dict.fromkeys(itertools.chain(*records)))
            header = source.header if source and source.delimiter else self._names
            table += [[*self._padded(header), self._free_name(header)]] if header else []
        for row, record, result in zip(rows, records, results, strict=True):
            if more := [x for x, cell in record.items() if x not in self._names and cell != ""]:
                raise UserError(
                    f"Line {row.line} has a column that the first rows lack, {more[0]!r}. Write "
                    "to a .jsonl file."
                )
            table.append([*(record.get(name) for name in self._names), result])
        for cells in table:
            texts = (x if isinstance(x, str) else "" if x is None else as_json(x) for x in cells)
            writer.writerow(as_text(each.replace("\0", " ")) for each in texts)
            text.seek(text.tell() - 2)
            text.write("\n")
            text.truncate()
        return text.getvalue()

    def _record(self, row: Row) -> dict[str, Any]:
        """A column with no name of its own goes by its number, from 1."""
        if row.whole is None:
            return dict(zip(("input", "target"), row.cells, strict=False))
        whole = json.loads(row.whole, strict=False) if isinstance(row.whole, str) else row.whole
        if not isinstance(whole, list):
            return whole if isinstance(whole, dict) else {"input": whole}
        header = (self._source and self._source.header) or []
        cells = itertools.zip_longest(header, whole, fillvalue="")
        return {
            name if name and header.index(name) == index else f"column {index + 1}": cell
            for index, (name, cell) in enumerate(cells)
        }

    def _with_result(self, record: dict[str, Any], result: str) -> dict[str, Any]:
        return record | {self._free_name(list(record)): result}

    def _padded(self, header: Sequence[str]) -> list[str]:
        return [*header, *[""] * (len(self._names or ()) - len(header))]

    def _free_name(self, taken: Sequence[str]) -> str:
        names = (self._column + f"_{n}" * (n > 1) for n in itertools.count(1))
        return next(name for name in names if name not in map(plain, taken))

    def _delimiter(self) -> str:
        own = (self._source and self._source.delimiter) or "\t"
        if self._suffix == ".csv" and not (self._source and self._source.suffix == ".csv"):
            return ","
        return "\t" if self._suffix == ".tsv" else own

    def _needs_mark(self) -> bool:
        """Excel takes a file for UTF-8 only if it has a byte-order mark."""
        if not (self._is_file and self._source):
            return False
        with self._source.path.open("rb") as file:
            marks = codecs.BOM_UTF8, codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE
            has_mark = file.read(3).startswith(marks)
        return has_mark or codecs.lookup(self._source.options.encoding).name != "utf-8"
