"""The small values that primitives take, beside tensors."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import tensorflow as tf

DROP_LEVELS = 2**16
# Finite, so that a row with nothing to attend to gives no NaN.
_HIDDEN = -1e9


class Drop(NamedTuple):
    """One draw of dropout, which zeroes `dropped` in every `DROP_LEVELS` values."""

    seed: tf.Tensor
    dropped: int

    @property
    def gain(self) -> float:
        return DROP_LEVELS / (DROP_LEVELS - self.dropped)


class Span(NamedTuple):
    """Each query sees the keys from `first` up to `end`. Both broadcast to [batch, queries].

    Attributes:
        first: int32.
        end: int32, one past the last.
    """

    first: tf.Tensor
    end: tf.Tensor

    @classmethod
    def up_to(cls, lengths: tf.Tensor) -> "Span":
        """Every query sees all of its row's `lengths` keys.

        Args:
            lengths: [batch]
        """
        return cls(tf.constant([[0]]), tf.expand_dims(tf.cast(lengths, tf.int32), 1))

    @classmethod
    def causal(
        cls, start: Any, length: tf.Tensor, window: int, segment_starts: tf.Tensor | None
    ) -> "Span":
        """For `length` queries that follow `start` others.

        A query sees at most `window` keys, if that is above 0, and none from another packed text.

        Args:
            start: The position of the first query.
            length: The number of queries.
            window: 0 is no limit.
            segment_starts: [batch, queries], or None.
        """
        end = tf.expand_dims(start + 1 + tf.range(length), 0)
        first = end - window if window else tf.constant([[0]])
        return cls(first if segment_starts is None else tf.maximum(first, segment_starts), end)

    def bias(self, keys: tf.Tensor) -> tf.Tensor:
        """What hides the other keys from logits of [batch, heads, queries, keys].

        Args:
            keys: Their number.
        """
        first, end = (each[:, None, :, None] for each in self)
        return tf.where((tf.range(keys) >= first) & (tf.range(keys) < end), 0.0, _HIDDEN)


class KeysValues(NamedTuple):
    """Each is [batch, time, kv_heads * head], or with `entries` a store of [entries, the same]."""

    keys: tf.Tensor
    values: tf.Tensor
    entries: tf.Tensor | None = None  # [batch, time]: the rows of the stores that a sequence has.

    def whole(self) -> tuple[tf.Tensor, tf.Tensor]:
        """The keys and the values, with the batch first."""
        if self.entries is None:
            return self.keys, self.values
        return tf.gather(self.keys, self.entries), tf.gather(self.values, self.entries)


class AdamStep(NamedTuple):
    """The numbers of one update. Only variables of two or more axes decay."""

    count: tf.Tensor  # Of updates, from 1.
    rate: Any
    scale: Any  # Of the gradients, or None.
    beta1: float
    beta2: float
    epsilon: float
    decay: float
    is_decoupled: bool  # The decay shrinks the weights, and is no part of the gradient.


class BeamStep(NamedTuple):
    """What a beam search knows once its model has stepped. Unless said, each is [batch, 1]."""

    # [batch, beam, candidates]. At the first step, a beam of 1 stands for all.
    log_probs: tf.Tensor
    candidates: tf.Tensor  # Their ids.
    running: tf.Tensor
    generated: tf.Tensor  # With this step.
    limits: tf.Tensor
    penalty: tf.Tensor
    position: tf.Tensor  # A scalar.
    alive: Any  # The ids, lengths and scores of hypotheses, like `ended`.
    ended: Any
    ranked: int  # So many of an example's best candidates are looked at.
    ends: Sequence[int]
    is_strict: bool  # Transformers' rules hold.
