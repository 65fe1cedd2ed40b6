"""Gin files and flags in; an Experiment, its hparams and its problem's options out.

Last wins: defaults, the hparam set, the run that is resumed or warm started from, gin files,
`--gin_param`, then `--hparams` and other flags.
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
from gin.config_parser import BindingStatement

from t2t import registry
from t2t.data_generators.problem import Problem, missing_options
from t2t.data_generators.reading.corpus import Corpus, is_adopted, problems_in
from t2t.errors import UserError
from t2t.experiment import (
    gin_files,
    growth,  # noqa: F401 (for gin)
    public_runs,
    saved_settings,
    usr_dir,
)
from t2t.experiment.gin_files import Source
from t2t.experiment.origin import Origin
from t2t.experiment.saved_settings import SavedSettings
from t2t.experiment.settings import Experiment, default_tmp_dir
from t2t.hparams import OLD_NAMES, HParams, split_assignments

_log = logging.getLogger(__name__)

# The settings that say which code to import, and which run to inherit from.
_EARLY: tuple[str, ...] = ("t2t_usr_dir", "server_command", "output_dir", "model", "hparams_set")
_EARLY += ("warm_start_from", "pretrained")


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
        sources = [saved_settings.migrated(each) for each in gin_files.read(files, bindings)]
        own = [x for x in sources if not saved_settings.run_of(x) and not _is_recipe(x)]
        self._own_hparams = _bound_names(own, "hparams")
        # Those of a saved config.gin say what its run once did, and not what to do now.
        wishes = [each for each in sources if not saved_settings.run_of(each)]
        self.asks_to_generate = "generate_data" in {*flags, *_bound_names(wishes, "Experiment")}
        sources = [each for source in sources for each in (source, *_moved(source))]
        early = _bound_early(sources) | {k: v for k, v in flags.items() if k in _EARLY}
        if early.get("t2t_usr_dir"):
            usr_dir.import_usr_dir(early["t2t_usr_dir"])
        _expose_problems()
        self.origin = origin = Origin.find(dataclasses.asdict(Experiment.create(early)))
        if origin:
            origin.check_code(early, [x for y in sources for x in saved_settings.imports_of(y)])
        gin_files.parse([origin.saved.rest] if origin and origin.saved and origin.resumes else [])
        gin_files.parse(sources)
        given = {**_resolved(_experiment_bindings), **flags}
        inherited = origin.settings if origin else {}
        self._is_public = bool(origin and origin.is_public)
        self._chooses_steps, self._own_steps = self._is_public and "train_steps" not in given, 0
        settings = (public_runs.SETTINGS if self._is_public else {}) | inherited | given
        settings["pretrained"] = inherited.get("pretrained", "")  # It has the commit.
        self.experiment = _with_problem(settings, given, origin)
        self._inherits_hparams = bool(origin) and (
            origin.settings.get("hparams_set") == self.experiment.hparams_set  # type: ignore[union-attr]
            or "hparams_set" not in given
        )
        self.problem_name, self.reverse = registry.split_problem_name(self.experiment.problem)
        name, data_dir = self.problem_name, Path(self.experiment.data_dir)
        self.problem_class: type[Problem] = Problem
        self.problem_options: dict[str, Any] = {}
        self._selector = ""
        if name in registry.PROBLEMS.entries() or not (adopts or is_adopted(data_dir, name)):
            self.problem_class = _problem_class(name, data_dir)
            self._selector, problem_bindings = _problems[name, self.problem_class.__name__]
            self.problem_options = _resolved(problem_bindings)
        if "model" not in settings and (model := self._usual_model(data_dir)):
            self.experiment = dataclasses.replace(self.experiment, model=model)

    def _usual_model(self, data_dir: Path) -> str:
        options = self.problem_options
        with contextlib.suppress(UserError):
            options = options or Corpus(data_dir, self.problem_name).manifest["given_options"]
        return self.problem_class._usual_model(options)

    def hparams(self, overrides: Sequence[str]) -> HParams:
        hparams = registry.hparams(self.experiment.hparams_set)
        is_default = hparams.values().get("mirror") is True and not hparams.was_assigned("mirror")
        if is_default and not self.problem_class._may_be_mirrored(self.problem_options):
            hparams.inherit_values({"mirror": False})
        if self.origin and self._inherits_hparams:
            self.origin.apply_to(hparams, self.values_of_own_set())
        bound = _resolved(_hparams_bindings)
        hparams.inherit_values({k: v for k, v in bound.items() if k not in self._own_hparams})
        hparams.override({k: v for k, v in bound.items() if k in self._own_hparams})
        for text in overrides:
            self._parse_hparams(hparams, text)
        if self._is_public and self._inherits_hparams:
            given = {*bound, *self.given_hparams(overrides)}
            public_runs.fit_rate(hparams, given, self._own_steps)
            public_runs.fit_frozen(hparams, given)
        return hparams

    def fit_steps(self, corpus: Corpus, overrides: Sequence[str]) -> None:
        """A public checkpoint is tuned for a few epochs, unless train_steps is given."""
        if self._chooses_steps:
            self._own_steps = public_runs.steps_for(self.hparams(overrides), corpus)
            self.experiment = dataclasses.replace(self.experiment, train_steps=self._own_steps)

    def fit_problem(self, hparams: HParams) -> None:
        """A model that is made for streams gets frames that a stream can compute."""
        options, kind = self.problem_options, self.problem_class
        is_new = self.experiment.generate_data and not (
            self.origin or missing_options(kind, options)
        )
        if is_new and hparams.values().get("attention_chunk") and hasattr(kind, "mel_bins"):
            options.setdefault("normalization", "fixed")

    def values_of_own_set(self) -> dict[str, Any]:
        """What the user's code puts in the hparam set. A run records it, to tell a later edit."""
        hparams = registry.hparams(self.experiment.hparams_set)
        known = registry.hparams("transformer_base")
        values = hparams.values().items()
        is_own = not registry.is_built_in(registry.HPARAMS[self.experiment.hparams_set])
        return {k: v for k, v in values if is_own and (hparams.was_assigned(k) or k not in known)}

    def given_hparams(self, overrides: Sequence[str]) -> set[str]:
        """Those that the user set by a flag or in a gin file of their own."""
        names = {*self._own_hparams, *(n for x in overrides for n, _ in split_assignments(x))}
        return names | {OLD_NAMES[name] for name in names if name in OLD_NAMES}

    def warn_of_unused_bindings(self, only_problems: bool = False) -> None:
        """Call it once all that reads gin has been built."""
        used = gin_files.bound_names(gin.operative_config_str())
        problems = {cls.__name__ for cls in registry.PROBLEMS.entries().values()}
        for name in sorted(gin_files.bound_names(gin.config_str()) - used):
            if not only_problems or name.split("/")[-1].rpartition(".")[0] in problems:
                _log.warning("The gin binding %s is never used, and has no effect.", name)

    def complete_text(self, hparams: HParams, problem_options: Mapping[str, Any]) -> str:
        """A gin file that gives this experiment with no other setting."""
        experiment = self.experiment
        settings = {f.name: getattr(experiment, f.name) for f in dataclasses.fields(Experiment)}
        # These are left to the place and the user that the run has when it is opened.
        if experiment.data_dir == os.path.join(experiment.output_dir, "data"):
            settings["data_dir"] = ""
        if experiment.tmp_dir == default_tmp_dir():
            settings["tmp_dir"] = ""
        values: Mapping[str, Any]
        for selector, values, given in (
            ("t2t.Experiment", settings | {"output_dir": ""}, settings),
            ("t2t.hparams", hparams.values(), {}),
            (self._selector, problem_options, self.problem_options),
        ):
            for name, value in values.items():
                # An object that gin made keeps the reference that it was bound to.
                with contextlib.suppress(TypeError):
                    json.dumps(given.get(name))
                    if isinstance(value, dict) and name in self.problem_class._ordered_options:
                        value = gin_files.InOrder(value)
                    elif isinstance(given.get(name), dict):
                        value = given[name]  # JSON, which a manifest is, has only strings as keys.
                    gin.bind_parameter(f"{selector}.{name}", value)
        return gin_files.config_text()


