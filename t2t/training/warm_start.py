"""Copies weights from a checkpoint into another model, for a warm start or a stage of growth."""

import collections
import itertools
import logging
import re
from collections.abc import Iterable
from typing import Any

import numpy as np

from t2t.data_generators import schema
from t2t.data_generators.vocabularies import growing
from t2t.dims import Dim, layouts
from t2t.errors import UserError, unknown_name
from t2t.features import VOCABULARIES
from t2t.layers.module import Lora
from t2t.models.model import HEAD, Model
from t2t.training.checkpoints import Checkpoint, describe_model, some

_log = logging.getLogger(__name__)

MODES = ("exact", "matching", "overlap", "none")

_TABLES = {"embedding/table": "targets", "input_embedding/table": "inputs"}
_LAYER = re.compile(r"((?:.*?/)?layer_)([0-9]+)(/.*)")


def start(model: Model, source: Checkpoint, mode: str, is_first_stage: bool = False) -> None:
    """The mode "auto" is "matching" that loses no table and changes no weight's meaning."""
    if mode not in ("auto", *MODES):
        raise unknown_name("copy mode", mode, ("auto", *MODES))
    source = source.averaged()
    losses = [*_changes_of_meaning(model, source), *_lost_tables(model, source)]
    if "pretrained" in source.state and mode == "auto" and not losses:
        _check_task(model, source)
    if losses and mode == "auto":
        raise UserError(
            f"A warm start from {source.path} would not keep what it has learned: "
            f"{'; '.join(losses)}. Leave out what asks for that, and let --generate_data make the "
            "data. Or, if you mean it, pass --warm_start_mode=matching."
        )
    if losses and mode != "none":
        _log.warning("The warm start does not keep all that was learned: %s.", "; ".join(losses))
    new = copy_weights(model, source, "matching" if mode == "auto" else mode, "Warm start")
    if model.inventory.lora and (idle := [x for x in new if not model.inventory.lora.trains(x)]):
        raise UserError(f"LoRA would freeze {some(idle)}, which {source.path} does not fill.")
    if is_first_stage:
        _log.warning(
            "The warm start fills only the first stage's layers. To start the full model from it, "
            "set Experiment.stages = []."
        )


def _check_task(model: Model, source: Checkpoint) -> None:
    """A public model is all used, and only a head for labels may be new."""
    saved, has_inputs = source.state["features"], "inputs" in model.features
    if ("inputs" in saved) != has_inputs:
        kind = (
            "needs inputs, as text2text_files has" if "inputs" in saved else "is a language model"
        )
        takes = "" if "inputs" in saved else " It trains on text2self_files and text2text_files."
        raise UserError(f"{source.path} {kind}, and so does not suit this problem.{takes}")
    labels = getattr(model.features.get("targets"), "vocabulary", None)
    own = HEAD if labels and labels.eos_id is None else ()
    lacking = model.parameters.keys() - {*source.paths(), *_moved_tables(model, source)}
    if new := [
        x for x in sorted(lacking) if not (x.split("/")[0] in own or x.endswith(Lora.PARTS))
    ]:
        raise UserError(
            f"{source.path} has nothing for {some(new)}, which would start at random. If you mean "
            "that, pass --warm_start_mode=matching."
        )


def _changes_of_meaning(model: Model, source: Checkpoint) -> list[str]:
    changed = source.changed_hparams(describe_model("", model), "weights")
    found = [line for name, line in changed.items() if model.hparams.was_read(name)]
    for name, now in schema.describe(model.features).items():
        before = source.state["features"].get(name, {})
        if "audio" in now and before.get("audio", now["audio"]) != now["audio"]:
            found += schema.differences({name: before}, {name: now})
    return found


def _lost_tables(model: Model, source: Checkpoint) -> list[str]:
    """Labels in place of text, or text in place of labels, are a new task and lose nothing.

    Nor does a public model that is given other classes, since that is what it is for.
    """
    saved, found = source.state["features"], []
    for name, now in schema.describe(model.features).items():
        old, new = saved.get(name, {}).get("vocabulary"), now["vocabulary"]
        is_labels = bool(model.features[name].task)
        if not (old and new) or old == new or (is_labels and "pretrained" in source.state):
            continue
        was_labels = bool(VOCABULARIES[old["kind"]].task)
        if was_labels == is_labels and not _new_rows(model, name, old):
            what = "other classes" if is_labels else "another vocabulary"
            found.append(f"the {name} have {what} ({old['size']:,} before, {new['size']:,} now)")
    return found


