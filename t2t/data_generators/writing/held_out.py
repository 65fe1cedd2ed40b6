"""Picks dev and test samples from the training samples, by a hash of each input.

So all the copies of an input are on one side, the order of the rows does not matter, and new rows
never move a row from training to dev.
"""

import collections
import hashlib
import heapq
import os
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

# Inputs that fill more of the data than this, in more rows than that, stay in training.
_COMMON_SHARE, _COMMON_ROWS = 0.01, 5
# Only so many inputs are counted. One that is common comes early.
_COUNTED = 100_000
_FILE_START = 2**16


def place_of(value: Any) -> float:
    """A number from 0 to 1 that only the value decides. Case and spacing of text do not count."""
    return int.from_bytes(hashlib.blake2b(_bytes(value), digest_size=6).digest()) / 2**48


def place_of_file(path: str | os.PathLike[str]) -> float:
    """By its size and first bytes, so that a copy under another name has the same place."""
    try:
        with open(path, "rb") as file:
            return place_of((os.fstat(file.fileno()).st_size, file.read(_FILE_START)))
    except (OSError, ValueError):  # Whatever reads it says why it cannot.
        return place_of(os.path.basename(path))


def _bytes(value: Any) -> bytes:
    if isinstance(value, str | os.PathLike):
        return " ".join(str(value).casefold().split()).encode(errors="surrogatepass")
    if isinstance(value, bytes):
        return value
    if isinstance(value, np.ndarray | np.generic) and not value.dtype.hasobject:
        return value.tobytes()
    if isinstance(value, list | tuple):
        return b",".join(map(_bytes, value))
    return str(value).encode() if isinstance(value, int | float) else b""


_BLANK = place_of("")


class HeldOut:
    """Dev has the lowest places and test the highest. Where there are enough, each gets one.

    Data of only a few inputs, each many times, has none to spare. Its rows take turns.
    """

    def __init__(self, places: Iterable[float], shares: Mapping[str, float], most: int = 0) -> None:
        """`shares` are those of "eval" and "test". Dev has at most `most` distinct inputs."""
        counts: collections.Counter[float] = collections.Counter()
        lowest: set[float] = set()
        total, room = 0, most + _COUNTED
        for place in (each for each in places if each != _BLANK):
            total += 1
            if len(counts) < _COUNTED or place in counts:
                counts[place] += 1
            lowest.add(place)
            if len(lowest) > 2 * room:
                lowest = set(heapq.nsmallest(room, lowest))
        limit = max(_COMMON_ROWS, _COMMON_SHARE * total)
        self._common = {place for place, count in counts.items() if count > limit}
        ordered = sorted((lowest | counts.keys()) - self._common)
        self._dev, self._test = -1.0, 2.0
        needed = 0 if self._common else 1  # By training.
        if shares.get("test") and len(ordered) > needed + 1:
            self._test = min(max(1 - shares["test"], ordered[needed + 1]), ordered[-1])
            ordered = [place for place in ordered if place < self._test]
        if shares.get("eval") and (spare := len(ordered) - needed) > 0:
            self._dev = min(max(shares["eval"], ordered[0]), ordered[min(spare, most or spare) - 1])
        self._turns = {} if self._dev >= 0 or self._test <= 1 else shares

    def split_of(self, row: int, place: float) -> str:
        for turn, split in enumerate(("eval", "test"), 1):
            if split in self._turns and (row - turn) % max(round(1 / self._turns[split]), 3) == 0:
                return split
        if place in self._common or place == _BLANK or self._dev < place < self._test:
            return "train"
        return "eval" if place <= self._dev else "test"
