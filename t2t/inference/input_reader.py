"""What a line of input becomes: ids, or the values of the file that it names."""

import dataclasses
import math
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from t2t.data_generators.media_files import media
from t2t.data_generators.vocabularies import chats, sentences, words
from t2t.errors import UserError, excerpt
from t2t.features import SCORED, normalized
from t2t.inference import paragraphs
from t2t.inference.media_files import MediaFiles
from t2t.models.abilities import Embeds
from t2t.models.limits import Limits, Paragraph, transcribes
from t2t.models.model import Model, is_classifier, is_headless, is_searched, is_tagger, task_of
from t2t.search.options import DecodeOptions
from t2t.speech.recordings import Recording

# For each token that an input may have. It keeps a huge text from being tokenized at all.
_CHARACTERS_A_TOKEN = 64
_LONGEST_PARAGRAPH = 2**20  # Characters.

# A text or a path, a pair of texts, or a chat's messages.
Input = str | tuple[str, str] | chats.Messages


def checked_input(given: Any) -> Input:
    match given:
        case str() | os.PathLike():
            return os.fspath(given)
        case [str(first), str(second)]:
            return first, second
        case [Mapping(), *_]:
            return chats.checked(given)
    raise UserError(
        "An input is a string, a path, a pair of strings or a list of messages, not "
        f"{excerpt(given)}."
    )


