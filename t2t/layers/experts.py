"""A mixture of experts with top-2 routing (Shazeer et al., 2017; Lepikhin et al., 2021)."""

import math
from functools import partial

import numpy as np
import tensorflow as tf

from t2t.backend import primitives
from t2t.backend.plain import one_hot, widely
from t2t.dims import BATCH, Dim
from t2t.layers.dense import Dense
from t2t.layers.dropout import dropout
from t2t.layers.feed_forward import Widths
from t2t.layers.module import Context, Module
from t2t.state import State

_PLACES = Dim("places")


class MixtureOfExperts(Module):
    """Each position goes through its two likeliest ReLU feed-forward layers.

    In training an expert takes from each sequence at most `capacity_factor` times an even share,
    the earliest positions first. So what is dropped depends neither on the other rows nor on how
    the batch is split. Outside training nothing is dropped.
    """

    def __init__(
        self,
        parent: Module,
        name: str,
        causal: bool,
        widths: Widths,
        experts: Dim,
        capacity_factor: float,
        loss_weight: float,
    ) -> None:
        super().__init__(parent, name)
        hidden, inner, self.dropout_rate, init = widths
        self.hidden, self.inner, self.experts = hidden, inner, experts
        self.count: int = experts.size or 0
        self.loss_weight = loss_weight
        self.share = min(2 * capacity_factor / self.count, 1.0)
        # Its dim has another name, since every device needs all of a position's probabilities.
        self.router = Dense(self, "router", hidden, Dim("routes", self.count), bias=False)

        def each(random: np.random.Generator, shape: tuple[int, ...]) -> np.ndarray:
            return np.stack([init(random, shape[1:]) for _ in range(shape[0])])

        self.widen = self.param("widen", [experts, hidden, inner], each)
        self.narrow = self.param("narrow", [experts, inner, hidden], each)

    def step(self, x: tf.Tensor, state: State, context: Context) -> tuple[tf.Tensor, State]:
        probabilities = tf.nn.softmax(self.router(tf.cast(x, tf.float32)))  # [batch, time, experts]
        mask = tf.ones_like(x[..., 0], tf.bool) if context.mask is None else context.mask
        real = tf.cast(mask, tf.float32)[..., None]
        first = one_hot(tf.argmax(probabilities, 2), self.count)
        chosen = first + one_hot(tf.argmax(probabilities - 2 * first, 2), self.count)
        gates = probabilities * chosen
        gates, chosen = gates / tf.reduce_sum(gates, 2, keepdims=True), chosen * real
        if not context.training:
            return self._without_limit(x, gates * real), state
        self._add_balance_loss(first * real, probabilities * real, context)
        return self._within_capacity(x, gates, chosen, tf.reduce_sum(real, 1, True), context), state

    def _add_balance_loss(
        self, first: tf.Tensor, probabilities: tf.Tensor, context: Context
    ) -> None:
        """It is `loss_weight` where the experts are used evenly, and more where they are not."""
        picks = context.placement.total(tf.reduce_sum(first, [0, 1]))
        shares = tf.stop_gradient(picks / tf.maximum(tf.reduce_sum(picks), 1))
        total = self.count * tf.reduce_sum(shares * tf.reduce_sum(probabilities, [0, 1]))
        context.add_loss(self.path, self.loss_weight * total, tf.reduce_sum(first))

    def _within_capacity(
        self,
        x: tf.Tensor,
        gates: tf.Tensor,
        chosen: tf.Tensor,
        lengths: tf.Tensor,
        context: Context,
    ) -> tf.Tensor:
        """Has shapes that depend on no value, as a mesh and XLA need."""
        queue = tf.cumsum(chosen, 1, exclusive=True)
        chosen *= tf.cast(queue < lengths * self.share, tf.float32)
        if x.shape[1] is None:
            places = tf.cast(tf.cast(tf.shape(x)[1], tf.float32) * self.share, tf.int32) + 1
        else:
            places = math.floor(x.shape[1] * self.share) + 1
        seats = one_hot(tf.cast(queue, tf.int32), places) * chosen[..., None]  # [b, t, e, p]
        outer, place = (self.experts, BATCH, _PLACES), primitives.place
        y = place(tf.einsum("btep,bth->ebph", tf.cast(seats, x.dtype), x), [*outer, self.hidden])
        y = widely(partial(tf.einsum, "ebph,ehf->ebpf"), y, tf.cast(self.widen, x.dtype))
        y = dropout(tf.nn.relu(place(y, [*outer, self.inner])), self.dropout_rate, context)
        y = widely(partial(tf.einsum, "ebpf,efh->ebph"), y, tf.cast(self.narrow, x.dtype))
        weights = tf.cast(seats * gates[..., None], x.dtype)
        return tf.einsum("btep,ebph->bth", weights, place(y, [*outer, self.hidden]))

    def _without_limit(self, x: tf.Tensor, gates: tf.Tensor) -> tf.Tensor:
        """Each expert gets just its own rows."""
        rows, gates = tf.reshape(x, [-1, self.hidden.size]), tf.reshape(gates, [-1, self.count])
        weights = (tf.cast(each, x.dtype) for each in (self.widen, self.narrow))
        indices, outputs = [], []
        for gate, widen, narrow in zip(
            tf.unstack(gates, axis=1), *map(tf.unstack, weights), strict=True
        ):
            indices.append(own := tf.where(gate > 0)[:, 0])
            y = tf.nn.relu(widely(tf.matmul, tf.gather(rows, own), widen))
            y = widely(tf.matmul, y, narrow)
            outputs.append(y * tf.cast(tf.gather(gate, own), x.dtype)[:, None])
        y = tf.math.unsorted_segment_sum(
            tf.concat(outputs, 0), tf.concat(indices, 0), tf.shape(rows)[0]
        )
        return tf.reshape(y, tf.shape(x))
