"""The folder that keeps traced graphs, and what XLA has compiled, for the next process."""

import contextlib
import hashlib
import os
from collections.abc import Iterator
from importlib import metadata
from pathlib import Path

from t2t import gpus, storage
from t2t.errors import UserError

MOST_BYTES = 2**32
_FLAG, _ENTRIES = "--tf_xla_persistent_cache_directory", "xla-*/*.pb"


def root() -> Path | None:
    named = os.environ.get("T2T_GRAPH_CACHE", str(storage.cache_dir() / "graphs"))
    return Path(named).expanduser().absolute() if named else None


def turn_on(processor: str) -> None:
    """Call it before TensorFlow is imported. XLA checks only that the program is the same."""
    flags, folder = os.environ.get("TF_XLA_FLAGS", ""), root()
    if not folder or (_FLAG in flags and str(folder) not in flags):
        return
    # A process that we started has our flag, and may have another GPU.
    flags = os.environ["TF_XLA_FLAGS"] = flags.partition(_FLAG)[0].strip()
    with contextlib.suppress(OSError, metadata.PackageNotFoundError):
        machine = processor, sorted(set(gpus.present())), getattr(gpus.driver(), "cuda", None)
        key = machine, metadata.version("tensorflow"), flags, os.environ.get("XLA_FLAGS")
        own = folder / f"xla-{hashlib.sha256(repr(key).encode()).hexdigest()[:16]}"
        own.mkdir(parents=True, exist_ok=True)
        if os.access(own, os.W_OK):
            os.environ["TF_XLA_FLAGS"] = f"{flags} {_FLAG}='{own}'"
            trim()


@contextlib.contextmanager
def mended() -> Iterator[None]:
    """XLA cannot get past an entry that was cut short, and does not say which it is."""
    import tensorflow as tf

    try:
        yield
    except (tf.errors.OutOfRangeError, tf.errors.DataLossError):
        if not (folder := root()) or not (entries := list(folder.glob(_ENTRIES))):
            raise
        for path in entries:
            path.unlink(missing_ok=True)
        raise UserError(f"The cache {folder} was damaged, and is now empty. Run again.") from None


def trim() -> None:
    """Removes the oldest files, past the limit."""
    folder, size = root(), 0
    files = [x for each in (_ENTRIES, "traced/*.pb") for x in folder.glob(each)] if folder else []
    for path in sorted(files, key=lambda x: x.stat().st_mtime, reverse=True):
        if (size := size + path.stat().st_size) > MOST_BYTES:
            path.unlink()
