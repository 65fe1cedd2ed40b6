"""A table of vectors, used to look ids up and to score them, and the embedding of inputs."""

import tensorflow as tf

from t2t.dims import Dim
from t2t.features import EOS_ID, Feature, Padded
from t2t.layers.module import Context, Module, normal

__all__ = ["Embedding"]


class Embedding(Module):
    """Rows start with a norm near 1, and look-ups are scaled by the square root of the width."""

    def __init__(self, parent: Module, name: str, vocab: Dim, hidden: Dim) -> None:
        super().__init__(parent, name)
        self.hidden = hidden
        self.scale = (hidden.size or 1) ** 0.5
        self.table = self.param("table", [vocab, hidden], normal(1 / self.scale))

    def __call__(self, ids: tf.Tensor, dtype: tf.DType = tf.float32) -> tf.Tensor:
        """[...] to [..., hidden]."""
        return tf.cast(tf.gather(self.table, ids) * self.scale, dtype)

    def logits(self, x: tf.Tensor) -> tf.Tensor:
        """[rows, hidden] to float32 [rows, vocab], with no bias and no scale."""
        return tf.cast(tf.matmul(x, tf.cast(self.table, x.dtype), transpose_b=True), tf.float32)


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
