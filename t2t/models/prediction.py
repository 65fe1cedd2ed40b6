"""Traces what a model predicts, in the precision that the decode hparams ask for."""

from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

from t2t.errors import UserError
from t2t.layers import products
from t2t.layers.module import Context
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
    if options.crops > 1 and not model.takes_crops:
        raise UserError(f"The decode hparam crops is for resnet, and not {type(model).__name__}.")
    is_int8, kept = options.precision == "int8", model.inventory.packed
    context = Context(dtype=tf.as_dtype("float32" if is_int8 else options.precision))
    context.crops = options.crops
    is_eager = kept is not None or tf.executing_eagerly()
    outside = tf.init_scope if is_eager else tf.compat.v1.get_default_graph().as_default
    with products.packed(products.Packing(is_int8, outside, {} if kept is None else kept)):
        return function(*arguments, context)


class Prediction:
    """`function(*arguments, context)` as a graph, which is traced here and only once."""

    def __init__(
        self,
        model: Model,
        options: DecodeOptions,
        function: Callable[..., Any],
        signature: Sequence[Any],
    ) -> None:
        def flat(*tensors: tf.Tensor) -> Any:
            return predict(model, options, function, *tf.nest.pack_sequence_as(signature, tensors))

        # Looking up a trace by nested arguments takes a millisecond, as long as a step of a search.
        specs = [tf.TensorSpec(each.shape, each.dtype) for each in tf.nest.flatten(signature)]
        with fused.one_op_at_a_time():
            self._function = tf.function(flat, autograph=False).get_concrete_function(*specs)
        self.outputs = self._function.structured_outputs

    def __call__(self, *arguments: Any) -> Any:
        with fused.one_op_at_a_time():
            return self._function(*tf.nest.flatten(arguments))
