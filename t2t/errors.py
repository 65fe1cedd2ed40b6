"""The error for a user's mistake, and helpers that word it."""

import difflib
import re
from collections.abc import Iterable, Mapping
from typing import TypeVar

T = TypeVar("T")

_MOST_NAMES_LISTED = 12


class UserError(ValueError):
    """A mistake in settings or data. Commands print its message and no traceback."""


def unknown_name(kind: str, name: object, known: Iterable[str], hint: str = "") -> UserError:
    """Returns the error for a name that is not among `known`, with the nearest that are."""
    names = sorted(known)
    message = f"Unknown {kind} {excerpt(name)}."
    if nearest := difflib.get_close_matches(str(name)[:200], names, n=3):
        message += f" Did you mean {' or '.join(nearest)}?"
    elif 0 < len(names) <= _MOST_NAMES_LISTED:
        message += f" Choose from: {', '.join(names)}."
    return UserError(f"{message} {hint}".rstrip())


def choose(kind: str, name: object, table: Mapping[str, T]) -> T:
    """Returns `table[name]`, or raises the error for an unknown name."""
    if not isinstance(name, str) or name not in table:
        raise unknown_name(kind, name, table)
    return table[name]


def excerpt(value: object, width: int = 80) -> str:
    """Returns `repr(value)`, shortened to fit in a message."""
    text = re.sub(r"\n\s*", " ", repr(value))  # An array prints on several lines.
    return text if len(text) <= width else text[: width - 3] + "..."
