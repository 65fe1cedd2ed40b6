"""Puts new data in the place of old, so that a kill at any moment leaves one of them whole.

The new files are made in a scratch folder, and their manifest last. Then the old manifest goes.
From that moment on, whoever opens the data finishes the swap.
"""

import glob
import shutil
from pathlib import Path

from t2t import storage
from t2t.data_generators import schema
from t2t.data_generators.problem import SPLIT_NAMES

_STALE = "stale.json"


def scratch_folder(data_dir: Path, problem: str) -> Path:
    return data_dir / f".{problem}{storage.PARTIAL_SUFFIX}"


def shards_in(data_dir: Path, problem: str) -> list[Path]:
    patterns = (f"{glob.escape(problem)}-{name}-*-of-*" for name in SPLIT_NAMES.values())
    return [file for pattern in patterns for file in data_dir.glob(pattern)]


def start(path: Path, problem: str, manifest: dict, old_manifest: dict | None) -> None:
    """Replaces the data whose manifest is `path` by what the scratch folder holds."""
    scratch = scratch_folder(path.parent, problem)
    old = {file.name for file in shards_in(path.parent, problem)}
    old |= schema.vocabulary_files(old_manifest["features"]) if old_manifest else set()
    stale = old - {file.name for file in scratch.iterdir()}
    storage.write_json(scratch / _STALE, {"files": sorted(stale)})
    storage.write_json(scratch / path.name, manifest)
    path.unlink(missing_ok=True)
    finish(path, problem)


def is_under_way(path: Path, problem: str) -> bool:
    return not path.exists() and (scratch_folder(path.parent, problem) / path.name).exists()


def finish(path: Path, problem: str) -> None:
    """Each step can be done again."""
    data_dir, scratch = path.parent, scratch_folder(path.parent, problem)
    with storage.locked(data_dir / f".{problem}.swap.lock", "", wait=True):
        if not is_under_way(path, problem):
            return
        for name in storage.read_json(scratch / _STALE)["files"]:
            (data_dir / Path(name).name).unlink(missing_ok=True)
        for file in scratch.iterdir():
            if file.name not in (_STALE, path.name):
                file.replace(data_dir / file.name)
        (scratch / path.name).replace(path)
        shutil.rmtree(scratch, ignore_errors=True)
