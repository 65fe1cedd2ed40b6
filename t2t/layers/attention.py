"""Multi-head attention (Vaswani et al., 2017), with grouped queries (Ainslie et al., 2023)."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import tensorflow as tf

from t2t.dims import Dim
from t2t.layers.cache import Cache, KeysValues
from t2t.layers.dense import Dense, together
from t2t.layers.dropout import draw, dropout
from t2t.layers.module import Context, Initializer, Module, Picture
from t2t.layers.positions import AttentionPositions
from t2t.ops import fused
from t2t.state import State

# Finite, so that a row with nothing to attend to gives no NaN.
_HIDDEN = -1e9


@dataclasses.dataclass(frozen=True)
class AttentionOptions:
    heads: Dim
    kv_heads: Dim  # Divides `heads`. Neighbouring query heads share one.
    head: Dim
    dropout: float = 0.0
    positions: Callable[[Module, str, Dim], AttentionPositions] = AttentionPositions
    init: Initializer | None = None
    window: int = 0  # Of causal attention.


class Span(NamedTuple):
    """Each query sees the keys from `first` up to `end`. Both broadcast to [batch, queries]."""

    first: tf.Tensor
    end: tf.Tensor

    @classmethod
    def up_to(cls, lengths: tf.Tensor) -> "Span":
        return cls(tf.constant([[0]]), tf.expand_dims(tf.cast(lengths, tf.int32), 1))

    @classmethod
    def causal(
        cls, start: Any, length: tf.Tensor, window: int, segment_starts: tf.Tensor | None
    ) -> "Span":
        """For `length` queries that follow `start` others.

        A query sees at most `window` keys, if that is above 0, and none from another packed text.
        """
        end = tf.expand_dims(start + 1 + tf.range(length), 0)
        first = end - window if window else tf.constant([[0]])
        return cls(first if segment_starts is None else tf.maximum(first, segment_starts), end)

    def bias(self, keys: tf.Tensor) -> tf.Tensor:
        """What hides the other keys from logits of [batch, heads, queries, keys]."""
        first, end = (each[:, None, :, None] for each in self)
        return tf.where((tf.range(keys) >= first) & (tf.range(keys) < end), 0.0, _HIDDEN)


class Attention(Module):
    """The projections, and the weighted sum that self- and cross-attention share."""

    _picture = "self_attention"

    def __init__(self, parent: Module, name: str, hidden: Dim, options: AttentionOptions) -> None:
        super().__init__(parent, name)
        self.options = options
        inner, kv_inner = options.heads * options.head, options.kv_heads * options.head
        self.query = Dense(self, "query", hidden, inner, bias=False, init=options.init)
        self.key = Dense(self, "key", hidden, kv_inner, bias=False, init=options.init)
        self.value = Dense(self, "value", hidden, kv_inner, bias=False, init=options.init)
        self.output = Dense(self, "output", inner, hidden, bias=False, init=options.init)
        self.positions = self._make_positions()

    def _make_positions(self) -> AttentionPositions:
        return AttentionPositions(self, "positions", self.options.head)

    def _kernels(self, dtype: tf.DType) -> Any:
        return None if self.positions.needs_weights else fused.kernels(dtype)

    def _attend(
        self, queries: tf.Tensor, memory: KeysValues, span: Span, is_step: bool, context: Context
    ) -> tf.Tensor:
        """The queries are [rows, time, heads * head]. Neighbouring rows may share a memory."""
        library, head = self._kernels(queries.dtype), self.options.head.size
        if not library:
            return self.output(self._plain(queries, memory.gathered(), span, context))
        if is_step and not context.training:
            entries = [] if memory.entries is None else [memory.entries]
            mixed = library.t2t_attention_step(queries, *memory[:2], *span, entries, head=head)
        else:
            drawn = draw(self.options.dropout, context)
            mixed = library.t2t_attention(
                queries, *memory.gathered()[:2], *span, head=head, **drawn
            )
        return self.output(mixed)

    def _plain(self, x: tf.Tensor, memory: KeysValues, span: Span, context: Context) -> tf.Tensor:
        keys, values = (self._to_heads(each) for each in memory[:2])
        queries = self._to_heads(tf.reshape(x, [tf.shape(keys)[0], -1, x.shape[2]]))
        # A trained model's logits pass 30, where bfloat16 is off by an eighth.
        queries = tf.cast(queries, tf.float32) * queries.shape[-1] ** -0.5
        logits = self._grouped_matmul(queries, tf.cast(keys, tf.float32), transpose=True)
        logits = self.positions.adjust_logits(logits, queries)  # [batch, heads, time, keys]
        weights = tf.cast(tf.nn.softmax(logits + span.bias(tf.shape(keys)[2])), x.dtype)
        context.notes.pictures.append(Picture(self._picture, self.path, weights))
        weights = dropout(weights, self.options.dropout, context)
        output = self.positions.adjust_output(self._grouped_matmul(weights, values), weights)
        return tf.reshape(tf.transpose(output, [0, 2, 1, 3]), tf.shape(x))

    def _to_heads(self, x: tf.Tensor) -> tf.Tensor:
        """[batch, time, heads * head] to [batch, heads, time, head], unless it is that already."""
        if x.shape.rank == 4:
            return x
        (batch, time, _), head = tf.unstack(tf.shape(x)), self.options.head.size
        return tf.transpose(tf.reshape(x, [batch, time, x.shape[2] // head, head]), [0, 2, 1, 3])

    def _grouped_matmul(self, x: tf.Tensor, y: tf.Tensor, transpose: bool = False) -> tf.Tensor:
        """Multiplies [batch, heads, time, a] by [batch, kv_heads, a, b], with no copy of y."""
        heads, kv_heads = self.options.heads.size, self.options.kv_heads.size
        if heads == kv_heads:
            return tf.matmul(x, y, transpose_b=transpose)
        batch, _, time, inner = tf.unstack(tf.shape(x))
        x = tf.reshape(x, [batch, kv_heads, time * heads // kv_heads, inner])
        product = tf.matmul(x, y, transpose_b=transpose)
        return tf.reshape(product, [batch, heads, time, tf.shape(product)[3]])


class SelfAttention(Attention):
    """With `cached`, x continues the sequence whose keys and values the state holds."""

    def __init__(
        self, parent: Module, name: str, hidden: Dim, options: AttentionOptions, cached: bool
    ) -> None:
        super().__init__(parent, name, hidden, options)
        self.cache = Cache(self, "cache", self.key.outputs) if cached else None

    def _make_positions(self) -> AttentionPositions:
        return self.options.positions(self, "positions", self.options.head)

    def __call__(
        self, x: tf.Tensor, span: Span, state: State, context: Context
    ) -> tuple[tf.Tensor, State]:
        queries, keys, values = together([self.query, self.key, self.value], x)
        queries, keys = (self.positions.rotate(each, state.position) for each in (queries, keys))
        memory = KeysValues(keys, values)
        if self.cache:
            memory, state = self.cache.append(memory, state)
        return self._attend(queries, memory, span, memory.entries is not None, context), state


class CrossAttention(Attention):
    """Attends to keys and values that `keys_values` computed once.

    x may have a multiple of their rows. Neighbouring rows then share one memory, with no copy.
    """

    _picture = "cross_attention"

    def keys_values(self, x: tf.Tensor) -> list[tf.Tensor]:
        """Projects [batch, time, hidden]. For the twin it splits the heads too, once."""
        both = together([self.key, self.value], x)
        return both if self._kernels(x.dtype) else [self._to_heads(each) for each in both]

    def __call__(
        self, x: tf.Tensor, keys_values: list[tf.Tensor], span: Span, context: Context
    ) -> tf.Tensor:
        memory = KeysValues(keys_values[0], keys_values[1])
        return self._attend(self.query(x), memory, span, context.is_step, context)
