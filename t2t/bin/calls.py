"""`t2t.train` and `t2t.evaluate`: keywords in, and the commands' own work done."""

import contextlib
import os
import random
import tempfile
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import gin
import numpy as np

from t2t import registry, runtime
from t2t.bin import t2t_eval, t2t_trainer
from t2t.bin.command import Command
from t2t.errors import Interrupted, UserError, excerpt, unknown_name
from t2t.experiment import usr_dir
from t2t.hparams import join_assignments

_SIGINT_STATUS = 130


def train(
    output_dir: Any, splits: Mapping[str, Any], options: Mapping[str, Any], flags: dict[str, Any]
) -> None:
    runtime.import_tensorflow()
    from t2t.experiment import given_rows, run_dir

    if flags.get("dry_run") or flags.get("registry_help"):
        raise UserError("dry_run and registry_help are for t2t-trainer, since they train nothing.")
    path, options = Path(output_dir).expanduser().absolute(), dict(options)
    splits = {name: each for name, each in splits.items() if each is not None}
    if flags.get("t2t_usr_dir"):
        usr_dir.import_usr_dir(flags["t2t_usr_dir"])
    run = run_dir.trained_run(path)
    if "train" in splits and not run:
        flags.setdefault("problem", "text2text_files")
    with _flags("t2t-trainer", t2t_trainer.add_flags, flags | {"output_dir": path}) as command:
        if splits or options:
            problem = t2t_trainer.configuration(command).problem_name
            for name, given in splits.items():
                files, needs = given_rows.as_files(given, problem, path / "given", name)
                options = ({} if needs == given_rows.USUAL else needs) | {name: files} | options
            owner = registry.PROBLEMS[problem].__name__
            bindings = [f"{owner}.{name} = {_literal(value)}" for name, value in options.items()]
            command.gin_param.extend(bindings)
            if not command.is_given("generate_data"):
                command.flags["generate_data"].parse(True)
        t2t_trainer.train(command)


def evaluate(output_dir: Any, data: Any, flags: dict[str, Any]) -> dict[str, Any]:
    with tempfile.TemporaryDirectory() as folder:
        if data is not None:
            runtime.import_tensorflow()
            from t2t.experiment import eval_files, given_rows, run_dir

            if "eval_file" in flags or output_dir is None:
                raise UserError("data needs a run, and takes the place of eval_file.")
            problem = eval_files.problem_for(run_dir.RunDir(output_dir))
            file, needs = given_rows.as_files(data, problem, Path(folder), "data")
            if not isinstance(file, str):
                raise UserError(f"data must be one table or examples, not {excerpt(data)}.")
            flags = needs | {"eval_file": file} | flags
        with _flags("t2t-eval", t2t_eval.add_flags, flags | {"output_dir": output_dir}) as command:
            return t2t_eval.evaluate(command)


@contextlib.contextmanager
def _flags(
    name: str, add_flags: Callable[[Command], None], values: Mapping[str, Any]
) -> Iterator[Command]:
    add_flags(command := Command(name, ""))
    arguments = []
    for key, value in values.items():
        if key not in command.flags and key != "verbosity":
            raise unknown_name("keyword", key, command.flags, f"They are the flags of {name}.")
        if isinstance(value, Mapping):
            value = join_assignments(value)
        elif isinstance(value, list | tuple) and key in ("eval_metrics", "columns"):
            value = ",".join(map(str, value))
        listed = value if isinstance(value, list | tuple) else [value]
        if listed[1:] and not isinstance(command.flags[key].value, list):
            raise UserError(f"{key} takes one value, not {excerpt(value)}.")
        arguments += [f"--{key}={each}" for each in listed if each is not None]
    command.parse(arguments)
    try:
        with _leaving_no_state(), command.logging():
            yield command
    except Interrupted as stop:  # The run is saved, and a notebook lives on.
        raise KeyboardInterrupt if stop.code == _SIGINT_STATUS else stop from None


@contextlib.contextmanager
def _leaving_no_state() -> Iterator[None]:
    """A job binds gin's names and seeds the global generators. The caller gets their own back."""
    bindings = {key: dict(each) for key, each in gin.config._CONFIG.items()}
    states, was_locked = (random.getstate(), np.random.get_state()), gin.config_is_locked()
    try:
        yield
    finally:
        gin.clear_config()
        gin.config._CONFIG.update(bindings)
        gin.config._set_config_is_locked(was_locked)
        random.setstate(states[0])
        np.random.set_state(states[1])


def _literal(value: Any) -> str:
    """As gin reads it."""

    def plain(x: Any) -> Any:
        if isinstance(x, Mapping):
            return {key: plain(each) for key, each in x.items()}
        if isinstance(x, list | tuple):
            return [plain(each) for each in x]
        return (
            os.fspath(x)
            if isinstance(x, os.PathLike)
            else x.item()
            if isinstance(x, np.generic)
            else x
        )

    return repr(plain(value))
