"""Runs a model's search or scoring over lists of examples, in batches of like length."""

import collections
import dataclasses
import logging
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from t2t.data_generators.reading.batching import input_cut
from t2t.errors import UserError
from t2t.features import Padded, batch_signature
from t2t.models.model import Model
from t2t.models.prediction import Prediction
from t2t.search.options import WIDEST_BEAM, DecodeOptions
from t2t.search.task import KEYS_A_SEED, Request

_log = logging.getLogger(__name__)

# A batch has fewer rows where they are longer or their beam is wider, which bounds its memory.
_TOKENS_A_ROW, _BEAM_A_ROW = 128, 8
_MOST_NAMED = 20
_GRAPHS_KEPT = 16
# These act outside the graph, so a graph serves for any value of them.
_OUTSIDE = {"seed": 0, "extra_length": None, "max_length": None, "max_input_size": 0}
_OUTSIDE |= {"batch_size": 0, "channel": -1, "truncate": False, "write_beam_scores": False}

_NOTES = {
    "refused": "%d input(s) exceed max_input_size, and got no output: %s. Raise that decode "
    "hparam, or set truncate=true.",
    "long_targets": "%d target(s) exceed max_input_size tokens and scored nan: %s. That decode "
    "hparam raises it.",
    "truncated": "%d input(s) were cut to max_input_size, as truncate allows: %s.",
    "cut_as_trained": "%d input(s) were cut to the length that training cut them to: %s.",
    "long_outputs": "%d output(s) were cut at the length limit: %s. The decode hparams "
    "extra_length and max_length raise it.",
    "unknown": "%d input(s) hold tokens that are not in the vocabulary: %s.",
}

# The ids or values of each feature. For a language model, "targets" is the prompt when decoding.
Example = Mapping[str, Any]


class Output(NamedTuple):
    ids: list[int]  # With no prompt and no end of sentence.
    score: float


class CutOutput(Output):
    """One that met the length limit before its end."""


def is_classifier(model: Model) -> bool:
    targets = model.features.get("targets")
    return bool(targets and targets.vocabulary and targets.vocabulary.eos_id is None)


def fitted(model: Model, options: DecodeOptions) -> DecodeOptions:
    """By default an input may be as long as in training, and a list holds every class."""
    changes = {}
    if "max_input_size" in options.unset:
        trained = math.ceil(model.hparams.max_length / model.input_stride)
        changes["max_input_size"] = max(options.max_input_size, trained)
    is_list = options.return_beams and not options.temperature
    if "beam_size" in options.unset and is_list and is_classifier(model):
        changes["beam_size"] = min(model.vocab_dim("targets").size or 0, WIDEST_BEAM)
    return dataclasses.replace(options, **changes)  # type: ignore[arg-type]


