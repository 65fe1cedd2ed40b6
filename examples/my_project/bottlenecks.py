"""A bottleneck, for `bottleneck_kind=sign_bits`."""

import tensorflow as tf

from t2t import registry
from t2t.dims import Dim
from t2t.layers.bottlenecks import Bottleneck, straight_through
from t2t.layers.module import Context, Module


@registry.register_bottleneck
class SignBits(Bottleneck):
    """Keeps the sign of each of `z_size` channels."""

    def __init__(self, parent: Module, name: str, hidden: Dim, *, z_size: int) -> None:
        super().__init__(parent, name, hidden, z_size, width=z_size)
        self.bits = tf.constant([2**bit for bit in range(z_size)])

    def quantize(
        self, z: tf.Tensor, weights: tf.Tensor, context: Context
    ) -> tuple[tf.Tensor, tf.Tensor]:
        codes = tf.reduce_sum(tf.where(z > 0, self.bits, 0), 1)
        return straight_through(self.vectors(codes), tf.tanh(z)), codes

    def vectors(self, codes: tf.Tensor) -> tf.Tensor:
        return tf.where(codes[:, None] // self.bits % 2 == 1, 1.0, -1.0)
