"""Stateless dropout (Srivastava et al., 2014)."""

import tensorflow as tf

from t2t.layers.module import Context

__all__ = ["dropout"]

_LEVELS = 2**16


def dropout(x: tf.Tensor, rate: float, context: Context) -> tf.Tensor:
    """In training, zeroes a share `rate` of x and scales up the rest.

    Each element draws 16 random bits, half the generator's work for a float. So the rate is
    rounded to a multiple of 1/65,536.
    """
    dropped = min(round(rate * _LEVELS), _LEVELS - 1)
    if not context.training or not dropped:
        return x
    if context.placement.is_mesh:  # DTensor cannot split the flat bits below.
        keep = tf.random.stateless_uniform(x.shape, context.next_seed()) >= dropped / _LEVELS
        return x * (tf.cast(keep, x.dtype) * (_LEVELS / (_LEVELS - dropped)))
    size = tf.size(x)
    words = tf.random.stateless_uniform(
        [(size + 1) // 2], context.next_seed(), None, None, tf.int32, alg="philox"
    )
    draws = tf.reshape(tf.reshape(tf.bitcast(words, tf.int16), [-1])[:size], tf.shape(x))
    keep = tf.cast(draws >= dropped - _LEVELS // 2, x.dtype)
    return x * (keep * (_LEVELS / (_LEVELS - dropped)))
