"""Model parallelism on DTensor: variables and activations are split by their named dims.

DTensor can silently give the old value of a variable that the same function has assigned, where
that function has several all-reduces. Two guards rule this out: its pass that combines all-reduces
is off, and a step that reads a variable back is refused.
"""

import dataclasses
import os
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import tensorflow as tf
from tensorflow.experimental import dtensor

from t2t.dims import BATCH, Dim
from t2t.distribute.layouts import Layout
from t2t.distribute.placement import Parameter, Placement, Value
from t2t.errors import UserError, excerpt
from t2t.ops import libraries

# DTensor takes a small argument for a constant, and compiles again when it changes. So a scalar is
# passed as this many copies.
_COPIES = 64


class Mesh(Placement):
    is_mesh = True

    def __init__(self, layout: Layout, device_type: str, workers: int) -> None:
        os.environ["DTENSOR_ENABLE_COMBINE_ALL_REDUCES_OPTIMIZATION"] = "0"
        self.layout = layout
        axes, own = list(layout.sizes.items()), range(layout.devices // workers)
        names = [f"{device_type}:{index}" for index in own]
        if workers > 1:
            self._mesh = dtensor.create_distributed_mesh(axes, local_devices=names)
        else:
            self._mesh = dtensor.create_mesh(axes, devices=names)

    def __str__(self) -> str:
        return f"a mesh of {' by '.join(f'{n} ({axis})' for axis, n in self.layout.sizes.items())}"

    def parameter(
        self, path: str, dims: Sequence[Dim], value: Value, trainable: bool, pads: bool = False
    ) -> Parameter:
        shape = self.layout.stored_shape(path, dims, pads)
        initial = self.split(value(), self.layout.axes(dims), shape)
        variable = dtensor.DVariable(initial, trainable=trainable, name=path)
        return _SplitParameter(variable, tuple(dims), self)

    def split(
        self, value: np.ndarray, axes: Sequence[str | None], shape: Sequence[int]
    ) -> tf.Tensor:
        """Pads a value with zeros up to `shape`, and gives each local device its part."""
        if tuple(shape) != value.shape:
            value = np.pad(value, [(0, a - b) for a, b in zip(shape, value.shape, strict=True)])
        parts = []
        for location, device in zip(
            self._mesh.local_device_locations(), self._mesh.local_devices(), strict=True
        ):
            part = value
            for index, axis in enumerate(axes):
                if axis:
                    part = np.split(part, self.layout.parts(axis), index)[location[axis]]
            with tf.device(device):
                parts.append(tf.constant(part))
        return dtensor.pack(parts, self._layout_of(axes))

    def whole(self, x: tf.Tensor) -> np.ndarray:
        if not dtensor.fetch_layout(x).is_fully_replicated():
            x = dtensor.relayout(x, self._layout_of([None] * x.shape.rank))
        return dtensor.unpack(x)[0].numpy()

    def compile(
        self, function: Callable[..., tf.Tensor], signature: Sequence[Any], xla: bool
    ) -> Callable[..., tf.Tensor]:
        """The step is traced and compiled for each shape of batch, when that first comes."""

        @tf.function(autograph=False)
        def step(*arguments: Any) -> tf.Tensor:
            result = function(*tf.nest.map_structure(_unwrapped, arguments, tuple(signature)))
            graph = tf.compat.v1.get_default_graph()
            _refuse_reading_back(graph)
            _refuse_short_indices(graph)
            return self.place(result, [Dim("results")] * result.shape.rank)

        def run(*arguments: Any) -> tf.Tensor:
            arguments = tf.nest.map_structure(self._argument, arguments, tuple(signature))
            try:
                with dtensor.default_mesh(self._mesh), self.in_use(), libraries.twins():
                    return dtensor.unpack(step(*arguments))[0]
            except (tf.errors.UnknownError, tf.errors.UnimplementedError) as error:
                cause = excerpt(error.message.partition("error: ")[2] or error.message, 300)
                raise UserError(
                    f"DTensor cannot run this model with this layout: {cause}"
                ) from None

        return run

    def _argument(self, x: Any, spec: tf.TensorSpec) -> tf.Tensor:
        """Rows of zeros, which have length 0, fill a batch up until it divides."""
        value = np.asarray(x, spec.dtype.as_numpy_dtype)
        if not value.ndim:
            return self.split(np.full(_COPIES, value), [None], [_COPIES])
        [axis] = self.layout.axes([BATCH])
        rows = len(value) + -len(value) % self.layout.parts(axis)
        return self.split(value, [axis] + [None] * (value.ndim - 1), [rows, *value.shape[1:]])

    def place(self, x: tf.Tensor, dims: Sequence[Dim]) -> tf.Tensor:
        return dtensor.relayout(x, self._layout_of(self.layout.axes(dims)))

    def _layout_of(self, axes: Sequence[str | None]) -> dtensor.Layout:
        return dtensor.Layout([axis or dtensor.UNSHARDED for axis in axes], self._mesh)


@dataclasses.dataclass(frozen=True)
class _SplitParameter(Parameter):
    mesh: Mesh

    def read(self) -> np.ndarray:
        return self.mesh.whole(self.variable.read_value())[tuple(map(slice, self.shape))]

    def write(self, value: np.ndarray) -> None:
        axes = self.mesh.layout.axes(self.dims)
        self.variable.assign(self.mesh.split(value, axes, self.variable.shape), read_value=False)


def _unwrapped(x: tf.Tensor, spec: tf.TensorSpec) -> tf.Tensor:
    return x if spec.shape.rank else tf.reduce_max(x)


def _refuse_short_indices(graph: tf.Graph) -> None:
    """DTensor crashes the process on an index that adds an axis and leaves later ones unsaid."""
    for op in graph.get_operations():
        if op.type == "StridedSlice" and not op.get_attr("ellipsis_mask"):
            added = op.get_attr("new_axis_mask").bit_count()
            if added and op.inputs[1].shape[0] - added < op.inputs[0].shape.rank:
                raise UserError(
                    "On a mesh, an index with None must cover every axis, as in x[:, None, :] or "
                    f"x[:, None, ...]. One on a tensor of shape {op.inputs[0].shape} does not."
                )


def _refuse_reading_back(graph: tf.Graph) -> None:
    assigned = set()
    for op in graph.get_operations():
        handles = {each.ref() for each in op.inputs if each.dtype == tf.resource}
        if op.type.startswith(("Assign", "ResourceApply", "ResourceScatter")):
            assigned |= handles
        elif handles & assigned:  # A nested function, a branch or a loop may read it too.
            raise UserError(
                "The step reads a variable after assigning it, which on a mesh can give the old "
                "value. Change statistics with `context.update`."
            )
