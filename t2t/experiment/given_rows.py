"""Examples in memory, written as files for the problems of own files to read."""

import hashlib
import json
import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from t2t import storage
from t2t.errors import UserError, excerpt

# The columns of rows with three values.
PAIR_COLUMNS = ("first", "second", "label")
# The options of rows with two. A problem finds those columns by itself.
USUAL = {"columns": ("source", "target")}


def as_files(given: Any, problem: str, folder: Path, name: str) -> tuple[Any, dict[str, Any]]:
    """Returns the files of a split, and any options that they need.

    A file's name holds a hash of its rows, so other rows never replace it.
    """
    if isinstance(given, str | os.PathLike):
        return os.fspath(given), {}
    if hasattr(given, "columns") and hasattr(given, "to_json"):  # A data frame.
        given = json.loads(given.to_json(orient="records", double_precision=15, date_format="iso"))
    if not isinstance(given, Iterable) or isinstance(given, Mapping) or not (rows := list(given)):
        raise UserError(f"{name} must be files or a list of examples, not {excerpt(given)}.")
    is_text = problem == "text2self_files"
    if all(_is_file(row, needs_to_exist=is_text) or _are_files(row) for row in rows):
        return [os.fspath(x) if _is_file(x) else [*map(os.fspath, x)] for x in rows], {}
    if is_text and all(isinstance(row, str) for row in rows):
        lines, suffix, options = [f"{row}\n" for row in rows], "txt", {}
    else:
        records = [_record(row, problem, f"{name}[{index}]") for index, row in enumerate(rows)]
        lines, suffix = [json.dumps(each, default=_plain) + "\n" for each in records], "jsonl"
        is_ours = tuple(records[0]) in (PAIR_COLUMNS, USUAL["columns"])
        options = {"columns": tuple(records[0])} if is_ours else {}
    data = "".join(lines).encode(errors="surrogatepass")
    path = folder / f"{name}-{hashlib.sha256(data).hexdigest()[:12]}.{suffix}"
    if not (path.is_file() and path.read_bytes() == data):
        folder.mkdir(parents=True, exist_ok=True)
        storage.write_bytes(path, data)
    return str(path), options


def _is_file(value: Any, needs_to_exist: bool = False) -> bool:
    is_name = isinstance(value, str) and (not needs_to_exist or os.path.isfile(value))
    return is_name or isinstance(value, os.PathLike)


def _are_files(row: Any) -> bool:
    return isinstance(row, list | tuple) and all(_is_file(x, needs_to_exist=True) for x in row)


def _record(row: Any, problem: str, where: str) -> Mapping[str, Any]:
    match row.tolist() if hasattr(row, "tolist") else row:
        case Mapping():
            return dict(row)
        case [Mapping(), *_]:
            return {"messages": list(row)}
        case [tokens, tags] if problem == "text2tags_files":
            return {"tokens": tokens.split() if isinstance(tokens, str) else tokens, "tags": tags}
        case [[first, second], label] | [first, second, label] if problem == "text2class_files":
            return dict(zip(PAIR_COLUMNS, (first, second, label), strict=True))
        case [str(path), target] if problem == "speech_files":
            return {"source": os.path.abspath(os.path.expanduser(path)), "target": target}
        case [source, target]:
            return {"source": source, "target": target}
    raise UserError(f"{where} must be an input and a target, or a dict, but is {excerpt(row)}.")


def _plain(value: Any) -> Any:
    if isinstance(value, os.PathLike):
        return os.path.abspath(value)
    if isinstance(value, set | frozenset):
        return sorted(value)
    if hasattr(value, "tolist"):
        return value.tolist()
    raise UserError(f"An example holds {excerpt(value)}, which is no text, number or list.")
