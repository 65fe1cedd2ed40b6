"""Lists what users can rely on, one fact a line. Run at a release, it prints that release's list:

python tests/promises/surface.py > tests/promises/released.txt
"""

import contextlib
import dataclasses
import importlib
import inspect
import io
import pkgutil
import re
from pathlib import Path

import t2t
from t2t import registry, runtime

DOCS = "".join(x.read_text("utf-8") for x in Path(t2t.__file__).parents[1].glob("docs/*.md"))
COMMANDS = "avg_all bleu datagen decoder eval exporter import launch ops server trainer"


def _arguments(name, function):
    """A fact for each argument, so that a new one at the end changes none."""
    for index, each in enumerate(inspect.signature(function).parameters.values()):
        place = index if each.kind is each.POSITIONAL_OR_KEYWORD else each.kind.name.lower()
        is_plain = isinstance(each.default, int | float | str | None)
        default = repr(each.default) if is_plain else "optional"
        yield f"argument {name} {each.name} {place} " + (
            "required" if each.default is each.empty and "var_" not in str(place) else default
        )


def _members(name, cls, everything):
    """Its constructor, and the members that a docstring or the docs tell of."""
    if not issubclass(cls, Exception):
        yield from _arguments(name, cls)
    for key in dir(cls):
        value = inspect.getattr_static(cls, key)
        function = getattr(value, "__func__", getattr(value, "fget", value))
        if not inspect.isfunction(function) or not registry.is_built_in(function):
            continue
        is_told = inspect.getdoc(getattr(cls, key)) or re.search(rf"[`.]{key}[`(]", DOCS)
        if key == "__call__" or (key[0] != "_" and (everything or is_told)):
            yield f"name {name}.{key}"
            yield from () if isinstance(value, property) else _arguments(f"{name}.{key}", function)


def public_modules():
    found = pkgutil.walk_packages(t2t.__path__, "t2t.")
    paths = ["t2t", *(each.name for each in found if ".compat" not in each.name)]
    return [each for each in map(importlib.import_module, paths) if hasattr(each, "__all__")]


def python_names(everything):
    for module in public_modules():
        for key in module.__all__:
            name, value = f"{module.__name__}.{key}", getattr(module, key)
            yield f"name {name}"
            if inspect.isclass(value):
                yield from _members(name, value, everything)
            elif inspect.isfunction(value):
                yield from _arguments(name, value)


def flags():
    for command in COMMANDS.split():
        with contextlib.redirect_stdout(io.StringIO()) as text:
            importlib.import_module(f"t2t.bin.t2t_{command}").main(["--help"])
        for flag in re.findall(r"^  (--\w+)", text.getvalue(), re.M):
            yield f"flag t2t-{command.replace('_', '-')} {flag}"


def settings(everything):
    from t2t.data_generators import problem
    from t2t.experiment import gin_files, growth
    from t2t.experiment.settings import Experiment
    from t2t.search.options import DecodeOptions

    importlib.import_module("t2t.compat.hparams_sets")
    for table in registry.PROBLEMS, registry.MODELS, registry.HPARAMS, registry.BOTTLENECKS:
        yield from (f"registered {table.kind} {name}" for name in table.entries())
    # A set is told by how it differs from the base model's, which keeps the list short.
    base = registry.hparams("transformer_base").values()
    for name in (k for k, x in registry.HPARAMS.entries().items() if registry.is_built_in(x)):
        for key, value in registry.hparams(name).values().items():
            if everything or name == "transformer_base" or base.get(key) != value:
                yield f"hparam {name} {key}={value!r}"
    yield from (f"decode_hparam {name}" for name in vars(DecodeOptions.create()))
    yield from (f"gin Experiment.{field.name}" for field in dataclasses.fields(Experiment))
    for key in inspect.signature(growth.LayerByLayer).parameters:
        yield f"gin LayerByLayer.{key}"
    for cls in registry.PROBLEMS.entries().values():
        options = problem._attributes(cls) | problem._arguments(cls)
        yield from (f"gin {cls.__name__}.{key}" for key in options)
    yield from (f"recipe {path.name}" for path in gin_files.RECIPES.glob("*.gin"))


def routes():
    """Only the docs list them. `test_server.py` asks a server for each that is recorded."""
    for method, path in re.findall(r"^\| `(GET|POST) (\S+)`", DOCS, re.M):
        yield f"route {method} {path}"


def facts(everything=False):
    runtime.import_tensorflow()
    return sorted({*python_names(everything), *flags(), *settings(everything), *routes()})


if __name__ == "__main__":
    print("\n".join(facts()))
