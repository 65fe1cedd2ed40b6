"""Runs the trials of a sweep. Optuna chooses and prunes them, and its storage is all the state.

Any number of these may work on one study. A trial whose sweep has died is taken up by the next
that finds its directory, or that runs on its machine.
"""

import dataclasses
import json
import logging
import signal
import socket
import time
import warnings
import zlib
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import filelock

from t2t import storage
from t2t.errors import Interrupted, UserError, choose, import_extra
from t2t.ranges import Space
from t2t.studies import plans, report, spaces, summaries
from t2t.studies.trials import Trial, claim
from t2t.training.interrupts import deferred_interrupts

_log = logging.getLogger(__name__)

_USUAL_TRIALS, _MOST_TRIALS, _MOST_PARALLEL = 20, 10_000, 256
# The median of fewer finished trials would prune by chance. TPE draws as many at random.
_TRIALS_BEFORE_PRUNING, _TRIALS_BEFORE_TPE = 3, 5
_MOST_KILLS = _MOST_FIRST_FAILURES = 3
_POLL_SECONDS = 0.2
_STOPPED = 128 + signal.SIGTERM, 128 + signal.SIGINT


@dataclasses.dataclass(frozen=True)
class Request:
    """The flags of `t2t-sweep`."""

    output_dir: str
    sampler: str
    pruner: str
    trials: int
    parallel_trials: int
    storage: str


def run(
    request: Request, space: Space, flags: Sequence[str], configure: plans.Configure
) -> dict[str, Any]:
    """Returns the best trial's directory, value and settings."""
    optuna = import_extra("optuna", "sweeps")
    level = optuna.logging.get_verbosity()
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"):  # That parts of Optuna are experimental.
            sweep = Sweep(optuna, request, space, flags, configure)
            with deferred_interrupts() as check_interrupt:
                sweep.work(check_interrupt)
            return sweep.finish()
    finally:
        optuna.logging.set_verbosity(level)


