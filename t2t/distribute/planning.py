"""What a layout asks of each device, worked out with no devices and no memory."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import tensorflow as tf
from tensorflow.python.ops.resource_variable_ops import UninitializedVariable

from t2t.dims import Dim
from t2t.distribute.layouts import Layout
from t2t.distribute.placement import Parameter, Placement, Value

_BYTES = 4
_SOME = 8


class Plan(Placement):
    """Its variables have shapes and no values."""

    is_mesh = True

    def __init__(self, layout: Layout) -> None:
        self.layout = layout

    def parameter(
        self, path: str, dims: Sequence[Dim], value: Value, trainable: bool, pads: bool = False
    ) -> Parameter:
        shape = self.layout.stored_shape(path, dims, pads)
        variable = UninitializedVariable(trainable, name=path, shape=shape, dtype=tf.float32)
        return Parameter(variable, tuple(dims))

    def compile(
        self, function: Callable[..., tf.Tensor], signature: Sequence[Any], xla: bool
    ) -> Callable[..., tf.Tensor]:
        """Traces a step for a small batch, which checks the model and reads its hparams."""

        def small(spec: tf.TensorSpec) -> tf.TensorSpec:
            return tf.TensorSpec([size or _SOME for size in spec.shape], spec.dtype)

        return super().compile(function, tf.nest.map_structure(small, signature), xla=False)

    def describe(self, parameter: Parameter) -> str:
        """As in `on [model, -], each device [16, 8]`."""
        axes = ", ".join(axis or "-" for axis in self.layout.axes(parameter.dims))
        return f"on [{axes}], each device {self._part(parameter)}"

    def memory(self, groups: Mapping[str, Sequence[Parameter]]) -> Iterator[str]:
        """A line for each group of variables, and one for their sum."""
        sizes = {
            name: _BYTES * sum(math.prod(self._part(each)) for each in parameters)
            for name, parameters in groups.items()
        }
        sizes["all but activations"] = sum(sizes.values())
        for name, size in sizes.items():
            yield f"each of {self.layout.devices} device(s), {name}: {size / 1e6:,.2f} MB"

    def _part(self, parameter: Parameter) -> list[int]:
        pairs = zip(parameter.variable.shape, self.layout.axes(parameter.dims), strict=True)
        return [size // self.layout.parts(axis) for size, axis in pairs]
