"""Opens one run, or several as an ensemble."""

import logging
import os
from collections.abc import Sequence
from typing import Any, NamedTuple

from t2t.errors import UserError, excerpt
from t2t.experiment.run_dir import RunDir
from t2t.models.ensemble import ensemble_of
from t2t.models.model import Model, is_ours
from t2t.search.options import DecodeOptions

_log = logging.getLogger(__name__)

_MOST_MEMBERS = 32


class Run(NamedTuple):
    model: Model
    step: int  # Of the first member's checkpoint.
    model_id: str  # <run>_<step>, with + between an ensemble's.
    problem: str = ""
    directory: RunDir | None = None  # An ensemble has none.
    # Each member's directory and checkpoint, which `reopened` takes.
    places: Sequence[tuple[str, Any]] = ()

    @classmethod
    def open(
        cls,
        output_dirs: Any,
        checkpoint_path: Any,
        t2t_usr_dir: Any,
        options: DecodeOptions | None = None,
    ) -> "Run":
        """Of the options, it reads `use_ema`."""
        paths = directories(output_dirs)
        if paths[1:] and checkpoint_path and not _is_in_each(str(checkpoint_path)):
            raise UserError("For an ensemble, checkpoint_path must be newest, a step or best.")
        return cls.reopened([(path, checkpoint_path) for path in paths], t2t_usr_dir, options)

    @classmethod
    def reopened(
        cls, places: Sequence[tuple[str, Any]], t2t_usr_dir: Any, options: DecodeOptions | None
    ) -> "Run":
        paths = [path for path, _ in places]
        runs = [RunDir(path) for path in paths]
        loaded = [
            run.load_model(checkpoint, t2t_usr_dir, options)
            for run, (_, checkpoint) in zip(runs, places, strict=True)
        ]
        exact = [
            (os.path.abspath(run.path), os.path.abspath(x.path))
            for run, (_, x) in zip(runs, loaded, strict=True)
        ]
        names = (
            f"{run.path.resolve().name}_{x.step}" for run, (_, x) in zip(runs, loaded, strict=True)
        )
        model, checkpoint = loaded[0]
        if paths[1:]:
            model = ensemble_of([(path, x) for path, (x, _) in zip(paths, loaded, strict=True)])
            _log.info("These %d runs are an ensemble.", len(paths))
        return cls(
            model,
            checkpoint.step,
            "+".join(names),
            runs[0].names["problem"],
            None if runs[1:] else runs[0],
            exact,
        )

    def keep_graphs(self, t2t_usr_dir: Any) -> None:
        """For a command. In a program, or with a user directory, code could change the model."""
        if self.directory and not t2t_usr_dir and is_ours(self.model):
            built_from = self.directory.description(), self.model.hparams.values()
            self.model.inventory.identity = repr(built_from)


def model_of(t2t_usr_dir: Any, output_dir: str) -> Model:
    return Run.open(os.path.expanduser(output_dir), None, t2t_usr_dir).model


def directories(given: Any) -> list[str]:
    """A name with commas is several, unless a directory has that very name."""
    names = [given] if isinstance(given, str | os.PathLike) else given
    if not isinstance(names, Sequence) or not all(isinstance(x, str | os.PathLike) for x in names):
        raise UserError(f"output_dir must be a path or a list of paths, but is {excerpt(given)}.")
    paths = [
        part
        for name in [os.fspath(each) for each in names]
        for part in ([name] if os.path.isdir(os.path.expanduser(name)) else name.split(","))
        if part
    ]
    if not 1 <= len(paths) <= _MOST_MEMBERS:
        raise UserError(f"Give from 1 to {_MOST_MEMBERS} run directories, and not {len(paths)}.")
    return paths


def _is_in_each(checkpoint_path: str) -> bool:
    return checkpoint_path in ("best", "newest") or checkpoint_path.isdigit()
