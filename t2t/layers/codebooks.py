"""Bottlenecks that replace a vector by the nearest in a codebook."""

from typing import Any, ClassVar

import tensorflow as tf

from t2t import registry
from t2t.backend import primitives
from t2t.dims import Dim
from t2t.errors import UserError
from t2t.layers.bottlenecks import Bottleneck, digits_of, joined, straight_through
from t2t.layers.module import Context, Module, normal, zeros


@registry.register_bottleneck
class Vq(Bottleneck):
    """Learns its codebook by gradient, with a commitment loss (van den Oord et al., 2017).

    `usage` is a moving average of how often each entry is picked, where 1 is an even share. An
    entry below `dead_code_threshold` restarts at a random vector of the batch. Usage starts at 0,
    so the first batch fills the whole codebook.
    """

    _by_gradient: ClassVar[bool] = True
    _slices = 1

    def __init__(
        self,
        parent: Module,
        name: str,
        hidden: Dim,
        *,
        z_size: int,
        code_size: int,
        beta: float,
        decay: float,
        dead_code_threshold: float,
    ) -> None:
        super().__init__(parent, name, hidden, z_size, code_size)
        self.beta, self.decay, self.dead_code_threshold = beta, decay, dead_code_threshold
        self.entries = 2 ** (z_size // self._slices)
        each = Dim("slices", self._slices), Dim("codes", self.entries)
        self.table = self.param(
            "table",
            [*each, Dim("code_size", code_size // self._slices)],
            normal(1.0),
            trainable=self._by_gradient,
        )
        self.usage = self.param("usage", each, zeros, trainable=False)

    def quantize(
        self, z: tf.Tensor, weights: tf.Tensor, context: Context
    ) -> tuple[tf.Tensor, tf.Tensor]:
        table = tf.convert_to_tensor(self.table)
        parts = tf.transpose(tf.reshape(z, [-1, *table.shape[::2]]), [1, 0, 2])  # [slices, rows, :]
        # Minus the squared distance, but for the row's own norm: [slices, rows, entries].
        closeness = tf.stop_gradient(
            2 * tf.matmul(parts, table, transpose_b=True)
            - tf.reduce_sum(tf.square(table), 2)[:, None, :]
        )
        picks = nearest = tf.argmax(closeness, 2, tf.int32)[..., None]
        if context.training:
            picks = self._picks(closeness, nearest, context)  # [slices, rows, samples]
            self._learn(table, tf.stop_gradient(parts), picks, weights, context)
        vectors = self._mean_of(table, picks)
        cost = self.beta * tf.square(z - tf.stop_gradient(vectors))
        if self._by_gradient:
            cost += tf.square(tf.stop_gradient(z) - vectors)
        total = tf.reduce_sum(weights * tf.reduce_mean(cost, 1))
        context.add_loss(self.path, total, tf.reduce_sum(weights))
        codes = joined(tf.transpose(nearest[..., 0]), [self.entries] * self._slices)
        return straight_through(vectors, z), codes

    def vectors(self, codes: tf.Tensor) -> tf.Tensor:
        digits = digits_of(codes, [self.entries] * self._slices)
        return self._mean_of(tf.convert_to_tensor(self.table), tf.transpose(digits)[..., None])

    def _picks(self, closeness: tf.Tensor, nearest: tf.Tensor, context: Context) -> tf.Tensor:
        return nearest

    def _mean_of(self, table: tf.Tensor, picks: tf.Tensor) -> tf.Tensor:
        parts = primitives.mean_of_picks(table, picks)
        return tf.reshape(tf.transpose(parts, [1, 0, 2]), [-1, self.width.size])

    def _learn(
        self,
        table: tf.Tensor,
        parts: tf.Tensor,
        picks: tf.Tensor,
        weights: tf.Tensor,
        context: Context,
    ) -> None:
        total, samples = context.placement.total, picks.shape[2]
        count = total(tf.reduce_sum(weights))
        share = tf.math.divide_no_nan(weights * (self.entries / samples), count)
        # The last channel counts the rows.
        rows = tf.concat([parts, tf.ones_like(parts[..., :1])], 2) * share[:, None]
        sums = (1 - self.decay) * total(primitives.sum_by_pick(rows, picks, self.entries))
        before = tf.convert_to_tensor(self.usage)[..., None]
        usage = self.decay * before + sums[..., -1:]
        moved = table
        if not self._by_gradient:
            moved += tf.math.divide_no_nan(sums[..., :-1] - sums[..., -1:] * table, usage)

        fresh = self._random_rows(parts, weights, context)
        has_rows = tf.minimum(count, 1)
        dead = has_rows * tf.cast(before < self.dead_code_threshold, tf.float32)
        context.update(self.table, dead * fresh + (1 - dead) * moved)
        usage = dead + (1 - dead) * (has_rows * usage + (1 - has_rows) * before)
        context.update(self.usage, usage[..., 0])

    def _random_rows(self, parts: tf.Tensor, weights: tf.Tensor, context: Context) -> tf.Tensor:
        """[slices, entries, channels]: real rows of the whole batch, the same on every replica."""
        placement, own = context.placement, tf.reduce_sum(weights)
        replicas = tf.range(placement.replicas)
        counts = placement.total(own * tf.cast(replicas == placement.replica(), tf.float32))
        before = tf.reduce_sum(counts * tf.cast(replicas < placement.replica(), tf.float32))
        draws = tf.random.stateless_uniform([self.entries], context.next_seed(shared=True))
        ranks = tf.floor(draws * tf.reduce_sum(counts)) - before  # Among this replica's real rows.
        donors = primitives.count_below(tf.cumsum(weights), ranks, or_equal=True)
        donors = tf.stack([tf.minimum(donors, tf.size(weights) - 1)] * self._slices)
        rows = primitives.pick(parts, donors, axis=1)
        return placement.total(rows * tf.cast((ranks >= 0) & (ranks < own), tf.float32)[:, None])


@registry.register_bottleneck
class VqEma(Vq):
    """Each entry is the moving average of the vectors that picked it."""

    _by_gradient = False


@registry.register_bottleneck
class SoftEm(VqEma):
    """Training averages `num_samples` entries, drawn by a softmax of minus the squared distance.

    From Roy et al., 2018. The code is still the nearest entry's.
    """

    def __init__(
        self, parent: Module, name: str, hidden: Dim, *, num_samples: int, **options: Any
    ) -> None:
        super().__init__(parent, name, hidden, **options)
        self.num_samples = num_samples

    def _picks(self, closeness: tf.Tensor, nearest: tf.Tensor, context: Context) -> tf.Tensor:
        bounds = tf.cumsum(tf.nn.softmax(closeness), 2)
        shape = [self._slices, tf.shape(closeness)[1], self.num_samples]
        draws = tf.random.stateless_uniform(shape, context.next_seed()) * bounds[..., -1:]
        picks = tf.minimum(primitives.count_below(bounds, draws, or_equal=True), self.entries - 1)
        return tf.ensure_shape(picks, [self._slices, None, self.num_samples])


@registry.register_bottleneck
class Dvq(VqEma):
    """Cuts a vector into `num_blocks` slices, each with a small codebook (Kaiser et al., 2018)."""

    def __init__(
        self, parent: Module, name: str, hidden: Dim, *, num_blocks: int, **options: Any
    ) -> None:
        for size in "z_size", "code_size":
            if options[size] % num_blocks:
                raise UserError(f"num_blocks ({num_blocks}) must divide {size} ({options[size]}).")
        self._slices = num_blocks
        super().__init__(parent, name, hidden, **options)
