"""The loop around a search's steps, which examples leave when they have finished."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import tensorflow as tf

from t2t.search.task import Hypotheses, Task
from t2t.state import State

# Leaving copies the memory, so examples wait until one in this many can leave together.
_LEAVING = 8


class Progress(NamedTuple):
    """All of it has the batch first. A step changes nothing of an example that has finished."""

    previous: tf.Tensor  # [batch, beam], the last ids.
    running: tf.Tensor  # [batch, beam], or [batch, 1] where an example's all stop at once.
    own: Any  # Whatever else the search keeps.


def run(
    task: Task,
    running: tf.Tensor,
    start: Any,
    step: Callable[[Task, Progress, State], tuple[Progress, State]],
    result: Callable[[Task, Any], Hypotheses],
    first_rows: int,
) -> Hypotheses:
    """Steps until no example is running. `start` is the first `own`; `result` reads the last.

    The first step has `first_rows` for each example, and every later one has the beam.
    """
    batch, beam = tf.shape(task.request.limits)[0], task.options.beam_size
    first = Progress(tf.zeros([batch, first_rows], tf.int32), running, start)
    previous = tf.TensorShape([None, beam if first_rows == beam else None])
    shapes = _shapes(first)._replace(previous=previous), task.layout.shapes()

    def until_some_leave(
        found: Hypotheses, places: tf.Tensor, given: Any, progress: Progress, state: State
    ) -> tuple[Any, ...]:
        now = dataclasses.replace(task, request=given[0], memory=_with(task.memory, given[1]))
        stay = tf.size(places) - 1 - tf.size(places) // _LEAVING
        progress, state = tf.while_loop(
            lambda progress, state: tf.reduce_sum(_is_running(progress)) > stay,
            lambda progress, state: step(now, progress, state),
            (progress, state),
            shapes,
        )
        new = result(now, progress.own)
        ids = tf.pad(found.ids, [[0, 0], [0, 0], [0, state.position - tf.shape(found.ids)[2]]])
        found = tf.nest.map_structure(
            lambda old, x: tf.tensor_scatter_nd_update(old, places[:, None], x),
            found._replace(ids=ids),
            new,
        )
        kept = tf.cast(tf.where(_is_running(progress))[:, 0], tf.int32)
        rows = tf.reshape(beam * kept[:, None] + tf.range(beam), [-1])
        left = tf.nest.map_structure(lambda x: tf.gather(x, kept), (places, given, progress))
        return found, *left, task.layout.take_rows(state, rows)

    given = task.request, [x for x in tf.nest.flatten(task.memory) if tf.is_tensor(x)]
    outer = Hypotheses.none(batch, beam), tf.range(batch), given
    return tf.while_loop(
        lambda found, places, *rest: tf.size(places) > 0,
        until_some_leave,
        (*outer, first, task.layout.zeros(batch * first_rows)),
        (*_shapes(outer), *shapes),
    )[0]


def _is_running(progress: Progress) -> tf.Tensor:
    return tf.cast(tf.reduce_any(progress.running, 1), tf.int32)


def _shapes(nest: Any) -> Any:
    """The batch shrinks, and a dim that starts empty grows."""
    return tf.nest.map_structure(
        lambda x: tf.TensorShape([None, *(size or None for size in x.shape[1:])]), nest
    )


def _with(memory: Any, tensors: list[tf.Tensor]) -> Any:
    """The same nest, with other tensors."""
    remaining = iter(tensors)
    return tf.nest.map_structure(lambda x: next(remaining) if tf.is_tensor(x) else x, memory)
