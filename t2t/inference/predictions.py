"""What `predict` says of one input, beside its best output."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from t2t.data_generators.vocabularies.words import Word
from t2t.inference.input_reader import Input, InputReader
from t2t.models.abilities import ScoresTokens
from t2t.models.decoding import Decoding, Output
from t2t.models.model import is_classifier, is_headless, is_tagger
from t2t.search.options import DecodeOptions


def described(
    decoding: Decoding,
    reader: InputReader,
    inputs: Sequence[Input],
    found: Sequence[Sequence[Output]],
    options: DecodeOptions,
) -> list[dict[str, Any]]:
    """An input with no output, such as a blank one, gets an empty text and no score."""
    model, results = decoding.model, []
    by_token = isinstance(model, ScoresTokens) and not (is_classifier(model) or reader.transcribes)
    log_probs = iter(decoding.log_probs([x[0] for x in found if x and by_token], options))
    for given, outputs in zip(inputs, found, strict=True):
        if not outputs:
            results.append({"text": "", "score": None})
            continue
        best = outputs[0]
        result: dict[str, Any] = {"text": best.text, "score": best.score}
        if is_headless(model):
            result = {"vector": best.values.tolist()}
        elif is_classifier(model):
            result["probabilities"] = {each.text: math.exp(each.score) for each in outputs}
        elif is_tagger(model) and isinstance(given, str):
            labels, own = model.vocabulary_of("targets"), reader.words_of(given, options)[1]
            tags = [labels.decode([each]) for each in best.ids]
            result["spans"] = _spans(given, own, tags, best.values.max(1))
            result["token_tags"] = tags[len(model.vocabulary_of("inputs").prefix_ids) :]
        elif best.notes:
            result |= {"ids": [*best.ids, *best.end]} if "log_probs" in best.notes else {}
            result |= best.notes
        elif by_token:
            result |= {"ids": [*best.ids, *best.end], "log_probs": next(log_probs)}
        if not reader.takes_files:
            ids = best.given["inputs" if reader.has_inputs else "targets"]
            result["input_ids"] = np.asarray(ids, int).tolist()
        results.append(result)
    return results


def _spans(
    text: str, words: Sequence[Word], tags: Sequence[str], log_probs: np.ndarray
) -> list[dict[str, Any]]:
    """A word takes its first token's tag. A span ends at `B-`, or where the type changes."""
    spans: list[dict[str, Any]] = []
    is_open = False
    for tokens, start, end in (each for each in words if each.tokens.start < len(tags)):
        tag = tags[tokens.start]
        has_place = tag[:2] in ("B-", "I-")
        label = tag[2:] if has_place else tag
        if tag != "O" and not (is_open and spans[-1]["label"] == label and tag[:2] != "B-"):
            spans.append({"start": start, "end": end, "label": label, "text": "", "score": []})
        if is_open := tag != "O":
            spans[-1]["end"] = end
            spans[-1]["score"].append(math.exp(log_probs[tokens.start]))
    return [
        x | {"text": text[x["start"] : x["end"]], "score": float(np.mean(x["score"]))}
        for x in spans
    ]
