"""A table of vectors, used to look ids up and to score them, and the embedding of inputs."""

from typing import Any

import numpy as np
import tensorflow as tf

from t2t.dims import BATCH, Dim
from t2t.features import EOS_ID, Feature, Padded
from t2t.layers import products
from t2t.layers.module import Context, Module, normal

__all__ = ["Embedding"]


def one_hot(ids: tf.Tensor, depth: Any, dtype: tf.DType = tf.float32) -> tf.Tensor:
    """Like `tf.one_hot`, whose new axis DTensor cannot split."""
    return tf.cast(tf.expand_dims(ids, -1) == tf.cast(tf.range(depth), ids.dtype), dtype)


class Embedding(Module):
    """Rows start with a norm near 1, and look-ups are scaled by the square root of the width."""

    def __init__(self, parent: Module, name: str, vocab: Dim, hidden: Dim) -> None:
        super().__init__(parent, name)
        self.hidden = hidden
        self.scale = (hidden.size or 1) ** 0.5
        self.vocab, self.size = vocab, vocab.size or 0
        self.table = self._param("table", [vocab, hidden], normal(1 / self.scale), True, pads=True)

    def __call__(self, ids: tf.Tensor, dtype: tf.DType = tf.float32) -> tf.Tensor:
        """[...] to [..., hidden]."""
        return tf.cast(self.rows(ids) * self.scale, dtype)

    def rows(self, ids: tf.Tensor) -> tf.Tensor:
        if self.inventory.placement.is_mesh:  # DTensor cannot gather from a split axis.
            chosen = one_hot(tf.reshape(ids, [-1]), self.table.shape[0])
            chosen = self.inventory.placement.place(chosen, [BATCH, self.vocab])
            return tf.reshape(tf.matmul(chosen, self.table), [*ids.shape, self.hidden.size])
        # After a gather from the variable itself, TensorFlow would copy it at every read.
        return tf.gather(tf.convert_to_tensor(self.table), ids)

    def logits(self, x: tf.Tensor) -> tf.Tensor:
        """[rows, hidden] to float32 [rows, vocab], with no bias and no scale."""
        return self.masked(*products.multiply(x, [self.table], transposed=True, dtype=tf.float32))

    def masked(self, logits: tf.Tensor) -> tf.Tensor:
        """As float32, with no chance for the ids that a mesh adds to make the vocabulary divide."""
        logits = self.inventory.placement.place(tf.cast(logits, tf.float32), [BATCH, self.vocab])
        if self.table.shape[0] == self.size:
            return logits
        return logits + np.where(np.arange(self.table.shape[0]) < self.size, 0, -1e9).astype("f")


class InputEmbedding(Module):
    """Gives each position of a text one vector.

    A sentence's is the sum of its words', each scaled by a learned vector for its place (Henaff
    et al., 2017). In training, a share `symbol_dropout` of the ids embed to zero.
    """

    def __init__(
        self, parent: Module, name: str, table: Embedding, feature: Feature, symbol_dropout: float
    ) -> None:
        super().__init__(parent, name)
        self.table, self.symbol_dropout = table, symbol_dropout
        self.places = None
        if feature.has_sentences:
            words, hidden = feature.dims[1], table.hidden
            scale = (words.size or 1) ** -0.5
            self.places = self.param(
                "places", [words, hidden], lambda r, shape: scale * (1 + normal(0.1)(r, shape))
            )

    def __call__(self, ids: Padded, context: Context) -> Padded:
        known = ids.zero_padded
        x = self.table(known, context.dtype)
        if context.training and self.symbol_dropout:
            draws = tf.random.stateless_uniform(tf.shape(known), context.next_seed())
            x *= tf.cast(draws >= self.symbol_dropout, x.dtype)[..., None]
        if self.places is not None:
            is_word = tf.cumsum(tf.cast(known == EOS_ID, tf.int32), 2, exclusive=True) == 0
            scales = tf.cast(is_word, x.dtype)[..., None] * tf.cast(self.places, x.dtype)
            x = tf.reduce_sum(x * scales, 2)
        return Padded(x, ids.lengths)
