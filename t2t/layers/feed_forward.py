"""The position-wise block of a Transformer."""

from collections.abc import Callable
from typing import NamedTuple

import tensorflow as tf

from t2t.backend import primitives
from t2t.backend.plain import tanh_gelu
from t2t.dims import Dim
from t2t.layers.dense import Dense, together
from t2t.layers.dropout import draw
from t2t.layers.module import Context, Initializer, Module
from t2t.state import State

__all__ = ["FeedForward"]

# These take any rank. A user's activation is given a matrix.
_ON_CHANNELS = tf.nn.gelu, tanh_gelu, tf.nn.silu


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
        bias: Whether its layers have biases.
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
        bias: bool = True,
    ) -> None:
        super().__init__(parent, name)
        self.activation = activation
        self.dropout_rate = dropout_rate
        self.widen = Dense(self, "widen", hidden, inner, bias=bias, init=init)
        self.gate = Dense(self, "gate", hidden, inner, bias=bias, init=init) if gated else None
        self.narrow = Dense(self, "narrow", inner, hidden, bias=bias, init=init)

    def __call__(self, x: tf.Tensor, context: Context) -> tf.Tensor:
        """Transforms each position by itself.

        Args:
            x: [..., hidden], which is the shape of the result too.
            context: Gives dropout its seed.
        """
        if self.activation is tf.nn.relu and self.gate is None:
            return self.narrow(*together([self.widen], x, True, draw(self.dropout_rate, context)))
        rows = x if self.activation in _ON_CHANNELS else tf.reshape(x, [-1, x.shape[-1]])
        wide, gate = (
            (self.widen(rows), None)
            if self.gate is None
            else together([self.widen, self.gate], rows)
        )
        drop = draw(self.dropout_rate, context)
        y = self.narrow(primitives.activate(wide, self.activation, gate, drop))
        return y if rows is x else tf.reshape(y, tf.shape(x))

    def step(self, x: tf.Tensor, state: State, context: Context) -> tuple[tf.Tensor, State]:
        """The same for a block, whose other kinds of feed-forward layer keep state.

        Args:
            x: [batch, time, hidden].
            state: It is returned as it is, after the result.
            context: Gives dropout its seed.
        """
        return self(x, context), state
