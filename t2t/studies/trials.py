"""One trial of a sweep: a trainer in a process of its own, and the values that it has reached."""

import contextlib
import ctypes
import os
import signal
import subprocess
import sys
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import filelock

from t2t import gpus
from t2t.distribute.launch import PR_SET_PDEATHSIG, share
from t2t.studies.summaries import lines_of


def claim(folder: Path) -> filelock.BaseFileLock | None:
    """A lock that the system frees if the sweep dies. None if another sweep holds it."""
    lock = filelock.FileLock(folder.with_name(f".{folder.name}.lock"))
    with contextlib.suppress(filelock.Timeout):
        lock.acquire(blocking=False)
        return lock
    return None


class Trial:
    """It has one of `slots` equal shares of the cores and the GPUs.

    Attributes:
        asked: Optuna's trial.
        is_pruned: Whether it was told to stop for being poor.
    """

    def __init__(
        self, asked: Any, folder: Path, lock: filelock.BaseFileLock, slot: int, slots: int
    ) -> None:
        self.asked, self.folder, self.slot, self.is_pruned = asked, folder, slot, False
        self.lock, self._slots = lock, slots
        self._errors = tempfile.TemporaryFile()  # noqa: SIM115 (`close` does)

    def start(self, flags: Sequence[str]) -> None:
        environment = dict(os.environ)
        if count := len(gpus.present()):
            listed = os.environ.get("CUDA_VISIBLE_DEVICES", ",".join(map(str, range(count))))
            own = share(listed.split(",")[:count], self.slot, self._slots)
            environment["CUDA_VISIBLE_DEVICES"] = ",".join(own)
        self.folder.mkdir(parents=True, exist_ok=True)
        with filelock.FileLock(self.folder / ".lock"):  # A killed trainer takes a moment to end.
            pass
        self._process = subprocess.Popen(
            [sys.executable, "-m", "t2t.bin.t2t_trainer", *flags, f"--output_dir={self.folder}"],
            env=environment,
            stdin=subprocess.DEVNULL,
            stdout=self._errors,
            stderr=self._errors,
            preexec_fn=self._prepare,
            process_group=0,  # So that Ctrl-C reaches it once, from us.
        )

    def _prepare(self) -> None:
        if sys.platform == "linux":
            os.sched_setaffinity(0, share(sorted(os.sched_getaffinity(0)), self.slot, self._slots))
            ctypes.CDLL(None).prctl(PR_SET_PDEATHSIG, signal.SIGKILL)

    def status(self) -> int | None:
        return self._process.poll()

    def values(self, metric: str) -> Mapping[int, float]:
        """By step."""
        return {x["step"]: x[metric] for x in lines_of(self.folder, "eval") if metric in x}

    def stop(self) -> None:
        """The trainer saves first."""
        self._process.terminate()

    def close(self) -> str:
        """Waits for the trainer, and returns the last line that it wrote."""
        self._process.wait()
        with self._errors:
            self._errors.seek(max(self._errors.seek(0, os.SEEK_END) - 4096, 0))
            lines = self._errors.read().decode(errors="replace").strip().splitlines()
        return "".join(lines[-1:]).removeprefix("t2t-trainer: ")
