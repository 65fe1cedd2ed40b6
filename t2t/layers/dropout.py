"""Stateless dropout (Srivastava et al., 2014), and the residual connection around it."""

from typing import Any

import tensorflow as tf

from t2t.layers.module import Context
from t2t.ops import fused

__all__ = ["dropout"]

_LEVELS = 2**16


def draw(rate: float, context: Context) -> dict[str, Any]:
    """How a kernel is told to drop: a seed, and the rate as a number of 65,536ths."""
    dropped = min(round(rate * _LEVELS), _LEVELS - 1) if context.training else 0
    return {"seed": context.next_seed() if dropped else fused.no_seed(), "dropped": dropped}


def dropout(x: tf.Tensor, rate: float, context: Context) -> tf.Tensor:
    """In training, zeroes a share `rate` of x and scales up the rest.

    The rate is rounded to a multiple of 1/65,536.
    """
    if not (context.training and rate):
        return x
    if x.shape.rank and (library := fused.kernels(x.dtype)):
        return library.t2t_dropout(x, residual=[], **draw(rate, context))
    return _plain_dropout(x, context, **draw(rate, context))


def add_dropped(x: tf.Tensor, y: tf.Tensor, rate: float, context: Context) -> tf.Tensor:
    """`x + dropout(y)`, for two tensors of one shape."""
    if library := fused.kernels(x.dtype):
        return library.t2t_dropout(y, residual=[x], **draw(rate, context))
    return x + dropout(y, rate, context)


def fork(x: tf.Tensor, context: Context) -> tuple[tf.Tensor, tf.Tensor]:
    """x twice, for two uses whose gradients a kernel then adds."""
    library = context.training and fused.kernels(x.dtype)
    return library.t2t_fork(x) if library else (x, x)


def _plain_dropout(x: tf.Tensor, context: Context, seed: tf.Tensor, dropped: int) -> tf.Tensor:
    """Each element draws 16 random bits, half the generator's work for a float."""
    if not dropped:
        return x
    if context.placement.is_mesh:  # DTensor cannot split the flat bits below.
        keep = tf.random.stateless_uniform(x.shape, seed) >= dropped / _LEVELS
        return x * (tf.cast(keep, x.dtype) * (_LEVELS / (_LEVELS - dropped)))
    size = tf.size(x)
    words = tf.random.stateless_uniform([(size + 1) // 2], seed, None, None, tf.int32, alg="philox")
    draws = tf.reshape(tf.reshape(tf.bitcast(words, tf.int16), [-1])[:size], tf.shape(x))
    keep = tf.cast(draws >= dropped - _LEVELS // 2, x.dtype)
    return x * (keep * (_LEVELS / (_LEVELS - dropped)))
