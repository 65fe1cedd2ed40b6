"""Token, character, byte and class-label vocabularies, and counting in bounded memory."""

import collections
import functools
import json
from collections.abc import Iterable, Sequence
from typing import ClassVar, Self

from t2t.data_generators.vocabularies import graph_tokenizers
from t2t.errors import UserError, excerpt, unknown_name
from t2t.features import Vocabulary

__all__ = ["ByteVocabulary", "CharacterVocabulary", "ClassLabels", "TokenVocabulary"]

UNKNOWN = "<UNK>"
# No UTF-8 text holds these, so their ids are free.
SPARE_BYTES = (0xC0, 0xC1, *range(0xF5, 0x100))

# A longer token is never given an id of its own.
_LONGEST_TOKEN = 256
# What counting may hold, in characters. An entry costs 64 more than its own.
_COUNTER_BUDGET = 100_000_000


def utf8(text: str) -> bytes:
    try:
        return text.encode()
    except UnicodeEncodeError:
        raise UserError(f"{excerpt(text)} holds a lone surrogate, which is not text.") from None


def count_tokens(groups: Iterable[Iterable[str]]) -> list[tuple[str, int]]:
    """Returns tokens and counts, commonest first.

    Past about a million distinct tokens, the rarer half is forgotten, so memory stays bounded.
    """
    counts: collections.Counter[str] = collections.Counter()
    held = 0
    for tokens in groups:
        for token in tokens:
            if token not in counts:
                if len(token) > _LONGEST_TOKEN:
                    continue
                held += len(token) + 64
            counts[token] += 1
        if held > _COUNTER_BUDGET:
            counts = collections.Counter(dict(counts.most_common(len(counts) // 2)))
            held = sum(len(token) + 64 for token in counts)
    return sorted(counts.items(), key=lambda item: (-item[1], item[0]))


class _Listed(Vocabulary):
    """A list of strings, saved as JSON so that any string survives."""

    first_id: ClassVar[int]

    def __init__(self, tokens: Sequence[str]) -> None:
        self.tokens = list(tokens)
        self._ids = {token: self.first_id + index for index, token in enumerate(self.tokens)}
        if len(self._ids) < len(self.tokens) or not all(isinstance(t, str) for t in self.tokens):
            raise UserError(f"A vocabulary needs distinct strings, unlike {excerpt(self.tokens)}.")

    @property
    def vocab_size(self) -> int:
        return self.first_id + len(self.tokens)

    def to_bytes(self) -> bytes:
        return utf8(json.dumps(self.tokens, ensure_ascii=False, indent=0) + "\n")

    @classmethod
    def from_bytes(cls, data: bytes) -> Self:
        tokens = json.loads(data)
        if not isinstance(tokens, list):
            raise ValueError("it does not hold a JSON list")
        return cls(tokens)


class TokenVocabulary(_Listed):
    """Splits on whitespace. Id 2 stands for any unknown token, and is written `<UNK>`.

    Args:
        tokens: Distinct strings, whose ids start at 3.
    """

    kind, unit = "tokens", "words"
    unknown_id: int = 2
    first_id = 3
    separator: ClassVar[str] = " "

    @staticmethod
    def split(text: str) -> Iterable[str]:
        return text.split()

    @classmethod
    def build(cls, texts: Iterable[str], size: int) -> Self:
        """Returns a vocabulary of the commonest tokens.

        Args:
            texts: The training texts.
            size: The most ids in all.
        """
        tokens = [token for token, _ in count_tokens(map(cls.split, texts)) if token != UNKNOWN]
        return cls(tokens[: max(size - cls.first_id, 1)])

    def encode(self, text: str) -> list[int]:
        return [self._ids.get(token, self.unknown_id) for token in self.split(text)]

    def decode(self, ids: Iterable[int]) -> str:
        return self.separator.join(
            self.tokens[i - self.first_id] if self.first_id <= i < self.vocab_size else UNKNOWN
            for i in ids
            if i not in (self.pad_id, self.eos_id)
        )

    def graph_tokenizer(self) -> graph_tokenizers.Tokenizer:
        spellings, aliases = ["", "", UNKNOWN, *self.tokens], getattr(self, "other_cases", {})
        return graph_tokenizers.Tokens(spellings, 3, self.unknown_id, self.separator, aliases)


class CharacterVocabulary(TokenVocabulary):
    """One id for each code point seen in training.

    Args:
        tokens: Distinct characters, whose ids start at 3.
    """

    kind, unit = "character", "characters"
    separator = ""

    @staticmethod
    def split(text: str) -> Iterable[str]:
        return text

    @functools.cached_property
    def other_cases(self) -> dict[str, str]:
        """If its letters are all of one case, each of them by its twin of the other case."""
        twins = {each.swapcase(): each for each in self.tokens if len(each.swapcase()) == 1}
        twins = {twin: each for twin, each in twins.items() if twin != each}
        return twins if len({each.islower() for each in twins.values()}) == 1 else {}


class ByteVocabulary(Vocabulary):
    """Each UTF-8 byte plus 2. Bytes that spell no character decode as U+FFFD."""

    kind, suffix, unit = "bytes", ".bytes", "bytes"

    @classmethod
    def build(cls, texts: Iterable[str], size: int) -> Self:
        return cls()

    @property
    def vocab_size(self) -> int:
        return 258

    @property
    def mask_ids(self) -> list[int]:
        return [byte + 2 for byte in SPARE_BYTES]

    def encode(self, text: str) -> list[int]:
        return [byte + 2 for byte in utf8(text)]

    def decode(self, ids: Iterable[int]) -> str:
        return bytes(i - 2 for i in ids if 2 <= i < 258).decode(errors="replace")

    def graph_tokenizer(self) -> graph_tokenizers.Tokenizer:
        return graph_tokenizers.Bytes()

    def to_bytes(self) -> bytes:
        return b"UTF-8 bytes\n"

    @classmethod
    def from_bytes(cls, data: bytes) -> Self:
        return cls()


class ClassLabels(_Listed):
    """A whole label is one id, counted from 0.

    Args:
        tokens: The distinct labels.
    """

    kind, task = "labels", "single"
    pad_id = eos_id = None
    first_id = 0

    def encode(self, text: str) -> list[int]:
        if text not in self._ids:
            raise unknown_name("class label", text, self.tokens)
        return [self._ids[text]]

    def decode(self, ids: Iterable[int]) -> str:
        return " ".join(self.tokens[i] if 0 <= i < self.vocab_size else UNKNOWN for i in ids)

    def graph_tokenizer(self) -> graph_tokenizers.Tokenizer:
        return graph_tokenizers.Tokenizer(self.tokens, " ")
