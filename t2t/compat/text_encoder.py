"""Stands in for `tensor2tensor.data_generators.text_encoder`. Each encoder holds a vocabulary."""

import os
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from t2t import storage
from t2t.data_generators.subwords import SubwordVocabulary
from t2t.data_generators.vocabularies import ByteVocabulary, ClassLabels, old_vocabularies, utf8
from t2t.data_generators.vocabularies.old_vocabularies import (
    RESERVED,
    OldSubwords,
    OldTokens,
    without_end,
)
from t2t.errors import UserError
from t2t.features import Vocabulary

__all__ = [
    *("EOS", "EOS_ID", "NUM_RESERVED_TOKENS", "PAD", "PAD_ID", "RESERVED_TOKENS"),
    *("ByteTextEncoder", "ClassLabelEncoder", "SubwordTextEncoder", "TextEncoder"),
    *("TokenTextEncoder", "native_to_unicode", "to_unicode", "unicode_to_native"),
]

PAD, EOS = RESERVED_TOKENS = list(RESERVED)
NUM_RESERVED_TOKENS = len(RESERVED)

PAD_ID, EOS_ID = range(NUM_RESERVED_TOKENS)

StrPath = str | os.PathLike[str]


def to_unicode(text: str | bytes) -> str:
    return text.decode() if isinstance(text, bytes) else text


native_to_unicode = unicode_to_native = to_unicode


def _two_reserved(count: int) -> None:
    if count != NUM_RESERVED_TOKENS:
        raise UserError(f"t2t reserves two ids, for padding and the end of sentence, not {count}.")


class TextEncoder:
    """On its own it reads and writes numbers, and the problem's `hparams` say how many."""

    vocabulary: Vocabulary | None = None
    num_reserved_ids = NUM_RESERVED_TOKENS

    def __init__(self, num_reserved_ids: int = NUM_RESERVED_TOKENS) -> None:
        _two_reserved(num_reserved_ids)

    @property
    def vocab_size(self) -> int:
        return self._known().vocab_size

    def encode(self, s: str | bytes) -> list[int]:
        if self.vocabulary is None:
            return [int(word) + NUM_RESERVED_TOKENS for word in s.split()]
        return self.vocabulary.encode(to_unicode(s))

    def decode(self, ids: Iterable[int], strip_extraneous: bool = False) -> str:
        ids, vocabulary = [int(each) for each in ids], self._known()
        if isinstance(vocabulary, OldSubwords | OldTokens) and not strip_extraneous:
            return vocabulary.spelled(ids)
        return vocabulary.decode(without_end(ids) if strip_extraneous else ids)

    def decode_list(self, ids: Iterable[int]) -> list[str]:
        tokens = getattr(self.vocabulary, "tokens", None) if self.vocabulary else None
        return [tokens[each] if tokens else self.decode([each]) for each in ids]

    def _known(self) -> Vocabulary:
        if self.vocabulary is None:
            raise UserError(f"This {type(self).__name__} has no vocabulary.")
        return self.vocabulary


class ByteTextEncoder(TextEncoder):
    vocabulary = ByteVocabulary()


class ClassLabelEncoder(TextEncoder):
    def __init__(self, class_labels: Sequence[str] = (), class_labels_fname: StrPath = "") -> None:
        if class_labels_fname:
            class_labels = old_vocabularies.stripped_lines(Path(class_labels_fname))
        self.vocabulary = ClassLabels([str(label) for label in class_labels])


class TokenTextEncoder(TextEncoder):
    vocabulary: OldTokens

    def __init__(
        self,
        vocab_filename: StrPath | None,
        reverse: bool = False,
        vocab_list: Iterable[str] = (),
        replace_oov: str | None = None,
        num_reserved_ids: int = NUM_RESERVED_TOKENS,
    ) -> None:
        super().__init__(num_reserved_ids)
        if reverse:
            raise UserError("TokenTextEncoder(reverse=True) is not supported. Reverse the text.")
        if vocab_filename:
            self.vocabulary = old_vocabularies.read_tokens(Path(vocab_filename), replace_oov)
        else:
            tokens = [token for token in vocab_list if token not in RESERVED]
            self.vocabulary = OldTokens([*RESERVED, *tokens], replace_oov)

    def store_to_file(self, filename: StrPath) -> None:
        storage.write_bytes(Path(filename), utf8("\n".join([*self.vocabulary.tokens, ""])))


class SubwordTextEncoder(TextEncoder):
    """It applies an old file. What it builds is a SentencePiece model."""

    def __init__(self, filename: StrPath | None = None) -> None:
        if filename is not None:
            self.vocabulary = old_vocabularies.read_subwords(Path(filename))

    @classmethod
    def build_from_generator(
        cls,
        generator: Iterable[str],
        target_size: int,
        max_subtoken_length: Any = None,
        reserved_tokens: Sequence[str] | None = None,
    ) -> "SubwordTextEncoder":
        _two_reserved(len(reserved_tokens or RESERVED))
        encoder = cls()
        encoder.vocabulary = SubwordVocabulary.build(map(to_unicode, generator), target_size)
        return encoder

    def store_to_file(self, filename: StrPath, add_single_quotes: bool = True) -> None:
        storage.write_bytes(Path(filename), self._known().to_bytes())


def vocabulary_of(encoder: Any, size: int | None) -> Vocabulary:
    """`size` is what the problem's `hparams` say, if they do."""
    kind = type(encoder)
    methods = (
        getattr(kind, name, None) is getattr(TextEncoder, name) for name in ("encode", "decode")
    )
    if not all(methods):
        raise UserError(
            f"A run directory cannot hold the encoder {kind.__name__}, since opening one runs no "
            "user code. Use a built-in encoder, and prepare the text in generate_samples."
        )
    if encoder.vocabulary is None and size:
        return OldTokens([*RESERVED, *map(str, range(size - NUM_RESERVED_TOKENS))], None)
    return encoder._known()
