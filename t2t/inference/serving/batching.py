"""Gathers the inputs of concurrent requests, so that a thread can work on many at once."""

import asyncio
import collections
import dataclasses
import threading
import time
from collections.abc import Callable, Hashable
from concurrent.futures import Future
from typing import Any

# After a batch, its clients send again within moments. A batch that is not full waits while they
# keep coming: with no pause this long, or that long until as many have come, and for a time in all.
_PAUSE_SECONDS, _PAUSE_FOR_EXPECTED, _PATIENCE_SECONDS = 0.002, 0.01, 0.06
_MOST_ENOUGHS = 4


class FullError(Exception):
    """The queue has no room."""


@dataclasses.dataclass(frozen=True)
class _Job:
    kind: Hashable
    items: list[Any]
    future: Future[list[Any]]
    is_call: bool = False


class Batcher:
    """Calls `work(kind, items)`, which gives a result for each, on the items of many jobs.

    One thread takes several batches at a time, which the work can sort. Several take one each.
    """

    def __init__(
        self,
        work: Callable[[Any, list[Any]], list[Any]],
        enough: int,
        capacity: int,
        threads: int = 1,
    ) -> None:
        self._work, self._enough, self._capacity = work, enough, capacity
        self._most = enough * (_MOST_ENOUGHS if threads == 1 else 1)
        self._gathering = threading.Lock()
        self._jobs: collections.deque[_Job] = collections.deque()
        self._waiting, self._is_closed = 0, False
        self._changed = threading.Condition()
        self._threads = [
            threading.Thread(None, self._run, "decoder", daemon=True) for _ in range(threads)
        ]
        for each in self._threads:
            each.start()

    def has_room(self, count: int) -> bool:
        return self._waiting + count <= self._capacity

    def submit(self, kind: Hashable, items: list[Any]) -> Future[list[Any]]:
        return self._add(_Job(kind, items, Future()))

    def call(self, function: Callable[[], Any]) -> Future[list[Any]]:
        """Has a thread call it in its turn. There is always room for one."""
        return self._add(_Job(object(), [function], Future(), is_call=True))

    def _add(self, job: _Job) -> Future[list[Any]]:
        with self._changed:
            if not (job.is_call or self.has_room(len(job.items))):
                raise FullError
            self._jobs.append(job)
            self._waiting += len(job.items)
            if len(self._jobs) == 1 or self._waiting >= self._enough:
                self._changed.notify()
        job.future.add_done_callback(
            lambda future: self._drop([job]) if future.cancelled() else None
        )
        return job.future

    def _drop(self, jobs: list[_Job]) -> None:
        with self._changed:
            gone = set(map(id, jobs))
            self._jobs = collections.deque(job for job in self._jobs if id(job) not in gone)
            self._waiting = sum(len(job.items) for job in self._jobs)

    def close(self) -> None:
        """Finishes the jobs that it has."""
        with self._changed:
            self._is_closed = True
            self._changed.notify()
        for each in self._threads:
            each.join()

    def _run(self) -> None:
        expected = 0
        while (jobs := self._take(expected)) or not self._is_closed:
            self._do([job for job in jobs if job.future.set_running_or_notify_cancel()])
            expected = self._waiting + sum(len(job.items) for job in jobs)

    def _take(self, expected: int) -> list[_Job]:
        """Jobs of the oldest's kind. The rest wait, and can still be cancelled."""
        with self._gathering, self._changed:
            self._changed.wait_for(lambda: self._jobs or self._is_closed)
            deadline, seen = time.monotonic() + _PATIENCE_SECONDS, 0
            enough = 0 if self._jobs and self._jobs[0].is_call else self._enough
            while seen < self._waiting < enough and time.monotonic() < deadline:
                seen = self._waiting
                self._changed.wait(_PAUSE_FOR_EXPECTED if seen < expected else _PAUSE_SECONDS)
            jobs, count = [], 0
            for job in self._jobs:
                if job.kind == self._jobs[0].kind and count < self._most:
                    jobs.append(job)
                    count += len(job.items)
            self._drop(jobs)
        return jobs

    def _do(self, jobs: list[_Job]) -> None:
        if not jobs:
            return
        try:
            items = [item for job in jobs for item in job.items]
            results = iter([items[0]()] if jobs[0].is_call else self._work(jobs[0].kind, items))
        except Exception as error:
            if not jobs[1:]:
                jobs[0].future.set_exception(error)
            for job in jobs if jobs[1:] else ():  # One's fault must not fail its companions.
                self._do([job])
            return
        for job in jobs:
            job.future.set_result([next(results) for _ in job.items])


class Inbox:
    """Hands futures' results to an event loop. Waking that costs as much as a request does, so
    those that end together share one waking."""

    def __init__(self) -> None:
        self._ended: collections.deque[asyncio.Future[None]] = collections.deque()
        self._is_waking = False

    async def result(self, future: Future[list[Any]]) -> list[Any]:
        ended = asyncio.get_running_loop().create_future()
        future.add_done_callback(lambda _: self._post(ended))
        try:
            await ended
        finally:
            future.cancel()
        return future.result()

    def _post(self, ended: asyncio.Future[None]) -> None:
        if ended.cancelled():  # Its loop may have closed.
            return
        self._ended.append(ended)
        if not self._is_waking:
            self._is_waking = True
            ended.get_loop().call_soon_threadsafe(self._deliver)

    def _deliver(self) -> None:
        self._is_waking = False
        while self._ended:
            if not (ended := self._ended.popleft()).cancelled():
                ended.set_result(None)
