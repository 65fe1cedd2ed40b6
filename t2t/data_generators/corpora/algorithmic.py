"""Generated tasks on decimal strings, which test whether a model goes beyond the lengths it saw."""

import random
import string
from collections.abc import Iterator, Sequence

from t2t import metrics, registry
from t2t.data_generators import records
from t2t.data_generators.problem import ONE_SHARD_EACH, DatasetSplit, Sample
from t2t.data_generators.text_problems import Text2TextProblem, VocabType
from t2t.errors import UserError


class AlgorithmicProblem(Text2TextProblem):
    """Lengths count the characters of an input.

    Attributes:
        train_length: Training inputs have any length up to this, and dev inputs exactly this.
        test_length: The length of every test input.
        train_size: The number of training examples. `dev_size` and `test_size` are alike.
    """

    vocab_type = VocabType.CHARACTER
    is_generate_per_split = True
    dataset_splits = ONE_SHARD_EACH
    train_length: int = 40
    test_length: int = 400
    train_size: int = 100_000
    dev_size: int = 500
    test_size: int = 100

    _shortest = 1

    def _pair(self, length: int) -> tuple[str, str]:
        raise NotImplementedError

    def source_files(self, tmp_dir: str) -> Sequence[str]:
        return []

    def eval_metrics(self) -> Sequence[str]:
        return (*metrics.TEACHER_FORCED, "cer")

    def generate_samples(self, data_dir: str, tmp_dir: str, dataset_split: str) -> Iterator[Sample]:
        for name in "train_length", "test_length":
            if not self._shortest <= getattr(self, name) < records.LONGEST_SEQUENCE:
                raise UserError(
                    f"{type(self).__name__}.{name} must be from {self._shortest} to "
                    f"{records.LONGEST_SEQUENCE - 1}, but is {getattr(self, name)}."
                )
        count, shortest, longest = {
            DatasetSplit.TRAIN: (self.train_size, self._shortest, self.train_length),
            DatasetSplit.EVAL: (self.dev_size, self.train_length, self.train_length),
            DatasetSplit.TEST: (self.test_size, self.test_length, self.test_length),
        }[dataset_split]
        for _ in range(count):
            inputs, targets = self._pair(random.randint(shortest, longest))
            yield {"inputs": inputs, "targets": targets}


def _digits(length: int) -> str:
    return "".join(random.choices(string.digits, k=length))


@registry.register_problem
class AlgorithmicCopy(AlgorithmicProblem):
    """Repeats a string of digits."""

    def _pair(self, length: int) -> tuple[str, str]:
        digits = _digits(length)
        return digits, digits


@registry.register_problem
class AlgorithmicReverse(AlgorithmicProblem):
    """Reverses a string of digits."""

    def _pair(self, length: int) -> tuple[str, str]:
        digits = _digits(length)
        return digits, digits[::-1]


@registry.register_problem
class AlgorithmicAddition(AlgorithmicProblem):
    """Adds two numbers, written with their lowest digit first: 51+7 gives 22."""

    _shortest = 3

    def _pair(self, length: int) -> tuple[str, str]:
        size = random.randint(1, length - 2)
        first, second = _number(size), _number(length - 1 - size)
        # Python refuses to convert a number of over 4,300 digits.
        carry, total = 0, []
        for place in range(max(len(first), len(second))):
            column = sum(int(each[place : place + 1] or 0) for each in (first, second))
            carry, digit = divmod(carry + column, 10)
            total.append(str(digit))
        return f"{first}+{second}", "".join(total) + "1" * carry


def _number(length: int) -> str:
    """Its highest digit, which comes last, is 0 only in the number 0."""
    return _digits(length - 1) + random.choice(string.digits[length > 1 :])
