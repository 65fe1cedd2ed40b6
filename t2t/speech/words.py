"""Words with their times, from tokens with theirs."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from t2t.features import Vocabulary
from t2t.metrics.texts import UNSPACED

# As `predict` gives it: its "word", and its "start" and "end" in seconds.
Word = dict[str, Any]


def word(text: str, start: float, end: float) -> Word:
    return {"word": text, "start": round(float(start), 3), "end": round(float(end), 3)}


def timed_words(vocabulary: Vocabulary, ids: Sequence[int], spans: np.ndarray) -> list[Word]:
    """`spans` has each token's start and end. Spaces and punctuation lend a word no time."""
    words = []
    for tokens in _groups(vocabulary, ids):
        texts = {index: vocabulary.decode([ids[index]]).strip() for index in tokens}
        spoken = [index for index in tokens if any(map(str.isalnum, texts[index]))]
        spoken = spoken or [index for index in tokens if texts[index]] or [*tokens]
        for text in vocabulary.decode(ids[tokens.start : tokens.stop]).split():
            words.append(word(text, spans[spoken[0], 0], spans[spoken[-1], 1]))
    return words


def _groups(vocabulary: Vocabulary, ids: Sequence[int]) -> Iterator[range]:
    """In a script with no spaces, each token that has whole characters is a word."""
    start, before = 0, ""
    for index in range(len(ids)):
        text = vocabulary.decode(ids[start : index + 1]).strip()
        goes_on = (
            UNSPACED.match(before[-1:]) and text[len(before) :].replace("\ufffd", "a").isalpha()
        )
        if before and (len(text.split()) > len(before.split()) or goes_on):
            yield range(start, index)
            start, text = index, vocabulary.decode(ids[index : index + 1]).strip()
        before = text
    yield from [range(start, len(ids))] * (start < len(ids))


def moved(words: Iterable[Word], by: float, end: float) -> list[Word]:
    """Later by some seconds, and no later than the recording's end. It serves segments too."""
    last = int(end * 1000) / 1000
    return [x | {k: min(round(x[k] + by, 3), last) for k in ("start", "end")} for x in words]


def gap(before: str, after: str) -> str:
    """What parts two stretches of text."""
    is_unspaced = UNSPACED.search(before[-2:]) and UNSPACED.match(after)
    return " " if before and after and not is_unspaced else ""


def joined(texts: Iterable[str]) -> str:
    parts = [""]
    for text in filter(None, texts):
        parts.append(gap(parts[-1], text) + text)
    return "".join(parts)
