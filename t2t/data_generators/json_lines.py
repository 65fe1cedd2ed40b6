"""Pairs from a JSON Lines file."""

import json
import re
from collections.abc import Iterator
from typing import Any

from t2t.data_generators.columns import are_positions, locate
from t2t.data_generators.table_file import TableFile
from t2t.errors import excerpt


def json_pairs(table: TableFile) -> Iterator[tuple[str, str]]:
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
        source, target = _values(table, number, record)
        if table.options.holds == "labels" and isinstance(target, float) and target.is_integer():
            target = int(target)  # As pandas writes a column with gaps.
        if table.options.holds == "labels" and isinstance(target, int):
            target = json.dumps(target)
        yield _text(table, number, source), _text(table, number, target)


def _values(table: TableFile, number: int, record: Any) -> list[Any]:
    columns: Any = table.options.columns
    if isinstance(record, dict):
        if found := locate(list(record), columns, table.options.holds):
            table.warn_of_choice(list(record), found)
            return [list(record.values())[index] for index in found]
        raise table.error(
            number,
            f"cannot tell the source and the target among the keys {excerpt(list(record))}. "
            f"Name them with {table.options.owner}columns.",
        )
    if isinstance(record, list) and not any(isinstance(item, dict) for item in record):
        if are_positions(columns) and max(columns) < len(record):
            return [record[index] for index in columns]
        if columns is None and len(record) == 2:
            return record
    raise table.error(number, f"each line must be one JSON object, not {excerpt(record)}.")


def _text(table: TableFile, number: int, value: Any) -> str:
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
