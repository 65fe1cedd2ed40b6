"""The `.subwords` and `.tokens` files of Tensor2Tensor 1.x. They are applied, and never built."""

import functools
import json
import logging
import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Self

from t2t.data_generators import text_files
from t2t.data_generators.subwords import SubwordVocabulary
from t2t.data_generators.vocabularies import UNKNOWN, graph_tokenizers, utf8
from t2t.errors import UserError, excerpt
from t2t.features import EOS_ID, PAD_ID, Vocabulary

_log = logging.getLogger(__name__)

RESERVED = ("<pad>", "<EOS>")

_USUAL_UNKNOWNS = (UNKNOWN, "<unk>", "UNK")
_MOST_BYTES = 2**28
_RUNS = re.compile(r"[^\W_]+|[\W_]+")  # Letters and digits, or anything else.
_ESCAPE = re.compile(r"\\u|\\\\|\\([0-9]+);")
_ESCAPE_CHARACTERS = "\\_u;0123456789"
_NO_CHARACTER = "\u3013"


def split_words(text: str) -> list[str]:
    """Cuts where letters and digits meet other characters. A lone space between words is lost."""
    runs = _RUNS.findall(text)
    return [run for i, run in enumerate(runs) if run != " " or i in (0, len(runs) - 1)]


def join_words(words: Sequence[str]) -> str:
    spaced = (
        " " + word if index and word[0].isalnum() and words[index - 1][0].isalnum() else word
        for index, word in enumerate(words)
    )
    return "".join(spaced)


def without_end(ids: Iterable[int]) -> list[int]:
    """Drops the ends of sentence and the padding that trail."""
    kept = list(ids)
    while kept and kept[-1] in (PAD_ID, EOS_ID):
        kept.pop()
    return kept


class OldSubwords(Vocabulary):
    """Each word is escaped, ended with `_`, and cut greedily into the longest known subtokens.

    No op splits words as it does, so it has no twin in a graph.
    """

    kind, suffix = "t2t1_subwords", ".t2t1.subwords"

    def __init__(self, subtokens: Sequence[str]) -> None:
        self.tokens = list(subtokens)
        self._ids = {subtoken: index for index, subtoken in enumerate(self.tokens) if subtoken}
        self._longest = max(map(len, self.tokens), default=0)
        self._alphabet = set("".join(self.tokens) + _ESCAPE_CHARACTERS) - {"\n"}
        self._word_ids = functools.lru_cache(2**16)(self._cut)

    @property
    def vocab_size(self) -> int:
        return len(self.tokens)

    def encode(self, text: str) -> list[int]:
        utf8(text)
        found: list[int] = []
        for word in split_words(text):
            found += self._word_ids(word) if len(word) < 64 else self._cut(word)
        return found

    def _cut(self, word: str) -> list[int]:
        escaped = word.replace("\\", "\\\\").replace("_", "\\u")
        escaped = "".join(c if c in self._alphabet else f"\\{ord(c)};" for c in escaped) + "_"
        ids, start = [], 0
        while start < len(escaped):
            for end in range(min(len(escaped), start + self._longest), start, -1):
                if (index := self._ids.get(escaped[start:end])) is not None:
                    break
            else:
                raise UserError(
                    f"The .subwords vocabulary cannot spell {excerpt(word)}, since it has no line "
                    f"for {escaped[start]!r}. Is the file cut short?"
                )
            ids.append(index)
            start = end
        return ids

    def decode(self, ids: Iterable[int]) -> str:
        return self.spelled(without_end(ids))

    def spelled(self, ids: Iterable[int]) -> str:
        """Padding and the end of sentence are written out too."""
        joined = "".join(self.tokens[i] for i in ids if 0 <= i < len(self.tokens))
        return join_words([_ESCAPE.sub(_unescaped, word) for word in joined.split("_") if word])

    def to_bytes(self) -> bytes:
        return utf8("".join(f"'{subtoken}'\n" for subtoken in self.tokens))

    @classmethod
    def from_bytes(cls, data: bytes) -> Self:
        return cls([line[1:-1] for line in data.decode().split("\n")[:-1]])


def _unescaped(match: re.Match[str]) -> str:
    if match[1] is None:
        return "_" if match[0] == "\\u" else "\\"
    digits = match[1].lstrip("0") or "0"
    is_character = len(digits) < 8 and int(digits) < 0x110000 and int(digits) >> 11 != 0x1B
    return chr(int(digits)) if is_character else _NO_CHARACTER


