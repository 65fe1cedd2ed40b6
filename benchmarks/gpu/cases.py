"""The sizes that both sides are timed at, and how. It needs only Python."""

import statistics
import time
from collections.abc import Callable

ROUNDS, BEAM = 20, 4
BASE, TINY = (6, 512, 2048, 8, 32768), (1, 32, 64, 4, 100)  # Layers, width, filter, heads, ids.
ROWS, CLASSES, UNITS = 32, 64, 256  # Of the ops.


def steps(small: bool) -> dict[str, tuple[int, ...]]:
    """A model's sizes, and then its pairs and their tokens."""
    batches = [(4, 6)] if small else [(128, 32), (512, 48), (16, 1024)]
    return {f"training {b} x {n}": (*(TINY if small else BASE), b, n) for b, n in batches}


def searches(small: bool) -> dict[str, tuple[int, ...]]:
    batches = [(1, 6)] if small else [(1, 32), (32, 32)]
    return {f"decoding {b} x {n}": (*(TINY if small else BASE), b, n) for b, n in batches}


def frames(small: bool) -> list[int]:
    """A recording has a fifth as many labels, and an LSTM gets two fifths as many frames."""
    return [10] if small else [500, 5000]


def median_seconds(work: Callable[[], object]) -> float:
    """`work` must wait for the device. Its first calls compile, and are left out."""
    times = []
    for _ in range(3 + ROUNDS):
        started = time.perf_counter()
        work()
        times.append(time.perf_counter() - started)
    return statistics.median(times[3:])
