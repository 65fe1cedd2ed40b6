"""A tagger's input: its ids, and where each word lies in them and in the text."""

import bisect
import itertools
import re
import unicodedata
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from t2t.features import WITHIN_WORD, Feature, normalized
from t2t.metrics.texts import UNSPACED


class Word(NamedTuple):
    tokens: range  # Among the ids.
    start: int  # In the text as it was given.
    end: int


def places(text: str) -> Iterator[tuple[int, int]]:
    """Where words lie. Each mark, and each letter of a script with no spaces, is one."""
    for match in re.finditer(r"\S+", text):
        cuts: list[int] = []
        was_alone = True
        for index, character in enumerate(match[0], match.start()):
            if (kind := unicodedata.category(character)[0]) != "M" or not cuts:
                is_alone = kind in "PS" or bool(UNSPACED.match(character))
                cuts += [index] * (is_alone or was_alone)
                was_alone = is_alone
        yield from itertools.pairwise([*cuts, match.end()])


def encode(text: str, prefix: str, feature: Feature) -> tuple[list[int], list[Word]]:
    """The prefix is among the ids, and has no words."""
    vocabulary: Any = feature.vocabulary
    start, own = len(text) - len(text.lstrip()), feature.trimmed(text)
    own, bounds = _normalized(own, start * (own != text), feature.normal_form)
    read = prefix + own
    if hasattr(vocabulary, "words"):
        ids = vocabulary.encode_with_eos(read)
        found = [(len(vocabulary.prefix_ids) + a, b, c) for a, b, c in vocabulary.words(read)]
    else:
        ids, found = list(vocabulary.prefix_ids), []
        gap = " " * (vocabulary.unit in ("characters", "bytes"))
        for first, last in places(read):
            found.append((len(ids), first, last))
            ids += vocabulary.encode(read[first:last] + gap)
        ids += vocabulary.end_ids[:1]
    words = []
    for (token, first, last), (after, _, _) in itertools.pairwise([*found, (len(ids) - 1, 0, 0)]):
        first = last - len(read[first:last].lstrip())
        if len(prefix) <= first < last and token < after:
            first, last = bounds[first - len(prefix)][0], bounds[last - 1 - len(prefix)][1]
            words.append(Word(range(token, after), first, last))
    return ids, words


def _normalized(text: str, offset: int, form: str) -> tuple[str, list[tuple[int, int]]]:
    """With it, where each of its characters came from: a letter, and the marks on that."""
    starts = [i for i, x in enumerate(text) if not (form and i and _joins(text[i - 1], x))]
    spans = list(itertools.pairwise([*starts, len(text)]))
    parts = [normalized(text[a:b], form) for a, b in spans]
    bounds = [(offset + a, offset + b) for (a, b), x in zip(spans, parts, strict=True) for _ in x]
    return "".join(parts), bounds


def _joins(before: str, character: str) -> bool:
    is_jamo = "\u1160" <= character <= "\u11ff"  # The rest of a Korean syllable.
    return not before.isspace() and (is_jamo or unicodedata.category(character)[0] == "M")


def owners(text: str, words: Sequence[Word]) -> list[int]:
    """For each word, the number of the run of text between spaces that it lies in."""
    starts = [match.start() for match in re.finditer(r"\S+", text)]
    return [bisect.bisect_right(starts, word.start) - 1 for word in words]


def marks(text: str, length: int, words: Sequence[Word]) -> list[int]:
    """The feature SCORED: 1 for the first token of each such run, which has the run's tag."""
    found, last = [0] * length, None
    for word, owner in zip(words, owners(text, words), strict=True):
        for token in word.tokens:
            found[token], last = WITHIN_WORD if owner == last else 1, owner
    return found
