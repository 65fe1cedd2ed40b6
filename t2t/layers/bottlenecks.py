"""Discrete bottlenecks: the base class, and the kinds that search no codebook."""

import math
from typing import NamedTuple

import numpy as np
import tensorflow as tf

from t2t import registry
from t2t.dims import Dim
from t2t.errors import UserError
from t2t.features import Padded
from t2t.layers.dense import Dense
from t2t.layers.module import Context, Module, normal

__all__ = ["Bottleneck", "straight_through"]


class Quantized(NamedTuple):
    values: tf.Tensor  # [batch, time, hidden]
    codes: tf.Tensor  # [batch, time], int32. The padding has 0.


class Bottleneck(Module):
    """Turns each vector into one of `2 ** z_size` codes, and each code into a vector.

    A subclass writes `quantize` and `vectors`, which work in float32 on rows of `width` channels.
    This class projects to that width and back. Each keyword-only argument of a subclass's
    constructor gets the hparam of its name.

    Args:
        parent: The layer or model that owns it.
        name: Its part of the path.
        hidden: The last dim of its input and its output.
        z_size: Bits in a code.
        width: Of the vectors that it quantises.
    """

    def __init__(self, parent: Module, name: str, hidden: Dim, z_size: int, width: int) -> None:
        super().__init__(parent, name)
        self.num_codes = 2**z_size
        self.width = Dim("code_size", width)
        self.narrow = Dense(self, "narrow", hidden, self.width)
        self.widen = Dense(self, "widen", self.width, hidden)

    def quantize(
        self, z: tf.Tensor, weights: tf.Tensor, context: Context
    ) -> tuple[tf.Tensor, tf.Tensor]:
        """Returns vectors like z, through which gradients pass, and a code for each row.

        `weights` of [rows] is 0 for padding and otherwise 1. Outside training, the vectors must
        be `self.vectors(codes)`.

        Args:
            z: float32 [rows, width].
            weights: [rows]
            context: Says whether this is training, and gives seeds.
        """
        raise UserError(f"{type(self).__name__} must define `quantize`.")

    def vectors(self, codes: tf.Tensor) -> tf.Tensor:
        """[rows] to [rows, width].

        Args:
            codes: int32 [rows].
        """
        raise UserError(f"{type(self).__name__} must define `vectors`.")

    def __call__(self, x: Padded, context: Context) -> Quantized:
        is_real = tf.reshape(x.mask, [-1])
        weights = tf.cast(is_real, tf.float32)
        z = self.narrow(tf.cast(tf.reshape(x.values, [-1, x.values.shape[-1]]), tf.float32))
        vectors, codes = self.quantize(tf.where(is_real[:, None], z, 0.0), weights, context)
        codes = tf.where(is_real, tf.cast(codes, tf.int32), 0)
        if not context.training:
            counts = tf.math.unsorted_segment_sum(weights, codes, self.num_codes)
            context.notes.code_counts.append((self.path, counts))
        values = tf.reshape(self.widen(tf.cast(vectors, x.values.dtype)), tf.shape(x.values))
        return Quantized(values, tf.reshape(codes, tf.shape(x.mask)))

    def embed(self, codes: tf.Tensor, dtype: tf.DType = tf.float32) -> tf.Tensor:
        """[...] to [..., hidden]: what a call gives for these codes outside training.

        Args:
            codes: Integers of any shape.
            dtype: Of the result.
        """
        vectors = self.widen(tf.cast(self.vectors(tf.reshape(codes, [-1])), dtype))
        return tf.reshape(vectors, [*tf.unstack(tf.shape(codes)), vectors.shape[1]])


def straight_through(forward: tf.Tensor, backward: tf.Tensor) -> tf.Tensor:
    """Has the value of `forward` and the gradient of `backward` (Bengio et al., 2013).

    Args:
        forward: Any floats.
        backward: Floats of the same shape.
    """
    return tf.stop_gradient(forward) + (backward - tf.stop_gradient(backward))


def joined(digits: tf.Tensor, bases: list[int]) -> tf.Tensor:
    """[rows, digits] to [rows]. The first digit is the lowest."""
    return tf.reduce_sum(tf.cast(digits, tf.int32) * _place_values(bases), 1)


def digits_of(codes: tf.Tensor, bases: list[int]) -> tf.Tensor:
    return tf.cast(codes, tf.int32)[:, None] // _place_values(bases) % bases


def _place_values(bases: list[int]) -> list[int]:
    return [math.prod(bases[:index]) for index in range(len(bases))]


