"""A run's copy of the user's code, which says what its weights were trained under.

The copy is never run unless the user names it. Each version has a folder, and each checkpoint
names its own.
"""

import ast
import hashlib
import logging
import os
import shutil
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from t2t import storage
from t2t._version import __version__
from t2t.experiment import usr_dir

_log = logging.getLogger(__name__)

_FOLDER = "code"
_OP_SOURCES = (".cc", ".cu", ".h")


def save(run: Path, directory: str) -> dict[str, str]:
    """Copies the modules that were imported, and ops' sources beside them.

    Returns what a checkpoint records of its makers.
    """
    made_by = {"t2t": __version__}
    if not (root := usr_dir.imported_folder(directory)):
        return made_by
    names = (str(vars(each).get("__file__") or "") for each in list(sys.modules.values()) if each)
    files = {Path(x) for x in names if x.startswith(f"{root}{os.sep}") and usr_dir.is_user_file(x)}
    beside = (file for folder in {x.parent for x in files} for file in folder.iterdir())
    files |= {file for file in beside if file.suffix in _OP_SOURCES}
    contents = {x.relative_to(root): x.read_bytes() for x in sorted(files) if x.is_file()}
    digest = hashlib.sha256(repr([(str(k), v) for k, v in contents.items()]).encode()).hexdigest()
    made_by["code"] = f"{_FOLDER}/{digest[:12]}/{root.name}"
    if not (run / made_by["code"]).exists():
        with storage.staged(run / made_by["code"]) as staged:
            for name, data in contents.items():
                (staged / name).parent.mkdir(parents=True, exist_ok=True)
                (staged / name).write_bytes(data)
    return made_by


def copy(run: Path, destination: Path) -> None:
    if (run / _FOLDER).is_dir():
        shutil.copytree(run / _FOLDER, destination / _FOLDER, symlinks=True)


def compare(run: Path, state: Mapping[str, Any], directory: Any) -> None:
    """Names what differs between the makers of a checkpoint and what is running now."""
    made_by = state.get("made_by", {})
    if made_by.get("t2t", __version__) != __version__:
        _log.info("The checkpoint is from t2t %s, and this is %s.", made_by["t2t"], __version__)
    if "code" not in made_by or not (root := usr_dir.imported_folder(directory)):
        return
    saved = run.joinpath(_FOLDER, *Path(made_by["code"]).parts[-2:])
    files = (x for x in sorted(saved.rglob("*")) if x.suffix in (".py", *_OP_SOURCES))
    names = [file.relative_to(saved) for file in files]
    if changed := [str(x) for x in names if _meaning(saved / x) != _meaning(root / x)]:
        _log.warning(
            f"Your code has changed since this checkpoint was trained, in {', '.join(changed)}, "
            f"and so may its results. For the code of that time, pass --t2t_usr_dir={saved}."
        )


def _meaning(path: Path) -> object:
    """In Python, comments and layout do not count."""
    try:
        return ast.dump(ast.parse(path.read_bytes())) if path.suffix == ".py" else path.read_bytes()
    except (OSError, SyntaxError, ValueError):
        return None
