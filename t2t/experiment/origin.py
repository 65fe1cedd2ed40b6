"""What a job inherits from the run that it resumes, or from the one that it warm starts from."""

import dataclasses
import os
import shlex
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

from t2t import registry
from t2t.data_generators.problem import Problem, default_options, missing_options
from t2t.data_generators.reading.corpus import SWAPPED
from t2t.errors import UserError
from t2t.experiment import run_dir
from t2t.experiment.run_dir import RunDir
from t2t.experiment.saved_settings import SavedSettings
from t2t.features import Features, Vocabulary
from t2t.hparams import HParams
from t2t.models import declarations
from t2t.pretrained.source import Pretrained
from t2t.training.checkpoints import Checkpoint


@dataclasses.dataclass(frozen=True)
class Origin:
    """The run or checkpoint that a job starts from.

    Attributes:
        run: None for a checkpoint that lies in no run, as a public one does.
        settings: Defaults for the Experiment.
        hparams: The run's, which serve in place of the set's.
        source: The weights of a warm start.
    """

    run: RunDir | None
    saved: SavedSettings | None
    settings: dict[str, Any]
    hparams: dict[str, Any]
    source: Checkpoint | None = None

    @property
    def resumes(self) -> bool:
        return self.source is None

    @property
    def is_public(self) -> bool:
        """Whether it is a public checkpoint, imported or not, that has not been trained here."""
        return bool(self.source and "pretrained" in self.source.state)

    @classmethod
    def find(cls, given: Mapping[str, Any]) -> "Origin | None":
        """`given` are the settings that the user gave, with absolute paths."""
        run = run_dir.trained_run(Path(given["output_dir"])) if given.get("output_dir") else None
        if run:
            saved = SavedSettings.read(run.path)
            _check_same_start(run, saved.experiment.get("pretrained", ""), given.get("pretrained"))
            return cls(run, saved, run.names | saved.experiment, run.hparam_values())
        if given.get("pretrained"):
            if given.get("warm_start_from"):
                raise UserError("Pass --pretrained or --warm_start_from, and not both.")
            public = Pretrained(given["pretrained"])
            settings = public.settings | {"pretrained": str(public.files)}
            return cls(None, None, settings, _lasting(public.hparams), public)
        if not given.get("warm_start_from"):
            return None
        checkpoint, run = run_dir.open_source(given["warm_start_from"])
        state, hparams = checkpoint.state, checkpoint.hparams
        if not run:
            return cls(None, None, {"model": state["model"]}, _lasting(hparams), checkpoint)
        saved = SavedSettings.read(run.path)
        settings = run.names | {k: v for k, v in saved.experiment.items() if k == "hparams_set"}
        if state.get("stage", {}).get("overrides"):  # It fills the first layers of the full model.
            hparams = run.hparam_values()
        return cls(run, saved, settings, _lasting(hparams), checkpoint)

    def check_code(self, given: Mapping[str, Any], imports: Collection[str]) -> None:
        """A run may come from anyone, so only the user can ask for the code that it names."""
        if not self.run or not self.saved:
            return
        saved, needs = self.saved.experiment, []
        if self.resumes:
            names = "t2t_usr_dir", "server_command"
            needs = [
                f"--{x}={shlex.quote(saved[x])}" for x in names if saved.get(x) and x not in given
            ]
            needs += [f'--gin_param="{x}"' for x in self.saved.imports if x not in imports]
        elif saved.get("t2t_usr_dir") and "t2t_usr_dir" not in given:
            settings = self.settings | dict(given)
            tables = {"model": registry.MODELS, "hparams_set": registry.HPARAMS}
            if any(k in settings and settings[k] not in x.entries() for k, x in tables.items()):
                needs = [f"--t2t_usr_dir={shlex.quote(saved['t2t_usr_dir'])}"]
        if needs:
            raise UserError(
                f"{self.run.path} was trained with code that is run only if you name it. Pass "
                f"{' '.join(needs)}."
            )

    def apply_to(self, hparams: HParams, own_set: Mapping[str, Any]) -> None:
        """A value that the user has since edited in their `own_set` stays.

        One that the set has lost is added, unless only another model had it.
        """
        before, older = self.run.own_set if self.run else None, declarations.older_values()
        edited = {k for k, v in own_set.items() if before is not None and before.get(k) != v}
        for name, value in (each for each in self.hparams.items() if each[0] not in edited):
            if name in hparams:
                hparams.inherit_values({name: value})
            elif name not in older:
                hparams.add_hparam(name, value)

    def options(self, name: str, problem: type[Problem]) -> dict[str, Any]:
        """The run's options, if it was trained on this problem."""
        if self.run and self.saved and self.run.problem == name and problem._remembers_options:
            return self.saved.values.get(problem.__name__, {})
        return {}

    def shaping_options(self, name: str, problem: type[Problem]) -> dict[str, Any]:
        """The options under which other files give the run's features."""
        of_files = *problem._file_options, *problem._folder_options, *problem._reading_options
        options = {k: v for k, v in self.options(name, problem).items() if k not in of_files}
        defaults, inputs = default_options(problem), self._features().get("inputs")
        if inputs and (inputs.audio or missing_options(problem, {})):
            # The dims of recordings, images and clips are named as the options that size them.
            found = {dim.name: dim.size for dim in inputs.dims}
            found |= dataclasses.asdict(inputs.audio) if inputs.audio else {}
            options |= {k: v for k, v in found.items() if defaults.get(k, v) != v}
        return options

    def vocabularies(self, reverse: bool) -> dict[str, Vocabulary]:
        """By the name that a feature is stored under."""
        return vocabularies_of(self._features(), reverse)

    def _features(self) -> Features:
        if isinstance(self.source, Pretrained):
            return self.source.features
        return self.run.features if self.run else {}

    def public_files(self) -> dict[str, bytes]:
        """Those that say which public checkpoint it goes back to, if any."""
        if isinstance(self.source, Pretrained):
            return self.source.kept_files()
        return run_dir.public_files(self.run.path) if self.run else {}


def _check_same_start(run: RunDir, saved: str, given: str | None) -> None:
    """A branch may have moved since, so only the name must be the same."""
    if (
        given
        and saved not in (given, os.path.abspath(os.path.expanduser(given)))
        and not saved.startswith(f"{given.partition('@')[0]}@")
    ):
        raise UserError(
            f"{run.path} holds a run that did not start from {given}. To go on with it, leave out "
            "--pretrained. Otherwise choose another --output_dir."
        )


def vocabularies_of(features: Features, reverse: bool) -> dict[str, Vocabulary]:
    return {
        SWAPPED.get(name, name) if reverse else name: feature.vocabulary
        for name, feature in features.items()
        if feature.vocabulary
    }


def _lasting(hparams: dict[str, Any]) -> dict[str, Any]:
    ours = declarations.built_in()
    return {name: x for name, x in hparams.items() if name not in ours or ours[name].lasts}
