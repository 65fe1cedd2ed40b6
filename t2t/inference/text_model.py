"""Lines of text to ids or media, and ids to text, around one model."""

import dataclasses
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from t2t.data_generators.media_files import media
from t2t.data_generators.vocabularies import sentences
from t2t.errors import UserError, excerpt
from t2t.features import Vocabulary
from t2t.inference.media_files import MediaFiles
from t2t.models.decoding import CutOutput, Decoding, Example, is_classifier
from t2t.models.model import Model
from t2t.search.beam import length_penalty
from t2t.search.options import DecodeOptions

# For each token that an input may have. It keeps a huge text from being tokenized at all.
_CHARACTERS_A_TOKEN = 64


class Candidate(NamedTuple):
    text: str
    score: float

    @property
    def probability(self) -> float:
        """Of a class, whose score is the logarithm of this."""
        return math.exp(self.score)


class Found(NamedTuple):
    candidate: Candidate
    ids: list[int]  # Those of any prompt included.
    is_cut: bool


class TextModel:
    """Its warnings wait for `warn`. A `rescorer` ranks the candidates in place of the model."""

    def __init__(self, model: Model, rescorer: "TextModel | None" = None) -> None:
        self.model, self._rescorer = model, rescorer
        self.decoding, self.files = Decoding(model), MediaFiles()
        inputs = [name for name, each in model.features.items() if each.role == "input"]
        if inputs not in ([], ["inputs"]):
            raise UserError(f"A line of text cannot give all of these inputs: {', '.join(inputs)}.")
        self.takes_files = bool(inputs) and model.features["inputs"].is_media
        self._targets = self.vocabulary("targets")
        self.has_inputs, self.is_classifier = bool(inputs), is_classifier(model)
        # What a line becomes: the inputs, or a language model's prompt.
        self.given = model.features["inputs" if inputs else "targets"]
        self._reader = self.vocabulary("inputs" if inputs and not self.takes_files else "targets")
        self._cases = str.maketrans(getattr(self._reader, "other_cases", {}))

    def vocabulary(self, name: str) -> Vocabulary:
        feature = self.model.features.get(name)
        if feature is None or feature.vocabulary is None:
            raise UserError(f"This run cannot decode text: it has no {name} with a vocabulary.")
        return feature.vocabulary

    def name_inputs(self, name_of: Callable[[int], str]) -> None:
        """Sets what warnings call the input with a key."""
        self.decoding.name_of = name_of
        if self._rescorer:
            self._rescorer.name_inputs(name_of)

    def source(self, text: str, options: DecodeOptions) -> dict[str, Any] | None:
        """The features that a line gives: none for a file that is skipped, and None if too long."""
        if self.takes_files:
            values = self.files.read(text, lambda path: self.values_of(path, options))
            return {} if values is None else {"inputs": values}
        if len(text) > (most := self._most_characters(options)):
            if not self.decoding.cuts(options):
                return None
            text = text[:most] if self.has_inputs else text[-most:]
        text = text.translate(self._cases) if self._cases else text
        if not self.has_inputs:
            return {"targets": self._reader.encode(text)}
        if self.given.has_sentences:
            return {"inputs": sentences.encode(text, self.given) or sentences.blank(self.given)}
        return {"inputs": self._reader.encode_with_eos(self.given.trimmed(text))}

    def values_of(self, path: Path, options: DecodeOptions) -> np.ndarray:
        feature = self.given
        if feature.audio and options.channel >= 0:
            audio = dataclasses.replace(feature.audio, channel=options.channel)
            feature = dataclasses.replace(feature, audio=audio)
        return media.values_of(path, feature)

    def _most_characters(self, options: DecodeOptions) -> int:
        return (
            self.decoding.limit(options) * math.prod(self.given.frame_shape) * _CHARACTERS_A_TOKEN
        )

    def source_unless_blank(self, text: str, options: DecodeOptions) -> dict[str, Any] | None:
        """No model has seen a blank input, so whatever it said for one would be made up."""
        return self.source(text, options) if text.strip() or not self.has_inputs else {}

    def fits(self, example: Example | None, options: DecodeOptions) -> bool:
        """Whether what `source` gave will be decoded."""
        if example is None or not self.given.is_sequence or self.decoding.cuts(options):
            return example is not None
        return all(len(each) <= self.decoding.limit(options) for each in example.values())

    def limit_in_words(self, options: DecodeOptions) -> str:
        """The most that an input may hold, such as "1,023 characters"."""
        limit, audio = self.decoding.limit(options), self.given.audio
        if audio:
            return f"{limit * audio.hop_ms // 1000:,} seconds"
        if self.takes_files or self.given.has_sentences:
            return f"{limit:,} {'frames' if self.takes_files else 'sentences'}"
        units = {"character": "characters", "bytes": "bytes", "tokens": "words"}
        return f"{limit - self.has_inputs:,} {units.get(self._reader.kind, 'parts of words')}"

    def unknown_in(self, text: str) -> list[str]:
        """The characters or words of an input that the vocabulary lacks."""
        if self.takes_files or (unknown := self._reader.unknown_id) is None:
            return []
        text = self.given.trimmed(text).translate(self._cases)
        text = " ".join(sentences.split(text)) if self.given.has_sentences else text
        parts = dict.fromkeys(text if self._reader.kind == "character" else text.split())
        return [part for part in parts if unknown in self._reader.encode(part)]

    def found(
        self, examples: Sequence[Example], options: DecodeOptions, keys: Sequence[int]
    ) -> list[list[Found]]:
        """An empty example gets none. Other ids may spell the same text, which then counts once."""
        rows = [row for row, example in enumerate(examples) if example]
        found = self.decoding.decode([examples[i] for i in rows], options, [keys[i] for i in rows])
        results: list[list[Found]] = [[] for _ in examples]
        for row, outputs in zip(rows, found, strict=True):
            # Decoded with its prompt, a continuation keeps the space that it starts with.
            prompt, seen = list(examples[row].get("targets", ())), set()
            start = len(self._targets.decode(prompt))
            for output in outputs:
                (ids, score), is_cut = output, isinstance(output, CutOutput)
                text = self._targets.decode(prompt + ids)[start:]
                if options.temperature or text not in seen:  # Samples count by how often they come.
                    results[row].append(Found(Candidate(text, score), prompt + ids, is_cut))
                seen.add(text)
        return results

    def _examples(
        self, sources: Iterable[Example | None], keys: Sequence[int]
    ) -> Iterator[Example]:
        for example, key in zip(sources, keys, strict=True):
            if example is None:
                self.decoding.note("refused", key)
            yield example or {}

    def n_best(
        self,
        texts: Sequence[str],
        options: DecodeOptions,
        first_key: int = 0,
        show: Callable[[int, Example], None] | None = None,
        refuses: bool = False,
    ) -> list[list[Candidate]]:
        """An input that is too long gets none or, if it `refuses`, raises before any is decoded.

        `show` gets each text's number, from `first_key + 1`, and its ids and best output's.
        """
        keys = range(first_key, first_key + len(texts))
        sources = [self.source_unless_blank(text, options) for text in texts]
        if refuses and (long := [i for i, x in enumerate(sources) if not self.fits(x, options)]):
            raise UserError(
                f"The inputs at {excerpt(long)} are longer than {self.limit_in_words(options)}. "
                "Raise max_input_size, or pass truncate=True."
            )
        examples = list(self._examples(sources, keys))
        wanted = dataclasses.replace(options, return_beams=True) if self._rescorer else options
        found = self.found(examples, wanted.seeded(), keys)
        results = [[each.candidate for each in row] for row in found]
        if self._rescorer:
            results = self._rescorer._ranked(texts, results, options, keys)
        end = [] if self._targets.eos_id is None else [self._targets.eos_id]
        for row, example in enumerate(examples):
            if show and results[row]:
                ids = next(x.ids for x in found[row] if x.candidate.text == results[row][0].text)
                seen = Decoding(self.model).bounded(example, options, row) or {}
                show(first_key + row + 1, {**seen, "targets": ids + end})
        return results

    def _ranked(
        self,
        inputs: Sequence[str],
        candidates: list[list[Candidate]],
        options: DecodeOptions,
        keys: Sequence[int],
    ) -> list[list[Candidate]]:
        """Orders the distinct texts by this model's log-probability, over the length penalty."""
        pairs = [*dict.fromkeys((i, each.text) for i, row in enumerate(candidates) for each in row)]
        sources, texts = [inputs[i] for i, _ in pairs], [text for _, text in pairs]
        scores = self.score(sources, texts, options, [keys[i] for i, _ in pairs])
        lengths = [len(self._target_ids(text, options)) for text in texts]
        penalties = length_penalty(lengths, options.alpha).numpy().tolist() if pairs else []
        rows: list[list[Candidate]] = [[] for _ in candidates]
        for (index, text), score, penalty in zip(pairs, scores, penalties, strict=True):
            rows[index].append(Candidate(text, -math.inf if math.isnan(score) else score / penalty))
        count = options.beam_size if options.return_beams else 1
        return [sorted(row, key=lambda each: -each.score)[:count] for row in rows]

    def _target_ids(self, text: str, options: DecodeOptions) -> Sequence[int]:
        """For a text of too many characters, ids that are only too many."""
        if len(text) > self._most_characters(options):
            return range(len(text))
        text = self.model.features["targets"].trimmed(text) if self.has_inputs else text
        return self._targets.encode_with_eos(text)

    def score(
        self,
        inputs: Sequence[str],
        targets: Sequence[str],
        options: DecodeOptions,
        keys: Sequence[int],
    ) -> list[float]:
        """A language model ignores `inputs`, and takes its text exactly as it stands."""
        examples = [{"targets": self._target_ids(text, options)} for text in targets]
        if not self.has_inputs:
            return self.decoding.score(examples, options, keys)
        sources = self._examples((self.source(text, options) for text in inputs), keys)
        kept = {i: {**x, **examples[i]} for i, x in enumerate(sources) if x}
        found = self.decoding.score([*kept.values()], options, [keys[i] for i in kept])
        scores = dict(zip(kept, found, strict=True))
        return [scores.get(index, math.nan) for index in range(len(examples))]

    def warn(self) -> int:
        """Returns how many inputs were too long to get a result."""
        self.files.warn()
        return self.decoding.warn() + (self._rescorer.warn() if self._rescorer else 0)
