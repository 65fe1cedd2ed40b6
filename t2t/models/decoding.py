"""Runs a model's search or scoring over lists of examples, in batches of like length."""

import collections
import functools
import itertools
import math
import os
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from t2t.errors import UserError
from t2t.features import SCORED, Padded
from t2t.models import abilities, one_pass
from t2t.models.limits import Example, Limits, Paragraph, fitted
from t2t.models.model import Model, is_ours, is_searched, one_pass_of, weight_count
from t2t.models.one_pass import Output
from t2t.models.prediction import Graphs
from t2t.ops import side_by_side
from t2t.search.base import KEYS_A_SEED, Hypotheses, Progress, SearchRequest
from t2t.search.options import DecodeOptions

# A batch has fewer rows where they are longer or their beam is wider, which bounds its memory.
_TOKENS_A_ROW, _BEAM_A_ROW = 128, 8
# So much of a prompt is decoded with its continuation, which then keeps the space it starts with.
_PROMPT_END = 16
# A larger model's batches take more memory, and its products keep many cores busy as they are.
_WEIGHTS_IN_LANES = 2**30


class Decoding(Limits):
    """Traces once for each set of options."""

    def __init__(self, model: Model) -> None:
        super().__init__(model)
        self._graphs = Graphs(model)
        self._weights = weight_count(model)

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
        options = fitted(self.model, options)
        if any(isinstance(each, Paragraph) for each in examples):
            return self._paragraphs(examples, options, keys)
        if method := one_pass_of(self.model):
            return self._in_one_pass(method, examples, options, keys, before_batch)
        results: list[list[Output]] = [[] for _ in examples]
        batches = list(self._batches(examples, options, keys, options.beam_size))

        def asked() -> Iterator[tuple[Any, ...]]:
            for rows, fits in batches:
                before_batch()
                yield fits, options, [keys[i] for i in rows]

        every: Iterator[Hypotheses]
        if options.stop and is_searched(self.model):
            every = (collections.deque(self._steps(*x), maxlen=1)[0][1] for x in asked())
        else:
            given = itertools.starmap(self._asked, asked())
            every = self._on_each(self._graphs.search, options, given, len(batches))
        for (rows, fits), found in zip(batches, every, strict=True):
            for row, outputs in zip(rows, self._outputs(found, fits, options), strict=True):
                results[row] = outputs
                if outputs[0].is_cut:
                    self.note("long_outputs", keys[row])
        return results

    def lanes(self, options: DecodeOptions) -> int:
        """How many batches may run at once. A user's model might not expect several."""
        count = side_by_side.lanes() if options.batch_size > 1 and is_ours(self.model) else 1
        return count if count * self._weights <= _WEIGHTS_IN_LANES else 1

    def prepare(self, options: DecodeOptions) -> None:
        """Traces what `decode` will need."""
        options = fitted(self.model, options)
        if method := one_pass_of(self.model):
            self._graphs.one_pass(method, options)
        else:
            self._graphs.search(options)

    def stream(
        self, example: Example | None, options: DecodeOptions, key: int
    ) -> Generator[str, None, list[Output]]:
        """Yields the best output in pieces, each as soon as no later step can change it.

        It returns what `decode` would.
        """
        options, said = fitted(self.model, options), ""
        outputs: list[Output] = []
        if isinstance(example, Paragraph):
            for index, sentence in enumerate(example.sentences):
                yield from filter(None, [example.gap(index, outputs[-1].text if outputs else "")])
                outputs += (yield from self.stream(sentence, options, key))[:1]
            yield from filter(None, example.gaps[-1:])
            return [_joined(example, outputs)]
        if not is_searched(self.model):
            [outputs] = self.decode([example], options, [key])
            yield from (each.text for each in outputs[:1])
            return outputs
        for _, fits in self._batches([example], options, [key], 1):
            for progress, found in self._steps(fits, options, [key]):
                [outputs] = self._outputs(found, fits, options)
                text = outputs[0].text
                if progress.running.numpy().any():
                    alive = self._alive_texts(progress, fits)[0].values()
                    text = _settled(os.path.commonprefix([text, *alive]), options)  # noqa: RUF071
                if len(text) > len(said):
                    yield text[len(said) :]
                    said = text
            if outputs[0].is_cut:
                self.note("long_outputs", key)
        return outputs

    def score(
        self, examples: Sequence[Example | None], options: DecodeOptions, keys: Sequence[int] = ()
    ) -> list[float]:
        """Returns the log-probability of each example's targets, or NaN if it is too long."""
        if any(SCORED in each for each in examples if each):
            found = self.score_tokens(examples, options, keys)
            return [math.nan if each is None else math.fsum(each) for each in found]
        scores = [math.nan] * len(examples)
        for rows, fits in self._to_score(examples, options, keys):
            found = self._graphs.one_pass("score", options)(self.batch(fits))
            for row, score in zip(rows, np.array(found), strict=True):
                scores[row] = float(score)
        return scores

    def score_tokens(
        self, examples: Sequence[Example | None], options: DecodeOptions, keys: Sequence[int] = ()
    ) -> list[list[float] | None]:
        """The same for each target that is predicted, and not given. None if it is too long."""
        scores: list[list[float] | None] = [None] * len(examples)
        for rows, fits in self._to_score(examples, options, keys):
            for row, found in zip(rows, self._token_scores(fits, options), strict=True):
                scores[row] = found
        return scores

    def log_probs(self, outputs: Sequence[Output], options: DecodeOptions) -> list[list[float]]:
        """The model's own log-probability, under no rule, of each id of outputs and of its end."""
        if any(each.sentences for each in outputs):
            groups = [each.sentences or [each] for each in outputs]
            own = iter(self.log_probs([x for group in groups for x in group], options))
            return [[x for _ in group for x in next(own)] for group in groups]
        examples = [after_prompt(each.given, [*each.ids, *each.end]) for each in outputs]
        scores: list[list[float]] = [[] for _ in outputs]
        for rows in batches(examples, options.batch_size, self.model.input_stride):
            found = self._token_scores([examples[row] for row in rows], options)
            for row, each in zip(rows, found, strict=True):
                scores[row] = each
        return scores

    def embed(
        self, examples: Sequence[Example | None], options: DecodeOptions, keys: Sequence[int]
    ) -> list[list[Output]]:
        """One output for each example that is not too long. Its `values` are the vector."""
        abilities.require(self.model, abilities.Embeds, "Embedding")
        return self._in_one_pass("embed", examples, options, keys)

    def _paragraphs(
        self, examples: Sequence[Any], options: DecodeOptions, keys: Sequence[int]
    ) -> list[list[Output]]:
        """One with a sentence that is too long gets no output."""
        if options.return_beams:
            raise UserError("split_sentences gives one output, and no list of the best.")
        groups = [x.sentences if isinstance(x, Paragraph) else [x] for x in examples]
        groups = [
            own if self.fits(x, options) else [None]
            for x, own in zip(examples, groups, strict=True)
        ]
        own_keys = [key for key, group in zip(keys, groups, strict=True) for _ in group]
        found = iter(self.decode([each for group in groups for each in group], options, own_keys))
        results = [[each for _ in group for each in next(found)] for group in groups]
        return [[_joined(x, own)] if own else [] for x, own in zip(examples, results, strict=True)]

    def _in_one_pass(
        self,
        method: str,
        examples: Sequence[Example | None],
        options: DecodeOptions,
        keys: Sequence[int],
        before_batch: Callable[[], None] = lambda: None,
    ) -> list[list[Output]]:
        results: list[list[Output]] = [[] for _ in examples]
        batches = list(self._batches(examples, options, keys, 1))

        def given() -> Iterator[list[Any]]:
            for _, fits in batches:
                before_batch()
                yield [self.batch([{"inputs": each["inputs"]} for each in fits])]

        trace = functools.partial(self._graphs.one_pass, method)
        every = self._on_each(trace, options, given(), len(batches))
        for (rows, fits), found in zip(batches, every, strict=True):
            for row, values, example in zip(rows, np.array(found), fits, strict=True):
                results[row] = one_pass.READERS[method](self.model, values, example, options)
        return results

    def _on_each(
        self, trace: Callable, options: DecodeOptions, given: Iterable[Sequence[Any]], count: int
    ) -> Iterator[Any]:
        """Calls a graph with each of so many lists of arguments."""
        if not count:
            return iter(())
        graph = trace(options)
        # `lanes` is slow to ask TensorFlow, and the server comes here with each batch.
        if count > 1 and 1 < self.lanes(options) <= count:
            return side_by_side.results(graph, given)
        return itertools.starmap(graph, given)

    def _to_score(
        self, examples: Sequence[Example | None], options: DecodeOptions, keys: Sequence[int]
    ) -> Iterator[tuple[list[int], list[Example]]]:
        examples, keys = list(examples), keys or range(len(examples))
        most = min(fitted(self.model, options).max_input_size, self.model.position_limit or 2**31)
        note = "targets_past_positions" if self.is_at_positions(options) else "long_targets"
        for index, example in enumerate(examples):
            if example and len(example["targets"]) > most:
                self.note(note, keys[index])
                examples[index] = {}
        return self._batches(examples, options, keys, 1)

    def _token_scores(
        self, examples: Sequence[Example], options: DecodeOptions
    ) -> Iterator[list[float]]:
        abilities.require(self.model, abilities.ScoresTokens, "A score for each token")
        whole = [{SCORED: [1] * len(each["targets"]), **each} for each in examples]
        found = np.array(self._graphs.one_pass("token_scores", options)(self.batch(whole)))
        first = int(self.model.vocabulary_of("targets").first_is_given)
        for scores, each in zip(found, whole, strict=True):
            yield scores[first + np.flatnonzero(each[SCORED][first:])].tolist()

    def _steps(
        self, examples: Sequence[Example], options: DecodeOptions, keys: Sequence[int]
    ) -> Iterator[tuple[Progress, Hypotheses]]:
        """Drives a search from here, and so can end a hypothesis by its text."""
        start, step, search = self._graphs.steps(options)
        given, progress, state = start(*self._asked(examples, options, keys))
        while progress.running.numpy().any():
            progress, state, found = step(given, progress, state)
            has_stop = np.zeros(progress.alive.scores.shape, bool)
            for row, texts in enumerate(
                self._alive_texts(progress, examples) if options.stop else ()
            ):
                for beam, text in texts.items():
                    has_stop[row, beam] = _before_stop(text, options) != text
            if (has_stop & progress.running.numpy()).any():
                own = search.on(given)
                found = own.result(progress := own.stop(progress, tf.constant(has_stop)))
            yield progress, found

    def _alive_texts(self, progress: Progress, examples: Sequence[Example]) -> list[dict[int, str]]:
        ids, lengths, scores = map(np.array, progress.alive)
        return [
            {
                int(beam): self._text(ids[row, beam, start : lengths[row, beam]].tolist(), example)
                for beam in np.flatnonzero(scores[row] > -math.inf)
            }
            for row, (example, start) in enumerate(
                zip(examples, self._starts(examples), strict=True)
            )
        ]

    def _starts(self, examples: Sequence[Example]) -> list[int]:
        """Where each one's output starts. If the model allows, all prompts are made as long."""
        lengths = [len(each.get("targets", ())) for each in examples]
        return [max(lengths)] * len(lengths) if self.model.skips_padding else lengths

    def _asked(
        self, examples: Sequence[Example], options: DecodeOptions, keys: Sequence[int]
    ) -> tuple[dict[str, Padded], SearchRequest]:
        fixed, stride = self.model.features["targets"].dims[0].size, self.model.input_stride
        prompts, limits = [], []
        for example, start in zip(examples, self._starts(examples), strict=True):
            prompt, positions = example.get("targets", ()), len(example.get("inputs", ())) / stride
            prompts.append([*[-1] * (start - len(prompt)), *prompt])
            limits.append(fixed or options.output_limit(math.ceil(positions), len(prompt)))
        seeded = tf.constant([key + options.seed * KEYS_A_SEED for key in keys], tf.int64)
        batch = self.batch([{name: x[name] for name in self._graphs.inputs} for x in examples])
        heat = self._graphs.heat(options, len(examples))
        return batch, SearchRequest(Padded.from_rows(prompts), tf.constant(limits), seeded, heat)

    def _outputs(
        self, found: Hypotheses, examples: Sequence[Example], options: DecodeOptions
    ) -> Iterator[list[Output]]:
        """Other ids may spell the same text, which then counts once. Samples count each time."""
        ends, count = self.model.vocabulary_of("targets").end_ids, options.beam_size
        rows = zip(examples, self._starts(examples), *map(np.array, found), strict=True)
        for example, start, ids, lengths, scores in rows:
            if np.isnan(scores).any() or scores[0] == -math.inf:
                raise UserError(
                    "The model gives no finite scores. Are its weights damaged, or do the decode "
                    "hparams forbid every token?"
                )
            outputs: dict[Any, Output] = {}
            for beam in np.flatnonzero(scores[: count if options.return_beams else 1] > -math.inf):
                own = ids[beam, start : lengths[beam]].tolist()
                end = (own.pop(),) if own and own[-1] in ends else ()
                text = _before_stop(whole := self._text(own, example), options)
                is_cut = bool(ends) and not end and text == whole
                output = Output(own, float(scores[beam]), text, is_cut, end, example)
                outputs.setdefault(beam if options.temperature else text, output)
            yield list(outputs.values())

    def _text(self, ids: list[int], example: Example) -> str:
        decode = self.model.vocabulary_of("targets").decode
        before = list(example.get("targets", ())[-_PROMPT_END:])
        return decode([*before, *ids])[len(decode(before)) :]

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
        for rows in batches([each for _, each in fits], size, self.model.input_stride):
            yield [fits[row][0] for row in rows], [fits[row][1] for row in rows]

    def batch(self, examples: Sequence[Example]) -> dict[str, Padded]:
        features = self._graphs.features
        return {
            name: Padded.from_rows((x[name] for x in examples), features[name].dtype)
            for name in examples[0]
        }


