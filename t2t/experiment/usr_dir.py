"""Imports a user's directory of problems, models and hparam sets."""

import hashlib
import importlib
import importlib.util
import os
import re
import sys
from pathlib import Path

from t2t import runtime
from t2t.errors import UserError
from t2t.experiment import pinned, private_imports

# For a package that is gone, the module whose `resolve` stands in for it. `t2t` sets these.
stand_ins: dict[str, str] = {}

_REGISTERS = re.compile(rb"register_(problem|model|hparams|ranged|metric)|gin\.configurable")

_loaded: set[Path] = set()
# The folder that each name, made absolute, was imported from.
_folders: dict[str, Path] = {}


def absolute(directory: str) -> str:
    """The same directory or repository, from any working directory."""
    pin = pinned.Pin.parse(directory)
    return str(pin) if pin else os.path.abspath(os.path.expanduser(directory))


def import_usr_dir(directory: str | os.PathLike[str]) -> None:
    """Imports the directory as a package, once, under a private name and its own if that is free.

    If `__init__.py` is missing or imports nothing, each file in it that registers something, or
    makes something configurable, is imported.
    """
    pin = pinned.Pin.parse(os.fspath(directory))
    path = (pin.folder() if pin else Path(directory)).expanduser().resolve()
    if not path.is_dir():
        raise UserError(f"--t2t_usr_dir={directory} is not a directory.")
    _folders[absolute(os.fspath(directory))] = path
    if path in _loaded:
        return
    if not any(path.glob("*.py")):
        raise UserError(f"--t2t_usr_dir={directory} holds no Python file.")
    runtime.import_tensorflow()
    _loaded.add(path)
    private = f"_t2t_usr_{hashlib.sha256(os.fsencode(path)).hexdigest()[:12]}"
    # Its modules live under one name only. Under two, each would run and register twice.
    name = path.name if _is_own_name(path) else private
    aliases = _aliases(path)
    if aliases or pin:
        siblings = (each for each in private_imports.modules_in(path) if not _exists(each))
        own = {each: f"{name}.{each}" for each in siblings}
        own |= {path.name: name} if aliases or path.name != "t2t" else {}
        private_imports.give_names(path, private_imports.Names(own, aliases or (lambda _: None)))
    sys.modules[private] = private_imports.import_package(name, path)
    init = path / "__init__.py"
    imports = rb"^\s*(from (?!__future__)|import )"
    if not (init.is_file() and re.search(imports, init.read_bytes(), re.MULTILINE)):
        for file in sorted(path.glob("[!_.]*.py")):
            if _REGISTERS.search(file.read_bytes()):
                importlib.import_module(f"{name}.{file.stem}")


def imported_folder(directory: str | os.PathLike[str]) -> Path | None:
    """Where a user directory lies, if this process has imported it."""
    return _folders.get(absolute(os.fspath(directory))) if directory else None


def _aliases(path: Path) -> private_imports.Aliases | None:
    """Only for a directory that imports a package that is gone."""
    files = [*path.glob("*.py"), *path.glob("*/*.py"), *path.glob("*/*/*.py")]
    for package, stand_in in stand_ins.items():
        statement = re.compile(rb"(^|\xbf)\s*(from|import)\s+%b\b" % package.encode(), re.MULTILINE)
        if any(file.is_file() and statement.search(file.read_bytes()) for file in files):
            return importlib.import_module(stand_in).resolve
    return None


def _exists(module: str) -> bool:
    return module in sys.modules or module in stand_ins or bool(importlib.util.find_spec(module))


def _is_own_name(path: Path) -> bool:
    """Whether `import <the directory's name>` would find nothing, or this very directory."""
    if not path.name.isidentifier():
        return False
    if path.name in sys.modules:
        places = getattr(sys.modules[path.name], "__path__", None)
    elif spec := importlib.util.find_spec(path.name):
        places = spec.submodule_search_locations
    else:
        return True
    return any(Path(place).resolve() == path for place in places or [])


def is_user_file(filename: str) -> bool:
    """A user directory may hold a virtual environment, and t2t itself within that."""
    path = Path(filename)
    is_library = "site-packages" in path.parts or path.is_relative_to(Path(__file__).parents[1])
    folders = *_loaded, *pinned.imported
    return not is_library and any(path.is_relative_to(folder) for folder in folders)
