"""Going on from a run's own checkpoint: in the same model, or in its next stage of growth."""

import dataclasses
import logging
from collections.abc import Mapping
from typing import Any

from t2t.data_generators.reading.batching import input_cut
from t2t.data_generators.reading.streams import Position
from t2t.errors import UserError
from t2t.hparams import HParams
from t2t.models.model import Model
from t2t.training import warm_start
from t2t.training.checkpoints import SLOTS, Checkpoint
from t2t.training.stage import Stage
from t2t.training.state import TrainingState
from t2t.training.step import TrainStep

_log = logging.getLogger(__name__)


def check(checkpoint: Checkpoint, description: Mapping[str, Any]) -> None:
    """Refuses a checkpoint that cannot be resumed as the model that `describe_model` described."""
    run_dir = checkpoint.path.parents[1]
    afresh = f"use a new --output_dir, perhaps with --warm_start_from={run_dir}"
    if differences := checkpoint.differences(description):
        advice = "leave out the settings that differ"
        if any(" vocabulary of " in each for each in differences):
            advice = "pass --generate_data, which gives the data the run's vocabulary"
        raise UserError(
            f"{run_dir} holds another model: {'; '.join(differences)}. To go on with it, "
            f"{advice}. Otherwise {afresh} --warm_start_mode=matching."
        )
    if "position" not in checkpoint.state:
        raise UserError(f"{checkpoint.path} holds only weights. To train from them, {afresh}.")


def grown(checkpoint: Checkpoint, model: Model, stage: Stage, new: TrainingState) -> TrainingState:
    """The optimizer, the best checkpoint and the control of the rate start afresh."""
    warm_start.copy_weights(model, checkpoint, stage.copy, "New stage", stage.at_input)
    old = TrainingState.read(checkpoint.state)
    past = [*old.past, (stage.index - 1, old.history)]
    return dataclasses.replace(new, step=old.step, position=old.position, past=past)


def resumed(
    checkpoint: Checkpoint, update: TrainStep, description: Mapping[str, Any], new: TrainingState
) -> TrainingState:
    """Restores the weights and the optimizer. `new` is the state that a new run would start in."""
    checkpoint.unmerged().restore((model := update.model).parameters)
    try:
        checkpoint.restore(update.optimizer.slots, SLOTS)
    except UserError as error:
        raise UserError(
            f"{error} Another optimizer or frozen_prefixes needs a new --output_dir, with "
            f"--warm_start_from={checkpoint.path.parents[1]}."
        ) from None
    _log.info("Resuming from %s", checkpoint.path)
    old = TrainingState.read(checkpoint.state)
    state = dataclasses.replace(old, random_seed=new.random_seed, data=new.data, stage=new.stage)
    changes = list(checkpoint.changed_hparams(description).values())
    if old.random_seed != new.random_seed:
        changes.append(f"random_seed: {old.random_seed} before")
    if old.data["train"] != new.data["train"]:
        changes.append("the training data, so a new epoch starts")
        state.position, state.data_since = Position(old.position.epoch + 1), old.step
    cuts = {input_cut(x, model.features) for x in (HParams(**checkpoint.hparams), model.hparams)}
    is_other = old.data["eval"][:3] != new.data["eval"] or len(cuts) > 1
    if old.history and (is_other or checkpoint.changed_hparams(description, "loss")):
        changes.append("the dev data or how it is measured, so earlier evaluations no longer count")
        state.past, state.history = [*old.past, (new.stage["index"], old.history)], []
    if changes:
        _log.warning("Changed since that checkpoint: %s.", "; ".join(changes))
    return state
