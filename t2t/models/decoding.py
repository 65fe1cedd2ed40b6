"""Runs a model's search or scoring over lists of examples, in batches of like length."""

import collections
import dataclasses
import logging
import math
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from t2t.data_generators.reading.batching import input_cut
from t2t.errors import UserError
from t2t.features import Padded, batch_signature
from t2t.layers.module import Context
from t2t.models.model import Model, is_searched, search_of
from t2t.models.prediction import traced
from t2t.search import loop
from t2t.search.base import KEYS_A_SEED, Hypotheses, SearchRequest
from t2t.search.options import WIDEST_BEAM, DecodeOptions

_log = logging.getLogger(__name__)

# A batch has fewer rows where they are longer or their beam is wider, which bounds its memory.
_TOKENS_A_ROW, _BEAM_A_ROW = 128, 8
_MOST_NAMED = 20
_GRAPHS_KEPT = 16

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
# An empty one gets no result. None stands for one that was too long even to tokenize.
Example = Mapping[str, Any]


class Output(NamedTuple):
    ids: list[int]  # With no prompt and no end of sentence.
    score: float
    text: str
    is_cut: bool  # It met the length limit before its end.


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
        self._graphs: dict[Any, Any] = {}
        self._counts: collections.Counter[str] = collections.Counter()
        self._names: dict[str, list[str]] = collections.defaultdict(list)
        self.name_of: Callable[[int], str] = lambda key: f"input {key}"

    def decode(
        self,
        examples: Sequence[Example | None],
        options: DecodeOptions,
        keys: Sequence[int],
        before_batch: Callable[[], None] = lambda: None,
    ) -> list[list[Output]]:
        """Returns each example's outputs, the best first, or none if it is too long.

        Its key and the seed fix its sampling.
        """
        options = fitted(self._model, options)
        results: list[list[Output]] = [[] for _ in examples]
        for rows, fits in self._batches(examples, options, keys, options.beam_size):
            before_batch()
            found = self.search(options)(*self._asked(fits, options, [keys[i] for i in rows]))
            for row, outputs in zip(rows, self._outputs(found, fits, options), strict=True):
                results[row] = outputs
                if outputs[0].is_cut:
                    self.note("long_outputs", keys[row])
        return results

    def stream(self, example: Example | None, options: DecodeOptions, key: int) -> Iterator[str]:
        """Yields the best output in pieces, each as soon as no later step can change it."""
        options, said = fitted(self._model, dataclasses.replace(options, return_beams=False)), ""
        if not is_searched(self._model):
            yield from (each.text for each in self.decode([example], options, [key])[0])
            return
        start, step = self._kept(("steps", options.in_graph()), self._traced_steps)
        for _, fits in self._batches([example], options, [key], 1):
            (given, progress, state), is_running = start(*self._asked(fits, options, [key])), True
            while is_running:
                progress, state, found = step(given, progress, state)
                [[best]] = self._outputs(found, fits, options)
                text, is_running = best.text, progress.running.numpy().any()
                if is_running:  # A character may still lack its last bytes.
                    alive = zip(*(x[0].numpy() for x in progress.alive), strict=True)
                    others = (self._text(ids[:n], fits[0]) for ids, n, x in alive if x > -math.inf)
                    text = os.path.commonprefix([text, *others]).rstrip("\ufffd")  # noqa: RUF071
                if len(text) > len(said):
                    yield text[len(said) :]
                    said = text
            if best.is_cut:
                self.note("long_outputs", key)

    def score(
        self, examples: Sequence[Example | None], options: DecodeOptions, keys: Sequence[int] = ()
    ) -> list[float]:
        """Returns the log-probability of each example's targets, or NaN if it is too long."""
        scores, options = [math.nan] * len(examples), fitted(self._model, options)
        examples, keys = list(examples), keys or range(len(examples))
        for index, example in enumerate(examples):
            if example and len(example["targets"]) > options.max_input_size:
                self.note("long_targets", keys[index])
                examples[index] = {}
        plain = DecodeOptions.create(f"precision={options.precision},crops={options.crops}")
        for rows, fits in self._batches(examples, options, keys, 1):
            scorer = self._kept(("score", plain), self._traced_score)
            for row, score in zip(rows, scorer(self.batch(fits)).numpy(), strict=True):
                scores[row] = float(score)
        return scores

    def _asked(
        self, examples: Sequence[Example], options: DecodeOptions, keys: Sequence[int]
    ) -> tuple[dict[str, Padded], SearchRequest]:
        fixed = self._model.features["targets"].dims[0].size
        limits = [fixed or options.output_limit(self._positions(each)) for each in examples]
        prompts = Padded.from_rows(each.get("targets", ()) for each in examples)
        seeded = tf.constant([key + options.seed * KEYS_A_SEED for key in keys], tf.int64)
        batch = self.batch([{name: each[name] for name in self._inputs} for each in examples])
        return batch, SearchRequest(prompts, tf.constant(limits), seeded)

    def _outputs(
        self, found: Hypotheses, examples: Sequence[Example], options: DecodeOptions
    ) -> Iterator[list[Output]]:
        """Other ids may spell the same text, which then counts once. Samples count each time."""
        ends, count = self._model.vocabulary_of("targets").end_ids, options.beam_size
        for example, ids, lengths, scores in zip(examples, *map(np.array, found), strict=True):
            if np.isnan(scores).any() or scores[0] == -math.inf:
                raise UserError("The model gives no finite scores. Are its weights damaged?")
            outputs: dict[Any, Output] = {}
            for beam in np.flatnonzero(scores[: count if options.return_beams else 1] > -math.inf):
                own = ids[beam, len(example.get("targets", ())) : lengths[beam]].tolist()
                has_end = bool(own) and own[-1] in ends
                text = self._text(ids[beam, : lengths[beam] - has_end], example)
                own, is_cut = own[:-1] if has_end else own, bool(ends) and not has_end
                output = Output(own, float(scores[beam]), text, is_cut)
                outputs.setdefault(beam if options.temperature else text, output)
            yield list(outputs.values())

    def _text(self, ids: np.ndarray, example: Example) -> str:
        """Decoded with its prompt, a continuation keeps the space that it starts with."""
        decode = self._model.vocabulary_of("targets").decode
        return decode(ids.tolist())[len(decode(example.get("targets", ()))) :]

    def _batches(
        self,
        examples: Sequence[Example | None],
        options: DecodeOptions,
        keys: Sequence[int],
        beam: int,
    ) -> Iterator[tuple[list[int], list[Example]]]:
        """The indices of examples that are not too long, and those examples after any cut."""
        bounded = (self.bounded(x, options, key) for x, key in zip(examples, keys, strict=True))
        fits = [(index, each) for index, each in enumerate(bounded) if each]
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

    def fits(self, example: Example | None, options: DecodeOptions) -> bool:
        """Whether it will be decoded, and not refused."""
        if example is None or self.cuts(options):
            return example is not None
        sequences = (x for name, x in example.items() if self._model.features[name].is_sequence)
        return all(len(each) <= self.limit(options) for each in sequences)

    def bounded(self, example: Example | None, options: DecodeOptions, key: int) -> Example:
        """Empty if it is too long. A cut input keeps its start, and a cut prompt its end."""
        if example is None or not self.fits(example, options):
            self.note("refused", key)
            return {}
        bounded, limit, notes = {}, self.limit(options), set()
        for name, ids in example.items():
            feature = self._model.features[name]
            if name == "inputs" and 0 < self.trained_cut < len(ids):
                notes.add("cut_as_trained")
                ids = ids[: self.trained_cut]
            if feature.is_sequence and len(ids) > limit:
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
        return self._kept(("search", fitted(self._model, options).in_graph()), self._traced_search)

    def _kept(self, key: tuple[str, DecodeOptions], trace: Callable[[DecodeOptions], Any]) -> Any:
        graph = self._graphs.pop(key, None) or trace(key[1])
        self._graphs = dict([*self._graphs.items(), (key, graph)][-_GRAPHS_KEPT:])
        return graph

    def _signature(self) -> list[Any]:
        each, keys = (tf.TensorSpec([None], dtype) for dtype in (tf.int32, tf.int64))
        prompts = tf.TensorSpec([None, 0 if self._inputs else None], tf.int64)
        return [batch_signature(self._inputs), SearchRequest(Padded(prompts, each), each, keys)]

    def _traced_search(self, options: DecodeOptions) -> Callable:
        def decode(batch: Any, request: SearchRequest, context: Context) -> Hypotheses:
            return self._model.decode(batch, request, options, context)

        return traced(self._model, options, decode, self._signature())[0]

    def _traced_steps(self, options: DecodeOptions) -> tuple[Callable, Callable]:
        """The start of a search and its step, as two graphs."""
        made = []

        def start(batch: Any, request: SearchRequest, context: Context) -> Any:
            made.append(search_of(self._model, batch, request, options, context))
            return made[0].given(), *made[0].start()

        def step(given: Any, progress: Any, state: Any, context: Context) -> Any:
            progress, state = (search := made[0].on(given)).step(progress, state)
            return progress, state, search.result(progress)

        first, (given, *rest) = traced(self._model, options, start, self._signature())
        shapes = (
            tf.nest.map_structure(lambda x: x.shape, given),
            *loop.step_shapes(made[0], rest[0]),
        )
        specs = tf.nest.map_structure(
            lambda x, y: tf.TensorSpec(y, x.dtype), (given, *rest), shapes
        )
        return first, traced(self._model, options, step, specs)[0]

    def _traced_score(self, options: DecodeOptions) -> Callable:
        features = {**self._inputs, "targets": self._model.features["targets"]}
        return traced(self._model, options, self._model.score, [batch_signature(features)])[0]


def batches(examples: Sequence[Example], batch_size: int, stride: int = 1) -> Iterator[list[int]]:
    """Groups the indices of examples, the longest first."""
    lengths = [max(map(len, example.values()), default=0) // stride for example in examples]
    order = sorted(range(len(examples)), key=lambda index: -lengths[index])
    start = 0
    while start < len(order):
        size = max(1, batch_size * _TOKENS_A_ROW // max(lengths[order[start]], _TOKENS_A_ROW))
        yield order[start : start + size]
        start += size
