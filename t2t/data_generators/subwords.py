"""Subword vocabularies: byte-pair encoding by SentencePiece, with nothing normalised."""

import functools
import io
import re
from collections.abc import Iterable, Iterator
from typing import Self

import sentencepiece

from t2t.data_generators.vocabularies import SPARE_BYTES, count_tokens, graph_tokenizers, utf8
from t2t.errors import UserError
from t2t.features import EOS_ID, PAD_ID, Vocabulary

__all__ = ["SubwordVocabulary"]

SPACE_MARK = "\u2581"
_RESERVED = 3 + 256  # Padding, end of sentence, SentencePiece's unused unknown, and the bytes.
# Text with no spaces is counted in runs of this many characters.
_LONGEST_WORD = 64
# The commonest words, up to this many characters, are all that SentencePiece holds.
_TRAINING_CHARACTERS = 4_000_000
_LONGEST_PIECE = 2**18
# It ends before a space if it can, since no subword goes on past one.
_PIECE = re.compile(rf".{{1,{_LONGEST_PIECE}}}(?= |\Z)|.{{{_LONGEST_PIECE}}}", re.DOTALL)


class SubwordVocabulary(Vocabulary):
    """Round-trips any text: a character that it lacks is spelled in bytes.

    Args:
        model: A serialized SentencePiece model, with byte fallback and `eos_id=1`.
    """

    kind, suffix = "subwords", ".spm"

    def __init__(self, model: bytes) -> None:
        if not model:  # SentencePiece would take that for no model yet, and fail later.
            raise ValueError("it is empty")
        self._model = model
        self._processor = sentencepiece.SentencePieceProcessor(model_proto=model)
        self.spellings = [self._spelling(i) for i in range(self.vocab_size)]
        self._mark_ids = [self._processor.piece_to_id(f"<0x{b:02X}>") for b in SPACE_MARK.encode()]
        if self._processor.eos_id() != EOS_ID or not all(
            map(self._processor.is_byte, self._mark_ids)
        ):
            raise ValueError("it is not a SentencePiece model with byte fallback and eos_id=1")

    @classmethod
    def build(cls, texts: Iterable[str], size: int) -> Self:
        """Learns a vocabulary.

        Args:
            texts: The training texts.
            size: The ids to aim for. A tiny corpus gives fewer, and one of many characters more.
        """
        words, held = [], 0
        for word, count in count_tokens(map(counted_words, texts)):
            held += len(word)
            if held > _TRAINING_CHARACTERS:
                break
            words.append((word, count))
        if not words:
            raise UserError("There is no training text to build a vocabulary from.")
        characters = len({character for word, _ in words for character in word})
        model = io.BytesIO()
        train = functools.partial(
            sentencepiece.SentencePieceTrainer.train,
            sentence_iterator=(utf8(f"{word}\t{count}") for word, count in words),
            input_format="tsv",
            model_writer=model,
            model_type="bpe",
            vocab_size=max(size, _RESERVED + characters + 1),
            hard_vocab_limit=False,
            character_coverage=0.99999,
            byte_fallback=True,
            normalization_rule_name="identity",
            remove_extra_whitespaces=False,
            pad_id=PAD_ID,
            eos_id=EOS_ID,
            unk_id=2,
            bos_id=-1,
            num_threads=1,
            minloglevel=2,
        )
        try:
            train()
        except (RuntimeError, OSError, ValueError) as error:
            cause = str(error).rpartition("] ")[2].strip() or "it can use none of the words"
            raise UserError(
                f"SentencePiece cannot learn subwords from this text: {cause}. Set the problem's "
                "vocab_type to 'bytes' or 'character'."
            ) from None
        return cls(model.getvalue())

    @property
    def vocab_size(self) -> int:
        return self._processor.vocab_size()

    @property
    def mask_ids(self) -> list[int]:
        return [self._processor.piece_to_id(f"<0x{byte:02X}>") for byte in SPARE_BYTES]

    @functools.cached_property
    def pieces(self) -> dict[str, int]:
        # The ids of characters and of merged pieces, in the order in which they merge.
        tests = self._processor.is_byte, self._processor.is_control, self._processor.is_unknown
        ids = (i for i in range(self.vocab_size) if not any(test(i) for test in tests))
        return {self._processor.id_to_piece(i): i for i in ids}

    def encode(self, text: str) -> list[int]:
        # SentencePiece would read its own mark for a space as a space, so that goes as bytes.
        first, *rest = text.split(SPACE_MARK)
        ids = self._encode(first)
        for part in rest:
            ids += self._mark_ids + self._encode(part, is_start=False)
        return ids

    def _encode(self, text: str, is_start: bool = True) -> list[int]:
        """A long text goes in pieces, since SentencePiece takes 100 bytes for each character."""
        ids: list[int] = []
        for piece in _PIECE.findall(text) if len(text) > _LONGEST_PIECE else [text]:
            if is_start:
                ids += self._processor.encode(utf8(piece))
            else:
                # It puts a space before any text. A newline, always one byte, shows its end.
                more = self._processor.encode(utf8("\n" + piece))
                ids += more[more.index(self._processor.piece_to_id("<0x0A>")) + 1 :]
            is_start = False
        return ids

    def decode(self, ids: Iterable[int]) -> str:
        data = b"".join(self.spellings[i] for i in ids if 0 <= i < len(self.spellings))
        return data.removeprefix(b" ").decode(errors="replace")

    def graph_tokenizer(self) -> graph_tokenizers.Tokenizer:
        return graph_tokenizers.Subwords(self, SPACE_MARK)

    def to_bytes(self) -> bytes:
        return self._model

    @classmethod
    def from_bytes(cls, data: bytes) -> Self:
        try:
            return cls(data)
        except (RuntimeError, OSError, UnicodeError):
            raise ValueError("it is not a SentencePiece model") from None

    def _spelling(self, index: int) -> bytes:
        piece = self._processor.id_to_piece(index)
        if self._processor.is_byte(index):
            return bytes([int(piece[1:-1], 16)])
        if self._processor.is_control(index) or self._processor.is_unknown(index):
            return b""
        return piece.replace(SPACE_MARK, " ").encode()


def counted_words(text: str) -> Iterator[str]:
    for word in text.replace(SPACE_MARK, " ").replace("\0", " ").split():
        if len(word) <= _LONGEST_WORD:
            yield word
        else:
            yield from (word[i : i + _LONGEST_WORD] for i in range(0, len(word), _LONGEST_WORD))
