"""Beam search, with the length penalty of Wu et al., 2016.

Each step ranks twice the beam, so that `beam_size` hypotheses go on even if as many end. An
example stops once nothing alive can overtake what it will return, or at its limit. From then on
its hypotheses stay as they are, so the result does not depend on the rest of the batch.
"""

import math

import tensorflow as tf

from t2t.search.base import Hypotheses, Progress, Search, take
from t2t.search.rules import is_among
from t2t.state import State


def length_penalty(length: tf.Tensor, alpha: float) -> tf.Tensor:
    """What a log-probability is divided by. The length counts the end of sentence."""
    return ((5.0 + tf.cast(tf.maximum(length, 0), tf.float32)) / 6.0) ** alpha


class BeamSearch(Search):
    """Its own part of the progress is the hypotheses that ended.

    While a hypothesis is alive, its score is its log-probability.
    """

    def _first(self, batch: tf.Tensor) -> Progress:
        none = Hypotheses.none(batch, beam := self.options.beam_size)
        alive = none._replace(scores=tf.where(tf.range(beam) == 0, 0.0, none.scores))
        return Progress(none.lengths[:, :1], none.lengths[:, :1] == 0, alive, none)

    def step(self, progress: Progress, state: State) -> tuple[Progress, State]:
        previous, running, alive, ended = progress
        beam, alpha = self.options.beam_size, self.options.alpha
        limits, generated = self.request.limits[:, None], self._generated(state.position) + 1
        log_probs, ids, state = self._candidates(progress, state, 2 * beam)
        each = log_probs.shape[2]
        totals = tf.reshape(alive.scores[..., None] + log_probs, [-1, beam * each])
        totals, flat = tf.math.top_k(totals, beam * min(2, each))
        width = tf.shape(previous)[1]  # At the first step it is 1, since the beams are all alike.
        flat %= width * each
        parents, ids = flat // each, take(tf.reshape(ids, [-1, width * each]), flat)
        grown = Hypotheses(
            tf.concat([take(alive.ids, parents), ids[..., None]], 2),
            tf.fill(tf.shape(ids), state.position),
            totals,
        )

        ends = is_among(ids, self.ends)
        scores = tf.where(ends & running, totals / length_penalty(generated, alpha), -math.inf)
        ended = _joined(_padded(ended), grown._replace(scores=scores)).best(beam)

        totals, kept = tf.math.top_k(tf.where(ends, -math.inf, totals), beam)
        stopped = _padded(alive)
        alive = Hypotheses(
            tf.where(running[..., None], take(grown.ids, kept), stopped.ids),
            tf.where(running, state.position, stopped.lengths),
            tf.where(running, totals, stopped.scores),
        )
        rows = take(parents, kept) + width * tf.range(tf.shape(limits)[0])[:, None]
        state = self.stepper.layout.take_rows(state, tf.reshape(rows, [-1]))

        best_possible = alive.scores[:, :1] / length_penalty(limits, alpha)
        last_wanted = ended.scores[:, beam - 1 if self.options.return_beams else 0, None]
        running &= (generated < limits) & (best_possible > last_wanted)
        return Progress(take(ids, kept), running, alive, ended), state

    def result(self, progress: Progress) -> Hypotheses:
        """Hypotheses that ended, then, if those are too few, ones that met the limit."""
        alive, beam = progress.alive, self.options.beam_size
        generated = alive.lengths - self.request.prompts.lengths[:, None]
        scores = alive.scores / length_penalty(generated, self.options.alpha)
        both = _joined(progress.own, alive._replace(scores=scores))
        return both.best(beam, tf.where(both.scores > -math.inf, -tf.range(2.0 * beam), -math.inf))


def _padded(hypotheses: Hypotheses) -> Hypotheses:
    return hypotheses._replace(ids=tf.pad(hypotheses.ids, [[0, 0], [0, 0], [0, 1]]))


def _joined(first: Hypotheses, second: Hypotheses) -> Hypotheses:
    return Hypotheses(*(tf.concat(parts, 1) for parts in zip(first, second, strict=True)))
