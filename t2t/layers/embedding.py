"""A table of vectors, used to look ids up and to score them."""

import tensorflow as tf

from t2t.dims import Dim
from t2t.layers.module import Module, normal

__all__ = ["Embedding"]


class Embedding(Module):
    """Rows start with a norm near 1, and look-ups are scaled by the square root of the width."""

    def __init__(self, parent: Module, name: str, vocab: Dim, hidden: Dim) -> None:
        super().__init__(parent, name)
        self.scale = (hidden.size or 1) ** 0.5
        self.table = self.param("table", [vocab, hidden], normal(1 / self.scale))

    def __call__(self, ids: tf.Tensor, dtype: tf.DType = tf.float32) -> tf.Tensor:
        """[...] to [..., hidden]."""
        return tf.cast(tf.gather(self.table, ids) * self.scale, dtype)

    def logits(self, x: tf.Tensor) -> tf.Tensor:
        """[rows, hidden] to float32 [rows, vocab], with no bias and no scale."""
        return tf.cast(tf.matmul(x, tf.cast(self.table, x.dtype), transpose_b=True), tf.float32)
