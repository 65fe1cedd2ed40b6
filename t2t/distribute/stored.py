"""The variables of a trained run, which stay on disk until they are used.

A matrix that a search only multiplies by is packed from the file, and its float32 form is not kept.
"""

import dataclasses
import threading
from collections.abc import Sequence
from typing import Any

import numpy as np
import tensorflow as tf
from tensorflow.python.eager import context
from tensorflow.python.ops.resource_variable_ops import UninitializedVariable

from t2t.dims import Dim
from t2t.distribute.placement import Parameter, Placement, Value

_LOADING = threading.RLock()


class _Variable(UninitializedVariable):
    """Every op on a variable asks for its handle, and that is when this one gets its value."""

    unread: Value | None = None

    @property
    def handle(self) -> tf.Tensor:
        with _LOADING:
            if self.unread:
                with tf.init_scope(), context.eager_mode():  # An export asks in a plain graph.
                    tf.raw_ops.AssignVariableOp(resource=super().handle, value=self.unread())
                self.unread = None
        return super().handle

    def is_initialized(self, name: str | None = None) -> tf.Tensor:
        return tf.raw_ops.VarIsInitializedOp(resource=self.handle, name=name)


@dataclasses.dataclass(frozen=True)
class _Parameter(Parameter):
    def read(self) -> np.ndarray:
        return np.asarray(unread(), "f") if (unread := self.variable.unread) else super().read()

    def write_later(self, value: Value) -> None:
        if self.variable.unread:
            self.variable.unread = value
        else:  # Its layer's constructor has used it.
            self.write(value())


class Stored(Placement):
    """One device. No variable draws its first value, unless that is used."""

    def parameter(
        self, path: str, dims: Sequence[Dim], value: Value, trainable: bool, pads: bool = False
    ) -> Parameter:
        shape = tf.TensorShape([dim.size for dim in dims])
        variable = _Variable(trainable=trainable, name=path, shape=shape, dtype=tf.float32)
        variable.unread = value
        return _Parameter(variable, tuple(dims))


def lent(variable: tf.Variable) -> Any:
    """What stands for a variable in one of our CPU kernels. One that is on disk stays there.

    TensorFlow would copy the array twice, and its own ops need the alignment that this lacks.
    """
    if not (unread := isinstance(variable, _Variable) and variable.unread):
        return variable
    return tf.experimental.dlpack.from_dlpack(np.ascontiguousarray(unread(), "f").__dlpack__())
