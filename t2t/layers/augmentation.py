"""Crops, mirrors and colour changes of clips. An image is a clip of one frame."""

import dataclasses
from typing import Any

import numpy as np
import tensorflow as tf

from t2t.backend import primitives
from t2t.layers.module import Context

# The principal components of ImageNet's colours, one a row (Krizhevsky et al., 2012).
_EIGENVALUES = np.array([0.2175, 0.0188, 0.0045], np.float32)
_EIGENVECTORS = np.array(
    [[-0.5675, -0.5808, -0.5836], [0.7192, -0.0045, -0.6948], [0.4009, -0.8140, 0.4203]], np.float32
)
_LUMA = np.array([0.299, 0.587, 0.114], np.float32)
# The top and the left of each, in halves of the room to move. The centre comes first.
_PLACES = [(1, 1), *((top, left) for top in (0, 2) for left in range(3))]
VIEWS = [(*place, mirrored) for mirrored in (0, 1) for place in _PLACES]


@dataclasses.dataclass(frozen=True)
class Augmentation:
    """Works on float32 [batch, frames, height, width, channels], with pixels from 0 to 1.

    Attributes:
        crop: Its frames, height and width.
        padding: Zeros on each side, before the crop.
        jitter: The most that brightness, contrast and saturation change, as a share.
        lighting: The deviation of the noise along the principal components.
    """

    crop: tuple[int, int, int]
    padding: int = 0
    mirror: bool = False
    jitter: float = 0.0
    lighting: float = 0.0

    def drawn(self, x: tf.Tensor, context: Context) -> tf.Tensor:
        """Everything is drawn once a clip."""
        x, batch = self._padded(x), tf.shape(x)[0]

        def uniform() -> tf.Tensor:
            return tf.random.stateless_uniform([batch, 1], context.next_seed())

        for axis, size in enumerate(self.crop, 1):
            room, mirrors = x.shape[axis] - size, self.mirror and axis == 3
            if room or mirrors:
                steps = tf.range(size, dtype=tf.float32)
                if mirrors:
                    steps += tf.floor(2 * uniform()) * (size - 1 - 2 * steps)
                indices = tf.cast(tf.floor(uniform() * (room + 1)) + steps, tf.int32)
                x = primitives.pick(x, indices, axis)
        if x.shape[-1] == 3 and self.jitter:
            brightness, contrast, saturation = (
                _for_each_clip(1 + self.jitter * (2 * uniform() - 1)) for _ in range(3)
            )
            grey = tf.reduce_sum(x * _LUMA, 4, keepdims=True)
            mean = tf.reduce_mean(grey, [1, 2, 3], keepdims=True)
            x = brightness * (mean + contrast * (grey - mean + saturation * (x - grey)))
        if x.shape[-1] == 3 and self.lighting:
            draws = tf.random.stateless_normal([batch, 3], context.next_seed(), 0, self.lighting)
            x += _for_each_clip(tf.matmul(draws * _EIGENVALUES, _EIGENVECTORS))
        return x

    def view(self, x: tf.Tensor, top: Any = 1, left: Any = 1, mirrored: Any = 0) -> tf.Tensor:
        """One of `VIEWS`, from the middle of the clip's time."""
        x = self._padded(x)
        for axis, (size, halves) in enumerate(zip(self.crop, (1, top, left), strict=True), 1):
            steps = tf.range(size)
            if axis == 3:
                steps += mirrored * (size - 1 - 2 * steps)
            x = tf.gather(x, (x.shape[axis] - size) * halves // 2 + steps, axis=axis)
        return tf.ensure_shape(x, [None, *self.crop, None])

    def _padded(self, x: tf.Tensor) -> tf.Tensor:
        sides = [self.padding] * 2
        return tf.pad(x, [[0, 0], [0, 0], sides, sides, [0, 0]]) if self.padding else x


def _for_each_clip(values: tf.Tensor) -> tf.Tensor:
    return values[:, None, None, None, :]
