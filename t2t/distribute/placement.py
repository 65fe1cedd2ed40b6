"""Where variables live and steps run. This base is one device; `replicas` and `mesh` are more."""

import contextlib
import contextvars
import dataclasses
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from t2t.dims import Dim
from t2t.ops import compiling, fused

Value = Callable[[], np.ndarray]


@dataclasses.dataclass(frozen=True)
class Parameter:
    """A variable and its dims. On a mesh the variable may be padded beyond `shape`."""

    variable: tf.Variable
    dims: tuple[Dim, ...]

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(dim.size or 0 for dim in self.dims)

    def read(self) -> np.ndarray:
        """The whole value, unpadded. On a mesh, every worker must ask for it together."""
        return self.variable.numpy()

    def write(self, value: np.ndarray) -> None:
        self.variable.assign(value)

    def write_later(self, value: Value) -> None:
        """Like `write`, but some variables ask for the value only when they are used."""
        self.write(value())


class Placement:
    """One device.

    Attributes:
        replicas: The number of copies of the model, each of which sees a part of every batch.
        is_mesh: Whether tensors are split over devices. Their shapes must then be static.
    """

    replicas = 1
    is_mesh = False

    def __str__(self) -> str:
        return "one device"

    def parameter(
        self, path: str, dims: Sequence[Dim], value: Value, trainable: bool, pads: bool = False
    ) -> Parameter:
        """With `pads`, the owner masks any rows that are added to a vocabulary."""
        return Parameter(tf.Variable(value(), trainable=trainable, name=path), tuple(dims))

    def zeros(self, path: str, dims: Sequence[Dim]) -> Parameter:
        """A variable that serves another, and is split and padded as that is."""
        shape = [dim.size or 0 for dim in dims]
        return self.parameter(path, dims, lambda: np.zeros(shape, np.float32), False, pads=True)

    def compile(
        self, function: Callable[..., tf.Tensor], signature: Sequence[Any], xla: bool
    ) -> Callable[..., tf.Tensor]:
        """Makes a step of scalars and global batches. Calling it does not wait for the device."""
        traced = (lambda *given: compiling.call(function, given)) if xla else function
        step = tf.function(traced, signature, autograph=False)
        is_alone = self.replicas == 1 and not (self.is_mesh or xla)
        running = fused.one_op_at_a_time if is_alone else self.in_use
        with running():
            step.get_concrete_function()

        def run(*arguments: Any) -> tf.Tensor:
            with running():
                return step(*arguments)

        return run

    @contextlib.contextmanager
    def in_use(self) -> Iterator[None]:
        """Makes it the `current` one, for the variables and the ops that are made inside."""
        token = _CURRENT.set(self)
        try:
            yield
        finally:
            _CURRENT.reset(token)

    def replica(self) -> Any:
        """Within a step, the number of this replica."""
        return 0

    def total(self, x: Any) -> Any:
        """Within a step, the sum of a float32 tensor over replicas. It has a gradient."""
        return x

    def place(self, x: tf.Tensor, dims: Sequence[Dim]) -> tf.Tensor:
        """Within a step, splits an activation as the layout splits these dims."""
        return x


ONE_DEVICE = Placement()
_CURRENT = contextvars.ContextVar("placement", default=ONE_DEVICE)
current = _CURRENT.get
