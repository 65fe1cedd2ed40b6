"""The samples of a long recording in a temporary file, so that any part of it can be read."""

import functools
import tempfile
import weakref
from collections.abc import Iterable
from pathlib import Path

import numpy as np

from t2t.data_generators import audio
from t2t.data_generators.media_files import audio_files
from t2t.errors import BadFileError, UserError

# A part may end so far past its recording, as in Kaldi.
_OVERSHOOT_SECONDS = 0.5


class Spool:
    """Mono float32 samples. Slices of it are arrays."""

    def __init__(self, blocks: Iterable[audio.Waveform]) -> None:
        self._file = tempfile.TemporaryFile()  # noqa: SIM115
        weakref.finalize(self, self._file.close)
        self.rate, self._count = 1.0, 0
        for samples, self.rate in blocks:
            self._count += self._file.write(samples.astype(np.float32).tobytes()) // 4

    def __len__(self) -> int:
        return self._count

    def __getitem__(self, part: slice) -> np.ndarray:
        start, end, _ = part.indices(self._count)
        self._file.seek(4 * start)
        return np.frombuffer(self._file.read(4 * max(end - start, 0)), np.float32)


def mono_blocks(source: Path | bytes, channel: int | None) -> Iterable[audio.Waveform]:
    for samples, rate in audio_files.blocks(source):
        try:
            yield audio.Waveform(audio.mono(samples, channel), rate)
        except UserError as error:
            raise BadFileError(
                f"{source}: {error}" if isinstance(source, Path) else error
            ) from None


def part_of(path: Path, channel: int | None, start: float, end: float | None) -> audio.Waveform:
    """Between two times in seconds. A recording is decoded once for all its parts in a row."""
    whole = _latest(path, channel, path.stat().st_mtime_ns if path.is_file() else 0)
    seconds = len(whole) / whole.rate
    end = seconds if end is None else end
    if start >= seconds or end > seconds + _OVERSHOOT_SECONDS:
        raise BadFileError(f"{path} lasts {seconds:.2f} s, and has no part from {start} to {end}.")
    if end - start > audio_files.MOST_SECONDS:
        raise BadFileError(f"A part of {path} is above the limit of {audio_files.MOST_SECONDS} s.")
    return audio.Waveform(whole[round(start * whole.rate) : round(end * whole.rate)], whole.rate)


@functools.lru_cache(1)
def _latest(path: Path, channel: int | None, modified: int) -> Spool:
    return Spool(mono_blocks(path, channel))
