"""Decoding for models of speech: recordings of any length, silence, and the times of words."""

import copy
import dataclasses
import itertools
import math
import os
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from t2t import logs
from t2t.data_generators import audio
from t2t.data_generators.media_files.spool import Spool
from t2t.data_generators.vocabularies.speech_vocabularies import WhisperVocabulary
from t2t.errors import UserError
from t2t.features import SCORED
from t2t.models.abilities import ScoresFrames
from t2t.models.decoding import Decoding, after_prompt
from t2t.models.joint import Joint
from t2t.models.limits import Example, fitted, transcribes
from t2t.models.model import Model, is_searched
from t2t.models.one_pass import Output
from t2t.models.prediction import Graphs, Recent
from t2t.search.options import DecodeOptions
from t2t.speech import levels, recordings, streams, whisper, words
from t2t.speech.lexicon_search import LexiconSearch, has_language_model
from t2t.speech.recordings import Recording
from t2t.speech.timing import Timer

_log = logs.said_once(__name__)

# A piece of a long recording is at most this much longer than any in training, or so many seconds.
_BEYOND_TRAINING, _LEAST_SECONDS = 1.25, 5
_PIECES_TOGETHER, _TOOLS_KEPT = 4, 8
# A doubtful output of Whisper is dropped if it then finds no speech so likely.
_DOUBTFUL_SCORE, _NO_SPEECH = -1.0, 0.6

OpenModel = Callable[[str], Model]


def decoding_for(model: Model, open_model: OpenModel | None = None) -> Decoding:
    """`open_model` opens the run that the decode hparam lm names."""
    return Transcriber(model, open_model) if transcribes(model) else Decoding(model)


