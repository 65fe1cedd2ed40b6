"""Beam search, with the length penalty of Wu et al., 2016.

Each step ranks twice the beam, so that `beam_size` hypotheses go on even if as many end. An
example stops once nothing alive can overtake what it will return, or at its limit. From then on
its hypotheses stay as they are, so the result does not depend on the rest of the batch.
"""

import math

import tensorflow as tf

from t2t.search import loop
from t2t.search.task import Hypotheses, Task, take
from t2t.state import State


def length_penalty(length: tf.Tensor, alpha: float) -> tf.Tensor:
    """What a log-probability is divided by. The length counts the end of sentence."""
    return ((5.0 + tf.cast(tf.maximum(length, 0), tf.float32)) / 6.0) ** alpha


def beam_search(task: Task) -> Hypotheses:
    """Returns hypotheses that ended, then, if those are too few, ones that met the limit."""
    beam, alpha = task.options.beam_size, task.options.alpha
    last_wanted = beam - 1 if task.options.return_beams else 0

    # While a hypothesis is alive, its score is its log-probability.
    def step(task: Task, progress: loop.Progress, state: State) -> tuple[loop.Progress, State]:
        previous, running, (alive, ended) = progress
        limits, generated = task.request.limits[:, None], task.generated(state.position) + 1
        log_probs, ids, state = task.candidates(previous, state, 2 * beam)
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

        ends = task.is_eos(ids)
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
        state = task.layout.take_rows(state, tf.reshape(rows, [-1]))

        best_possible = alive.scores[:, :1] / length_penalty(limits, alpha)
        running &= (generated < limits) & (best_possible > ended.scores[:, last_wanted, None])
        return loop.Progress(take(ids, kept), running, (alive, ended)), state

    none = Hypotheses.none(tf.shape(task.request.limits)[0], beam)
    start = none._replace(scores=tf.where(tf.range(beam) == 0, 0.0, none.scores))
    return loop.run(task, none.lengths[:, :1] == 0, (start, none), step, _result, first_rows=1)


def _result(task: Task, own: tuple[Hypotheses, Hypotheses]) -> Hypotheses:
    (alive, ended), beam, alpha = own, task.options.beam_size, task.options.alpha
    generated = alive.lengths - task.request.prompts.lengths[:, None]
    both = _joined(ended, alive._replace(scores=alive.scores / length_penalty(generated, alpha)))
    return both.best(beam, by=tf.where(both.scores > -math.inf, -tf.range(2.0 * beam), -math.inf))


def _padded(hypotheses: Hypotheses) -> Hypotheses:
    return hypotheses._replace(ids=tf.pad(hypotheses.ids, [[0, 0], [0, 0], [0, 1]]))


def _joined(first: Hypotheses, second: Hypotheses) -> Hypotheses:
    return Hypotheses(*(tf.concat(parts, 1) for parts in zip(first, second, strict=True)))
