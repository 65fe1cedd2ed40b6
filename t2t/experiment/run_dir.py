"""The run directory: self-contained, movable, and opened without running code that it names."""

import contextlib
import dataclasses
import functools
import json
import logging
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from t2t import registry, storage
from t2t._version import RELEASE
from t2t.data_generators import schema
from t2t.data_generators.mixtures import Mixture
from t2t.data_generators.reading.corpus import Corpus
from t2t.distribute.stored import Stored
from t2t.errors import UserError
from t2t.experiment import pinned, saved_code, saved_settings, usr_dir
from t2t.experiment.settings import Experiment
from t2t.features import Features
from t2t.hparams import OURS, HParams
from t2t.models import declarations
from t2t.models.model import Model, build_model
from t2t.pretrained.source import FOLDER, RECORD
from t2t.search.options import DecodeOptions
from t2t.training.checkpoints import Checkpoint, Checkpoints, describe_model
from t2t.training.history import Criterion
from t2t.training.options import TrainerOptions

_log = logging.getLogger(__name__)

FORMAT_VERSION = 1

_KEYS = ("model", "problem", "reverse", "data_dir", "t2t_usr_dir", "features")
_RUN, _HPARAMS, _CONFIG = "run.json", "hparams.json", saved_settings.FILE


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


def write(
    experiment: Experiment,
    hparams: HParams,
    corpus: Corpus | Data,
    config: str,
    own_set: Mapping[str, Any] | None = None,
    public: Mapping[str, bytes] | None = None,
) -> None:
    """`public` is the small files of the public checkpoint that it goes back to."""
    path, data_dir = Path(experiment.output_dir), corpus.data_dir
    run = {
        "format_version": FORMAT_VERSION,
        "release": RELEASE,
        "effects": declarations.own_effects(hparams),
        "model": experiment.model,
        "problem": corpus.problem,
        "reverse": corpus.reverse,
        # Data inside the run moves with it.
        "data_dir": str(data_dir.relative_to(path) if data_dir.is_relative_to(path) else data_dir),
        "t2t_usr_dir": experiment.t2t_usr_dir,
        **({"imports": sorted(pinned.imported.values())} if pinned.imported else {}),
        **({"own_set": own_set} if own_set is not None else {}),
        **({"pretrained": json.loads(public[RECORD])["pretrained"]} if public else {}),
        "features": schema.save(corpus.features, path, "vocab"),
    }
    storage.write_json(path / _RUN, run)
    storage.write_json(path / _HPARAMS, hparams.values())
    storage.write_bytes(path / _CONFIG, config.encode())
    write_files(path / FOLDER, public or {})


def public_files(path: Path) -> dict[str, bytes]:
    """What a run keeps of the public checkpoint that it goes back to."""
    files = (path / FOLDER).rglob("[!.]*") if (path / FOLDER / RECORD).is_file() else ()
    # A run may come from anyone, and a link would bring a file of this machine into an export.
    own = (x for x in files if x.is_file() and x.resolve().is_relative_to(path.resolve()))
    return {x.relative_to(path / FOLDER).as_posix(): x.read_bytes() for x in own}


def write_files(folder: Path, files: Mapping[str, bytes]) -> None:
    for name, data in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        storage.write_bytes(folder / name, data)


def write_imported(
    experiment: Experiment,
    hparams: HParams,
    data: Data,
    state: Mapping[str, Any],
    arrays: Any,
    public: Mapping[str, bytes] | None = None,
) -> None:
    """A run of only weights, whole or not at all. Its config.gin fine-tunes it, into another."""
    experiment = dataclasses.replace(experiment, warm_start_from=experiment.output_dir)
    names = "problem", "model", "hparams_set", *["data_dir"] * (not public), "warm_start_from"
    lines = [f"Experiment.{name} = {getattr(experiment, name)!r}" for name in names] + [""]
    defaults = registry.hparams(experiment.hparams_set).values()
    values = {} if public else json.loads(json.dumps(hparams.values()))
    lines += [f"hparams.{k} = {v!r}" for k, v in values.items() if v != defaults[k]]
    with storage.staged(Path(experiment.output_dir)) as staged:
        Checkpoints(staged).save(state, arrays)
        here = dataclasses.replace(experiment, output_dir=str(staged))
        write(here, hparams, data, "\n".join([*lines, ""]), None, public)


