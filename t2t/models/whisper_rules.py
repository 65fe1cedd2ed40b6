"""What Whisper may write: its prompt, then text, and if it is asked for them, times around that."""

import math

import numpy as np
import tensorflow as tf

from t2t.data_generators.vocabularies.speech_vocabularies import WhisperVocabulary
from t2t.search.options import DecodeOptions
from t2t.search.rules import Rule, SoFar


class WhisperRules(Rule):
    """The search writes the prompt too, at no cost. So it detects a language without more work."""

    def __init__(self, vocabulary: WhisperVocabulary, options: DecodeOptions) -> None:
        self._prompt = vocabulary.prompt(options.language, options.task, options.timestamps)
        self._vocabulary, self._has_times = vocabulary, options.timestamps
        self._ids, self._first_time = np.arange(vocabulary.vocab_size), vocabulary.no_times + 1
        is_time, facts = self._ids >= self._first_time, vocabulary.facts
        usual = (self._ids <= vocabulary.end_ids[0]) | (is_time & self._has_times)
        usual &= ~np.isin(self._ids, facts["suppressed"])
        first = usual & ~np.isin(self._ids, facts["never_first"])
        if self._has_times:
            first = is_time & (self._ids <= self._first_time + facts["latest_start"])
        choices = {vocabulary.start_id: [*vocabulary.languages.values()]}
        allowed = [*(np.isin(self._ids, choices.get(x, x)) for x in self._prompt), first, usual]
        self._biases = np.where(allowed, 0, -math.inf).astype(np.float32)  # By place.

    def __call__(self, log_probs: tf.Tensor, ids: tf.Tensor, so_far: SoFar) -> tf.Tensor:
        place, start = so_far.generated[:, 0], len(self._prompt)
        log_probs += tf.gather(self._biases, tf.clip_by_value(place, 0, start + 1))
        is_prompt, best = so_far.generated < start, tf.reduce_max(log_probs, 2, keepdims=True)
        least, cost = tf.where(is_prompt, best, -math.inf), tf.where(is_prompt, best, 0.0)
        scores = tf.where(log_probs < least, -math.inf, log_probs - cost)
        return self._timed(scores, so_far) if self._has_times else scores

    def _timed(self, log_probs: tf.Tensor, so_far: SoFar) -> tf.Tensor:
        """Times come in pairs around text, and never fall."""
        written, first = so_far.generated - len(self._prompt), self._first_time
        history = tf.pad(so_far.ids, [[0, 0], [0, 0], [2, 0]])
        after_time = history[:, :, -1:] >= first
        has_opened = after_time & ((written < 2) | (history[:, :, -2:-1] >= first))
        has_closed = after_time & ~has_opened
        latest = tf.reduce_max(history, 2, keepdims=True)
        earliest = tf.where(latest < first, first, latest + tf.cast(~has_closed, tf.int32))
        every = self._ids.astype(np.int32)
        banned = (every >= first) & (has_opened | (every < earliest))
        banned |= has_closed & (every < self._vocabulary.end_ids[0])
        log_probs = tf.where(banned, -math.inf, log_probs)
        any_time = tf.reduce_logsumexp(log_probs[..., first:], 2, keepdims=True)
        prefers_time = any_time > tf.reduce_max(log_probs[..., :first], 2, keepdims=True)
        return tf.where(prefers_time & (every < first), -math.inf, log_probs)
