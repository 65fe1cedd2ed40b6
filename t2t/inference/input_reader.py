"""What a line of input becomes: ids, or the values of the file that it names."""

import dataclasses
import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from t2t.data_generators.media_files import media
from t2t.data_generators.vocabularies import sentences
from t2t.errors import UserError
from t2t.inference.media_files import MediaFiles
from t2t.models.decoding import Decoding, is_classifier
from t2t.models.model import Model
from t2t.search.options import DecodeOptions

# For each token that an input may have. It keeps a huge text from being tokenized at all.
_CHARACTERS_A_TOKEN = 64


class InputReader:
    """Makes the examples that a `Decoding` takes.

    Attributes:
        given: The feature that a line becomes: the inputs, or a language model's prompt.
    """

    def __init__(self, model: Model, decoding: Decoding) -> None:
        self._model, self._decoding, self.files = model, decoding, MediaFiles()
        inputs = [name for name, each in model.features.items() if each.role == "input"]
        if inputs not in ([], ["inputs"]):
            raise UserError(f"A line of text cannot give all of these inputs: {', '.join(inputs)}.")
        self.has_inputs, self.is_classifier = bool(inputs), is_classifier(model)
        self._targets = model.vocabulary_of("targets")
        self.given = model.features["inputs" if inputs else "targets"]
        self.takes_files = self.given.is_media
        self._reader = model.vocabulary_of(
            "inputs" if inputs and not self.takes_files else "targets"
        )
        self._cases = str.maketrans(getattr(self._reader, "other_cases", {}))

    def source(self, text: str, options: DecodeOptions) -> dict[str, Any] | None:
        """The features that a line gives: none for a file that is skipped, and None if too long."""
        if self.takes_files:
            values = self.files.read(text, lambda path: self.values_of(path, options))
            return {} if values is None else {"inputs": values}
        if len(text) > (most := self._most_characters(options)):
            if not self._decoding.cuts(options):
                return None
            text = text[:most] if self.has_inputs else text[-most:]
        text = text.translate(self._cases) if self._cases else text
        if not self.has_inputs:
            return {"targets": self._reader.encode(text)}
        if self.given.has_sentences:
            return {"inputs": sentences.encode(text, self.given) or [sentences.row([], self.given)]}
        return {"inputs": self._reader.encode_with_eos(self.given.trimmed(text))}

    def values_of(self, path: Path, options: DecodeOptions) -> np.ndarray:
        feature = self.given
        if feature.audio and options.channel >= 0:
            audio = dataclasses.replace(feature.audio, channel=options.channel)
            feature = dataclasses.replace(feature, audio=audio)
        return media.values_of(path, feature)

    def _most_characters(self, options: DecodeOptions) -> int:
        return (
            self._decoding.limit(options) * math.prod(self.given.frame_shape) * _CHARACTERS_A_TOKEN
        )

    def source_unless_blank(self, text: str, options: DecodeOptions) -> dict[str, Any] | None:
        """No model has seen a blank input, so whatever it said for one would be made up."""
        return self.source(text, options) if text.strip() or not self.has_inputs else {}

    def target(self, text: str, options: DecodeOptions) -> Sequence[int]:
        """The ids of a text to score. For too many characters, ids that are only too many."""
        if len(text) > self._most_characters(options):
            return range(len(text))
        text = self._model.features["targets"].trimmed(text) if self.has_inputs else text
        return self._targets.encode_with_eos(text)

    def limit_in_words(self, options: DecodeOptions) -> str:
        """The most that an input may hold, such as "1,023 characters"."""
        limit, audio = self._decoding.limit(options), self.given.audio
        if audio:
            return f"{limit * audio.hop_ms // 1000:,} seconds"
        if self.takes_files or self.given.has_sentences:
            return f"{limit:,} {'frames' if self.takes_files else 'sentences'}"
        return f"{limit - self.has_inputs:,} {self._reader.unit}"

    def unknown_in(self, text: str) -> list[str]:
        """The characters or words of an input that the vocabulary lacks."""
        if self.takes_files or (unknown := self._reader.unknown_id) is None:
            return []
        text = self.given.trimmed(text).translate(self._cases)
        text = " ".join(sentences.split(text)) if self.given.has_sentences else text
        parts = dict.fromkeys(getattr(self._reader, "split", str.split)(text))
        return [part for part in parts if unknown in self._reader.encode(part)]
