"""Leaves out training samples that repeat, or whose sides differ too much in length."""

import collections
import hashlib
from collections.abc import Iterable, Iterator

from t2t import logs
from t2t.data_generators.problem import Sample
from t2t.metrics.texts import words_of

_log = logs.said_once(__name__)


def cleaned(
    samples: Iterable[Sample], problem: str, removes_duplicates: bool, ratio: float
) -> Iterator[Sample]:
    """The first of several copies stays. It holds about 70 bytes for each distinct sample."""
    seen: set[int] = set()
    removed, total = collections.Counter[str](), 0
    for sample in samples:
        total += 1
        sides = sample.get("inputs"), sample.get("targets")
        if ratio and all(isinstance(each, str) for each in sides):
            shorter, longer = sorted(len(words_of(str(each))) for each in sides)
            if longer > ratio * shorter > 0:
                removed[f"for a ratio of lengths above {ratio:g}"] += 1
                continue
        if removes_duplicates and _is_text(sample):
            digest = hashlib.blake2b(ascii(sorted(sample.items())).encode(), digest_size=12)
            if (key := int.from_bytes(digest.digest())) in seen:
                removed["as duplicates"] += 1
                continue
            seen.add(key)
        yield sample
    for reason, count in removed.items():
        _log.info(f"{problem}: removed {count:,} of {total:,} training samples {reason}.")


def _is_text(sample: Sample) -> bool:
    """An array's printed form leaves out its middle, so it says nothing of copies."""
    return all(isinstance(each, str | int | float | list | tuple) for each in sample.values())
