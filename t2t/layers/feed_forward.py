"""The position-wise block of a Transformer."""

from collections.abc import Callable

import tensorflow as tf

from t2t.dims import Dim
from t2t.layers.dense import Dense, relu_dropout
from t2t.layers.dropout import dropout
from t2t.layers.module import Context, Initializer, Module
from t2t.state import State

__all__ = ["FeedForward"]


class FeedForward(Module):
    """Widens, activates and narrows. With `gated` and SiLU it is SwiGLU (Shazeer, 2020)."""

    def __init__(
        self,
        parent: Module,
        name: str,
        hidden: Dim,
        inner: Dim,
        *,
        activation: Callable[[tf.Tensor], tf.Tensor] = tf.nn.relu,
        gated: bool = False,
        dropout_rate: float = 0.0,
        init: Initializer | None = None,
    ) -> None:
        super().__init__(parent, name)
        self.activation = activation
        self.dropout_rate = dropout_rate
        self.widen = Dense(self, "widen", hidden, inner, init=init)
        self.gate = Dense(self, "gate", hidden, inner, init=init) if gated else None
        self.narrow = Dense(self, "narrow", inner, hidden, init=init)

    def __call__(self, x: tf.Tensor, context: Context) -> tf.Tensor:
        if self.activation is tf.nn.relu and self.gate is None:
            return self.narrow(relu_dropout(self.widen, x, self.dropout_rate, context))
        rows = tf.reshape(x, [-1, x.shape[-1]])
        inner = self.activation(self.widen(rows))
        if self.gate is not None:
            inner *= self.gate(rows)
        return tf.reshape(self.narrow(dropout(inner, self.dropout_rate, context)), tf.shape(x))

    def step(self, x: tf.Tensor, state: State, context: Context) -> tuple[tf.Tensor, State]:
        """The same, for a block, whose other kinds of transition keep state."""
        return self(x, context), state
