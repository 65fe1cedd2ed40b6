"""The masked contrastive loss (Baevski et al., 2020), with no quantiser."""

from collections.abc import Callable

import tensorflow as tf

from t2t.dims import Dim
from t2t.errors import UserError
from t2t.features import Padded
from t2t.layers.dense import Dense
from t2t.layers.module import Context, Module, normal
from t2t.layers.tokens import Tokens

NEGATIVES = 10
TEMPERATURE = 0.1


class MaskedContrastive(Module):
    """Hides spans of an encoder's input. At each hidden frame, the output must tell what was
    there from ten other hidden frames of the same utterance."""

    def __init__(
        self, parent: Module, name: str, hidden: Dim, weight: float, share: float, span: int
    ) -> None:
        super().__init__(parent, name)
        self.weight, self.share, self.span = weight, share, span
        self.blank = self.param("blank", [hidden], normal(0.1))
        self.guess = Dense(self, "guess", hidden, hidden)
        self.truth = Dense(self, "truth", hidden, hidden)

    def __call__(self, encoder: Callable[[Padded], Padded], x: Padded, context: Context) -> Padded:
        if not context.training:
            return encoder(x)
        if context.static_shapes:
            raise UserError("contrastive_loss_weight needs dynamic shapes: no XLA, and no mesh.")
        hides = self.draw_mask(x, context)
        blank = tf.cast(self.blank, x.values.dtype)
        encoded = encoder(Padded(tf.where(hides[..., None], blank, x.values), x.lengths))
        # A frame with no other to be told from adds nothing.
        hides &= tf.math.count_nonzero(hides, 1, keepdims=True) > 1
        frames = Tokens(x.values, hides, static_shapes=False)
        guesses, truths = (
            tf.math.l2_normalize(tf.cast(each, tf.float32), 1)
            for each in (self.guess(frames.select(encoded.values)), self.truth(frames.tensor))
        )
        candidates = tf.gather(truths, draw_candidates(hides, context))
        similarities = tf.reduce_sum(candidates * guesses[:, None, :], 2) / TEMPERATURE
        losses = -tf.nn.log_softmax(similarities)[:, 0]
        context.add_loss("contrastive", self.weight * tf.reduce_sum(losses), tf.size(losses))
        return encoded

    def draw_mask(self, x: Padded, context: Context) -> tf.Tensor:
        """[batch, time]. Spans overlap, and hide each frame with the probability `share`."""
        batch, time, _ = tf.unstack(tf.shape(x.values))
        draws = tf.random.stateless_uniform([batch, time + self.span], context.next_seed())
        starts = tf.cumsum(tf.cast(draws >= (1 - self.share) ** (1 / self.span), tf.int32), 1)
        return (starts[:, self.span :] > starts[:, : -self.span]) & x.mask


def draw_candidates(hides: tf.Tensor, context: Context) -> tf.Tensor:
    """Indices into the packed frames, [frames, 1 + NEGATIVES]: its own, then others of its row."""
    counts = tf.reduce_sum(tf.cast(hides, tf.int32), 1)
    first, count = (tf.repeat(x, counts)[:, None] for x in (tf.cumsum(counts) - counts, counts))
    own = tf.range(tf.size(first))[:, None]
    draws = tf.random.stateless_uniform(
        [tf.size(own), NEGATIVES], context.next_seed(), 0, 2**30, tf.int32
    )
    return tf.concat([own, first + (own - first + 1 + draws % (count - 1)) % count], 1)
