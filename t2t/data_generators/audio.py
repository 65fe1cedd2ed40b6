"""Audio files to log-mel filter banks."""

import functools
import re
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from t2t.errors import BadFileError, UserError, excerpt, import_extra
from t2t.features import FilterBank

__all__ = ["Waveform"]

MOST_SECONDS = 600
_RATES = range(1000, 384_001)
_LOWEST_HZ = 20
# Energies are floored 80 dB below the recording's peak, so that its gain changes nothing.
_FLOOR = 1e-8
# A channel that never leaves the floor must not have its rounding errors blown up.
_LEAST_DEVIATION = 0.1
_FRAMES_TOGETHER = 2048
# libsndfile reads most cut files without complaint, and says so only in its log.
_CUT = re.compile(r"^ *(?:data|SSND|Data Size|Riff size|riff) *: (\d+) \(should be (\d+)\)", re.M)
_CUT_OGG = "lacks an end-of-stream bit"
_HEAD_BYTES = 2**18
# A program that writes to a pipe cannot know the length, and gives one at least this large.
_UNKNOWN_BYTES = 0x7FFF0000


class Waveform(NamedTuple):
    samples: np.ndarray  # [time] or [time, channels], at any scale.
    rate: float  # In hertz.


def read_audio(path: Path) -> Waveform:
    """Mono float32. The contents tell the format, whatever the file is called."""
    soundfile = import_extra("soundfile", "audio")
    try:
        if not path.is_file() or not path.stat().st_size:
            raise ValueError("it is empty" if path.is_file() else "there is no such file")
        with path.open("rb", buffering=0) as raw:
            head = raw.read(_HEAD_BYTES)
            raw.seek(0)
            with soundfile.SoundFile(raw.fileno(), closefd=False) as file:
                return Waveform(_samples(file, head), file.samplerate)
    except (OSError, ValueError, soundfile.SoundFileError) as error:
        cause = getattr(error, "error_string", None) or getattr(error, "strerror", None) or error
        raise BadFileError(f"Cannot read the recording {path}: {str(cause).rstrip('.')}.") from None


def _samples(file: Any, head: bytes) -> np.ndarray:
    rate = file.samplerate
    if rate not in _RATES:
        raise ValueError(f"its rate, {rate} Hz, is not from {_RATES[0]:,} to {_RATES[-1]:,}")
    if (cut := _CUT.search(file.extra_info)) and int(cut[2]) + 1 < int(cut[1]) < _UNKNOWN_BYTES:
        raise ValueError(f"it is cut short, at {cut[2]} of {cut[1]} bytes")
    if _CUT_OGG in file.extra_info:
        raise ValueError("it is cut short")
    if file.frames > MOST_SECONDS * rate:
        raise ValueError(f"its header gives no length, or one above the limit of {MOST_SECONDS} s")
    blocks = []
    while len(block := file.read(rate, "float32", always_2d=True)):
        blocks.append(block.mean(1))
    count = sum(map(len, blocks))
    if count < (declared := _declared_samples(file, head)):
        raise ValueError(f"it is cut short, at {count} of {declared} samples")
    if not count:
        raise ValueError("it has no samples")
    if not all(np.isfinite(block).all() for block in blocks):
        raise ValueError("it has samples that are not finite")
    return np.concatenate(blocks)


def _declared_samples(file: Any, head: bytes) -> int:
    if file.format == "MP3" and not re.search(b"Xing|Info", head):
        return 0  # With no such header, the length is a guess.
    sphere = re.search(rb"sample_count -i (\d+)", head[:1024]) if file.format == "NIST" else None
    return int(sphere[1]) if sphere else file.frames


def filter_banks(waveform: Waveform, settings: FilterBank, bins: int) -> np.ndarray:
    """float32 [frames, bins]. Frame t starts t hops in. A very short recording has one frame."""
    samples = np.asarray(waveform.samples, np.float64)
    if samples.ndim not in (1, 2) or not _RATES[0] / 2 <= waveform.rate <= 2 * _RATES[-1]:
        raise UserError(f"A Waveform has samples and a rate in hertz, unlike {excerpt(waveform)}.")
    if not samples.size:
        return np.zeros([0, bins], np.float32)
    samples = samples.reshape(len(samples), -1).mean(1)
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
