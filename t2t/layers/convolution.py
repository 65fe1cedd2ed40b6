"""Convolutions: separable ones along time (Kaiser et al., 2017), and full ones over images."""

import tensorflow as tf

from t2t.backend.plain import add_bias, conv2d
from t2t.dims import BATCH, Dim
from t2t.errors import UserError
from t2t.layers.dense import Dense
from t2t.layers.dropout import dropout
from t2t.layers.feed_forward import Widths
from t2t.layers.module import Context, Module, glorot, normal, zeros
from t2t.state import State


class Depthwise(Module):
    """Filters each channel of [batch, time, channels] on its own. Outside the sequence are zeros.

    A causal one looks back over `taps - 1` positions, which it keeps in the state. Any other is
    centred.
    """

    def __init__(self, parent: Module, name: str, channels: Dim, taps: int, causal: bool) -> None:
        super().__init__(parent, name)
        self.taps = taps
        self.kernel = self.param("kernel", [Dim("taps", taps), channels], normal(taps**-0.5))
        self.past = self.slot("past", [BATCH, Dim("past", taps - 1), channels]) if causal else None

    def __call__(self, x: tf.Tensor, state: State, context: Context) -> tuple[tf.Tensor, State]:
        if context.segment_starts is not None:
            raise UserError(
                "sepconv would mix the texts of a packed row. Use another transition, or data "
                "with no packed_length."
            )
        if self.past is not None:
            x = tf.concat([state.read(self.past, x), x], 1)
            past = tf.ensure_shape(x[:, 1 - self.taps :], [None, self.taps - 1, x.shape[2]])
            state = state.write(self.past, past)
        elif context.mask is not None:
            x *= tf.cast(context.mask, x.dtype)[..., None]
        # TensorFlow sums this op's taps, and its kernel's gradient, in the dtype that it is given.
        rows = tf.expand_dims(tf.cast(x, tf.float32), 1)
        kernel = tf.convert_to_tensor(self.kernel)[None, :, :, None]
        padding = "SAME" if self.past is None else "VALID"
        y = tf.nn.depthwise_conv2d(rows, kernel, [1, 1, 1, 1], padding)
        return tf.cast(tf.squeeze(y, 1), x.dtype), state


class SeparableTransition(Module):
    """A feed-forward block whose two layers first filter along time, with 3 taps and then 5."""

    def __init__(self, parent: Module, name: str, causal: bool, widths: Widths) -> None:
        super().__init__(parent, name)
        hidden, inner, self.dropout_rate, init = widths
        self.first = Depthwise(self, "first_filter", hidden, 3, causal)
        self.widen = Dense(self, "widen", hidden, inner, init=init)
        self.second = Depthwise(self, "second_filter", inner, 5, causal)
        self.narrow = Dense(self, "narrow", inner, hidden, init=init)

    def step(self, x: tf.Tensor, state: State, context: Context) -> tuple[tf.Tensor, State]:
        x, state = self.first(x, state, context)
        x = dropout(tf.nn.relu(self.widen(x)), self.dropout_rate, context)
        x, state = self.second(x, state, context)
        return self.narrow(x), state


class Conv2D(Module):
    """Maps [batch, height, width, inputs] to [batch, height, width, outputs]."""

    def __init__(self, parent: Module, name: str, inputs: Dim, outputs: Dim, size: int) -> None:
        super().__init__(parent, name)
        window = Dim("kernel_height", size), Dim("kernel_width", size)
        self.kernel = self.param("kernel", [*window, inputs.with_priority(1), outputs], glorot())
        self.bias = self.param("bias", [outputs], zeros)

    def __call__(self, x: tf.Tensor) -> tf.Tensor:
        y = conv2d(x, tf.cast(self.kernel, x.dtype), 1, "SAME")
        return add_bias(y, self.bias)
