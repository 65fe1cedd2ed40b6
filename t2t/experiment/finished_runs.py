"""What `t2t-eval` and `t2t-avg-all` do with a run directory."""

import logging
import tempfile
from pathlib import Path
from typing import Any

from t2t import storage
from t2t.data_generators import freshness, schema
from t2t.data_generators.problem import SPLIT_NAMES, DatasetSplit
from t2t.errors import UserError
from t2t.experiment.run_dir import RunDir
from t2t.search.options import DecodeOptions
from t2t.training import averaging
from t2t.training.checkpoints import Checkpoint, Checkpoints
from t2t.training.evaluation import Evaluator

_log = logging.getLogger(__name__)


def evaluate(
    output_dir: str,
    options: DecodeOptions,
    *,
    checkpoint_path: str,
    t2t_usr_dir: str,
    data_dir: str,
    eval_use_test_set: bool,
    eval_steps: int,
) -> dict[str, Any]:
    run = RunDir(output_dir)
    corpus = run.corpus(data_dir)
    corpus.check_shards()
    if changed := freshness.changed_source(corpus):
        _log.warning("%s has changed since the data was generated. %s.", changed, corpus.remedy)
    model, checkpoint = run.load_model(checkpoint_path, t2t_usr_dir)
    if found := schema.differences(*map(schema.describe, (model.features, corpus.features))):
        raise UserError(f"The data in {corpus.data_dir} does not fit the run: {'; '.join(found)}.")
    split = DatasetSplit.TEST if eval_use_test_set else DatasetSplit.EVAL
    evaluator = Evaluator(model, corpus, split, options, eval_steps)
    if not evaluator.examples:
        raise UserError(f"{corpus.problem} has 0 {SPLIT_NAMES[split]} examples to evaluate.")
    return {"step": checkpoint.step, "split": split, **evaluator()}


def average(model_dir: str, output_dir: str, count: int) -> None:
    """Writes a new run directory, whole or not at all, with the mean of the newest checkpoints."""
    run, destination = RunDir(model_dir), Path(output_dir).expanduser().resolve()
    if destination.exists() and (not destination.is_dir() or any(destination.iterdir())):
        raise UserError(f"{output_dir} exists and is not empty. Choose another --output_dir.")
    newest = run.checkpoints.newest().step
    steps = [step for step in run.checkpoints.steps() if step <= newest][-count:]
    if len(steps) < count:
        _log.warning("--n is %d, but %s has only %d checkpoint(s).", count, model_dir, len(steps))
    checkpoints = [Checkpoint(run.checkpoints.path(step)) for step in steps]
    destination.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(storage.PARTIAL_SUFFIX, ".", destination.parent) as scratch:
        staged = Path(scratch, "run")
        averaging.save_average(checkpoints, Checkpoints(staged))
        run.copy_description(staged, destination)
        staged.replace(destination)
    _log.info("Wrote the mean of steps %s to %s", ", ".join(map(str, steps)), output_dir)
