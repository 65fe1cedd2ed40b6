"""Normalisation over the last axis or over the batch, computed in float32."""

from collections.abc import Callable

import tensorflow as tf

from t2t.dims import Dim
from t2t.layers import products
from t2t.layers.module import Context, Module, ones, zeros
from t2t.ops import fused

__all__ = ["BatchNorm", "LayerNorm", "RMSNorm"]


class RMSNorm(Module):
    """Divides by the root mean square, then scales (Zhang and Sennrich, 2019)."""

    def __init__(self, parent: Module, name: str, dim: Dim, epsilon: float = 1e-6) -> None:
        super().__init__(parent, name)
        self.epsilon = epsilon
        self.scale = self.param("scale", [dim], ones)
        self.bias: tf.Variable | None = None

    def __call__(self, x: tf.Tensor, context: Context | None = None) -> tf.Tensor:
        if library := fused.kernels(x.dtype):
            scale, *bias = products.read([x for x in (self.scale, self.bias) if x is not None])
            return library.t2t_norm(x, scale, bias, self.epsilon)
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


class BatchNorm(Module):
    """Normalises each channel over the batch (Ioffe and Szegedy, 2015).

    Training uses the real positions of the whole batch, on all replicas. Anything else uses moving
    averages of their mean and variance.
    """

    def __init__(
        self, parent: Module, name: str, dim: Dim, epsilon: float = 1e-5, momentum: float = 0.99
    ) -> None:
        super().__init__(parent, name)
        self.epsilon, self.momentum = epsilon, momentum
        self.scale = self.param("scale", [dim], ones)
        self.bias = self.param("bias", [dim], zeros)
        self.mean = self.param("mean", [dim], zeros, trainable=False)
        self.variance = self.param("variance", [dim], ones, trainable=False)

    def __call__(self, x: tf.Tensor, context: Context) -> tf.Tensor:
        """`context.mask`, if there is one, covers the first axes of x."""
        values = tf.cast(x, tf.float32)
        mean, variance = (
            self._statistics(values, context) if context.training else (self.mean, self.variance)
        )
        gain = self.scale * tf.math.rsqrt(variance + self.epsilon)
        return tf.cast((values - mean) * gain + self.bias, x.dtype)

    def _statistics(self, x: tf.Tensor, context: Context) -> tuple[tf.Tensor, tf.Tensor]:
        weights, axes = tf.ones_like(x[..., :1]), list(range(x.shape.rank - 1))
        if (mask := context.mask) is not None:
            weights *= tf.cast(mask, x.dtype)[(..., *[None] * (x.shape.rank - mask.shape.rank))]
        total = context.placement.total
        count = total(tf.reduce_sum(weights))
        # Squares around 0, and not around the mean, would lose a small variance to rounding.
        mean = total(tf.reduce_sum(x * weights, axes)) / tf.maximum(count, 1)
        variance = total(tf.reduce_sum(tf.square(x - mean) * weights, axes)) / tf.maximum(count, 1)
        rate = (1 - self.momentum) * tf.minimum(count, 1)
        for average, value in (self.mean, mean), (self.variance, variance):
            context.update(average, average + rate * (value - average))
        return mean, variance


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
