"""Adds tokens to the end of a vocabulary, so that every id keeps its meaning."""

import collections
import hashlib
import heapq
import itertools
import logging
import unicodedata
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from sentencepiece import sentencepiece_model_pb2

from t2t.data_generators.subwords import SPACE_MARK, SubwordVocabulary, counted_words
from t2t.data_generators.vocabularies import UNKNOWN, TokenVocabulary, count_tokens
from t2t.errors import UserError
from t2t.features import Vocabulary

_log = logging.getLogger(__name__)

_Model: Any = vars(sentencepiece_model_pb2)["ModelProto"]
_MOST_WORDS, _LONGEST_PIECE = 200_000, 16


def grown(old: Vocabulary, texts: Iterable[str], count: int) -> Vocabulary:
    """With up to `count` more tokens: those that these texts need most."""
    if isinstance(old, SubwordVocabulary):
        new: Vocabulary = _with_pieces(old, list(itertools.islice(_new_pieces(old, texts), count)))
    elif isinstance(old, TokenVocabulary) and old.kind in ("tokens", "character"):
        known = {UNKNOWN, *old.tokens}
        lacking = [token for token, _ in count_tokens(map(old.split, texts)) if token not in known]
        new = type(old)([*old.tokens, *lacking[:count]])
    else:
        raise UserError(
            f"extra_vocab_size grows subwords, tokens or characters that t2t built, and not a "
            f"vocabulary of the kind {old.kind}."
        )
    _log.info("The vocabulary grows from %d to %d ids.", old.vocab_size, new.vocab_size)
    return new


def origins(new: Vocabulary, old: Mapping[str, Any]) -> list[list[int]] | None:
    """If `new` grew from the vocabulary described, the old ids that spelled each added token."""
    if not (old["kind"] == new.kind and (size := old["size"]) < new.vocab_size):
        return None
    if isinstance(new, TokenVocabulary) and new.kind in ("tokens", "character"):
        is_start = type(new)(new.tokens[: size - new.first_id]).fingerprint == old["sha256"]
        return [[]] * (new.vocab_size - size) if is_start else None
    if not isinstance(new, SubwordVocabulary):
        return None
    added = _Model.FromString(new.to_bytes()).pieces[size:]
    start = new.to_bytes()[: -_Model(pieces=added).ByteSize()]
    if hashlib.sha256(start).hexdigest() != old["sha256"]:
        return None
    before = SubwordVocabulary(start)
    return [before.encode_rest(each.piece.replace(SPACE_MARK, " ")) for each in added]


def _with_pieces(old: SubwordVocabulary, pieces: list[str]) -> SubwordVocabulary:
    """A protocol buffer that follows another adds to its lists. Lower scores merge later."""
    lowest = min(each.score for each in _Model.FromString(old.to_bytes()).pieces)
    added = [_Model.SentencePiece(piece=x, score=lowest - n) for n, x in enumerate(pieces, 1)]
    return SubwordVocabulary(old.to_bytes() + _Model(pieces=added).SerializeToString())


def _new_pieces(old: SubwordVocabulary, texts: Iterable[str]) -> Iterator[str]:
    """Byte-pair encoding goes on from where `old` stopped, after the characters that it lacks."""
    counted = count_tokens(map(counted_words, texts))[:_MOST_WORDS]
    characters = collections.Counter[str]()
    for word, count in counted:
        characters.update(dict.fromkeys(set(word) - old.pieces.keys(), count))
    lacking = sorted(characters, key=lambda each: (-characters[each], each))
    yield from lacking
    old = _with_pieces(old, lacking)
    spelling = {index: piece for piece, index in old.pieces.items()}
    words = [[spelling[index] for index in old.encode(word)] for word, _ in counted]
    pairs, places = collections.Counter[tuple[str, str]](), collections.defaultdict(set)
    heap: list[tuple[int, tuple[str, str]]] = []

    def tally(index: int, sign: int) -> None:
        for pair in filter(_may_merge, itertools.pairwise(words[index])):
            pairs[pair] += sign * counted[index][1]
            places[pair].add(index)
            heapq.heappush(heap, (-pairs[pair], pair))

    for index in range(len(words)):
        tally(index, 1)
    known = set(old.pieces)
    while heap:
        count, pair = heapq.heappop(heap)
        if -count == pairs[pair] > 1 and (piece := "".join(pair)) not in known:
            known.add(piece)
            yield piece
            for index in places.pop(pair):
                tally(index, -1)
                words[index] = _merged(words[index], piece)
                tally(index, 1)


def _may_merge(pair: tuple[str, str]) -> bool:
    """Letters do not merge with digits or marks of punctuation."""
    kinds = {unicodedata.category(x)[0] in "LM" for x in "".join(pair).removeprefix(SPACE_MARK)}
    return len(kinds) == 1 and len(pair[0] + pair[1]) <= _LONGEST_PIECE


def _merged(word: list[str], piece: str) -> list[str]:
    merged = word[:1]
    for part in word[1:]:
        merged[-1:] = [piece] if merged[-1] + part == piece else [merged[-1], part]
    return merged
