"""Metrics of labels, tags and numbers, and how a text holds several labels or a number."""

import collections
import contextlib
import json
import math
import re
import warnings
from collections.abc import Iterable, Sequence
from typing import Any

from t2t.errors import UserError, excerpt, import_extra
from t2t.registry import register_metric

Lines = Sequence[str]

_BETWEEN = re.compile(r"[,;|\n]")
_NUMBER = re.compile(r"[-+]?([0-9]+[.,]?[0-9]*|[.,][0-9]+)(e[-+]?[0-9]+)?", re.IGNORECASE)


def split_labels(text: str) -> list[str]:
    """Of a cell such as `a, b`, `a|b` or `['a', 'b']`. Only a JSON list may hold such marks."""
    if (text := text.strip()).startswith("[") and text.endswith("]"):
        with contextlib.suppress(ValueError, RecursionError):
            found = (x.strip() if isinstance(x, str) else json.dumps(x) for x in json.loads(text))
            return [each for each in found if each]
        return [each.strip("'\"") for each in split_labels(f" {text[1:-1]},")]
    return [each.strip() for each in _BETWEEN.split(text) if each.strip()]


def join_labels(labels: Sequence[str]) -> str:
    text = ", ".join(labels)
    return text if split_labels(text) == list(labels) else json.dumps(labels, ensure_ascii=False)


def list_among(labels: Iterable[str]) -> str | None:
    """A label that seems to be several, since each of its parts also occurs elsewhere."""
    parts = {label: set(split_labels(label)) for label in set(labels)}
    counts = collections.Counter(part for each in parts.values() for part in each)
    several = (k for k, x in parts.items() if len(x) > 1 and all(counts[part] > 1 for part in x))
    return min(several, default=None)


def number(text: str) -> float:
    """Its decimal mark is a point or a comma."""
    plain = text.strip().replace("\u2212", "-")
    if re.fullmatch(r"[-+]?[1-9][0-9]{0,2},[0-9]{3}", plain):
        raise UserError(f"The comma in {plain} may mark thousands or decimals. Write a point.")
    if not (_NUMBER.fullmatch(plain) and math.isfinite(value := float(plain.replace(",", ".")))):
        raise UserError(f"{excerpt(text)} is not a number.")
    return value


@register_metric(minimize=False)
def macro_f1(outputs: Lines, references: Lines, several: bool | None = None) -> float:
    """The mean of each class's F1, by scikit-learn."""
    sides: list[Any] = [[each.strip() for each in side] for side in (references, outputs)]
    if bool(list_among(sides[0])) if several is None else several:
        sides = [[split_labels(each) for each in side] for side in sides]
        binarizer = import_extra("sklearn.preprocessing", "metrics").MultiLabelBinarizer()
        sides = list(map(binarizer.fit([*sides[0], *sides[1]]).transform, sides))
    if not (width := getattr(sides[0], "shape", [2, 2])[1]):
        return 0.0
    average = "binary" if width == 1 else "macro"  # One column would be read as two classes.
    f1_score = import_extra("sklearn.metrics", "metrics").f1_score
    return float(f1_score(*sides, average=average, zero_division=0))


@register_metric(minimize=False)
def span_f1(outputs: Lines, references: Lines) -> float:
    """The F1 of whole spans, by seqeval. A line has a tag for each word."""
    true, found = ([line.split() for line in side] for side in (references, outputs))
    for line, (wanted, given) in enumerate(zip(true, found, strict=True), 1):
        if given and len(given) != len(wanted):
            raise UserError(f"Line {line} has {len(given)} tags, and its reference {len(wanted)}.")
        given += ["O"] * (len(wanted) - len(given))
        if odd := [tag for tag in wanted if not re.fullmatch("O|[BIES](-.+)?", tag)]:
            raise UserError(
                f"span_f1 needs tags such as B-PER, I-PER and O, not {excerpt(odd[0])}."
            )
    f1_score = import_extra("seqeval.metrics", "metrics").f1_score
    return float(f1_score(true, found, zero_division=0))


@register_metric(minimize=False)
def pearson(outputs: Lines, references: Lines) -> float:
    """The correlation of numbers, by SciPy. It is 0 where a side is constant."""
    return _correlation("pearsonr", outputs, references)


@register_metric(minimize=False)
def spearman(outputs: Lines, references: Lines) -> float:
    """The correlation of their ranks."""
    return _correlation("spearmanr", outputs, references)


def _correlation(name: str, outputs: Lines, references: Lines) -> float:
    function = getattr(import_extra("scipy.stats", "metrics"), name)
    pairs = [(number(a), number(b)) for a, b in zip(outputs, references, strict=True) if a.strip()]
    sides = list(zip(*pairs, strict=True))
    if not sides or min(len(set(each)) for each in sides) < 2:
        return 0.0
    with warnings.catch_warnings(action="ignore"):  # That a side is nearly constant.
        return float(function(*sides).statistic)


def by_class(outputs: Lines, references: Lines, several: bool) -> dict[str, Any]:
    """Each class's figures, and with one label a row, how often each was taken for each."""
    split = split_labels if several else lambda text: [text] * bool(text)
    right, given, wanted = (collections.Counter[str]() for _ in range(3))
    confusion = collections.defaultdict[str, collections.Counter](collections.Counter)
    for output, reference in zip(outputs, references, strict=True):
        found, true = set(split(output)), set(split(reference))
        right.update(found & true)
        given.update(found)
        wanted.update(true)
        confusion[reference].update(found)
    classes = {
        label: {
            "precision": right[label] / (given[label] or 1),
            "recall": right[label] / (wanted[label] or 1),
            "f1": 2 * right[label] / (given[label] + wanted[label]),
            "examples": wanted[label],
        }
        for label in sorted(given | wanted)
    }
    counts = {label: dict(sorted(row.items())) for label, row in sorted(confusion.items())}
    return {"classes": classes} | ({} if several else {"confusion": counts})