def _new_rows(model: Model, name: str, old: Any) -> list[list[int]] | None:
    """Where a feature's vocabulary grew from the one described, what spelled each new token."""
    vocabulary = model.features[name].vocabulary
    return growing.origins(vocabulary, old) if vocabulary and old else None


def _with_rows(value: np.ndarray, axis: int, origins: list[list[int]]) -> np.ndarray:
    """A new token starts as the mean of those that spelled it, or else of all."""
    mean = value.mean(axis)
    rows = [value.take(ids, axis).mean(axis) if ids else mean for ids in origins]
    return np.concatenate([value, np.stack(rows, axis)], axis)


def _moved_tables(model: Model, source: Checkpoint) -> dict[str, str]:
    """For a table that is of another vocabulary there, the one that is of the same."""
    saved = {k: x["vocabulary"] for k, x in source.state["features"].items()}
    before = {path: saved.get(name) for path, name in _TABLES.items() if path in source.paths()}
    now = schema.describe(model.features)

    def serves(old: Any, name: str) -> bool:
        return old == now[name]["vocabulary"] or bool(_new_rows(model, name, old))

    return {
        path: other
        for path, name in _TABLES.items()
        if path in model.parameters and name in now and not serves(before.get(path), name)
        for other, vocabulary in before.items()
        if serves(vocabulary, name)
    }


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
) -> list[str]:
    """Copies by path, lists what was loaded, skipped and new, and returns what is new.

    A weight over a vocabulary is copied only where that is the same or has grown, since the rows
    of another would stand for other tokens.
    """
    if mode not in MODES:
        raise unknown_name("copy mode", mode, MODES)
    if mode == "none":
        _log.info("%s: no weight is copied.", purpose)
        return list(model.parameters)
    saved_features = checkpoint.state["features"]
    changed_dims = {
        model.vocab_dim(name)
        for name, entry in schema.describe(model.features).items()
        if entry["vocabulary"] not in (None, saved_features.get(name, {}).get("vocabulary"))
    }
    grown = {
        model.vocab_dim(name): rows
        for name, old in itertools.product(model.features, saved_features.values())
        if (rows := _new_rows(model, name, old["vocabulary"]))
    }
    loaded, skipped = {}, []
    tables = _moved_tables(model, checkpoint)
    places = destinations(checkpoint.paths(), model.parameters, at_input).items()
    pairs = [(source, path) for source, path in places if path not in tables]
    for source, path in pairs + [(source, path) for path, source in tables.items()]:
        if path not in model.parameters:
            skipped += [f"{source} (not in this model)"] * (source not in tables.values())
            continue
        parameter, value = model.parameters[path], checkpoint.read(source)
        note = "" if source == path else f" (from {source})"
        changed = set() if path in tables else set(changed_dims)
        for axis, dim in enumerate(parameter.dims):
            if dim in grown and value.shape[axis:][:1] == ((dim.size or 0) - len(grown[dim]),):
                value, note = _with_rows(value, axis, grown[dim]), f"{note} (with new rows)"
                changed.discard(dim)
        if any(changed & layouts.plain_dims(x) for x in parameter.dims):
            reason = "another vocabulary"
        elif mode == "overlap" and value.ndim == len(parameter.dims):
            note += " (the overlap)" * (value.shape != parameter.shape)
            saved = checkpoint.state.get("layouts", {}).get(source, value.shape)
            value, reason = _overlaid(parameter.read(), parameter.dims, value, saved), ""
        else:
            fits = value.shape == parameter.shape
            reason = "" if fits else f"shape {value.shape}, not {parameter.shape}"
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
        is_public = "pretrained" in checkpoint.state and title == "loaded"
        listed = [] if is_public else [x for x in paths if not x.endswith(Lora.PARTS)]
        _log.log(level, "%s: %s", purpose, "\n  ".join([f"{len(paths)} {title}", *listed]))
    return new


def _overlaid(new: np.ndarray, dims: Iterable[Dim], old: np.ndarray, saved: Any) -> np.ndarray:
    """`new`, with as much of `old` as fits in each part of each axis."""
    pairs = [layouts.overlap(a, layouts.layout_of(b)) for a, b in zip(saved, dims, strict=True)]
    result = np.array(new)
    result[np.ix_(*(pair[1] for pair in pairs))] = old[np.ix_(*(pair[0] for pair in pairs))]
    return result
