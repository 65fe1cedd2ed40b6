"""Where log messages go. Commands and `t2t.train` set this up. All else just logs under "t2t"."""

import contextlib
import importlib
import logging
import sys
import warnings
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import tqdm

LEVELS = {
    "debug": logging.DEBUG,
    "info": logging.INFO,
    "warning": logging.WARNING,
    "error": logging.ERROR,
}

_ROOT = logging.getLogger("t2t")


class _Console(logging.Handler):
    """Writes to standard error, above any progress bar."""

    def __init__(self, level: int) -> None:
        super().__init__(level)
        self._said: set[str] = set()

    def emit(self, record: logging.LogRecord) -> None:
        if getattr(record, "once", False):
            if record.getMessage() in self._said:
                return
            self._said.add(record.getMessage())
        if not getattr(record, "file_only", False):
            prefix = f"{record.levelname.title()}: " if record.levelno > logging.INFO else ""
            with contextlib.suppress(OSError):  # A closed terminal must not end a run.
                tqdm.tqdm.write(prefix + record.getMessage(), sys.stderr)


@contextlib.contextmanager
def _attached(handler: logging.Handler) -> Iterator[None]:
    before = _ROOT.level, _ROOT.propagate
    _ROOT.setLevel(min(handler.level, _ROOT.getEffectiveLevel()))
    _ROOT.propagate = False
    _ROOT.addHandler(handler)
    try:
        yield
    finally:
        _ROOT.removeHandler(handler)
        _ROOT.setLevel(before[0])
        _ROOT.propagate = before[1]
        with contextlib.suppress(OSError):
            handler.close()


def to_console(level: int) -> contextlib.AbstractContextManager[None]:
    return _attached(_Console(level))


class _File(logging.FileHandler):
    def handleError(self, record: logging.LogRecord) -> None:
        """Stays silent on a full disk. The next checkpoint or line of metrics reports that."""


def to_file(path: Path) -> contextlib.AbstractContextManager[None]:
    """Appends all messages from the info level up, whatever the console shows."""
    handler = _File(path, encoding="utf-8", errors="backslashreplace")
    handler.setLevel(min(logging.INFO, _ROOT.getEffectiveLevel()))
    handler.setFormatter(logging.Formatter("%(asctime)s %(levelname)s %(message)s"))
    return _attached(handler)


def said_once(name: str) -> logging.LoggerAdapter:
    """A logger whose messages the console does not repeat, for a file that is read many times."""
    return logging.LoggerAdapter(logging.getLogger(name), {"once": True})


def shows_progress() -> bool:
    """Whether to draw progress bars: on a terminal, and in a notebook."""
    consoles = [handler for handler in _ROOT.handlers if isinstance(handler, _Console)]
    is_watched = sys.stderr.isatty() or type(sys.stderr).__module__.startswith("ipykernel")
    return is_watched and any(handler.level <= logging.INFO for handler in consoles)


def progress(items: Iterable[Any] | None = None, shown: bool = True, **options: Any) -> tqdm.tqdm:
    """A bar, which in a notebook is a widget if that can be had. It takes tqdm's options."""
    with warnings.catch_warnings(action="ignore"):  # That there are no widgets.
        kind = importlib.import_module("tqdm.auto").tqdm
    return kind(items, disable=not (shown and shows_progress()), **options)
