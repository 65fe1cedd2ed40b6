"""The Transformer block, and stacks of it (Vaswani et al., 2017; pre-norm: Xiong et al., 2020)."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import tensorflow as tf

from t2t.backend import primitives
from t2t.features import Padded
from t2t.layers.attention import AttentionOptions, CrossAttention, SelfAttention, Span
from t2t.layers.dropout import draw
from t2t.layers.module import Context, Module
from t2t.layers.recomputation import recomputed
from t2t.layers.recurrence import Recurrence, RecurrenceOptions
from t2t.state import State

__all__ = ["Block", "BlockOptions", "Decoder", "Encoder"]


@dataclasses.dataclass(frozen=True, kw_only=True)
class BlockOptions(AttentionOptions):
    """The options of attention, and a maker for each other part of a stack that varies.

    A maker takes a parent and a name, and then what is said here.

    Attributes:
        depth: The number of blocks.
        feed_forward: Takes whether it must be causal. Its layer has `step(x, state, context)`.
        norm: Its layer is called with x and the context.
        self_attention: Takes these options, and whether it is cached.
        cross_attention: Takes these options.
        pre_norm: Whether the norm comes before each sublayer, or after its residual sum.
        dropout: The share of each sublayer's output that training drops.
        recurrence: With it, a stack applies its blocks again and again.
        recomputes: Whether the backward pass runs each block again, to save memory.
        distance_bias: Takes whether it is causal. Its layer is `by_distance` for all the blocks.
        block: Makes a block in place of `Block`, from the same arguments.
        chunk: When above 0, an encoder's position sees no further than the end of its chunk.
        past_chunks: It then attends to so many earlier chunks too.
    """

    depth: int
    feed_forward: Callable[[Module, str, bool], Any]
    norm: Callable[[Module, str], Callable[[tf.Tensor, Context], tf.Tensor]]
    self_attention: Callable[..., SelfAttention] = SelfAttention
    cross_attention: Callable[..., CrossAttention] = CrossAttention
    pre_norm: bool = True
    dropout: float = 0.0
    recurrence: RecurrenceOptions | None = None
    recomputes: bool = False
    distance_bias: Callable[[Module, str, bool], Callable[[], tf.Tensor]] | None = None
    block: Callable[..., "Block"] | None = None
    chunk: int = 0
    past_chunks: int = 0


class Memory(NamedTuple):
    """An encoder's output, as each block of a decoder needs it."""

    of_blocks: list[list[tf.Tensor]]
    lengths: tf.Tensor


class Block(Module):
    """Self-attention, perhaps cross-attention, and a feed-forward layer, each around a residual.

    Args:
        parent: The stack.
        name: Its part of the path.
        options: Its sizes and parts.
        causal: Whether it is a decoder's.
        has_memory: Whether it has cross-attention.
    """

    def __init__(
        self, parent: Module, name: str, options: BlockOptions, causal: bool, has_memory: bool
    ) -> None:
        super().__init__(parent, name)
        self.options = options
        self.self_attention = options.self_attention(self, "self_attention", options, causal)
        self.self_norm = options.norm(self, "self_attention_norm")
        if has_memory:
            self.cross_attention = options.cross_attention(self, "cross_attention", options)
            self.cross_norm = options.norm(self, "cross_attention_norm")
        self.feed_forward = options.feed_forward(
            self, "feed_forward", causal or bool(options.chunk)
        )
        self.feed_forward_norm = options.norm(self, "feed_forward_norm")

    def __call__(
        self, x: tf.Tensor, span: Span, memory: tuple[Any, ...], state: State, context: Context
    ) -> tuple[tf.Tensor, State]:
        """Applies the block to a whole sequence, or goes on from the state.

        Args:
            x: [batch, time, hidden].
            span: The keys that each position of x sees.
            memory: The `memory` and the `span` of cross-attention, or nothing.
            state: What came before x.
            context: Gives dropout its seeds.

        Returns:
            A tensor like x, and the state.
        """

        def residual(sublayer: Callable, norm: Callable, x: tf.Tensor, *given: Any) -> Any:
            """x + dropout(sublayer(norm(x))), or norm(x + dropout(sublayer(x)))."""
            is_pre = self.options.pre_norm
            x, y = primitives.fork(x) if context.training else (x, x)
            y, state = sublayer(norm(y, context) if is_pre else y, *given, context)
            x = primitives.dropout(y, draw(self.options.dropout, context), residual=x)
            return (x if is_pre else norm(x, context)), state

        x, state = residual(self.self_attention, self.self_norm, x, span, state)
        if memory:
            x, state = residual(self.cross_attention, self.cross_norm, x, *memory, state)
        return residual(self.feed_forward.step, self.feed_forward_norm, x, state)

    def _recomputed(
        self, x: tf.Tensor, span: Span, memory: tuple[Any, ...], context: Context
    ) -> tf.Tensor:
        """The same for a whole sequence, keeping only its inputs for the backward pass."""

        def run(inputs: list[tf.Tensor], context: Context) -> tf.Tensor:
            own = memory and (inputs[1:], memory[1])
            return self(inputs[0], span, own, State.start(), context)[0]

        return recomputed(run, [x, *(memory[0] if memory else ())], context)


