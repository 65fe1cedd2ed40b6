"""The vocabularies of public checkpoints. Each is one JSON file, which holds its tokenizer."""

import base64
import functools
import hashlib
import json
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, Self

import sentencepiece

from t2t.data_generators.vocabularies import chats, utf8
from t2t.errors import UserError, import_extra
from t2t.features import Vocabulary


class PretrainedVocabulary(Vocabulary):
    """No id is kept from being an output, as in Transformers, so it has no `pad_id`.

    Its facts are `size`, `end_ids` with the end of sentence first, and any of `start_id`,
    `unknown_id`, `prefix_ids`, and `between_ids`, which part the texts of a pair.
    """

    unit, keeps_end = "tokens", True
    pad_id: int | None = None

    def __init__(self, data: bytes) -> None:
        self._data, self.facts = data, json.loads(data)
        self.eos_id, self.prefix_ids = self.end_ids[0], self.facts.get("prefix_ids", [])
        self.start_id, self.unknown_id = self.facts.get("start_id"), self.facts.get("unknown_id")

    @classmethod
    def of(cls, facts: Mapping[str, Any]) -> Self:
        return cls(json.dumps(facts, sort_keys=True).encode())

    @classmethod
    def from_bytes(cls, data: bytes) -> Self:
        try:
            return cls(data)
        except (KeyError, TypeError) as error:
            raise ValueError(f"it lacks {error}") from None

    def to_bytes(self) -> bytes:
        return self._data

    @property
    def vocab_size(self) -> int:
        return int(self.facts["size"])

    @property
    def end_ids(self) -> tuple[int, ...]:
        return tuple(self.facts["end_ids"])

    @property
    def between_ids(self) -> Sequence[int]:
        return list(self.facts.get("between_ids", self.end_ids[:1]))

    def cut(self, ids: Any, length: int) -> list[int]:
        return self.cut_pair(ids, length)


class TokenizerVocabulary(PretrainedVocabulary):
    """Runs the text of a `tokenizer.json`, which is its fact `tokenizer`.

    A language model's also has `empty_ids`, which stand for an empty prompt, and may have a
    `chat_template` and its `special_tokens`. NLLB's has `language_ids`.
    """

    kind = "tokenizer"

    def __init__(self, data: bytes) -> None:
        super().__init__(data)
        self.first_is_given = "empty_ids" in self.facts
        self.has_chat_template = bool(self.facts.get("chat_template"))

    @functools.cached_property
    def _tokenizer(self) -> Any:
        return import_extra("tokenizers", "pretrained").Tokenizer.from_str(self.facts["tokenizer"])

    def encode(self, text: str) -> list[int]:
        utf8(text)
        ids = self._tokenizer.encode(text, add_special_tokens=False).ids
        if (last := max(ids, default=0)) >= self.vocab_size:
            raise UserError(f"The model has no row for the token {self.token(last)!r}.")
        return ids

    def encode_with_eos(self, text: str) -> list[int]:
        """A text that names its language does not get the usual one."""
        ids = self.encode(text)
        has_language = ids and ids[0] in self.facts.get("language_ids", ())
        return [*([] if has_language else self.prefix_ids), *ids, self.end_ids[0]]

    def encode_start(self, text: str) -> list[int]:
        return super().encode_start(text) or self.facts.get("empty_ids", [])

    def decode(self, ids: Iterable[int]) -> str:
        return str(
            self._tokenizer.decode([int(i) for i in ids if i >= 0], skip_special_tokens=True)
        )

    @functools.cached_property
    def mask_ids(self) -> Sequence[int]:
        tokens = "[MASK]", "<mask>", *(f"<extra_id_{index}>" for index in range(100))
        found = map(self._tokenizer.token_to_id, tokens)
        return [each for each in found if each is not None and each < self.vocab_size]

    def token(self, index: int) -> str:
        return str(self._tokenizer.id_to_token(index))

    def words(self, text: str) -> Iterator[tuple[int, int, int]]:
        """For each word: the index of its first token, and its start and end in the text."""
        found = self._tokenizer.encode(text, add_special_tokens=False)
        words: dict[Any, tuple[int, int, int]] = {}
        for index, (word, (start, end)) in enumerate(
            zip(found.word_ids, found.offsets, strict=True)
        ):
            words[word] = (*words.get(word, (index, start))[:2], end)
        return iter(words.values())

    def encode_chat(self, messages: chats.Messages) -> list[int]:
        """The prompt that asks for the next answer."""
        return self.encode(self._rendered(messages, asks=True)) or self.facts["empty_ids"]

    def encode_answer(self, messages: chats.Messages) -> list[int]:
        """The ids of the last message as they follow the prompt for it, up to their end."""
        prompt, whole = self._rendered(messages[:-1], True), self._rendered(messages, False)
        text = whole.removeprefix(prompt) if whole.startswith(prompt) else messages[-1]["content"]
        ids = self.encode_rest(text)
        ends = [index for index, each in enumerate(ids) if each in self.end_ids]
        return ids[: ends[-1] + 1] if ends else [*ids, self.end_ids[0]]

    def _rendered(self, messages: chats.Messages, asks: bool) -> str:
        """With no template, a line feed follows each question, and the end each answer."""
        if not self.has_chat_template:
            start, end = ("".join(map(self.token, x)) for x in (self.prefix_ids, self.end_ids[:1]))
            ends = (end if each["role"] == "assistant" else "\n" for each in messages)
            return start + "".join(x["content"] + y for x, y in zip(messages, ends, strict=True))
        values = {"messages": messages, "add_generation_prompt": asks, "tools": None}
        return chats.render(self.facts["chat_template"], self.facts["special_tokens"] | values)


class MarianVocabulary(PretrainedVocabulary):
    """SentencePiece cuts the text by the fact `pieces`, and the fact `ids` numbers the parts."""

    kind = "marian"
    _SPECIAL = re.compile("(</s>|<unk>|<pad>)")

    def __init__(self, data: bytes) -> None:
        super().__init__(data)
        self._ids: dict[str, int] = self.facts["ids"]
        self._tokens = {i: x for x, i in self._ids.items() if not self._SPECIAL.fullmatch(x)}
        model = base64.b64decode(self.facts["pieces"])
        self._pieces = sentencepiece.SentencePieceProcessor(model_proto=model)

    @functools.cached_property
    def meaning(self) -> str:
        parts = [self.vocab_size, self._ids, bool(self.facts.get("has_own_table"))]
        return hashlib.sha256(json.dumps(parts).encode()).hexdigest()

    def encode(self, text: str) -> list[int]:
        pieces = []
        for index, part in enumerate(self._SPECIAL.split(text)):
            if language := re.match(">>.*?<<", part, re.DOTALL):
                pieces.append(language[0])
                part = part[language.end() :]
            pieces += [part] if index % 2 else self._pieces.encode(utf8(part), out_type=str)
        return [self._ids.get(piece, self.facts["unknown_id"]) for piece in pieces]

    def decode(self, ids: Iterable[int]) -> str:
        pieces = [self._tokens[i] for i in ids if i in self._tokens]
        return str(self._pieces.decode_pieces(pieces)).replace("\u2581", " ").strip()
