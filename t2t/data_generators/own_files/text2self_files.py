"""Users' own plain text for a language model, with no Python."""

import dataclasses
import functools
import itertools
from collections.abc import Iterable, Iterator
from pathlib import Path

from t2t import registry
from t2t.data_generators import tables, text_files
from t2t.data_generators.own_files.file_problems import FilesProblem
from t2t.data_generators.problem import DatasetSplit, Sample
from t2t.data_generators.tables.table_file import TableFile
from t2t.data_generators.text_problems import Samples, Text2SelfProblem
from t2t.errors import UserError, choose, excerpt
from t2t.features import Features

# Running text is read in pieces of about this many characters, so that memory stays flat.
_PIECE = 2**20
_DEV_SHARE = 50


def _by_line(lines: Iterable[str]) -> Iterator[str]:
    return (line.strip() for line in lines if line.strip())


def _by_paragraph(lines: Iterable[str]) -> Iterator[str]:
    for has_text, paragraph in itertools.groupby(lines, lambda line: bool(line.strip())):
        if has_text:
            yield from (piece.removesuffix("\n") for piece in _running(paragraph))


def _running(lines: Iterable[str]) -> Iterator[str]:
    piece, size = [], 0
    for line in lines:
        piece.append(f"{line}\n")
        if (size := size + len(line) + 1) >= _PIECE:
            yield "".join(piece)
            piece, size = [], 0
    if piece:
        yield "".join(piece)


_UNITS = {"line": _by_line, "paragraph": _by_paragraph, "file": _running}


@registry.register_problem("text2self_files")
class Text2SelfFiles(FilesProblem, Text2SelfProblem):
    """Your own text for a language model: one or more plain files.

    Attributes:
        unit: What one text is: a "line", a "paragraph" between blank lines, or a whole "file".
    """

    packed_length = 256
    unit: str = "line"

    def features(self, training_samples: Samples) -> Features:
        return self._answer_features() if self._has_chats else super().features(training_samples)

    @functools.cached_property
    def _has_chats(self) -> bool:
        paths = [*self.train, *self.dev, *self.test] if self._of_language_model() else []
        if len(kinds := {self._chats(path) is not None for path in paths}) > 1:
            raise UserError(f"Some of {excerpt(paths, 200)} hold chats, and some plain text.")
        return True in kinds

    def generate_samples(self, data_dir: str, tmp_dir: str, dataset_split: str) -> Iterator[Sample]:
        """A paragraph or file can be any size, so with no `dev` the end is held out."""
        is_by_row = self.unit == "line" or self._has_chats or bool(self._fetched)
        if self.dev or is_by_row or dataset_split == DatasetSplit.TEST:
            yield from super().generate_samples(data_dir, tmp_dir, dataset_split)
            return
        total = sum(len(sample["targets"]) for sample in self._read("train"))
        left = total - min(total // _DEV_SHARE, _PIECE)  # Characters of training text to come.
        for sample in self._read("train"):
            text, end = sample["targets"], max(left, 0)
            if 0 < end < len(text):  # The cut waits for the end of the line.
                is_whole = self.unit == "paragraph" and len(text) <= total // _DEV_SHARE
                end = len(text) if is_whole else text.find("\n", end - 1) + 1 or len(text)
            if part := text[:end] if dataset_split == DatasetSplit.TRAIN else text[end:]:
                yield {"targets": part}
            left -= len(text)

    def _samples(self, paths: list[str]) -> Iterator[Sample]:
        if self._has_chats and (chats := self._chats(paths[0])):
            return chats
        owner = type(self).__name__
        texts = choose(f"{owner}.unit", self.unit, _UNITS)
        if paths[0] in self._fetched:  # A row stands for a file.
            options = dataclasses.replace(self._table_options(), holds="labels")
            rows = tables.rows_of(TableFile(Path(paths[0]), options, [0]))
            return ({"targets": x} for row in rows for x in texts(row.cells[0].splitlines()))
        lines = text_files.read_lines(paths[0], self.encoding, f"{owner}.encoding")
        return ({"targets": text} for text in texts(lines))
