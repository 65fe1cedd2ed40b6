"""Residual blocks over clips of [batch, frames, height, width, channels] (He et al., 2016)."""

import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

import tensorflow as tf

from t2t.dims import BATCH, Dim
from t2t.layers.module import Context, Module, normal
from t2t.layers.norm import BatchNorm

Sizes = tuple[int, int, int]  # Along frames, height and width.
POINT = 1, 1, 1
_WHOLE = [Dim("whole")] * 4


def shifted(x: tf.Tensor, window: Sizes, strides: Sizes, context: Context) -> list[tf.Tensor]:
    """What each place of a centred window sees. Outside the clip are zeros."""
    seen, along = [x], _strided_slices if context.placement.is_mesh else _plain_slices
    for axis, (size, step) in enumerate(zip(window, strides, strict=True), 1):
        if size > 1 or step > 1:
            seen = [part for each in seen for part in along(each, axis, size, step)]
    return seen


def _strided_slices(x: tf.Tensor, axis: int, size: int, step: int) -> Iterator[tf.Tensor]:
    padding = [[size // 2, (size - 1) // 2] if each == axis else [0, 0] for each in range(5)]
    padded, length = tf.pad(x, padding), x.shape[axis]
    for start in range(size):
        cut = slice(start, start + length, step)
        yield padded[tuple(cut if each == axis else slice(None) for each in range(5))]


def _plain_slices(x: tf.Tensor, axis: int, size: int, step: int) -> Iterator[tf.Tensor]:
    """The same, and far faster on a CPU. DTensor loses track of the layout in its reshapes."""
    length, inner = x.shape[axis], math.prod(x.shape[axis + 1 :])
    count = -(-length // step)
    groups = count + (size + step - 2) // step
    padding = [size // 2, groups * step - size // 2 - length]
    flat = tf.pad(tf.reshape(x, [-1, length, inner]), [[0, 0], padding, [0, 0]])
    flat = tf.reshape(flat, [-1, groups, step * inner])
    for start in range(size):
        part = tf.slice(flat, [0, start // step, start % step * inner], [-1, count, inner])
        yield tf.reshape(part, [-1, *x.shape[1:axis], count, *x.shape[axis + 1 :]])


class ConvNorm(Module):
    """A convolution, then batch norm."""

    def __init__(
        self,
        parent: Module,
        name: str,
        inputs: int,
        outputs: int,
        window: Sizes,
        strides: Sizes,
        momentum: float,
    ) -> None:
        super().__init__(parent, name)
        self.window, self.strides, self.outputs = window, strides, Dim("channels", outputs)
        taps = [
            Dim(*x) for x in zip(("taps_in_time", "taps_down", "taps_across"), window, strict=True)
        ]
        dims = [*taps, Dim("input_channels", inputs), self.outputs]
        self.kernel = self.param("kernel", dims, normal((2 / (math.prod(window) * inputs)) ** 0.5))
        self.norm = BatchNorm(self, "norm", self.outputs, momentum=momentum)

    def __call__(self, x: tf.Tensor, context: Context) -> tf.Tensor:
        kernel = tf.cast(self.kernel, x.dtype)
        sizes = [-(-n // step) for n, step in zip(x.shape[1:4], self.strides, strict=True)]
        if context.placement.is_mesh or self.window == POINT:
            # DTensor cannot split a convolution's channels, and can split a product's.
            x = context.placement.place(x, [BATCH, *_WHOLE])
            seen = tf.concat(shifted(x, self.window, self.strides, context), 4)
            y = tf.reshape(seen, [-1, seen.shape[4]]) @ tf.reshape(kernel, [seen.shape[4], -1])
            y = context.placement.place(y, [BATCH, self.outputs])
        else:
            # Neighbouring frames become channels, since 2-D kernels are far faster on a CPU.
            (frames, height, width), (step, *strides) = self.window, self.strides
            seen = tf.concat(shifted(x, (frames, 1, 1), (step, 1, 1), context), 4)
            kernel = tf.reshape(
                tf.transpose(kernel, [1, 2, 0, 3, 4]), [height, width, seen.shape[4], -1]
            )
            padding = [[0, 0], *([n // 2, (n - 1) // 2] for n in (height, width)), [0, 0]]
            y = tf.nn.conv2d(tf.reshape(seen, [-1, *seen.shape[2:]]), kernel, strides, padding)
        return self.norm(tf.reshape(y, [-1, *sizes, self.outputs.size]), context)


class Shape(NamedTuple):
    """One convolution of a block."""

    widening: int
    has_window: bool
    strides: bool


BLOCKS = {
    "residual": [Shape(1, True, True), Shape(1, True, False)],
    "bottleneck": [Shape(1, False, False), Shape(1, True, True), Shape(4, False, False)],
}


class ResnetBlock(Module):
    """`convolution` makes a ConvNorm from all its arguments but the momentum."""

    def __init__(
        self,
        parent: Module,
        name: str,
        shapes: list[Shape],
        inputs: int,
        width: int,
        window: Sizes,
        strides: Sizes,
        convolution: Callable[..., ConvNorm],
    ) -> None:
        super().__init__(parent, name)
        self.layers, self.outputs = [], inputs
        for index, shape in enumerate(shapes):
            sizes = self.outputs, width * shape.widening
            own = window if shape.has_window else POINT, strides if shape.strides else POINT
            self.layers.append(convolution(self, f"conv_{index}", *sizes, *own))
            self.outputs = sizes[1]
        self.shortcut = None
        if self.outputs != inputs or strides != POINT:
            self.shortcut = convolution(self, "shortcut", inputs, self.outputs, POINT, strides)

    def __call__(self, x: tf.Tensor, context: Context) -> tf.Tensor:
        y = x
        for layer in self.layers[:-1]:
            y = tf.nn.relu(layer(y, context))
        y = self.layers[-1](y, context)
        return tf.nn.relu(y + (x if self.shortcut is None else self.shortcut(x, context)))
