"""Turns SIGTERM and Ctrl-C into a request to stop at the next safe point."""

import contextlib
import signal
import threading
from collections.abc import Callable, Iterator
from typing import Any

from t2t.errors import Interrupted

_SIGNALS = (signal.SIGTERM, signal.SIGINT)


@contextlib.contextmanager
def deferred_interrupts() -> Iterator[Callable[[], None]]:
    """Gives a function that raises Interrupted once a signal has come. A second one kills."""
    received: list[int] = []

    def note(number: int, frame: Any) -> None:
        received.append(number)
        signal.signal(number, signal.SIG_DFL)

    def check() -> None:
        if received:
            raise Interrupted(128 + received[0])

    is_main = threading.current_thread() is threading.main_thread()
    before = {number: signal.signal(number, note) for number in _SIGNALS if is_main}
    try:
        yield check
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)
