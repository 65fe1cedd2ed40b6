"""Residual blocks over clips of [batch, frames, height, width, channels] (He et al., 2016)."""

import math
from typing import NamedTuple

import tensorflow as tf

from t2t.backend import primitives
from t2t.backend.plain import POINT, Sizes
from t2t.dims import Dim
from t2t.layers.module import Context, Module, normal
from t2t.layers.norm import BatchNorm


class Form(NamedTuple):
    """The sizes of a convolution, or of a block of them, and the momentum of its norm."""

    inputs: int
    outputs: int
    window: Sizes
    strides: Sizes
    momentum: float


class ConvNorm(Module):
    """A convolution, then batch norm."""

    def __init__(self, parent: Module, name: str, form: Form) -> None:
        super().__init__(parent, name)
        inputs, outputs, window, self.strides, momentum = form
        self.outputs = Dim("channels", outputs)
        taps = map(Dim, ("taps_in_time", "taps_down", "taps_across"), window)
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
    """Each of its convolutions widens the form's `outputs` as its shape says."""

    def __init__(self, parent: Module, name: str, shapes: list[Shape], form: Form) -> None:
        super().__init__(parent, name)
        self.layers, self.outputs = [], form.inputs
        for index, (widening, has_window, strides) in enumerate(shapes):
            own = form.window if has_window else POINT, form.strides if strides else POINT
            each = Form(self.outputs, form.outputs * widening, *own, form.momentum)
            self.layers.append(ConvNorm(self, f"conv_{index}", each))
            self.outputs = each.outputs
        keeps_size = self.outputs == form.inputs and form.strides == POINT
        shortcut = form._replace(outputs=self.outputs, window=POINT)
        self.shortcut = None if keeps_size else ConvNorm(self, "shortcut", shortcut)

    def __call__(self, x: tf.Tensor, context: Context) -> tf.Tensor:
        y = x
        for layer in self.layers[:-1]:
            y = tf.nn.relu(layer(y, context))
        y = self.layers[-1](y, context)
        return tf.nn.relu(y + (x if self.shortcut is None else self.shortcut(x, context)))
