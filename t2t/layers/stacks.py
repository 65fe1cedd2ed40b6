"""The Transformer block, and stacks of it (Vaswani et al., 2017; pre-norm: Xiong et al., 2020)."""

import dataclasses
from collections.abc import Callable
from typing import NamedTuple, Protocol

import tensorflow as tf

from t2t.dims import Dim
from t2t.features import Padded
from t2t.layers import attention
from t2t.layers.attention import Span
from t2t.layers.dropout import add_dropped, fork
from t2t.layers.module import Context, Module
from t2t.layers.recomputation import recomputed
from t2t.layers.recurrence import Recurrence, RecurrenceOptions
from t2t.state import State


class Transition(Protocol):
    """The last sublayer of a block."""

    def step(self, x: tf.Tensor, state: State, context: Context) -> tuple[tf.Tensor, State]: ...


@dataclasses.dataclass(frozen=True)
class BlockOptions:
    """Sizes, and a maker for each part that varies.

    A maker takes a parent and a name; that of the transition also takes whether it is causal. With
    `recurrence`, a stack applies its blocks again and again.
    """

    hidden: Dim
    attention: attention.AttentionOptions
    feed_forward: Callable[[Module, str, bool], Transition]
    norm: Callable[[Module, str], Callable[[tf.Tensor, Context], tf.Tensor]]
    pre_norm: bool = True
    dropout: float = 0.0
    recurrence: RecurrenceOptions | None = None
    recomputes: bool = False


class Memory(NamedTuple):
    """An encoder's output, as each block of a decoder needs it."""

    keys_values: list[list[tf.Tensor]]
    lengths: tf.Tensor


class Residual(Module):
    """What surrounds a sublayer f: `x, y = enter(x)`, then `leave(x, f(y))`."""

    def __init__(self, parent: Module, name: str, options: BlockOptions) -> None:
        super().__init__(parent, name)
        self.options = options
        self.norm = options.norm(parent, f"{name}_norm")

    def enter(self, x: tf.Tensor, context: Context) -> tuple[tf.Tensor, tf.Tensor]:
        x, y = fork(x, context)
        return x, self.norm(y, context) if self.options.pre_norm else y

    def leave(self, x: tf.Tensor, y: tf.Tensor, context: Context) -> tf.Tensor:
        x = add_dropped(x, y, self.options.dropout, context)
        return x if self.options.pre_norm else self.norm(x, context)


class Block(Module):
    """Self-attention, cross-attention if `has_memory`, and a feed-forward layer."""

    def __init__(
        self, parent: Module, name: str, options: BlockOptions, cached: bool, has_memory: bool
    ) -> None:
        super().__init__(parent, name)
        sizes = options.hidden, options.attention
        self.self_attention = attention.SelfAttention(self, "self_attention", *sizes, cached)
        self.around_self = Residual(self, "self_attention", options)
        if has_memory:
            self.cross_attention = attention.CrossAttention(self, "cross_attention", *sizes)
            self.around_cross = Residual(self, "cross_attention", options)
        self.feed_forward = options.feed_forward(self, "feed_forward", cached)
        self.around_feed_forward = Residual(self, "feed_forward", options)

    def __call__(
        self,
        x: tf.Tensor,
        span: Span,
        memory: tuple[list[tf.Tensor], Span] | None,
        state: State,
        context: Context,
    ) -> tuple[tf.Tensor, State]:
        x, y = self.around_self.enter(x, context)
        y, state = self.self_attention(y, span, state, context)
        x = self.around_self.leave(x, y, context)
        if memory is not None:
            x, y = self.around_cross.enter(x, context)
            x = self.around_cross.leave(x, self.cross_attention(y, *memory, context), context)
        x, y = self.around_feed_forward.enter(x, context)
        y, state = self.feed_forward.step(y, state, context)
        return self.around_feed_forward.leave(x, y, context), state

    def recomputed(
        self,
        x: tf.Tensor,
        span: Span,
        memory: tuple[list[tf.Tensor], Span] | None,
        context: Context,
    ) -> tf.Tensor:
        """The same for a whole sequence, keeping only its inputs for the backward pass."""

        def run(inputs: list[tf.Tensor], context: Context) -> tf.Tensor:
            own = memory and (inputs[1:], memory[1])
            return self(inputs[0], span, own, State.start(), context)[0]

        return recomputed(run, [x, *(memory[0] if memory else ())], context)


class _Stack(Module):
    _is_causal = False

    def __init__(
        self, parent: Module, name: str, options: BlockOptions, depth: int, has_memory: bool = False
    ) -> None:
        super().__init__(parent, name)
        self.options = options
        self.blocks = [
            Block(self, f"layer_{i}", options, self._is_causal, has_memory) for i in range(depth)
        ]
        self.recurrence = options.recurrence and Recurrence(
            self, "recurrence", options.hidden, options.recurrence
        )
        self.norm = options.norm(self, "norm") if options.pre_norm else None

    def remember(self, encoded: Padded) -> Memory:
        keys_values = [block.cross_attention.keys_values(encoded.values) for block in self.blocks]
        return Memory(keys_values, encoded.lengths)

    def _run(
        self, x: tf.Tensor, span: Span, memory: Memory | None, state: State, context: Context
    ) -> tuple[tf.Tensor, State]:
        of_memory = memory and Span.up_to(memory.lengths)

        def once(x: tf.Tensor, state: State) -> tuple[tf.Tensor, State]:
            for index, block in enumerate(self.blocks):
                own = (memory.keys_values[index], of_memory) if memory and of_memory else None
                if self.options.recomputes and context.training:
                    x = block.recomputed(x, span, own, context)
                else:
                    x, state = block(x, span, own, state, context)
            return x, state

        x, state = self.recurrence(once, x, state, context) if self.recurrence else once(x, state)
        return (x if self.norm is None else self.norm(x, context)), state


class Encoder(_Stack):
    """Every position sees every other that is not padding."""

    def __call__(self, x: Padded, context: Context, memory: Memory | None = None) -> Padded:
        span = Span.up_to(x.lengths)
        values, _ = self._run(x.values, span, memory, State.start(), context.over(x.mask))
        return Padded(values, x.lengths)


class Decoder(_Stack):
    """Each position sees itself and earlier ones. One call serves a whole sequence or a step."""

    _is_causal = True

    def __call__(
        self, x: tf.Tensor, memory: Memory | None, state: State, context: Context
    ) -> tuple[tf.Tensor, State]:
        span = Span.causal(
            state.position, tf.shape(x)[1], self.options.attention.window, context.segment_starts
        )
        return self._run(x, span, memory, state, context)
