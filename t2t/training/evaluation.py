"""Evaluation: every example of a split once, and the metrics of real decoding."""

import collections
import dataclasses
import itertools
import logging
import math
import statistics
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from t2t import metrics, registry
from t2t.data_generators.reading import streams
from t2t.data_generators.reading.batching import Batching
from t2t.data_generators.reading.corpus import Corpus
from t2t.data_generators.reading.transforms import Transforms
from t2t.distribute.workers import Workers
from t2t.errors import UserError, choose, unknown_name
from t2t.features import SCORED, Batch, batch_signature
from t2t.layers.module import Context
from t2t.models.abilities import Classifies, Steps
from t2t.models.limits import Example, transcribes
from t2t.models.model import Model, checked_outputs, is_tagger, task_of
from t2t.models.prediction import traced
from t2t.ops.libraries import named_failures
from t2t.search.options import DecodeOptions
from t2t.speech.transcribing import OpenModel, decoding_for
from t2t.training import class_reports

_log = logging.getLogger(__name__)

# Attention over more positions could exhaust memory. A larger max_length raises this.
_LONGEST_EXAMPLE = 4096
_IMAGES_KEPT = 8
_MOST_HELD = 2**27  # Bytes of inputs that wait to be decoded together.
_SUMS = ("losses", "metrics", "skipped", "codes")


