"""Ways to tell attention where it is. `start` is the position of the first frame of x."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from t2t import dims
from t2t.backend import primitives
from t2t.backend.plain import distances, widely
from t2t.dims import Dim
from t2t.layers.module import Context, Module, glorot, normal

__all__ = ["AttentionPositions", "add_timing_signal"]


def _angles(start: Any, length: tf.Tensor, frequencies: np.ndarray) -> tf.Tensor:
    return tf.cast(start + tf.range(length), tf.float32)[..., None] * frequencies.astype("f")


def add_timing_signal(x: tf.Tensor, start: Any = 0) -> tf.Tensor:
    """Adds all sines, then all cosines, of each position (Vaswani et al., 2017).

    Args:
        x: [batch, time, hidden], which is the shape of the result too.
        start: The position of its first frame, such as `state.position`.
    """
    half, odd = divmod(x.shape[-1], 2)
    angles = _angles(start, tf.shape(x)[1], 10000.0 ** -(np.arange(half) / max(half - 1, 1)))
    filler = tf.zeros([*tf.unstack(tf.shape(angles))[:-1], odd])
    signal = tf.concat([tf.sin(angles), tf.cos(angles), filler], -1)
    return x + tf.cast(signal, x.dtype)


def add_position_signal(x: tf.Tensor, start: Any, context: Context, max_offset: int) -> tf.Tensor:
    """The timing signal, counted from the start of each packed text.

    In training, all the sequences of a batch are moved by one random offset, so that short
    examples teach the positions that long ones will have.
    """
    if context.training and max_offset:
        seed = context.seed_of("position offset")
        start += tf.random.stateless_uniform([], seed, 0, max_offset + 1, tf.int32)
    if context.segment_starts is not None:
        start -= context.segment_starts
    return add_timing_signal(x, start)


class LearnedPositions(Module):
    """Adds a vector for each position, counted from the start of each packed text."""

    def __init__(
        self, parent: Module, name: str, count: int, hidden: Dim, size: float, trainable: bool
    ) -> None:
        super().__init__(parent, name)
        shape = [Dim("positions", count), hidden]
        self.table = self.param("table", shape, normal(size), trainable=trainable)

    def __call__(self, x: tf.Tensor, start: Any, context: Context) -> tf.Tensor:
        places = start + tf.range(tf.shape(x)[1])
        if context.segment_starts is not None:
            places -= context.segment_starts
        # Longer texts are refused, so only padding and finished outputs are clipped.
        places = tf.clip_by_value(places, 0, self.table.shape[0] - 1)
        return x + tf.cast(primitives.rows(self.table, places), x.dtype)


class DistanceBias(Module):
    """A bias for each head and each bucket of distances (Raffel et al., 2020).

    Half of the buckets hold one distance each, and the rest grow evenly in their logarithm up to
    `reach`. Unless it is causal, keys before and after the query each have half of all.
    """

    def __init__(
        self, parent: Module, name: str, causal: bool, heads: Dim, buckets: int, reach: int
    ) -> None:
        super().__init__(parent, name)
        self.weights = self.param("weights", [heads, Dim("buckets", buckets)], normal(0.1))
        after, side = np.arange(-reach, reach + 1), buckets if causal else buckets // 2
        far, exact = np.maximum(-after, 0) if causal else np.abs(after), side // 2
        # In float32, as T5 was trained, since some distances lie just on a border.
        share = np.log(np.maximum(far, 1).astype("f") / exact) / np.float32(np.log(reach / exact))
        wide = np.minimum(exact + (share * (side - exact)).astype(int), side - 1)
        chosen = np.where(far < exact, far, wide) + (0 if causal else side * (after > 0))
        self._spread = np.equal.outer(np.arange(buckets), chosen).astype("f")

    def __call__(self) -> tf.Tensor:
        """[heads, 2 * reach + 1], as `primitives.attend` takes it."""
        return tf.matmul(self.weights, self._spread)


class AttentionPositions(Module):
    """The places where position can enter self-attention. This base class uses none of them.

    Args:
        parent: The attention layer.
        name: Its part of the path.
        head: The dim within one head.
    """

    def __init__(self, parent: Module, name: str, head: Dim) -> None:
        super().__init__(parent, name)
        self.head = head

    def rotate(self, x: tf.Tensor, start: Any) -> tf.Tensor:
        """Returns changed queries or keys. Keys are cached after this.

        Args:
            x: [batch, time, heads * head].
            start: The position of its first frame.
        """
        return x

    def adjust_logits(self, logits: tf.Tensor, queries: tf.Tensor) -> tf.Tensor:
        """Returns changed logits. The queries stand at the last `time` of the keys' positions.

        Args:
            logits: float32 [batch, heads, time, keys].
            queries: float32 [batch, heads, time, head].
        """
        return logits

    def adjust_output(self, output: tf.Tensor, weights: tf.Tensor) -> tf.Tensor:
        """Returns a changed weighted sum.

        Args:
            output: [batch, heads, time, head].
            weights: [batch, heads, time, keys].
        """
        return output


class RotaryPositions(AttentionPositions):
    """Turns channels i and i + head / 2 by an angle that grows with position (Su et al., 2021)."""

    def __init__(
        self,
        parent: Module,
        name: str,
        head: Dim,
        base: float = 10000.0,
        factor: float = 1.0,
        wavelengths: Sequence[float] = (0, 0),
    ) -> None:
        """Turns are slowed by `factor`: all, or by degrees from the one wavelength to the other."""
        super().__init__(parent, name, head)
        half, (short, long) = (head.size or 0) // 2, wavelengths
        frequencies = base ** -(np.arange(half) / half)
        kept = np.interp(frequencies / (2 * np.pi), [1 / long, 1 / short], [0, 1]) if long else 0
        self._frequencies = (frequencies * (kept + (1 - kept) / factor)).astype("f")

    def rotate(self, x: tf.Tensor, start: Any) -> tf.Tensor:
        return primitives.rotate(x, start, self._frequencies)


class RelativePositions(AttentionPositions):
    """Adds a learned vector for each clipped distance to keys and values (Shaw et al., 2018)."""

    _QUERY, _KEY = Dim("query_time"), Dim("key_time")
    _OUTER = (dims.BATCH, Dim("heads"), _QUERY)

    def __init__(self, parent: Module, name: str, head: Dim, max_distance: int) -> None:
        super().__init__(parent, name, head)
        self.max_distance = max_distance
        distances = Dim("distance", 2 * max_distance + 1)
        self.keys = self.param("keys", [distances, head], glorot())
        self.values = self.param("values", [distances, head], glorot())

    def adjust_logits(self, logits: tf.Tensor, queries: tf.Tensor) -> tf.Tensor:
        queries *= queries.shape[-1] ** -0.5
        return logits + self._dot(queries, self._vectors(self.keys, logits), self.head)

    def adjust_output(self, output: tf.Tensor, weights: tf.Tensor) -> tf.Tensor:
        return output + self._dot(weights, self._vectors(self.values, weights), self._KEY)

    def _dot(self, x: tf.Tensor, vectors: tf.Tensor, along: Dim) -> tf.Tensor:
        own, theirs = (*self._OUTER, along), (self._QUERY, self._KEY, self.head)
        return widely(lambda a, b: dims.dot((a, own), (b, theirs), along).tensor, x, vectors)

    def _vectors(self, table: tf.Variable, logits: tf.Tensor) -> tf.Tensor:
        reach = self.max_distance
        rows = distances(tf.shape(logits)[2], tf.shape(logits)[3], reach) + reach
        return tf.cast(primitives.rows(table, rows), logits.dtype)
