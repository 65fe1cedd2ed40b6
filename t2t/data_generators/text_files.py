"""Reads lines of text as people, Windows and spreadsheets save them.

gzip, bzip2, xz and zstd are recognised by content, and UTF-8, -16 and -32 by their byte-order mark.
A line ends at LF, and loses the CR before it. CR ends a line too where the first line ends in one,
and they outnumber LF. U+2028, U+0085, a form feed and the like never do.
"""

import codecs
import io
import itertools
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import xopen

from t2t.errors import UserError

__all__ = ["read_lines", "read_parallel"]

StrPath = str | os.PathLike[str]

LONGEST_LINE = 2**24  # Characters.

_CHUNK = 2**20
_COMPRESSIONS: dict[bytes, Any] = {
    rb"\x1f\x8b": "gz",
    rb"BZh[1-9]1AY&SY": "bz2",
    rb"\xfd7zXZ\x00": "xz",
    rb"\x28\xb5\x2f\xfd": "zst",
}
# The UTF-32 LE mark starts with that of UTF-16 LE, so it comes first.
_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32-le",
    codecs.BOM_UTF32_BE: "utf-32-be",
    codecs.BOM_UTF16_LE: "utf-16-le",
    codecs.BOM_UTF16_BE: "utf-16-be",
    codecs.BOM_UTF8: "utf-8",
}
_NOT_TEXT = {
    (b"PK\x03\x04", b"\xd0\xcf\x11\xe0"): "a zip or Office file",
    (b"7z\xbc\xaf", b"Rar!\x1a", b"\x04\x22\x4d\x18"): "a 7z, RAR or LZ4 archive",
    (b"PAR1\x15", b"PAR1\x19"): "a Parquet file",
    (b"ARROW1\0", b"\xff\xff\xff\xff"): "an Arrow file",
    (b"SQLite format 3\0",): "an SQLite database",
    (b"%PDF-",): "a PDF file",
}
_LONE_CR = re.compile(r"\r(?![\r\n]|\Z)")

# No decoder gives a lone surrogate, so one can mark the place of bad bytes.
_BAD = "\ud800"
codecs.register_error("t2t_mark", lambda error: (_BAD, getattr(error, "end", 0)))


def read_lines(
    path: StrPath, encoding: str = "utf-8", encoding_option: str = "encoding"
) -> Iterator[str]:
    """Yields the lines of a file, without their endings.

    A byte-order mark overrides `encoding`. Errors name `encoding_option` as the way to set it.
    """
    try:
        with Path(path).open("rb") as file:
            yield from stream_lines(file, str(path), encoding, encoding_option)
    except (FileNotFoundError, IsADirectoryError, NotADirectoryError, PermissionError) as error:
        raise UserError(f"Cannot read {path}: {error.strerror}.") from None


def stream_lines(file: Any, name: str, encoding: str, encoding_option: str) -> Iterator[str]:
    """Like `read_lines`, for a buffered binary stream. It yields each line as soon as it can."""
    try:
        b"a".decode(encoding, "ignore")
    except LookupError:
        raise UserError(f"{encoding_option} names an unknown encoding, {encoding!r}.") from None
    chunks = _chunks(file, name)
    head = next(chunks, b"")
    if kind := next((each for magic, each in _NOT_TEXT.items() if head.startswith(magic)), None):
        raise UserError(f"{name} is {kind}. Unpack it, or save it as text, CSV or JSON Lines.")
    if head[257:263] in (b"ustar\0", b"ustar "):
        raise UserError(f"{name} is a tar archive. Unpack it.")
    encoding = next((kind for mark, kind in _MARKS.items() if head.startswith(mark)), encoding)
    for number, line in enumerate(_split(itertools.chain([head], chunks), name, encoding), 1):
        if _BAD in line or "\0" in line:
            fault = f"this is not {encoding} text" if _BAD in line else "it holds a NUL character"
            raise UserError(
                f"{name}, line {number}: {fault}. Name the file's encoding "
                f"with {encoding_option}, such as cp1252 or utf-16-le."
            )
        # Files that were joined end to end have a mark at the start of each.
        yield line.lstrip("\ufeff")


