"""A model is a constructor and a `body`. T2TModel adds embeddings, the loss and decoding."""

import tensorflow as tf

from t2t import registry
from t2t.dims import Dim
from t2t.features import Features, Padded
from t2t.hparams import HParams
from t2t.layers.dense import Dense
from t2t.layers.dropout import dropout
from t2t.layers.module import Context, glorot
from t2t.layers.positions import add_timing_signal
from t2t.models.t2t_model import T2TModel
from t2t.state import State


@registry.register_model
class ConvAttention(T2TModel):
    """A causal convolution over the targets, then one attention over the inputs."""

    def __init__(self, hparams: HParams, features: Features) -> None:
        super().__init__(hparams, features)
        window, hidden = Dim("window", hparams.window), self.hidden
        self.filter = self.param("filter", [window, hidden.with_priority(1), hidden], glorot())
        self.widen = Dense(self, "widen", 2 * hidden, 4 * hidden)
        self.narrow = Dense(self, "narrow", 4 * hidden, hidden)

    def encode(self, inputs: Padded, context: Context) -> Padded:
        # Positions count back from the end, since a digit's place gives its meaning.
        backwards = tf.reverse_sequence(inputs.values, inputs.lengths, seq_axis=1, batch_axis=0)
        return Padded(add_timing_signal(backwards), inputs.lengths)

    def body(
        self, targets: tf.Tensor, memory: Padded, state: State, context: Context
    ) -> tuple[tf.Tensor, State]:
        x = tf.pad(add_timing_signal(targets), [[0, 0], [self.hparams.window - 1, 0], [0, 0]])
        x = tf.nn.conv1d(x, tf.cast(self.filter, x.dtype), 1, "VALID")
        scores = tf.matmul(x, memory.values, transpose_b=True) * self.hparams.hidden_size**-0.5
        weights = tf.nn.softmax(tf.where(memory.mask[:, None, :], scores, -1e9))
        both = tf.concat([x, tf.matmul(weights, memory.values)], -1)
        inner = dropout(tf.nn.relu(self.widen(both)), self.hparams.dropout, context)
        return self.narrow(inner), state
