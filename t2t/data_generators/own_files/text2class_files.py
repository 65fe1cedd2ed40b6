"""Users' own texts and labels, with no Python."""

import array
import collections
import contextlib
import logging
import math
import unicodedata
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any

from t2t import registry
from t2t.data_generators.labelled import label_feature
from t2t.data_generators.own_files.file_problems import PairFilesProblem
from t2t.data_generators.problem import Sample
from t2t.data_generators.text_problems import Samples, Text2ClassProblem
from t2t.data_generators.vocabularies.targets import LabelSets, Scale
from t2t.errors import UserError, excerpt, unknown_name
from t2t.features import Features, Vocabulary
from t2t.metrics import labels

_log = logging.getLogger(__name__)

_TASKS = ("single", "multi", "regression")
_MOST_CLASSES, _MOST_OF_SEVERAL = 100_000, 10_000
# Where a typical class has this many rows, a class with one is more likely a mistake.
_COMMON = 5


@registry.register_problem("text2class_files")
class Text2ClassFiles(PairFilesProblem, Text2ClassProblem):
    """Your own texts and labels: two parallel files, or one TSV, CSV or JSON Lines file.

    Attributes:
        task: A row has a "single" label, "multi"ple ones, or for "regression" a number. By default
            it is single, and labels that look like either of the others are refused.
    """

    task: str | None = None

    _holds = "labels"

    @classmethod
    def _usual_model(cls, options: Mapping[str, Any]) -> str:
        return "" if options.get("task", cls.task) in (None, "single") else "transformer_encoder"

    def features(self, training_samples: Samples) -> Features:
        if self.task in (None, "single"):
            return super().features(training_samples)
        if self.task not in _TASKS:
            raise unknown_name(f"{type(self).__name__}.task", self.task, _TASKS)
        targets = label_feature(self._label_sets() if self.task == "multi" else self._scale())
        return {"inputs": self._inputs(training_samples), "targets": targets}

    def eval_metrics(self) -> Sequence[str]:
        own = {"multi": ("accuracy", "macro_f1"), "regression": ("pearson", "spearman")}
        return own.get(self.task or "") or super().eval_metrics()

    def _samples(self, paths: list[str]) -> Iterator[Sample]:
        for text, label in self._pairs(paths):
            # A row with no label is left out and counted, as one with no text is.
            has_label = bool(label.strip()) or self.task == "multi"
            yield {"inputs": text if has_label else "", "label": label.strip() if has_label else 0}

    def _given_labels(self) -> Iterator[str]:
        return filter(None, (sample["label"] for sample in self._read("train")))

    def _scale(self) -> Vocabulary:
        try:
            values = array.array("d", map(labels.number, self._given_labels()))
        except UserError as error:
            raise UserError(f"A label of {self.train[-1]}: {error}") from None
        is_apart = len(values) > 5 and abs(values[-1]) > max(map(abs, values[:-1]))
        if is_apart and math.isclose(values[-1], math.fsum(values[:-1]), rel_tol=1e-6):
            raise UserError(
                f"The last label of {self.train[-1]} is the sum of all the others. If that row is "
                "a total, remove it. If it is an example, move it."
            )
        inherited = self._inherited.get("targets")
        return inherited if isinstance(inherited, Scale) else Scale.of(values)

    def _label_sets(self) -> Vocabulary:
        counts: collections.Counter[str] = collections.Counter()
        for label in self._given_labels():
            counts.update(set(labels.split_labels(label)))
            if len(counts) > _MOST_OF_SEVERAL:
                break
        if not 2 <= len(classes := self._classes(counts)) <= _MOST_OF_SEVERAL:
            raise UserError(
                f"{self.train[-1]} has the labels {excerpt(list(counts)[:3])}. With several a row, "
                f"there must be from 2 to {_MOST_OF_SEVERAL:,}."
            )
        self._report(counts)
        return LabelSets(classes)

    def _check_task(self, found: Collection[str]) -> None:
        """Labels that are numbers or lists would train as classes, and say nothing of it."""
        numbers: set[float] = set()
        with contextlib.suppress(UserError):
            numbers = set(map(labels.number, found))
        odd = [x for x in found if numbers and not labels.number(x).is_integer()]
        if odd and len(numbers) > 2:
            kind, task, example = "a number", "regression", min(odd)
        elif not numbers and (several := labels.list_among(found)):
            kind, task, example = "several labels", "multi", several
        else:
            return
        raise UserError(
            f"{self.train[-1]}: a label such as {excerpt(example)} may be {kind}, or a class. Set "
            f"{type(self).__name__}.task to {task!r}, or to 'single'."
        )

    def _labels(self, training_samples: Samples) -> Sequence[str]:
        """Those of the whole training file, with any rows that are held out for dev."""
        counts: collections.Counter[str] = collections.Counter()
        for label in self._given_labels():
            counts[label] += 1
            if len(counts) > _MOST_CLASSES:
                break
        classes = self._classes(counts)
        is_known = classes is getattr(self._inherited.get("targets"), "tokens", None)
        if self.task is None and not is_known:
            self._check_task(counts)
        most = min(_MOST_CLASSES, max(counts.total() // 2, 5))
        if not (2 <= len(counts) <= most or is_known):
            raise UserError(
                f"{self.train[-1]} has {len(counts):,} label(s) in {counts.total():,} rows: "
                f"{excerpt(list(counts)[:3])}. There must be from 2 to {_MOST_CLASSES:,}, with two "
                f"rows for each on average. If the label comes first, set {type(self).__name__}"
                ".columns to (1, 0). For numbers, set its task to 'regression'."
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
