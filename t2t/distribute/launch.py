"""Starts the workers of one job on this machine, and starts them again after a failure."""

import contextlib
import ctypes
import logging
import os
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Sequence
from typing import Any

from t2t import gpus
from t2t.distribute.cluster import RESTART_STATUS, Cluster
from t2t.errors import UserError

_log = logging.getLogger(__name__)

_MOST_WORKERS = 256
# After one worker has failed, the others get this long to end with their own message.
_GRACE_SECONDS = 5
PR_SET_PDEATHSIG = 1
_STOPPED = 128 + signal.SIGTERM, 128 + signal.SIGINT  # The statuses of a worker that has saved.


def launch(workers: int, trainer_flags: Sequence[str], max_restarts: int) -> int:
    """Returns the exit status. SIGTERM and Ctrl-C are passed on, and end the job for good."""
    if not 1 <= workers <= _MOST_WORKERS:
        raise UserError(f"--workers must be from 1 to {_MOST_WORKERS}, but is {workers}.")
    running: list[subprocess.Popen] = []
    signals: list[int] = []

    def pass_on(number: int, frame: Any) -> None:
        signals.append(number)
        for process in running:
            process.send_signal(number)

    before = {each: signal.signal(each, pass_on) for each in (signal.SIGTERM, signal.SIGINT)}
    try:
        for restarts in range(max_restarts + 1):
            addresses = _free_addresses(workers)
            running.clear()
            for index in range(workers):
                running.append(_start(Cluster(addresses, index), trainer_flags))
            statuses = _wait(running)
            if signals or not any(statuses):
                return 128 + signals[0] if any(statuses) else 0
            if all(each in _STOPPED for each in statuses):
                return statuses[0] or 0
            failures = "; ".join(_describe(*each) for each in enumerate(statuses) if each[1] != 0)
            if not any(each and (each < 0 or each == RESTART_STATUS) for each in statuses):
                raise UserError(f"A restart would not mend this: {failures}.")
            if restarts < max_restarts:
                _log.warning("%s. Restart %d of %d.", failures, restarts + 1, max_restarts)
        raise UserError(f"Giving up after --max_restarts={max_restarts}: {failures}.")
    finally:
        _kill(running)
        for number, handler in before.items():
            signal.signal(number, handler)


def _free_addresses(count: int) -> tuple[str, ...]:
    with contextlib.ExitStack() as stack:
        sockets = [
            stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)
        ]
        return tuple(f"127.0.0.1:{each.getsockname()[1]}" for each in sockets)


def share(items: Sequence[Any], index: int, count: int) -> Sequence[Any]:
    """One of so many equal shares. Where there are fewer items, each is in several."""
    each = len(items) // count
    return items[index * each :][:each] or [items[index % len(items)]]


def _start(cluster: Cluster, flags: Sequence[str]) -> subprocess.Popen:
    environment = {**os.environ, "TF_CONFIG": cluster.to_json()}
    place = cluster.index, cluster.size
    if count := len(gpus.present()):
        listed = os.environ.get("CUDA_VISIBLE_DEVICES", ",".join(map(str, range(count))))
        # NCCL refuses two workers on one GPU, so any that is left over gets none.
        own = share(listed.split(",")[:count], *place) if cluster.index < count else []
        environment["CUDA_VISIBLE_DEVICES"] = ",".join(own)

    def prepare() -> None:
        if sys.platform == "linux":
            os.sched_setaffinity(0, share(sorted(os.sched_getaffinity(0)), *place))
            ctypes.CDLL(None).prctl(PR_SET_PDEATHSIG, signal.SIGKILL)

    quiet = ["--verbosity=error"] if cluster.index else []
    process = subprocess.Popen(
        [sys.executable, "-m", "t2t.bin.t2t_trainer", *flags, *quiet],
        env=environment,
        stdin=subprocess.DEVNULL,
        preexec_fn=prepare,
        process_group=0,  # So that Ctrl-C reaches it once, from us.
    )
    _log.info("Worker %d is process %d.", cluster.index, process.pid)
    return process


def _wait(processes: Sequence[subprocess.Popen]) -> list[int | None]:
    """The exit status of each. None is a worker that outlasted a failure, and had to be killed."""
    deadline = float("inf")
    while None in (statuses := [each.poll() for each in processes]) and time.monotonic() < deadline:
        if any(each and each not in _STOPPED for each in statuses):
            deadline = min(deadline, time.monotonic() + _GRACE_SECONDS)
        time.sleep(0.05)
    _kill(processes)
    return statuses


def _kill(processes: Sequence[subprocess.Popen]) -> None:
    for process in processes:
        process.kill()
        process.wait()


def _describe(index: int, status: int | None) -> str:
    if status is None:
        return f"worker {index} had to be killed"
    how = f"was ended by signal {-status}" if status < 0 else f"exited with status {status}"
    return f"worker {index} {how}"