def _joined(paragraph: Paragraph, outputs: Sequence[Output]) -> Output:
    text = ""
    for index, each in enumerate(outputs):
        text += paragraph.gap(index, text) + each.text
    ids = [x for each in outputs for x in (*each.ids, *each.end)]
    score, is_cut = math.fsum(x.score for x in outputs), any(x.is_cut for x in outputs)
    return Output(ids, score, text + paragraph.gaps[-1], is_cut, (), paragraph, sentences=outputs)


def after_prompt(example: Example, ids: Sequence[int]) -> Example:
    """An example to score, whose targets are its prompt, if it has one, and then these."""
    prompt = example.get("targets", ())
    return {**example, "targets": [*prompt, *ids], SCORED: [0] * len(prompt) + [1] * len(ids)}


def _before_stop(text: str, options: DecodeOptions) -> str:
    places = (text.find(each, len(options.target_prefix)) for each in options.stop)
    return text[: min((place for place in places if place >= 0), default=None)]


def _settled(text: str, options: DecodeOptions) -> str:
    """Without a character that still lacks its last bytes, or what may grow into a stop string."""
    text = text.rstrip("\ufffd")
    starts = (n for x in options.stop for n in range(len(x)) if text.endswith(x[:n]))
    return text[: len(text) - max(starts, default=0)]


def batches(examples: Sequence[Example], batch_size: int, stride: int = 1) -> Iterator[list[int]]:
    """Groups the indices of examples, the longest first."""
    lengths = [max(map(len, example.values()), default=0) // stride for example in examples]
    order = sorted(range(len(examples)), key=lambda index: -lengths[index])
    start = 0
    while start < len(order):
        size = max(1, batch_size * _TOKENS_A_ROW // max(lengths[order[start]], _TOKENS_A_ROW))
        yield order[start : start + size]
        start += size
