"""What the workers of a job must have in common before they train."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from t2t.distribute.workers import Workers
from t2t.errors import UserError
from t2t.training.options import TrainerOptions

_OWN = ("hooks", "warm_start_from")


def check(workers: Workers, options: TrainerOptions, facts: Mapping[str, Any]) -> None:
    """Workers that differ in any of these would mix other batches or weights, or would hang."""
    names = (field.name for field in dataclasses.fields(TrainerOptions) if field.name not in _OWN)
    chief, *others = workers.gather({name: getattr(options, name) for name in names} | dict(facts))
    for index, other in enumerate(others, 1):
        for name in (k for k in sorted(chief | other) if chief.get(k) != other.get(k)):
            raise UserError(
                f"The workers disagree on {name}: {chief.get(name)} on worker 0, and "
                f"{other.get(name)} on worker {index}. Give all the same flags, and a "
                "--data_dir and an --output_dir that they share."
            )
