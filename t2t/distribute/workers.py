"""The workers' own line to each other: small messages, and heartbeats.

A TensorFlow collective waits for ever on a worker that has stopped or never came, and does not
name one that has died. So each worker keeps a connection to the chief. It is made on the chief's
own port, before TensorFlow's server takes that over, so a job needs no further port.
"""

import contextlib
import json
import logging
import os
import queue
import socket
import struct
import threading
import time
from collections.abc import Iterator
from typing import Any, NoReturn

from t2t.distribute.cluster import RESTART_STATUS, Cluster
from t2t.errors import Interrupted, UserError

_log = logging.getLogger(__name__)

_HEADER = struct.Struct("<Q")
_GREETING_BYTES = 2**20
_GREETING_SECONDS = 5
_LOST_CONTACT = ("UnavailableError", "AbortedError", "DeadlineExceededError")  # TensorFlow's.
_LEAST_CONNECTING_SECONDS = 60
_BEATS = 5  # In each timeout.


class _Link:
    """A connection that carries JSON messages, each a pair of a kind and a value."""

    def __init__(self, connection: socket.socket, timeout: float) -> None:
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        connection.settimeout(timeout)
        self.connection, self._reader = connection, connection.makefile("rb")
        self._sending = threading.Lock()
        self.values: queue.SimpleQueue = queue.SimpleQueue()

    def send(self, kind: str, value: Any = None) -> None:
        """A failure is left for the thread that reads the link to find."""
        data = json.dumps([kind, value]).encode()
        with self._sending, contextlib.suppress(OSError):
            self.connection.sendall(_HEADER.pack(len(data)) + data)

    def receive(self, limit: int = 2**40) -> tuple[str, Any]:
        try:
            [size] = _HEADER.unpack(self._reader.read(_HEADER.size))
            kind, value = json.loads(self._reader.read(size) if size <= limit else b"")
        except (struct.error, ValueError, TypeError):
            raise ConnectionError from None
        return kind, value

    def close(self) -> None:
        self._reader.close()
        self.connection.close()


