"""Imports a user's directory of problems, models and hparam sets."""

import hashlib
import importlib
import importlib.machinery
import importlib.util
import os
import re
import sys
from pathlib import Path

from t2t import runtime
from t2t.errors import UserError

_loaded: set[Path] = set()


def import_usr_dir(directory: str | os.PathLike[str]) -> None:
    """Imports the directory as a package, once, under a private name and its own if that is free.

    If `__init__.py` is missing or imports nothing, each file in it that registers something, or
    makes something configurable, is imported.
    """
    path = Path(directory).expanduser().resolve()
    if not path.is_dir():
        raise UserError(f"--t2t_usr_dir={directory} is not a directory.")
    if path in _loaded:
        return
    if not any(path.glob("*.py")):
        raise UserError(f"--t2t_usr_dir={directory} holds no Python file.")
    runtime.import_tensorflow()
    _loaded.add(path)
    private = f"_t2t_usr_{hashlib.sha256(os.fsencode(path)).hexdigest()[:12]}"
    # Its modules live under one name only. Under two, each would run and register twice.
    name = path.name if _is_own_name(path) else private
    init = path / "__init__.py"
    if name not in sys.modules:
        spec = importlib.machinery.ModuleSpec(name, None, is_package=True)
        if init.is_file():
            spec = importlib.util.spec_from_file_location(name, init) or spec
        spec.submodule_search_locations = [str(path)]
        sys.modules[name] = importlib.util.module_from_spec(spec)
        if spec.loader:
            spec.loader.exec_module(sys.modules[name])
    sys.modules[private] = sys.modules[name]
    if not (init.is_file() and re.search(rb"^\s*(from|import) ", init.read_bytes(), re.MULTILINE)):
        for file in sorted(path.glob("[!_.]*.py")):
            if re.search(rb"register_(problem|model|hparams)|gin\.configurable", file.read_bytes()):
                importlib.import_module(f"{name}.{file.stem}")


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
    return not is_library and any(path.is_relative_to(directory) for directory in _loaded)
