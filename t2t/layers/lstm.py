"""LSTM layers, over `t2t.ops.lstm`."""

import functools

import numpy as np
import tensorflow as tf

from t2t import ops
from t2t.dims import Dim
from t2t.features import Padded
from t2t.layers.dropout import dropout
from t2t.layers.module import Context, Initializer, Module, glorot
from t2t.ops.recurrent import LstmState

__all__ = ["Lstm", "LstmEncoder"]


def open_forget_gate(gates: int) -> Initializer:
    """A bias of 1 for the second gate, so that cells start by remembering."""
    return lambda random, shape: np.repeat(np.eye(gates)[1], shape[0] // gates)


class Lstm(Module):
    """One direction. It computes in float32, and returns the dtype that it is given.

    Args:
        parent: The layer or model that owns it.
        name: Its part of the path.
        inputs: The last dim of its input.
        hidden: Its units.
        reverse: Whether it reads from the end.
        low_memory: Trades time for memory, with the same results.
    """

    def __init__(
        self,
        parent: Module,
        name: str,
        inputs: Dim,
        hidden: Dim,
        *,
        reverse: bool = False,
        low_memory: bool = False,
    ) -> None:
        super().__init__(parent, name)
        self.reverse, self.low_memory = reverse, low_memory
        self.kernel = self.param("kernel", [inputs.with_priority(1), 4 * hidden], glorot(2.5))
        self.recurrent_kernel = self.param("recurrent_kernel", [hidden, 4 * hidden], glorot())
        self.bias = self.param("bias", [4 * hidden], open_forget_gate(4))

    def __call__(self, x: Padded, initial: LstmState | None = None) -> tuple[tf.Tensor, LstmState]:
        """[batch, time, inputs] to [batch, time, hidden], and the final state.

        Args:
            x: The inputs, with their lengths.
            initial: A state to go on from. The default is zeros.
        """
        weights = self.kernel, self.recurrent_kernel, self.bias
        outputs, final = ops.lstm(*x, *weights, initial, self.reverse, self.low_memory)
        dtype = x.values.dtype
        return tf.cast(outputs, dtype), LstmState(*(tf.cast(part, dtype) for part in final))


class LstmEncoder(Module):
    """A stack of bidirectional layers. Each direction has half of `hidden`, which must be even.

    Args:
        parent: The layer or model that owns it.
        name: Its part of the path.
        hidden: The last dim of its input and its output.
        depth: The number of layers.
        dropout_rate: Of each layer's input.
        low_memory: Trades time for memory, with the same results.
    """

    def __init__(
        self,
        parent: Module,
        name: str,
        hidden: Dim,
        depth: int,
        dropout_rate: float = 0.0,
        low_memory: bool = False,
    ) -> None:
        super().__init__(parent, name)
        self.dropout_rate = dropout_rate
        self.layers, self.outputs = [], 2 * (hidden // 2)
        for index in range(depth):
            layer, inputs = self.scope(f"layer_{index}"), self.outputs if index else hidden
            make = functools.partial(Lstm, layer, low_memory=low_memory)
            forward = make("forward", inputs, hidden // 2)
            self.layers.append([forward, make("backward", inputs, hidden // 2, reverse=True)])

    def __call__(self, x: Padded, context: Context) -> tuple[Padded, list[LstmState]]:
        """Returns the outputs, and each layer's final state, with its directions side by side.

        Args:
            x: [batch, time, hidden], with its lengths.
            context: Says whether this is training, and gives seeds.
        """
        finals = []
        for directions in self.layers:
            x = Padded(dropout(x.values, self.dropout_rate, context), x.lengths)
            outputs, states = zip(*(lstm(x) for lstm in directions), strict=True)
            x = Padded(tf.concat(outputs, 2), x.lengths)
            finals.append(LstmState(*(tf.concat(parts, 1) for parts in zip(*states, strict=True))))
        return x, finals
