"""Gin files and flags in; an Experiment, its hparams and its problem's options out.

Last wins: defaults, the hparam set, gin files, `--gin_param`, then `--hparams` and other flags.
"""

import contextlib
import copy
import dataclasses
import glob
import json
import logging
import os
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import gin

from t2t import registry
from t2t.data_generators.corpus import is_adopted
from t2t.data_generators.problem import Problem
from t2t.errors import UserError
from t2t.experiment import gin_files, growth, usr_dir  # noqa: F401 (gin must know its names)
from t2t.experiment.settings import Experiment
from t2t.hparams import HParams

_log = logging.getLogger(__name__)


def _collector(name: str, module: str) -> Callable[[], dict[str, Any]]:
    """A gin name that takes any parameter. We check them, so that errors can offer the nearest."""
    return gin.configurable(name, module=module)(lambda **bindings: bindings)


_experiment_bindings = _collector("Experiment", "t2t")
_hparams_bindings = _collector("hparams", "t2t")
# For each problem and its class's name: its gin selector, and a function that returns its bindings.
_problems: dict[tuple[str, str], tuple[str, Callable[[], dict[str, Any]]]] = {}


def _expose_problems() -> None:
    for name, cls in registry.PROBLEMS.entries().items():
        if (key := (name, cls.__name__)) in _problems:
            continue
        try:
            gin.get_configurable(cls)  # The user has made it configurable already.
            _problems[key] = cls.__name__, lambda cls=cls: gin.get_bindings(cls)  # type: ignore[misc]
        except ValueError:
            module = f"t2t.problems.p_{name.replace('.', '_')}"
            _problems[key] = f"{module}.{cls.__name__}", _collector(cls.__name__, module)


def _resolved(bindings: Callable[[], Any]) -> Any:
    """Gin evaluates macros only now, and one that has no value is the user's mistake."""
    try:
        return bindings()
    except TypeError as error:
        if "macro" not in str(error):
            raise
        name = str(error).rpartition("in scope ")[2].strip()
        raise UserError(f"The gin macro {name} has no value.") from None


class Configuration:
    """Owns gin's global state from its construction on."""

    def __init__(
        self,
        files: Sequence[str],
        bindings: Sequence[str],
        flags: Mapping[str, Any],
        adopts: bool = False,
        parse_hparams: Callable[[HParams, str], Any] = HParams.parse,
    ) -> None:
        """A problem need not be registered if it `adopts` data, or its data is adopted."""
        self._parse_hparams = parse_hparams
        sources = gin_files.read(files, bindings)
        bound_directory = _bound_usr_dir(sources)
        if directory := flags.get("t2t_usr_dir", bound_directory):
            usr_dir.import_usr_dir(directory)
        _expose_problems()
        gin_files.parse(sources)
        given = {**_resolved(_experiment_bindings), **flags}
        self.experiment, self.names_problem = Experiment.create(given), "problem" in given
        self.problem_name, self.reverse = registry.split_problem_name(self.experiment.problem)
        name, data_dir = self.problem_name, Path(self.experiment.data_dir)
        self.problem_class: type[Problem] = Problem
        self.problem_options: dict[str, Any] = {}
        self._selector = ""
        if name in registry.PROBLEMS.entries() or not (adopts or is_adopted(data_dir, name)):
            self.problem_class = _problem_class(name, data_dir)
            self._selector, problem_bindings = _problems[name, self.problem_class.__name__]
            self.problem_options = _resolved(problem_bindings)

    def hparams(self, overrides: Sequence[str]) -> HParams:
        hparams = registry.hparams(self.experiment.hparams_set)
        hparams.override(_resolved(_hparams_bindings))
        for text in overrides:
            self._parse_hparams(hparams, text)
        return hparams

    def warn_of_unused_bindings(self, only_problems: bool = False) -> None:
        """Call it once all that reads gin has been built."""
        used = gin_files.bound_names(gin.operative_config_str())
        problems = {cls.__name__ for cls in registry.PROBLEMS.entries().values()}
        for name in sorted(gin_files.bound_names(gin.config_str()) - used):
            if not only_problems or name.split("/")[-1].rpartition(".")[0] in problems:
                _log.warning("The gin binding %s is never used, and has no effect.", name)

    def complete_text(self, hparams: HParams, problem_options: Mapping[str, Any]) -> str:
        """A gin file that gives this experiment with no other setting."""
        settings = {
            f.name: getattr(self.experiment, f.name) for f in dataclasses.fields(Experiment)
        }
        if self.experiment.data_dir == os.path.join(self.experiment.output_dir, "data"):
            settings["data_dir"] = ""  # So that it moves with the run.
        for selector, values, given in (
            ("t2t.Experiment", settings, settings),
            ("t2t.hparams", hparams.values(), {}),
            (self._selector, problem_options, self.problem_options),
        ):
            for name, value in values.items():
                # An object that gin made keeps the reference that it was bound to.
                with contextlib.suppress(TypeError):
                    json.dumps(given.get(name))
                    gin.bind_parameter(f"{selector}.{name}", value)
        return gin.config_str(max_line_length=100)


def _problem_class(name: str, data_dir: Path) -> type[Problem]:
    try:
        return registry.PROBLEMS[name]
    except UserError as error:
        if not any(data_dir.glob(f"{glob.escape(name)}-*-of-*")):
            raise
        hint = f"If Tensor2Tensor wrote its shards in {data_dir}, run t2t-datagen with --adopt."
        raise UserError(f"{error} {hint}") from None


def _bound_usr_dir(sources: Sequence[tuple[str, str]]) -> Any:
    """A first pass, since the other bindings may name what the directory defines."""
    gin.clear_config()
    try:
        gin_files.parse(sources, skip_unknown=True)
        try:
            value = gin.query_parameter("t2t.Experiment.t2t_usr_dir")
        except ValueError:
            return None
        return str(_resolved(lambda: copy.deepcopy(value)))  # Copying evaluates a macro.
    finally:
        gin.clear_config()
