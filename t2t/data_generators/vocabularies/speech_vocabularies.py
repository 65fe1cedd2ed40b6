"""The vocabularies of public checkpoints for speech: Whisper's, and the letters of a CTC model."""

import functools
import unicodedata
from collections.abc import Iterable, Sequence
from typing import Any

import tensorflow as tf

from t2t.data_generators.vocabularies import graph_tokenizers
from t2t.data_generators.vocabularies.pretrained_vocabularies import (
    PretrainedVocabulary,
    TokenizerVocabulary,
)
from t2t.errors import UserError, choose

# Byte-level BPE writes these bytes as themselves, and the others as the code points from 256 up.
_SHOWN = [*range(33, 127), *range(161, 173), *range(174, 256)]
_BYTES = dict(enumerate(sorted({*range(256)} - {*_SHOWN}), 256))


class _Spelling(graph_tokenizers.Tokenizer):
    def decode(self, ids: tf.RaggedTensor) -> tf.Tensor:
        return graph_tokenizers.stripped(super().decode(ids))


class WhisperVocabulary(TokenizerVocabulary):
    """A text follows a prompt: its language, the task, and a token that says it has no times.

    Every id from the end of sentence up is special, and those after `no_times` are times. In place
    of a language that the model is to detect stands the start id. Its other facts are `languages`
    and `tasks`, which a model of English alone lacks, `no_speech`, `suppressed`, `never_first`,
    `latest_start` and `alignment_heads`.
    """

    kind = "whisper"

    def __init__(self, data: bytes) -> None:
        super().__init__(data)
        self.languages, self.no_times = self.facts["languages"], int(self.facts["no_times"])
        self.prefix_ids = self.prompt()

    def prompt(
        self, language: str = "", task: str = "transcribe", times: bool = False
    ) -> list[int]:
        ending = [] if times else [self.no_times]
        if not self.languages:
            if language not in ("", "en") or task != "transcribe":
                raise UserError("This model only transcribes English.")
            return ending
        first = choose("language", language, self.languages) if language else self.facts["start_id"]
        return [first, choose("task", task, self.facts["tasks"]), *ending]

    @functools.cached_property
    def _tokenizer(self) -> Any:
        tokenizer = super()._tokenizer
        tokenizer.encode_special_tokens = True  # In a transcript they are text.
        return tokenizer

    def encode(self, text: str) -> list[int]:
        return super().encode(f" {text.strip()}") if text.strip() else []

    def encode_rest(self, text: str) -> list[int]:
        return super().encode(text)

    def decode(self, ids: Iterable[int]) -> str:
        return super().decode(each for each in ids if each < self.end_ids[0]).strip()

    def graph_tokenizer(self) -> graph_tokenizers.Tokenizer:
        words = [self.token(i).translate(_BYTES).encode("latin-1") for i in range(self.end_ids[0])]
        return _Spelling(words + [b""] * (self.vocab_size - len(words)))


class LetterVocabulary(PretrainedVocabulary):
    """The fact `letters` has each id's character, or nothing if it is special. Id 0 is the blank.

    These models learned a space after the last word too, so training and alignment have one. A
    score has none, as in Transformers.
    """

    kind, unit, pad_id = "letters", "characters", 0

    def __init__(self, data: bytes) -> None:
        super().__init__(data)
        self._letters: Sequence[str] = self.facts["letters"]
        self._ids = {letter: index for index, letter in enumerate(self._letters) if letter}

    def encode(self, text: str) -> list[int]:
        """A letter that it lacks takes its other case, and such punctuation is not spoken."""
        known, kept = self._ids, []
        for each in text.replace("\u2019", "'"):
            if each not in known and unicodedata.category(each)[0] == "P":
                each = " " if unicodedata.category(each) == "Pd" else ""
            kept.append(each if each in known else each.swapcase())
        return [known.get(x, self.facts["unknown_id"]) for x in " ".join("".join(kept).split())]

    def encode_with_eos(self, text: str) -> list[int]:
        ids = self.encode(text)
        return [*ids, *[self._ids[" "]] * bool(ids), self.end_ids[0]]

    def encode_scored(self, text: str) -> list[int]:
        return [*self.encode(text), self.end_ids[0]]

    def decode(self, ids: Iterable[int]) -> str:
        return "".join(self._letters[each] for each in ids).strip()

    def graph_tokenizer(self) -> graph_tokenizers.Tokenizer:
        return _Spelling(self._letters)
