"""Text as a list of sentences, for inputs that have one position a sentence."""

import re

from t2t.features import EOS_ID, PAD_ID, Feature

_END = re.compile(r"(?<=[.?!])\s+|\s*\n\s*")


def split(text: str) -> list[str]:
    """Cuts at line breaks and after `.`, `?` or `!` and a space. The mark becomes a word."""
    found = (each for each in _END.split(text.strip()) if each)
    return [re.sub(r"(?<=\S)([.?!])$", r" \1", each) for each in found]


def encode(text: str, feature: Feature) -> list[list[int]]:
    """A row for each sentence. One that does not fit a row goes on in the next."""
    assert feature.vocabulary is not None
    width, rows = feature.frame_shape[0], []
    for ids in map(feature.vocabulary.encode, split(text)):
        for start in range(0, len(ids), width - 1):
            row = [*ids[start : start + width - 1], EOS_ID]
            rows.append(row + [PAD_ID] * (width - len(row)))
    return rows


def blank(feature: Feature) -> list[list[int]]:
    """One sentence with no words."""
    return [[EOS_ID] + [PAD_ID] * (feature.frame_shape[0] - 1)]
