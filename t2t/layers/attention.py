"""Multi-head attention (Vaswani et al., 2017), with grouped queries (Ainslie et al., 2023)."""

import dataclasses
from collections.abc import Callable

import tensorflow as tf

from t2t.backend import primitives
from t2t.backend.arguments import KeysValues, Span
from t2t.dims import Dim
from t2t.layers.cache import Cache
from t2t.layers.dense import Dense, together
from t2t.layers.dropout import draw
from t2t.layers.module import Context, Heatmap, Initializer, Module, overrides
from t2t.layers.positions import AttentionPositions
from t2t.state import State

__all__ = ["Attention", "AttentionOptions", "CrossAttention", "Scores", "SelfAttention", "Span"]


class Scores(Module):
    """How much each query takes of each key. Override either method for an attention of your own.

    All is float32. In cross-attention, an example's beams lie side by side along `queries`.

    Args:
        parent: The attention layer.
        name: Its part of the path.
        heads: The dim of the heads, for a variable with a value for each.
    """

    def __init__(self, parent: Module, name: str, heads: Dim) -> None:
        super().__init__(parent, name)

    def logits(self, queries: tf.Tensor, keys: tf.Tensor) -> tf.Tensor:
        """The scaled dot product.

        Args:
            queries: [batch, heads, queries, head].
            keys: [batch, heads, keys, head].

        Returns:
            [batch, heads, queries, keys].
        """
        return tf.matmul(queries * queries.shape[-1] ** -0.5, keys, transpose_b=True)

    def weights(self, logits: tf.Tensor) -> tf.Tensor:
        """The softmax over the keys.

        Args:
            logits: [batch, heads, queries, keys], like the result. Padding and later keys have
                -1e9, and must get a weight of 0.
        """
        return tf.nn.softmax(logits)


@dataclasses.dataclass(frozen=True, kw_only=True)
class AttentionOptions:
    """The sizes and parts of an attention layer.

    Attributes:
        hidden: The last dim of its input and its output.
        heads: The heads of the queries.
        kv_heads: Those of the keys and values. Neighbouring query heads share one.
        head: The dim within one head.
        attention_dropout: The share of the weights that training drops.
        init: Of the four projections. The default is `glorot()`.
        window: When above 0, the most keys that a causal query sees.
        scores: Makes the `Scores`, from a parent, a name and `heads`.
        positions: Makes self-attention's `AttentionPositions`, from a parent, a name and `head`.
        bias: Whether the projections to queries, keys and values have biases.
        output_bias: Whether the last projection has one.
        scale_queries: With False, logits are not divided by the root of the head's size.
        head_norm: Makes a norm for each head of self-attention's queries, and one for its keys,
            from a parent and a name.
        by_distance: Returns self-attention's bias for each head and distance. A stack sets it.
    """

    hidden: Dim
    heads: Dim
    kv_heads: Dim
    head: Dim
    attention_dropout: float = 0.0
    init: Initializer | None = None
    window: int = 0
    scores: Callable[[Module, str, Dim], Scores] = Scores
    positions: Callable[[Module, str, Dim], AttentionPositions] = AttentionPositions
    bias: bool = False
    output_bias: bool = False
    scale_queries: bool = True
    head_norm: Callable[[Module, str], Callable] | None = None
    by_distance: Callable[[], tf.Tensor] | None = None


