"""Rows from a JSON Lines file."""

import contextlib
import json
import math
import re
from collections.abc import Iterator
from typing import Any

from t2t.data_generators.tables.cells import Row
from t2t.data_generators.tables.columns import are_positions
from t2t.data_generators.tables.table_file import OtherColumns, TableFile, lacking_for_template
from t2t.errors import excerpt
from t2t.metrics.labels import join_labels


def json_rows(table: TableFile) -> Iterator[Row]:
    others = OtherColumns(table)
    for number, line in enumerate(table.lines(), 1):
        if not line.strip():
            continue
        try:
            record = json.loads(line, strict=False, object_pairs_hook=_flattened)
        except (ValueError, RecursionError) as error:
            cause = getattr(error, "msg", error)
            shown = excerpt(line, 40)
            message = f"JSON Lines has one whole object on each line, not {shown} ({cause})."
            raise table.error(number, message) from None
        values = zip(table.sides, _values(table, number, record, others), strict=True)
        yield Row(number, table.joined([_text(table, number, *each) for each in values]), line)
    others.check()


def first_keys(lines: list[str]) -> list[str]:
    with contextlib.suppress(ValueError, RecursionError, AttributeError):
        first = next(filter(str.strip, lines), "")
        return list(json.loads(first, strict=False, object_pairs_hook=_flattened).keys())
    return []


def _values(table: TableFile, number: int, record: Any, others: OtherColumns) -> list[Any]:
    columns = table.columns
    if isinstance(record, dict):
        names, values = list(record), list(record.values())
        if found := table.locate(names):
            others.add(names, values, found)
            return [values[found[side]] for side in table.sides]
        if len(values) == len(table.sides) == 1 and not table.options.template:
            return values
        if table.options.template:
            raise table.error(number, lacking_for_template(table, names))
        raise table.error(
            number,
            f"cannot tell {table.wanted} among the keys {excerpt(names)}. Name them with "
            f"{table.options.owner}columns.",
        )
    if isinstance(record, list) and not any(isinstance(item, dict) for item in record):
        if are_positions(columns) and max(columns) < len(record):
            return [record[columns[side]] for side in table.sides]
        if columns is None and len(record) == 2:
            return [record[side] for side in table.sides]
    if isinstance(record, str) and len(table.sides) == 1:
        return [record]
    raise table.error(number, f"each line must be one JSON object, not {excerpt(record)}.")


def _text(table: TableFile, number: int, side: int, value: Any) -> str:
    is_label = table.options.holds == "labels" and side == 1
    if is_label and isinstance(value, float) and value.is_integer():
        value = int(value)  # As pandas writes a column with gaps.
    if is_label and isinstance(value, float) and math.isnan(value):
        value = None
    if is_label and isinstance(value, list):
        value = join_labels([_text(table, number, side, each) for each in value])
    if isinstance(value, int | float) and (is_label or (table.options.template and side != 1)):
        return json.dumps(value)
    if value is None:
        return ""
    if not isinstance(value, str) or re.search("[\ud800-\udfff]", value):
        raise table.error(number, f"{excerpt(value)} is not text.")
    return value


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