def _is_recipe(source: Source) -> bool:
    return Path(source.name).parent == gin_files.RECIPES


def _bound_names(sources: Sequence[Source], configurable: str) -> set[str]:
    return {
        each.arg_name
        for source in sources
        for each in source.statements
        if isinstance(each, BindingStatement) and each.selector.rpartition(".")[2] == configurable
    }


def _moved(source: Source) -> list[Source]:
    """What makes a run's config.gin speak of the directory where it lies."""
    if not (run := saved_settings.run_of(source)):
        return []
    lines = (f"Experiment.{k} = {v!r}" for k, v in SavedSettings.read(run).moved.items())
    return [Source(source.name, "\n".join(lines))]


def _with_problem(
    settings: dict[str, Any], given: Mapping[str, Any], origin: Origin | None
) -> Experiment:
    """With no problem named, it is the one that has options, or that the data directory holds."""
    experiment = Experiment.create(settings)
    if "problem" in given or (origin and origin.resumes):
        return experiment
    known = {(name, kind.__name__) for name, kind in registry.PROBLEMS.entries().items()}
    found = [key[0] for key in sorted(known) if _resolved(_problems[key][1])]
    if len(found) != 1:
        found = problems_in(Path(experiment.data_dir)) if experiment.data_dir else []
    if not found or (origin and origin.run and origin.run.problem in found):
        return experiment
    if found[1:]:
        raise UserError(f"Pass --problem. {experiment.data_dir} has {', '.join(found)}.")
    return dataclasses.replace(experiment, problem=found[0])


def _problem_class(name: str, data_dir: Path) -> type[Problem]:
    try:
        return registry.PROBLEMS[name]
    except UserError as error:
        if not any(data_dir.glob(f"{glob.escape(name)}-*-of-*")):
            raise
        hint = f"If Tensor2Tensor wrote its shards in {data_dir}, run t2t-datagen with --adopt."
        raise UserError(f"{error} {hint}") from None


def _bound_early(sources: Sequence[Source]) -> dict[str, Any]:
    """A first pass, since the other bindings may name what the user's directory defines."""
    gin.clear_config()
    try:
        gin_files.parse(sources, skip_unknown=True)
        values = {}
        for name in _EARLY:
            with contextlib.suppress(ValueError):
                values[name] = gin.query_parameter(f"t2t.Experiment.{name}")
        return _resolved(lambda: copy.deepcopy(values))  # Copying evaluates a macro.
    finally:
        gin.clear_config()
