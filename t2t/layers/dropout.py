"""Stateless dropout (Srivastava et al., 2014)."""

import tensorflow as tf

from t2t.backend import primitives
from t2t.backend.arguments import DROP_LEVELS, Drop
from t2t.layers.module import Context

__all__ = ["dropout"]


def draw(rate: float, context: Context) -> Drop | None:
    """How a primitive is told to drop. None drops nothing."""
    dropped = min(round(rate * DROP_LEVELS), DROP_LEVELS - 1) if context.training else 0
    return Drop(context.next_seed(), dropped) if dropped else None


def dropout(x: tf.Tensor, rate: float, context: Context) -> tf.Tensor:
    """In training, zeroes a share of x and scales up the rest. Otherwise it returns x.

    Args:
        x: Floats of any shape.
        rate: The share, which is rounded to a multiple of 1/65,536.
        context: Says whether this is training, and gives the seed.
    """
    return primitives.dropout(x, draw(rate, context))


def drop_symbols(x: tf.Tensor, rate: float, context: Context) -> tf.Tensor:
    """In training, zeroes that share of the vectors along the last axis, and scales no other."""
    if not (context.training and rate):
        return x
    draws = tf.random.stateless_uniform(tf.shape(x)[:-1], context.next_seed())
    return x * tf.cast(draws >= rate, x.dtype)[..., None]
