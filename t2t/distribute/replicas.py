"""Data parallelism on tf.distribute: each device holds the whole model and a part of the batch."""

import weakref
from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

from t2t.dims import Dim
from t2t.distribute.placement import Parameter, Placement, Value
from t2t.ops import compiling


class Replicas(Placement):
    def __init__(self, strategy: tf.distribute.Strategy) -> None:
        self._strategy = strategy
        self.replicas = strategy.num_replicas_in_sync
        self._by_handle = weakref.WeakValueDictionary[int, tf.Variable]()

    def __str__(self) -> str:
        return f"{self.replicas} replicas"

    def parameter(
        self, path: str, dims: Sequence[Dim], value: Value, trainable: bool, pads: bool = False
    ) -> Parameter:
        with self._strategy.scope():
            made = super().parameter(path, dims, value, trainable)
        self._by_handle[id(made.variable.values[0].handle)] = made.variable
        return made

    def compile(
        self, function: Callable[..., tf.Tensor], signature: Sequence[Any], xla: bool
    ) -> Callable[..., tf.Tensor]:
        programs: list[compiling.Program] = []

        def as_replica(replica: tf.Tensor, *arguments: Any) -> tf.Tensor:
            self._traced_as = replica
            return function(*arguments)

        def everywhere(*arguments: Any) -> tf.Tensor:
            @tf.autograph.experimental.do_not_convert
            def here() -> tf.Tensor:
                own = tf.nest.map_structure(self._own_rows, arguments)
                if not xla:
                    return function(*own)
                # The first replica traces for all, whose turns come when it waits for them.
                own = self.replica(), *own
                programs[:] = programs or [compiling.Program(as_replica, own)]
                return programs[0](own, self.total, self._own_handle)

            return self._strategy.experimental_local_results(self._strategy.run(here))[0]

        return super().compile(everywhere, signature, xla=False)

    def _own_rows(self, x: tf.Tensor) -> tf.Tensor:
        """Rows of zeros, which have length 0, give every replica as many as the others."""
        if not x.shape.rank:
            return x
        with tf.device("CPU:0"):  # There the batch is, and only these rows then leave it.
            rows = tf.shape(x)[0]
            each = (rows + self.replicas - 1) // self.replicas
            padding = [[0, each * self.replicas - rows]] + [[0, 0]] * (x.shape.rank - 1)
            own = tf.pad(x, padding)[self.replica() * each :][:each]
            return tf.ensure_shape(own, x.shape)

    def _own_handle(self, first: tf.Tensor) -> tf.Tensor:
        return self._by_handle[id(first)].handle if first.dtype == tf.resource else first

    def replica(self) -> tf.Tensor:
        if compiling.is_under_xla():
            return self._traced_as
        return tf.distribute.get_replica_context().replica_id_in_sync_group

    def total(self, x: Any) -> Any:
        if compiling.can_leave_xla():
            return compiling.sum_between_parts(x)
        return tf.distribute.get_replica_context().all_reduce("SUM", x)
