"""Gives the modules of a folder their own meaning for some absolute imports.

Each gets its own `__import__`. So the names also work inside its functions, long after it was
loaded, and no other module in the process sees them.
"""

import builtins
import dataclasses
import functools
import importlib
import importlib.machinery
import importlib.util
import sys
import types
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

# Maps a dotted name to what stands for that module, or to None if it is an ordinary one.
Aliases = Callable[[str], Any]


@dataclasses.dataclass(frozen=True)
class Names:
    """`own` maps a top-level name to the private name of the module that it means."""

    own: Mapping[str, str]
    aliases: Aliases = lambda name: None


_folders: dict[Path, Names] = {}


def give_names(folder: Path, names: Names) -> None:
    """For all modules in and below the folder that are imported from now on."""
    if not _folders:
        sys.path_hooks.insert(0, _finder)
    _folders[folder] = names
    for entry in [each for each in sys.path_importer_cache if _names_of(Path(each))]:
        del sys.path_importer_cache[entry]


def import_package(name: str, folder: Path) -> types.ModuleType:
    """Imports a folder as a package of this name, whether or not it has an `__init__.py`."""
    if name not in sys.modules:
        spec = importlib.machinery.ModuleSpec(name, None, is_package=True)
        if (init := folder / "__init__.py").is_file():
            loader = _Loader(name, str(init))
            spec = importlib.util.spec_from_file_location(name, init, loader=loader) or spec
        spec.submodule_search_locations = [str(folder)]
        sys.modules[name] = module = importlib.util.module_from_spec(spec)
        try:
            if isinstance(spec.loader, _Loader):
                spec.loader.exec_module(module)
        except BaseException:
            del sys.modules[name]
            raise
    return sys.modules[name]


def modules_in(folder: Path) -> set[str]:
    """What `import` would find if the folder were on the path."""
    files = {path.stem for path in folder.glob("*.py")}
    files |= {path.parent.name for path in folder.glob("*/*.py")}
    return {name for name in files if name.isidentifier() and name != "__init__"}


def _names_of(path: Path) -> Names | None:
    """Those of the nearest folder above. A virtual environment within it is not the user's code."""
    if "site-packages" in path.parts or path.is_relative_to(Path(__file__).parents[1]):
        return None
    return next((_folders[each] for each in (path, *path.parents) if each in _folders), None)


def _finder(entry: str) -> importlib.machinery.FileFinder:
    if _names_of(Path(entry)) is None or not Path(entry).is_dir():
        raise ImportError(entry)
    compiled = importlib.machinery.ExtensionFileLoader, importlib.machinery.EXTENSION_SUFFIXES
    return importlib.machinery.FileFinder(entry, compiled, (_Loader, [".py"]))


class _Loader(importlib.machinery.SourceFileLoader):
    def exec_module(self, module: types.ModuleType) -> None:
        if names := _names_of(Path(self.path).parent):
            own = {"__import__": functools.partial(_import, names)}
            vars(module)["__builtins__"] = vars(builtins) | own
        super().exec_module(module)


def _import(
    names: Names,
    name: str,
    globals: Any = None,
    locals: Any = None,
    fromlist: Sequence[str] | None = (),
    level: int = 0,
) -> Any:
    """`import a.b` wants `a`, and `from a.b import c` wants `a.b`."""
    top, dot, rest = name.partition(".")
    if not level and top in names.own:
        module = builtins.__import__(names.own[top] + dot + rest, fromlist=fromlist or ["__name__"])
        return module if fromlist else sys.modules[names.own[top]]
    if not level and (alias := names.aliases(name)) is not None:
        return alias if fromlist else names.aliases(top)
    return builtins.__import__(name, globals, locals, fromlist or (), level)
