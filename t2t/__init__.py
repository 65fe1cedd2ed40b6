"""t2t: an experiment runner for sequence learning. Importing it does not import TensorFlow."""

from __future__ import annotations

import importlib
import os
import types
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from t2t import gpus, registry, runtime
from t2t._version import __version__ as __version__
from t2t.errors import UserError
from t2t.experiment import pinned, usr_dir

if TYPE_CHECKING:
    from t2t.inference.predictor import Predictor

__all__ = ["UserError", "evaluate", "import_", "load", "registry", "train"]

registry.PROBLEMS.built_ins = "t2t.data_generators.all_problems"
registry.MODELS.built_ins = registry.HPARAMS.built_ins = "t2t.models.all_models"
registry.BOTTLENECKS.built_ins = registry.MODELS.built_ins
registry.METRICS.built_ins, registry.RANGES.built_ins = "t2t.metrics", "t2t.ranges"
usr_dir.stand_ins["tensor2tensor"] = "t2t.compat.aliases"


def __getattr__(name: str) -> Any:
    """`t2t.ops` needs TensorFlow, so it is imported when it is first used."""
    if name != "ops":
        raise AttributeError(f"module 't2t' has no attribute {name!r}")
    runtime.import_tensorflow()
    return importlib.import_module("t2t.ops")


def import_(
    repo: str | os.PathLike[str], path: str, version: str | None = None
) -> types.ModuleType:
    """Imports a module from a git repository, at one commit.

    Args:
        repo: `host/owner/name`, a git URL, or a local repository.
        path: A Python file or a package within it, such as "layers/gate.py".
        version: `<date>-<commit>`, such as "20240131-1a2b3c4". Without it the live work tree is
            used, and a warning gives the version to pin.
    """
    return pinned.import_module(os.fspath(repo), path, version or "")


def load(
    output_dir: str | os.PathLike[str] | Sequence[str | os.PathLike[str]],
    *,
    checkpoint_path: str | os.PathLike[str] | None = None,
    t2t_usr_dir: str | os.PathLike[str] | None = None,
    rescore_with: str | os.PathLike[str] | None = None,
) -> Predictor:
    """Opens a trained run for `decode` and `score`.

    Args:
        output_dir: The run directory. Several, which share their vocabularies, are an ensemble.
        checkpoint_path: A checkpoint file, a step number, "best" or "newest". The default is the
            newest, or the best of a run that stopped early.
        t2t_usr_dir: The user directory that registers the run's model, if it is not built in.
        rescore_with: Another run, whose scores choose among the `beam_size` candidates.
    """
    runtime.import_tensorflow()
    gpus.warn_if_unusable()
    from t2t.inference.predictor import Predictor

    return Predictor(output_dir, checkpoint_path, t2t_usr_dir, rescore_with)


def train(
    output_dir: str | os.PathLike[str],
    *,
    train: Any = None,
    dev: Any = None,
    test: Any = None,
    options: Mapping[str, Any] | None = None,
    **flags: Any,
) -> Predictor:
    """Does what `t2t-trainer` does, and returns the trained model. A run that is there resumes.

    Args:
        output_dir: The run directory.
        train: Files, as the problem's option takes them, or examples: tuples of an input and a
            target, dicts, chats, or a data frame. The problem is `text2text_files`, unless
            `problem` names another, and its data is generated.
        dev: The same, for evaluation. By default a part of `train` is held out.
        test: The same, for a test set.
        options: The problem's other options, such as `{"vocab_type": "bytes"}`.
        **flags: Those of the command, such as `train_steps=100`. `hparams` and `decode_hparams`
            may be dicts, and a flag that repeats takes a list.
    """
    from t2t.bin import calls

    calls.train(output_dir, {"train": train, "dev": dev, "test": test}, options or {}, flags)
    return load(output_dir, t2t_usr_dir=flags.get("t2t_usr_dir"))


def evaluate(
    output_dir: str | os.PathLike[str] | None = None, *, data: Any = None, **flags: Any
) -> dict[str, Any]:
    """Returns what `t2t-eval` prints.

    Args:
        output_dir: The run directory. With `translation` and `reference` there is none.
        data: A table, or examples as `train` takes them. By default it is the run's dev set.
        **flags: Those of the command, such as `eval_metrics=["chrf"]`.
    """
    from t2t.bin import calls

    return calls.evaluate(output_dir, data, flags)