class Workers(contextlib.AbstractContextManager):
    """Entering waits until all workers are there. Inside, the loss of one ends this process."""

    def __init__(self, cluster: Cluster = Cluster(), timeout: float = 0) -> None:  # noqa: B008
        self.cluster, self._timeout = cluster, timeout
        self.index, self.size, self.is_chief = cluster.index, cluster.size, cluster.index == 0
        self._links: dict[int, _Link] = {}
        self._is_leaving = threading.Event()
        self._ending = threading.Lock()

    def __enter__(self) -> "Workers":
        if self.size > 1:
            if self._timeout < 1:
                raise UserError("--worker_timeout_secs must be at least 1.")
            _log.info(
                "This is %s of %d. Waiting for all.", self.cluster.name(self.index), self.size
            )
            (self._admit if self.is_chief else self._join)(time.monotonic() + self._timeout)
        return self

    def gather(self, value: Any = None) -> list[Any]:
        """Every worker calls it together. Each gets the JSON values of all, in order."""
        if not self.is_chief:
            self._links[0].send("value", value)
            return self._links[0].values.get()
        values = [value, *(self._links[index].values.get() for index in range(1, self.size))]
        self._tell_all("value", values)
        return values

    @contextlib.contextmanager
    def connecting(self) -> Iterator[None]:
        """Bounds TensorFlow's start, which needs every worker's port, and not only the chief's."""
        seconds = max(self._timeout, _LEAST_CONNECTING_SECONDS)
        cause = (
            f"TensorFlow did not connect the workers within {seconds:g} s. Each must reach all of "
            f"{', '.join(self.cluster.addresses)}"
        )
        timer = threading.Timer(seconds, self._end, [cause, RESTART_STATUS])
        if self.size > 1:
            timer.start()
        try:
            yield
        finally:
            timer.cancel()

    def __exit__(self, kind: Any, error: BaseException | None, traceback: Any) -> None:
        if self.size == 1:
            return
        if error is None or isinstance(error, Interrupted):
            self.gather()
            self._is_leaving.set()
            self._tell_all("done")
            return
        text = repr(error) if isinstance(error, SystemExit) else str(error)
        lines = [line for line in text.splitlines() if line.strip()] or [type(error).__name__]
        name = self.cluster.name(self.index)
        if type(error).__name__ in _LOST_CONTACT:
            time.sleep(1)  # If a worker has died, the thread that names it has the better message.
            cause = next((line for line in lines if "ollective ops is aborted" in line), lines[0])
            self._end(f"{name} lost contact with the others: {cause}", RESTART_STATUS)
        self._ending.acquire()
        self._is_leaving.set()
        self._tell_all("end", [f"{name} failed: {lines[0]}", 1])

    def _admit(self, deadline: float) -> None:
        host, port = self.cluster.chief
        try:
            is_local = host in ("localhost", "127.0.0.1")
            both = not is_local and socket.has_dualstack_ipv6()
            server = socket.create_server(
                ("127.0.0.1" if is_local else "", port),
                family=socket.AF_INET6 if both else socket.AF_INET,
                dualstack_ipv6=both,
                backlog=self.size,
            )
        except OSError as error:
            raise UserError(f"Cannot listen as {self.cluster.name(0)}: {error}.") from None
        with server:
            while missing := [i for i in range(1, self.size) if i not in self._links]:
                if (left := deadline - time.monotonic()) <= 0:
                    names = ", ".join(map(self.cluster.name, missing))
                    self._end(f"{names} did not join {self._within()}", RESTART_STATUS)
                server.settimeout(left)
                with contextlib.suppress(TimeoutError):
                    self._greet(_Link(server.accept()[0], _GREETING_SECONDS), missing)
        # No worker may start TensorFlow while this server would answer for the chief.
        self._tell_all("value")

    def _greet(self, link: _Link, missing: list[int]) -> None:
        """Anything that is not one of our missing workers, such as a health check, is sent away."""
        with contextlib.suppress(OSError):
            _, greeting = link.receive(_GREETING_BYTES)
            for index in missing:
                if greeting == Cluster(self.cluster.addresses, index).to_json():
                    link.connection.settimeout(self._timeout)
                    self._watch(index, link)
                    return
            link.send("end", ["the chief has another TF_CONFIG, or has this worker already", 1])
        link.close()

    def _join(self, deadline: float) -> None:
        while True:
            try:
                left = max(deadline - time.monotonic(), 0.1)
                link = _Link(socket.create_connection(self.cluster.chief, left), self._timeout)
                break
            except OSError as error:
                if time.monotonic() > deadline:
                    silent = f"{self.cluster.name(0)} did not answer ({error}) {self._within()}"
                    self._end(silent, RESTART_STATUS)
                time.sleep(0.1)
        link.send("hello", self.cluster.to_json())
        self._watch(0, link)
        link.values.get()

    def _watch(self, index: int, link: _Link) -> None:
        self._links[index] = link
        threading.Thread(target=self._listen, args=(index, link), daemon=True).start()
        threading.Thread(target=self._beat, args=(link,), daemon=True).start()

    def _beat(self, link: _Link) -> None:
        while not self._is_leaving.wait(self._timeout / _BEATS):
            link.send("beat")

    def _listen(self, index: int, link: _Link) -> None:
        try:
            while (message := link.receive())[0] != "done":
                if message[0] == "value":
                    link.values.put(message[1])
                elif message[0] == "end":
                    self._end(*message[1])
        except TimeoutError:
            self._end(f"{self.cluster.name(index)} sent nothing {self._within()}", RESTART_STATUS)
        except OSError:
            self._end(f"{self.cluster.name(index)} has died, or cannot be reached", RESTART_STATUS)

    def _within(self) -> str:
        return f"within --worker_timeout_secs={self._timeout:g}"

    def _tell_all(self, kind: str, value: Any = None) -> None:
        for link in list(self._links.values()):
            link.send(kind, value)

    def _end(self, cause: str, status: int) -> NoReturn:
        """Exits at once, since the main thread may be inside a collective that will never end."""
        self._ending.acquire()
        if self._is_leaving.is_set():
            raise SystemExit  # Of this thread only.
        _log.error("The job has ended: %s.", cause.rstrip("."))
        self._tell_all("end", [cause, status])
        os._exit(status)
