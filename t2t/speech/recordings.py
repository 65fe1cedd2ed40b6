"""A recording to transcribe, of any length."""

import functools
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from t2t.data_generators import audio
from t2t.data_generators.audio import Waveform
from t2t.data_generators.media_files import spool
from t2t.data_generators.media_files.audio_files import RATES
from t2t.errors import UserError, excerpt, import_extra
from t2t.features import Feature, FilterBank
from t2t.speech import levels

_BLOCK = 2**17


class Recording(dict[str, Any]):
    """An example. Past a limit its inputs are only those of its start, and are over that limit.

    All of it is read once here, so that a bad file is known before any of it is decoded.

    Attributes:
        blocks: Reads it again, from its start.
        powers: Those of what its inputs hold.
    """

    def __init__(self, blocks: Callable[[], Iterable[Waveform]], feature: Feature, limit: int):
        """The limit counts frames."""
        settings = settings_of(feature)
        most = ((limit + 2) * settings.hop + settings.window) / settings.sample_rate
        self.blocks, self.seconds, kept = blocks, 0.0, []
        for samples, rate in blocks():
            kept += [samples[: round((most - self.seconds) * rate)]] if self.seconds < most else []
            self.seconds += len(samples) / rate
        start = Waveform(np.concatenate(kept), rate)
        self.powers = levels.powers_of(*start)
        super().__init__(inputs=audio.filter_banks(start, settings, feature.frame_shape[0]))

    @classmethod
    def read(cls, source: Path | bytes, feature: Feature, limit: int) -> "Recording":
        channel = settings_of(feature).channel
        return cls(functools.partial(spool.mono_blocks, source, channel), feature, limit)

    @classmethod
    def of(cls, whole: Any, rate: float, feature: Feature, limit: int) -> "Recording":
        """From an array of samples, or a spool."""
        starts = range(0, len(whole), _BLOCK)
        return cls(lambda: (Waveform(whole[x : x + _BLOCK], rate) for x in starts), feature, limit)


def settings_of(feature: Feature) -> FilterBank:
    assert feature.audio
    return feature.audio


def resampled(blocks: Iterable[Waveform], new_rate: int) -> Iterator[Waveform]:
    """The samples do not depend on where the blocks are cut."""
    resampler = None
    for samples, rate in blocks:
        if rate != new_rate:
            soxr = import_extra("soxr", "audio")
            resampler = resampler or soxr.ResampleStream(rate, new_rate, 1)
            samples = resampler.resample_chunk(np.array(samples, np.float32))
        yield Waveform(samples, new_rate)
    if resampler:
        yield Waveform(resampler.resample_chunk(np.zeros(0, np.float32), last=True), new_rate)


def checked(pieces: Any, rate: Any, channel: int | None) -> Iterator[Waveform]:
    """A user's pieces of a stream. One array is a stream of one piece."""
    if not isinstance(rate, int | float | np.number) or not RATES[0] <= rate <= RATES[-1]:
        raise UserError(f"sample_rate must be from {RATES[0]:,} to {RATES[-1]:,}, not {rate!r}.")
    if isinstance(pieces, str | bytes) or not isinstance(pieces, Iterable):
        raise UserError(f"With sample_rate, give arrays of samples, and not {excerpt(pieces)}.")
    for piece in [pieces] if isinstance(pieces, np.ndarray) else pieces:
        samples = np.asarray(piece)
        if samples.dtype.kind != "f" or samples.ndim not in (1, 2) or samples.shape[1:] > (64,):
            raise UserError(
                "A piece is floats from -1 to 1, of [time] or [time, channels], and not "
                f"{samples.dtype} {list(samples.shape)}."
            )
        if not np.isfinite(samples).all():
            raise UserError("A piece has samples that are not finite.")
        if samples.size:
            yield Waveform(audio.mono(samples, channel).astype(np.float32), float(rate))
