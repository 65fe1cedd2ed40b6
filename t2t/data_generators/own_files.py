"""Users' own text for translation, classification and language modelling, with no Python."""

import collections
import itertools
import logging
from collections.abc import Iterable, Iterator, Sequence

from t2t import registry
from t2t.data_generators import text_files
from t2t.data_generators.file_problems import FilesProblem, PairFilesProblem
from t2t.data_generators.problem import Sample
from t2t.data_generators.text_problems import Samples, Text2ClassProblem, Text2SelfProblem
from t2t.errors import UserError, choose, excerpt

_log = logging.getLogger(__name__)

_MOST_CLASSES = 100_000
# Running text is read in pieces of about this many characters, so that memory stays flat.
_PIECE = 2**20


@registry.register_problem("text2text_files")
class Text2TextFiles(PairFilesProblem):
    """Your own pairs: two parallel files, or one TSV, CSV or JSON Lines file."""

    tokenize: str = "13a"

    def bleu_tokenize(self) -> str:
        return self.tokenize

    def _samples(self, paths: list[str]) -> Iterator[Sample]:
        return ({"inputs": a.strip(), "targets": b.strip()} for a, b in self._pairs(paths))


@registry.register_problem("text2class_files")
class Text2ClassFiles(PairFilesProblem, Text2ClassProblem):
    """Your own texts and labels: two parallel files, or one TSV, CSV or JSON Lines file."""

    _targets_are_labels = True

    def _samples(self, paths: list[str]) -> Iterator[Sample]:
        for text, label in self._pairs(paths):
            # A row with no label is left out and counted, as one with no text is.
            has_label = bool(label.strip())
            yield {"inputs": text.strip() * has_label, "label": label.strip() if has_label else 0}

    def _labels(self, training_samples: Samples) -> Sequence[str]:
        """Those of the whole training file, with any rows that are held out for dev."""
        counts: collections.Counter[str] = collections.Counter()
        for sample in self._samples(self.train):
            counts.update([sample["label"]] if sample["label"] else [])
            if len(counts) > _MOST_CLASSES:
                break
        if not 2 <= len(counts) <= min(_MOST_CLASSES, max(counts.total() // 2, 5)):
            raise UserError(
                f"{self.train[-1]} has {len(counts):,} label(s) in {counts.total():,} rows: "
                f"{excerpt(list(counts)[:3])}. There must be from 2 to {_MOST_CLASSES:,}, with two "
                f"rows for each on average. If the label comes first, set {type(self).__name__}"
                ".columns to (1, 0)."
            )
        spellings = collections.defaultdict(list)
        for label in sorted(counts):
            spellings[label.casefold()].append(label)
        if alike := [each for each in spellings.values() if len(each) > 1]:
            _log.warning(
                "These labels differ only in case, and are kept apart: %s.", excerpt(alike)
            )
        return sorted(counts)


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

    def _samples(self, paths: list[str]) -> Iterator[Sample]:
        owner = type(self).__name__
        texts = choose(f"{owner}.unit", self.unit, _UNITS)
        for path in paths:
            lines = text_files.read_lines(path, self.encoding, f"{owner}.encoding")
            yield from ({"targets": text} for text in texts(lines))
