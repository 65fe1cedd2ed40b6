"""A hook is a Python object that gin hands to the trainer."""

import sys
from collections.abc import Mapping

import gin

from t2t.training.hooks import Hook


@gin.configurable
class Milestone(Hook):
    """Says so when an evaluation reaches a goal."""

    def __init__(self, metric: str = "accuracy", goal: float = 0.9) -> None:
        self.metric, self.goal = metric, goal

    def after_evaluation(self, step: int, metrics: Mapping[str, float]) -> None:
        if metrics[self.metric] >= self.goal:
            print(f"{self.metric} has reached {self.goal} at step {step}.", file=sys.stderr)
