"""The Transformer's encoder as a classifier."""

import tensorflow as tf

from t2t import registry
from t2t.backend.plain import one_hot
from t2t.dims import Dim
from t2t.errors import choose
from t2t.features import Batch, Features, Padded
from t2t.hparams import HParams
from t2t.layers import stacks
from t2t.layers.dropout import dropout
from t2t.layers.module import Context
from t2t.models import encoding, heads
from t2t.models.model import Model, Outputs
from t2t.models.transformer import TransformerParts

__all__ = ["TransformerEncoder"]


def _mean(x: Padded) -> tf.Tensor:
    count = tf.cast(tf.maximum(x.lengths, 1), tf.float32)  # bfloat16 cannot count past 256.
    total = tf.reduce_sum(tf.cast(x.zero_padded, tf.float32), 1)
    return tf.cast(total / count[:, None], x.values.dtype)


def _last(x: Padded) -> tf.Tensor:
    is_last = one_hot(x.lengths - 1, tf.shape(x.values)[1], x.values.dtype)
    return tf.reduce_sum(x.values * is_last[..., None], 1)


_POOLINGS = {"mean": _mean, "last": _last}


@registry.register_model
class TransformerEncoder(TransformerParts, Model):
    """Classifies a text from the pooled output of the Transformer's encoder.

    Args:
        hparams: Its settings, from a set of the Transformer.
        features: The fields of an example: inputs, and a class label as the target.
    """

    def __init__(self, hparams: HParams, features: Features) -> None:
        super().__init__(hparams, features)
        self.hidden = Dim("hidden_size", hparams.hidden_size)
        name = "embedding" if hparams.shared_embedding_and_softmax_weights else "head"
        self.head = heads.make_head(self, name, self.hidden)
        self._embed_inputs = encoding.input_embedding(self, self.hidden)
        self._pool = choose("class_pooling", hparams.class_pooling, _POOLINGS)
        self.encoder = stacks.Encoder(self, "encoder", self.block_options("encoder"))

    def __call__(self, batch: Batch, context: Context) -> Outputs:
        smoothing = self.hparams.label_smoothing
        return self.head.outputs(self._pooled(batch, context), batch["targets"], smoothing)

    def classify(self, batch: Batch, context: Context) -> tf.Tensor:
        """Returns [batch, classes] of log-probabilities.

        Args:
            batch: A `Padded` for the inputs.
            context: Gives the dtype.
        """
        return self.head.log_probs(self._pooled(batch, context))

    def _pooled(self, batch: Batch, context: Context) -> tf.Tensor:
        x, lengths = self._embed_inputs(batch["inputs"], context)
        encoded = self.encoder(Padded(self._stack_input(x, 0, context), lengths), context)
        return dropout(self._pool(encoded), self.hparams.layer_prepostprocess_dropout, context)
