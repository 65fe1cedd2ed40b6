"""What `t2t-eval` and `t2t-avg-all` do with a run directory."""

import dataclasses
import itertools
import logging
import tempfile
from pathlib import Path
from typing import Any

from t2t import metrics, registry, storage
from t2t.bridge.server import Server
from t2t.data_generators import schema
from t2t.data_generators.problem import SPLIT_NAMES, DatasetSplit
from t2t.data_generators.reading.corpus import Corpus
from t2t.data_generators.writing import freshness
from t2t.errors import UserError
from t2t.experiment import eval_files, run_dir
from t2t.experiment.run_dir import RunDir
from t2t.experiment.saved_settings import SavedSettings
from t2t.features import SCORED
from t2t.hparams import split_assignments
from t2t.models.abilities import TakesServer
from t2t.models.basic_hparams import training_hparams
from t2t.models.model import Model
from t2t.search.options import DecodeOptions
from t2t.training import averaging, class_reports
from t2t.training.checkpoints import Checkpoint, Checkpoints
from t2t.training.evaluation import Evaluator
from t2t.training.rate_control import Newbob

_log = logging.getLogger(__name__)


def evaluate(flags: Any, options: DecodeOptions, server: Server | None) -> dict[str, Any]:
    """Takes the flags of `t2t-eval`."""
    run = RunDir(flags.output_dir)
    model, checkpoint = run.load_model(flags.checkpoint_path, flags.t2t_usr_dir, options)
    if isinstance(model, TakesServer):
        model.use_server(server)
    saved = metrics.names_in(SavedSettings.read(run.path).experiment.get("eval_metrics", ""))
    more = [x for x in saved if x in registry.METRICS.entries()] + metrics.names_in(
        flags.eval_metrics
    )

    def other_model(path: str) -> Model:
        return RunDir(path).load_model(None, flags.t2t_usr_dir, None)[0]

    split = DatasetSplit.TEST if flags.eval_use_test_set else DatasetSplit.EVAL
    with tempfile.TemporaryDirectory() as folder:
        if flags.eval_file:
            corpus = eval_files.corpus_of(run, flags, options.part, Path(folder))
            corpus, options = (
                corpus.under(model.hparams.noise),
                dataclasses.replace(options, part=""),
            )
            model.features |= {k: x for k, x in corpus.features.items() if k == SCORED}
        else:
            corpus = _own_data(run, flags.data_dir, model)
        evaluator = Evaluator(model, corpus, split, options, flags.eval_steps, more, other_model)
        if not evaluator.examples:
            name = flags.eval_file or corpus.problem
            raise UserError(f"{name} has 0 {SPLIT_NAMES[split]} examples to evaluate.")
        results = evaluator()
    class_reports.log(results)
    if flags.picture_dir:
        if not any(name.endswith("confusion") for name in results):
            raise UserError("--picture_dir is for a classifier with one label a row.")
        (pictures := Path(flags.picture_dir).expanduser()).mkdir(parents=True, exist_ok=True)
        class_reports.save(evaluator.images, pictures)
    return {"step": checkpoint.step, "split": "file" if flags.eval_file else split, **results}


def _own_data(run: RunDir, data_dir: str, model: Model) -> Corpus:
    corpus = run.corpus(data_dir).under(model.hparams.noise)
    corpus.check_shards()
    if changed := freshness.changed_source(corpus):
        _log.warning("%s has changed since the data was generated. %s.", changed, corpus.remedy)
    if found := schema.differences(*map(schema.describe, (model.features, corpus.features))):
        raise UserError(
            f"The data in {corpus.data_dir} does not fit the run: {'; '.join(found)}. This makes "
            f"data that does: t2t-datagen --warm_start_from={run.path} --data_dir={corpus.data_dir}"
        )
    return corpus


def replay(output_dir: str, overrides: str) -> dict[str, Any]:
    """The factor that the control of the rate would have set after each of a run's evaluations."""
    run, hparams = RunDir(output_dir), training_hparams()
    hparams.override({k: v for k, v in run.hparam_values().items() if k in hparams})
    for name, _ in split_assignments(overrides):
        if not name.startswith(("learning_rate_control", "newbob")):
            raise UserError(f"A replay takes learning_rate_control and newbob_*, and not {name}.")
    hparams.parse(overrides)
    state = run.checkpoints.newest().state
    last = state.get("stage", {}).get("index", 0), state.get("history", [])
    histories = [*state.get("past", []), last]
    if not (names := {name for _, history in histories for each in history for name in each}):
        raise UserError(f"{output_dir} has no evaluations to replay.")
    if (control := Newbob.create(hparams, names)) is None:
        raise UserError("This run's rate is constant. Replay it with a learning_rate_control.")
    epochs = []
    for stage, group in itertools.groupby(histories, lambda each: each[0]):
        own = [history for _, history in group]
        for each, factor in zip(itertools.chain(*own), control.factors(own), strict=True):
            value = {control.metric: each.get(control.metric)}
            epochs.append({"step": each["step"], "stage": stage, **value, "factor": factor})
    return {"learning_rate_control": hparams.learning_rate_control, "epochs": epochs}


def average(model_dir: str, output_dir: str, count: int) -> None:
    """Writes a new run directory, whole or not at all, with the mean of the newest checkpoints."""
    run, destination = RunDir(model_dir), Path(output_dir).expanduser().resolve()
    run_dir.check_unused(destination)
    newest = run.checkpoints.newest()
    # Earlier stages are other models, and step 0 has learned nothing of this data.
    start = newest.state.get("stage", {}).get("start", 0)
    steps = [step for step in run.checkpoints.steps() if start < step < newest.step]
    earlier = (Checkpoint(run.checkpoints.path(step)) for step in reversed(steps))
    alike = itertools.takewhile(lambda x: _trained_on(x) == _trained_on(newest), earlier)
    checkpoints = [newest, *itertools.islice(alike, count - 1)][::-1]
    if len(steps := [each.step for each in checkpoints]) < count:
        message = "--n is %d, but %s has only %d checkpoint(s) of its present model and data."
        _log.warning(message, count, model_dir, len(steps))
    with storage.staged(destination) as staged:
        averaging.save_average(checkpoints, Checkpoints(staged))
        run.copy_description(staged)
    _log.info("Wrote the mean of steps %s to %s", ", ".join(map(str, steps)), output_dir)


def _trained_on(checkpoint: Checkpoint) -> str | None:
    return checkpoint.state.get("data", {}).get("train")
