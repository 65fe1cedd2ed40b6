"""Traces what a model predicts, in the precision that the decode hparams ask for."""

from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

from t2t.backend.packing import PackedWeights
from t2t.layers.module import Context
from t2t.models.abilities import TakesCrops, require
from t2t.models.model import Model
from t2t.ops import fused
from t2t.search.options import DecodeOptions


def predict(
    model: Model, options: DecodeOptions, function: Callable[..., Any], *arguments: Any
) -> Any:
    """Returns `function(*arguments, context)`, eagerly or in the graph that is being traced.

    A frozen model's matrices are packed now and kept. Any other's are packed by the graph, each
    time that it starts, so they are never out of date.
    """
    if options.crops > 1:
        require(model, TakesCrops, "The decode hparam crops")
    is_int8, kept = options.precision == "int8", model.inventory.packed
    context = Context(dtype=tf.as_dtype("float32" if is_int8 else options.precision))
    context.crops = options.crops
    is_eager = kept is not None or tf.executing_eagerly()
    outside = tf.init_scope if is_eager else tf.compat.v1.get_default_graph().as_default
    with PackedWeights(is_int8, outside, {} if kept is None else kept).in_use():
        return function(*arguments, context)


def traced(
    model: Model, options: DecodeOptions, function: Callable[..., Any], signature: Sequence[Any]
) -> tuple[Callable[..., Any], Any]:
    """Returns `predict` of a function as a graph, traced here and once, and the nest it gives."""

    def flat(*tensors: tf.Tensor) -> Any:
        return predict(model, options, function, *tf.nest.pack_sequence_as(signature, tensors))

    def run(*arguments: Any) -> Any:
        with fused.one_op_at_a_time():
            return graph(*tf.nest.flatten(arguments))

    # Looking up a trace by nested arguments takes a millisecond, as long as a step of a search.
    specs = [tf.TensorSpec(each.shape, each.dtype) for each in tf.nest.flatten(signature)]
    with fused.one_op_at_a_time():
        graph = tf.function(flat, autograph=False).get_concrete_function(*specs)
    return run, graph.structured_outputs
