"""Reads recordings through FFmpeg, as a player would."""

import io
import itertools
import math
import re
from collections.abc import Generator, Iterator
from pathlib import Path
from typing import IO, Any

import numpy as np

from t2t.errors import BadFileError, import_extra

MOST_SECONDS, MOST_HOURS = 600, 24  # Read whole, and in blocks.
_BLOCK_SECONDS = 10
RATES = range(1000, 384_001)
_MOST = 2**28  # Samples that are read whole, over all channels.
# FFmpeg also knows playlists, which would have it open whatever files and addresses they name.
_ONLY_SOUND = {
    "format_whitelist": "wav,w64,aiff,au,caf,nistsphere,voc,ircam,iff,pvf,avr,flac,wv,ape,ogg,mp3,"
    "aac,ac3,amr,mov,matroska,asf,avi,flv,mpeg,mpegts",
    "protocol_whitelist": "none",
}
_HEAD_BYTES = 2**12
# A program that writes to a pipe cannot know the length, and gives one at least this large.
_UNKNOWN_BYTES = 0x7FFF0000
# Coders pad the ends, and headers differ in whether they count that.
_SLACK_SECONDS = 0.1


def read_channels(path: Path) -> tuple[np.ndarray, int]:
    """float32 [time, channels], and the rate. The contents tell the format, whatever the name."""
    parts, count = [], 0
    for block, rate in blocks(path):
        parts.append(block)
        if (count := count + len(block)) > MOST_SECONDS * rate or count * block.shape[1] > _MOST:
            raise BadFileError(
                f"Cannot read the recording {path}: it is above the limit of {MOST_SECONDS} s, or "
                f"{_MOST:,} samples in all channels."
            )
    return np.concatenate(parts), rate


def blocks(source: Path | bytes) -> Iterator[tuple[np.ndarray, int]]:
    """The same in pieces, for a file or its contents. A cut file is known only after the last."""
    av = import_extra("av", "audio")
    try:
        if isinstance(source, Path) and not source.is_file():
            raise ValueError("there is no such file")
        if not (size := source.stat().st_size if isinstance(source, Path) else len(source)):
            raise ValueError("it is empty")
        with source.open("rb") if isinstance(source, Path) else io.BytesIO(source) as file:
            options = {"container_options": _ONLY_SOUND, "metadata_errors": "ignore"}
            with av.open(file, "r", **options) as container:
                if not container.streams.audio or not container.streams.audio[0].codec_context:
                    raise ValueError("it has no sound in a known coding")
                stream, kind = container.streams.audio[0], container.format.name
                declared = float((stream.duration or 0) * stream.time_base)
                seconds = yield from _joined(_samples(av, container, stream))
            if _is_cut(file, kind, size, declared - seconds):
                raise ValueError(f"it is cut short, at {seconds:.1f} seconds")
    except (OSError, ValueError, av.FFmpegError) as error:
        is_foreign = isinstance(error, av.FFmpegError)
        cause = (
            "it is cut short, damaged or not sound" if is_foreign else getattr(error, "strerror", 0)
        )
        name = f" {source}" if isinstance(source, Path) else ""
        raise BadFileError(f"Cannot read the recording{name}: {cause or error}.") from None


def _frames(av: Any, container: Any, stream: Any) -> Iterator[Any]:
    for packet in container.demux(stream):
        try:
            yield from packet.decode()
        except av.InvalidDataError:
            if container.format.name != "mp3":  # Joined MP3 files have tags between their parts.
                raise


def _samples(av: Any, container: Any, stream: Any) -> Iterator[tuple[np.ndarray, int]]:
    """Parts at another rate or with other channels are brought to those of the first."""
    rate, layout = 0, None
    parts = itertools.groupby(
        _frames(av, container, stream), lambda x: (x.sample_rate, x.layout.name, x.format.name)
    )
    for _, frames in parts:
        first = next(frames)
        rate, layout = rate or first.sample_rate, layout or first.layout
        if rate not in RATES:
            raise ValueError(f"its rate, {rate} Hz, is not from {RATES[0]:,} to {RATES[-1]:,}")
        resampler = av.AudioResampler("flt", layout, rate)
        for frame in itertools.chain([first], frames, [None]):
            for each in resampler.resample(frame):
                yield each.to_ndarray().reshape(each.samples, -1), rate


def _joined(small: Iterator[tuple[np.ndarray, int]]) -> Generator[tuple[Any, int], None, float]:
    """Yields blocks of some seconds. Returns the duration of all."""
    count = 0
    for first, rate in small:
        parts, held = [first], len(first)
        while held < _BLOCK_SECONDS * rate and (more := next(small, None)):
            parts.append(more[0])
            held += len(more[0])
        if not np.isfinite(block := np.concatenate(parts)).all():
            raise ValueError("it has samples that are not finite")
        if (count := count + held) > MOST_HOURS * 3600 * rate:
            raise ValueError(f"it is above the limit of {MOST_HOURS} hours")
        yield block, rate
    if not count:
        raise ValueError("it has no samples")
    return count / rate


def _is_cut(file: IO[bytes], kind: str, size: int, missing_seconds: float) -> bool:
    """A player plays what there is of a cut file, whose transcript would then say more."""
    file.seek(max(size - 2**16, 0) if kind == "ogg" else 0)
    part = file.read(2**16 if kind == "ogg" else _HEAD_BYTES)
    if kind == "ogg":  # The last page says that it is, and how long.
        page = part[part.rfind(b"OggS\0") :].ljust(27, b"\0")
        return not page[5] & 4 or len(page) < 27 + page[26] + sum(page[27 : 27 + page[26]])
    if kind == "mp3":  # Without a Xing header, which follows any tags, its length is a guess.
        tags = sum(x << 7 * (3 - i) for i, x in enumerate(part[6:10])) + 10
        file.seek(tags if part.startswith(b"ID3") else 0)
        return bool(re.search(b"Xing|Info", file.read(64))) and missing_seconds > _SLACK_SECONDS
    if kind == "flac" or kind.startswith("mov"):
        return missing_seconds > _SLACK_SECONDS * (kind != "flac") + 1e-4
    return size + 1 < _declared_bytes(part, kind) < _UNKNOWN_BYTES


def _declared_bytes(head: bytes, kind: str) -> int:
    """Of a file of plain samples, where FFmpeg goes by the file's size instead."""
    if kind == "wav" and (at := head.find(b"data", 12)) > 0:
        order: Any = "big" if head.startswith(b"RIFX") else "little"
        return at + 8 + int.from_bytes(head[at + 4 : at + 8], order)
    if kind == "nistsphere":
        names = b"sample_count", b"sample_n_bytes", b"channel_count"
        found = [re.search(name + rb" -i (\d+)", head) for name in names]
        return 0 if b"shorten" in head else 1024 + math.prod(int(x[1]) for x in found if x)
    return {
        "w64": int.from_bytes(head[16:24], "little"),
        "aiff": int.from_bytes(head[4:8]),
        "au": int.from_bytes(head[4:8]) + int.from_bytes(head[8:12]),
    }.get(kind, 0)
