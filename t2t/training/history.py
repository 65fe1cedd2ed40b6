"""The evaluations so far. The best step and early stopping are pure functions of them."""

import dataclasses
import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from t2t import metrics
from t2t.errors import UserError, unknown_name
from t2t.training.options import TrainerOptions

# Each entry has "step" and the value of each metric.
History = Sequence[Mapping[str, Any]]


@dataclasses.dataclass(frozen=True)
class Criterion:
    metric: str
    minimize: bool
    delta: float = 0.0
    patience: int = 0  # In steps. 0 never stops.

    @classmethod
    def create(cls, options: TrainerOptions, available: Sequence[str]) -> "Criterion":
        metric = options.eval_early_stopping_metric
        minimize = options.eval_early_stopping_metric_minimize
        if metric not in available:
            raise unknown_name("eval_early_stopping_metric", metric, available)
        if minimize is None and (minimize := metrics.is_minimized(metric)) is None:
            raise UserError(f"Set eval_early_stopping_metric_minimize: is a lower {metric} better?")
        return cls(
            metric,
            minimize,
            options.eval_early_stopping_metric_delta,
            options.eval_early_stopping_steps,
        )

    def _errors(self, history: History) -> list[tuple[float, int]]:
        sign = 1 if self.minimize else -1
        return [(sign * x[self.metric], x["step"]) for x in history if self.metric in x]

    def best_step(self, history: History, among: Iterable[int]) -> int | None:
        """Of equals, the earliest."""
        steps = set(among)
        return min((x for x in self._errors(history) if x[1] in steps), default=(0, None))[1]

    def should_stop(self, history: History, since: int = 0) -> bool:
        """Whether `patience` steps have passed since the last gain of more than `delta`.

        Steps before `since`, when the training data changed, do not count.
        """
        lowest, waited, gained_at = math.inf, 0, 0
        for error, step in self._errors(history):
            if error < lowest - self.delta:
                lowest, gained_at = error, step
            waited = step - max(gained_at, since)
        return 0 < self.patience <= waited
