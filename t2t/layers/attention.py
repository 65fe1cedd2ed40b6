"""Multi-head attention (Vaswani et al., 2017), with grouped queries (Ainslie et al., 2023)."""

import dataclasses
from collections.abc import Callable
from typing import NamedTuple

import tensorflow as tf

from t2t.dims import BATCH, Dim
from t2t.layers.dense import Dense
from t2t.layers.dropout import dropout
from t2t.layers.module import Context, Initializer, Module, Picture
from t2t.layers.positions import AttentionPositions
from t2t.state import State

# Finite, so that a row with nothing to attend to gives no NaN.
_HIDDEN = -1e9
_CACHE_TIME = Dim("cache_time")


@dataclasses.dataclass(frozen=True)
class AttentionOptions:
    heads: Dim
    kv_heads: Dim  # Divides `heads`. Neighbouring query heads share one.
    head: Dim
    dropout: float = 0.0
    positions: Callable[[Module, str, Dim], AttentionPositions] = AttentionPositions
    init: Initializer | None = None
    window: int = 0  # Of causal attention.


class KeysValues(NamedTuple):
    keys: tf.Tensor  # [batch, kv_heads, time, head]
    values: tf.Tensor


def padding_bias(mask: tf.Tensor) -> tf.Tensor:
    """Hides the keys where `mask` of [batch, keys] is false. Gives [batch, 1, 1, keys]."""
    return tf.where(mask, 0.0, _HIDDEN)[:, None, None, :]


def causal_bias(
    start: tf.Tensor, length: tf.Tensor, window: int, segment_starts: tf.Tensor | None
) -> tf.Tensor:
    """Hides later keys from `length` queries that follow `start` others. Gives [length, keys].

    A query sees at most `window` keys, if that is above 0, and none from another packed text.
    """
    keys, queries = tf.range(start + length), (start + tf.range(length))[:, None]
    visible = keys <= queries
    if window:
        visible &= keys > queries - window
    if segment_starts is not None:
        visible &= keys >= segment_starts[:, None, :, None]  # [batch, 1, length, keys]
    return tf.where(visible, 0.0, _HIDDEN)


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

    def keys_values(self, x: tf.Tensor) -> KeysValues:
        """Projects [batch, time, hidden]."""
        heads = self.options.kv_heads
        return KeysValues(self._to_heads(self.key(x), heads), self._to_heads(self.value(x), heads))

    def _queries(self, x: tf.Tensor) -> tf.Tensor:
        queries = self._to_heads(self.query(x), self.options.heads)
        return queries * queries.shape[-1] ** -0.5

    def _to_heads(self, x: tf.Tensor, heads: Dim) -> tf.Tensor:
        """[batch, time, heads * head] to [batch, heads, time, head]."""
        batch, time, _ = tf.unstack(tf.shape(x))
        x = tf.reshape(x, [batch, time, heads.size, self.options.head.size])
        return tf.transpose(x, [0, 2, 1, 3])

    def _attend(
        self, queries: tf.Tensor, memory: KeysValues, bias: tf.Tensor, context: Context
    ) -> tf.Tensor:
        logits = self._grouped_matmul(queries, memory.keys, transpose=True)
        logits = self.positions.adjust_logits(logits, queries)  # [batch, heads, time, keys]
        weights = tf.cast(tf.nn.softmax(tf.cast(logits, tf.float32) + bias), queries.dtype)
        context.notes.pictures.append(Picture(self._picture, self.path, weights))
        weights = dropout(weights, self.options.dropout, context)
        output = self.positions.adjust_output(self._grouped_matmul(weights, memory.values), weights)
        batch, _, time, _ = tf.unstack(tf.shape(output))
        output = tf.transpose(output, [0, 2, 1, 3])  # [batch, time, heads, head]
        return self.output(tf.reshape(output, [batch, time, self.output.kernel.shape[0]]))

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
        cache_dims = [BATCH, options.kv_heads, _CACHE_TIME, options.head]
        self.cache = [self.slot(part, cache_dims) for part in KeysValues._fields if cached]

    def _make_positions(self) -> AttentionPositions:
        return self.options.positions(self, "positions", self.options.head)

    def __call__(
        self, x: tf.Tensor, bias: tf.Tensor, state: State, context: Context
    ) -> tuple[tf.Tensor, State]:
        queries = self.positions.rotate(self._queries(x), state.position)
        keys, values = self.keys_values(x)
        keys = self.positions.rotate(keys, state.position)
        if self.cache:
            keys, state = state.append(self.cache[0], keys, _CACHE_TIME)
            values, state = state.append(self.cache[1], values, _CACHE_TIME)
        return self._attend(queries, KeysValues(keys, values), bias, context), state


class CrossAttention(Attention):
    """Attends to keys and values that `keys_values` computed once.

    x may have a multiple of their rows. Neighbouring rows then share one memory, with no copy.
    """

    _picture = "cross_attention"

    def __call__(
        self, x: tf.Tensor, memory: KeysValues, bias: tf.Tensor, context: Context
    ) -> tf.Tensor:
        folded = tf.reshape(x, [tf.shape(memory.keys)[0], -1, x.shape[-1]])
        return tf.reshape(self._attend(self._queries(folded), memory, bias, context), tf.shape(x))