class _Stack(Module):
    _is_causal = False

    def __init__(
        self, parent: Module, name: str, options: BlockOptions, has_memory: bool = False
    ) -> None:
        super().__init__(parent, name)
        if options.distance_bias:
            shared = options.distance_bias(self, "distance_bias", self._is_causal)
            options = dataclasses.replace(options, by_distance=shared)
        self.options, kind = options, (options, self._is_causal, has_memory)
        block = options.block or Block
        self.blocks = [block(self, f"layer_{index}", *kind) for index in range(options.depth)]
        self.recurrence = options.recurrence and Recurrence(
            self, "recurrence", options.hidden, options.recurrence
        )
        self.norm = options.norm(self, "norm") if options.pre_norm else None

    def remember(self, encoded: Padded) -> Memory:
        """Returns the memory that its calls attend to.

        Args:
            encoded: Another stack's output, of [batch, time, hidden].
        """
        of_blocks = [block.cross_attention.remember(encoded.values) for block in self.blocks]
        return Memory(of_blocks, encoded.lengths)

    def _run(
        self, x: tf.Tensor, span: Span, memory: Memory | None, state: State, context: Context
    ) -> tuple[tf.Tensor, State]:
        of_memory = memory and Span.up_to(memory.lengths)

        def once(x: tf.Tensor, state: State) -> tuple[tf.Tensor, State]:
            for index, block in enumerate(self.blocks):
                own = (memory.of_blocks[index], of_memory) if memory else ()
                if self.options.recomputes and context.training:
                    x = block._recomputed(x, span, own, context)
                else:
                    x, state = block(x, span, own, state, context)
            return x, state

        x, state = self.recurrence(once, x, state, context) if self.recurrence else once(x, state)
        return (x if self.norm is None else self.norm(x, context)), state


class Encoder(_Stack):
    """Blocks in which every position sees every other that is not padding.

    Args:
        parent: The model.
        name: Its part of the path.
        options: The number, sizes and parts of its blocks.
        has_memory: Whether they attend to another sequence too.
    """

    def __call__(self, x: Padded, context: Context, memory: Memory | None = None) -> Padded:
        """Encodes whole sequences.

        Args:
            x: [batch, time, hidden] with its lengths, like the result.
            context: Gives dropout its seeds.
            memory: What `remember` returned, if it has one.
        """
        values, span = primitives.with_padding_alike(x.values, x.mask, self._span(x))
        values, _ = self._run(values, span, memory, State.start(), context.over(x.mask))
        return Padded(values, x.lengths)

    def _span(self, x: Padded) -> Span:
        if not (size := self.options.chunk):
            return Span.up_to(x.lengths)
        start = tf.range(tf.shape(x.values)[1])[None] // size * size
        end = tf.minimum(start + size, x.lengths[:, None])
        return Span(
            tf.maximum(tf.minimum(start - size * self.options.past_chunks, end - 1), 0), end
        )

    def go_on(
        self, x: tf.Tensor, pasts: list[tf.Tensor], context: Context
    ) -> tuple[tf.Tensor, list[tf.Tensor]]:
        """Encodes the next chunks of one sequence, of which only the very last may be short.

        Args:
            x: [1, time, hidden], like the first result.
            pasts: What each block was last given, and at first [1, 0, hidden]. The new ones are
                returned too. They reach as far back as its attention and its filters together.
            context: Gives the dtype.
        """
        slots = (each for path, each in self.inventory.slots.items() if path.endswith("/past"))
        first, size = f"{self.blocks[0].path}/", self.options.chunk
        taps = [each.dims[1].size or 0 for each in slots if each.path.startswith(first)]
        reach, kept = size * (self.options.past_chunks + sum(-(-n // size) for n in taps)), []
        for block, past in zip(self.blocks, pasts, strict=True):
            whole = tf.concat([past, x], 1)
            kept.append(whole[:, tf.maximum(tf.shape(whole)[1] - reach, 0) :])
            span = self._span(Padded(whole, tf.shape(whole)[1:2]))
            x = block(whole, span, (), State.start(), context)[0][:, tf.shape(past)[1] :]
        return (x if self.norm is None else self.norm(x, context)), kept


class Decoder(_Stack):
    """Blocks in which each position sees itself and earlier ones.

    Args:
        parent: The model.
        name: Its part of the path.
        options: The number, sizes and parts of its blocks.
        has_memory: Whether they attend to an encoder's output too.
    """

    _is_causal = True

    def __call__(
        self, x: tf.Tensor, memory: Memory | None, state: State, context: Context
    ) -> tuple[tf.Tensor, State]:
        """One call serves a whole sequence or a step.

        Args:
            x: [batch, time, hidden].
            memory: What `remember` returned, or None.
            state: What came before x, or `State.start()`.
            context: Gives dropout its seeds.

        Returns:
            A tensor like x, and the state.
        """
        window, starts = self.options.window, context.segment_starts
        span = Span.causal(state.position, tf.shape(x)[1], window, starts)
        return self._run(x, span, memory, state, context)
