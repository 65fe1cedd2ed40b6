"""The affine layer."""

import tensorflow as tf

from t2t.dims import BATCH, Dim
from t2t.layers.module import Initializer, Module, glorot, zeros

__all__ = ["Dense"]


class Dense(Module):
    """Maps [..., inputs] to [..., outputs]."""

    def __init__(
        self,
        parent: Module,
        name: str,
        inputs: Dim,
        outputs: Dim,
        *,
        bias: bool = True,
        init: Initializer | None = None,
    ) -> None:
        super().__init__(parent, name)
        self.outputs = outputs
        self.kernel = self.param("kernel", [inputs.with_priority(1), outputs], init or glorot())
        self.bias = self.param("bias", [outputs], zeros) if bias else None

    def __call__(self, x: tf.Tensor) -> tf.Tensor:
        if x.shape.rank != 2:
            # One large product, in both directions, where a batched one would be many small ones.
            y = self(tf.reshape(x, [-1, self.kernel.shape[0]]))
            return tf.reshape(y, [*tf.unstack(tf.shape(x))[:-1], self.kernel.shape[1]])
        y = tf.matmul(x, tf.cast(self.kernel, x.dtype))
        y = self.inventory.placement.place(y, [BATCH, self.outputs])
        return y if self.bias is None else tf.nn.bias_add(y, tf.cast(self.bias, x.dtype))