class Transcriber(Decoding):
    """It takes frames as any `Decoding` does, and a `Recording` of any length."""

    def __init__(self, model: Model, open_model: OpenModel | None) -> None:
        super().__init__(model)
        self._open_model, self._tools = open_model, Recent(_TOOLS_KEPT)
        self._feature, self._vocabulary = model.features["inputs"], model.vocabulary_of("targets")
        self._settings = recordings.settings_of(self._feature)
        is_whisper = isinstance(self._vocabulary, WhisperVocabulary)
        self._whisper: Any = self._vocabulary if is_whisper else None

    def fits(self, example: Example | None, options: DecodeOptions) -> bool:
        return isinstance(example, Recording) or super().fits(example, options)

    def decode(
        self,
        examples: Sequence[Example | None],
        options: DecodeOptions,
        keys: Sequence[int],
        before_batch: Callable[[], None] = lambda: None,
    ) -> list[list[Output]]:
        options = fitted(self.model, options)
        own = [self._needs_own_pass(each, options) for each in examples]
        whole = [{} if is_own else each for each, is_own in zip(examples, own, strict=True)]
        found = self._whole(whole, options, keys, before_batch)
        for index in itertools.compress(itertools.count(), own):
            found[index] = _result_of(self.stream(examples[index], options, keys[index]))
        return found

    def stream(
        self, example: Any, options: DecodeOptions, key: int
    ) -> Generator[str, None, list[Output]]:
        options = fitted(self.model, options)
        if not self._needs_own_pass(example, options):
            is_usual = is_searched(self.model) and not (self._whisper or self._is_silent(example))
            if is_usual and not (options.word_times or options.lm or options.ctc_weight):
                return (yield from super().stream(example, options, key))
            [outputs] = self._whole([example], options, [key])
            yield from filter(None, (each.text for each in outputs[:1]))
            return outputs
        if self._streams(options):
            output = yield from self._streamer(options)(example.blocks())
            if len(example["inputs"]) <= self.limit(options):
                ids = [*output.ids, *self._vocabulary.end_ids[:1]]
                [score] = self.score([{**example, "targets": ids}], options, [key])
                output = output._replace(score=output.score if math.isnan(score) else score)
            return [output._replace(given=example)]
        parts, last = [], ""
        for start, output in self._parts(example, options, key):
            parts.append((start, output._replace(given=None)))
            if output.text:
                yield words.gap(last, output.text) + output.text
                last = output.text
        return [_joined(parts, example)]

    def listen(self, pieces: Any, rate: Any, options: DecodeOptions) -> Iterator[str]:
        """`stream` for sound that is still arriving. Only a causal model answers before its end."""
        options = fitted(self.model, options)
        channel = options.channel if options.channel >= 0 else self._settings.channel
        blocks = recordings.checked(pieces, rate, channel)
        if self._streams(options):
            yield from self._streamer(options)(blocks)
            return
        if getattr(self.model, "is_causal", False):
            _log.warning(
                "The text comes only when the sound ends. A stream needs greedy search, and data "
                "with normalization = 'fixed'."
            )
        if len(whole := Spool(blocks)):
            example = Recording.of(whole, whole.rate, self._feature, self.limit(options))
            yield from self.stream(example, options, 0)

    def score(
        self, examples: Sequence[Example | None], options: DecodeOptions, keys: Sequence[int] = ()
    ) -> list[float]:
        return super().score([self._prompted(each, options) for each in examples], options, keys)

    def score_tokens(
        self, examples: Sequence[Example | None], options: DecodeOptions, keys: Sequence[int] = ()
    ) -> list[list[float] | None]:
        return super().score_tokens([self._prompted(x, options) for x in examples], options, keys)

    def timer(self, options: DecodeOptions) -> Timer:
        return self._tools.get(("timer", options.precision), lambda: Timer(self, options))

    def _prompted(self, example: Example | None, options: DecodeOptions) -> Example | None:
        """Whisper's prompt is given, and not scored."""
        if not (example and self._whisper) or SCORED in example:
            return example
        options = fitted(self.model, options)
        given = {**example, "targets": self._whisper.prompt(options.language, options.task)}
        return after_prompt(given, example["targets"][len(self._whisper.prefix_ids) :])

    def _streamer(self, options: DecodeOptions) -> streams.Streamer:
        key = "streamer", options.precision, options.insertion_penalty
        return self._tools.get(key, lambda: streams.Streamer(self.model, options))

    def _knows_words(self, options: DecodeOptions) -> bool:
        """Whether it is a search over a lexicon."""
        if not isinstance(self.model, ScoresFrames):
            return False
        return bool(options.lexicon or options.hotwords or has_language_model(self.model, options))

    def _streams(self, options: DecodeOptions) -> bool:
        is_greedy = options.beam_size == 1 and not (options.temperature or options.min_length)
        return is_greedy and streams.can_stream(self.model) and not self._knows_words(options)

    def _longest_piece(self, options: DecodeOptions) -> int:
        """In frames. A model does poorly on what is much longer than all that it has learned."""
        most = min(self.limit(options), self.trained_cut or 2**31)
        if not self._feature.longest or "max_input_size" not in options.unset:
            return most
        least = _LEAST_SECONDS * 1000 // self._settings.hop_ms
        return min(most, max(int(_BEYOND_TRAINING * self._feature.longest), least))

    def _needs_own_pass(self, example: Example | None, options: DecodeOptions) -> bool:
        if not isinstance(example, Recording):
            return False
        return self._streams(options) or len(example["inputs"]) > self._longest_piece(options)

    def _is_silent(self, example: Example | None) -> bool:
        """A model of our own may have learned steady sounds, and Whisper has not."""
        powers = getattr(example, "powers", None)
        return powers is not None and (levels.is_steady if self._whisper else levels.is_silent)(
            powers
        )

    def _parts(
        self, example: Recording, options: DecodeOptions, key: int
    ) -> Iterator[tuple[float, Output]]:
        """The start in seconds and the output of each part of a long recording."""
        if options.target_prefix or options.stop:
            raise UserError("target_prefix and stop are for a recording that is decoded whole.")
        settings, limit = self._settings, self.limit(options)
        whole = Spool(recordings.resampled(example.blocks(), settings.sample_rate))
        options = dataclasses.replace(options, return_beams=False)
        most = self._longest_piece(options)
        is_untuned = self._whisper and not self._feature.longest
        if is_untuned and most * settings.hop == audio.WHISPER_SECONDS * settings.sample_rate:

            def decode(frames: np.ndarray, powers: np.ndarray, own: DecodeOptions) -> Output:
                return self._whole([_Window(frames, powers)], own, [key])[0][0]

            yield from whisper.windows(whole, self._feature, self._whisper, decode, options)
            return
        shortest = settings.window + round(8 * levels.STEP_SECONDS * whole.rate)
        longest = max((most - audio.WHISPER_TAIL) * settings.hop, shortest)
        pieces = levels.pieces(whole, longest)
        while some := list(itertools.islice(pieces, _PIECES_TOGETHER)):
            given = [Recording.of(x, whole.rate, self._feature, limit) for _, x in some]
            found = self._whole(given, options, [key] * len(some))
            yield from ((x / whole.rate, y) for (x, _), [y] in zip(some, found, strict=True))

    def _whole(
        self,
        examples: Sequence[Example | None],
        options: DecodeOptions,
        keys: Sequence[int],
        before_batch: Callable[[], None] = lambda: None,
    ) -> list[list[Output]]:
        """Each example in one piece."""
        silent = [self._is_silent(each) for each in examples]
        heard = [
            {} if is_silent else x and {**x} for x, is_silent in zip(examples, silent, strict=True)
        ]
        if self._knows_words(options):
            found = self._with_lexicon(heard, options, keys, before_batch)
        else:
            found = self._searched(heard, options, keys, before_batch)
        for index, outputs in enumerate(found):
            if outputs and self._whisper:
                found[index] = [whisper.without_prompt(self._whisper, x, options) for x in outputs]
                silent[index] = self._hears_no_speech(examples[index], found[index][0], options)
        found = [[] if is_silent else x for x, is_silent in zip(found, silent, strict=True)]
        untimed = [
            x for x in found if x and "words" not in (x[0].notes or ()) and options.word_times
        ]
        timed = self._with_times([outputs[0] for outputs in untimed], options) if untimed else []
        for outputs, best in zip(untimed, timed, strict=True):
            outputs[0] = best
        for index, example in enumerate(examples):
            found[index] = [self._nothing(example, options)] if silent[index] else found[index]
            if isinstance(example, Recording):
                found[index] = [_joined([(0, x)], example, x.given) for x in found[index]]
        return found

    def _nothing(self, example: Any, options: DecodeOptions) -> Output:
        notes: dict[str, Any] = {
            "words": [],
            **({"log_probs": []} if is_searched(self.model) else {}),
        }
        if self._whisper:
            notes |= {"language": options.language or None}
            notes |= {"segments": []} if options.timestamps else {}
        return Output([], 0.0, "", False, (), example, notes=notes)

    def _searched(
        self, examples: Sequence[Any], options: DecodeOptions, *others: Any
    ) -> list[list[Output]]:
        if self._whisper and options.max_length:  # The search writes the prompt too.
            prompt = self._whisper.prompt(times=options.timestamps)
            options = dataclasses.replace(
                options,
                max_length=options.max_length + len(prompt),
                unset=options.unset - {"max_length"},
            )
        lm, searcher = "" if options.lm.lower() == "none" else options.lm, copy.copy(self)
        if lm or options.ctc_weight:
            key = "joint", lm, options.lm_weight, options.ctc_weight
            searcher._graphs = self._tools.get(key, lambda: self._joint(lm, options))
        return Decoding.decode(searcher, examples, options, *others)

    def _joint(self, lm: str, options: DecodeOptions) -> Graphs:
        if lm and (not self._open_model or os.path.isfile(lm)):
            raise UserError(
                "For a model with a decoder, lm is the run of a language model. It serves in "
                "decoding and in t2t-eval, and not in training."
            )
        language = self._open_model(lm) if lm and self._open_model else None
        return Graphs(Joint(self.model, language, options))

    def _with_lexicon(
        self, examples: Sequence[Any], options: DecodeOptions, keys: Any, before_batch: Any
    ) -> list[list[Output]]:
        if options.lexicon or has_language_model(self.model, options):
            files = [os.path.expanduser(each) for each in (options.lexicon, options.lm)]
            versions = [os.stat(each).st_mtime_ns for each in files if os.path.isfile(each)]
            key = *files, *versions, options.lm_weight, options.hotwords, options.hotword_weight
            search = self._tools.get(key, lambda: LexiconSearch(self.model, options))
            searches: Any = lambda row: search  # noqa: E731
        else:  # Any word may be spoken, so hotwords compete with those that the model hears.
            heard = self._searched(examples, options, keys, before_batch)
            searches = lambda row: LexiconSearch(self.model, options, heard[row][0].text.split())  # noqa: E731
        found: list[list[Output]] = [[] for _ in examples]
        for rows, fits in self._batches(examples, options, keys, 1):
            before_batch()
            scores = self._graphs.one_pass("search_scores", options)(self.batch(fits))
            for row, example, own, length in zip(rows, fits, *map(np.asarray, scores), strict=True):
                outputs = searches(row)(own[:length], options)
                found[row] = [each._replace(given=example) for each in outputs]
        return found

    def _hears_no_speech(self, example: Any, output: Output, options: DecodeOptions) -> bool:
        """Whisper also doubts a short, clear word, so its doubt counts only with another sign."""
        count = len(output.ids) + 1
        mean = output.score / count if options.beam_size == 1 else output.score
        is_faint = hasattr(example, "powers") and levels.is_faint(example.powers)
        if not (is_faint or mean < _DOUBTFUL_SCORE) or options.temperature:
            return False
        asked = after_prompt({"inputs": output.given["inputs"]}, [self._whisper.facts["no_speech"]])
        return math.exp(self.score([asked], options)[0]) > _NO_SPEECH

    def _with_times(self, outputs: list[Output], options: DecodeOptions) -> Iterator[Output]:
        ids = [[*each.ids, *(each.end or self._vocabulary.end_ids[:1])] for each in outputs]
        found = self.timer(options)([each.given for each in outputs], ids, options.batch_size)
        for output, (spans, log_probs) in zip(outputs, found, strict=True):
            if spans is None:  # There are more tokens than a CTC head has room for.
                seconds = (
                    len(output.given["inputs"]) * self._settings.hop / self._settings.sample_rate
                )
                edges = np.linspace(0, seconds, len(output.ids) + 1)
                spans = np.stack([edges[:-1], edges[1:]], 1)
            notes: dict[str, Any] = {
                "words": words.timed_words(self._vocabulary, output.ids, spans)
            }
            notes |= (
                {"log_probs": log_probs[: len(output.ids) + len(output.end)]} if log_probs else {}
            )
            yield output._replace(notes=(output.notes or {}) | notes)


