"""Recordings to frames: log-mel filter banks, ours or Whisper's, or the samples themselves."""

import functools
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from t2t.data_generators.media_files.audio_files import RATES, read_channels
from t2t.errors import BadFileError, UserError, excerpt, import_extra
from t2t.features import FilterBank

__all__ = ["Waveform"]

_LOWEST_HZ = 20
# Energies are floored 80 dB below the recording's peak, so that its gain changes nothing.
FLOOR = 1e-8
# A channel that never leaves the floor must not have its rounding errors blown up.
LEAST_DEVIATION = 0.1
# About those of the log energies of speech, where full scale is 1.
FIXED_MEAN, FIXED_DEVIATION = -7.0, 3.0
WHISPER_SECONDS, WHISPER_TAIL = 30, 3
_FRAMES_TOGETHER = 2048


class Waveform(NamedTuple):
    """A recording in memory.

    Attributes:
        samples: [time] or [time, channels], at any scale.
        rate: In hertz.
    """

    samples: np.ndarray
    rate: float


def read_audio(path: Path, channel: int | None = None) -> Waveform:
    """Mono float32."""
    samples, rate = read_channels(path)
    try:
        return Waveform(mono(samples, channel), rate)
    except UserError as error:
        raise BadFileError(f"{path}: {error}") from None


def mono(samples: np.ndarray, channel: int | None = None) -> np.ndarray:
    """One channel, or by default their mean. Where they would cancel, it is the loudest."""
    channels = samples.reshape(len(samples), -1).T
    if len(channels) == 1:
        return channels[0]
    if channel is not None:
        if channel >= len(channels):
            raise UserError(f"Of {len(channels)} channels, counted from 0, none is {channel}.")
        return channels[channel]
    mean, energies = channels.mean(0), [each.var() for each in channels]
    # Unrelated channels keep 1 / n of their mean energy.
    cancels = mean.var() < np.mean(energies) / len(channels) / 4
    return channels[np.argmax(energies)] if cancels else mean


def filter_banks(waveform: Waveform, settings: FilterBank, bins: int) -> np.ndarray:
    """float32 [frames, bins]. Frame t starts t hops in. A very short recording has one frame."""
    samples = np.asarray(waveform.samples)
    if samples.ndim not in (1, 2) or not RATES[0] / 2 <= waveform.rate <= 2 * RATES[-1]:
        raise UserError(f"A Waveform has samples and a rate in hertz, unlike {excerpt(waveform)}.")
    if not samples.size:
        return np.zeros([0, bins], np.float32)
    samples = mono(samples, settings.channel)
    if own := _OTHER_FRAMES.get(settings.normalization):
        if waveform.rate != settings.sample_rate:
            soxr = import_extra("soxr", "audio")
            samples = soxr.resample(samples.astype("f"), waveform.rate, settings.sample_rate)
        return own(samples.astype(np.float64), settings, bins).astype(np.float32)
    samples = samples.astype(np.float64)
    samples = resampled(samples - samples.mean(), waveform.rate, settings.sample_rate)
    energies = _energies(samples, settings, mel_filters(settings, bins))
    logs = np.log(np.maximum(energies, max(energies.max() * FLOOR, 1e-30)))
    if settings.normalization != "none":
        axis = 0 if settings.normalization == "channels" else None
        logs = (logs - logs.mean(axis)) / np.maximum(logs.std(axis), LEAST_DEVIATION)
    return logs.astype(np.float32)


def _energies(
    samples: np.ndarray, settings: FilterBank, filters: np.ndarray, centres: bool = False
) -> np.ndarray:
    """With `centres`, each frame first loses its own mean."""
    samples = np.pad(samples, (0, max(settings.window - len(samples), 0)))
    frames = np.lib.stride_tricks.sliding_window_view(samples, settings.window)[:: settings.hop]
    hann, size, parts = np.hanning(settings.window + 1)[:-1], 2 * (len(filters) - 1), []
    for start in range(0, len(frames), _FRAMES_TOGETHER):
        some = frames[start : start + _FRAMES_TOGETHER]
        some = some - some.mean(1, keepdims=True) if centres else some
        parts.append(np.abs(np.fft.rfft(some * hann, size)) ** 2 @ filters)
    return np.concatenate(parts)