class Evaluator:
    """Reports `loss`, the metrics that the problem asks for, and any of the model's own.

    It also reports `examples`, the number that it saw, and `bleu_signature` beside `bleu`. For
    labels it adds `classes` and `confusion`. A mixture has all these as `<part>/<name>`, and under
    each metric's own name the mean of its parts.

    Attributes:
        images: By name, the first few images that the model gave in the last evaluation.
    """

    def __init__(
        self,
        model: Model,
        corpus: Corpus,
        split: str,
        options: DecodeOptions,
        max_batches: int = 0,
        more_metrics: Sequence[str] = (),
        open_model: OpenModel | None = None,
    ) -> None:
        if options.split_sentences:
            raise UserError("split_sentences is for the decoder. Measure its output with t2t-eval.")
        self._model, self._split = model, split
        self._options = dataclasses.replace(options, return_beams=False)
        self._max_batches = max_batches or None
        self._transforms = Transforms.from_hparams(model.hparams, corpus)
        batching = Batching.from_hparams(model.hparams, model.features)
        positions = max(_LONGEST_EXAMPLE, options.max_input_size)
        longest = max(batching.max_length, positions * model.input_stride)
        longest = min(longest, model.frame_limit or model.position_limit or longest)
        self._batching = dataclasses.replace(batching, min_length=0, max_length=longest)
        self._decoding = decoding_for(model, open_model)
        self._decoding.name_of = lambda key: f"example {key + 1}"
        signature = [batch_signature(model.features)]
        self._sums, (_, given, _, codes, _) = traced(model, options, self._traced, signature)
        self.images: dict[str, tf.Tensor] = {}

        self._choose_metrics(corpus, list(given), more_metrics)
        self._own_names = ["loss", *self._reported, *self._decodes]
        self._own_names += _code_metrics({path: np.ones(1) for path in codes})

        parts = corpus.parts()
        if options.part:
            parts = {options.part: choose("part", options.part, parts)}
        self._parts: list[tuple[Corpus, dict[str, int]]] = []
        for each in parts.values() or [corpus]:
            census = self._batching.census(each, split)
            self._parts += [(each, census)] * bool(census["kept"] + census["long"])
            if census["long"]:
                _log.warning(
                    f"{census['long']} example(s) of up to {census['longest']} positions are too "
                    "long to evaluate. They count as wrong, and are not in the loss. The decode "
                    "hparam max_input_size raises the limit."
                )
            if census["cut"]:
                _log.info("Evaluation cuts %d example(s), as training does.", census["cut"])
        self.examples = sum(census["kept"] + census["long"] for _, census in self._parts)
        self.metric_names = self._own_names + [
            f"{each.part}/{name}"
            for each, _ in self._parts
            if each.part
            for name in self._own_names
        ]

    def _choose_metrics(self, corpus: Corpus, given: list[str], more: Sequence[str]) -> None:
        """`given` are the model's. One that only the problem asks for may lack its library."""
        model, registered = self._model, registry.METRICS.entries()
        wanted = list(dict.fromkeys([*corpus.manifest["metrics"], *more]))
        known = [*metrics.TEACHER_FORCED, *registered, *given]
        for name in (each for each in wanted if each not in known):
            where = "eval_metrics" if name in more else f"the eval_metrics of {corpus.problem}"
            raise unknown_name(f"metric in {where}", name, known, "--t2t_usr_dir adds your own.")
        self._reported = [n for n in given if n in wanted or n not in metrics.TEACHER_FORCED]
        self._decodes = []
        has_outputs = model.has_text_outputs and not corpus.noise
        for name in (each for each in wanted if each not in given):
            try:
                if name in registered and has_outputs:
                    metrics.check_usable(name)
                    self._decodes.append(name)
                elif name in more:
                    raise UserError(f"This model gives nothing that {name} could measure.")
            except UserError as error:
                if name in more:
                    raise
                _log.warning("The metric %s is left out. %s", name, error)
        if self._decodes and "inputs" not in model.features:
            raise UserError(f"{self._decodes[0]} needs inputs, and {corpus.problem} has none.")
        has_inputs = [k for k, x in model.features.items() if x.role == "input"] == ["inputs"]
        can_label = isinstance(model, Classifies | Steps) and has_inputs
        self._task = task_of(model) if can_label else ""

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
        workers, self.images = workers or Workers(), {}
        found = {x.part: self._of(x, census, check_interrupt, workers) for x, census in self._parts}
        if "" in found:
            return found[""]
        means = {x: statistics.fmean(each[x] for each in found.values()) for x in self._own_names}
        own = {f"{part}/{name}": x for part, each in found.items() for name, x in each.items()}
        return means | {"examples": sum(each["examples"] for each in found.values())} | own

    def _of(
        self,
        corpus: Corpus,
        census: dict[str, int],
        check_interrupt: Callable[[], None],
        workers: Workers,
    ) -> dict[str, Any]:
        own: dict[str, dict[str, np.ndarray]] = collections.defaultdict(dict)
        has_classes, prefix = self._task in ("single", "multi"), corpus.part and f"{corpus.part}/"
        waiting: list[Example] = []
        outputs: list[str] = []
        references: list[str] = []
        held = 0
        batches = streams.one_pass(corpus, self._split, self._batching, self._transforms)
        for index, (batch, texts) in enumerate(itertools.islice(batches, self._max_batches)):
            check_interrupt()
            if index % workers.size == workers.index:
                with named_failures():
                    *sums, images = self._sums(batch)
                self.images |= {} if index else {prefix + k: x for k, x in images.items()}
                _add(own, dict(zip(_SUMS, sums, strict=True)))
            references += texts
            waiting += self._examples(batch) if self._decodes or has_classes else []
            held += batch["inputs"].values.numpy().nbytes if waiting else 0
            if held > _MOST_HELD:
                outputs += self._translate(waiting, len(outputs), check_interrupt, workers)
                waiting, held = [], 0
        examples = len(references)
        totals: dict[str, dict[str, np.ndarray]] = collections.defaultdict(dict)
        for each in workers.gather(tf.nest.map_structure(np.ndarray.tolist, dict(own))):
            _add(totals, each)
        losses, others, skipped, codes = (totals[group] for group in _SUMS)
        has_long = census["long"] and not self._max_batches
        wrong = self._add_too_long(corpus, others) if has_long else []
        skipped |= {"too_long": np.array(len(wrong))} if wrong else {}
        if (any(skipped.values()) or not examples) and not any(n for _, n in losses.values()):
            reasons = ", ".join(f"{int(n)} as {reason}" for reason, n in skipped.items())
            raise UserError(f"Evaluation has no loss, since it skipped every example: {reasons}.")
        results: dict[str, Any] = {"loss": sum(map(_mean, losses.values()))}
        results |= {name: _mean(others.get(name, np.zeros(2))) for name in self._reported}
        results |= _code_metrics(codes)
        if not all(map(math.isfinite, results.values())):
            raise UserError(f"Evaluation gave values that are not finite: {results}.")
        if self._decodes or has_classes:
            outputs += self._translate(waiting, len(outputs), check_interrupt, workers)
            self._decoding.warn()
            results |= self._compare(corpus, outputs + [""] * len(wrong), references + wrong)
        if "confusion" in results:
            self.images[f"{prefix}confusion"] = class_reports.picture(results)
        if (examples := examples + len(wrong)) < (total := census["kept"] + census["long"]):
            _log.info("--eval_steps limited this to %d of %d examples.", examples, total)
        return (
            results | {f"skipped_{k}": int(n) for k, n in skipped.items()} | {"examples": examples}
        )

    def _add_too_long(self, corpus: Corpus, sums: dict[str, np.ndarray]) -> list[str]:
        """Counts each example that is too long to run as wholly wrong. Returns their references."""
        least, references = self._batching.max_length + 1, []
        batching = Batching(1, True, least, 2**31 - 1, least, 2.0, self._batching.cuts)
        for batch, texts in streams.one_pass(corpus, self._split, batching, self._transforms):
            lengths = {name: int(each.lengths[0]) for name, each in batch.items()}
            counts = {"accuracy": lengths.get("targets", 0), "accuracy_per_sequence": 1}
            for name, count in (counts | {"frame_accuracy": lengths.get("inputs", 0)}).items():
                sums[name] = sums.get(name, 0) + np.array([0, count])
            references += texts
        return references

    def _examples(self, batch: Batch) -> list[Example]:
        """A tagger is also told where the words start."""
        names = ["inputs", *[SCORED] * (SCORED in batch and is_tagger(self._model))]
        columns = [batch[name].values.numpy() for name in names]
        return [
            {name: values[row, :length] for name, values in zip(names, columns, strict=True)}
            for row, length in enumerate(batch["inputs"].lengths.numpy())
        ]

    def _compare(self, corpus: Corpus, outputs: list[str], references: list[str]) -> dict[str, Any]:
        several = self._task == "multi"
        if self._task == "tags":  # The words past a cut are outside any span.
            pairs = zip(map(str.split, outputs), map(str.split, references), strict=True)
            outputs = [" ".join(a + ["O"] * (len(b) - len(a))) for a, b in pairs]
        found = metrics.measure(self._decodes, outputs, [references], corpus.bleu_tokenize, several)
        if transcribes(self._model):
            found |= metrics.transcripts.errors(self._decodes, outputs, references, is_speech=True)
        if self._task in ("single", "multi"):
            found |= metrics.labels.by_class(outputs, references, several)
        return found

    def _translate(
        self,
        given: list[Example],
        start: int,
        check_interrupt: Callable[[], None],
        workers: Workers,
    ) -> list[str]:
        """`start` examples came before these."""
        own = range(workers.index, len(given), workers.size)
        examples, keys = [given[index] for index in own], [start + index for index in own]
        found = self._decoding.decode(examples, self._options, keys, check_interrupt)
        texts = workers.gather([each[0].text if each else "" for each in found])
        return [texts[index % workers.size][index // workers.size] for index in range(len(given))]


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
