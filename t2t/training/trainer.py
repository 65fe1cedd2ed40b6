"""The training loop."""

import collections
import contextlib
import dataclasses
import itertools
import logging
import math
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import tensorflow as tf

from t2t import runtime
from t2t.data_generators.problem import DatasetSplit
from t2t.data_generators.reading.batching import Batching, input_cut
from t2t.data_generators.reading.corpus import Corpus
from t2t.data_generators.reading.streams import Position, TrainingStream
from t2t.distribute.workers import Workers
from t2t.errors import Interrupted, UserError, excerpt
from t2t.models.causality import refuse_peeking
from t2t.models.model import Model, build_model
from t2t.search.options import DecodeOptions
from t2t.training import checkpoints, schedules, warm_start
from t2t.training.evaluation import Evaluator
from t2t.training.history import Criterion, History
from t2t.training.hooks import Hook
from t2t.training.interrupts import deferred_interrupts
from t2t.training.options import TrainerOptions
from t2t.training.rate_control import Newbob
from t2t.training.reporting import Reporter
from t2t.training.stage import Stage
from t2t.training.step import TrainStep, compute_dtype
from t2t.training.watchdog import SLOW_WORK, Watchdog

_log = logging.getLogger(__name__)

_FEW_SKIPPED = 10
_SHAPE_EVALUATION = (
    "label_smoothing",
    "training_objective",
    "max_input_seq_length",
    "max_target_seq_length",
)
_SHARED_OPTIONS = [
    field.name
    for field in dataclasses.fields(TrainerOptions)
    if field.name not in ("hooks", "warm_start_from")
]


def _uses_xla(model: Model, options: TrainerOptions) -> bool:
    placement = model.inventory.placement
    is_alone = placement.replicas == 1 and not placement.is_mesh
    if options.xla_compile and not is_alone:
        raise UserError(f"--xla_compile is for one device, and this run has {placement}.")
    if options.xla_compile is None:
        return is_alone and runtime.has_gpu() and not model.uses_custom_ops
    return options.xla_compile


