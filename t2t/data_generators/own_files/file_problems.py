"""What the problems on users' own files share."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from t2t.data_generators import hub_datasets, tables, text_files
from t2t.data_generators.own_files import file_lists
from t2t.data_generators.problem import SPLIT_NAMES, DatasetSplit, Problem, Sample
from t2t.data_generators.tables import chat_lines
from t2t.data_generators.tables.table_file import TableFile, TableOptions
from t2t.data_generators.text_problems import Text2TextProblem
from t2t.data_generators.writing.held_out import HeldOut
from t2t.errors import UserError

Files = str | Sequence[str | Sequence[str]]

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
    _reading_options = (
        "encoding",
        "columns",
        "delimiter",
        "quoted",
        "input_template",
        *Text2TextProblem._reading_options,
    )
    _shard_bytes = 2**25
    _takes_pairs = False

    def __init__(self, train: Files, dev: Files | None = None, test: Files | None = None) -> None:
        given = {"train": train, "dev": dev, "test": test}
        self._entries = {
            name: file_lists.entries(f"{type(self).__name__}.{name}", files, self._takes_pairs)
            for name, files in given.items()
            if files or name == "train"
        }
        self._fetched: dict[str, hub_datasets.Source] = {}  # By the file that holds it.
        self._owner = f"{type(self).__name__}."  # What errors put before an option's name.
        self._list_files()

    def _list_files(self) -> None:
        self.train, self.dev, self.test = (
            [path for entry in self._entries.get(name, []) for side in entry for path in side]
            for name in ("train", "dev", "test")
        )

    def _begin(self, data_dir: Path, tmp_dir: Path) -> None:
        """A data set of the hub becomes a file."""
        for side in (x for each in self._entries.values() for entry in each for x in entry):
            if source := hub_datasets.parse(side[0]):
                side[0] = hub_datasets.fetch(source, tmp_dir)
                self._fetched[side[0]] = source
        self._list_files()

    def _samples(self, paths: list[str]) -> Iterable[Sample]:
        """Those of one file, or of two parallel ones."""
        raise NotImplementedError

    def _table_options(self) -> TableOptions:
        return TableOptions(None, None, None, self.encoding, self._owner)

    def _chats(self, path: str) -> Iterator[Sample] | None:
        """A file's chats, if it has those. What the others say decides where one is held out."""
        if not chat_lines.has_chats(table := TableFile(Path(path), self._table_options())):
            return None
        if not self._of_language_model():
            raise UserError(
                f"{path} holds chats, which only a pretrained language model trains on. Pass one "
                "as --pretrained."
            )
        return (
            {"inputs": [x["content"] for x in chat if x["role"] != "assistant"], "messages": chat}
            for chat in chat_lines.read_chats(table)
        )

    def _groups(self, option: str) -> list[list[str]]:
        return [[path] for path in getattr(self, option)]

    def _read(self, option: str) -> Iterator[Sample]:
        """The samples in the files of "train", "dev" or "test"."""
        return (sample for paths in self._groups(option) for sample in self._samples(paths))

    @property
    def dataset_splits(self) -> Sequence[Mapping[str, Any]]:  # type: ignore[override]
        size = sum(Path(path).stat().st_size for path in self.train if Path(path).is_file())
        count = min(1 + size // self._shard_bytes, _MOST_SHARDS)
        shards = {DatasetSplit.TRAIN: count, DatasetSplit.EVAL: 1}
        shards |= {DatasetSplit.TEST: 1} if self.test else {}
        return [{"split": split, "shards": count} for split, count in shards.items()]

    def source_files(self, tmp_dir: str) -> Sequence[str]:
        local = (path for each in self._fetched.values() for path in each.local_files())
        return [*self.train, *self.dev, *self.test, *local]

    def generate_samples(self, data_dir: str, tmp_dir: str, dataset_split: str) -> Iterator[Sample]:
        if self.dev or dataset_split == DatasetSplit.TEST:
            yield from self._read(SPLIT_NAMES[dataset_split])
        else:
            yield from outside_dev(self, lambda: self._read("train"), dataset_split)


class PairFilesProblem(FilesProblem):
    """Each split is tables, or pairs of parallel files."""

    columns: Sequence[Any] | None = None
    delimiter: str | None = None
    quoted: bool | None = None
    input_template: str = ""

    _takes_pairs = True
    _holds = "texts"

    def _table_options(self) -> TableOptions:
        is_one = self.input_template and isinstance(self.columns, str)
        columns: Any = [self.columns] if is_one else self.columns
        form = self.delimiter, self.quoted, self.encoding
        return TableOptions(columns, *form, self._owner, self._holds, self.input_template)

    def _groups(self, option: str) -> list[list[str]]:
        entries = self._entries.get(option, [])
        # Two names are a pair, unless the files are tables.
        if [len(entry) for entry in entries] == [1, 1]:
            firsts = (TableFile(Path(entry[0][0]), self._table_options()) for entry in entries)
            if not all(map(tables.looks_like_table, firsts)):
                entries = [entries[0] + entries[1]]
        return [
            group
            for entry in entries
            for group in (file_lists.pairs(*entry) if entry[1:] else ([x] for x in entry[0]))
        ]

    def _pairs(self, paths: list[str]) -> Iterable[tuple[Any, ...]]:
        """A side that is blank is empty."""
        options = self._table_options()
        if paths[1:]:
            if options.template:
                raise UserError(f"{options.owner}input_template is for tables, unlike {paths[0]}.")
            rows = text_files.read_parallel(tuple(paths), self.encoding, f"{options.owner}encoding")
            return (tuple(map(str.strip, row)) for row in rows)
        rows = tables.read_pairs(paths[0], options)
        return (tuple("".join(x).strip() and x for x in row) for row in rows)
