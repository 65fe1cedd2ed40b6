"""Runs that start from a public checkpoint: importing one, and how long and fast to tune it."""

import logging
import math
from collections.abc import Container
from pathlib import Path

from t2t.data_generators.problem import DatasetSplit
from t2t.data_generators.reading.batching import Batching
from t2t.data_generators.reading.corpus import Corpus
from t2t.experiment import run_dir
from t2t.experiment.settings import Experiment
from t2t.hparams import HParams
from t2t.layers.speech_convolutions import WAVE_LAYERS
from t2t.pretrained.source import Pretrained
from t2t.training.checkpoints import WEIGHTS

_log = logging.getLogger(__name__)

# Each checkpoint is three times the model.
SETTINGS = {"keep_checkpoint_max": 2}
_EPOCHS, _FEWEST_STEPS = 3, 100
_LORA_GAIN = 10


def import_model(name: str, output_dir: str) -> None:
    destination = Path(output_dir).expanduser().resolve()
    run_dir.check_unused(destination)
    source = Pretrained(name)
    experiment = Experiment.create(source.settings | {"output_dir": str(destination)})
    data = run_dir.Data(Path("data"), experiment.problem, False, source.features)
    weights = ((WEIGHTS + path, source.read(path)) for path in source.paths())
    hparams, files = HParams(**source.state["hparams"]), source.kept_files()
    run_dir.write_imported(experiment, hparams, data, source.state, weights, files)
    _log.info("Imported %s into %s", source.files, output_dir)


def steps_for(hparams: HParams, corpus: Corpus) -> int:
    batching = Batching.from_hparams(hparams, corpus.features)
    batches = _EPOCHS * batching.batches_an_epoch(corpus, DatasetSplit.TRAIN)
    steps = math.ceil(batches / max(hparams.optimizer_multistep_accumulate_steps, 1))
    return min(max(steps, _FEWEST_STEPS), Experiment.train_steps)


def fit_frozen(hparams: HParams, given: Container[str]) -> None:
    """The convolutions over samples stay as they are, as when wav2vec 2.0's makers tuned it."""
    values = hparams.values()
    if values["frontend"] == "conv_wave" and not (
        values["lora_rank"] or "frozen_prefixes" in given
    ):
        paths = [f"inputs/wave_{index}_filter" for index in range(len(WAVE_LAYERS))]
        hparams.inherit_values({"frozen_prefixes": paths})


def fit_rate(hparams: HParams, given: Container[str], own_steps: int) -> None:
    """LoRA needs a higher rate. Where we chose the number of steps, the rate falls to 0 in them."""
    values = hparams.values()
    if values["lora_rank"] and "learning_rate_constant" not in given:
        rate = float(f"{_LORA_GAIN * values['learning_rate_constant']:.6g}")
        hparams.inherit_values({"learning_rate_constant": rate})
    if own_steps and not any(f"learning_rate_{x}" in given for x in ("schedule", "decay_steps")):
        schedule = f"{values['learning_rate_schedule']}*linear_decay"
        hparams.inherit_values(
            {"learning_rate_schedule": schedule, "learning_rate_decay_steps": own_steps}
        )
