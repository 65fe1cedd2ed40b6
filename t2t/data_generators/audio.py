"""Recordings to log-mel filter banks."""

import functools
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from t2t.data_generators.media_files.audio_files import RATES, read_channels
from t2t.errors import BadFileError, UserError, excerpt
from t2t.features import FilterBank

__all__ = ["Waveform"]

_LOWEST_HZ = 20
# Energies are floored 80 dB below the recording's peak, so that its gain changes nothing.
_FLOOR = 1e-8
# A channel that never leaves the floor must not have its rounding errors blown up.
_LEAST_DEVIATION = 0.1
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
    samples = mono(samples, settings.channel).astype(np.float64)
    samples = resampled(samples - samples.mean(), waveform.rate, settings.sample_rate)
    samples = np.pad(samples, (0, max(settings.window - len(samples), 0)))
    frames = np.lib.stride_tricks.sliding_window_view(samples, settings.window)[:: settings.hop]
    hann, filters = np.hanning(settings.window + 1)[:-1], mel_filters(settings, bins)
    size = 2 * (len(filters) - 1)
    energies = np.concatenate(
        [
            np.abs(np.fft.rfft(frames[start : start + _FRAMES_TOGETHER] * hann, size)) ** 2
            @ filters
            for start in range(0, len(frames), _FRAMES_TOGETHER)
        ]
    )
    logs = np.log(np.maximum(energies, max(energies.max() * _FLOOR, 1e-30)))
    if settings.normalization != "none":
        axis = 0 if settings.normalization == "channels" else None
        logs = (logs - logs.mean(axis)) / np.maximum(logs.std(axis), _LEAST_DEVIATION)
    return logs.astype(np.float32)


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
