"""A uniform shuffle of any number of records, in bounded memory."""

import random
import struct
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import IO

_MEMORY_BYTES = 2**22
_RECORD_OVERHEAD = 48  # Of a bytes object in a list.
_PILES = 64
_LENGTH = struct.Struct("<Q")


class Shuffler:
    """Deals records at random onto piles on disk, then shuffles each pile in the same way."""

    def __init__(self, generator: random.Random, scratch: Path) -> None:
        self._generator, self._scratch = generator, scratch
        self._records: list[bytes] = []
        self._held = 0
        self._piles: list[IO[bytes]] = []

    def add(self, record: bytes) -> None:
        self._records.append(record)
        self._held += len(record) + _RECORD_OVERHEAD
        if self._held > _MEMORY_BYTES and len(self._records) > 1:
            self._spill()

    def __iter__(self) -> Iterator[bytes]:
        """Yields every record once, and frees the piles."""
        if not self._piles:
            self._generator.shuffle(self._records)
            yield from self._records
            return
        self._spill()
        for pile in self._piles:
            inner = Shuffler(self._generator, self._scratch)
            with pile:
                pile.seek(0)
                while header := pile.read(_LENGTH.size):
                    inner.add(pile.read(*_LENGTH.unpack(header)))
            yield from inner

    def _spill(self) -> None:
        while len(self._piles) < _PILES:
            self._piles.append(tempfile.TemporaryFile(dir=self._scratch))  # noqa: SIM115
        for record in self._records:
            self._generator.choice(self._piles).write(_LENGTH.pack(len(record)) + record)
        self._records, self._held = [], 0
