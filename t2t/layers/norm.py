"""Normalisation over the last axis, computed in float32."""

from collections.abc import Callable

import tensorflow as tf

from t2t.dims import Dim
from t2t.layers.module import Module, ones, zeros

__all__ = ["LayerNorm", "RMSNorm"]


class RMSNorm(Module):
    """Divides by the root mean square, then scales (Zhang and Sennrich, 2019)."""

    def __init__(self, parent: Module, name: str, dim: Dim, epsilon: float = 1e-6) -> None:
        super().__init__(parent, name)
        self.epsilon = epsilon
        self.scale = self.param("scale", [dim], ones)

    def __call__(self, x: tf.Tensor) -> tf.Tensor:
        rows = tf.cast(tf.reshape(x, [-1, self.scale.shape[0]]), tf.float32)
        return tf.reshape(tf.cast(self._normalize(rows), x.dtype), tf.shape(x))

    def _normalize(self, rows: tf.Tensor) -> tf.Tensor:
        return _unit_rms(rows, self.epsilon) * self.scale


class LayerNorm(RMSNorm):
    """Subtracts the mean first, and adds a bias last (Ba et al., 2016)."""

    def __init__(self, parent: Module, name: str, dim: Dim, epsilon: float = 1e-6) -> None:
        super().__init__(parent, name, dim, epsilon)
        self.bias = self.param("bias", [dim], zeros)

    def _normalize(self, rows: tf.Tensor) -> tf.Tensor:
        return tf.nn.bias_add(super()._normalize(_centered(rows)), self.bias)


def _row_mean(rows: tf.Tensor) -> tf.Tensor:
    return tf.reduce_mean(rows, 1, keepdims=True)


# Both gradients are written out, since the derived ones take twice the passes over memory.


@tf.custom_gradient
def _centered(rows: tf.Tensor) -> tuple[tf.Tensor, Callable]:
    return rows - _row_mean(rows), lambda upstream: upstream - _row_mean(upstream)


def _unit_rms(rows: tf.Tensor, epsilon: float) -> tf.Tensor:
    @tf.custom_gradient
    def normalize(x: tf.Tensor) -> tuple[tf.Tensor, Callable]:
        inverse = tf.math.rsqrt(_row_mean(tf.square(x)) + epsilon)
        y = x * inverse
        return y, lambda upstream: (upstream - y * _row_mean(upstream * y)) * inverse

    return normalize(rows)
