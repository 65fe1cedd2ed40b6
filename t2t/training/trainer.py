"""The training loop."""

import collections
import contextlib
import dataclasses
import itertools
import logging
import math
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from t2t import runtime
from t2t.data_generators.problem import DatasetSplit
from t2t.data_generators.reading.batching import Batching
from t2t.data_generators.reading.corpus import Corpus
from t2t.data_generators.reading.mixing import MixedStream, shares_of
from t2t.data_generators.reading.streams import TrainingStream
from t2t.data_generators.reading.transforms import Transforms
from t2t.distribute.workers import Workers
from t2t.errors import Interrupted, UserError, excerpt
from t2t.models.model import Model, compiles_by_default
from t2t.training import agreement, checkpoints, resuming, schedules, warm_start
from t2t.training.checkpoints import Checkpoint
from t2t.training.hooks import Hook
from t2t.training.interrupts import deferred_interrupts
from t2t.training.moving_average import MovingAverage
from t2t.training.options import TrainerOptions
from t2t.training.reporting import Reporter
from t2t.training.stage import Stage
from t2t.training.state import TrainingState
from t2t.training.step import TrainStep, compute_dtype
from t2t.training.validation import Validation
from t2t.training.watchdog import SLOW_WORK, Watchdog

_log = logging.getLogger(__name__)

_FEW_SKIPPED = 10
_MOST_UNCHECKED = 50  # Steps that the host may hand to a GPU or to XLA before it sees their losses.


def _uses_xla(model: Model, options: TrainerOptions) -> bool:
    wanted = options.compiles(model.inventory.placement.is_mesh)
    if wanted and options.xla_compile is None and not compiles_by_default(model):
        _log.info("%s runs without XLA here, which may not hold it.", type(model).__name__)
        return False
    return wanted


def _stream_of(corpus: Corpus, model: Model, seed: int, static_shapes: bool) -> TrainingStream:
    hparams, is_mixture = model.hparams, bool(corpus.parts())
    batching = Batching.from_hparams(hparams, model.features, static_shapes)
    transforms = Transforms.from_hparams(hparams, corpus, batching.max_length)
    batching = dataclasses.replace(batching, repeats=is_mixture, stretches=bool(transforms))
    given = corpus, batching, seed, hparams.batch_shuffle_size, transforms
    return MixedStream(*given, shares_of(corpus, hparams)) if is_mixture else TrainingStream(*given)


