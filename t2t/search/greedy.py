"""Greedy search and sampling: one token at a time, with no way back."""

from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from t2t.ops.compiling import outside_xla
from t2t.search.base import KEYS_A_SEED, Hypotheses, Progress, Search, take
from t2t.search.options import DecodeOptions
from t2t.state import State


class GreedySearch(Search):
    """Takes the likeliest token at each step. The score is the log-probability."""

    def _first(self, none: Hypotheses) -> Progress:
        zeros, empty = 0 * none.lengths, none._replace(scores=tf.zeros_like(none.scores))
        return Progress(zeros, zeros == 0, empty, ())

    def _choice(self, progress: Progress, state: State) -> tuple[Any, ...]:
        """The index of the chosen candidate, and then what `_candidates` gave."""
        found = self._candidates(progress, state, 1)
        return tf.argmax(found[0], -1, tf.int32), *found

    def step(self, progress: Progress, state: State) -> tuple[Progress, State]:
        (_, running, found, own), generated = progress, self._generated(progress) + 1
        chosen, log_probs, ids, state = self._choice(progress, state)
        log_probs, ids = (tf.gather(each, chosen, batch_dims=2) for each in (log_probs, ids))
        found = Hypotheses(
            self._longer(found.ids, tf.where(running, ids, 0)),
            found.lengths + tf.cast(running, tf.int32),
            found.scores + tf.where(running, log_probs, 0.0),
        )
        running &= ~self._is_end(ids, generated) & (generated < self.request.limits[:, None])
        return Progress(ids, running, found, own), state

    def result(self, progress: Progress) -> Hypotheses:
        return progress.alive

    def stop(self, progress: Progress, which: tf.Tensor) -> Progress:
        return progress._replace(running=progress.running & ~which)


class Sampling(GreedySearch):
    """Draws `beam_size` independent outputs, and orders them by the model's log-probability."""

    def _first(self, none: Hypotheses) -> Progress:
        [longest] = self.request.room or [tf.maximum(tf.reduce_max(self.request.limits), 1)]
        with outside_xla():  # Its generator would give other samples.
            own = uniforms(self.request.keys, longest, self.options)
        return super()._first(none)._replace(own=own)

    def _choice(self, progress: Progress, state: State) -> tuple[Any, ...]:
        place = tf.clip_by_value(self._generated(progress), 0, tf.shape(progress.own)[1] - 1)
        found = self._candidates(progress, state, self.options.top_k)
        return draw(
            found[0], take(progress.own, place[:, 0]), self.options, self.request.heat
        ), *found

    def result(self, progress: Progress) -> Hypotheses:
        return progress.alive.best(self.options.beam_size)


def uniforms(keys: tf.Tensor, length: Any, options: DecodeOptions) -> tf.Tensor:
    """[batch, length, beam]. An example's depend on the seed and its key, and not on the others."""
    return tf.map_fn(
        lambda key: tf.random.stateless_uniform(
            [length, options.beam_size],
            [options.seed + key // KEYS_A_SEED, key % KEYS_A_SEED],
            alg="philox",
        ),
        tf.pad(tf.cast(keys, tf.int64), [[0, 1]]),  # It cannot map over an empty batch.
        fn_output_signature=tf.float32,
    )[:-1]


def draw(
    log_probs: tf.Tensor, uniform: tf.Tensor, options: DecodeOptions, heat: Sequence[tf.Tensor] = ()
) -> tf.Tensor:
    """Turns numbers in [0, 1), of [batch, beam], into indices, by the inverse distribution.

    The temperature applies first, then `top_k`, then `top_p` (Holtzman et al., 2020).
    """
    ids, vocab_size = None, log_probs.shape[-1]
    temperature, top_p = [x[:, None, None] for x in heat] or (options.temperature, options.top_p)
    if options.top_k or options.top_p < 1:
        log_probs, ids = tf.math.top_k(log_probs, min(options.top_k or vocab_size, vocab_size))
    log_probs = tf.cast(log_probs - tf.reduce_max(log_probs, -1, keepdims=True), tf.float64)
    weights = tf.nn.softmax(log_probs / temperature)
    if options.top_p < 1:
        weights *= tf.cast(tf.cumsum(weights, -1, exclusive=True) < top_p, tf.float64)
    bounds = tf.cumsum(weights, -1)
    below = bounds <= tf.cast(uniform, tf.float64)[..., None] * bounds[..., -1:]
    index = tf.reduce_sum(tf.cast(below, tf.int32), -1)
    return index if ids is None else tf.gather(ids, index, batch_dims=2)