class Sweep:
    def __init__(
        self,
        optuna: Any,
        request: Request,
        space: Space,
        flags: Sequence[str],
        configure: plans.Configure,
    ) -> None:
        self._optuna, self._space, self._slots = optuna, space, request.parallel_trials
        self._states, self._folder = optuna.trial.TrialState, Path(request.output_dir).expanduser()
        grid = spaces.grid_size(space)
        self._sampler = request.sampler or ("grid" if grid else "tpe")
        choose("sampler", self._sampler, dict.fromkeys(("grid", "random", "tpe")))
        if self._sampler == "grid" and not grid:
            raise UserError("A grid needs lists, and no ranges. Pass --sampler=random or tpe.")
        self._total = request.trials or grid or _USUAL_TRIALS
        self._total = min(self._total, grid) if self._sampler == "grid" else self._total
        if self._total > _MOST_TRIALS or not 1 <= self._slots <= _MOST_PARALLEL:
            raise UserError(
                f"A sweep has up to {_MOST_TRIALS:,} trials, and 1 to {_MOST_PARALLEL} at a time. "
                f"This has {self._total:,} and {self._slots}."
            )
        median = optuna.pruners.MedianPruner(_TRIALS_BEFORE_PRUNING, n_warmup_steps=1)
        pruner = choose(
            "pruner", request.pruner, {"median": median, "none": optuna.pruners.NopPruner()}
        )
        if (self._folder / "run.json").exists():
            raise UserError(f"{self._folder} is a run. Choose another --output_dir for the sweep.")
        self._folder.mkdir(parents=True, exist_ok=True)
        self._plan = plans.make(flags, space, self._folder.absolute(), configure)
        with self._alone():
            self._study = self._opened(request.storage, pruner)
            self._check_same(flags)
        self._running: list[Trial] = []

    def _alone(self) -> Any:
        return storage.locked(self._folder / ".sweep.lock", "", wait=True)

    def _opened(self, url: str, pruner: Any) -> Any:
        """In shared storage, the directory's name is the study's."""
        journal, path = self._optuna.storages.journal, self._folder / "study.journal"
        name = self._folder.resolve().name if url else "sweep"
        direction = "minimize" if self._plan.minimize else "maximize"
        try:
            kept = url or journal.JournalStorage(journal.JournalFileBackend(str(path), _Lock(path)))
            study = self._optuna.create_study(
                storage=kept,
                study_name=name,
                direction=direction,
                pruner=pruner,
                load_if_exists=True,
            )
        except Exception as error:  # Each database has errors of its own, which may hold the URL.
            cause = str(error.__cause__ or error).replace(url, "that") if url else error
            where = "--storage" if url else path
            raise UserError(f"Cannot open the study in {where}: {str(cause)[:300]}") from None
        if not study.trials and (taken := next(self._folder.glob("trial-*"), None)):
            raise UserError(
                f"{taken} is of another study. Give its --storage, or a new --output_dir."
            )
        return study

    def _check_same(self, flags: Sequence[str]) -> None:
        own = sorted(each for each in flags if not each.startswith("--verbosity"))
        now = {"--space": repr(self._space), "--sampler": self._sampler, "trainer's flags": own}
        for name, value in now.items():
            if (before := self._study.user_attrs.get(name, value)) != value and self._study.trials:
                raise UserError(
                    f"This sweep began with another {name}: {before}. Give those to go on, or "
                    "choose another --output_dir."
                )
            self._study.set_user_attr(name, value)

    def _folder_of(self, trial: Any) -> Path:
        return self._folder / f"trial-{trial.number:03}"

    def _trials(self, *states: Any) -> list[Any]:
        return list(self._study.get_trials(deepcopy=False, states=states or None))

    def work(self, check_interrupt: Callable[[], None]) -> None:
        """Until there is no trial to start. On SIGTERM or Ctrl-C, the trainers save."""
        try:
            while self._start_more() or self._running:
                time.sleep(_POLL_SECONDS)
                check_interrupt()
                for trial in list(self._running):
                    self._watch(trial)
        except Interrupted:
            _log.warning("Stopped. The same command resumes.")
            raise
        finally:
            for trial in self._running:
                trial.stop()
            for trial in self._running:
                trial.close()
                trial.lock.release()

    def _start_more(self) -> bool:
        if len(self._running) == self._slots:
            return False
        with self._alone():
            if not (found := self._abandoned() or self._new()):
                return False
            asked, lock = found
            asked.set_user_attr("host", socket.gethostname())
            settings = spaces.suggested(asked, self._space)
            asked.set_user_attr("settings", json.dumps(settings))
        slot = min({*range(self._slots)} - {each.slot for each in self._running})
        trial = Trial(asked, self._folder_of(asked).absolute(), lock, slot, self._slots)
        _log.info("%s: %s", trial.folder.name, ", ".join(f"{k}={x!r}" for k, x in settings.items()))
        trial.start(self._plan.flags_of(settings, trial.folder))
        self._running.append(trial)
        return True

    def _abandoned(self) -> tuple[Any, Any] | None:
        host, own = socket.gethostname(), {each.asked.number for each in self._running}
        for each in self._trials(self._states.RUNNING):
            is_here = each.user_attrs.get("host", host) == host or self._folder_of(each).is_dir()
            if is_here and each.number not in own and (lock := claim(self._folder_of(each))):
                if self._trials()[each.number].state == self._states.RUNNING:
                    self._study.sampler = self._sampler_for(each.number)
                    return self._optuna.Trial(self._study, each._trial_id), lock
                lock.release()
        return None

    def _new(self) -> tuple[Any, Any] | None:
        if len(self._trials()) >= self._total:
            return None
        asked = self._study.ask()
        if asked.number >= self._total:  # Another machine was quicker.
            self._study.tell(asked, state=self._states.FAIL)
            return None
        self._study.sampler = self._sampler_for(asked.number)
        asked = self._optuna.Trial(self._study, asked._trial_id)
        return asked, claim(self._folder_of(asked))

    def _sampler_for(self, number: int) -> Any:
        """Each trial has its own seed, so that a resumed sweep does not draw the same again."""
        samplers, seed = self._optuna.samplers, zlib.crc32(f"{self._plan.seed} {number}".encode())
        if self._sampler == "tpe":
            return samplers.TPESampler(
                n_startup_trials=_TRIALS_BEFORE_TPE, seed=seed, constant_liar=True
            )
        if self._sampler == "random":
            return samplers.RandomSampler(seed)
        point = {name: repr(x) for name, x in spaces.grid_point(self._space, number).items()}
        return samplers.PartialFixedSampler(point, samplers.RandomSampler())

    def _watch(self, trial: Trial) -> None:
        status, values = trial.status(), trial.values(self._plan.metric)
        known = self._trials()[trial.asked.number].intermediate_values
        for step in sorted(values.keys() - known.keys()):
            trial.asked.report(values[step], step)
            if status is None and not trial.is_pruned and trial.asked.should_prune():
                trial.is_pruned = True
                trial.stop()
        if status is not None:
            self._running.remove(trial)
            try:
                self._ended(trial, status, list(values.values()), trial.close())
            finally:
                trial.lock.release()

    def _ended(self, trial: Trial, status: int, values: list[float], last_line: str) -> None:
        asked, name = trial.asked, trial.folder.name
        if not status and values:
            value = min(values) if self._plan.minimize else max(values)
            self._study.tell(asked, value)
            return _log.info("%s reached %s %.5g.", name, self._plan.metric, value)
        if trial.is_pruned:
            self._study.tell(asked, state=self._states.PRUNED)
            return _log.info("%s is pruned, being worse than the median.", name)
        if status < 0 or status in _STOPPED:
            asked.set_user_attr("kills", kills := asked.user_attrs.get("kills", 0) + 1)
            if kills < _MOST_KILLS:
                return _log.warning("%s was killed, and will resume.", name)
            last_line = f"it was killed {kills} times, perhaps for lack of memory."
        cause = last_line if status else f"it gave no {self._plan.metric}, for lack of a dev set."
        asked.set_user_attr("cause", cause)
        self._study.tell(asked, state=self._states.FAIL)
        _log.warning("%s failed: %s", name, cause)
        failed, done = (len(self._trials(x)) for x in (self._states.FAIL, self._states.COMPLETE))
        causes = {each.user_attrs.get("cause") for each in self._trials(self._states.FAIL)}
        if not done and failed == _MOST_FIRST_FAILURES and len(causes) == 1:
            raise UserError(f"The first {failed} trials all failed: {cause}")

    def finish(self) -> dict[str, Any]:
        """Writes the page, of the trials whose directories are here."""
        if not (done := self._trials(self._states.COMPLETE)):
            causes = filter(None, (each.user_attrs.get("cause") for each in self._trials()))
            raise UserError(f"No trial has succeeded: {next(causes, 'others are still at work.')}")
        if elsewhere := self._trials(self._states.RUNNING):
            _log.info("%d trial(s) are still at work elsewhere.", len(elsewhere))
        best = min(done, key=lambda x: (x.value * (1 if self._plan.minimize else -1), x.number))
        runs = [
            summaries.of_trial(
                self._folder_of(each),
                json.loads(each.user_attrs["settings"]),
                self._plan.metric,
                self._plan.minimize,
                "best"
                if each.number == best.number
                else each.user_attrs.get("cause") or each.state.name.lower(),
            )
            for each in self._trials()
            if "settings" in each.user_attrs
        ]
        report.write(self._folder / "report.html", self._folder.resolve().name, runs)
        settings = json.loads(best.user_attrs["settings"])
        return {"best": str(self._folder_of(best)), "value": best.value, "settings": settings}


class _Lock:
    """For Optuna's journal. Its own is a file, which a killed process would leave behind."""

    def __init__(self, path: Path) -> None:
        lock = filelock.FileLock(path.with_name(f".{path.name}.lock"))
        self.acquire, self.release = lock.acquire, lock.release
