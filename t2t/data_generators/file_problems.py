"""What the problems on users' own files share."""

import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from t2t.data_generators import tables, text_files
from t2t.data_generators.held_out import HeldOut
from t2t.data_generators.problem import DatasetSplit, Problem, Sample
from t2t.data_generators.text_problems import Text2TextProblem
from t2t.errors import UserError, excerpt

Files = str | Sequence[str]

# With no dev files, a fiftieth of the training inputs is held out, up to this many.
_DEV_SHARE, _MOST_HELD_OUT = 0.02, 2000
_MOST_SHARDS = 1024


def outside_dev(
    problem: Problem, samples: Callable[[], Iterable[Sample]], split: str
) -> Iterator[Sample]:
    """What a split gets of the training samples, where dev has no source of its own."""
    if "_held_out" not in vars(problem):
        places, shares = map(problem._place, samples()), {DatasetSplit.EVAL: _DEV_SHARE}
        vars(problem)["_held_out"] = HeldOut(places, shares, _MOST_HELD_OUT)
    split_of = vars(problem)["_held_out"].split_of
    return (x for row, x in enumerate(samples()) if split_of(row, problem._place(x)) == split)


class FilesProblem(Text2TextProblem):
    """Takes the files of each split. A subclass writes `_samples`."""

    is_generate_per_split = True
    approx_vocab_size = 2**13
    encoding: str = "utf-8"

    _file_options = (*Text2TextProblem._file_options, "train", "dev", "test")
    _reading_options = ("encoding", "columns", "delimiter", "quoted")
    _shard_bytes = 2**25
    _most_files = 2**20
    _files_wanted = "a file, as in 'a.txt', or a list of files"

    def __init__(self, train: Files, dev: Files | None = None, test: Files | None = None) -> None:
        self.train = self._paths("train", train)
        self.dev = self._paths("dev", dev) if dev else None
        self.test = self._paths("test", test) if test else None

    def _samples(self, paths: list[str]) -> Iterable[Sample]:
        raise NotImplementedError

    def _paths(self, option: str, files: Any) -> list[str]:
        paths = list(files) if isinstance(files, list | tuple) else [files]
        are_paths = all(isinstance(path, str | os.PathLike) for path in paths)
        if not (are_paths and 1 <= len(paths) <= self._most_files):
            raise UserError(
                f"{type(self).__name__}.{option} must be {self._files_wanted}, but is "
                f"{excerpt(files)}."
            )
        return [os.fspath(path) for path in paths]

    @property
    def dataset_splits(self) -> Sequence[Mapping[str, Any]]:  # type: ignore[override]
        size = sum(Path(path).stat().st_size for path in self.train if Path(path).is_file())
        count = min(1 + size // self._shard_bytes, _MOST_SHARDS)
        shards = {DatasetSplit.TRAIN: count, DatasetSplit.EVAL: 1}
        shards |= {DatasetSplit.TEST: 1} if self.test else {}
        return [{"split": split, "shards": count} for split, count in shards.items()]

    def source_files(self, tmp_dir: str) -> Sequence[str]:
        return [*self.train, *(self.dev or []), *(self.test or [])]

    def generate_samples(self, data_dir: str, tmp_dir: str, dataset_split: str) -> Iterator[Sample]:
        given = {DatasetSplit.EVAL: self.dev, DatasetSplit.TEST: self.test}.get(dataset_split)
        if given or self.dev:
            yield from self._samples(given or self.train)
        else:
            yield from outside_dev(self, lambda: self._samples(self.train), dataset_split)


class PairFilesProblem(FilesProblem):
    """Each split is one table, or two parallel files."""

    columns: Sequence[Any] | None = None
    delimiter: str | None = None
    quoted: bool | None = None

    _most_files = 2
    _files_wanted = "one table, as in 'pairs.tsv', or two parallel files, as in ('a.en', 'a.de')"
    _holds = "texts"

    def _pairs(self, paths: list[str]) -> Iterable[tuple[str, ...]]:
        owner = f"{type(self).__name__}."
        if len(paths) == 2:
            return text_files.read_parallel(tuple(paths), self.encoding, f"{owner}encoding")
        options = tables.TableOptions(
            self.columns,
            self.delimiter,
            self.quoted,
            self.encoding,
            owner,
            self._holds,
        )
        return tables.read_pairs(paths[0], options)
