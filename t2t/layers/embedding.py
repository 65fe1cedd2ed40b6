"""A table of vectors, used to look ids up and to score them, and the embedding of inputs."""

import tensorflow as tf

from t2t.backend import primitives
from t2t.dims import Dim
from t2t.features import Feature, Padded
from t2t.layers.dropout import drop_symbols
from t2t.layers.module import Context, Module, normal, zeros

__all__ = ["Embedding"]


class Embedding(Module):
    """Rows start with a norm near 1, and look-ups are scaled by the square root of the width.

    Args:
        parent: The layer or model that owns it.
        name: Its part of the path.
        vocab: The dim of the ids, as `Model.vocab_dim` gives it.
        hidden: The dim of a row.
        scaled: With False, look-ups are not scaled.
        bias: Whether each id's logit has one.
    """

    def __init__(
        self,
        parent: Module,
        name: str,
        vocab: Dim,
        hidden: Dim,
        *,
        scaled: bool = True,
        bias: bool = False,
    ) -> None:
        super().__init__(parent, name)
        self.hidden = hidden
        root = (hidden.size or 1) ** 0.5
        self.scale = root if scaled else 1.0
        self.vocab, self.size = vocab, vocab.size or 0
        self.table = self._param("table", [vocab, hidden], normal(1 / root), True, pads=True)
        self.biases = (self._param("bias", [vocab], zeros, True, pads=True),) if bias else ()

    def __call__(self, ids: tf.Tensor, dtype: tf.DType = tf.float32) -> tf.Tensor:
        """Looks ids up.

        Args:
            ids: Integers of any shape.
            dtype: Of the result, which is [..., hidden].
        """
        return tf.cast(primitives.lookup(self.table, ids, self.vocab) * self.scale, dtype)

    def logits(self, x: tf.Tensor) -> tf.Tensor:
        """Scores every id, with no scale.

        Args:
            x: [rows, hidden].

        Returns:
            float32 [rows, vocab].
        """
        [y] = primitives.linear(x, [self.table], self.biases, transposed=True, dtype=tf.float32)
        return self.masked(y)

    def masked(self, logits: tf.Tensor) -> tf.Tensor:
        """As float32, with no chance for the ids that a mesh adds to make the vocabulary divide.

        Args:
            logits: [rows, the rows of the table].
        """
        return primitives.vocab_logits(logits, self.vocab)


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
        self.places, self._end = None, feature.vocabulary and feature.vocabulary.eos_id
        if feature.has_sentences:
            words, hidden = feature.dims[1], table.hidden
            scale = (words.size or 1) ** -0.5
            self.places = self.param(
                "places", [words, hidden], lambda r, shape: scale * (1 + normal(0.1)(r, shape))
            )

    def __call__(self, ids: Padded, context: Context) -> Padded:
        known = ids.zero_padded
        x = drop_symbols(self.table(known, context.dtype), self.symbol_dropout, context)
        if self.places is not None:
            is_word = tf.cumsum(tf.cast(known == self._end, tf.int32), 2, exclusive=True) == 0
            scales = tf.cast(is_word, x.dtype)[..., None] * tf.cast(self.places, x.dtype)
            x = tf.reduce_sum(x * scales, 2)
        return Padded(x, ids.lengths)
