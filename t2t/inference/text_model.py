"""Lines of text to ids or media, and ids to text, around one model."""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from t2t.data_generators import media, sentences
from t2t.errors import UserError
from t2t.features import Vocabulary
from t2t.inference.media_files import MediaFiles
from t2t.models.decoding import Decoding, Example
from t2t.models.model import Model
from t2t.search.beam import length_penalty
from t2t.search.options import DecodeOptions


class Candidate(NamedTuple):
    text: str
    score: float


class TextModel:
    """Its warnings wait for `warn`. A `rescorer` ranks the candidates in place of the model."""

    def __init__(self, model: Model, rescorer: "TextModel | None" = None) -> None:
        self.model, self._rescorer = model, rescorer
        self._decoding, self.files = Decoding(model), MediaFiles()
        inputs = [name for name, each in model.features.items() if each.role == "input"]
        if inputs not in ([], ["inputs"]):
            raise UserError(f"A line of text cannot give all of these inputs: {', '.join(inputs)}.")
        self.takes_files = bool(inputs) and model.features["inputs"].is_media
        self._inputs = self.vocabulary("inputs") if inputs and not self.takes_files else None
        self._targets = self.vocabulary("targets")
        self.has_inputs = bool(inputs)

    def vocabulary(self, name: str) -> Vocabulary:
        feature = self.model.features.get(name)
        if feature is None or feature.vocabulary is None:
            raise UserError(f"This run cannot decode text: it has no {name} with a vocabulary.")
        return feature.vocabulary

    def source(self, text: str) -> dict[str, Any]:
        """The features that a line gives. A file that is skipped gives none."""
        if self.takes_files:
            feature = self.model.features["inputs"]
            values = self.files.read(text, lambda path: media.values_of(path, feature))
            return {} if values is None else {"inputs": values}
        if self._inputs is None:
            return {"targets": self._targets.encode(text)}
        if (feature := self.model.features["inputs"]).has_sentences:
            return {"inputs": sentences.encode(text, feature) or sentences.blank(feature)}
        return {"inputs": self._inputs.encode_with_eos(text.strip())}

    def source_unless_blank(self, text: str) -> dict[str, Any]:
        """No model has seen a blank input, so whatever it said for one would be made up."""
        return self.source(text) if text.strip() or not self.has_inputs else {}

    def prepare(self, options: DecodeOptions) -> None:
        """Traces the search now, and not at its first use."""
        self._decoding.search(options)

    def candidates(
        self, examples: Sequence[Example], options: DecodeOptions, first_key: int
    ) -> list[list[Candidate]]:
        """An empty example gets none."""
        return [[each for each, _ in row] for row in self._found(examples, options, first_key)]

    def _found(
        self, examples: Sequence[Example], options: DecodeOptions, first_key: int
    ) -> list[list[tuple[Candidate, list[int]]]]:
        """Each candidate with its ids, those of any prompt included."""
        rows = [row for row, example in enumerate(examples) if example]
        keys = [first_key + row for row in rows]
        found = self._decoding.decode([examples[row] for row in rows], options, keys)
        results: list[list[tuple[Candidate, list[int]]]] = [[] for _ in examples]
        for row, outputs in zip(rows, found, strict=True):
            # Decoded with its prompt, a continuation keeps the space that it starts with.
            prompt = list(examples[row].get("targets", ()))
            start = len(self._targets.decode(prompt))
            results[row] = [
                (Candidate(self._targets.decode(prompt + ids)[start:], score), prompt + ids)
                for ids, score in outputs
            ]
        return results

    def n_best(
        self,
        texts: Sequence[str],
        options: DecodeOptions,
        first_key: int = 0,
        show: Callable[[int, Example], None] | None = None,
    ) -> list[list[Candidate]]:
        """`show` gets each text's number, from `first_key + 1`, and its ids and best output's."""
        examples = [self.source_unless_blank(text) for text in texts]
        wanted = dataclasses.replace(options, return_beams=True) if self._rescorer else options
        found = self._found(examples, wanted, first_key)
        results = [[each for each, _ in row] for row in found]
        if self._rescorer:
            results = self._rescorer._ranked(texts, results, options)
        end = [] if self._targets.eos_id is None else [self._targets.eos_id]
        for row, example in enumerate(examples):
            if show and example:
                ids = next(ids for each, ids in found[row] if each.text == results[row][0].text)
                seen = Decoding(self.model).bounded(example, options)
                show(first_key + row + 1, {**seen, "targets": ids + end})
        return results

    def _ranked(
        self, inputs: Sequence[str], candidates: list[list[Candidate]], options: DecodeOptions
    ) -> list[list[Candidate]]:
        """Orders the distinct texts by this model's log-probability, over the length penalty."""
        pairs = [*dict.fromkeys((i, each.text) for i, row in enumerate(candidates) for each in row)]
        scores = self.score([inputs[i] for i, _ in pairs], [text for _, text in pairs], options)
        lengths = [len(self._targets.encode_with_eos(text.strip())) for _, text in pairs]
        penalties = length_penalty(lengths, options.alpha).numpy().tolist() if pairs else []
        rows: list[list[Candidate]] = [[] for _ in candidates]
        for (index, text), score, penalty in zip(pairs, scores, penalties, strict=True):
            rows[index].append(Candidate(text, -math.inf if math.isnan(score) else score / penalty))
        count = options.beam_size if options.return_beams else 1
        return [sorted(row, key=lambda each: -each.score)[:count] for row in rows]

    def score(
        self, inputs: Sequence[str], targets: Sequence[str], options: DecodeOptions
    ) -> list[float]:
        """A language model ignores `inputs`, and takes its text exactly as it stands."""
        texts = (each.strip() if self.has_inputs else each for each in targets)
        examples = [{"targets": self._targets.encode_with_eos(text)} for text in texts]
        if not self.has_inputs:
            return self._decoding.score(examples, options)
        kept = {i: x | examples[i] for i, x in enumerate(map(self.source, inputs)) if x}
        scores = dict(zip(kept, self._decoding.score([*kept.values()], options), strict=True))
        return [scores.get(index, math.nan) for index in range(len(examples))]

    def warn(self) -> None:
        self._decoding.warn()
        self.files.warn()
        if self._rescorer:
            self._rescorer.warn()
