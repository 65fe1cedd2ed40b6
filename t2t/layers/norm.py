"""Normalisation over the last axis or over the batch, computed in float32."""

import tensorflow as tf

from t2t.backend import primitives
from t2t.dims import Dim
from t2t.layers.module import Context, Module, ones, zeros

__all__ = ["BatchNorm", "LayerNorm", "RMSNorm"]


class RMSNorm(Module):
    """Divides by the root mean square, then scales (Zhang and Sennrich, 2019).

    Args:
        parent: The layer or model that owns it.
        name: Its part of the path.
        dim: The last dim of its input.
        epsilon: Added under the root.
    """

    def __init__(self, parent: Module, name: str, dim: Dim, epsilon: float = 1e-6) -> None:
        super().__init__(parent, name)
        self.epsilon = epsilon
        self.scale = self.param("scale", [dim], ones)
        self.bias: tf.Variable | None = None

    def __call__(self, x: tf.Tensor, context: Context | None = None) -> tf.Tensor:
        """Normalises each position by itself.

        Args:
            x: [..., dim], which is the shape of the result too.
            context: Not used. A block gives one to every kind of norm.
        """
        return primitives.norm(x, self.scale, self.bias, self.epsilon)


class LayerNorm(RMSNorm):
    """Subtracts the mean first, and adds a bias last (Ba et al., 2016).

    Args:
        parent: The layer or model that owns it.
        name: Its part of the path.
        dim: The last dim of its input.
        epsilon: Added under the root.
    """

    def __init__(self, parent: Module, name: str, dim: Dim, epsilon: float = 1e-6) -> None:
        super().__init__(parent, name, dim, epsilon)
        self.bias = self.param("bias", [dim], zeros)


class BatchNorm(Module):
    """Normalises each channel over the batch (Ioffe and Szegedy, 2015).

    Training uses the real positions of the whole batch, on all replicas. Anything else uses moving
    averages of their mean and variance.

    Args:
        parent: The layer or model that owns it.
        name: Its part of the path.
        dim: The last dim of its input.
        epsilon: Added under the root.
        momentum: The share of each average that a batch keeps.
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
        """Normalises x, and in training has the averages updated.

        Args:
            x: [batch, ..., dim], which is the shape of the result too.
            context: Its `mask`, if there is one, covers the first axes of x.
        """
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