class OldTokens(Vocabulary):
    """Splits on whitespace. A token's id is its line's number, and `unknown` stands for others."""

    kind, unit = "t2t1_tokens", "words"

    def __init__(self, tokens: Sequence[str], unknown: str | None) -> None:
        self.tokens, self.unknown = list(tokens), unknown
        self.ids = {token: index for index, token in enumerate(self.tokens)}
        self.unknown_id = None if unknown is None else self.ids.get(unknown)

    @property
    def vocab_size(self) -> int:
        return len(self.tokens)

    def encode(self, text: str) -> list[int]:
        found = []
        for token in text.split():
            if (index := self.ids.get(token, self.unknown_id)) is None:
                lacking = f"the line {self.unknown!r}" if self.unknown else "an oov_token"
                raise UserError(
                    f"{excerpt(token)} is not in the .tokens vocabulary, which lacks {lacking} to "
                    "stand for it."
                )
            found.append(index)
        return found

    def decode(self, ids: Iterable[int]) -> str:
        return self.spelled(without_end(ids))

    def spelled(self, ids: Iterable[int]) -> str:
        """Padding and the end of sentence are written out too."""
        return " ".join(self.tokens[i] if 0 <= i < len(self.tokens) else f"ID_{i}" for i in ids)

    def graph_tokenizer(self) -> graph_tokenizers.Tokenizer:
        return graph_tokenizers.Tokens(self.tokens, 0, self.unknown_id, " ", {})

    def to_bytes(self) -> bytes:
        saved = {"unknown": self.unknown, "tokens": self.tokens}
        return utf8(json.dumps(saved, ensure_ascii=False, indent=0) + "\n")

    @classmethod
    def from_bytes(cls, data: bytes) -> Self:
        match json.loads(data):
            case {"tokens": list(tokens), "unknown": str() | None as unknown}:
                return cls(tokens, unknown)
        raise ValueError("it does not hold a list of tokens")


def read(path: Path, unknown: str | None = None) -> Vocabulary:
    """Either kind, told by its first line. With no `unknown`, a usual one in the file serves."""
    if ".subwords" in path.name or _unquoted(next(_lines(path))) == f"{RESERVED[0]}_":
        return read_subwords(path)
    tokens = read_tokens(path, unknown).tokens
    if unknown and unknown not in tokens:
        raise UserError(f"{path} has no line {unknown!r} to stand for unknown tokens.")
    return OldTokens(tokens, unknown or next((x for x in _USUAL_UNKNOWNS if x in tokens), None))


def read_subwords(path: Path) -> OldSubwords | SubwordVocabulary:
    """Where a problem had no such file, the one that we built under its name is SentencePiece."""
    _check_size(path)
    if (data := path.read_bytes()).startswith(b"\n") and b"\0" in data[:64]:
        try:
            return SubwordVocabulary.from_bytes(data)
        except ValueError as error:
            raise UserError(f"{path} is not a vocabulary: {error}.") from None
    # The old reader dropped every carriage return, so ids depend on that.
    subtokens = [_unquoted(line.replace("\r", "")) for line in _lines(path)]
    if subtokens[:2] != [f"{token}_" for token in RESERVED]:
        raise UserError(
            f"{path} is not a .subwords file: it starts with {excerpt(subtokens[:2])}, and not "
            "with the lines '<pad>_' and '<EOS>_'."
        )
    return OldSubwords(subtokens)


def read_tokens(path: Path, unknown: str | None) -> OldTokens:
    tokens = stripped_lines(path)
    if len(tokens) < 3:
        raise UserError(f"{path} is not a .tokens file: it has only {len(tokens)} line(s).")
    if not all(re.fullmatch(r"<.*>|\W*(pad|eos)\W*", token, re.I) for token in tokens[:2]):
        message = "%s starts with %s, yet ids 0 and 1 mean padding and the end of sentence."
        _log.warning(message, path, excerpt(tokens[:2]))
    return OldTokens(tokens, unknown)


def stripped_lines(path: Path) -> list[str]:
    return [line.strip() for line in _lines(path)]


def _unquoted(line: str) -> str:
    line = line.rstrip()
    return line[1:-1] if line[:1] in ("'", '"') and line.endswith(line[0]) else line


def _check_size(path: Path) -> None:
    if not path.is_file():
        raise UserError(f"There is no vocabulary file {path}.")
    if path.stat().st_size > _MOST_BYTES:
        raise UserError(f"{path} is too large for a vocabulary, which has {_MOST_BYTES:,} bytes.")


def _lines(path: Path) -> Iterator[str]:
    """Blank lines at the end are an editor's, and would add ids that no model has."""
    _check_size(path)
    lines = list(text_files.read_lines(path, encoding_option="a byte-order mark"))
    while lines and not lines[-1].strip():
        lines.pop()
    if not lines:
        raise UserError(f"The vocabulary {path} is empty.")
    return iter(lines)
