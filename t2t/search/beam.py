"""Beam search, with the length penalty of Wu et al., 2016, or with that of Transformers.

Each step ranks twice the beam, so that `beam_size` hypotheses go on even if as many end. An
example stops once nothing alive can overtake what it will return, or at its limit. From then on
its hypotheses stay as they are, so the result does not depend on the rest of the batch.

Under the decode hparam `length_penalty`, Transformers' rules hold: only the best `beam_size` of a
step may end, those at the limit count as ended, and `early_stopping` says when to stop.
"""

import math
from typing import Any

import tensorflow as tf

from t2t.backend import primitives
from t2t.backend.arguments import BeamStep
from t2t.search.base import Hypotheses, Progress, Search, take
from t2t.search.options import DecodeOptions
from t2t.state import State


def length_penalty(length: Any, options: DecodeOptions) -> tf.Tensor:
    """What a log-probability is divided by. The length counts the end of sentence."""
    if options.length_penalty is not None:
        return tf.cast(tf.maximum(length, 1), tf.float32) ** options.length_penalty
    return ((5.0 + tf.cast(tf.maximum(length, 0), tf.float32)) / 6.0) ** options.alpha


class BeamSearch(Search):
    """Its own part of the progress is the hypotheses that ended.

    While a hypothesis is alive, its score is its log-probability.
    """

    def _first(self, none: Hypotheses) -> Progress:
        is_first, zeros = tf.range(self.options.beam_size) == 0, 0 * none.lengths[:, :1]
        alive = none._replace(scores=tf.where(is_first, 0.0, none.scores))
        return Progress(zeros, zeros == 0, alive, none)

    def step(self, progress: Progress, state: State) -> tuple[Progress, State]:
        (_, running, alive, ended), options = progress, self.options
        beam, spread = options.beam_size, 1 + max(len(self.ends), 1)
        limits, generated = self.request.limits[:, None], self._generated(progress) + 1
        log_probs, ids, state = self._candidates(progress, state, spread * beam)
        given = BeamStep(
            *(log_probs, ids, running, generated, limits, length_penalty(generated, options)),
            *(state.position, alive, ended, beam * min(spread, log_probs.shape[2])),
            ends=list(self.ends),
            is_strict=options.length_penalty is not None,
        )
        last, rows, alive, ended = primitives.beam_step(given, self._next_beams)
        state = self.stepper.layout.take_rows(state, rows)
        return self._checked(Progress(last, running, alive, ended)), state

    def _next_beams(self, x: BeamStep) -> tuple[tf.Tensor, tf.Tensor, Hypotheses, Hypotheses]:
        beam, each = self.options.beam_size, x.log_probs.shape[2]
        totals = tf.reshape(x.alive.scores[..., None] + x.log_probs, [-1, beam * each])
        totals, flat = tf.math.top_k(totals, x.ranked)
        width = tf.shape(x.log_probs)[1]
        flat %= width * each
        parents, ids = flat // each, take(tf.reshape(x.candidates, [-1, width * each]), flat)
        grown = Hypotheses(
            self._longer(take(x.alive.ids, parents), ids),
            tf.fill(tf.shape(ids), x.position),
            totals,
        )

        ends = accepted = self._is_end(ids, x.generated)
        if x.is_strict:
            ends |= x.generated >= x.limits
            accepted = ends & (tf.range(x.ranked) < beam)
        scores = tf.where(accepted & x.running, totals / x.penalty, -math.inf)
        ended = _joined(self._padded(x.ended), grown._replace(scores=scores)).best(beam)

        totals, kept = tf.math.top_k(tf.where(ends, -math.inf, totals), beam)
        stopped = self._padded(x.alive)
        alive = Hypotheses(
            tf.where(x.running[..., None], take(grown.ids, kept), stopped.ids),
            tf.where(x.running, x.position, stopped.lengths),
            tf.where(x.running, totals, stopped.scores),
        )
        rows = take(parents, kept) + width * tf.range(tf.shape(x.limits)[0])[:, None]
        return take(ids, kept), tf.reshape(rows, [-1]), alive, ended

    def stop(self, progress: Progress, which: tf.Tensor) -> Progress:
        _, running, alive, ended = progress
        which, penalty = which & running, length_penalty(self._generated(progress), self.options)
        stopped = alive._replace(scores=tf.where(which, alive.scores / penalty, -math.inf))
        ended = _joined(ended, stopped).best(self.options.beam_size)
        alive = alive._replace(scores=tf.where(which, -math.inf, alive.scores))
        return self._checked(progress._replace(alive=alive, own=ended))

    def _checked(self, progress: Progress) -> Progress:
        """Stops the examples that are at their limit, or whose result can no longer change."""
        options, generated = self.options, self._generated(progress)
        limits, ended = self.request.limits[:, None], progress.own.scores
        best, worst = tf.reduce_max(progress.alive.scores, 1, keepdims=True), ended[:, -1:]
        kindest = generated if (options.length_penalty or 0) < 0 else limits
        wanted = worst if options.return_beams else ended[:, :1]
        may_improve = best / length_penalty(kindest, options) > wanted
        if options.early_stopping == "true":
            may_improve &= worst == -math.inf
        elif options.length_penalty and options.early_stopping != "never":
            may_improve &= best / length_penalty(generated, options) > worst
        return progress._replace(running=progress.running & (generated < limits) & may_improve)

    def result(self, progress: Progress) -> Hypotheses:
        """Hypotheses that ended, then, if those are too few, ones that met the limit."""
        alive, beam = progress.alive, self.options.beam_size
        generated = alive.lengths - self.request.prompts.lengths[:, None]
        scores = alive.scores / length_penalty(generated, self.options)
        both = _joined(progress.own, alive._replace(scores=scores).best(beam))
        return both.best(beam, tf.where(both.scores > -math.inf, -tf.range(2.0 * beam), -math.inf))

    def _padded(self, hypotheses: Hypotheses) -> Hypotheses:
        return hypotheses._replace(
            ids=self._longer(hypotheses.ids, tf.zeros_like(hypotheses.lengths))
        )


def _joined(first: Hypotheses, second: Hypotheses) -> Hypotheses:
    return Hypotheses(*(tf.concat(parts, 1) for parts in zip(first, second, strict=True)))
