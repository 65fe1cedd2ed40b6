"""Downloads that are checked, and archives that stay in their folder."""

import fcntl
import gzip
import http.client
import logging
import lzma
import os
import shutil
import tarfile
import time
import urllib.error
import urllib.request
import zipfile
import zlib
from pathlib import Path, PurePosixPath
from typing import IO, Any

import tqdm

from t2t import logs, storage
from t2t.data_generators.text_files import StrPath
from t2t.errors import UserError

__all__ = ["extract", "maybe_download"]

_log = logging.getLogger(__name__)

_TIMEOUT_SECONDS = 60
# The waits after failures that brought nothing new. One more failure ends the download.
_WAITS = (0.5, 1, 2)
_DAMAGE = (
    EOFError,
    KeyError,
    tarfile.TarError,
    zipfile.BadZipFile,
    gzip.BadGzipFile,
    zlib.error,
    lzma.LZMAError,
)
_REFUSALS = set(range(400, 500)) - {408, 429}
_BY_HAND = "Try again, or put the file at {} yourself."


def maybe_download(url: str, path: StrPath, sha256: str) -> Path:
    """Returns `path`. If it is missing, downloads it first and checks its SHA-256.

    A file that is there already is used as it is. A download that was cut off goes on.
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
    _log.info("Downloading %s", url)
    furthest, waits, headers = file.seek(0, os.SEEK_END), iter(_WAITS), dict[str, str]()
    while True:
        try:
            return _fetch_rest(url, file, headers)
        except (OSError, ValueError, http.client.HTTPException) as error:
            file.flush()
            if file.tell() > furthest:
                furthest, waits = file.tell(), iter(_WAITS)
            is_final = isinstance(error, ValueError) or getattr(error, "code", 500) in _REFUSALS
            if is_final or (wait := next(waits, None)) is None:
                by_hand = _BY_HAND.format(destination)
                raise UserError(f"Cannot download {url}: {error}. {by_hand}") from None
            _log.info("The download failed at %d bytes (%s), and goes on.", file.tell(), error)
            time.sleep(wait)


def _fetch_rest(url: str, file: IO[bytes], headers: dict[str, str]) -> None:
    """`headers` gets what keeps a later try from adding the rest of another version."""
    start = file.tell()
    request = urllib.request.Request(
        url, None, headers | {"Range": f"bytes={start}-"} if start else {}
    )
    try:
        response = urllib.request.urlopen(request, timeout=_TIMEOUT_SECONDS)
    except urllib.error.HTTPError as error:
        if error.code == 416 and start:  # What is here is all of it, or more.
            file.truncate(file.seek(0))
            return _fetch_rest(url, file, headers)
        raise
    with response:
        if not response.headers.get("Content-Range", "").startswith(f"bytes {start}-"):
            file.truncate(start := file.seek(0))
        if version := response.headers.get("ETag") or response.headers.get("Last-Modified"):
            headers["If-Range"] = version
        size = int(response.headers.get("Content-Length", 0)) or None
        quiet = not logs.shows_progress()
        with tqdm.tqdm.wrapattr(response, "read", size, disable=quiet, leave=False) as body:
            shutil.copyfileobj(body, file)
    file.flush()
    if size and file.tell() < start + size:
        raise ConnectionError("it was cut short")


def extract(archive: StrPath, folder: StrPath) -> Path:
    """Unpacks a tar or zip archive as `folder`, unless that exists. It appears whole or not at all.

    An archive with a member that would land or link outside the folder is refused.
    """
    folder = Path(folder)
    if folder.exists():
        return folder
    with storage.staged(folder) as target:
        try:
            # A zip is known by its end, which may be that of a tar's last member.
            if tarfile.is_tarfile(archive) or not zipfile.is_zipfile(archive):
                with tarfile.open(archive) as tar:
                    _untar(tar, target.resolve())
            else:
                with zipfile.ZipFile(archive) as zipped:
                    _check_names(zipped.namelist())
                    zipped.extractall(target)
        except (UserError, *_DAMAGE) as error:
            raise UserError(f"Refusing to unpack {archive}: {error}") from None
    return folder


def _untar(tar: tarfile.TarFile, folder: Path) -> None:
    """Python 3.11.2 has no filter for `extractall`. Links come last, so none is written through."""
    links = {}
    for member in tar:
        _check_names([member.name])
        (path := folder / member.name).parent.mkdir(parents=True, exist_ok=True)
        if member.isdir():
            path.mkdir(exist_ok=True)
        elif member.issym():
            links[path] = member.linkname
        elif source := tar.extractfile(member):
            with source, path.open("wb") as file:
                shutil.copyfileobj(source, file)
            path.chmod(0o755 if member.mode & 0o100 else 0o644)
    # The module takes a cut between members for the end. Reading on tests any checksum too.
    stream: Any = tar.fileobj
    stream.seek(tar.offset)
    if stream.read(tarfile.BLOCKSIZE) != bytes(tarfile.BLOCKSIZE):
        raise EOFError("it is cut short or damaged.")
    while stream.read(2**20):
        continue
    for path, name in links.items():
        path.symlink_to(name)
    for path in (x for x in links if not Path(os.path.realpath(x)).is_relative_to(folder)):
        raise UserError(f"{str(path.relative_to(folder))!r} links outside the folder.")


def _check_names(names: list[str]) -> None:
    for name in names:
        path = PurePosixPath(name.replace("\\", "/"))
        if path.is_absolute() or ".." in path.parts:
            raise UserError(f"{name!r} would land outside the folder.")
