"""Lexicons, and the vocabulary of the sounds that one spells its words with."""

import functools
import itertools
import json
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Self

from rapidfuzz import process
from rapidfuzz.distance import Indel

from t2t.data_generators import text_files
from t2t.data_generators.vocabularies import UNKNOWN, utf8
from t2t.errors import UserError
from t2t.features import Vocabulary


def is_word(text: str) -> bool:
    return not re.fullmatch("<.*>", text)


def read_lexicon(path: str | Path) -> Iterator[tuple[str, list[str], str]]:
    """Each word, its tokens, and where they stand. `WORD(2)` is another way to say WORD."""
    for number, line in enumerate(text_files.read_lines(Path(path).expanduser()), 1):
        word, *tokens = line.partition(" #")[0].split() or ["#"]
        if not word.startswith((";;;", "#")) and is_word(word):
            yield re.sub(r"(?<=.)\(\d+\)$", "", word), tokens, f"{path}, line {number}"


class SoundVocabulary(Vocabulary):
    """A word is its first pronunciation and a boundary. Sounds decode as the nearest word.

    Attributes:
        ways: For each word, the ids of each of its pronunciations.
    """

    kind, unit = "sounds", "sounds"
    unknown_id: int = 2
    boundary_id = 3

    def __init__(self, lexicon: Mapping[str, Sequence[Sequence[str]]]) -> None:
        self.lexicon = lexicon
        sounds = sorted({sound for ways in lexicon.values() for way in ways for sound in way})
        self.ids = {sound: index for index, sound in enumerate(sounds, self.boundary_id + 1)}
        self.ways = {
            k: [tuple(map(self.ids.__getitem__, y)) for y in x] for k, x in lexicon.items()
        }
        self._words = {way: word for word, ways in reversed(self.ways.items()) for way in ways}
        self._words[self.unknown_id,] = UNKNOWN
        self._nearest = functools.lru_cache(2**14)(self._nearest_word)

    @classmethod
    def read(cls, path: str | Path) -> Self:
        lexicon: dict[str, list[list[str]]] = {}
        for word, sounds, place in read_lexicon(path):
            if not sounds:
                raise UserError(f"{place}: the word {word} has no sounds after it.")
            lexicon.setdefault(word, []).append(sounds)
        if not lexicon:
            raise UserError(f"The lexicon {path} has no words.")
        return cls(lexicon)

    @property
    def vocab_size(self) -> int:
        return self.boundary_id + 1 + len(self.ids)

    def ways_of(self, word: str) -> list[tuple[int, ...]]:
        """In any case."""
        return next(filter(None, map(self.ways.get, (word, word.upper(), word.lower()))), [])

    def encode(self, text: str) -> list[int]:
        ways = (self.ways_of(word) or [(self.unknown_id,)] for word in text.split())
        return [each for way, *_ in ways for each in (*way, self.boundary_id)]

    def decode(self, ids: Iterable[int]) -> str:
        kept = (int(each) for each in ids if each >= self.unknown_id)
        groups = itertools.groupby(kept, lambda each: each != self.boundary_id)
        return " ".join(self._nearest(tuple(sounds)) for are_sounds, sounds in groups if are_sounds)

    def _nearest_word(self, sounds: tuple[int, ...]) -> str:
        if sounds not in self._words:
            sounds = process.extractOne(sounds, [*self._words], scorer=Indel.normalized_distance)[0]
        return self._words[sounds]

    def to_bytes(self) -> bytes:
        return utf8(json.dumps(self.lexicon, ensure_ascii=False) + "\n")

    @classmethod
    def from_bytes(cls, data: bytes) -> Self:
        return cls(json.loads(data))
