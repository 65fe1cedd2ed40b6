"""Notes the files that a user's problem reads, so that they can count as its sources."""

import contextlib
import functools
import os
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from tensorflow.python.lib.io import file_io

_LIBRARIES = [f"{prefix}/lib" for prefix in ("/usr", sys.prefix, sys.base_prefix)]
_NOT_DATA = "/proc", "/sys", "/dev", "/etc", *_LIBRARIES
_CODE = (".py", ".pyc", ".so")

# While a watch is on, it holds for each path whether it was only read.
_watches: list[dict[str, bool]] = []


def note(path: Any, is_read: bool = True) -> None:
    """A reader that opens files outside Python calls this itself."""
    if _watches and isinstance(path, str | bytes | os.PathLike):
        name = os.path.abspath(os.fsdecode(path))
        _watches[-1][name] = is_read and _watches[-1].get(name, True)


@functools.cache
def _listen() -> None:
    """Python has no way to remove such a hook."""

    def on_event(event: str, arguments: tuple[Any, ...]) -> None:
        if event == "open":
            note(arguments[0], not arguments[2] & (os.O_WRONLY | os.O_RDWR))

    sys.addaudithook(on_event)


@contextlib.contextmanager
def watch(found: set[str]) -> Iterator[None]:
    """Adds to `found` what Python and `tf.io.gfile` open only for reading, apart from code."""
    _listen()
    plain = file_io.FileIO.__init__

    def noting(self: Any, name: Any, mode: str, *more: Any, **named: Any) -> None:
        note(name, mode in ("r", "rb"))
        plain(self, name, mode, *more, **named)

    _watches.append({})
    file_io.FileIO.__init__ = noting
    try:
        yield
    finally:
        file_io.FileIO.__init__ = plain
        found.update(path for path, is_read in _watches.pop().items() if is_read and _is_data(path))


def _is_data(name: str) -> bool:
    path = Path(name)
    is_system = "site-packages" in path.parts or any(map(path.is_relative_to, _NOT_DATA))
    return not is_system and path.suffix not in _CODE and path.is_file()
