"""Downloads that are checked, and archives that stay in their folder."""

import fcntl
import logging
import os
import sys
import time
import zipfile
from pathlib import Path, PurePosixPath
from typing import IO, TYPE_CHECKING, Any

if TYPE_CHECKING or sys.version_info >= (3, 11, 4):
    import tarfile
else:  # Its own cannot keep members inside a folder.
    from backports import tarfile

from t2t import logs, storage
from t2t.data_generators.text_files import StrPath
from t2t.errors import UserError

__all__ = ["extract", "maybe_download"]

_log = logging.getLogger(__name__)

_TIMEOUT_SECONDS = 60
# The waits after failures that brought nothing new. One more failure ends the download.
_WAITS = (0.5, 1, 2)
_REFUSALS = set(range(400, 500)) - {408, 416, 429}
_BY_HAND = "Try again, or put the file at {} yourself."


def maybe_download(url: str, path: StrPath, sha256: str) -> Path:
    """Returns `path`. If it is missing, downloads it first and checks its SHA-256.

    A file that is there already is used as it is. A download that was cut off goes on.

    Args:
        url: Over HTTP or HTTPS.
        path: Where the file belongs.
        sha256: Its checksum, in hexadecimal.
    """
    path = Path(path)
    if path.exists():
        return path
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{path.name}.{sha256[:12]}.download")
    with partial.open("ab") as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        if path.exists():  # Another process was fetching it.
            return path
        try:
            fetch(url, file, path)
        finally:
            if not partial.stat().st_size:
                partial.unlink()
        if (found := storage.sha256(partial)) != sha256.lower():
            partial.unlink()
            raise UserError(
                f"The download of {url} is damaged or has changed: its SHA-256 is {found}, "
                f"not {sha256}. {_BY_HAND.format(path)}"
            )
        os.fsync(file.fileno())
        partial.replace(path)
    return path


def fetch(url: str, file: IO[bytes], destination: Path) -> None:
    """Adds the rest to `file`, and checks only the length.

    `destination` is where a user could put the data instead.
    """
    import pooch  # It takes a sixth of a second, and few commands need it.

    _log.info("Downloading %s", url)
    # A body that the server had compressed could not be resumed by its length.
    headers = {"Accept-Encoding": "identity"}
    furthest, waits = file.seek(0, os.SEEK_END), iter(_WAITS)

    def answered(response: Any, **_: Any) -> None:
        response.raw.read = response.raw.read1  # Otherwise a cut loses the block that it falls in.
        if response.status_code in (200, 416):  # It sends all, or has less than is here.
            file.truncate(file.seek(0))
        if version := response.headers.get("ETag") or response.headers.get("Last-Modified"):
            headers["If-Range"] = version  # A later try must not add the rest of another version.

    while True:
        asked = headers | {"Range": f"bytes={file.tell()}-"} if file.tell() else dict(headers)
        options = {"headers": asked, "hooks": {"response": answered}, "timeout": _TIMEOUT_SECONDS}
        try:
            return pooch.HTTPDownloader(logs.shows_progress(), 2**16, **options)(url, file, None)
        except OSError as error:
            if file.tell() > furthest:
                furthest, waits = file.tell(), iter(_WAITS)
            status = getattr(getattr(error, "response", None), "status_code", 500)
            is_final = isinstance(error, ValueError) or status in _REFUSALS
            if is_final or (wait := next(waits, None)) is None:
                by_hand = _BY_HAND.format(destination)
                raise UserError(f"Cannot download {url}: {error}. {by_hand}") from None
            _log.info("The download failed at %d bytes (%s), and goes on.", file.tell(), error)
            time.sleep(wait)


def extract(archive: StrPath, folder: StrPath) -> Path:
    """Unpacks an archive as a folder, unless that exists. It appears whole or not at all.

    Args:
        archive: A tar or zip file. One with a member that would land or link outside the folder is
            refused.
        folder: Where its members go. It is returned.
    """
    folder = Path(folder)
    if folder.exists():
        return folder
    with storage.staged(folder) as target:
        try:
            # A zip is known by its end, which may be that of a tar's last member.
            if tarfile.is_tarfile(archive) or not zipfile.is_zipfile(archive):
                with tarfile.open(archive) as tar:
                    tar.extractall(target, filter="data")
                    _check_end(tar.fileobj, tar.offset)
            else:
                with zipfile.ZipFile(archive) as zipped:
                    paths = (PurePosixPath(x.replace("\\", "/")) for x in zipped.namelist())
                    for path in (x for x in paths if x.is_absolute() or ".." in x.parts):
                        raise UserError(f"{str(path)!r} would land outside the folder.")
                    zipped.extractall(target)
        except Exception as error:  # Each compression's library has errors of its own.
            raise UserError(f"Refusing to unpack {archive}: {error}") from None
    return folder


def _check_end(stream: Any, offset: int) -> None:
    """`tarfile` takes a cut between members for the end. Reading on tests any checksum too."""
    stream.seek(offset)
    if stream.read(tarfile.BLOCKSIZE) != bytes(tarfile.BLOCKSIZE):
        raise EOFError("it is cut short or damaged.")
    while stream.read(2**20):
        continue
