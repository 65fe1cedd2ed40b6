"""Our end of the bridge: a child process on two pipes, with a time limit on every wait."""

import collections
import contextlib
import os
import selectors
import shlex
import signal
import subprocess
import threading
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NoReturn

from t2t.bridge import messages
from t2t.errors import UserError, excerpt

Command = str | Sequence[str]

_POLL_SECONDS = 0.1
_EXIT_SECONDS = 2  # For a child that has closed its pipe, or whose pipes we have closed.
_LINES_KEPT, _LINE_BYTES = 5, 300
# Kills a group of processes once its input closes, as it does however this process ends.
_REAPER = "/bin/sh", "-c", 'read line; kill -s KILL -- "-$0" 2> /dev/null'
_RASR_MODULE = (
    f"--*.pymod-path={Path(__file__).parents[2]}",
    "--*.pymod-name=t2t.bridge.rasr",
    "--*.pymod-config={pipes}",
)
RASR_DATA = ("--*.trainer=python-trainer", *_RASR_MODULE)
RASR_CONTROL = ("--*.python-control-enabled=true", *_RASR_MODULE)


class ChildError(UserError):
    """A child process has died, stalled or sent garbage."""


def words_of(command: Any) -> list[str]:
    """Text is split as a shell would split it, and no shell runs."""
    with contextlib.suppress(ValueError):
        words = shlex.split(command) if isinstance(command, str) else command
        if isinstance(words, list | tuple) and words and all(isinstance(x, str) for x in words):
            return list(words)
    raise UserError(f"A command is a line or a list of words, unlike {excerpt(command)}.")


class Child(contextlib.AbstractContextManager):
    """Leaving it ends the process, and any that the process started.

    The child finds its pipes in the variable `T2T_PIPES`, and in place of `{pipes}` in its words.
    """

    def __init__(self, command: Command, timeout: float, timeout_option: str) -> None:
        words = words_of(command)
        if timeout <= 0:
            raise UserError(f"{timeout_option} must be above 0.")
        self._name = excerpt(shlex.join(words), 120)
        self._timeout, self._timeout_option = timeout, timeout_option
        (self._incoming, c2p), (p2c, self._outgoing) = os.pipe(), os.pipe()
        pipes = f"c2p_fd:{c2p},p2c_fd:{p2c}"
        self._open, self._is_killed = [self._incoming, self._outgoing], False
        try:
            self._process = subprocess.Popen(
                [word.replace("{pipes}", pipes) for word in words],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                pass_fds=(c2p, p2c),
                env={**os.environ, messages.VARIABLE: pipes},
                start_new_session=True,  # Ctrl-C must not end it before we have saved.
            )
        except (OSError, ValueError) as error:
            self._close_pipes()
            cause = getattr(error, "strerror", error)
            raise ChildError(f"Cannot start the program {self._name}: {cause}.") from None
        finally:
            os.close(c2p)
            os.close(p2c)
        self._reaper = subprocess.Popen(
            [*_REAPER, str(self._process.pid)], stdin=subprocess.PIPE, start_new_session=True
        )
        for pipe in self._open:
            os.set_blocking(pipe, False)
        self._last_lines: collections.deque[bytes] = collections.deque(maxlen=_LINES_KEPT)
        self._listener = threading.Thread(target=self._listen, daemon=True)
        self._listener.start()

    def send(self, kind: str, **fields: Any) -> None:
        deadline = time.monotonic() + self._timeout
        try:
            data = memoryview(messages.encode(kind, fields))
            while data:
                self._wait(self._outgoing, selectors.EVENT_WRITE, deadline)
                data = data[os.write(self._outgoing, data) :]
        except BrokenPipeError:
            self._gone()
        except messages.MessageError as error:
            self.fail(f"cannot be sent a message: {error}")

    def receive(self, *kinds: str) -> tuple[str, dict[str, Any]]:
        """The next message, which must be of one of these kinds."""
        deadline = time.monotonic() + self._timeout

        def read(count: int) -> bytes:
            data = bytearray()
            while len(data) < count:
                self._wait(self._incoming, selectors.EVENT_READ, deadline)
                if not (part := os.read(self._incoming, min(count - len(data), 2**20))):
                    self._gone()
                data += part
            return bytes(data)

        try:
            kind, fields = messages.decode(read)
        except messages.MessageError as error:
            self.fail(f"sent something that is not a message: {error}")
        if kind not in kinds:
            self.fail(f"sent a message of the kind {excerpt(kind)}, and not {' or '.join(kinds)}")
        return kind, fields

    def finish(self) -> None:
        """Waits for it to exit, and refuses a failure."""
        self._close_pipes()
        try:
            if self._process.wait(self._timeout):
                self._gone()
        except subprocess.TimeoutExpired:
            self.fail(f"did not exit within {self._timeout_option}={self._timeout:g}")

    def fail(self, what: str) -> NoReturn:
        self._kill()
        lines = [line.decode(errors="replace").strip() for line in list(self._last_lines)]
        shown = " | ".join("".join(filter(str.isprintable, line)) for line in lines)
        output = f" Its last output: {shown}" if lines else ""
        raise ChildError(f"The program {self._name} {what}.{output}") from None

    def __exit__(self, kind: Any, *rest: object) -> None:
        self._close_pipes()
        try:
            with contextlib.suppress(subprocess.TimeoutExpired):
                self._process.wait(0 if kind else _EXIT_SECONDS)
        finally:
            self._kill()

    def _wait(self, pipe: int, event: int, deadline: float) -> None:
        with selectors.DefaultSelector() as selector:
            selector.register(pipe, event)
            while time.monotonic() < deadline:
                # A process that the child started may hold the pipe open after it has died.
                has_ended = self._process.poll() is not None
                if selector.select(_POLL_SECONDS):
                    return
                if has_ended:
                    self._gone()
        self.fail(f"has stalled: no whole message within {self._timeout_option}={self._timeout:g}")

    def _gone(self) -> NoReturn:
        try:
            status = self._process.wait(_EXIT_SECONDS)
        except subprocess.TimeoutExpired:
            self.fail("closed its pipe before it was done")
        if status < 0:
            self.fail(f"was ended by signal {-status}")
        self.fail(f"exited with status {status}{'' if status else ' before it was done'}")

    def _listen(self) -> None:
        assert self._process.stdout
        with self._process.stdout as output:
            for line in iter(lambda: output.readline(_LINE_BYTES), b""):
                if line.strip():
                    self._last_lines.append(line)

    def _kill(self) -> None:
        if self._is_killed:
            return
        self._is_killed = True
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(self._process.pid, signal.SIGKILL)
        self._reaper.kill()
        self._reaper.communicate()
        self._process.wait()
        self._listener.join(_EXIT_SECONDS)
        self._close_pipes()

    def _close_pipes(self) -> None:
        while self._open:
            os.close(self._open.pop())
