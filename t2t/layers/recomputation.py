"""Trades time for memory: a block's activations are computed again in the backward pass."""

import copy
import dataclasses
from collections.abc import Callable
from typing import Any

import tensorflow as tf

from t2t.layers.module import Context, Notes


def recomputed(
    function: Callable[[Any, Context], tf.Tensor], inputs: Any, context: Context
) -> tf.Tensor:
    """Returns `function(inputs, context)`, keeping only `inputs` for the gradient.

    `inputs` is a nest of every float tensor that needs a gradient. Both passes draw the seeds that
    a plain call would, and only the first takes notes.
    """
    start = copy.copy(context.draws)
    passes: list[Context] = []

    @tf.recompute_grad
    def run(*flat: tf.Tensor) -> list[tf.Tensor]:
        draws = copy.copy(start) if passes else context.draws
        own = dataclasses.replace(context, notes=Notes(), draws=draws)
        passes.append(own)
        output = function(tf.nest.pack_sequence_as(inputs, flat), own)
        return [output, *(total for _, total, _ in own.notes.losses)]

    output, *totals = run(*tf.nest.flatten(inputs))
    for (name, _, count), total in zip(passes[0].notes.losses, totals, strict=True):
        context.add_loss(name, total, count)
    context.notes.updates += passes[0].notes.updates
    return output
