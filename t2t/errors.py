"""The error for a user's mistake, and helpers that word it."""

import difflib
import importlib
import re
from collections.abc import Iterable, Mapping
from typing import Any, TypeVar

T = TypeVar("T")

_MOST_NAMES_LISTED = 12


class UserError(ValueError):
    """A mistake in settings or data. Commands print its message and no traceback."""


class BadFileError(UserError):
    """A media file that cannot be read. Users may choose to skip these."""


class Interrupted(SystemExit):
    """A stop that was asked for. It exits with 128 plus the signal's number, as a shell reports."""


def import_extra(module: str, extra: str) -> Any:
    """Imports a module that one of our extras installs."""
    try:
        return importlib.import_module(module)
    except ImportError:
        name, install = module.partition(".")[0], f"pip install '.[{extra}]'"
        raise UserError(f"This needs {name}. In a copy of t2t, run: {install}") from None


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
