"""The primitives on a mesh. DTensor can split products, and not gathers, scatters or searches."""

from collections.abc import Iterator, Sequence

import numpy as np
import tensorflow as tf

from t2t.backend.arguments import DROP_LEVELS, Drop
from t2t.backend.plain import Plain, Sizes, one_hot
from t2t.dims import BATCH, Dim
from t2t.distribute import placement


class OnMesh(Plain):
    """All shapes are static here."""

    def place(self, x: tf.Tensor, dims: Sequence[Dim]) -> tf.Tensor:
        return placement.current().place(x, dims)

    def lookup(self, table: tf.Variable, ids: tf.Tensor, vocab: Dim) -> tf.Tensor:
        chosen = self.place(one_hot(tf.reshape(ids, [-1]), table.shape[0]), [BATCH, vocab])
        return tf.reshape(tf.matmul(chosen, table), [*ids.shape, table.shape[1]])

    def _kept(self, x: tf.Tensor, drop: Drop) -> tf.Tensor:
        return tf.random.stateless_uniform(x.shape, drop.seed) >= drop.dropped / DROP_LEVELS

    def vocab_logits(self, logits: tf.Tensor, vocab: Dim) -> tf.Tensor:
        logits = self.place(tf.cast(logits, tf.float32), [BATCH, vocab])
        is_added = np.arange(logits.shape[1]) >= (vocab.size or 0)
        return logits - np.float32(1e9) * is_added if is_added.any() else logits

    def pick(self, x: tf.Tensor, indices: tf.Tensor, axis: int) -> tf.Tensor:
        order = [0, axis, *(each for each in range(1, x.shape.rank) if each != axis)]
        x = tf.transpose(x, order)
        y = one_hot(indices, x.shape[1]) @ tf.reshape(x, [*x.shape[:2], -1])
        return tf.transpose(tf.reshape(y, [*y.shape[:2], *x.shape[2:]]), np.argsort(order))

    def mean_of_picks(self, tables: tf.Tensor, picks: tf.Tensor) -> tf.Tensor:
        return tf.reduce_sum(one_hot(picks, tables.shape[1]), 2) @ tables / picks.shape[2]

    def sum_by_pick(self, rows: tf.Tensor, picks: tf.Tensor, entries: int) -> tf.Tensor:
        return tf.matmul(tf.reduce_sum(one_hot(picks, entries), 2), rows, transpose_a=True)

    def count_below(self, ordered: tf.Tensor, x: tf.Tensor, or_equal: bool = False) -> tf.Tensor:
        ordered, x = ordered[..., None, :], x[..., None]
        is_below = ordered <= x if or_equal else ordered < x
        return tf.reduce_sum(tf.cast(is_below, tf.int32), x.shape.rank - 1)

    def _slices(self, x: tf.Tensor, axis: int, size: int, step: int) -> Iterator[tf.Tensor]:
        """DTensor would lose track of the layout in the twin's reshapes."""
        padding = [[size // 2, (size - 1) // 2] if each == axis else [0, 0] for each in range(5)]
        padded, length = tf.pad(x, padding), x.shape[axis]
        for start in range(size):
            cut = slice(start, start + length, step)
            yield padded[tuple(cut if each == axis else slice(None) for each in range(5))]

    def convolve(self, x: tf.Tensor, kernel: tf.Tensor, strides: Sizes, outputs: Dim) -> tf.Tensor:
        x = self.place(x, [BATCH, *[Dim("whole")] * 4])
        return self.place(self._convolved_by_product(x, kernel, strides), [BATCH, outputs])
