"""Reads lines of text as people, Windows and spreadsheets save them.

gzip, bzip2, xz and zstd are recognised by content, and UTF-8, -16 and -32 by their byte-order mark.
A line ends at LF, and loses the CR before it. CR ends a line too where the first line ends in one,
and they outnumber LF. U+2028, U+0085, a form feed and the like never do.
"""

import codecs
import io
import itertools
import json
import os
import re
from collections.abc import Iterator
from typing import Any

import filetype
import xopen

from t2t.errors import UserError

__all__ = ["read_lines", "read_parallel"]

StrPath = str | os.PathLike[str]

LONGEST_LINE = 2**24  # Characters.
_HEAD = 2**20  # The most bytes that are looked at to tell a file's form.

# No decoder gives a lone surrogate, so one can mark the place of bad bytes.
_BAD = "\ud800"
codecs.register_error("t2t_mark", lambda error: (_BAD, getattr(error, "end", 0)))


def read_lines(
    path: StrPath, encoding: str = "utf-8", encoding_option: str = "encoding"
) -> Iterator[str]:
    """Yields the lines of a file, without their endings.

    Args:
        path: A text file, perhaps compressed.
        encoding: Of a file with no byte-order mark.
        encoding_option: What errors name as the way to set the encoding.
    """
    try:
        with open(path, "rb", _HEAD) as file:
            file.raw.name = ""  # type: ignore[attr-defined]  # xopen would go by its ending.
            yield from stream_lines(file, str(path), encoding, encoding_option)
    except (FileNotFoundError, IsADirectoryError, NotADirectoryError, PermissionError) as error:
        raise UserError(f"Cannot read {path}: {error.strerror}.") from None


def stream_lines(file: Any, name: str, encoding: str, encoding_option: str) -> Iterator[str]:
    """Like `read_lines`, for a buffered binary stream. It yields each line as soon as it can."""
    try:
        plain: Any = xopen.xopen(file, "rb", threads=0)
        head = (plain := file if plain is file else io.BufferedReader(plain, _HEAD)).peek()
        marked = json.detect_encoding(head)  # It gives one of these three only for a mark.
        encoding = marked if marked in ("utf-8-sig", "utf-16", "utf-32") else encoding
        start = head.decode(encoding, "ignore")
        by_cr = len(re.findall(r"\r(?![\r\n])", start)) > start.rstrip().count("\n")
        by_cr &= re.match(r"[^\r\n]*\r+(?![\r\n])", start) is not None
        text = io.TextIOWrapper(plain, encoding, "t2t_mark", None if by_cr else "\n")
        for number, line in enumerate(iter(lambda: text.readline(LONGEST_LINE + 2), ""), 1):
            if _BAD in line or "\0" in line:
                raise _not_text(name, number, _BAD in line and encoding, head, encoding_option)
            # Files that were joined end to end have a mark at the start of each, and old Windows
            # programs end a file with Ctrl-Z.
            line = line.lstrip("\ufeff").removesuffix("\x1a")
            if len(content := line.rstrip("\r\n")) > LONGEST_LINE:
                raise UserError(f"{name}, line {number}: longer than {LONGEST_LINE:,} characters.")
            yield from [content] * bool(line)
    except UserError:
        raise
    except LookupError:
        raise UserError(f"{encoding_option} names an unknown encoding, {encoding!r}.") from None
    except UnicodeError as error:
        raise UserError(f"{name} is not {encoding} text: {error}.") from None
    except Exception as error:  # Each format's library has errors of its own.
        raise UserError(f"{name} is unreadable, or a cut-off compressed file: {error}.") from None


def _not_text(name: str, line: int, encoding: Any, head: bytes, option: str) -> UserError:
    known = filetype.document_match(head) or filetype.archive_match(head)
    if kind := known.extension if known else "Parquet" * head.startswith(b"PAR1"):
        return UserError(
            f"{name} is a {kind} file. Unpack it, or save it as text, CSV or JSON Lines."
        )
    fault = f"this is not {encoding} text" if encoding else "it holds a NUL character"
    return UserError(
        f"{name}, line {line}: {fault}. Save it as text, or name its encoding with {option}, such "
        "as cp1252 or utf-16-le."
    )


def read_parallel(
    paths: tuple[StrPath, ...], encoding: str = "utf-8", encoding_option: str = "encoding"
) -> Iterator[tuple[str, ...]]:
    """Yields line n of each file together. The counts must agree, but for blank lines at the end.

    A mismatch shows only after the shortest file has been read.

    Args:
        paths: Two or more text files.
        encoding: Of a file with no byte-order mark.
        encoding_option: What errors name as the way to set the encoding.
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
