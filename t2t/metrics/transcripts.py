"""The errors of transcripts by kind, without those of case and punctuation."""

import collections
import re
import unicodedata
from collections.abc import Collection
from typing import Any

from rapidfuzz.distance import Levenshtein

from t2t.metrics import texts
from t2t.metrics.texts import Lines

_KINDS = {"replace": "substitutions", "delete": "deletions", "insert": "insertions"}


def normalized(text: str) -> str:
    """In lower case, with no punctuation but the apostrophes within words."""
    text = unicodedata.normalize("NFKC", text).casefold().replace("\u2019", "'")
    text = re.sub(r"(?<!\w)'|'(?!\w)", " ", text)
    kept = (" " if unicodedata.category(x)[0] == "P" and x != "'" else x for x in text)
    return " ".join("".join(kept).split())


def _style(lines: Lines) -> str:
    """Symbols for sounds are no prose, though they may have both cases and any marks."""
    text = "\n".join(lines)
    words = re.findall(r"\b[^\W\d_]{3,}", text)
    if any(map(str.istitle, words)) or re.search(r"[^\W\d_]{2}[.,?!](\s|$)|[\u3001\u3002]", text):
        return "prose"
    return "upper" if text.isupper() else "lower" if text.islower() else ""


def errors(
    names: Collection[str],
    outputs: Lines,
    references: Lines,
    is_speech: bool = False,
    normalizes: bool | None = None,
) -> dict[str, Any]:
    """Those of `wer` and `cer` that are named, and with `wer` its counts.

    By default it normalises where the two sides are written in different styles, or where speech
    is written as prose.
    """
    if normalizes is None:
        styles = {_style(outputs), _style(references)} - {""}
        normalizes = len(styles) > 1 or (is_speech and "prose" in styles)
    found: dict[str, Any] = {}
    if normalizes:
        outputs, references = ([normalized(x) for x in side] for side in (outputs, references))
        rates = {"wer": texts.word_error_rate, "cer": texts.character_error_rate}
        found = {name: rates[name](outputs, references) for name in rates if name in names}
        found |= {"normalized": True} if found else {}
    if "wer" in names:
        pairs = zip(map(str.split, references), map(str.split, outputs), strict=True)
        counts = collections.Counter(x.tag for pair in pairs for x in Levenshtein.editops(*pair))
        found |= {name: counts[tag] for tag, name in _KINDS.items()}
    return found
