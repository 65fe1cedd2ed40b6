"""Reads recordings through FFmpeg, as a player would."""

import itertools
import math
import re
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

import numpy as np

from t2t.errors import BadFileError, import_extra

MOST_SECONDS = 600
RATES = range(1000, 384_001)
_MOST_VALUES = 2**28  # Over all channels.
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
    av = import_extra("av", "audio")
    try:
        if not path.is_file() or not path.stat().st_size:
            raise ValueError("it is empty" if path.is_file() else "there is no such file")
        with path.open("rb") as file:
            options = {"container_options": _ONLY_SOUND, "metadata_errors": "ignore"}
            with av.open(file, "r", **options) as container:
                if not container.streams.audio or not container.streams.audio[0].codec_context:
                    raise ValueError("it has no sound in a known coding")
                stream, kind = container.streams.audio[0], container.format.name
                declared = float((stream.duration or 0) * stream.time_base)
                samples, rate = _samples(av, container, stream)
            if _is_cut(file, kind, path.stat().st_size, declared - len(samples) / rate):
                raise ValueError(f"it is cut short, at {len(samples) / rate:.1f} seconds")
    except (OSError, ValueError, av.FFmpegError) as error:
        is_foreign = isinstance(error, av.FFmpegError)
        cause = (
            "it is cut short, damaged or not sound" if is_foreign else getattr(error, "strerror", 0)
        )
        raise BadFileError(f"Cannot read the recording {path}: {cause or error}.") from None
    return samples, rate


def _frames(av: Any, container: Any, stream: Any) -> Iterator[Any]:
    for packet in container.demux(stream):
        try:
            yield from packet.decode()
        except av.InvalidDataError:
            if container.format.name != "mp3":  # Joined MP3 files have tags between their parts.
                raise


def _samples(av: Any, container: Any, stream: Any) -> tuple[np.ndarray, int]:
    """Parts at another rate or with other channels are brought to those of the first."""
    blocks, count, rate, layout = [], 0, 0, None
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
                blocks.append(each.to_ndarray().reshape(each.samples, -1))
                count += each.samples
            if count > MOST_SECONDS * rate or count * layout.nb_channels > _MOST_VALUES:
                limits = f"{MOST_SECONDS} s, or {_MOST_VALUES:,} samples in all channels"
                raise ValueError(f"it is above the limit of {limits}")
    if not count:
        raise ValueError("it has no samples")
    if not np.isfinite(samples := np.concatenate(blocks)).all():
        raise ValueError("it has samples that are not finite")
    return samples, rate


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
