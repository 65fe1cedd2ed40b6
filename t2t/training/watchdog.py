"""Ends a process that has stopped making progress, so that a stall cannot hold a job for ever."""

import contextlib
import faulthandler
import logging
import os
import threading
import time

from t2t.distribute.cluster import RESTART_STATUS

_log = logging.getLogger(__name__)

# Tracing, a batch of evaluation and a save may each take this many times as long as a step.
SLOW_WORK = 10
_STDERR = 2


class Watchdog(contextlib.AbstractContextManager):
    """With 0 seconds it does nothing.

    A thread names the stalled work. If native code holds the interpreter lock, that thread cannot
    run, and faulthandler's own timer ends the process a little later, with status 1.
    """

    def __init__(self, seconds: float) -> None:
        self._seconds = seconds
        self._awaited = ("", 0.0, float("inf"))
        self._closed = threading.Event()

    def __enter__(self) -> "Watchdog":
        if self._seconds:
            threading.Thread(target=self._watch, daemon=True).start()
        return self

    def __exit__(self, *exception: object) -> None:
        if self._seconds:
            self._closed.set()
            faulthandler.cancel_dump_traceback_later()

    def expect(self, work: str, allowance: float = 1) -> None:
        """Starts the clock again, for work that may take `allowance` times the seconds."""
        if self._seconds:
            limit = allowance * self._seconds
            self._awaited = work, limit, time.monotonic() + limit
            faulthandler.dump_traceback_later(limit + 2, file=_STDERR, exit=True)

    def _watch(self) -> None:
        while not self._closed.wait(0.25):
            work, limit, deadline = self._awaited
            if time.monotonic() > deadline:
                faulthandler.dump_traceback(_STDERR)
                _log.error(
                    "Watchdog: %s made no progress for %g s. See --watchdog_secs.", work, limit
                )
                os._exit(RESTART_STATUS)
