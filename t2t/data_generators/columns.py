"""Which two columns of a table, or keys of a JSON object, hold the source and the target."""

import re
from collections.abc import Sequence

# Two names, or two positions counted from 0.
Columns = Sequence[str] | Sequence[int]

_SOURCES = {"inputs", "input", "source", "src", "sources", "text", "question", "prompt"}
_TARGETS = {"targets", "target", "tgt", "trg", "output", "outputs", "translation", "answer"}
_TARGETS |= {"summary", "label", "completion", "response", "reference"}


def plain(name: str) -> str:
    """A column's name without its case, quotes and spacing."""
    return re.sub(r"[\s_-]+", "_", name.strip().strip("\"'#").strip().casefold())


def locate(names: Sequence[str], columns: Columns | None) -> tuple[int, int] | None:
    """The positions of the source and the target in a header. None if it does not name both once.

    With no `columns` it looks for the usual names, also with a suffix as in `source_text`.
    """
    found = [plain(name) for name in names]
    if columns is None:
        found = [re.sub(r"(?<=.)_(text|sentence)$", "", name) for name in found]
        wanted = [_SOURCES, _TARGETS]
    else:
        wanted = [{plain(str(column))} for column in columns]
    sources, targets = ([i for i, name in enumerate(found) if name in each] for each in wanted)
    return (sources[0], targets[0]) if len(sources) == len(targets) == 1 else None


def are_positions(columns: Columns | None) -> bool:
    return columns is not None and all(isinstance(column, int) for column in columns)
