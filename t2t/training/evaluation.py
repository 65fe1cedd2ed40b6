"""Evaluation: every example of a split once, and BLEU and error rates from real decoding."""

import collections
import dataclasses
import itertools
import logging
import math
from collections.abc import Callable
from typing import Any

import numpy as np
import tensorflow as tf

from t2t import metrics
from t2t.data_generators.reading import streams
from t2t.data_generators.reading.batching import Batching
from t2t.data_generators.reading.corpus import Corpus
from t2t.distribute.workers import Workers
from t2t.errors import UserError, unknown_name
from t2t.features import Batch, batch_signature
from t2t.layers.module import Context
from t2t.models.decoding import Decoding
from t2t.models.model import Model, checked_outputs
from t2t.models.prediction import traced
from t2t.ops.libraries import named_failures
from t2t.search.options import DecodeOptions

_log = logging.getLogger(__name__)

# Attention over more positions could exhaust memory. A larger max_length raises this.
_LONGEST_EXAMPLE = 4096
_IMAGES_KEPT = 8
_SUMS = ("losses", "metrics", "skipped", "codes")


class Evaluator:
    """Reports `loss`, the metrics that the problem asks for, and any of the model's own.

    It also reports `examples`, the number that it saw, and `bleu_signature` beside `bleu`.

    Attributes:
        images: By name, the first few images that the model gave in the last evaluation.
    """

    def __init__(
        self, model: Model, corpus: Corpus, split: str, options: DecodeOptions, max_batches: int = 0
    ) -> None:
        self._model, self._corpus, self._split = model, corpus, split
        self._options = dataclasses.replace(options, return_beams=False)
        self._max_batches = max_batches or None
        batching = Batching.from_hparams(model.hparams, model.features)
        positions = max(_LONGEST_EXAMPLE, options.max_input_size)
        longest = max(batching.max_length, positions * model.input_stride)
        longest = min(longest, model.position_limit or longest)
        self._batching = dataclasses.replace(batching, min_length=0, max_length=longest)
        self._decoding = Decoding(model)
        self._decoding.name_of = lambda key: f"example {key + 1}"
        signature = [batch_signature(model.features)]
        self._sums, (_, given, _, codes, _) = traced(model, options, self._traced, signature)
        self.images: dict[str, tf.Tensor] = {}

        wanted = corpus.manifest["metrics"]
        known = [*metrics.TEACHER_FORCED, *metrics.DECODED, *given]
        if unknown := [name for name in wanted if name not in known]:
            raise unknown_name(f"metric in the eval_metrics of {corpus.problem}", unknown[0], known)
        self._reported = [n for n in given if n in wanted or n not in metrics.TEACHER_FORCED]
        self._decodes = [
            name for name in metrics.DECODED if name in wanted and model.has_text_outputs
        ]
        if self._decodes and "inputs" not in model.features:
            raise UserError(f"{self._decodes[0]} needs inputs, and {corpus.problem} has none.")
        self.metric_names = ["loss", *self._reported, *self._decodes]
        self.metric_names += _code_metrics({path: np.ones(1) for path in codes})

        census = self._batching.census(corpus, split)
        self.examples, self._too_long = census["kept"] + census["long"], census["long"]
        if census["long"]:
            _log.warning(
                f"{census['long']} example(s) of up to {census['longest']} positions are too long "
                "to evaluate. They count as wrong, and are not in the loss. The decode hparam "
                "max_input_size raises the limit."
            )
        if census["cut"]:
            _log.info("Evaluation cuts %d example(s), as training does.", census["cut"])

    def _traced(self, batch: Batch, context: Context) -> tuple[dict[str, Any], ...]:
        outputs = checked_outputs(self._model, batch, context)
        codes: dict[str, tf.Tensor] = {}
        for path, counts in context.notes.code_counts:
            codes[path] = codes.get(path, 0) + counts
        images = {name: each[:_IMAGES_KEPT] for name, each in outputs.images.items()}
        return dict(outputs.losses), dict(outputs.metrics), dict(outputs.skipped), codes, images

    def __call__(
        self, check_interrupt: Callable[[], None] = lambda: None, workers: Workers | None = None
    ) -> dict[str, Any]:
        """`check_interrupt` is called between batches, and may raise.

        The workers take the batches in turn, and all get the same results.
        """
        workers = workers or Workers()
        own: dict[str, dict[str, np.ndarray]] = collections.defaultdict(dict)
        examples, inputs, references = 0, [], []
        batches = streams.one_pass(self._corpus, self._split, self._batching)
        for index, (batch, texts) in enumerate(itertools.islice(batches, self._max_batches)):
            check_interrupt()
            if index % workers.size == workers.index:
                with named_failures():
                    *sums, images = self._sums(batch)
                self.images = self.images if index else images
                _add(own, dict(zip(_SUMS, sums, strict=True)))
            examples += len(texts)
            if self._decodes:
                values, lengths = (part.numpy() for part in batch["inputs"])
                inputs += [row[:length] for row, length in zip(values, lengths, strict=True)]
                references += texts
        totals: dict[str, dict[str, np.ndarray]] = collections.defaultdict(dict)
        for each in workers.gather(tf.nest.map_structure(np.ndarray.tolist, dict(own))):
            _add(totals, each)
        losses, others, skipped, codes = (totals[group] for group in _SUMS)
        wrong = self._add_too_long(others) if self._too_long and not self._max_batches else []
        skipped |= {"too_long": np.array(len(wrong))} if wrong else {}
        if (any(skipped.values()) or not examples) and not any(n for _, n in losses.values()):
            reasons = ", ".join(f"{int(n)} as {reason}" for reason, n in skipped.items())
            raise UserError(f"Evaluation has no loss, since it skipped every example: {reasons}.")
        results: dict[str, Any] = {"loss": sum(map(_mean, losses.values()))}
        results |= {name: _mean(others.get(name, np.zeros(2))) for name in self._reported}
        results |= _code_metrics(codes)
        if not all(map(math.isfinite, results.values())):
            raise UserError(f"Evaluation gave values that are not finite: {results}.")
        if self._decodes:
            outputs = self._translate(inputs, check_interrupt, workers) + [""] * len(wrong)
            results |= self._compare(outputs, references + wrong)
        if (examples := examples + len(wrong)) < self.examples:
            _log.info("--eval_steps limited this to %d of %d examples.", examples, self.examples)
        return (
            results | {f"skipped_{k}": int(n) for k, n in skipped.items()} | {"examples": examples}
        )

    def _add_too_long(self, sums: dict[str, np.ndarray]) -> list[str]:
        """Counts each example that is too long to run as wholly wrong. Returns their references."""
        least, references = self._batching.max_length + 1, []
        batching = Batching(1, True, least, 2**31 - 1, least, 2.0, self._batching.cuts)
        for batch, texts in streams.one_pass(self._corpus, self._split, batching):
            lengths = {name: int(each.lengths[0]) for name, each in batch.items()}
            counts = {"accuracy": lengths.get("targets", 0), "accuracy_per_sequence": 1}
            for name, count in (counts | {"frame_accuracy": lengths.get("inputs", 0)}).items():
                sums[name] = sums.get(name, 0) + np.array([0, count])
            references += texts
        return references

    def _compare(self, outputs: list[str], references: list[str]) -> dict[str, Any]:
        results: dict[str, Any] = {}
        if "bleu" in self._decodes:
            bleu = metrics.bleu(outputs, [references], self._corpus.bleu_tokenize)
            results |= {"bleu": bleu.score, "bleu_signature": bleu.signature}
        rates = {"wer": metrics.word_error_rate, "cer": metrics.character_error_rate}
        return results | {
            k: rate(outputs, references) for k, rate in rates.items() if k in self._decodes
        }

    def _translate(
        self, inputs: list[np.ndarray], check_interrupt: Callable[[], None], workers: Workers
    ) -> list[str]:
        own = range(workers.index, len(inputs), workers.size)
        examples = [{"inputs": inputs[index]} for index in own]
        found = self._decoding.decode(examples, self._options, own, check_interrupt)
        self._decoding.warn()
        texts = workers.gather([each[0].text if each else "" for each in found])
        return [texts[index % workers.size][index // workers.size] for index in range(len(inputs))]


def _add(totals: dict[str, dict[str, np.ndarray]], more: dict[str, dict[str, Any]]) -> None:
    for group, values in more.items():
        for name, value in values.items():
            totals[group][name] = np.asarray(totals[group].get(name, 0) + np.array(value, float))


def _code_metrics(counts: dict[str, np.ndarray]) -> dict[str, float]:
    """Where a model has several bottlenecks, each name starts with a path."""
    return {
        f"{path}/{name}" if len(counts) > 1 else name: value
        for path, each in counts.items()
        for name, value in metrics.code_statistics(each.tolist()).items()
    }


def _mean(pair: np.ndarray) -> float:
    return float(pair[0] / pair[1]) if pair[1] else 0.0
