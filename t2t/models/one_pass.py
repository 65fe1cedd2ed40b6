"""What decoding gives, and how it reads the result of a model that needs no search."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from t2t.features import SCORED
from t2t.models.limits import Example
from t2t.models.model import Model
from t2t.search.options import DecodeOptions


class Output(NamedTuple):
    ids: list[int]  # With no prompt and no end of sentence.
    score: float
    text: str
    is_cut: bool  # It met the length limit before its end.
    end: tuple[int, ...] = ()  # The id that ended it, if one did.
    given: Any = None  # The example, after any cut.
    values: Any = None  # A vector, or a tagger's log-probabilities.
    notes: Any = None  # More keys for `predict`.
    sentences: Any = ()  # For a paragraph, the output for each.


def _vector(model: Model, vector: np.ndarray, example: Example, _: DecodeOptions) -> list[Output]:
    return [Output([], 0.0, " ".join(map(str, vector)), False, (), example, vector)]


def _tags(model: Model, log_probs: np.ndarray, example: Example, _: DecodeOptions) -> list[Output]:
    """Its ids are the tags of all tokens but the end, and its text has one for each word.

    Words past a cut are outside any span.
    """
    own, labels = log_probs[: len(example["inputs"]) - 1], model.vocabulary_of("targets")
    tags, first = own.argmax(1).tolist(), len(model.vocabulary_of("inputs").prefix_ids)
    marks = np.asarray(example.get(SCORED, [0] * first + [1] * (len(own) - first)))
    starts = np.flatnonzero(marks == 1)
    text = " ".join(labels.decode([tags[i]]) if i < len(tags) else "O" for i in starts)
    score = float(own[starts[starts < len(own)]].max(1).sum())
    return [Output(tags, score, text, False, (), example, own)]


def _estimate(
    model: Model, values: np.ndarray, example: Example, options: DecodeOptions
) -> list[Output]:
    """A number, or the labels with a probability of a half or more. A list has each label alone."""
    labels: Any = model.vocabulary_of("targets")
    if labels.task == "regression":
        notes = {"score": None, "value": labels.value(values[0])}
        return [Output([], 0.0, labels.decode(values), False, (), example, notes=notes)]
    if options.return_beams:
        scores = np.log(np.maximum(values, np.finfo(np.float32).tiny)).tolist()
        best = np.argsort(-values, kind="stable").tolist()
        best = best if "beam_size" in options.unset else best[: options.beam_size]
        return [Output([i], scores[i], labels.tokens[i], False, (), example) for i in best]
    score, is_on = float(np.log(np.maximum(values, 1 - values)).sum()), values >= 0.5
    probabilities = dict(zip(labels.tokens, values.tolist(), strict=True))
    chosen = [labels.tokens[index] for index in np.flatnonzero(is_on)]
    more = {"labels": chosen, "probabilities": probabilities}
    return [Output([], score, labels.decode(is_on), False, (), example, notes=more)]


# By the name of the model's method.
READERS: dict[str, Callable[..., list[Output]]] = {
    "embed": _vector,
    "tag": _tags,
    "estimate": _estimate,
}
