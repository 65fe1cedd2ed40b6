"""The Conformer block (Gulati et al., 2020)."""

import tensorflow as tf

from t2t.backend import primitives
from t2t.layers.attention import Span
from t2t.layers.convolution import Depthwise
from t2t.layers.dense import Dense, together
from t2t.layers.dropout import dropout
from t2t.layers.module import Context, Module
from t2t.layers.stacks import Block, BlockOptions
from t2t.state import State


class ConvolutionModule(Module):
    """A gate, a filter along time for each channel, the block's kind of norm, and SiLU."""

    def __init__(self, parent: Module, name: str, options: BlockOptions, taps: int) -> None:
        super().__init__(parent, name)
        hidden, init = options.hidden, options.init
        self.value = Dense(self, "widen", hidden, hidden, init=init)
        self.gate = Dense(self, "gate", hidden, hidden, init=init)
        self.filter = Depthwise(self, "depthwise_filter", hidden, taps, causal=bool(options.chunk))
        self.norm = options.norm(self, "norm")
        self.output = Dense(self, "narrow", hidden, hidden, init=init)

    def __call__(self, x: tf.Tensor, context: Context) -> tf.Tensor:
        value, gate = together([self.value, self.gate], x)
        x, _ = self.filter(value * tf.sigmoid(gate), State.start(), context)
        return self.output(primitives.activate(self.norm(x, context), tf.nn.silu))


class ConformerBlock(Block):
    """Half a feed-forward layer, self-attention, a convolution, the other half, and a norm."""

    def __init__(
        self, parent: Module, name: str, options: BlockOptions, *kind: bool, taps: int
    ) -> None:
        super().__init__(parent, name, options, *kind)
        self.first_half = options.feed_forward(self, "first_feed_forward", bool(options.chunk))
        self.first_half_norm = options.norm(self, "first_feed_forward_norm")
        self.convolution = ConvolutionModule(self, "convolution", options, taps)
        self.convolution_norm = options.norm(self, "convolution_norm")
        self.norm = options.norm(self, "norm")

    def __call__(
        self, x: tf.Tensor, span: Span, memory: tuple, state: State, context: Context
    ) -> tuple[tf.Tensor, State]:
        def dropped(y: tf.Tensor) -> tf.Tensor:
            return dropout(y, self.options.dropout, context)

        y, _ = self.first_half.step(self.first_half_norm(x, context), state, context)
        x += dropped(y) / 2
        x += dropped(self.self_attention(self.self_norm(x, context), span, state, context)[0])
        x += dropped(self.convolution(self.convolution_norm(x, context), context))
        y, _ = self.feed_forward.step(self.feed_forward_norm(x, context), state, context)
        return self.norm(x + dropped(y) / 2, context), state