@registry.register_bottleneck
class GumbelSoftmax(Bottleneck):
    """Samples a code from logits, with the gradient of a relaxed sample (Jang et al., 2017).

    Its temperature falls from 2 to 0.5. To keep all codes alive, `beta` times the divergence of
    the batch's mean distribution from the uniform one, per bit, is added to the loss.
    """

    def __init__(
        self,
        parent: Module,
        name: str,
        hidden: Dim,
        *,
        z_size: int,
        code_size: int,
        beta: float,
        temperature_warmup_steps: int,
    ) -> None:
        super().__init__(parent, name, hidden, z_size, code_size)
        self.weight, self.cooling_steps = beta / z_size, temperature_warmup_steps
        codes = Dim("codes", self.num_codes)
        self.logits = Dense(self, "logits", self.width, codes, init=normal(code_size**-0.5))
        self.table = self.param("table", [codes, self.width], normal(1.0))

    def quantize(
        self, z: tf.Tensor, weights: tf.Tensor, context: Context
    ) -> tuple[tf.Tensor, tf.Tensor]:
        logits = self.logits(z)
        if not context.training:
            codes = tf.argmax(logits, 1)
            return self.vectors(codes), codes
        count = tf.reduce_sum(weights)
        total = context.placement.total
        mean = total(tf.linalg.matvec(tf.nn.softmax(logits), weights, True))
        mean /= tf.maximum(total(count), 1)
        divergence = tf.reduce_sum(mean * tf.math.log(mean * self.num_codes + 1e-9))
        context.add_loss(self.path, self.weight * divergence * count, count)

        uniform = tf.random.stateless_uniform(tf.shape(logits), context.next_seed(), 1e-20, 1.0)
        logits -= tf.math.log(-tf.math.log(uniform))
        cooled = tf.minimum(tf.cast(context.step, tf.float32) / self.cooling_steps, 1.0)
        relaxed = tf.nn.softmax(logits / (2 * 0.25**cooled))
        codes = tf.argmax(logits, 1)
        mixed = tf.matmul(relaxed, tf.stop_gradient(self.table))
        return self.vectors(codes) + straight_through(tf.zeros_like(mixed), mixed), codes

    def vectors(self, codes: tf.Tensor) -> tf.Tensor:
        return tf.gather(self.table, codes)


@registry.register_bottleneck
class Semhash(Bottleneck):
    """Improved semantic hashing: the signs of `z_size` channels (Kaiser and Bengio, 2018).

    Training adds noise, and gives half of the rows the saturating sigmoid in place of the bits.
    """

    def __init__(
        self, parent: Module, name: str, hidden: Dim, *, z_size: int, noise_dev: float
    ) -> None:
        super().__init__(parent, name, hidden, z_size, z_size)
        self.noise_dev, self.bases = noise_dev, (2,) * z_size

    def quantize(
        self, z: tf.Tensor, weights: tf.Tensor, context: Context
    ) -> tuple[tf.Tensor, tf.Tensor]:
        if context.training:
            z += tf.random.stateless_normal(tf.shape(z), context.next_seed(), 0, self.noise_dev)
        codes = joined(z > 0, list(self.bases))
        if not context.training:
            return self.vectors(codes), codes
        soft = 2 * tf.clip_by_value(1.2 * tf.sigmoid(z) - 0.1, 0, 1) - 1
        is_soft = tf.random.stateless_uniform(tf.shape(weights), context.next_seed()) < 0.5
        return straight_through(tf.where(is_soft[:, None], soft, self.vectors(codes)), soft), codes

    def vectors(self, codes: tf.Tensor) -> tf.Tensor:
        return 2 * tf.cast(digits_of(codes, list(self.bases)), tf.float32) - 1


@registry.register_bottleneck
class Fsq(Bottleneck):
    """Finite scalar quantisation: rounds a few bounded channels (Mentzer et al., 2024).

    The bits are dealt evenly to as few channels of up to 8 levels as hold them: 8 give 8, 8, 4.
    """

    def __init__(self, parent: Module, name: str, hidden: Dim, *, z_size: int) -> None:
        width = math.ceil(z_size / 3)
        super().__init__(parent, name, hidden, z_size, width)
        self.levels = np.array([2 ** len(range(index, z_size, width)) for index in range(width)])

    def quantize(
        self, z: tf.Tensor, weights: tf.Tensor, context: Context
    ) -> tuple[tf.Tensor, tf.Tensor]:
        bounded = tf.tanh(z)
        digits = tf.minimum(tf.floor((bounded + 1) / 2 * self.levels), self.levels - 1)
        codes = joined(digits, self.levels.tolist())
        return straight_through(self.vectors(codes), bounded), codes

    def vectors(self, codes: tf.Tensor) -> tf.Tensor:
        """The middle of each level's share of -1 to 1."""
        digits = tf.cast(digits_of(codes, self.levels.tolist()), tf.float32)
        return (2 * digits + 1) / self.levels - 1