def _fixed(samples: np.ndarray, settings: FilterBank, bins: int) -> np.ndarray:
    """Each frame depends on its own samples alone, so that a stream can compute it."""
    energies = _energies(samples, settings, mel_filters(settings, bins), centres=True)
    return (np.log(energies + FLOOR) - FIXED_MEAN) / FIXED_DEVIATION


def _whisper(samples: np.ndarray, settings: FilterBank, bins: int) -> np.ndarray:
    """Its last frame hears only the zeros that follow, so repeating it pads the recording."""
    count = -(-len(samples) // settings.hop) + WHISPER_TAIL
    whole = WHISPER_SECONDS * settings.sample_rate
    if len(samples) <= whole:
        count = min(count, whole // settings.hop)
    padded = np.pad(samples, (0, max(count * settings.hop - len(samples), 0)))
    logs = whisper_logs(np.pad(padded, settings.window // 2, "reflect"), settings, bins)[:count]
    return whisper_scaled(logs, logs.max())


def whisper_logs(samples: np.ndarray, settings: FilterBank, bins: int) -> np.ndarray:
    return np.log10(np.maximum(_energies(samples, settings, mel_filters(settings, bins)), 1e-10))


def whisper_scaled(logs: np.ndarray, peak: float) -> np.ndarray:
    return (np.maximum(logs, peak - 8) + 4) / 4


def _samples(samples: np.ndarray, settings: FilterBank, bins: int) -> np.ndarray:
    """A frame is one hop of normalised samples, and then how many of those are real."""
    samples = np.pad(samples, (0, max(settings.window - len(samples), 0)))
    samples = (samples - samples.mean()) / np.sqrt(samples.var() + 1e-7)
    rows = np.pad(samples, (0, -len(samples) % settings.hop)).reshape(-1, settings.hop)
    counts = np.minimum(len(samples) - settings.hop * np.arange(len(rows)), settings.hop)
    return np.column_stack([rows, counts])


_OTHER_FRAMES = {"fixed": _fixed, "whisper": _whisper, "waveform": _samples}


def resampled(samples: np.ndarray, rate: float, new_rate: int) -> np.ndarray:
    """Through the spectrum, which leaves no aliases."""
    if rate == new_rate:
        return samples
    # Whole seconds hold a whole number of samples at both rates, and the last keeps the ends apart.
    seconds = int(len(samples) / rate + 1.1)
    spectrum = np.fft.rfft(samples, round(seconds * rate), norm="forward")
    count = max(round(len(samples) * new_rate / rate), 1)
    return np.fft.irfft(spectrum, seconds * new_rate, norm="forward")[:count]


@functools.cache
def mel_filters(settings: FilterBank, bins: int) -> np.ndarray:
    """[frequencies, bins]: triangles on HTK's mel scale, from 20 Hz to half the rate."""
    if settings.normalization == "whisper":
        return _slaney_filters(settings, bins)
    size = 2 ** (settings.window - 1).bit_length()
    mels = _mel(np.fft.rfftfreq(size, 1 / settings.sample_rate))
    corners, width = np.linspace(_mel(_LOWEST_HZ), mels[-1], bins + 2, retstep=True)
    filters = np.maximum(1 - np.abs(mels[:, None] - corners[1:-1]) / width, 0)
    if not filters.any(0).all():
        raise UserError(
            f"With windows of {settings.window} samples, some of {bins} mel bins would be empty. "
            "Lower mel_bins, or raise window_ms."
        )
    return filters


def _mel(hertz: Any) -> Any:
    return 1127 * np.log1p(hertz / 700)


def _slaney_filters(settings: FilterBank, bins: int) -> np.ndarray:
    """Triangles of equal area, on a scale that is linear up to 1 kHz and logarithmic above."""
    hertz, step = np.fft.rfftfreq(settings.window, 1 / settings.sample_rate), np.log(6.4) / 27
    mels = np.linspace(0, 15 + np.log(hertz[-1] / 1000) / step, bins + 2)
    corners = np.where(mels < 15, mels * 200 / 3, 1000 * np.exp((mels - 15) * step))
    sides = np.lib.stride_tricks.sliding_window_view(corners, 3)
    return np.stack([np.interp(hertz, x, [0, 2 / (x[2] - x[0]), 0]) for x in sides], 1)
