"""The vocabularies of targets that are not one class: several labels, or a number."""

import json
import statistics
from collections.abc import Iterable, Sequence
from typing import Any, Self

from t2t.data_generators.vocabularies import ClassLabels
from t2t.errors import UserError
from t2t.features import Vocabulary
from t2t.metrics import labels


class LabelSets(ClassLabels):
    """A text is any number of labels. Its ids are a 1 or a 0 for each label that there is."""

    kind, task = "label_sets", "multi"

    def encode(self, text: str) -> list[int]:
        given = {ClassLabels.encode(self, each)[0] for each in labels.split_labels(text)}
        return [int(index in given) for index in range(self.vocab_size)]

    def decode(self, ids: Iterable[int]) -> str:
        return labels.join_labels([x for x, is_on in zip(self.tokens, ids, strict=False) if is_on])


class Scale(Vocabulary):
    """A text is a number. A model sees it less the training set's mean, over their deviation."""

    kind, task, dtype = "scale", "regression", "float32"
    pad_id = eos_id = None

    def __init__(self, mean: float, deviation: float) -> None:
        self.mean, self.deviation = float(mean), float(deviation)

    @classmethod
    def of(cls, values: Sequence[float]) -> Self:
        if len(set(values)) < 2:
            raise UserError("A regression needs at least two different numbers to learn from.")
        return cls(statistics.mean(values), statistics.pstdev(values))

    @property
    def vocab_size(self) -> int:
        return 1

    def value(self, standard: float) -> float:
        return self.mean + self.deviation * float(standard)

    def encode(self, text: str) -> list[Any]:
        return [(labels.number(text) - self.mean) / self.deviation]

    def decode(self, ids: Iterable[Any]) -> str:
        """To a millionth of the deviation, which is about what float32 holds."""
        digits = 6 - int(f"{self.deviation:e}".partition("e")[2])
        return " ".join(repr(round(self.value(each), digits)) for each in ids)

    def to_bytes(self) -> bytes:
        return json.dumps({"mean": self.mean, "deviation": self.deviation}).encode()

    @classmethod
    def from_bytes(cls, data: bytes) -> Self:
        match json.loads(data):
            case {"mean": float(mean), "deviation": float(deviation)}:
                return cls(mean, deviation)
        raise ValueError("it lacks a mean or a deviation")
