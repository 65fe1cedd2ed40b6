"""Copies weights from a checkpoint into another model, for a warm start or a stage of growth."""

import collections
import logging
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np

from t2t.data_generators import schema
from t2t.dims import Dim, layouts
from t2t.errors import UserError, unknown_name
from t2t.models.model import Model
from t2t.training.checkpoints import Checkpoint, Checkpoints

_log = logging.getLogger(__name__)

MODES = ("exact", "matching", "overlap", "none")

_LAYER = re.compile(r"((?:.*?/)?layer_)([0-9]+)(/.*)")


def open_source(source: str) -> Checkpoint:
    """A run directory gives its newest checkpoint. Anything else names a checkpoint file."""
    path = Path(source)
    if path.is_dir():
        return Checkpoints(path).newest()
    for file in path, Path(f"{source}.npz"):
        if file.is_file():
            return Checkpoint(file)
    raise UserError(f"--warm_start_from={source} is neither a run directory nor a checkpoint.")


def destinations(old: Iterable[str], new: Iterable[str], at_input: bool) -> dict[str, str]:
    """Each old path's new one. With `at_input`, a stack's old layers become its last ones."""
    old = list(old)
    before, after = _depths(old), _depths(new)

    def moved(match: re.Match) -> str:
        return f"{match[1]}{int(match[2]) + after[match[1]] - before[match[1]]}{match[3]}"

    return {path: _LAYER.sub(moved, path) if at_input else path for path in old}


def _depths(paths: Iterable[str]) -> dict[str, int]:
    depths: dict[str, int] = collections.defaultdict(int)
    for match in filter(None, map(_LAYER.fullmatch, paths)):
        depths[match[1]] = max(depths[match[1]], int(match[2]) + 1)
    return depths


def copy_weights(
    model: Model, checkpoint: Checkpoint, mode: str, purpose: str, at_input: bool = False
) -> None:
    """Copies by path, and lists what was loaded, skipped and new.

    A weight over a vocabulary is copied only where that vocabulary is the same, since the rows
    of another would stand for other tokens.
    """
    if mode not in MODES:
        raise unknown_name("copy mode", mode, MODES)
    if mode == "none":
        _log.info("%s: no weight is copied.", purpose)
        return
    saved_features = checkpoint.state["features"]
    changed_dims = {
        model.vocab_dim(name)
        for name, entry in schema.describe(model.features).items()
        if entry["vocabulary"] not in (None, saved_features.get(name, {}).get("vocabulary"))
    }
    loaded, skipped = {}, []
    for source, path in destinations(checkpoint.paths(), model.parameters, at_input).items():
        if path not in model.parameters:
            skipped.append(f"{source} (not in this model)")
            continue
        parameter, value = model.parameters[path], checkpoint.read(source)
        note = "" if source == path else f" (from {source})"
        if any(changed_dims & layouts.plain_dims(dim) for dim in parameter.dims):
            reason = "another vocabulary; the problem's vocab_file keeps one"
        elif mode == "overlap" and value.ndim == len(parameter.dims):
            note += " (the overlap)" * (value.shape != parameter.shape)
            saved = checkpoint.state.get("layouts", {}).get(source, value.shape)
            value, reason = _overlaid(parameter.read(), parameter.dims, value, saved), ""
        else:
            reason = f"shape {value.shape}, not {parameter.shape}" * (
                value.shape != parameter.shape
            )
        if reason and mode == "exact":
            raise UserError(
                f"{purpose}: {source} does not fit ({reason}). The copy mode matching skips it, "
                "and overlap copies a part."
            )
        if reason:
            skipped.append(f"{source} ({reason})")
        else:
            parameter.write(value)
            loaded[path] = path + note
    if not loaded:
        raise UserError(
            f"No variable of {checkpoint.path} fits this model, so a {purpose.lower()} would load "
            f"nothing. For one: {', '.join(skipped[:1])}."
        )
    new = [path for path in model.parameters if path not in loaded]
    _log.info("%s from %s", purpose, checkpoint.path)
    for level, title, paths in (
        (logging.INFO, "loaded", [*loaded.values()]),
        (logging.WARNING if skipped else logging.INFO, "skipped", skipped),
        (logging.INFO, "new", new),
    ):
        _log.log(
            level, "%s: %d %s%s", purpose, len(paths), title, "".join(f"\n  {p}" for p in paths)
        )


def _overlaid(new: np.ndarray, dims: Iterable[Dim], old: np.ndarray, saved: Any) -> np.ndarray:
    """`new`, with as much of `old` as fits in each part of each axis."""
    pairs = [layouts.overlap(a, layouts.layout_of(b)) for a, b in zip(saved, dims, strict=True)]
    result = np.array(new)
    result[np.ix_(*(pair[1] for pair in pairs))] = old[np.ix_(*(pair[0] for pair in pairs))]
    return result
