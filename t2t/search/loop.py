"""The loop around a search's steps, in one graph."""

import dataclasses
from typing import Any

import tensorflow as tf

from t2t.search.base import Hypotheses, Progress, Search
from t2t.state import State

# Leaving copies the memory, so examples wait until one in this many can leave together.
_LEAVING = 8


def run(search: Search) -> Hypotheses:
    """Steps until no example is running."""
    return _in_fixed_shapes(search) if search.request.room else _shrinking(search)


def _in_fixed_shapes(search: Search) -> Hypotheses:
    """For XLA. All that would grow has its last size from the start, and no example leaves."""
    [room], beam, (progress, state) = search.request.room, search.options.beam_size, search.start()
    layout, batch = search.stepper.layout, tf.shape(search.request.limits)[0]
    if search.reads_prompts:
        progress, state = search.step(progress, layout.with_room(state, room, batch * beam))
    else:
        progress = progress._replace(previous=tf.zeros_like(progress.alive.lengths))
        state = layout.with_room(layout.zeros(batch * beam), room, batch * beam)

    def widened(found: Any) -> Any:
        if not isinstance(found, Hypotheses):
            return found
        padding = [[0, 0], [0, 0], [room - tf.shape(found.ids)[2], 0]]
        return found._replace(ids=tf.pad(found.ids, padding, constant_values=-1))

    stepper = search.stepper._replace(at_once=False)
    search = dataclasses.replace(search, stepper=stepper, slides=True)
    progress = Progress(*map(widened, progress))
    progress, state = tf.while_loop(
        lambda progress, state: tf.reduce_any(progress.running),
        lambda progress, state: search.step(progress, state),
        (progress, state),
        step_shapes(search, progress),
    )
    found = search.result(progress)
    ids = tf.gather(found.ids, (tf.range(room) - state.position) % room, axis=2)
    return found._replace(ids=tf.maximum(ids, 0))


def _shrinking(search: Search) -> Hypotheses:
    """Examples leave when they have finished."""
    batch, beam = tf.shape(search.request.limits)[0], search.options.beam_size
    start = search.start()
    shapes = step_shapes(search, start[0])

    def until_some_leave(
        found: Hypotheses, places: tf.Tensor, given: Any, progress: Progress, state: State
    ) -> tuple[Any, ...]:
        now, stay = search.on(given), tf.size(places) - 1 - tf.size(places) // _LEAVING
        progress, state = tf.while_loop(
            lambda progress, state: tf.reduce_sum(_is_running(progress)) > stay,
            lambda progress, state: now.step(progress, state),
            (progress, state),
            shapes,
        )
        ids = tf.pad(found.ids, [[0, 0], [0, 0], [0, state.position - tf.shape(found.ids)[2]]])
        found = tf.nest.map_structure(
            lambda old, x: tf.tensor_scatter_nd_update(old, places[:, None], x),
            found._replace(ids=ids),
            now.result(progress),
        )
        kept = tf.cast(tf.where(_is_running(progress))[:, 0], tf.int32)
        rows = tf.reshape(beam * kept[:, None] + tf.range(beam), [-1])
        left = tf.nest.map_structure(lambda x: tf.gather(x, kept), (places, given, progress))
        return found, *left, search.stepper.layout.take_rows(state, rows)

    outer = Hypotheses.none(batch, beam), tf.range(batch), search.given()
    return tf.while_loop(
        lambda found, places, *rest: tf.size(places) > 0,
        until_some_leave,
        (*outer, *start),
        (*loose_shapes(outer), *shapes),
    )[0]


def step_shapes(search: Search, first: Progress) -> tuple[Progress, State]:
    """The shapes that hold at every step. A first step may have one row for all of a beam."""
    beam = search.options.beam_size
    previous = tf.TensorShape([None, beam if first.previous.shape[1] == beam else None])
    return loose_shapes(first)._replace(previous=previous), search.stepper.layout.shapes()


def loose_shapes(nest: Any) -> Any:
    """The batch shrinks, and a dim that starts empty grows."""
    return tf.nest.map_structure(
        lambda x: tf.TensorShape([None, *(size or None for size in x.shape[1:])]), nest
    )


def _is_running(progress: Progress) -> tf.Tensor:
    return tf.cast(tf.reduce_any(progress.running, 1), tf.int32)
