"""Users' own images and videos, in a folder for each class, with no Python."""

import functools
import itertools
import math
import os
import re
import unicodedata
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from t2t import logs, registry
from t2t.data_generators import text_files
from t2t.data_generators.image_problems import Image2ClassProblem, Video2ClassProblem
from t2t.data_generators.media_files import media
from t2t.data_generators.problem import DatasetSplit, Sample
from t2t.data_generators.writing import held_out
from t2t.errors import UserError, excerpt, unknown_name

_log = logs.said_once(__name__)

_SHARD_BYTES = 2**26
# With no dev files, a tenth of the training files is held out, up to this many.
_DEV_SHARE, _MOST_HELD_OUT = 0.1, 5000
_CLUTTER = re.compile(r"\..*|__MACOSX|thumbs\.db|desktop\.ini", re.IGNORECASE)


class _FolderProblem(Image2ClassProblem):
    """Each split is a folder of class folders, or a list of `Class/file` paths under `root`."""

    is_generate_per_split = True
    root: str | None = None

    _folder_options = ("train", "dev", "test", "root")
    _suffixes: Sequence[str]
    _unreadable: Sequence[str] = ()  # Endings of examples that would be lost.

    def __init__(self, train: str, dev: str | None = None, test: str | None = None) -> None:
        given = {DatasetSplit.TRAIN: train, DatasetSplit.EVAL: dev, DatasetSplit.TEST: test}
        if not train or not all(isinstance(each, str) for each in given.values() if each):
            raise UserError(
                f"{type(self).__name__}.train, .dev and .test each name one folder or list, "
                f"unlike {excerpt([*given.values()], 200)}."
            )
        self._places = {split: Path(each) for split, each in given.items() if each}
        self._unread: list[str] = []

    @functools.cached_property
    def _given_files(self) -> dict[str, list[tuple[str, str]]]:
        """The paths and classes of each split that the user gave."""
        files = {}
        for split, place in self._places.items():
            if not place.exists():
                raise UserError(f"{place} does not exist.")
            files[split] = list(self._in_folder(place) if place.is_dir() else self._listed(place))
            if not files[split]:
                raise UserError(
                    f"{place} has no files like <class>/<name>{self._suffixes[0]}. Known endings: "
                    f"{', '.join(self._suffixes)}."
                )
        return files

    @functools.cached_property
    def _files(self) -> dict[str, list[tuple[str, str]]]:
        """The same for every split."""
        if DatasetSplit.EVAL in self._places:
            return self._given_files
        whole = self._given_files[DatasetSplit.TRAIN]
        places = [
            held_out.place_of_file(path)
            if (group := self._group(path)) == path
            else held_out.place_of(Path(group).name)
            for path, _ in whole
        ]
        rule = held_out.HeldOut(set(places), {DatasetSplit.EVAL: _DEV_SHARE}, _MOST_HELD_OUT)
        splits = list(itertools.starmap(rule.split_of, enumerate(places)))
        return self._given_files | {
            split: [file for file, its in zip(whole, splits, strict=True) if its == split]
            for split in (DatasetSplit.TRAIN, DatasetSplit.EVAL)
        }

    def _group(self, path: str) -> str:
        """Files of one group are too alike to be on both sides of a split."""
        return path

    def _in_folder(self, place: Path) -> Iterator[tuple[str, str]]:
        ignored, seen = [], set()
        for folder, subfolders, names in os.walk(place, onerror=_raise, followlinks=True):
            if (real := os.path.realpath(folder)) in seen:
                raise UserError(f"{folder} is a second way to {real}. Remove the link.")
            seen.add(real)
            subfolders[:] = sorted(each for each in subfolders if not _CLUTTER.fullmatch(each))
            for name in sorted(each for each in names if not _CLUTTER.fullmatch(each)):
                path = Path(folder, name)
                if path.parent != place and path.suffix.lower() in self._suffixes:
                    yield str(path), _label(path.relative_to(place).parts[0])
                else:
                    ignored.append(str(path.relative_to(place)))
                    if path.parent != place and path.suffix.lower() in self._unreadable:
                        self._unread.append(str(path))
        if ignored:
            message = "%s: ignoring %d file(s) outside a class folder or with other endings: %s."
            _log.warning(message, place, len(ignored), excerpt(ignored, 200))

    def _listed(self, place: Path) -> Iterator[tuple[str, str]]:
        for number, line in enumerate(text_files.read_lines(place), 1):
            # UCF-101's training lists give the class again, as a number.
            if text := re.sub(r"\s+[0-9]+$", "", line.strip()):
                path = Path(media.typed_path(text, self.root or place.parent))
                if not re.search(r"[/\\]", text):
                    raise UserError(f"{place}, line {number}: {excerpt(line)} is not Class/file.")
                yield str(path), _label(path.parent.name)

    @property
    def dataset_splits(self) -> Sequence[Mapping[str, Any]]:  # type: ignore[override]
        each = math.prod(self._sizes().values())
        return [
            {"split": split, "shards": 1 + min(len(files) * each // _SHARD_BYTES, len(files))}
            for split, files in self._files.items()
        ]

    def class_labels(self, data_dir: str | None = None) -> Sequence[str]:
        known = self._classes(label for _, label in self._given_files[DatasetSplit.TRAIN])
        for split, place in self._places.items():
            for label in sorted({label for _, label in self._given_files[split]} - set(known)):
                raise unknown_name(f"class in {place}", label, known, "Training has none of it.")
        return known

    def source_files(self, tmp_dir: str) -> Sequence[Path]:
        return [place for place in self._places.values() if place.is_file()]

    def _media_files(self) -> Iterator[str]:
        """Format 1 fixes the order: with no dev files, each tenth training group comes last."""
        paths = [path for files in self._given_files.values() for path, _ in files]
        if DatasetSplit.EVAL in self._places:
            return iter(paths)
        count = len(self._given_files[DatasetSplit.TRAIN])
        groups, step = list(dict.fromkeys(map(self._group, paths[:count]))), max(10, count // 5000)
        last = set(groups[step // 2 :: step])
        ranked = sorted(enumerate(paths), key=lambda x: x[0] < count and self._group(x[1]) in last)
        return (path for _, path in ranked)

    def generate_samples(self, data_dir: str, tmp_dir: str, dataset_split: str) -> Iterator[Sample]:
        files = self._files[dataset_split]
        if self._unread and not self.skip_bad_files:
            raise UserError(
                f"{len(self._unread):,} file(s) are of a kind that cannot be read, such as "
                f"{self._unread[0]}. Convert them, or set {type(self).__name__}.skip_bad_files."
            )
        return ({"inputs": path, "label": label} for path, label in files)


def _label(folder: str) -> str:
    """macOS stores accents apart from their letters, and a name need not be UTF-8."""
    text = folder.encode(errors="surrogateescape").decode(errors="backslashreplace")
    return unicodedata.normalize("NFC", text)


def _raise(error: OSError) -> None:
    raise error


@registry.register_problem("image_files")
class ImageFiles(_FolderProblem):
    """Your own images, in a folder for each class."""

    _suffixes = (
        *(".jpg", ".jpeg", ".jfif", ".png", ".bmp", ".gif", ".tif", ".tiff", ".webp"),
        *(".ppm", ".pgm", ".npy"),
    )
    _unreadable = (".heic", ".heif", ".avif", ".jxl", ".jp2", ".svg", ".dcm")


@registry.register_problem("video_files")
class VideoFiles(_FolderProblem, Video2ClassProblem):
    """Your own videos, in a folder for each class, as UCF-101 has them."""

    _suffixes = (
        *(".avi", ".mp4", ".m4v", ".mov", ".mkv", ".webm", ".mpg", ".mpeg", ".ts", ".flv"),
        *(".ogv", ".wmv", ".gif", ".npy"),
    )

    def _group(self, path: str) -> str:
        """In UCF-101, v_Class_g01_c01 and v_Class_g01_c02 are cut from one video."""
        return re.sub(r"(_g[0-9]+)_c[0-9]+\.\w+$", r"\1", path)
