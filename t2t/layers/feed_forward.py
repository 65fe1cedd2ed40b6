"""The position-wise block of a Transformer."""

from collections.abc import Callable
from typing import NamedTuple

import tensorflow as tf

from t2t.dims import Dim
from t2t.layers.dense import Dense, together
from t2t.layers.dropout import draw, dropout
from t2t.layers.module import Context, Initializer, Module
from t2t.state import State

__all__ = ["FeedForward"]


class Widths(NamedTuple):
    """What every kind of feed-forward layer in a block is made from."""

    hidden: Dim
    inner: Dim
    dropout_rate: float
    init: Initializer


class FeedForward(Module):
    """Widens, activates and narrows. With `gated` and SiLU it is SwiGLU (Shazeer, 2020).

    Args:
        parent: The layer or model that owns it.
        name: Its part of the path.
        hidden: The last dim of its input and its output.
        inner: The wide dim between the two.
        activation: Applied to the wide values.
        gated: Whether a second projection multiplies them.
        dropout_rate: Of the wide values.
        init: Of the kernels. The default is `glorot()`.
    """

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
        """Transforms each position by itself.

        Args:
            x: [..., hidden], which is the shape of the result too.
            context: Gives dropout its seed.
        """
        if self.activation is tf.nn.relu and self.gate is None:
            return self.narrow(*together([self.widen], x, True, draw(self.dropout_rate, context)))
        rows = tf.reshape(x, [-1, x.shape[-1]])
        inner = self.activation(self.widen(rows))
        if self.gate is not None:
            inner *= self.gate(rows)
        return tf.reshape(self.narrow(dropout(inner, self.dropout_rate, context)), tf.shape(x))

    def step(self, x: tf.Tensor, state: State, context: Context) -> tuple[tf.Tensor, State]:
        """The same for a block, whose other kinds of feed-forward layer keep state.

        Args:
            x: [batch, time, hidden].
            state: It is returned as it is, after the result.
            context: Gives dropout its seed.
        """
        return self(x, context), state
