"""How loud a recording is: whether it is silence, and where to cut it."""

from collections.abc import Iterator

import numpy as np

from t2t.data_generators.media_files.spool import Spool

STEP_SECONDS = 0.05
# Speech rises and falls by far more than these 6 dB, and within half a second.
STEADY_RATIO, LEAST_STEPS = 4, 10
FAINT = 1e-4  # 40 dB below full scale.
NOTHING = 1e-20
_PAUSE_STEPS = 4


def powers_of(samples: np.ndarray, rate: float) -> np.ndarray:
    """The variance of each whole step, or of all where there is none."""
    size = max(min(round(STEP_SECONDS * rate), len(samples)), 1)
    return samples[: len(samples) // size * size].reshape(-1, size).var(1, np.float64)


def is_steady(powers: np.ndarray, least_steps: int = LEAST_STEPS) -> bool:
    """Whether it is nothing, or one unchanging noise."""
    heard = powers[powers > NOTHING]
    if len(heard) < least_steps:
        return not len(heard)
    # A step at either end of the noise may be partly empty.
    return bool(heard.max() < STEADY_RATIO * np.sort(heard)[min(len(heard) // 5, 2)])


def is_faint(powers: np.ndarray) -> bool:
    return bool(powers.max(initial=0) < FAINT)


def is_silent(powers: np.ndarray, least_steps: int = LEAST_STEPS) -> bool:
    return is_steady(powers, least_steps) and is_faint(powers)


def pieces(whole: Spool, longest: int) -> Iterator[tuple[int, np.ndarray]]:
    """The start and the samples of each. A cut lies in the quietest stretch of the later part."""
    start, step = 0, round(STEP_SECONDS * whole.rate)
    while len(samples := whole[start : start + longest + 1]) > longest:
        levels = np.sqrt(powers_of(samples, whole.rate))
        sums = np.convolve(levels, np.ones(_PAUSE_STEPS), "valid")
        first = len(sums) // 3
        latest = len(sums) - 1 - int(np.argmin(sums[first:][::-1]))
        cut = min((latest + _PAUSE_STEPS // 2) * step, longest)
        yield start, samples[:cut]
        start += cut
    yield start, samples
