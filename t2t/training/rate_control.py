"""Newbob: a factor on the learning rate that is a pure function of the evaluations so far."""

import dataclasses
import itertools
import math
from collections.abc import Iterable, Sequence
from typing import Any

from t2t import metrics
from t2t.errors import UserError, choose, unknown_name
from t2t.hparams import HParams
from t2t.training.history import History

_IS_RELATIVE = {
    "constant": None,
    "newbob_relative": True,
    "newbob_absolute": False,
    "newbob_multi_epoch": True,
}


@dataclasses.dataclass(frozen=True)
class Newbob:
    """Each evaluation ends an epoch. The two plain forms have a window and an interval of 1."""

    metric: str
    sign: int  # -1 turns a metric round, so that lower is better.
    is_relative: bool
    divides_by_old: bool
    threshold: float
    decay: float
    growth: float
    minimum: float
    hold: int
    window: int = 1
    interval: int = 1

    @classmethod
    def create(cls, hparams: HParams, available: Iterable[str]) -> "Newbob | None":
        """None for a constant rate. `available` are the metrics that evaluation gives."""
        kind = hparams.learning_rate_control
        if (is_relative := choose("learning_rate_control", kind, _IS_RELATIVE)) is None:
            return None
        known = {name for name in available if metrics.is_minimized(name) is not None}
        if not known:
            raise UserError(f"{kind} needs dev examples, and local_eval_frequency above 0.")
        if hparams.newbob_metric not in known:
            raise unknown_name("newbob_metric", hparams.newbob_metric, known)
        control = cls(
            hparams.newbob_metric,
            1 if metrics.is_minimized(hparams.newbob_metric) else -1,
            is_relative,
            is_relative and hparams.newbob_divide_by_old,
            hparams.newbob_threshold,
            hparams.newbob_decay,
            hparams.newbob_growth,
            hparams.newbob_minimum,
            hparams.newbob_hold_epochs,
        )
        if kind != "newbob_multi_epoch":
            return control
        window = hparams.newbob_window
        return dataclasses.replace(
            control, window=window, interval=hparams.newbob_interval or window
        )

    def factors(self, histories: Sequence[History]) -> list[float]:
        """The factor after each evaluation. Values from two histories are never compared."""
        factors, factor = [], 1.0
        for history in histories:
            values: list[Any] = [each.get(self.metric) for each in history]
            held = 0
            for epoch in range(1, len(values) + 1):
                held += 1
                recent = values[max(epoch - self.window - 1, 0) : epoch]
                changes = [self._change(*x) for x in itertools.pairwise(recent) if None not in x]
                is_due = epoch % self.interval == 0 and held >= self.hold
                if is_due and changes and recent[-1] is not None:
                    # Infinite changes both ways give NaN, which counts as no gain.
                    gains = sum(changes) / len(changes) <= self.threshold
                    new = max(factor * (self.growth if gains else self.decay), self.minimum)
                    factor, held = new, held if new == factor else 0
                factors.append(factor)
        return factors

    def _change(self, old: float, new: float) -> float:
        change = self.sign * (new - old)
        if not self.is_relative or not change:
            return change
        size = abs(old if self.divides_by_old else new)
        return change / size if size else math.copysign(math.inf, change)
