"""The Transformer's encoder alone: a classifier, a tagger, a regression, or a maker of vectors."""

from typing import Any

import tensorflow as tf

from t2t import registry
from t2t.backend.plain import one_hot
from t2t.dims import Dim
from t2t.errors import UserError, choose
from t2t.features import Batch, Features, Padded
from t2t.hparams import HParams
from t2t.layers import stacks
from t2t.layers.dense import Dense
from t2t.layers.dropout import dropout
from t2t.layers.embedding import Embedding
from t2t.layers.module import Context
from t2t.models import encoding, heads
from t2t.models.model import Model, Outputs, estimates, unmasks
from t2t.models.transformer import StackEntry, TransformerParts

__all__ = ["TransformerEncoder"]


def _mean(x: Padded) -> tf.Tensor:
    count = tf.cast(tf.maximum(x.lengths, 1), tf.float32)  # bfloat16 cannot count past 256.
    total = tf.reduce_sum(tf.cast(x.zero_padded, tf.float32), 1)
    return tf.cast(total / count[:, None], x.values.dtype)


def _last(x: Padded) -> tf.Tensor:
    is_last = one_hot(x.lengths - 1, tf.shape(x.values)[1], x.values.dtype)
    return tf.reduce_sum(x.values * is_last[..., None], 1)


def _max(x: Padded) -> tf.Tensor:
    return tf.reduce_max(tf.where(x.mask[..., None], x.values, tf.cast(-1e4, x.values.dtype)), 1)


_POOLINGS = {"mean": _mean, "max": _max, "first": lambda x: x.values[:, 0], "last": _last}
_ACTIVATIONS = {"none": None, "tanh": tf.tanh, "relu": tf.nn.relu}


@registry.register_model
class TransformerEncoder(TransformerParts, Model):
    """Classifies a text from the pooled output of the Transformer's encoder.

    Args:
        hparams: Its settings, from a set of the Transformer.
        features: The fields of an example: inputs, and as the target a class label, several, a
            number, a label for each token, or the tokens that noise has masked. With those or
            with no target, it can only `embed`.
    """

    def __init__(self, hparams: HParams, features: Features) -> None:
        super().__init__(hparams, features)
        self.hidden = Dim("hidden_size", hparams.hidden_size)
        name = "embedding" if hparams.shared_embedding_and_softmax_weights else "head"
        self.head = None if unmasks(self) else heads.head_for_text(self, name, self.hidden)
        self._embed_inputs = encoding.input_embedding(self, self.hidden)
        self._pool = choose("class_pooling", hparams.class_pooling, _POOLINGS)
        self.encoder = stacks.Encoder(self, "encoder", self.block_options("encoder"))
        self._entry = StackEntry(self, "encoder_entry", self.encoder.options)
        self._types, self._pooler = None, None
        if hparams.num_token_types:
            types = Dim("token_types", hparams.num_token_types)
            self._types = Embedding(self, "token_types", types, self.hidden, scaled=False)
        self._activation = choose("head_activation", hparams.head_activation, _ACTIVATIONS)
        if self._activation and self.head and not isinstance(self.head, heads.TagHead):
            self._pooler = Dense(self, "pooler", self.hidden, self.hidden)
        self._vector_pool = choose("vector_pooling", hparams.vector_pooling, _POOLINGS)
        self._normalizes = hparams.normalize_vectors

    def __call__(self, batch: Batch, context: Context) -> Outputs:
        # A yes or a no, and a number, are not smoothed.
        smoothing = 0.0 if estimates(self) else self.hparams.label_smoothing
        if unmasks(self):
            x, table = self._encoded(batch, context), self._embed_inputs.table
            return heads.position_outputs(table, x, batch, smoothing, context)
        if isinstance(head := self._own_head(heads.Head), heads.TagHead):
            return head.outputs(self._encoded(batch, context), batch, smoothing, context)
        return head.outputs(self._pooled(batch, context), batch["targets"], smoothing)

    def estimate(self, batch: Batch, context: Context) -> tf.Tensor:
        """Returns [batch, labels] of probabilities, or for a regression [batch, 1], standardised.

        Args:
            batch: A `Padded` for the inputs.
            context: Gives the dtype.
        """
        head = self._own_head(heads.LabelSetHead | heads.NumberHead)
        return head.estimate(self._pooled(batch, context))

    def classify(self, batch: Batch, context: Context) -> tf.Tensor:
        """Returns [batch, classes] of log-probabilities.

        Args:
            batch: A `Padded` for the inputs.
            context: Gives the dtype.
        """
        return self._own_head(heads.ClassHead).log_probs(self._pooled(batch, context))

    def tag(self, batch: Batch, context: Context) -> tf.Tensor:
        """Returns [batch, time, classes] of log-probabilities.

        Args:
            batch: A `Padded` for the inputs.
            context: Gives the dtype.
        """
        return self._own_head(heads.TagHead).log_probs(self._encoded(batch, context))

    def embed(self, batch: Batch, context: Context) -> tf.Tensor:
        """Returns float32 [batch, hidden], pooled as `vector_pooling` says.

        Args:
            batch: A `Padded` for the inputs.
            context: Gives the dtype.
        """
        x = tf.cast(self._vector_pool(self._encoded(batch, context)), tf.float32)
        return tf.math.l2_normalize(x, 1) if self._normalizes else x

    def _own_head(self, kind: Any) -> Any:
        if not isinstance(self.head, kind):
            raise UserError("This encoder has no head for that. Fine-tune it on labelled texts.")
        return self.head

    def _encoded(self, batch: Batch, context: Context) -> Padded:
        x, lengths = self._embed_inputs(inputs := batch["inputs"], context)
        if self._types is not None:  # The second text of a pair follows the first one's end.
            ends = tf.cast(inputs.zero_padded == self.vocabulary_of("inputs").eos_id, tf.int32)
            before = tf.cumsum(ends, 1, exclusive=True)
            x += self._types(tf.minimum(before, self._types.size - 1), x.dtype)
        x = self._stack_input(x, 0, context.over(Padded(x, lengths).mask), self._entry)
        return self.encoder(Padded(x, lengths), context)

    def _pooled(self, batch: Batch, context: Context) -> tf.Tensor:
        x = self._pool(self._encoded(batch, context))
        if self._activation and self._pooler is not None:
            x = self._activation(self._pooler(x))
        return dropout(x, self.hparams.layer_prepostprocess_dropout, context)
