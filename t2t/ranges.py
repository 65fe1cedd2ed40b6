"""Ranges of settings for a sweep, and the form in which Tensor2Tensor registers those."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from t2t import registry
from t2t.errors import UserError

__all__ = ["RangedHParams"]


class Range(NamedTuple):
    """Its kind is `uniform`, `log`, `int` or `log_int`."""

    kind: str
    low: float
    high: float

    def checked(self, name: str) -> "Range":
        kinds = (int,) if "int" in self.kind else (int, float)
        is_fine = all(type(x) in kinds and math.isfinite(x) for x in self[1:])
        if not (is_fine and self.low <= self.high and (self.low > 0 or "log" not in self.kind)):
            raise UserError(
                f"The range of {name}, {self.kind}({self.low!r},{self.high!r}), needs two numbers "
                "with the lower first. Those of int are whole, and those of log above 0."
            )
        return self


# By gin name: the values to choose from, or a range.
Space = dict[str, list[Any] | Range]


class RangedHParams:
    """What a function under `registry.register_ranged_hparams` is given to fill."""

    LINEAR_SCALE, LOG_SCALE = "linear", "log"

    def __init__(self) -> None:
        self.space: Space = {}

    def set_discrete(self, name: str, feasible_points: Sequence[Any], scale: Any = None) -> None:
        """Tries each of several values.

        Args:
            name: Of an hparam.
            feasible_points: The values.
            scale: It has no effect on a list.
        """
        self.space[f"hparams.{name}"] = list(feasible_points)

    def set_categorical(self, name: str, categories: Sequence[Any]) -> None:
        """The same for texts.

        Args:
            name: Of an hparam.
            categories: The values.
        """
        self.set_discrete(name, categories)

    def set_float(self, name: str, min_val: float, max_val: float, scale: Any = None) -> None:
        """Tries numbers between two.

        Args:
            name: Of an hparam.
            min_val: The least.
            max_val: The greatest.
            scale: With `LOG_SCALE`, the logarithm is uniform.
        """
        kind = "log" if scale == self.LOG_SCALE else "uniform"
        self.space[f"hparams.{name}"] = Range(kind, min_val, max_val).checked(name)

    def set_int(self, name: str, min_val: int, max_val: int, scale: Any = None) -> None:
        """Tries whole numbers between two.

        Args:
            name: Of an hparam.
            min_val: The least.
            max_val: The greatest.
            scale: With `LOG_SCALE`, the logarithm is uniform.
        """
        kind = "log_int" if scale == self.LOG_SCALE else "int"
        self.space[f"hparams.{name}"] = Range(kind, min_val, max_val).checked(name)


@registry.register_ranged_hparams
def transformer_base_range(ranges: RangedHParams) -> None:
    """The rate, its warm-up, Adam's decays, the initial weights and their decay."""
    ranges.space |= {
        "hparams.learning_rate_constant": Range("log", 0.3, 3.0),
        "hparams.learning_rate_warmup_steps": [1000 * 2**n for n in range(5)],
        "hparams.initializer_gain": Range("uniform", 0.5, 2.0),
        "hparams.optimizer_adam_beta1": Range("uniform", 0.85, 0.95),
        "hparams.optimizer_adam_beta2": Range("uniform", 0.97, 0.99),
        "hparams.weight_decay": Range("uniform", 0.0, 1e-4),
    }