class InputReader:
    """Makes the examples that a `Decoding` takes.

    Attributes:
        given: The feature that a line becomes: the inputs, or a language model's prompt.
        answers: Whether it is a language model that was tuned to answer. It takes a text as a
            user's message.
    """

    def __init__(self, model: Model, decoding: Limits) -> None:
        self._model, self._decoding, self.files = model, decoding, MediaFiles()
        inputs = [name for name, each in model.features.items() if each.role == "input"]
        if inputs not in ([], ["inputs"]):
            raise UserError(f"A line of text cannot give all of these inputs: {', '.join(inputs)}.")
        self.has_inputs, self.is_classifier = bool(inputs), is_classifier(model)
        self.given = model.features["inputs" if inputs else "targets"]
        self.takes_files, self.transcribes = self.given.is_media, transcribes(model)
        self._reader: Any = model.vocabulary_of(
            "inputs" if inputs and not self.takes_files else "targets"
        )
        self._cases = str.maketrans(getattr(self._reader, "other_cases", {}))

        self.answers = not inputs and SCORED in model.features and self._reader.first_is_given
        self.takes_chats = self.answers or getattr(self._reader, "has_chat_template", False)
        is_public_encoder = isinstance(model, Embeds) and self._reader.keeps_end
        self._is_tagger = is_tagger(model)
        self.takes_pairs = self.given.is_pair or (is_public_encoder and not self._is_tagger)
        self._needs_text = (self.has_inputs and not is_headless(model)) or self.answers
        self.has_probabilities = self.is_classifier or task_of(model) == "multi"

    def source(self, given: Input, options: DecodeOptions) -> dict[str, Any] | None:
        """An input's features: none for a file that is skipped, and None if it is too long."""
        if options.split_sentences:
            return self._paragraph(given, options)
        if isinstance(given, list):
            return self._chat(given, options)
        if isinstance(given, tuple) and not self.takes_pairs:
            raise UserError(
                "Only a pretrained encoder, or a model that was trained on pairs, takes a pair."
            )
        if isinstance(given, str) and self.given.is_pair:
            raise UserError(
                f"This model takes pairs of texts, which a tab parts, unlike {excerpt(given)}."
            )
        if isinstance(given, str) and self.takes_files:
            return self.files.read(given, lambda path: self.of_file(path, options)) or {}
        texts, most = [given] if isinstance(given, str) else given, self._most_characters(options)
        if max(map(len, texts)) > most and not self._decoding.cuts(options):
            return None
        if isinstance(given, str) and self._is_tagger:
            ids, found = self.words_of(given[:most], options)
            return {"inputs": ids, SCORED: words.marks(given, len(ids), found)}
        text, *second = (self._prepared(x[:most] if self.has_inputs else x[-most:]) for x in texts)
        text = self._prefix(text, options) + text
        if self.answers:
            return self._chat([{"role": "user", "content": text}], options)
        if not self.has_inputs:
            return {"targets": self._reader.encode_start(text)}
        if self.given.has_sentences:
            return {"inputs": sentences.encode(text, self.given) or [sentences.row([], self.given)]}
        if second:
            return {"inputs": self._reader.encode_pair(text, *second)}
        return {"inputs": self._reader.encode_with_eos(text)}

    def _paragraph(self, given: Input, options: DecodeOptions) -> Paragraph | None:
        is_plain = self.has_inputs and not (self.takes_files or self.given.has_sentences)
        if (
            not (is_plain and isinstance(given, str) and is_searched(self._model))
            or self.is_classifier
        ):
            raise UserError("split_sentences is for a model that turns one text into another.")
        if len(given) > _LONGEST_PARAGRAPH:
            return None
        # A part's prefix that was typed with the text goes before each sentence.
        typed = "" if options.part else self._typed_prefix(given)
        found, gaps = paragraphs.split(given.lstrip().removeprefix(typed) if typed else given)
        own = dataclasses.replace(options, split_sentences=False)
        return Paragraph([self.source(typed + each, own) for each in found], gaps)

    def _typed_prefix(self, text: str) -> str:
        found = (each for each in self.given.parts.values() if text.lstrip().startswith(each))
        return max(found, key=len, default="")

    def _prefix(self, text: str, options: DecodeOptions) -> str:
        """Where every part of a mixture had its own, an input with none would be a guess."""
        prefixes = self.given.parts.values()
        if prefixes and all(prefixes) and not (options.part or self._typed_prefix(text)):
            if len({*prefixes}) > 1:
                raise UserError(
                    "Each part of this mixture has a prefix. Set the decode hparam part to one "
                    f"of: {', '.join(self.given.parts)}."
                )
            return self.given.prefix + min(prefixes)
        return self.given.prefix_of(options.part)

    def words_of(self, text: str, options: DecodeOptions) -> tuple[list[int], list[words.Word]]:
        """A tagger's ids for a text, and its words."""
        return words.encode(text.translate(self._cases), self._prefix(text, options), self.given)

    def _prepared(self, text: str) -> str:
        text = normalized(text, self.given.normal_form)
        text = text.translate(self._cases) if self._cases else text
        return self.given.trimmed(text) if self.has_inputs or self.answers else text

    def _chat(self, messages: chats.Messages, options: DecodeOptions) -> dict[str, Any] | None:
        if not self.takes_chats:
            raise UserError("This model has no chat template, and was not tuned on chats or pairs.")
        most = self._most_characters(options)
        if sum(len(each["content"]) for each in messages) > most:
            if not self._decoding.cuts(options):
                return None
            messages = [each | {"content": each["content"][-most:]} for each in messages]
        form = self.given.normal_form
        messages = [each | {"content": normalized(each["content"], form)} for each in messages]
        return {"targets": self._reader.encode_chat(messages)}

    def of_ids(self, ids: Sequence[int]) -> dict[str, Any]:
        """The same for a text that a client has tokenized."""
        size = self._reader.vocab_size
        if self.takes_files or self.given.has_sentences or not all(0 <= x < size for x in ids):
            raise UserError(f"This model takes no such ids. It has {size:,}.")
        return {"inputs" if self.has_inputs else "targets": list(ids)}

    def of_file(self, source: Path | bytes, options: DecodeOptions) -> dict[str, Any]:
        """Only a recording to transcribe may be given as its file's contents."""
        feature = self.given
        if feature.audio and options.channel >= 0:
            audio = dataclasses.replace(feature.audio, channel=options.channel)
            feature = dataclasses.replace(feature, audio=audio)
        if isinstance(source, Path) and (source.suffix.lower() == ".npy" or not self.transcribes):
            return {"inputs": media.values_of(source, feature)}
        recording = Recording.read(source, feature, self._decoding.limit(options))
        is_cut = options.truncate and len(recording["inputs"]) > self._decoding.limit(options)
        return {**recording} if is_cut else recording

    def _most_characters(self, options: DecodeOptions) -> int:
        return (
            self._decoding.limit(options) * math.prod(self.given.frame_shape) * _CHARACTERS_A_TOKEN
        )

    def source_unless_blank(self, given: Input, options: DecodeOptions) -> dict[str, Any] | None:
        """No model has seen a blank input, so whatever it said for one would be made up."""
        is_text = not isinstance(given, list)
        is_blank = self._needs_text and not "".join(given).strip() if is_text else not given  # type: ignore[arg-type]
        return {} if is_blank else self.source(given, options)

    def target(self, text: str, options: DecodeOptions, goes_on: bool = False) -> Sequence[int]:
        """The ids of a text to score. For too many characters, ids that are only too many."""
        if len(text) > self._most_characters(options):
            return range(len(text))
        vocabulary = self._model.vocabulary_of("targets")
        text = normalized(text, self._model.features["targets"].normal_form)
        if goes_on:
            return [*vocabulary.encode_rest(text), *vocabulary.end_ids[:1]]
        text = self._model.features["targets"].trimmed(text) if self.has_inputs else text
        return vocabulary.encode_scored(text)

    def limit_in_words(self, options: DecodeOptions) -> str:
        """The most that an input may hold, such as "1,023 characters"."""
        limit, audio = self._decoding.limit(options), self.given.audio
        if audio:
            return f"{limit * audio.hop_ms // 1000:,} seconds"
        if self.takes_files or self.given.has_sentences:
            return f"{limit:,} {'frames' if self.takes_files else 'sentences'}"
        added = self.has_inputs + len(self._reader.prefix_ids)
        words = f"{limit - added:,} {self._reader.unit}"
        positions = f", as the model has {self._model.position_limit:,} positions"
        return words + positions * self._decoding.is_at_positions(options)

    def unknown_in(self, text: Input) -> list[str]:
        """The characters or words of an input that the vocabulary lacks."""
        if (
            self.takes_files
            or (unknown := self._reader.unknown_id) is None
            or not isinstance(text, str)
        ):
            return []
        text = self.given.trimmed(self._prepared(text))
        text = " ".join(sentences.split(text)) if self.given.has_sentences else text
        parts = dict.fromkeys(getattr(self._reader, "split", str.split)(text))
        return [part for part in parts if unknown in self._reader.encode(part)]
