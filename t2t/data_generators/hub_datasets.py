"""A split of a Hugging Face data set, written as JSON Lines for the readers of own files."""

import contextlib
import hashlib
import json
import os
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from t2t import logs, storage
from t2t.errors import UserError, excerpt, import_extra

_FORM = re.compile(r"hf:([^:]+)(?::([^:\[]+))?:([^:\[]+(?:\[.*\])?)")


class Source(NamedTuple):
    name: str  # Or an absolute folder.
    config: str | None
    split: str

    def __str__(self) -> str:
        return ":".join(filter(None, ("hf", *self)))

    def local_files(self) -> list[str]:
        """Those of its folder, if it has one, without the caches that the library leaves there."""
        files = Path(self.name).rglob("[!.]*") if os.path.isabs(self.name) else ()
        own = (x for x in files if "/." not in str(x).removeprefix(self.name) and x.is_file())
        return sorted(str(each) for each in own if not each.name.startswith("cache-"))


def parse(text: Any) -> Source | None:
    """None for anything but `hf:<name or folder>[:<config>]:<split>`. A folder wins."""
    if not (isinstance(text, str) and text.startswith("hf:")) or os.path.exists(text):
        return None
    if not (match := _FORM.fullmatch(text)):
        raise UserError(
            f"Write a data set as 'hf:<name or folder>[:<config>]:<split>', not {excerpt(text)}."
        )
    folder = os.path.abspath(os.path.expanduser(match[1]))
    is_local = os.path.isdir(folder) or match[1].startswith((".", "/", "~"))
    return Source(folder if is_local else match[1], match[2], match[3])


def fetch(source: Source, tmp_dir: Path) -> str:
    """Classes get their names. Columns of recordings, pictures and bytes are left out."""
    library = import_extra("datasets", "datasets")
    key = hashlib.sha256(str(source).encode()).hexdigest()[:12]
    path = tmp_dir / "datasets" / f"{Path(source.name).name}-{key}.jsonl"
    path.parent.mkdir(parents=True, exist_ok=True)
    try:
        data = _loaded(library, source)
        readers = {name: _reader(library, kind) for name, kind in data.features.items()}
        data = data.select_columns([name for name, x in readers.items() if x]).with_format(None)
    except Exception as error:  # The library and those below it have errors of many kinds.
        cause = " ".join(str(error).split())[:400] or type(error).__name__
        raise UserError(f"Cannot load {source}: {cause}") from None
    with storage.replacing(path) as file:
        for row in data:
            record = {name: readers[name](value) for name, value in row.items()}  # type: ignore[misc]
            file.write(json.dumps(record, default=str).encode() + b"\n")
    return str(path)


def _loaded(library: Any, source: Source) -> Any:
    folder = Path(source.name)
    if folder.is_absolute() and not folder.is_dir():
        raise ValueError("there is no such folder.")
    with contextlib.ExitStack() as stack:
        if not (logs.shows_progress() or library.are_progress_bars_disabled()):
            library.disable_progress_bars()
            stack.callback(library.enable_progress_bars)
        # The library would report each load to a counter of its makers, even of a local folder.
        counts = library.config.HF_UPDATE_DOWNLOAD_COUNTS
        stack.callback(setattr, library.config, "HF_UPDATE_DOWNLOAD_COUNTS", counts)
        library.config.HF_UPDATE_DOWNLOAD_COUNTS = False
        is_saved = any((folder / x).is_file() for x in ("state.json", "dataset_dict.json"))
        if not (folder.is_absolute() and is_saved):
            return library.load_dataset(source.name, source.config, split=source.split)
        data = library.load_from_disk(source.name)
    if source.config or (isinstance(data, dict) and source.split not in data):
        splits = ", ".join(data) if isinstance(data, dict) else "one"
        raise ValueError(f"a saved data set has no configs or slices, and these splits: {splits}.")
    return data[source.split] if isinstance(data, dict) else data


def _reader(library: Any, kind: Any) -> Callable[[Any], Any] | None:
    if isinstance(kind, library.ClassLabel):
        return lambda value: None if value is None or value < 0 else kind.names[value]
    if hasattr(kind, "feature") and (inner := _reader(library, kind.feature)):
        return lambda values: values and [inner(each) for each in values]
    is_media = hasattr(kind, "decode") or "binary" in str(getattr(kind, "dtype", ""))
    return None if is_media or hasattr(kind, "feature") else lambda value: value
