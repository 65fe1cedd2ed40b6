"""Text as a list of sentences, for inputs that have one position a sentence."""

import re

from t2t.features import Feature

_END = re.compile(r"(?<=[.?!])\s+|\s*\n\s*")


def split(text: str) -> list[str]:
    """Cuts at line breaks and after `.`, `?` or `!` and a space. The mark becomes a word."""
    found = (each for each in _END.split(text.strip()) if each)
    return [re.sub(r"(?<=\S)([.?!])$", r" \1", each) for each in found]


def encode(text: str, feature: Feature) -> list[list[int]]:
    """A row for each sentence. One that does not fit a row goes on in the next."""
    assert feature.vocabulary is not None
    room, found = feature.frame_shape[0] - 1, map(feature.vocabulary.encode, split(text))
    return [row(ids[i : i + room], feature) for ids in found for i in range(0, len(ids), room)]


def row(ids: list[int], feature: Feature) -> list[int]:
    """The ids, an end of sentence, and zeros up to the feature's width."""
    assert feature.vocabulary is not None
    return [*ids, feature.vocabulary.end_ids[0]] + [0] * (feature.frame_shape[0] - 1 - len(ids))