class Attention(Module):
    """The projections, and the weighted sum that self- and cross-attention share.

    Args:
        parent: The layer or model that owns it.
        name: Its part of the path.
        options: Its sizes and parts.
    """

    _kind = "self_attention"

    def __init__(self, parent: Module, name: str, options: AttentionOptions) -> None:
        super().__init__(parent, name)
        self.options, self._head, hidden = options, options.head.size or 0, options.hidden
        inner, kv_inner = options.heads * options.head, options.kv_heads * options.head
        bias, init = options.bias, options.init
        self.query = Dense(self, "query", hidden, inner, bias=bias, init=init)
        self.key = Dense(self, "key", hidden, kv_inner, bias=bias, init=init)
        self.value = Dense(self, "value", hidden, kv_inner, bias=bias, init=init)
        self.output = Dense(self, "output", inner, hidden, bias=options.output_bias, init=init)
        self.scores = options.scores(self, "scores", options.heads)
        self.positions = options.positions(self, "positions", options.head)

    def _attend(
        self, queries: tf.Tensor, memory: KeysValues, span: Span, is_step: bool, context: Context
    ) -> tf.Tensor:
        drop, heatmaps = draw(self.options.attention_dropout, context), context.notes.heatmaps
        if self._kind == "self_attention" and not context.notes.shows_self_attention:
            heatmaps = None

        def formula(q: tf.Tensor, k: tf.Tensor, v: tf.Tensor, bias: tf.Tensor) -> tf.Tensor:
            q = q if self.options.scale_queries else q * self._head**0.5
            logits = self.positions.adjust_logits(self.scores.logits(q, k), q)
            weights = tf.cast(self.scores.weights(logits + bias), v.dtype)
            if heatmaps is not None:
                heatmaps.append(Heatmap(self._kind, self.path, weights))
            weights = primitives.dropout(weights, drop)
            return self.positions.adjust_output(tf.matmul(weights, v), weights)

        is_own = overrides(self.scores, Scores, "logits", "weights")
        is_own |= overrides(self.positions, AttentionPositions, "adjust_logits", "adjust_output")
        own = formula if is_own or heatmaps is not None else None
        how: dict = {"drop": drop, "is_step": is_step and not context.training, "formula": own}
        how["scale"] = None if self.options.scale_queries else 1.0
        how["by_distance"] = self.options.by_distance and self.options.by_distance()
        return primitives.attend(queries, memory, span, self._head, **how)


class SelfAttention(Attention):
    """A sequence attends to itself.

    Args:
        parent: The layer or model that owns it.
        name: Its part of the path.
        options: Its sizes and parts.
        cached: Whether it keeps its keys and values in the state, as a decoder's does.
    """

    def __init__(self, parent: Module, name: str, options: AttentionOptions, cached: bool) -> None:
        super().__init__(parent, name, options)
        self.cache = Cache(self, "cache", self.key.outputs) if cached else None
        maker = options.head_norm
        self._norms = tuple(maker(self, f"{x}_norm") for x in ("query", "key")) if maker else ()

    def __call__(
        self, x: tf.Tensor, span: Span, state: State, context: Context
    ) -> tuple[tf.Tensor, State]:
        """Attends over a whole sequence, or goes on from the state.

        Args:
            x: [batch, time, hidden].
            span: The keys that each query sees.
            state: What came before x.
            context: Gives dropout its seed.

        Returns:
            A tensor like x, and the state.
        """
        queries, keys, values = together([self.query, self.key, self.value], x)
        if self._norms:
            queries, keys = map(self._by_head, self._norms, (queries, keys))
        queries, keys = (self.positions.rotate(each, state.position) for each in (queries, keys))
        memory = KeysValues(keys, values)
        if self.cache:
            memory, state = self.cache.append(memory, state, in_place=context.is_step)
        if (is_step := memory.entries is not None) and context.is_step:
            span = primitives.span_in_cache(span, memory.entries, state.position + tf.shape(x)[1])
        return self.output(self._attend(queries, memory, span, is_step, context)), state

    def _by_head(self, norm: Callable, x: tf.Tensor) -> tf.Tensor:
        batch, time, _ = tf.unstack(tf.shape(x))
        heads = tf.reshape(x, [batch, time, x.shape[2] // self._head, self._head])
        return tf.reshape(norm(heads), [batch, time, x.shape[2]])


class CrossAttention(Attention):
    """A sequence attends to another, whose keys and values are computed once.

    Args:
        parent: The layer or model that owns it.
        name: Its part of the path.
        options: Its sizes and parts. It takes no positions.
    """

    _kind = "cross_attention"

    def __init__(self, parent: Module, name: str, options: AttentionOptions) -> None:
        plain = dataclasses.replace(options, positions=AttentionPositions, by_distance=None)
        super().__init__(parent, name, plain)

    def remember(self, x: tf.Tensor) -> list[tf.Tensor]:
        """Returns the keys and the values of the other sequence.

        Args:
            x: [batch, its time, hidden].
        """
        return [
            primitives.for_attending(y, self._head) for y in together([self.key, self.value], x)
        ]

    def __call__(
        self, x: tf.Tensor, memory: list[tf.Tensor], span: Span, state: State, context: Context
    ) -> tuple[tf.Tensor, State]:
        """Attends to the other sequence.

        Args:
            x: [rows, time, hidden]. With a multiple of the memory's rows, neighbours share one.
            memory: What `remember` returned.
            span: The keys that each row of the memory has.
            state: It is returned as it is.
            context: Gives dropout its seed.

        Returns:
            A tensor like x, and the state.
        """
        mixed = self._attend(self.query(x), KeysValues(*memory), span, context.is_step, context)
        return self.output(mixed), state
