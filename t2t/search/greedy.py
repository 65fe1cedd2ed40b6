"""Greedy search and sampling: one token at a time, with no way back."""

from collections.abc import Callable
from typing import Any

import tensorflow as tf

from t2t.search import loop
from t2t.search.options import DecodeOptions
from t2t.search.task import KEYS_A_SEED, Hypotheses, Task, take
from t2t.state import State


def greedy_search(task: Task) -> Hypotheses:
    """Takes the likeliest token at each step. The score is the log-probability."""
    return _extend(task, 1, (), lambda log_probs, *_: tf.argmax(log_probs, -1, tf.int32))


def sample(task: Task) -> Hypotheses:
    """Draws `beam_size` independent outputs, and orders them by the model's log-probability.

    An example's draws depend on the seed and its own key, and not on the rest of the batch.
    """
    options, request = task.options, task.request
    shape = [tf.maximum(tf.reduce_max(request.limits), 1), options.beam_size]
    draws = tf.map_fn(
        lambda key: tf.random.stateless_uniform(
            shape, [options.seed + key // KEYS_A_SEED, key % KEYS_A_SEED], alg="philox"
        ),
        tf.pad(tf.cast(request.keys, tf.int64), [[0, 1]]),  # It cannot map over an empty batch.
        fn_output_signature=tf.float32,
    )[:-1]

    def choose(log_probs: tf.Tensor, generated: tf.Tensor, draws: tf.Tensor) -> tf.Tensor:
        uniform = take(draws, tf.clip_by_value(generated[:, 0], 0, shape[0] - 1))
        return draw(log_probs, uniform, options)

    return _extend(task, options.top_k or task.vocab_size, draws, choose).best(options.beam_size)


def draw(log_probs: tf.Tensor, uniform: tf.Tensor, options: DecodeOptions) -> tf.Tensor:
    """Turns numbers in [0, 1), of [batch, beam], into indices, by the inverse distribution.

    The temperature applies first, then `top_k`, then `top_p` (Holtzman et al., 2020).
    """
    ids, vocab_size = None, log_probs.shape[-1]
    if options.top_k or options.top_p < 1:
        log_probs, ids = tf.math.top_k(log_probs, min(options.top_k or vocab_size, vocab_size))
    log_probs = tf.cast(log_probs - tf.reduce_max(log_probs, -1, keepdims=True), tf.float64)
    weights = tf.nn.softmax(log_probs / options.temperature)
    if options.top_p < 1:
        weights *= tf.cast(tf.cumsum(weights, -1, exclusive=True) < options.top_p, tf.float64)
    bounds = tf.cumsum(weights, -1)
    below = bounds <= tf.cast(uniform, tf.float64)[..., None] * bounds[..., -1:]
    index = tf.reduce_sum(tf.cast(below, tf.int32), -1)
    return index if ids is None else tf.gather(ids, index, batch_dims=2)


def _extend(task: Task, count: int, given: Any, choose: Callable[..., tf.Tensor]) -> Hypotheses:
    """`choose` picks among the `count` likeliest. It gets the rows of `given` that are running."""

    def step(task: Task, progress: loop.Progress, state: State) -> tuple[loop.Progress, State]:
        previous, running, (found, given) = progress
        generated = task.generated(state.position)
        log_probs, ids, state = task.candidates(previous, state, count)
        chosen = choose(log_probs, generated, given)
        log_probs, ids = (tf.gather(each, chosen, batch_dims=2) for each in (log_probs, ids))
        found = Hypotheses(
            tf.concat([found.ids, tf.where(running, ids, 0)[..., None]], 2),
            found.lengths + tf.cast(running, tf.int32),
            found.scores + tf.where(running, log_probs, 0.0),
        )
        running &= ~task.is_eos(ids) & (generated + 1 < task.request.limits[:, None])
        return loop.Progress(ids, running, (found, given)), state

    beam = task.options.beam_size
    empty = Hypotheses.none(tf.shape(task.request.limits)[0], beam, 0.0)
    return loop.run(task, empty.lengths == 0, (empty, given), step, lambda task, own: own[0], beam)
