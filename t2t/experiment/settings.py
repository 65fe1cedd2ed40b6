"""Experiment: every setting that is both a gin parameter and a flag. This imports no TensorFlow."""

import dataclasses
import os
from collections.abc import Mapping
from typing import Any

from t2t import storage
from t2t.errors import UserError, excerpt, unknown_name
from t2t.experiment import usr_dir
from t2t.training.options import TrainerOptions, setting

_PATHS = ("data_dir", "tmp_dir", "output_dir", "warm_start_from")
_WORDS = {bool: "True or False", int: "a whole number from 0 to 2**31 - 1", str: "a string"}


@dataclasses.dataclass(frozen=True)
class Experiment(TrainerOptions):
    problem: str = setting(
        "g2p_cmudict", "By default the one in --data_dir, if any. _rev swaps inputs and targets."
    )
    model: str = setting("transformer", "The model.")
    hparams_set: str = setting("transformer_tiny", "The hparams to start from.")
    pretrained: str = setting(
        "", "A public checkpoint to start from: NAME[@REVISION] on the hub, or a folder."
    )
    output_dir: str = setting("", "The run directory. A run that is there resumes.")
    data_dir: str = setting("", "Where the shards are. The trainer's default: <output_dir>/data.")
    tmp_dir: str = setting("", "Where problems keep downloads. Default: ~/.cache/t2t/downloads.")
    t2t_usr_dir: str = setting(
        "", "Your own problems, models and sets: a directory, or repo@version."
    )
    generate_data: bool = setting(False, "Generate the data first, unless it is up to date.")
    server_command: str = setting("", "The program that serves what the hparam `served` names.")
    server_is_rasr: bool = setting(False, "That program is RASR, and gets the flags that it needs.")
    server_timeout_secs: int = setting(600, "The longest wait for one of its answers.")
    stages: Any = ()

    @classmethod
    def create(cls, values: Mapping[str, Any]) -> "Experiment":
        """Checks names and types, and makes paths absolute."""
        fields = {field.name: field for field in dataclasses.fields(cls)}
        if isinstance(names := values.get("eval_metrics"), list | tuple):
            values = {**values, "eval_metrics": ",".join(map(str, names))}
        for name, value in values.items():
            if name not in fields:
                raise unknown_name("parameter of Experiment", name, fields)
            kind = fields[name].metadata.get("kind")
            if kind and value is not fields[name].default and not _fits(value, kind):
                wanted = _WORDS.get(kind, "a number, 0 or more")
                raise UserError(f"{name} must be {wanted}, but is {excerpt(value)}.")
        paths = {k: os.path.abspath(os.path.expanduser(values[k])) for k in _PATHS if values.get(k)}
        if values.get("t2t_usr_dir"):
            paths["t2t_usr_dir"] = usr_dir.absolute(values["t2t_usr_dir"])
        paths.setdefault("tmp_dir", default_tmp_dir())
        if "output_dir" in paths:
            paths.setdefault("data_dir", os.path.join(paths["output_dir"], "data"))
        return cls(**{**values, **paths})


def default_tmp_dir() -> str:
    """The user's own, since files there are trusted."""
    return str(storage.cache_dir() / "downloads")


def _fits(value: Any, kind: type) -> bool:
    fits = type(value) in ((int, float) if kind is float else (kind,))
    return fits and (kind is str or 0 <= value < 2**31)
