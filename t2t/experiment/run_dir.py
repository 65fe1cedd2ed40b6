"""The run directory: self-contained, movable, and opened without running code that it names."""

import logging
import os
from pathlib import Path
from typing import Any, NamedTuple

from t2t import registry, storage
from t2t.data_generators import schema
from t2t.data_generators.corpus import Corpus
from t2t.errors import UserError
from t2t.experiment import pinned, usr_dir
from t2t.experiment.settings import Experiment
from t2t.features import Features
from t2t.hparams import HParams
from t2t.models.basic_hparams import WHEN_ABSENT
from t2t.models.model import Model, build_model
from t2t.training.checkpoints import Checkpoint, Checkpoints, describe_model

_log = logging.getLogger(__name__)

FORMAT_VERSION = 1

_KEYS = ("model", "problem", "reverse", "data_dir", "t2t_usr_dir", "features")
_RUN, _HPARAMS, _CONFIG = "run.json", "hparams.json", "config.gin"


def trained_run(path: Path) -> "RunDir | None":
    """The run that training would resume, if any.

    Refuses a directory of a later release, and one where we would overwrite others' files.
    """
    if (path / _RUN).exists():
        run = RunDir(path)
        return run if run.checkpoints.steps() else None
    if taken := [
        n for n in (_HPARAMS, _CONFIG, "metrics.jsonl", "checkpoint") if (path / n).exists()
    ]:
        raise UserError(
            f"{path} is not a t2t run, yet has a file {taken[0]}. Choose another --output_dir."
            + " t2t-import converts a run of Tensor2Tensor." * ("checkpoint" in taken)
        )
    return None


def check_unused(path: Path) -> None:
    if path.exists() and (not path.is_dir() or any(path.iterdir())):
        raise UserError(f"{path} exists and is not empty. Choose another --output_dir.")


class Data(NamedTuple):
    """What a run records of a Corpus."""

    data_dir: Path
    problem: str
    reverse: bool
    features: Features


def write(experiment: Experiment, hparams: HParams, corpus: Corpus | Data, config: str) -> None:
    path, data_dir = Path(experiment.output_dir), corpus.data_dir
    run = {
        "format_version": FORMAT_VERSION,
        "model": experiment.model,
        "problem": corpus.problem,
        "reverse": corpus.reverse,
        # Data inside the run moves with it.
        "data_dir": str(data_dir.relative_to(path) if data_dir.is_relative_to(path) else data_dir),
        "t2t_usr_dir": experiment.t2t_usr_dir,
        **({"imports": sorted(pinned.imported.values())} if pinned.imported else {}),
        "features": schema.save(corpus.features, path, "vocab"),
    }
    storage.write_json(path / _RUN, run)
    storage.write_json(path / _HPARAMS, hparams.values())
    storage.write_bytes(path / _CONFIG, config.encode())


class RunDir:
    """An existing run."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = Path(path).expanduser()
        if not (self.path / _RUN).is_file():
            state = f"has no {_RUN}" if self.path.is_dir() else "is not a directory"
            hint = (
                " t2t-import converts one of Tensor2Tensor." * (self.path / "checkpoint").exists()
            )
            raise UserError(f"{path} {state}. Give the --output_dir of a training run.{hint}")
        run = storage.read_json(self.path / _RUN)
        self._run = storage.versioned(run, self.path / _RUN, FORMAT_VERSION, _KEYS)
        self.checkpoints = Checkpoints(self.path)
        self.problem: str = self._run["problem"]

    def check_features(self, stored: Features) -> None:
        """Refuses the features of new data, unless the run's vocabularies are among them."""
        saved = [
            each["vocabulary"] for each in self._run["features"].values() if each["vocabulary"]
        ]
        new = {each.vocabulary.fingerprint for each in stored.values() if each.vocabulary}
        if lost := [each for each in saved if each["sha256"] not in new]:
            raise UserError(
                f"The data would get another vocabulary than the {lost[0]['kind']} vocabulary of "
                f"{lost[0]['size']} that {self.path} was trained with, so it was left as it is. To "
                f"keep that, set the problem's vocab_file to '{self.path / lost[0]['file']}'. "
                "Otherwise use a new --output_dir."
            )

    def hparam_values(self) -> dict[str, Any]:
        """Those of the full model."""
        return WHEN_ABSENT | storage.read_json(self.path / _HPARAMS)

    def load_model(self, checkpoint_path: Any, t2t_usr_dir: Any) -> tuple[Model, Checkpoint]:
        """Builds the model, with the weights of one checkpoint, which must then not change."""
        checkpoint, name = self.checkpoints.find(checkpoint_path), self._run["model"]
        if t2t_usr_dir:
            usr_dir.import_usr_dir(t2t_usr_dir)
        stage = checkpoint.state.get("stage", {})
        if overrides := stage.get("overrides", {}):
            _log.warning(
                "%s is of stage %d, before the full model.", checkpoint.path, stage["index"]
            )
        values = self.hparam_values() | overrides
        hparams, kind = HParams(**values), str(values.get("bottleneck_kind", "")).replace("-", "_")
        for table, entry in (registry.MODELS, name), (registry.BOTTLENECKS, kind):
            if entry and entry not in table.entries():
                where = self._run["t2t_usr_dir"] or "<the directory that registers it>"
                raise UserError(
                    f"The {table.kind} {entry!r} is not built in. Pass --t2t_usr_dir={where}."
                )
        model = build_model(name, hparams, schema.load(self._run["features"], self.path))
        if differences := checkpoint.differences(describe_model(name, model)):
            raise UserError(
                f"{checkpoint.path} is of another model than {self.path} describes: "
                f"{'; '.join(differences)}."
            )
        checkpoint.restore(model.parameters)
        model.inventory.packed = {}
        _log.info("Using %s", checkpoint.path)
        return model, checkpoint

    def corpus(self, data_dir: str = "") -> Corpus:
        """The data that it was trained on, or a copy of that in `data_dir`."""
        path = Path(data_dir).expanduser() if data_dir else self.path / self._run["data_dir"]
        if not path.is_dir():
            raise UserError(f"There is no data directory {path}. Pass --data_dir.")
        return Corpus(path, self._run["problem"], self._run["reverse"])

    def copy_description(self, destination: Path, final: Path) -> None:
        """Copies all but the checkpoints, the logs and the data, for a run that will be `final`."""
        for name in (*schema.vocabulary_files(self._run["features"]), _HPARAMS, _CONFIG):
            storage.write_bytes(destination / Path(name).name, (self.path / name).read_bytes())
        data_dir = (self.path / self._run["data_dir"]).absolute()
        with (destination / _CONFIG).open("a", encoding="utf-8") as config:
            config.write(f"\nExperiment.output_dir = {str(final)!r}\n")
            config.write(f"Experiment.data_dir = {str(data_dir)!r}\n")
        storage.write_json(destination / _RUN, self._run | {"data_dir": str(data_dir)})