class _Started(NamedTuple):
    step: int
    epoch: int
    rate: float
    seconds: float
    result: Any
    drawn: dict[str, int]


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
        source: Checkpoint | None = None,
    ) -> None:
        """`source` has the weights of a warm start."""
        stage = stage or Stage()
        self._last_step = min(stage.end or options.train_steps, options.train_steps)
        self._workers, self._watchdog = workers or Workers(), watchdog or Watchdog(0)
        self._watchdog.expect("tracing", SLOW_WORK)
        self._model, self._options, self._run_dir = model, options, run_dir
        self._description = checkpoints.describe_model(model_name, model)
        self._checkpoints = checkpoints.Checkpoints(run_dir)
        self._skipped: dict[int, int] = {}  # In this epoch, by its number.
        self._unchecked: list[_Started] = []
        if not isinstance(options.hooks, list | tuple) or not all(
            isinstance(hook, Hook) for hook in options.hooks
        ):
            raise UserError(f"hooks must be like [@MyHook()], not {excerpt(options.hooks)}.")

        newest = self._checkpoints.newest() if self._checkpoints.steps() else None
        grows = bool(newest and stage.index and newest.step == stage.start)
        if newest and not grows:
            resuming.check(newest, self._description)
            # A run that has grown may be resumed with no stages given.
            saved = TrainingState.read(newest.state).stage
            stage = dataclasses.replace(stage, index=saved["index"], start=saved["start"])
        source = None if newest else source
        if model.inventory.lora and (stage.end or stage.index or not (newest or source)):
            raise UserError(
                "lora_rank needs weights to freeze, from --pretrained or --warm_start_from, and a "
                "model that does not grow."
            )
        self._stage, self._starts_warm = stage, bool(source)
        self._frozen = newest.state.get("frozen") if newest else None  # Which file has those.
        self.state = self._new_state(corpus)
        self._check_agreement(newest, source)

        xla, self._is_mesh = _uses_xla(model, options), model.inventory.placement.is_mesh
        self._stream = _stream_of(corpus, model, options.random_seed, xla or self._is_mesh)
        self._stream.report(
            model.hparams.max_dropped_share, model.frame_limit or model.position_limit
        )
        self._validation = Validation(model_name, model, corpus, options)
        self._rate(1)
        self.update = TrainStep(model, options.random_seed, xla, stage.start)
        self._average = None
        if decay := model.hparams.ema_decay:
            trained = self.update.optimizer.parameters
            self._average = MovingAverage(trained, decay, model.inventory.placement)
            self._average.since = stage.start
        if newest and grows:
            self.state = resuming.grown(newest, model, stage, self.state)
        elif newest:
            self.state = resuming.resumed(newest, self.update, self._description, self.state)
            self._validation.take_over(self.state, self._checkpoints.steps())
            if self._average:
                self._average.restore(newest)
        elif source:
            warm_start.start(model, source, options.warm_start_mode, is_first_stage=bool(stage.end))
        # After growth, the checkpoint of this step stays the last stage's.
        self._saved = newest and (newest.step, 0 if grows else len(newest.state["history"]))
        self._saved_at = time.monotonic()
        self._validation.update_factor(self.state)

    def _new_state(self, corpus: Corpus) -> TrainingState:
        options = self._options
        measure = [corpus.fingerprint("eval"), options.eval_steps, options.decode_hparams]
        data = {"train": corpus.fingerprint("train"), "eval": measure}
        stage = {name: getattr(self._stage, name) for name in ("index", "start", "overrides")}
        return TrainingState(options.random_seed, data, stage=stage)

    def _check_agreement(self, newest: Checkpoint | None, source: Checkpoint | None) -> None:
        facts = self._model.hparams.values() | {
            "the newest checkpoint": newest and newest.identity,
            "the checkpoint of --warm_start_from": source and source.identity,
            "the stage": str(self._stage),
            "the model": self._description["model"],
            "the precision": compute_dtype(self._model.hparams).name,
            "the data's checksum": self.state.data["train"],
            "the dev data's checksum": self.state.data["eval"][0],
        }
        agreement.check(self._workers, self._options, facts)

    def train(self, more_hooks: Sequence[Hook] = ()) -> None:
        """Trains its stage. On SIGTERM or Ctrl-C it saves, then raises Interrupted."""
        options, is_chief = self._options, self._workers.is_chief
        steps = self.state.step, options.train_steps, options.log_step_count_steps
        self._reporter = Reporter(self._run_dir, *steps, is_chief)
        with deferred_interrupts() as check_interrupt, self._reporter:
            try:
                self._loop(check_interrupt, [*more_hooks, *options.hooks])
                # The next stage would not know of a signal that came as this one ended.
                has_next = self._last_step < options.train_steps
                if has_next and (status := self._agreed(check_interrupt)[0]):
                    raise Interrupted(status)
            except Interrupted:
                self._save()
                _log.warning("Stopped at step %d. The same command resumes.", self.state.step)
                raise
        self._prune()
        if self._last_step < options.train_steps:
            return
        step, best_step = self.state.step, self.state.best_step
        best = "" if best_step is None else f" The best is at step {best_step}."
        best += " Decoding will use it." * self._stops_early()
        _log.info("Done. The newest checkpoint is %s.%s", self._checkpoints.path(step), best)

    def _loop(self, check_interrupt: Callable[[], None], hooks: Sequence[Hook]) -> None:
        state, stream = self.state, self._stream.batches(self.state.position)
        # A hook is promised finite steps, and on the CPU's own path a step is done when it returns.
        runs_ahead = (self.update.xla or runtime.has_gpu()) and not self._options.hooks
        while True:
            is_last = state.step >= self._last_step
            # This comes before the step, so that an evaluation that was cut off is made up for.
            if self._evaluation_is_due(is_last):
                self._evaluate(check_interrupt)
            if self._stops_early():
                _log.info(
                    "Stopping early: %s has stopped improving.", self._validation.criterion.metric
                )
                is_last = True
            interrupt, save_is_due = self._agreed(check_interrupt)
            if is_last or save_is_due:
                self._save()
            if is_last:
                return
            if interrupt:
                raise Interrupted(interrupt)

            started, rate = time.monotonic(), self._rate(state.step + 1)
            self._watchdog.expect("reading data", SLOW_WORK)
            batches, positions = zip(
                *itertools.islice(stream, self.update.batches_per_step), strict=True
            )
            self._watchdog.expect(
                f"step {state.step + 1}", SLOW_WORK if self.update.may_compile(batches) else 1
            )
            result = self.update.start(batches, state.step + 1, rate)
            state.step, state.position = state.step + 1, positions[-1]
            if self._average:
                self._average.update(state.step)
            seconds, drawn = time.monotonic() - started, self._stream.take_counts()
            self._unchecked.append(
                _Started(state.step, state.position.epoch, rate, seconds, result, drawn)
            )
            periods = _MOST_UNCHECKED if runs_ahead else 1, self._options.log_step_count_steps
            if any(map(self._is_multiple, periods)):
                self._check_steps()
            for hook in hooks:
                hook.after_step(state.step, self._model)

    def _check_steps(self) -> None:
        """Waits for the steps that were started, and reports them. Every save comes after it."""
        steps, self._unchecked, started = self._unchecked, [], time.monotonic()
        if not steps:
            return
        self._watchdog.expect(f"step {self.state.step}", len(steps))
        results = self.update.results([each.result for each in steps])
        waited = (time.monotonic() - started) / len(steps)
        for each, result in zip(steps, results, strict=True):
            if not math.isfinite(result.loss + result.gradient_norm):
                raise self._diverged(
                    "gradient" if math.isfinite(result.loss) else "loss", each.step
                )
            if self._saved and self._saved[0] == each.step - 1:
                self._prune()
            is_last = each.step == self._last_step
            self._reporter.count(each.drawn)
            self._reporter.step(each.step, result, each.rate, each.seconds + waited, is_last)
        for each, result in zip(steps, results, strict=True):
            self._count_skipped(each.epoch, result.skipped)

    def _count_skipped(self, epoch: int, skipped: dict[str, int]) -> None:
        """Stops once an epoch has lost more of the data than `max_dropped_share`."""
        share = self._model.hparams.max_dropped_share
        count = self._skipped.get(epoch, 0) + sum(skipped.values())
        self._skipped = {epoch: count}
        total = self._stream.corpus.split(DatasetSplit.TRAIN)["examples"]
        if share < 1 and count > max(share * total, _FEW_SKIPPED):
            self._save()
            hint = " Lower subsample_inputs, or raise upsample_inputs." * ("unalignable" in skipped)
            raise UserError(
                f"The model has skipped {count:,} of the {total:,} training examples as "
                f"{' or '.join(skipped)}.{hint} To train without them, set max_dropped_share=1."
            )

    def _stops_early(self) -> bool:
        criterion, state = self._validation.criterion, self.state
        return not self._stage.end and criterion.should_stop(state.history, state.data_since)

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
        return schedules.learning_rate(hparams, step, last, self._validation.factor)

    def _is_multiple(self, period: int) -> bool:
        step = self.state.step
        return bool(period and step > self._stage.start and step % period == 0)

    def _evaluation_is_due(self, is_last: bool) -> bool:
        is_done = any(each["step"] == self.state.step for each in self.state.history[-1:])
        # Where a warm start begins is the mark to beat, and may stay the best.
        is_edge = is_last or (self._starts_warm and not self.state.step)
        return not is_done and (is_edge or self._is_multiple(self._options.local_eval_frequency))

    def _save_is_due(self) -> bool:
        waited, period = time.monotonic() - self._saved_at, self._options.save_checkpoints_secs
        return self._is_multiple(self._options.save_checkpoints_steps) or 0 < period <= waited

    def _evaluate(self, check_interrupt: Callable[[], None]) -> None:
        if (evaluator := self._validation.evaluator) is None:
            return
        self._save()  # Decoding can take long, and a kill meanwhile should lose no training.
        started = time.monotonic()

        def between_batches() -> None:
            self._watchdog.expect("evaluation", SLOW_WORK)
            if self._workers.size == 1:  # Several workers stop only where all can agree to.
                check_interrupt()

        state = self.state
        with self._average.in_place(state.step) if self._average else contextlib.nullcontext():
            results = self._validation(between_batches, self._workers)
        values = {name: results[name] for name in evaluator.metric_names}
        state.history.append({"step": state.step, **values})
        steps = self._checkpoints.steps()
        state.best_step = self._validation.criterion.best_step(state.history, steps)
        self._reporter.evaluation(state.step, results, evaluator.images, started)
        self._validation.update_factor(state)
        self._save()
        for hook in self._options.hooks:
            hook.after_evaluation(self.state.step, values)

    def _save(self) -> None:
        self._check_steps()
        if self._saved == self.state.progress:
            return
        self.state.stopped_early = self._stops_early()
        state, weights = vars(self.state) | self._description, self._model.parameters
        slots = checkpoints.arrays_of(self.update.optimizer.slots, checkpoints.SLOTS)
        if (average := self._average) and self.state.step > average.since:
            state["average_since"] = average.since
            slots = itertools.chain(
                slots, checkpoints.arrays_of(average.values, checkpoints.AVERAGE)
            )
        self._watchdog.expect("saving", SLOW_WORK)
        try:
            if lora := self._model.inventory.lora:
                state["lora_gain"] = lora.alpha / lora.rank
                state["frozen"] = self._frozen = self._frozen or self._save_frozen()
                weights = {path: x for path, x in weights.items() if x.variable.trainable}
            arrays = checkpoints.arrays_of(weights, checkpoints.WEIGHTS)
            self._write(state, itertools.chain(arrays, slots))
        except checkpoints.NotFiniteError as error:
            raise self._diverged(f"variable {error}", self.state.step) from None
        self._workers.gather()
        self._saved, self._saved_at = self.state.progress, time.monotonic()

    def _save_frozen(self) -> str:
        """Returns the identity of the file, to the chief."""
        frozen = {k: x for k, x in self._model.parameters.items() if not x.variable.trainable}
        path, state = self._run_dir / checkpoints.FROZEN, {"step": 0, **self._description}
        self._write(state, checkpoints.arrays_of(frozen, checkpoints.WEIGHTS), path)
        return Checkpoint(path).identity if self._workers.is_chief else "the chief's"

    def _write(self, state: dict[str, Any], arrays: Iterator, path: Path | None = None) -> None:
        if self._workers.is_chief:
            _log.debug("Saved %s", self._checkpoints.save(state, arrays, path))
        elif self._is_mesh:
            collections.deque(arrays, maxlen=0)  # Reading each sends the chief our part.

    def _prune(self) -> None:
        """Only once the newest checkpoint has shown that it gives a finite loss, or at the end."""
        if self._workers.is_chief:
            bests = self.state.best_step, *self.state.former_bests
            self._checkpoints.prune(self.state.step, self._options.keep_checkpoint_max, bests)

    def _diverged(self, what: str, now: int) -> UserError:
        # A step's loss comes from the weights of the step before.
        good = [step for step in self._checkpoints.steps() if step < now - (what == "loss")]
        kept = self._checkpoints.path(good[-1]) if good else "none"
        return UserError(
            f"The {what} is NaN or infinite at step {now}. Last good checkpoint: {kept}. "
            "Try a lower learning_rate_constant, a longer warm-up, or clip_grad_norm."
        )
