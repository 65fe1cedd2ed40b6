"""Counts the dev and test examples whose input is also in training, which flatter any score."""

import collections
import logging

import tensorflow as tf

from t2t.data_generators.problem import SPLIT_NAMES, DatasetSplit
from t2t.features import Features

_log = logging.getLogger(__name__)

_WORTH_A_WARNING = 0.01


class Overlap:
    """Give it every record, and those of training last."""

    def __init__(self, features: Features) -> None:
        self._names = [n for n, each in features.items() if each.role == "input"] or ["targets"]
        self._held: dict[str, collections.Counter[int]] = {}
        self._trained: set[int] = set()

    def add(self, split: str, record: bytes) -> None:
        fields = tf.train.Example.FromString(record).features.feature
        key = hash(tuple(fields[name].SerializeToString() for name in self._names))
        if split != DatasetSplit.TRAIN:
            self._held.setdefault(split, collections.Counter())[key] += 1
        elif any(key in each for each in self._held.values()):
            self._trained.add(key)

    def counts(self) -> dict[str, int]:
        return {split: sum(x[key] for key in self._trained) for split, x in self._held.items()}

    def warn(self, problem: str) -> None:
        for split, count in self.counts().items():
            if count > _WORTH_A_WARNING * (total := self._held[split].total()):
                _log.warning(
                    f"{problem}: {count:,} of {total:,} {SPLIT_NAMES[split]} inputs are also in "
                    "train, so scores on them say little of new inputs."
                )
