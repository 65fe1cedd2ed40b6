"""Downloads that are checked, and archives that stay in their folder."""

import http.client
import logging
import lzma
import shutil
import tarfile
import urllib.request
import zipfile
import zlib
from pathlib import Path, PurePosixPath
from typing import IO

import tqdm

from t2t import logs, storage
from t2t.data_generators.text_files import StrPath
from t2t.errors import UserError

__all__ = ["extract", "maybe_download"]

_log = logging.getLogger(__name__)

_TIMEOUT_SECONDS = 60
_DAMAGE = EOFError, tarfile.TarError, zipfile.BadZipFile, zlib.error, lzma.LZMAError
_BY_HAND = "Try again, or put the file at {} yourself."


def maybe_download(url: str, path: StrPath, sha256: str) -> Path:
    """Returns `path`. If it is missing, downloads it first and checks its SHA-256.

    A file that is there already is used as it is.
    """
    path = Path(path)
    if path.exists():
        return path
    path.parent.mkdir(parents=True, exist_ok=True)
    with storage.replacing(path) as file:
        fetch(url, file, path)
        if (found := storage.sha256(Path(file.name))) != sha256.lower():
            raise UserError(
                f"The download of {url} was cut short or has changed: its SHA-256 is {found}, "
                f"not {sha256}. {_BY_HAND.format(path)}"
            )
    return path


def fetch(url: str, file: IO[bytes], destination: Path) -> None:
    """Checks only the length. `destination` is where a user could put the data instead."""
    _log.info("Downloading %s", url)
    try:
        with urllib.request.urlopen(url, timeout=_TIMEOUT_SECONDS) as response:
            size = int(response.headers.get("Content-Length", 0)) or None
            quiet = not logs.shows_progress()
            with tqdm.tqdm.wrapattr(response, "read", size, disable=quiet, leave=False) as body:
                shutil.copyfileobj(body, file)
    except (OSError, ValueError, http.client.HTTPException) as error:
        raise UserError(f"Cannot download {url}: {error}. {_BY_HAND.format(destination)}") from None
    file.flush()
    if size and file.tell() < size:
        raise UserError(f"The download of {url} was cut short. {_BY_HAND.format(destination)}")


def extract(archive: StrPath, folder: StrPath) -> Path:
    """Unpacks a tar or zip archive as `folder`, unless that exists. It appears whole or not at all.

    An archive with a member that would land or link outside the folder is refused.
    """
    folder = Path(folder)
    if folder.exists():
        return folder
    with storage.staged(folder) as target:
        try:
            if zipfile.is_zipfile(archive):
                with zipfile.ZipFile(archive) as zipped:
                    _check_names(zipped.namelist())
                    zipped.extractall(target)
            else:
                with tarfile.open(archive) as tar:
                    _check_names(tar.getnames())
                    tar.extractall(target, filter="data")
        except (UserError, *_DAMAGE) as error:
            raise UserError(f"Refusing to unpack {archive}: {error}") from None
    return folder


def _check_names(names: list[str]) -> None:
    for name in names:
        path = PurePosixPath(name.replace("\\", "/"))
        if path.is_absolute() or ".." in path.parts:
            raise UserError(f"{name!r} would land outside the folder.")
