"""A run's `config.gin`, read as data: nothing that it names is imported or called."""

import dataclasses
import os
from pathlib import Path
from typing import Any

from gin import config_parser

from t2t import registry, storage
from t2t.experiment import gin_files
from t2t.experiment.gin_files import Reference, Source

FILE = "config.gin"
_OF_FORMAT_1 = {"worker_gpu", "logical_cpus", "watchdog_secs", "server_is_rasr", "warm_start_mode"}


@dataclasses.dataclass(frozen=True)
class SavedSettings:
    """Paths that lay in the run's directory lie where that is now.

    Attributes:
        values: The bindings to plain data, by the name of their configurable and then their own.
        rest: The other bindings, such as those of hooks and stages.
        imports: Its import statements.
        moved: The settings that differ from the file's text.
    """

    values: dict[str, dict[str, Any]]
    rest: Source
    imports: list[str]
    moved: dict[str, Any]

    @property
    def experiment(self) -> dict[str, Any]:
        return self.values.get("Experiment", {}) | self.moved

    @classmethod
    def read(cls, run: Path) -> "SavedSettings":
        source = gin_files.source_of(run / FILE) if (run / FILE).exists() else Source(FILE, "")
        source = migrated(source)
        values: dict[str, dict[str, Any]] = {}
        problems = {each.__name__: each for each in registry.PROBLEMS.entries().values()}
        rest = []
        for index, each in enumerate(source.statements):
            if not isinstance(each, config_parser.BindingStatement):
                continue
            name = each.selector.rpartition(".")[2]
            if name in ("Experiment", "hparams", *problems) and _is_plain(each.value):
                values.setdefault(name, {})[each.arg_name] = each.value
            elif name == "Experiment":  # A macro must not bring in a command.
                rest += [index] * (each.arg_name in ("hooks", "stages"))
            elif name not in problems or problems[name]._remembers_options:
                rest.append(index)
        moved = _moved(Path(os.path.abspath(run)), values.get("Experiment", {}))
        return cls(values, source.only(rest), imports_of(source), moved)


def migrated(source: Source) -> Source:
    """Format 1 wrote `worker_gpu = 1` where nobody had asked for a GPU.

    A copy of its file is known by having every setting of that time, and no later one.
    """
    statements = dict(enumerate(source.statements))
    own = {
        each.arg_name: index
        for index, each in statements.items()
        if getattr(each, "selector", "").rpartition(".")[2] == "Experiment"
    }
    is_old = own.keys() >= _OF_FORMAT_1 and "pretrained" not in own
    if is_old and statements[own["worker_gpu"]].value == 1:
        return source.only(statements.keys() - {own["worker_gpu"]})
    return source


def run_of(source: Source) -> Path | None:
    """The run that a source is the saved settings of, if any."""
    path = Path(source.name)
    return path.parent if path.name == FILE and path.with_name("run.json").is_file() else None


def imports_of(source: Source) -> list[str]:
    return [x.format() for x in source.statements if isinstance(x, config_parser.ImportStatement)]


def _is_plain(value: Any) -> bool:
    if isinstance(value, dict):
        return _is_plain([*value.items()])
    is_nested = isinstance(value, list | tuple)
    return not isinstance(value, Reference) and (not is_nested or all(map(_is_plain, value)))


def _moved(run: Path, settings: dict[str, Any]) -> dict[str, Any]:
    moved = {"output_dir": str(run)}
    data_dir = str(storage.read_json(run / "run.json").get("data_dir", "data"))
    if data_dir != "data" and not os.path.isabs(data_dir):
        moved["data_dir"] = str(run / data_dir)
    if not settings.get("warm_start_from"):
        moved["warm_start_mode"] = "auto"  # Whatever it says was a default, and not a choice.
    elif "train_steps" not in settings:  # An imported run, whose file fine-tunes the run itself.
        moved["warm_start_from"] = str(run)
    return moved
