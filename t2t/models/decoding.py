"""Runs a model's search or scoring over lists of examples, in batches of like length."""

import collections
import logging
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from t2t.errors import UserError
from t2t.features import Padded, batch_signature
from t2t.models.model import Model
from t2t.models.prediction import Prediction
from t2t.search.options import DecodeOptions
from t2t.search.task import Request

_log = logging.getLogger(__name__)

# A batch has fewer rows where they are longer than this, which bounds its memory.
_TOKENS_A_ROW = 128

_WARNINGS = {
    "long_inputs": "%d input(s) were cut to max_input_size tokens. That decode hparam raises it.",
    "long_frames": "%d recording(s) were cut to max_input_size times subsample_inputs frames, and "
    "their ends are lost. The decode hparam max_input_size raises that.",
    "cut_as_trained": "%d input(s) were cut to max_input_seq_length tokens, as in training.",
    "long_outputs": "%d output(s) were cut at the length limit. The decode hparams extra_length "
    "and max_length raise it.",
    "long_targets": "%d target(s) exceed max_input_size tokens and scored nan. That decode hparam "
    "raises it.",
    "unknown": "%d input(s) hold tokens that are not in the vocabulary.",
}

# The ids or values of each feature. For a language model, "targets" is the prompt when decoding.
Example = Mapping[str, Any]


class Output(NamedTuple):
    ids: list[int]  # With no prompt and no end of sentence.
    score: float


class Decoding:
    """Traces once for each set of options, and counts whatever it had to cut."""

    def __init__(self, model: Model) -> None:
        self._model = model
        self._inputs = {n: f for n, f in model.features.items() if f.role == "input"}
        self._searches: dict[DecodeOptions, Callable] = {}
        self._scorers: dict[tuple[str, int], Callable] = {}
        self._counts: collections.Counter[str] = collections.Counter()

    def decode(
        self,
        examples: Sequence[Example],
        options: DecodeOptions,
        keys: Sequence[int],
        before_batch: Callable[[], None] = lambda: None,
    ) -> list[list[Output]]:
        """Returns each example's outputs, the best first. Its key seeds its sampling."""
        targets = self._model.features["targets"]
        eos_id = targets.vocabulary.eos_id if targets.vocabulary else None
        examples = [self.bounded(example, options) for example in examples]
        results: list[list[Output]] = [[] for _ in examples]
        for rows in batches(examples, options.batch_size, self._model.input_stride):
            before_batch()
            batch = self.batch([{n: examples[i][n] for n in self._inputs} for i in rows])
            prompts = [examples[i].get("targets", ()) for i in rows]
            limits = [
                targets.dims[0].size or options.output_limit(self._positions(examples[i]))
                for i in rows
            ]
            request = Request(
                Padded.from_rows(prompts), tf.constant(limits), tf.constant([keys[i] for i in rows])
            )
            ids, lengths, scores = (x.numpy() for x in self.search(options)(batch, request))
            if np.isnan(scores).any() or (scores[:, 0] == -math.inf).any():
                raise UserError("The model gives no finite scores. Are its weights damaged?")
            for row, index in enumerate(rows):
                for beam in range(options.beam_size if options.return_beams else 1):
                    found = ids[row, beam, len(prompts[row]) : lengths[row, beam]].tolist()
                    if found[-1:] == [eos_id]:
                        found.pop()
                    elif beam == 0 and eos_id is not None:
                        self._counts["long_outputs"] += 1
                    if scores[row, beam] > -math.inf:
                        results[index].append(Output(found, float(scores[row, beam])))
        return results

    def score(self, examples: Sequence[Example], options: DecodeOptions) -> list[float]:
        """Returns the log-probability of each example's targets."""
        scores = [math.nan] * len(examples)
        fits = [i for i, x in enumerate(examples) if len(x["targets"]) <= options.max_input_size]
        self._counts["long_targets"] += len(examples) - len(fits)
        examples = [self.bounded(examples[index], options) for index in fits]
        for rows in batches(examples, options.batch_size, self._model.input_stride):
            batch = self.batch([examples[i] for i in rows])
            for row, score in zip(rows, self._scorer(options)(batch).numpy(), strict=True):
                scores[fits[row]] = float(score)
        return scores

    def batch(self, examples: Sequence[Example]) -> dict[str, Padded]:
        return {
            name: Padded.from_rows((x[name] for x in examples), self._model.features[name].dtype)
            for name in examples[0]
        }

    def _positions(self, example: Example) -> int:
        return math.ceil(len(example.get("inputs", ())) / self._model.input_stride)

    def warn(self) -> None:
        """Reports what was cut or unknown since the last report."""
        for name, count in (+self._counts).items():
            _log.warning(_WARNINGS[name], count)
        self._counts.clear()

    def bounded(self, example: Example, options: DecodeOptions) -> Example:
        """An input keeps its start and its end of sentence. A prompt keeps its end."""
        bounded, limit = {}, options.max_input_size
        trained_limit = self._model.hparams.max_input_seq_length
        for name, ids in example.items():
            feature = self._model.features[name]
            vocabulary = feature.vocabulary
            self._counts["unknown"] += bool(vocabulary and vocabulary.unknown_id in np.ravel(ids))
            if name == "inputs" and feature.is_sequence and 0 < trained_limit < len(ids):
                self._counts["cut_as_trained"] += 1
                ids = ids[:trained_limit]
            if feature.is_frames:
                self._counts["long_frames"] += len(ids) > limit * self._model.input_stride
                ids = ids[: limit * self._model.input_stride]
            elif feature.is_sequence and len(ids) > limit:
                self._counts["long_inputs"] += 1
                ids = ids[-limit:] if name == "targets" else [*ids[: limit - 1], ids[-1]]
            bounded[name] = ids
        return bounded

    def search(self, options: DecodeOptions) -> Callable:
        if options not in self._searches:
            each = tf.TensorSpec([None], tf.int32)
            prompts = tf.TensorSpec([None, 0 if self._inputs else None], tf.int64)
            self._searches[options] = Prediction(
                self._model,
                options,
                lambda batch, request, context: self._model.decode(
                    batch, request, options, context
                ),
                [batch_signature(self._inputs), Request(Padded(prompts, each), each, each)],
            )
        return self._searches[options]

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
