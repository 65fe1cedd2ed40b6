"""Layer-wise pretraining: `Experiment.stages` to a checked plan that ends in the full model."""

import dataclasses
import itertools
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import gin

from t2t import metrics
from t2t.errors import UserError, choose, excerpt, unknown_name
from t2t.hparams import HParams
from t2t.models.model import Model
from t2t.training import schedules, step, warm_start
from t2t.training.optimizers import make_optimizer
from t2t.training.rate_control import Newbob
from t2t.training.stage import Stage

_MOST_STAGES = 1000
_KEYS: dict[str, Any] = {
    "hparams": dict | str,
    "steps": int,
    "repeat": int,
    "learning_rate": int | float,
    "copy": str,
    "grow_at": str,
    "only_new": bool,
}
_AT_INPUT = {"output": False, "input": True}
_DEPTHS = ("num_hidden_layers", "num_encoder_layers", "num_decoder_layers", "layer_sizes")
_OF_THE_FULL_MODEL = {"copy", "grow_at"}
_FIXED = ("mesh_shape", "layout")


@gin.configurable(module="t2t")
@dataclasses.dataclass(frozen=True)
class LayerByLayer:
    """One more layer in each stack at each stage, from a depth of `first`."""

    steps: int = 1000
    first: int = 1
    grow_at: str = "output"
    copy: str = "exact"
    learning_rate: float = 0.0
    only_new: bool = False

    def entries(self, hparams: HParams) -> list[dict[str, Any]]:
        depths = {k: v for k, v in hparams.values().items() if k in _DEPTHS and v}
        if {"num_encoder_layers", "num_decoder_layers"} <= depths.keys():
            del depths["num_hidden_layers"]
        deepest = max((max(x) if isinstance(x, list) else x for x in depths.values()), default=0)
        if not isinstance(self.first, int) or not 1 <= self.first < deepest:
            raise UserError(
                f"LayerByLayer.first must be from 1 to below the model's depth, {deepest}, but is "
                f"{excerpt(self.first)}."
            )

        def at_most(value: Any, depth: int) -> Any:
            return [min(x, depth) for x in value] if isinstance(value, list) else min(value, depth)

        shared = {k: v for k, v in dataclasses.asdict(self).items() if k != "first"}
        stages = (
            shared | {"hparams": {name: at_most(value, depth) for name, value in depths.items()}}
            for depth in range(self.first, deepest + bool(self.only_new))
        )
        return [*stages, {"grow_at": self.grow_at, "copy": self.copy}]


def plan(
    given: Any, make_hparams: Callable[[], HParams], outline: Callable[[HParams], Model]
) -> list[Stage]:
    """`outline` builds a model with no values, so that a mistake in any stage shows at once."""
    entries = list(itertools.islice(_entries(given, make_hparams()), _MOST_STAGES + 1))
    if len(entries) > _MOST_STAGES:
        raise UserError(f"There are at most {_MOST_STAGES} stages. A function ends them with None.")
    if not entries:
        return [Stage()]
    if not isinstance(entries[-1], Mapping) or entries[-1].keys() - _OF_THE_FULL_MODEL:
        entries.append({})
    stages: list[Stage] = []
    shapes: dict[str, tuple[int, ...]] = {}
    for index, entry in enumerate(entries):
        try:
            _check(entry, is_last=index == len(entries) - 1)
            start = stages[-1].end or 0 if stages else 0
            stage = _stage(index, start, entry, make_hparams)
            model = outline(make_hparams().override(stage.overrides))
            _check_training(model)
            before, shapes = shapes, {path: x.shape for path, x in model.parameters.items()}
            kept = _kept(before, shapes, stage)
            if entry.get("only_new") and kept:
                if all(
                    path in kept or not x.variable.trainable for path, x in model.parameters.items()
                ):
                    raise UserError("only_new is set, and it has no new weights.")
                frozen = {"frozen_prefixes": [*model.hparams.frozen_prefixes, *kept]}
                stage = dataclasses.replace(stage, overrides={**stage.overrides, **frozen})
        except UserError as error:
            raise UserError(f"In stage {index}: {error}") from None
        stages.append(stage)
    return stages


def _entries(given: Any, hparams: HParams) -> Iterator[Any]:
    if isinstance(given, LayerByLayer):
        yield from given.entries(hparams)
    elif callable(given) and not isinstance(given, type):
        yield from itertools.takewhile(lambda x: x is not None, map(given, itertools.count()))
    elif isinstance(given, list | tuple):
        yield from given
    else:
        raise UserError(
            "Experiment.stages is a list of dicts, a function of the stage's index such as "
            f"@my_stage, or @LayerByLayer(), but is {excerpt(given)}."
        )


def _check(entry: Any, is_last: bool) -> None:
    if not isinstance(entry, Mapping):
        raise UserError(
            f"a stage is like {{'steps': 500, 'hparams': {{...}}}}, not {excerpt(entry)}."
        )
    for key, value in entry.items():
        if not isinstance(value, choose("key", key, _KEYS)):
            raise UserError(f"{key} cannot be {excerpt(value)}.")
    if not is_last and min(entry.get("steps", 0), entry.get("repeat", 1)) < 1:
        raise UserError("it needs steps of 1 or more, and so must any repeat be.")
    if entry.get("copy", "exact") not in warm_start.MODES:
        raise unknown_name("copy mode", entry["copy"], warm_start.MODES)


def _check_training(model: Model) -> None:
    """What would otherwise show only once the stages before this one had trained."""
    hparams = model.hparams
    make_optimizer(hparams, {})
    schedules.learning_rate(hparams, 1, 1)
    Newbob.create(hparams, [*metrics.with_direction(), hparams.values()["newbob_metric"]])
    step.compute_dtype(hparams)
    step.frozen_paths(model)


def _stage(
    index: int, start: int, entry: Mapping[str, Any], make_hparams: Callable[[], HParams]
) -> Stage:
    hparams, given = make_hparams(), entry.get("hparams", {})
    full = hparams.values()
    hparams = hparams.parse(given) if isinstance(given, str) else hparams.override(given)
    if rate := entry.get("learning_rate"):
        hparams.parse("learning_rate_schedule=constant,learning_rate_control=constant")
        hparams.override({"learning_rate_constant": rate, "learning_rate_minimum": 0})
    overrides = {name: value for name, value in hparams.values().items() if value != full[name]}
    for name in overrides.keys() & _FIXED:
        raise UserError(f"{name} must be the same in all stages.")
    end = start + entry["steps"] * entry.get("repeat", 1) if "steps" in entry else None
    at_input = choose("grow_at", entry.get("grow_at", "output"), _AT_INPUT)
    return Stage(index, start, end, overrides, entry.get("copy", "exact"), at_input)


def _kept(before: Mapping[str, Any], after: Mapping[str, Any], stage: Stage) -> list[str]:
    """The weights that the stage takes over whole."""
    kept = []
    for old, new in warm_start.destinations(before, after, stage.at_input).items():
        if after.get(new) == before[old]:
            kept.append(new)
        elif new in after and stage.copy == "exact":
            raise UserError(
                f"{new} changes its shape from {before[old]} to {after[new]}. Give this stage "
                "'copy': 'overlap' or 'matching'. For the full model, end the list with that alone."
            )
    return [] if stage.copy == "none" else kept
