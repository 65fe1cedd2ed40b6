"""Users' own texts and labels, with no Python."""

import collections
import logging
import unicodedata
from collections.abc import Iterator, Sequence

from t2t import registry
from t2t.data_generators.own_files.file_problems import PairFilesProblem
from t2t.data_generators.problem import Sample
from t2t.data_generators.text_problems import Samples, Text2ClassProblem
from t2t.errors import UserError, excerpt

_log = logging.getLogger(__name__)

_MOST_CLASSES = 100_000
# Where a typical class has this many rows, a class with one is more likely a mistake.
_COMMON = 5


@registry.register_problem("text2class_files")
class Text2ClassFiles(PairFilesProblem, Text2ClassProblem):
    """Your own texts and labels: two parallel files, or one TSV, CSV or JSON Lines file."""

    _holds = "labels"

    def _samples(self, paths: list[str]) -> Iterator[Sample]:
        for text, label in self._pairs(paths):
            # A row with no label is left out and counted, as one with no text is.
            has_label = bool(label.strip())
            yield {"inputs": text * has_label, "label": label.strip() if has_label else 0}

    def _labels(self, training_samples: Samples) -> Sequence[str]:
        """Those of the whole training file, with any rows that are held out for dev."""
        counts: collections.Counter[str] = collections.Counter()
        for sample in self._read("train"):
            counts.update([sample["label"]] if sample["label"] else [])
            if len(counts) > _MOST_CLASSES:
                break
        classes = self._classes(counts)
        most = min(_MOST_CLASSES, max(counts.total() // 2, 5))
        if not (
            2 <= len(counts) <= most
            or classes is getattr(self._inherited.get("targets"), "tokens", None)
        ):
            raise UserError(
                f"{self.train[-1]} has {len(counts):,} label(s) in {counts.total():,} rows: "
                f"{excerpt(list(counts)[:3])}. There must be from 2 to {_MOST_CLASSES:,}, with two "
                f"rows for each on average. If the label comes first, set {type(self).__name__}"
                ".columns to (1, 0)."
            )
        self._report(counts)
        return classes

    def _report(self, counts: collections.Counter[str]) -> None:
        """A header, a total or a misspelling becomes a class like any other, so name the doubts."""
        shown = [f"{excerpt(label, 30)} ({n:,})" for label, n in counts.most_common(20)]
        _log.info("%d classes: %s%s", len(counts), ", ".join(shown), ", ..." * (len(counts) > 20))
        alike = collections.defaultdict(list)
        for label in counts:
            alike[_likeness(label)].append(label)
        if doubts := [each for each in alike.values() if len(each) > 1]:
            _log.warning("These labels look alike, and are kept apart: %s.", excerpt(doubts, 200))
        single = [label for label, count in counts.items() if count == 1]
        if single and counts.total() - len(single) >= _COMMON * (len(counts) - len(single)) > 0:
            _log.warning(
                "These labels occur only once: %s. If one is a header, name it in %s.columns.",
                excerpt(single, 200),
                type(self).__name__,
            )


def _likeness(label: str) -> object:
    plain = unicodedata.normalize("NFKC", label).casefold().rstrip(".")
    try:
        return float(plain)
    except ValueError:
        return plain
