"""Starts a new run from the weights of another."""

import logging
from pathlib import Path

from t2t.data_generators import schema
from t2t.errors import UserError
from t2t.models.model import Model
from t2t.training.checkpoints import Checkpoint, Checkpoints

_log = logging.getLogger(__name__)


def open_source(source: str) -> Checkpoint:
    """A run directory gives its newest checkpoint. Anything else names a checkpoint file."""
    path = Path(source)
    if path.is_dir():
        return Checkpoints(path).newest()
    for file in path, Path(f"{source}.npz"):
        if file.is_file():
            return Checkpoint(file)
    raise UserError(f"--warm_start_from={source} is neither a run directory nor a checkpoint.")


def warm_start(model: Model, checkpoint: Checkpoint) -> None:
    """Copies each weight whose path and shape match, and lists what was loaded, skipped and new.

    A weight over a vocabulary is copied only where that vocabulary is the same, since the rows
    of another would stand for other tokens.
    """
    saved_features = checkpoint.state["features"]
    changed_dims = {
        model.vocab_dim(name): name
        for name, entry in schema.describe(model.features).items()
        if entry["vocabulary"] not in (None, saved_features.get(name, {}).get("vocabulary"))
    }
    saved, loaded, skipped = checkpoint.paths(), [], []
    for path in saved:
        if path not in model.parameters:
            skipped.append(f"{path} (not in this model)")
            continue
        parameter, value = model.parameters[path], checkpoint.read(path)
        if any(dim in changed_dims for dim in parameter.dims):
            skipped.append(f"{path} (another vocabulary; the problem's vocab_file keeps one)")
        elif value.shape != parameter.shape:
            skipped.append(f"{path} (shape {value.shape}, not {parameter.shape})")
        else:
            parameter.write(value)
            loaded.append(path)
    if not loaded:
        raise UserError(
            f"No variable of {checkpoint.path} fits this model, so a warm start would load "
            f"nothing. For one: {', '.join(skipped[:1])}."
        )
    new = [path for path in model.parameters if path not in loaded]
    _log.info("Warm start from %s", checkpoint.path)
    for level, title, paths in (
        (logging.INFO, "loaded", loaded),
        (logging.WARNING if skipped else logging.INFO, "skipped", skipped),
        (logging.INFO, "new", new),
    ):
        _log.log(
            level, "Warm start: %d %s%s", len(paths), title, "".join(f"\n  {p}" for p in paths)
        )