def _list_of_runs(corpus: Corpus) -> Path:
    return corpus.data_dir / f".{corpus.problem}.runs.json"


def runs_on(corpus: Corpus) -> list["RunDir"]:
    """The trained runs that need this data's vocabularies, as far as its directory knows."""
    paths = [str(corpus.data_dir.parent)]
    with contextlib.suppress(UserError, OSError, KeyError):
        paths += storage.read_json(_list_of_runs(corpus))["runs"]
    runs = []
    for path in dict.fromkeys(paths):
        with contextlib.suppress(UserError, OSError):
            run = RunDir(path)
            is_its_data = run.data_dir.samefile(corpus.data_dir) and run.problem == corpus.problem
            if is_its_data and run.checkpoints.steps() and not run.lost(corpus.stored_features):
                runs.append(run)
    return runs


def enlist(path: Path, corpus: Corpus) -> None:
    """Tells the data that a run needs its vocabularies, unless the data is read-only."""
    if corpus.data_dir.parent != path:
        with contextlib.suppress(OSError):
            known = {str(path), *(str(run.path) for run in runs_on(corpus))}
            storage.write_json(_list_of_runs(corpus), {"runs": sorted(known)})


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
        self.own_set: dict[str, Any] | None = self._run.get("own_set")
        self.reverse: bool = self._run["reverse"]
        self.data_dir: Path = self.path / self._run["data_dir"]
        self.names = {
            "model": self._run["model"],
            "problem": self.problem + "_rev" * self.reverse,
        }

    @functools.cached_property
    def features(self) -> Features:
        return schema.load(self._run["features"], self.path)

    def description(self) -> dict[str, Any]:
        """The model's name, and the features, with the checksums of their vocabularies."""
        return {name: self._run[name] for name in ("model", "features")}

    def lost(self, stored: Features) -> list[dict[str, Any]]:
        """The run's vocabularies that these features lack."""
        saved = (each["vocabulary"] for each in self._run["features"].values())
        new = {each.vocabulary.fingerprint for each in stored.values() if each.vocabulary}
        return [each for each in saved if each and each["sha256"] not in new]

    def check_features(self, stored: Features) -> None:
        """Refuses the features of new data, unless the run's vocabularies are among them."""
        if lost := self.lost(stored):
            what = "classes" if lost[0]["kind"] == "labels" else "a vocabulary"
            raise UserError(
                f"The new data needs {what} that {self.path} lacks, so the old was left as it is. "
                f"Use a new --output_dir and --data_dir, with --warm_start_from={self.path} "
                "--warm_start_mode=matching."
            )

    def checkpoint(self, which: Any = None) -> Checkpoint:
        """By default the best of a run that stopped early, and the newest of any other."""
        if which not in (None, ""):
            return self.checkpoints.find(which)
        newest = self.checkpoints.newest()
        stopped_early = newest.state.get("stopped_early")
        if stopped_early is None:  # Its checkpoints do not say, but its settings and history do.
            settings = saved_settings.SavedSettings.read(self.path).experiment
            options = {k: v for k, v in settings.items() if k.startswith("eval_early_stopping")}
            if (history := newest.state.get("history")) and options.get(
                "eval_early_stopping_steps"
            ):
                criterion = Criterion.create(TrainerOptions(**options), list(history[-1]))
                stopped_early = criterion.should_stop(history)
        if stopped_early and newest.state["best_step"] in self.checkpoints.steps():
            return self.checkpoints.find(newest.state["best_step"])
        return newest

    def hparam_values(self) -> dict[str, Any]:
        """Those of the full model."""
        return declarations.saved_values(storage.read_json(self.path / _HPARAMS), self._run)

    def load_model(
        self, checkpoint_path: Any, t2t_usr_dir: Any, options: DecodeOptions | None = None
    ) -> tuple[Model, Checkpoint]:
        """Builds the model, with the weights of one checkpoint, which must then not change.

        Of the options, it reads `use_ema`.
        """
        checkpoint, name = self.checkpoint(checkpoint_path).verify(), self._run["model"]
        options = options or DecodeOptions.create()
        if options.use_ema:
            if "use_ema" not in options.unset and not checkpoint.has_average:
                raise UserError(f"{checkpoint.path} has no moving average. Train with ema_decay.")
            checkpoint = checkpoint.averaged()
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
        rank = OURS + "lora_rank" if OURS + "lora_rank" in values else "lora_rank"
        hparams.inherit_values({rank: 0})  # The checkpoint merges any adapters.
        model = build_model(name, hparams, self.features, placement=Stored())
        description = describe_model(name, model)
        description |= {"hparams": values, "effects": self._run.get("effects", {})}
        if differences := checkpoint.differences(description):
            raise UserError(
                f"{checkpoint.path} is of another model than {self.path} describes: "
                f"{'; '.join(differences)}."
            )
        checkpoint.restore(model.parameters)
        model.inventory.packed = {}
        average = ", with its moving average" * (options.use_ema and checkpoint.has_average)
        _log.info("Using %s%s", checkpoint.path, average)
        saved_code.compare(self.path, checkpoint.state, t2t_usr_dir or self._run["t2t_usr_dir"])
        return model, checkpoint

    def problem_options(self, part: str = "") -> dict[str, Any]:
        """Those that it was trained with. For a mixture, those of the part that is named."""
        problem = registry.PROBLEMS.entries().get(self.problem)
        saved = saved_settings.SavedSettings.read(self.path).values
        options = saved.get(problem.__name__ if problem else "", {})
        if not (problem and issubclass(problem, Mixture)):
            return options
        parts = options.get("parts", {})
        own = parts.get(part or (min(parts) if len(parts) == 1 else ""), {})
        return {} if str(own.get("problem")).endswith("_rev") else own

    def corpus(self, data_dir: str = "") -> Corpus:
        """The data that it was trained on, or a copy of that in `data_dir`."""
        path = Path(data_dir).expanduser() if data_dir else self.data_dir
        if not path.is_dir():
            raise UserError(f"There is no data directory {path}. Pass --data_dir.")
        return Corpus(path, self._run["problem"], self._run["reverse"])

    def copy_description(self, destination: Path) -> None:
        """Copies all but the checkpoints, the logs and the data."""
        for name in (*schema.vocabulary_files(self._run["features"]), _HPARAMS, _CONFIG):
            storage.write_bytes(destination / Path(name).name, (self.path / name).read_bytes())
        saved_code.copy(self.path, destination)
        write_files(destination / FOLDER, public_files(self.path))
        data_dir = self.data_dir.absolute()
        with (destination / _CONFIG).open("a", encoding="utf-8") as config:
            config.write(f"\nExperiment.data_dir = {str(data_dir)!r}\n")
        storage.write_json(destination / _RUN, self._run | {"data_dir": str(data_dir)})


def open_source(source: str) -> tuple[Checkpoint, RunDir | None]:
    """What `--warm_start_from` names, and the run that it lies in."""
    path = Path(source)
    if (path / _RUN).is_file():
        return (run := RunDir(path)).checkpoint(), run
    for file in path, Path(f"{source}.npz"):
        if file.is_file():
            folder = file.absolute().parent
            is_in_run = folder.name == "checkpoints" and folder.with_name(_RUN).is_file()
            return Checkpoint(file), RunDir(folder.parent) if is_in_run else None
    raise UserError(f"--warm_start_from={source} is neither a run directory nor a checkpoint.")