class _Window(dict[str, Any]):
    def __init__(self, frames: np.ndarray, powers: np.ndarray) -> None:
        super().__init__(inputs=frames)
        self.powers = powers


def _result_of(pieces: Generator[str, None, list[Output]]) -> list[Output]:
    while True:
        try:
            next(pieces)
        except StopIteration as end:
            return list(end.value)


def _joined(parts: Iterable[tuple[float, Output]], example: Recording, given: Any = None) -> Output:
    """One output, with times that count from the recording's start and end with it."""
    starts, outputs = zip(*parts, strict=True)
    notes: dict[str, Any] = {}
    for start, output in zip(starts, outputs, strict=True):
        for name, value in (output.notes or {}).items():
            if name == "language":
                notes[name] = notes.get(name) or value
            else:
                moved = value if name == "log_probs" else words.moved(value, start, example.seconds)
                notes.setdefault(name, []).extend(moved)
    if not outputs[1:]:
        return outputs[0]._replace(notes=notes, given=given or example)
    ids = [x for each in outputs for x in (*each.ids, *each.end)]
    score, is_cut = math.fsum(x.score for x in outputs), any(x.is_cut for x in outputs)
    return Output(
        ids, score, words.joined(x.text for x in outputs), is_cut, (), example, notes=notes
    )