class Decoding:
    """Traces once for each set of options, and notes the examples that had trouble."""

    def __init__(self, model: Model) -> None:
        self._model = model
        self._inputs = {n: f for n, f in model.features.items() if f.role == "input"}
        self.trained_cut = input_cut(model.hparams, model.features)
        self._searches: dict[DecodeOptions, Callable] = {}
        self._scorers: dict[tuple[str, int], Callable] = {}
        self._counts: collections.Counter[str] = collections.Counter()
        self._names: dict[str, list[str]] = collections.defaultdict(list)
        self.name_of: Callable[[int], str] = lambda key: f"input {key}"

    def decode(
        self,
        examples: Sequence[Example],
        options: DecodeOptions,
        keys: Sequence[int],
        before_batch: Callable[[], None] = lambda: None,
    ) -> list[list[Output]]:
        """Returns each example's outputs, the best first, or none if it is too long.

        Its key and the seed fix its sampling.
        """
        targets, options = self._model.features["targets"], fitted(self._model, options)
        eos_id = targets.vocabulary.eos_id if targets.vocabulary else None
        results: list[list[Output]] = [[] for _ in examples]
        for rows, fits in self._batches(examples, options, keys, options.beam_size):
            before_batch()
            batch = self.batch([{name: each[name] for name in self._inputs} for each in fits])
            prompts = [each.get("targets", ()) for each in fits]
            limits = [
                targets.dims[0].size or options.output_limit(self._positions(x)) for x in fits
            ]
            seeded = tf.constant([keys[row] + options.seed * KEYS_A_SEED for row in rows], tf.int64)
            request = Request(Padded.from_rows(prompts), tf.constant(limits), seeded)
            ids, lengths, scores = (x.numpy() for x in self.search(options)(batch, request))
            if np.isnan(scores).any() or (scores[:, 0] == -math.inf).any():
                raise UserError("The model gives no finite scores. Are its weights damaged?")
            for row, index in enumerate(rows):
                for beam in range(options.beam_size if options.return_beams else 1):
                    found = ids[row, beam, len(prompts[row]) : lengths[row, beam]].tolist()
                    if has_end := found[-1:] == [eos_id]:
                        found.pop()
                    if (score := float(scores[row, beam])) > -math.inf:
                        kind = Output if has_end or eos_id is None else CutOutput
                        results[index].append(kind(found, score))
                if isinstance(results[index][0], CutOutput):
                    self.note("long_outputs", keys[index])
        return results

    def score(
        self, examples: Sequence[Example], options: DecodeOptions, keys: Sequence[int] = ()
    ) -> list[float]:
        """Returns the log-probability of each example's targets, or NaN if it is too long."""
        scores, options, kept = [math.nan] * len(examples), fitted(self._model, options), []
        keys = keys or range(len(examples))
        for index, example in enumerate(examples):
            if len(example["targets"]) > options.max_input_size:
                self.note("long_targets", keys[index])
            else:
                kept.append(index)
        given, keys = [examples[i] for i in kept], [keys[i] for i in kept]
        for rows, fits in self._batches(given, options, keys, 1):
            found = self._scorer(options)(self.batch(fits)).numpy()
            for row, score in zip(rows, found, strict=True):
                scores[kept[row]] = float(score)
        return scores

    def _batches(
        self, examples: Sequence[Example], options: DecodeOptions, keys: Sequence[int], beam: int
    ) -> Iterator[tuple[list[int], list[Example]]]:
        """The indices of examples that are not too long, and those examples after any cut."""
        bounded = (self.bounded(x, options, key) for x, key in zip(examples, keys, strict=True))
        fits = [(index, each) for index, each in enumerate(bounded) if each is not None]
        size = options.batch_size * _BEAM_A_ROW // max(beam, _BEAM_A_ROW)
        for rows in batches([each for _, each in fits], size, self._model.input_stride):
            yield [fits[row][0] for row in rows], [fits[row][1] for row in rows]

    def batch(self, examples: Sequence[Example]) -> dict[str, Padded]:
        return {
            name: Padded.from_rows((x[name] for x in examples), self._model.features[name].dtype)
            for name in examples[0]
        }

    def _positions(self, example: Example) -> int:
        return math.ceil(len(example.get("inputs", ())) / self._model.input_stride)

    def note(self, kind: str, key: int) -> None:
        self._counts[kind] += 1
        if len(self._names[kind]) < _MOST_NAMED:
            self._names[kind].append(self.name_of(key))

    def warn(self) -> int:
        """Reports the notes since the last report. Returns how many examples got no result."""
        for kind, count in self._counts.items():
            names = sorted(self._names[kind], key=lambda name: (len(name), name))
            _log.warning(_NOTES[kind], count, ", ".join(names) + ", ..." * (count > len(names)))
        failures = self._counts["refused"] + self._counts["long_targets"]
        self._counts.clear()
        self._names.clear()
        return failures

    def limit(self, options: DecodeOptions) -> int:
        """The most tokens or frames that the model is given."""
        return fitted(self._model, options).max_input_size * self._model.input_stride

    def cuts(self, options: DecodeOptions) -> bool:
        """Whether an input of any length is cut to fit, and not refused."""
        return options.truncate or 0 < self.trained_cut <= self.limit(options)

    def bounded(self, example: Example, options: DecodeOptions, key: int) -> Example | None:
        """None if it is too long. A cut input keeps its start, and a cut prompt its end."""
        bounded, limit, notes = {}, self.limit(options), set()
        for name, ids in example.items():
            feature = self._model.features[name]
            if name == "inputs" and 0 < self.trained_cut < len(ids):
                notes.add("cut_as_trained")
                ids = ids[: self.trained_cut]
            if feature.is_sequence and len(ids) > limit:
                if not options.truncate:
                    self.note("refused", key)
                    return None
                notes.add("truncated")
                end = [ids[-1]] if feature.vocabulary else []
                ids = ids[-limit:] if name == "targets" else [*ids[: limit - len(end)], *end]
            if feature.vocabulary and feature.vocabulary.unknown_id in np.ravel(ids):
                notes.add("unknown")
            bounded[name] = ids
        for kind in sorted(notes):
            self.note(kind, key)
        return bounded

    def search(self, options: DecodeOptions) -> Callable:
        options = dataclasses.replace(fitted(self._model, options), **_OUTSIDE, unset=frozenset())  # type: ignore[arg-type]
        if (search := self._searches.pop(options, None)) is None:
            each, keys = (tf.TensorSpec([None], dtype) for dtype in (tf.int32, tf.int64))
            prompts = tf.TensorSpec([None, 0 if self._inputs else None], tf.int64)
            search = Prediction(
                self._model,
                options,
                lambda batch, request, context: self._model.decode(
                    batch, request, options, context
                ),
                [batch_signature(self._inputs), Request(Padded(prompts, each), each, keys)],
            )
        self._searches = dict([*self._searches.items(), (options, search)][-_GRAPHS_KEPT:])
        return search

    def _scorer(self, options: DecodeOptions) -> Callable:
        if (key := (options.precision, options.crops)) not in self._scorers:
            features = {**self._inputs, "targets": self._model.features["targets"]}
            signature = [batch_signature(features)]
            self._scorers[key] = Prediction(self._model, options, self._model.score, signature)
        return self._scorers[key]


def batches(examples: Sequence[Example], batch_size: int, stride: int = 1) -> Iterator[list[int]]:
    """Groups the indices of examples, the longest first."""
    lengths = [max(map(len, example.values()), default=0) // stride for example in examples]
    order = sorted(range(len(examples)), key=lambda index: -lengths[index])
    start = 0
    while start < len(order):
        size = max(1, batch_size * _TOKENS_A_ROW // max(lengths[order[start]], _TOKENS_A_ROW))
        yield order[start : start + size]
        start += size