class Trainer:
    """The constructor checks, restores and traces, and writes nothing. `train` does the rest.

    All the workers run the same loop, and only the chief writes.
    """

    def __init__(
        self,
        model_name: str,
        model: Model,
        corpus: Corpus,
        options: TrainerOptions,
        run_dir: Path,
        workers: Workers | None = None,
        watchdog: Watchdog | None = None,
        stage: Stage | None = None,
        source: checkpoints.Checkpoint | None = None,
    ) -> None:
        """`source` has the weights of a warm start."""
        self.made_by: dict[str, str] = {}  # Each checkpoint records this.
        self._stage = stage = stage or Stage()
        self._last_step = min(stage.end or options.train_steps, options.train_steps)
        self._workers, self._watchdog = workers or Workers(), watchdog or Watchdog(0)
        self._watchdog.expect("tracing", SLOW_WORK)
        self._model, self._options, self._run_dir = model, options, run_dir
        self._description = checkpoints.describe_model(model_name, model)
        self._checkpoints = checkpoints.Checkpoints(run_dir)
        hparams = model.hparams.values()
        # Evaluations can be compared only while all of this stays the same.
        measure = [corpus.fingerprint("eval"), options.eval_steps, options.decode_hparams]
        measure += [hparams[name] for name in _SHAPE_EVALUATION]
        if (cut := input_cut(model.hparams, model.features)) != hparams["max_input_seq_length"]:
            measure += [cut] * bool(cut)
        self._data = {"train": corpus.fingerprint("train"), "eval": measure}
        self._step, self._position = 0, Position()
        self._history: list[dict[str, Any]] = []
        # Those of earlier stages or other dev data, each with the index of its stage.
        self._past: list[tuple[int, History]] = []
        self._factor = 1.0
        self._skipped: dict[int, int] = {}  # In this epoch, by its number.
        self._saved: tuple[int, int] | None = None  # The step, and the length of the history.
        self._saved_at = time.monotonic()
        self._best_step: int | None = None
        self._former_bests: list[int] = []  # Under other dev data, or another measure.
        self._data_since = 0  # The step after which the training data was what it is now.
        if not isinstance(options.hooks, list | tuple) or not all(
            isinstance(hook, Hook) for hook in options.hooks
        ):
            raise UserError(f"hooks must be like [@MyHook()], not {excerpt(options.hooks)}.")

        newest = self._checkpoints.newest() if self._checkpoints.steps() else None
        grows = bool(newest and stage.index and newest.step == stage.start)
        if newest and not grows:
            self._check_resumable(newest)
            # A run that has grown may be resumed with no stages given.
            saved = newest.state.get("stage", {"index": 0, "start": 0})
            self._stage = dataclasses.replace(stage, index=saved["index"], start=saved["start"])
        source = None if newest else source
        self._starts_warm = bool(source)
        self._check_agreement(newest, source)
        xla, self._is_mesh = _uses_xla(model, options), model.inventory.placement.is_mesh
        # Searches have dynamic shapes, which a mesh cannot run. So evaluation has a whole copy.
        self._evaluated = model
        if self._is_mesh and options.local_eval_frequency:
            with tf.device("CPU:0"):
                self._evaluated = build_model(model_name, model.hparams, model.features)
        if not self._evaluated.inventory.placement.is_mesh:
            refuse_peeking(self._evaluated)
        batching = Batching.from_hparams(model.hparams, model.features, xla or self._is_mesh)
        self._stream = TrainingStream(
            corpus, batching, options.random_seed, model.hparams.batch_shuffle_size
        )
        self._stream.report(model.hparams.max_dropped_share)
        self._rate(1)
        self._evaluator, self._criterion = self._make_evaluator(corpus)
        names = self._evaluator.metric_names if self._evaluator else ()
        self._control = Newbob.create(model.hparams, names)
        self.update = TrainStep(model, options.random_seed, xla, self._stage.start)
        if newest:
            (self._grow if grows else self._resume)(newest)
        elif source:
            warm_start.start(model, source, options.warm_start_mode)
            if stage.end:
                _log.warning(
                    "The warm start fills only the first stage's layers. To start the full model "
                    "from it, set Experiment.stages = []."
                )
        self._update_factor()

    def _check_agreement(
        self, newest: checkpoints.Checkpoint | None, source: checkpoints.Checkpoint | None
    ) -> None:
        """Workers that differ in any of this would mix other batches or weights, or would hang."""
        own = {name: getattr(self._options, name) for name in _SHARED_OPTIONS}
        own |= self._model.hparams.values() | {
            "the newest checkpoint": newest and newest.identity,
            "the checkpoint of --warm_start_from": source and source.identity,
            "the stage": str(self._stage),
            "the model": self._description["model"],
            "the precision": compute_dtype(self._model.hparams).name,
            "the data's checksum": self._data["train"],
            "the dev data's checksum": self._data["eval"][0],
        }
        chief, *others = self._workers.gather(own)
        for index, other in enumerate(others, 1):
            for name in (k for k in sorted(chief | other) if chief.get(k) != other.get(k)):
                raise UserError(
                    f"The workers disagree on {name}: {chief.get(name)} on worker 0, and "
                    f"{other.get(name)} on worker {index}. Give all the same flags, and a "
                    "--data_dir and an --output_dir that they share."
                )

    def _make_evaluator(self, corpus: Corpus) -> tuple[Evaluator | None, Criterion]:
        options = self._options
        decode_options = DecodeOptions.create(options.decode_hparams)
        if options.local_eval_frequency:
            evaluator = Evaluator(
                self._evaluated, corpus, DatasetSplit.EVAL, decode_options, options.eval_steps
            )
            if evaluator.examples:
                return evaluator, Criterion.create(options, evaluator.metric_names)
            _log.warning("%s has 0 dev examples, so there is no evaluation.", corpus.problem)
        if options.eval_early_stopping_steps:
            raise UserError("Early stopping needs dev examples, and local_eval_frequency above 0.")
        return None, Criterion("", minimize=True)

    def _check_resumable(self, checkpoint: checkpoints.Checkpoint) -> None:
        afresh = f"use a new --output_dir, perhaps with --warm_start_from={self._run_dir}"
        if differences := checkpoint.differences(self._description):
            advice = "leave out the settings that differ"
            if any(" vocabulary of " in each for each in differences):
                advice = "pass --generate_data, which gives the data the run's vocabulary"
            raise UserError(
                f"{self._run_dir} holds another model: {'; '.join(differences)}. To go on with it, "
                f"{advice}. Otherwise {afresh} --warm_start_mode=matching."
            )
        if "position" not in checkpoint.state:
            raise UserError(f"{checkpoint.path} holds only weights. To train from them, {afresh}.")

    def _grow(self, checkpoint: checkpoints.Checkpoint) -> None:
        """The optimizer, the best checkpoint and the control of the rate start afresh."""
        state, stage = checkpoint.state, self._stage
        warm_start.copy_weights(self._model, checkpoint, stage.copy, "New stage", stage.at_input)
        self._step, self._position = checkpoint.step, Position(*state["position"])
        self._past = [*state.get("past", []), (stage.index - 1, state["history"])]
        self._saved = self._step, 0  # The checkpoint of this step stays the last stage's.

    def _resume(self, checkpoint: checkpoints.Checkpoint) -> None:
        state = checkpoint.state
        checkpoint.restore(self._model.parameters)
        try:
            checkpoint.restore(self.update.optimizer.slots, checkpoints.SLOTS)
        except UserError as error:
            raise UserError(
                f"{error} Another optimizer or frozen_prefixes needs a new --output_dir, with "
                f"--warm_start_from={self._run_dir}."
            ) from None
        self._step, self._position = checkpoint.step, Position(*state["position"])
        self._history, self._past = state["history"], state.get("past", [])
        self._saved = self._step, len(self._history)
        self._best_step, self._former_bests = state["best_step"], state.get("former_bests", [])
        self._data_since = state.get("data_since", 0)
        _log.info("Resuming from %s", checkpoint.path)
        changes = list(checkpoint.changed_hparams(self._description["hparams"]).values())
        if state["random_seed"] != self._options.random_seed:
            changes.append(f"random_seed: {state['random_seed']} before")
        if state["data"]["train"] != self._data["train"]:
            changes.append("the training data, so a new epoch starts")
            self._position, self._data_since = Position(self._position.epoch + 1), self._step
        if self._history and state["data"]["eval"] != self._data["eval"]:
            changes.append(
                "the dev data or how it is measured, so earlier evaluations no longer count"
            )
            self._past.append((self._stage.index, self._history))
            self._history = []
        best = self._criterion.best_step(self._history, self._checkpoints.steps())
        if self._evaluator and self._best_step not in (None, best):
            self._former_bests = sorted({*self._former_bests, state["best_step"]})
            _log.info("Step %d was the best until now, and is kept.", self._best_step)
            self._best_step = best
        if changes:
            _log.warning("Changed since that checkpoint: %s.", "; ".join(changes))

    def train(self, more_hooks: Sequence[Hook] = ()) -> None:
        """Trains its stage. On SIGTERM or Ctrl-C it saves, then raises Interrupted."""
        options = self._options
        with (
            deferred_interrupts() as check_interrupt,
            Reporter(
                self._run_dir,
                self._step,
                options.train_steps,
                options.log_step_count_steps,
                self._workers.is_chief,
            ) as reporter,
        ):
            try:
                self._loop(reporter, check_interrupt, [*more_hooks, *options.hooks])
                # The next stage would not know of a signal that came as this one ended.
                has_next = self._last_step < options.train_steps
                if has_next and (status := self._agreed(check_interrupt)[0]):
                    raise Interrupted(status)
            except Interrupted:
                self._save()
                _log.warning("Stopped at step %d. The same command resumes.", self._step)
                raise
        self._prune()
        if self._last_step < options.train_steps:
            return
        best = f" The best is at step {self._best_step}." if self._best_step is not None else ""
        best += " Decoding will use it." * self._stops_early()
        _log.info("Done. The newest checkpoint is %s.%s", self._checkpoints.path(self._step), best)

    def _loop(
        self, reporter: Reporter, check_interrupt: Callable[[], None], hooks: Sequence[Hook]
    ) -> None:
        stream = self._stream.batches(self._position)
        while True:
            is_last = self._step >= self._last_step
            # This comes before the step, so that an evaluation that was cut off is made up for.
            if self._evaluation_is_due(is_last):
                self._evaluate(reporter, check_interrupt)
            if self._stops_early():
                _log.info("Stopping early: %s has stopped improving.", self._criterion.metric)
                is_last = True
            interrupt, save_is_due = self._agreed(check_interrupt)
            if is_last or save_is_due:
                self._save()
            if is_last:
                return
            if interrupt:
                raise Interrupted(interrupt)

            started, rate = time.monotonic(), self._rate(self._step + 1)
            self._watchdog.expect("reading data", SLOW_WORK)
            batches, positions = zip(
                *itertools.islice(stream, self.update.batches_per_step), strict=True
            )
            self._watchdog.expect(
                f"step {self._step + 1}", SLOW_WORK if self.update.may_compile(batches) else 1
            )
            result = self.update(batches, self._step + 1, rate)
            self._step, self._position = self._step + 1, positions[-1]
            if not math.isfinite(result.loss + result.gradient_norm):
                raise self._diverged("gradient" if math.isfinite(result.loss) else "loss")
            self._count_skipped(result.skipped)
            if self._saved and self._saved[0] == self._step - 1:
                self._prune()
            seconds = time.monotonic() - started
            reporter.step(self._step, result, rate, seconds, self._step == self._last_step)
            for hook in hooks:
                hook.after_step(self._step, self._model)

    def _count_skipped(self, skipped: dict[str, int]) -> None:
        """Stops once an epoch has lost more of the data than `max_dropped_share`."""
        self._skipped = {self._position.epoch: self._skipped.get(self._position.epoch, 0)}
        self._skipped[self._position.epoch] += sum(skipped.values())
        count, share = self._skipped[self._position.epoch], self._model.hparams.max_dropped_share
        total = self._stream.corpus.split(DatasetSplit.TRAIN)["examples"]
        if share < 1 and count > max(share * total, _FEW_SKIPPED):
            self._save()
            hint = " Lower subsample_inputs, or raise upsample_inputs." * ("unalignable" in skipped)
            raise UserError(
                f"The model has skipped {count:,} of the {total:,} training examples as "
                f"{' or '.join(skipped)}.{hint} To train without them, set max_dropped_share=1."
            )

    def _stops_early(self) -> bool:
        return not self._stage.end and self._criterion.should_stop(self._history, self._data_since)

    def _agreed(self, check_interrupt: Callable[[], None]) -> tuple[int, bool]:
        """The exit status of any worker's interrupt, or 0; and whether the chief wants to save."""
        status = 0
        try:
            check_interrupt()
        except Interrupted as interrupt:
            status = int(interrupt.code or 0)
        wishes = self._workers.gather([status, self._save_is_due()])
        return max(each[0] for each in wishes), wishes[0][1]

    def _rate(self, step: int) -> float:
        hparams, last = self._model.hparams, self._options.train_steps
        return schedules.learning_rate(hparams, step, last, self._factor)

    def _update_factor(self) -> None:
        if self._control:
            own = [history for index, history in self._past if index == self._stage.index]
            before, self._factor = (
                self._factor,
                [1, *self._control.factors([*own, self._history])][-1],
            )
            if self._factor != before:
                _log.info("Newbob's factor on the learning rate is %.4g.", self._factor)

    def _is_multiple(self, period: int) -> bool:
        return bool(period and self._step > self._stage.start and self._step % period == 0)

    def _evaluation_is_due(self, is_last: bool) -> bool:
        is_done = bool(self._history) and self._history[-1]["step"] == self._step
        # Where a warm start begins is the mark to beat, and may stay the best.
        is_edge = is_last or (self._starts_warm and not self._step)
        return not is_done and (is_edge or self._is_multiple(self._options.local_eval_frequency))

    def _save_is_due(self) -> bool:
        waited, period = time.monotonic() - self._saved_at, self._options.save_checkpoints_secs
        return self._is_multiple(self._options.save_checkpoints_steps) or 0 < period <= waited

    def _evaluate(self, reporter: Reporter, check_interrupt: Callable[[], None]) -> None:
        if self._evaluator is None:
            return
        self._save()  # Decoding can take long, and a kill meanwhile should lose no training.
        started = time.monotonic()

        def between_batches() -> None:
            self._watchdog.expect("evaluation", SLOW_WORK)
            if self._workers.size == 1:  # Several workers stop only where all can agree to.
                check_interrupt()

        if self._evaluated is not self._model:
            for path, parameter in self._model.parameters.items():
                self._evaluated.parameters[path].write(parameter.read())
        with tf.device("CPU:0") if self._is_mesh else contextlib.nullcontext():
            results = self._evaluator(between_batches, self._workers)
        values = {name: results[name] for name in self._evaluator.metric_names}
        self._history.append({"step": self._step, **values})
        self._best_step = self._criterion.best_step(self._history, self._checkpoints.steps())
        reporter.evaluation(self._step, results, self._evaluator.images, started)
        self._update_factor()
        self._save()
        for hook in self._options.hooks:
            hook.after_evaluation(self._step, values)

    def _save(self) -> None:
        if self._saved == (self._step, len(self._history)):
            return
        state = {
            "step": self._step,
            "position": self._position,
            "random_seed": self._options.random_seed,
            "data": self._data,
            "history": self._history,
            "past": self._past,
            "stage": {k: getattr(self._stage, k) for k in ("index", "start", "overrides")},
            "best_step": self._best_step,
            "former_bests": self._former_bests,
            "stopped_early": self._stops_early(),
            "data_since": self._data_since,
            "made_by": self.made_by,
            **self._description,
        }
        arrays = itertools.chain(
            checkpoints.arrays_of(self._model.parameters, checkpoints.WEIGHTS),
            checkpoints.arrays_of(self.update.optimizer.slots, checkpoints.SLOTS),
        )
        self._watchdog.expect("saving", SLOW_WORK)
        try:
            if self._workers.is_chief:
                _log.debug("Saved %s", self._checkpoints.save(state, arrays))
            elif self._is_mesh:
                collections.deque(arrays, maxlen=0)  # Reading each sends the chief our part.
        except checkpoints.NotFiniteError as error:
            raise self._diverged(f"variable {error}") from None
        self._workers.gather()
        self._saved, self._saved_at = (self._step, len(self._history)), time.monotonic()

    def _prune(self) -> None:
        """Only once the newest checkpoint has shown that it gives a finite loss, or at the end."""
        if self._workers.is_chief:
            bests = self._best_step, *self._former_bests
            self._checkpoints.prune(self._step, self._options.keep_checkpoint_max, bests)

    def _diverged(self, what: str) -> UserError:
        # A step's loss comes from the weights of the step before.
        good = [step for step in self._checkpoints.steps() if step < self._step - (what == "loss")]
        kept = self._checkpoints.path(good[-1]) if good else "none"
        return UserError(
            f"The {what} is NaN or infinite at step {self._step}. Last good checkpoint: {kept}. "
            "Try a lower learning_rate_constant, a longer warm-up, or clip_grad_norm."
        )
