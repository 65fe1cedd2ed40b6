"""Residual blocks over clips of [batch, frames, height, width, channels] (He et al., 2016)."""

import math
from collections.abc import Callable
from typing import NamedTuple

import tensorflow as tf

from t2t.backend import primitives
from t2t.backend.plain import POINT, Sizes
from t2t.dims import Dim
from t2t.layers.module import Context, Module, normal
from t2t.layers.norm import BatchNorm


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
        self.strides, self.outputs = strides, Dim("channels", outputs)
        taps = [
            Dim(*x) for x in zip(("taps_in_time", "taps_down", "taps_across"), window, strict=True)
        ]
        dims = [*taps, Dim("input_channels", inputs), self.outputs]
        self.kernel = self.param("kernel", dims, normal((2 / (math.prod(window) * inputs)) ** 0.5))
        self.norm = BatchNorm(self, "norm", self.outputs, momentum=momentum)

    def __call__(self, x: tf.Tensor, context: Context) -> tf.Tensor:
        sizes = [-(-n // step) for n, step in zip(x.shape[1:4], self.strides, strict=True)]
        y = primitives.convolve(x, tf.cast(self.kernel, x.dtype), self.strides, self.outputs)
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
