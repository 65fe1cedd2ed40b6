"""The Transformer's encoder as a classifier."""

import tensorflow as tf

from t2t import registry
from t2t.errors import UserError, choose
from t2t.features import Features, Padded
from t2t.hparams import HParams
from t2t.layers import stacks
from t2t.layers.dropout import dropout
from t2t.layers.embedding import one_hot
from t2t.layers.module import Context
from t2t.models import transformer
from t2t.models.t2t_model import T2TModel
from t2t.state import State


def _mean(x: Padded) -> tf.Tensor:
    count = tf.cast(tf.maximum(x.lengths, 1), tf.float32)  # bfloat16 cannot count past 256.
    total = tf.reduce_sum(tf.cast(x.zero_padded, tf.float32), 1)
    return tf.cast(total / count[:, None], x.values.dtype)


def _last(x: Padded) -> tf.Tensor:
    is_last = one_hot(x.lengths - 1, tf.shape(x.values)[1], x.values.dtype)
    return tf.reduce_sum(x.values * is_last[..., None], 1)


_POOLINGS = {"mean": _mean, "last": _last}


@registry.register_model
class TransformerEncoder(T2TModel):
    """Classifies a text from the pooled output of the Transformer's encoder."""

    def __init__(self, hparams: HParams, features: Features) -> None:
        super().__init__(hparams, features)
        if not self.has_inputs or features["targets"].dims[0].size != 1:
            raise UserError(
                f"{type(self).__name__} needs inputs, and one class label as the target. For "
                "sequences, use a model with a decoder."
            )
        self._pool = choose("class_pooling", hparams.class_pooling, _POOLINGS)
        self.encoder = stacks.Encoder(self, "encoder", *self._layout("encoder"))

    def _layout(self, stack: str) -> tuple[stacks.BlockOptions, int]:
        return transformer.stack_layout(self.hparams, self.hidden, stack)

    def encode(self, inputs: Padded, context: Context) -> tf.Tensor:
        x = transformer.stack_input(inputs.values, 0, self.hparams, context)
        pooled = self._pool(self.encoder(Padded(x, inputs.lengths), context))
        return dropout(pooled, self.hparams.layer_prepostprocess_dropout, context)

    def body(
        self, targets: tf.Tensor, memory: tf.Tensor, state: State, context: Context
    ) -> tuple[tf.Tensor, State]:
        return targets + memory[:, None, :], state  # Before the one label there are only zeros.
