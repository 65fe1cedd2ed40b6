"""The mean of several checkpoints' weights."""

from collections.abc import Iterator, Sequence

import numpy as np

from t2t.errors import UserError
from t2t.training.checkpoints import DESCRIPTION, WEIGHTS, Checkpoint, Checkpoints


def save_average(checkpoints: Sequence[Checkpoint], destination: Checkpoints) -> None:
    """Saves it under the step of the last. It has no optimizer slots and no data position."""
    last = checkpoints[-1]
    for checkpoint in checkpoints:
        if checkpoint.differences(last.state) or set(last.paths()) - set(checkpoint.paths()):
            raise UserError(f"{checkpoint.path} and {last.path} are of different models.")
    # A code that restarted has another meaning, and no mean. A codebook is an average already.
    books = {x.removesuffix("usage") for x in last.paths() if x.endswith("bottleneck/usage")}
    newest = {f"{book}{name}" for book in books for name in ("usage", "table")}

    def means() -> Iterator[tuple[str, np.ndarray]]:
        for path in last.paths():
            sources = [last] if path in newest else checkpoints
            total = sum(checkpoint.read(path).astype(np.float64) for checkpoint in sources)
            yield WEIGHTS + path, np.asarray(total / len(sources), np.float32)

    kept = "step", "stage", "made_by", *DESCRIPTION
    state = {key: last.state[key] for key in kept if key in last.state}
    destination.save({**state, "averaged_steps": [each.step for each in checkpoints]}, means())
