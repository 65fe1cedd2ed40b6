"""Checks what a sweep will try, and makes the data that its trials share."""

import contextlib
import dataclasses
from collections.abc import Callable, Sequence
from pathlib import Path

from t2t import metrics, registry
from t2t.data_generators.reading.corpus import Corpus
from t2t.data_generators.writing import generation
from t2t.errors import UserError
from t2t.experiment import data_jobs
from t2t.experiment.configuration import Configuration
from t2t.ranges import Space
from t2t.studies import spaces

# Takes the trainer's flags, and returns their configuration and what they give as `--hparams`.
Configure = Callable[[Sequence[str]], tuple[Configuration, list[str]]]

# With another of these, a trial has other data.
_OF_DATA = ("problem", "data_dir", "pretrained", "warm_start_from")
_OF_THE_SWEEP = ("output_dir", "eval_early_stopping_metric", "eval_early_stopping_metric_minimize")


@dataclasses.dataclass(frozen=True)
class Plan:
    """What all trials have in common.

    Attributes:
        flags: The trainer's, before a trial's own settings.
        has_own_data: Whether each trial generates its data, in its own directory.
    """

    flags: list[str]
    metric: str
    minimize: bool
    seed: int
    has_own_data: bool

    def flags_of(self, settings: dict, folder: Path) -> list[str]:
        own = [f"--data_dir={folder / 'data'}", "--generate_data"] if self.has_own_data else []
        return [*self.flags, *own, *spaces.as_flags(settings)]


def make(flags: Sequence[str], space: Space, folder: Path, configure: Configure) -> Plan:
    """A mistyped name or a value out of range shows before any trial runs."""
    if fixed := [name for name in space if name.removeprefix("Experiment.") in _OF_THE_SWEEP]:
        raise UserError(f"{fixed[0]} must be the same for all trials.")
    for settings in spaces.corners(space):
        config, overrides = configure([*flags, *spaces.as_flags(settings)])
        config.hparams(overrides)
    experiment = config.experiment
    if experiment.output_dir:
        raise UserError("Give --output_dir before the --. Each trial gets a directory in it.")
    if not experiment.local_eval_frequency:
        raise UserError("A sweep needs evaluations, and local_eval_frequency is 0.")
    metric = experiment.eval_early_stopping_metric
    minimize = experiment.eval_early_stopping_metric_minimize
    if minimize is None and (minimize := metrics.is_minimized(metric)) is None:
        raise UserError(f"Set eval_early_stopping_metric_minimize: is a lower {metric} better?")
    problems = {each.__name__ for each in registry.PROBLEMS.entries().values()}
    owners = (name.rpartition(".") for name in space)
    has_own_data = any(x in problems or (x == "Experiment" and y in _OF_DATA) for x, _, y in owners)
    more = _options_of_data(flags, configure) if has_own_data else _shared(flags, folder, configure)
    return Plan([*flags, *more], metric, minimize, experiment.random_seed, has_own_data)


def _shared(flags: Sequence[str], folder: Path, configure: Configure) -> list[str]:
    """Returns the flags for data that is ready."""
    data_dir = configure(flags)[0].experiment.data_dir or str(folder / "data")
    config = configure([*flags, f"--data_dir={data_dir}"])[0]
    Path(data_dir).mkdir(parents=True, exist_ok=True)
    if config.experiment.generate_data:
        with generation.locked(folder, "data of the sweep", wait=True):
            data_jobs.generate_data(config)
    data_jobs.open_data(config)
    return [f"--data_dir={data_dir}", "--nogenerate_data"]


def _options_of_data(flags: Sequence[str], configure: Configure) -> list[str]:
    """Returns the flags for what `--data_dir` remembers, since the trials will not look there."""
    config = configure(flags)[0]
    with contextlib.suppress(UserError):
        if config.experiment.data_dir:
            saved = Corpus(Path(config.experiment.data_dir), config.problem_name).manifest
            options = {
                k: x for k, x in saved["given_options"].items() if k not in config.problem_options
            }
            owner = config.problem_class.__name__
            return [
                f"--problem={config.experiment.problem}",
                *spaces.as_flags({f"{owner}.{k}": x for k, x in options.items()}),
            ]
    return []
