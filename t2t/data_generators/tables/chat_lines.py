"""Chats from a JSON Lines file, in which each line has `messages`."""

import itertools
import json
import re
from collections.abc import Iterator
from typing import Any

from t2t.data_generators.tables.table_file import TableFile
from t2t.data_generators.vocabularies import chats
from t2t.errors import UserError, excerpt

_KEYS = ("messages", "conversation", "conversations")
_LOOKED_AT = 20


def has_chats(table: TableFile) -> bool:
    """Whether it starts with a list of messages, and no other columns were asked for.

    In a file that is named as JSON, that may follow other lines, which `read_chats` then refuses.
    """
    lines = (line.strip() for line in table.lines() if line.strip())
    is_json = bool({".json", ".jsonl"} & {each.lower() for each in table.path.suffixes})
    start = "".join(itertools.islice(lines, _LOOKED_AT if is_json else 1))
    has_key = re.search(rf'"({"|".join(_KEYS)})"\s*:\s*\[', start, re.IGNORECASE)
    return bool(has_key) and (is_json or start[0] in "{[") and not table.columns


def read_chats(table: TableFile) -> Iterator[chats.Messages]:
    for number, line in enumerate(table.lines(), 1):
        try:
            if line.strip():
                yield chats.checked(_messages(line))
        except UserError as error:
            raise table.error(number, str(error)) from None


def _messages(line: str) -> Any:
    try:
        record = json.loads(line, strict=False)
    except (ValueError, RecursionError):
        record = None
    found = [x for k, x in record.items() if k.lower() in _KEYS] if isinstance(record, dict) else []
    if len(found) != 1:
        raise UserError(f'each line must be one JSON object with "messages", not {excerpt(line)}.')
    if any(value and key.lower() == "tools" for key, value in record.items()):
        raise UserError("it has tools, which t2t does not take.")
    return found[0]
