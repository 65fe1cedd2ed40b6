"""The mean of several checkpoints' weights."""

import logging
from collections.abc import Iterator, Sequence

import numpy as np

from t2t.errors import UserError
from t2t.training.checkpoints import WEIGHTS, Checkpoint, Checkpoints

_log = logging.getLogger(__name__)


def save_average(checkpoints: Sequence[Checkpoint], destination: Checkpoints) -> None:
    """Saves it under the step of the last. It has no optimizer slots and no data position."""
    last = checkpoints[-1]
    for checkpoint in checkpoints:
        if checkpoint.differences(last.state) or checkpoint.paths() != last.paths():
            raise UserError(f"{checkpoint.path} and {last.path} are of different models.")
    if any(path.endswith("bottleneck/usage") for path in last.paths()):
        _log.warning(
            "A code that restarted between these checkpoints has no meaningful mean. Evaluate the "
            "average before you use it."
        )

    def means() -> Iterator[tuple[str, np.ndarray]]:
        for path in last.paths():
            total = sum(checkpoint.read(path).astype(np.float64) for checkpoint in checkpoints)
            yield WEIGHTS + path, np.asarray(total / len(checkpoints), np.float32)

    kept = "step", "model", "hparams", "features", "layouts", "stage", "made_by"
    state = {key: last.state[key] for key in kept if key in last.state}
    destination.save({**state, "averaged_steps": [each.step for each in checkpoints]}, means())
