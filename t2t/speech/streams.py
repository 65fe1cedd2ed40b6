"""Greedy decoding of a causal model, as its sound arrives."""

import functools
from collections.abc import Generator, Iterable
from typing import Any

import numpy as np
import tensorflow as tf

from t2t.data_generators import audio
from t2t.data_generators.vocabularies.lexicons import SoundVocabulary
from t2t.features import Padded
from t2t.layers import topologies
from t2t.layers.module import Context
from t2t.layers.transducer import Transducer
from t2t.models.one_pass import Output
from t2t.models.prediction import traced
from t2t.search.options import DecodeOptions
from t2t.speech import levels, recordings, timing, words

# A label is dropped if there has been silence for so long when its chunk ends.
_SILENT_SECONDS = 2
_MOST_POSITIONS = 256  # In one call of the model, which bounds its memory.
_CONTEXT = 16  # A token's text is what it adds to that of so many before it.


def can_stream(model: Any) -> bool:
    is_fixed = recordings.settings_of(model.features["inputs"]).normalization == "fixed"
    is_causal = is_fixed and getattr(model, "is_causal", False)
    return is_causal and isinstance(model.topology, topologies.Ctc | Transducer)


class Streamer:
    """Its state is the last samples, the last inputs of each block, and the last labels."""

    def __init__(self, model: Any, options: DecodeOptions) -> None:
        self._model, feature = model, model.features["inputs"]
        self._settings, [self._bins] = recordings.settings_of(feature), feature.frame_shape
        self._vocabulary, self._chunk = model.vocabulary_of("targets"), model.encoder.options.chunk
        dtype = "bfloat16" if options.precision == "bfloat16" else "float32"
        self._pasts = [tf.zeros([1, 0, model.hidden.size], dtype)] * len(model.encoder.blocks)
        self._history = getattr(model.topology, "history", 1)
        signature = [
            tf.TensorSpec([1, None, self._bins]),
            tf.TensorSpec([], tf.int32),
            [tf.TensorSpec([1, None, model.hidden.size], dtype)] * len(self._pasts),
            tf.TensorSpec([1, self._history], tf.int32),
        ]
        step = functools.partial(self._traced, options.insertion_penalty)
        self._step = traced(model, options, step, signature)[0]

    def _traced(
        self, penalty: float, frames: Any, start: Any, pasts: Any, last: Any, context: Context
    ) -> Any:
        scores, pasts = self._model.go_on(frames, start, pasts, context)
        if isinstance(topology := self._model.topology, Transducer):
            labels, times, score = topology.greedy(
                Padded(scores, tf.shape(scores)[1:2]), last, penalty
            )
            last = tf.concat([last[0], tf.boolean_mask(labels[0], labels[0] > 0)], 0)
            return labels[0], times[0], score[0], pasts, last[None, -self._history :]
        best = tf.argmax(scores[0], 1, tf.int32)
        labels = tf.where(best == tf.concat([last[0], best[:-1]], 0), 0, best)
        score = tf.reduce_sum(tf.reduce_max(scores, 2))
        return labels, tf.range(tf.size(best)), score, pasts, best[None, -1:]

    def __call__(self, blocks: Iterable[audio.Waveform]) -> Generator[str, None, Output]:
        """Yields text after each block that brings some. It returns all, with its words."""
        ids: list[int] = []
        times: list[int] = []
        said, settled, score, seconds = [""], 0, 0.0, 0.0
        for labels, own_times, own_score, seconds in self._labels(blocks):  # noqa: B007
            ids += labels
            times += own_times
            score += own_score
            if (end := self._settled(ids, settled)) > settled:
                said.append(self._text(ids, settled, end))
                settled = end
                yield from filter(None, said[-1:])
        text = self._vocabulary.decode(ids)
        yield from filter(None, [text[sum(map(len, said)) :]])
        spans = (np.array(times)[:, None] + np.arange(2)) * timing.seconds_an_output(self._model)
        notes = {"words": words.moved(words.timed_words(self._vocabulary, ids, spans), 0, seconds)}
        return Output(ids, score, text, False, notes=notes)

    def _settled(self, ids: list[int], start: int) -> int:
        """Sounds make a word only once it has ended."""
        if not isinstance(self._vocabulary, SoundVocabulary):
            return len(ids)
        ends = (i + 1 for i in range(start, len(ids)) if ids[i] == self._vocabulary.boundary_id)
        return max(ends, default=start)

    def _text(self, ids: list[int], start: int, end: int) -> str:
        """What some ids add. A character that lacks its last bytes waits for them."""
        first = max(start - _CONTEXT, 0)
        before, after = (
            self._vocabulary.decode(ids[first:x]).rstrip("\ufffd") for x in (start, end)
        )
        return after[len(before) :]

    def _labels(self, blocks: Iterable[audio.Waveform]) -> Iterable[tuple[Any, ...]]:
        """For each call of the model: labels, their outputs, their score, and the seconds heard."""
        settings, stride, chunk = self._settings, self._model.input_stride, self._chunk
        each, rate = stride * settings.hop, settings.sample_rate
        upsampling, most = self._model.hparams.upsample_inputs, max(_MOST_POSITIONS // chunk, 1)
        samples, dropped, done = np.zeros(0, np.float32), 0, 0
        pasts, last = self._pasts, tf.zeros([1, self._history], tf.int32)
        for block in _with_end(recordings.resampled(blocks, rate)):
            samples = np.append(samples, block.samples) if block else samples
            heard = dropped + len(samples)
            frames = max(
                (heard - settings.window) // settings.hop + 1, int(not block and heard > 0)
            )
            ready = (frames // stride - 1) // chunk * chunk if block else -(-frames // stride)
            while done < ready:
                end = min(ready, done + most * chunk)
                first, after = max(done - 1, 0) * stride, min((end + 1) * stride, frames)
                part = samples[first * settings.hop - dropped :]
                part = part[: (after - first - 1) * settings.hop + settings.window]
                x = audio.filter_banks(audio.Waveform(part, rate), settings, self._bins)
                x = np.pad(x, [(stride * (not done), (end + 1) * stride - after), (0, 0)])
                labels, times, score, pasts, last = self._step(x[None], np.int32(done), pasts, last)
                kept = []
                for label, time in zip(
                    *map(np.asarray, (labels, times + done * upsampling)), strict=True
                ):
                    edge = (time // upsampling // chunk + 1) * chunk * each - dropped
                    sound = samples[max(edge - self._memory, 0) : edge]
                    if label and not levels.is_silent(levels.powers_of(sound, rate), 1):
                        kept.append((int(label), int(time)))
                yield [x for x, _ in kept], [x for _, x in kept], float(score), heard / rate
                done = end
            spare = max((done - 1) * each - self._memory - dropped, 0)
            samples, dropped = samples[spare:], dropped + spare

    @property
    def _memory(self) -> int:
        """In samples."""
        chunk = self._chunk * self._model.input_stride * self._settings.hop
        return int(_SILENT_SECONDS * self._settings.sample_rate + chunk)


def _with_end(blocks: Iterable[audio.Waveform]) -> Iterable[audio.Waveform | None]:
    yield from blocks
    yield None
