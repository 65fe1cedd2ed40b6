"""Files that appear whole or not at all, versioned JSON, hashes and directory locks."""

import contextlib
import fcntl
import glob
import hashlib
import json
import os
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

import filelock

from t2t.errors import UserError

PARTIAL_SUFFIX = ".partial"


class NewerFormatError(UserError):
    """A later release wrote this. It is not damaged, so nothing may replace it."""


def cache_dir() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "t2t").absolute()


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[IO[bytes]]:
    """Opens a file that takes the name `path` only once it is whole and on disk.

    It has the mode of the file that it replaces, from its first byte on.
    """
    partial = path.with_name(f".{path.name}.{os.getpid()}{PARTIAL_SUFFIX}")
    try:
        _clear_partials(path)
        with partial.open("wb") as file:
            with contextlib.suppress(OSError):  # Some file systems have no locks, or no modes.
                fcntl.flock(file, fcntl.LOCK_EX)
            with contextlib.suppress(OSError):
                shutil.copymode(path, partial)
            yield file
            file.flush()
            os.fsync(file.fileno())
            partial.replace(path)
    except OSError as error:
        if error.filename in (None, str(partial)):
            error.filename = str(path)
        raise
    finally:
        partial.unlink(missing_ok=True)


def _clear_partials(path: Path) -> None:
    """Those of writers that were killed. A live one holds a lock on its own."""
    for partial in path.parent.glob(f".{glob.escape(path.name)}.[0-9]*{PARTIAL_SUFFIX}"):
        with contextlib.suppress(OSError), partial.open("rb") as file:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
            partial.unlink()


@contextlib.contextmanager
def staged(path: Path) -> Iterator[Path]:
    """A folder to fill, which then appears as `path`, whole or not at all."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(PARTIAL_SUFFIX, ".", path.parent) as scratch:
        (folder := Path(scratch, "staged")).mkdir()
        yield folder
        folder.replace(path)


def write_bytes(path: Path, data: bytes) -> None:
    with replacing(path) as file:
        file.write(data)


def write_json(path: Path, value: object) -> None:
    write_bytes(path, (json.dumps(value, indent=2) + "\n").encode())


def read_json(path: Path) -> dict[str, Any]:
    """Reads a file that holds one JSON object."""
    try:
        value = json.loads(path.read_bytes())
    except ValueError as error:
        raise UserError(f"{path} is damaged: {error}.") from None
    if not isinstance(value, dict):
        raise UserError(f"{path} is damaged: it does not hold a JSON object.")
    return value


def versioned(value: Any, path: Path, newest: int, keys: tuple[str, ...]) -> dict[str, Any]:
    """Checks that what was read from `path` has a `format_version` up to `newest`, and `keys`."""
    version = value.get("format_version")
    if isinstance(version, int) and version > newest:
        raise NewerFormatError(
            f"{path} has format version {version}, and this t2t reads up to {newest}. Upgrade t2t."
        )
    if missing := [key for key in ("format_version", *keys) if key not in value]:
        raise UserError(f"{path} is damaged: it lacks {', '.join(missing)}.")
    return value


def sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


@contextlib.contextmanager
def locked(path: Path, busy_message: str, wait: bool = False) -> Iterator[None]:
    """Holds a lock that the system frees if the process dies. Refuses a taken one, or waits."""
    lock = filelock.FileLock(path)
    try:
        lock.acquire(blocking=wait)
    except filelock.Timeout:
        raise UserError(busy_message) from None
    try:
        yield
    finally:
        lock.release()