class _Rewound(io.RawIOBase):
    """A stream that cannot seek, with its first bytes put back."""

    def __init__(self, head: bytes, rest: io.BufferedReader) -> None:
        self._head, self._rest = io.BytesIO(head), rest

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        count = self._head.readinto(buffer)
        return count + self._rest.readinto(memoryview(buffer)[count:])


def _chunks(file: io.BufferedReader, name: str) -> Iterator[bytes]:
    # This holds any signature or byte-order mark, and does not wait on a pipe past one line.
    head = file.readline(16)
    kind = next((each for magic, each in _COMPRESSIONS.items() if re.match(magic, head)), None)
    if kind is None:
        yield head
        yield from iter(lambda: file.read1(_CHUNK), b"")
        return
    try:
        packed = io.BufferedReader(_Rewound(head, file))
        with xopen.xopen(packed, "rb", threads=0, format=kind) as unpacked:
            yield from iter(lambda: unpacked.read(_CHUNK), b"")
    except Exception as error:  # Each format's library has errors of its own.
        raise UserError(f"{name} is a damaged or cut-off compressed file: {error}.") from None


def _ends_lines_with_cr(start: str, is_all: bool) -> bool | None:
    """None until the start of a file shows it."""
    first, ending, _ = start.partition("\n")
    if ending and not _LONE_CR.search(first):
        return False
    if not is_all and len(start) <= _CHUNK:
        return None
    return len(_LONE_CR.findall(start + "x" * (not ending))) > start.rstrip().count("\n")


def _split(chunks: Iterator[bytes], name: str, encoding: str) -> Iterator[str]:
    decoder = codecs.getincrementaldecoder(encoding)("t2t_mark")
    pending, by_cr, count = "", None, 0
    for chunk in itertools.chain(chunks, [None]):
        try:
            pending += decoder.decode(chunk or b"", final=chunk is None)
        except UnicodeError as error:
            raise UserError(f"{name} is not {encoding} text: {error}.") from None
        if by_cr is None:
            by_cr = _ends_lines_with_cr(pending, chunk is None)
        if by_cr is not None:
            # A last CR waits, since LF may follow it.
            endings = r"\r\n|\n|\r" + r"(?!\Z)" * (chunk is not None)
            *lines, pending = re.split(endings, pending) if by_cr else pending.split("\n")
            count += len(lines)
            yield from (line.rstrip("\r") for line in lines)
        if len(pending) > LONGEST_LINE:
            raise UserError(f"{name}, line {count + 1}: longer than {LONGEST_LINE:,} characters.")
    # Old Windows programs end a file with Ctrl-Z.
    if last := pending.removesuffix("\x1a").lstrip("\ufeff"):
        yield last.rstrip("\r")


def read_parallel(
    paths: tuple[StrPath, ...], encoding: str = "utf-8", encoding_option: str = "encoding"
) -> Iterator[tuple[str, ...]]:
    """Yields line n of each file together. The counts must agree, but for blank lines at the end.

    A mismatch shows only after the shortest file has been read.
    """
    rows = itertools.zip_longest(*(read_lines(path, encoding, encoding_option) for path in paths))
    for number, row in enumerate(rows):
        if None not in row:
            yield row
            continue
        counts, has_text = [number] * len(paths), False
        for surplus in itertools.chain([row], rows):
            counts = [n + (line is not None) for n, line in zip(counts, surplus, strict=True)]
            has_text = has_text or any(line and line.strip() for line in surplus)
        if has_text:
            sizes = ", ".join(f"{p} has {n}" for p, n in zip(paths, counts, strict=True))
            raise UserError(f"Parallel files must have the same number of lines: {sizes}.")
