"""Users' own text, with no Python."""

import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from t2t import registry
from t2t.data_generators import tables, text_files
from t2t.data_generators.problem import DatasetSplit, Sample
from t2t.data_generators.text_problems import Text2TextProblem
from t2t.errors import UserError, excerpt

Files = str | Sequence[str]

# With no dev files, every 50th training pair is held out, up to 2,000.
_HELD_OUT = range(1, 100_000, 50)
_SHARD_BYTES = 2**25


@registry.register_problem("text2text_files")
class Text2TextFiles(Text2TextProblem):
    """Your own pairs: two parallel files, or one TSV, CSV or JSON Lines file."""

    is_generate_per_split = True
    approx_vocab_size = 2**13
    encoding: str = "utf-8"
    columns: Sequence[Any] | None = None
    delimiter: str | None = None
    quoted: bool | None = None
    tokenize: str = "13a"

    _file_options = (*Text2TextProblem._file_options, "train", "dev", "test")

    def __init__(self, train: Files, dev: Files | None = None, test: Files | None = None) -> None:
        self.train = self._paths("train", train)
        self.dev = self._paths("dev", dev) if dev else None
        self.test = self._paths("test", test) if test else None

    def _paths(self, option: str, files: Any) -> list[str]:
        paths = list(files) if isinstance(files, list | tuple) else [files]
        if len(paths) not in (1, 2) or not all(isinstance(p, str | os.PathLike) for p in paths):
            raise UserError(
                f"{type(self).__name__}.{option} must be one table, as in 'pairs.tsv', or two "
                f"parallel files, as in ('a.en', 'a.de'), but is {excerpt(files)}."
            )
        return [os.fspath(path) for path in paths]

    @property
    def dataset_splits(self) -> Sequence[Mapping[str, Any]]:  # type: ignore[override]
        size = sum(Path(path).stat().st_size for path in self.train if Path(path).is_file())
        shards = {DatasetSplit.TRAIN: 1 + size // _SHARD_BYTES, DatasetSplit.EVAL: 1}
        shards |= {DatasetSplit.TEST: 1} if self.test else {}
        return [{"split": split, "shards": count} for split, count in shards.items()]

    def source_files(self, tmp_dir: str) -> Sequence[str]:
        return [*self.train, *(self.dev or []), *(self.test or [])]

    def bleu_tokenize(self) -> str:
        return self.tokenize

    def generate_samples(self, data_dir: str, tmp_dir: str, dataset_split: str) -> Iterator[Sample]:
        given = {DatasetSplit.EVAL: self.dev, DatasetSplit.TEST: self.test}.get(dataset_split)
        carves = not (given or self.dev)
        for index, (source, target) in enumerate(self._pairs(given or self.train)):
            if not carves or (index in _HELD_OUT) == (dataset_split == DatasetSplit.EVAL):
                yield {"inputs": source.strip(), "targets": target.strip()}

    def _pairs(self, paths: list[str]) -> Iterable[tuple[str, ...]]:
        owner = f"{type(self).__name__}."
        if len(paths) == 2:
            return text_files.read_parallel(tuple(paths), self.encoding, f"{owner}encoding")
        options = tables.TableOptions(
            self.columns, self.delimiter, self.quoted, self.encoding, owner
        )
        return tables.read_pairs(paths[0], options)
