"""Reads the hparam class_weights."""

import math
from collections.abc import Sequence
from typing import Any

from t2t.errors import UserError, excerpt, unknown_name
from t2t.features import Feature


def of(given: Sequence[str], targets: Feature) -> list[float]:
    """One for each label, or none if none is given. A label that is not named has 1."""
    if not given:
        return []
    if list(given) == ["balanced"]:
        return _balanced(targets)
    vocabulary: Any = targets.vocabulary
    weights = dict.fromkeys(vocabulary.tokens, 1.0)
    for item in given:
        label, has_label, text = item.rpartition(":")
        try:
            weight = float(text)
        except ValueError:
            weight = math.nan
        if not (has_label and 0 <= weight < math.inf):
            raise UserError(
                "class_weights is [balanced], or labels with numbers from 0 as in [spam:5,ham:1], "
                f"unlike {excerpt(item)}."
            )
        if (label := label.strip()) not in weights:
            raise unknown_name("label in class_weights", label, weights)
        weights[label] = weight
    return list(weights.values())


def _balanced(targets: Feature) -> list[float]:
    """All classes then weigh the same, or for several labels a row, each one's yes and no."""
    if not targets.counts:
        raise UserError("This data has no counts of its labels. Generate it in a new --data_dir.")
    if targets.task == "multi":
        *counts, rows = targets.counts
        return [(rows - count) / count if 0 < count < rows else 1.0 for count in counts]
    each = sum(targets.counts) / sum(map(bool, targets.counts))
    return [each / count if count else 1.0 for count in targets.counts]
