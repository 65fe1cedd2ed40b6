"""Optimizers. Their slots are saved by path, and have dims like the variables that they serve."""

import abc
import math
from collections.abc import Mapping, Sequence
from typing import Any

import tensorflow as tf

from t2t.backend import primitives
from t2t.backend.arguments import AdamStep
from t2t.dims import Dim
from t2t.distribute.placement import ONE_DEVICE, Parameter, Placement
from t2t.errors import choose
from t2t.hparams import HParams


class Optimizer(abc.ABC):
    """Updates a fixed set of parameters.

    `weight_decay` applies to variables of two or more axes, so not to biases or norms. It adds
    `weight_decay * w` to the gradient, except in AdamW and LARS. No update reads a variable after
    assigning it, which is unsafe on a mesh.
    """

    def __init__(
        self, hparams: HParams, parameters: Mapping[str, Parameter], placement: Placement
    ) -> None:
        self.hparams = hparams
        self.parameters = dict(parameters)
        self.slots: dict[str, Parameter] = {}
        for path, parameter in parameters.items():
            for name, dims in self._slot_dims(path, parameter.dims).items():
                self.slots[f"{path}/{name}"] = placement.zeros(f"{path}/{name}", dims)

    def apply(
        self, gradients: Mapping[str, tf.Tensor], rate: Any, step: Any, scale: Any = None
    ) -> None:
        """Makes update number `step`, counting from 1, from dense gradients times any `scale`."""
        count = tf.cast(step, tf.float32)
        for path, gradient in gradients.items():
            variable = self.parameters[path].variable
            gradient = gradient if scale is None else gradient * scale
            if self.hparams.weight_decay and variable.shape.rank > 1:
                gradient = self._decay(variable, gradient, rate)
            self._update(path, variable, gradient, rate, count)

    def _slot(self, path: str, name: str) -> tf.Variable:
        return self.slots[f"{path}/{name}"].variable

    def _average(self, path: str, name: str, value: tf.Tensor, decay: Any) -> tf.Tensor:
        slot = self._slot(path, name)
        mean = decay * slot + (1 - decay) * value
        slot.assign(mean, read_value=False)
        return mean

    def _decay(self, variable: tf.Variable, gradient: tf.Tensor, rate: tf.Tensor) -> tf.Tensor:
        return gradient + self.hparams.weight_decay * variable

    @abc.abstractmethod
    def _slot_dims(self, path: str, dims: Sequence[Dim]) -> dict[str, Sequence[Dim]]: ...

    def _update(self, path: str, variable: Any, gradient: Any, rate: Any, t: tf.Tensor) -> None:
        raise NotImplementedError


class Adam(Optimizer):
    """Kingma and Ba, 2015, in the form of their section 2: epsilon is not bias-corrected."""

    _is_decoupled = False

    def _slot_dims(self, path: str, dims: Sequence[Dim]) -> dict[str, Sequence[Dim]]:
        return {"adam_m": dims, "adam_v": dims}

    def apply(
        self, gradients: Mapping[str, tf.Tensor], rate: Any, step: Any, scale: Any = None
    ) -> None:
        """One primitive updates all the variables that have both moments whole."""
        hparams, whole = self.hparams, [k for k in gradients if f"{k}/adam_v" in self.slots]
        super().apply({k: x for k, x in gradients.items() if k not in whole}, rate, step, scale)
        updates = [
            (gradients[k], self.parameters[k].variable, *(self._slot(k, f"adam_{x}") for x in "mv"))
            for k in whole
        ]
        betas = hparams.optimizer_adam_beta1, hparams.optimizer_adam_beta2
        rest = hparams.optimizer_adam_epsilon, hparams.weight_decay, self._is_decoupled
        if updates:
            primitives.adam(updates, AdamStep(tf.cast(step, "float32"), rate, scale, *betas, *rest))


class AdamW(Adam):
    """Adam that shrinks weights by `rate * weight_decay` (Loshchilov and Hutter, 2019)."""

    _is_decoupled = True


class Muon(AdamW):
    """Moves a layer's matrix along its momentum, made orthogonal (Jordan et al., 2024).

    Tables, biases and norms take AdamW. An update has about the size of AdamW's, so one rate and
    one decay serve both (Liu et al., 2025).
    """

    _MOMENTUM, _SIZE = 0.95, 0.2

    def _slot_dims(self, path: str, dims: Sequence[Dim]) -> dict[str, Sequence[Dim]]:
        is_matrix = path.rpartition("/")[2] == "kernel" and len(dims) == 2
        return {"muon_m": dims} if is_matrix else super()._slot_dims(path, dims)

    def apply(
        self, gradients: Mapping[str, tf.Tensor], rate: Any, step: Any, scale: Any = None
    ) -> None:
        own = {k: x for k, x in gradients.items() if f"{k}/muon_m" in self.slots}
        super().apply({k: x for k, x in gradients.items() if k not in own}, rate, step, scale)
        ahead = []  # As in Nesterov's momentum. Only the direction counts.
        for path, gradient in own.items():
            gradient = gradient if scale is None else gradient * scale
            total = self._MOMENTUM * self._slot(path, "muon_m") + gradient
            self._slot(path, "muon_m").assign(total, read_value=False)
            ahead.append(self._MOMENTUM * total + gradient)
        for path, direction in zip(own, ahead and primitives.orthogonal(ahead), strict=True):
            variable, shape = self.parameters[path].variable, self.parameters[path].shape
            update = rate * self._SIZE * max(shape) ** 0.5 * direction
            variable.assign_sub(
                update + rate * self.hparams.weight_decay * variable, read_value=False
            )


class RowAdam(Adam):
    """Adam that keeps one second moment for each row of an embedding: the row's mean.

    The first moment stays whole. Were it a mean too, all of a row would move alike.
    """

    def _slot_dims(self, path: str, dims: Sequence[Dim]) -> dict[str, Sequence[Dim]]:
        if not _is_embedding(path, dims):
            return super()._slot_dims(path, dims)
        return {"adam_m": dims, "adam_row_v": dims[:1]}

    def _update(self, path: str, variable: Any, gradient: Any, rate: Any, t: tf.Tensor) -> None:
        beta1, beta2 = self.hparams.optimizer_adam_beta1, self.hparams.optimizer_adam_beta2
        first = self._average(path, "adam_m", gradient, beta1)
        second = self._average(path, "adam_row_v", tf.reduce_mean(tf.square(gradient), 1), beta2)
        rate *= tf.sqrt(1 - beta2**t) / (1 - beta1**t)
        scale = rate / (tf.sqrt(second) + self.hparams.optimizer_adam_epsilon)
        variable.assign_sub(first * scale[:, None], read_value=False)


def _is_embedding(path: str, dims: Sequence[Dim]) -> bool:
    return path.rpartition("/")[2] == "table" and len(dims) == 2


class Momentum(Optimizer):
    """`v = momentum * v + g`, then `w -= rate * v`, or Nesterov's form of that."""

    def _slot_dims(self, path: str, dims: Sequence[Dim]) -> dict[str, Sequence[Dim]]:
        return {"momentum": dims}

    def _update(self, path: str, variable: Any, gradient: Any, rate: Any, t: tf.Tensor) -> None:
        tf.raw_ops.ResourceApplyMomentum(
            var=variable.handle,
            accum=self._slot(path, "momentum").handle,
            lr=rate,
            grad=gradient,
            momentum=self.hparams.optimizer_momentum_momentum,
            use_nesterov=self.hparams.optimizer_momentum_nesterov,
        )


class Lars(Momentum):
    """Momentum with a rate for each tensor, from the ratio of its norms (You et al., 2017).

    The rate is multiplied by `trust / (|g| / |w| + weight_decay + offset)`, or by 1 where `|w|`
    is 0.
    """

    def _decay(self, variable: tf.Variable, gradient: tf.Tensor, rate: tf.Tensor) -> tf.Tensor:
        return gradient

    def _update(self, path: str, variable: Any, gradient: Any, rate: Any, t: tf.Tensor) -> None:
        decay = self.hparams.weight_decay if variable.shape.rank > 1 else 0.0
        weights = tf.convert_to_tensor(variable)
        size, slope = (tf.sqrt(tf.reduce_sum(tf.square(each))) for each in (weights, gradient))
        below = slope + size * (decay + self.hparams.optimizer_lars_offset)
        ratio = tf.math.divide_no_nan(self.hparams.optimizer_lars_trust * size, below)
        scaled = tf.where(size > 0, ratio, 1.0) * (gradient + decay * weights)
        super()._update(path, variable, scaled, rate, t)


class Adafactor(Optimizer):
    """Shazeer and Stern, 2018. A matrix keeps its second moment as row and column means."""

    _SQUARE_FLOOR = 1e-30
    _SCALE_FLOOR = 1e-3

    def _is_factored(self, rank: int) -> bool:
        return self.hparams.optimizer_adafactor_factored and rank > 1

    def _slot_dims(self, path: str, dims: Sequence[Dim]) -> dict[str, Sequence[Dim]]:
        slots = {"adafactor_m": dims} if self.hparams.optimizer_adafactor_beta1 else {}
        if not self._is_factored(len(dims)):
            return {**slots, "adafactor_v": dims}
        return {**slots, "adafactor_rows": dims[:-1], "adafactor_columns": [*dims[:-2], dims[-1]]}

    def _update(self, path: str, variable: Any, gradient: Any, rate: Any, t: tf.Tensor) -> None:
        shape = self.parameters[path].shape  # Means leave out the rows of zeros that a mesh adds.

        def average(name: str, value: tf.Tensor, decay: tf.Tensor | float) -> tf.Tensor:
            return self._average(path, f"adafactor_{name}", value, decay)

        def root_mean_square(x: tf.Tensor) -> tf.Tensor:
            return tf.sqrt(tf.reduce_sum(tf.square(x)) / math.prod(shape))

        decay = 1 - t**-self.hparams.optimizer_adafactor_memory_exponent
        square = tf.square(gradient) + self._SQUARE_FLOOR
        if self._is_factored(rank := len(shape)):
            rows = average("rows", tf.reduce_sum(square, rank - 1) / shape[-1], decay)
            columns = average("columns", tf.reduce_sum(square, rank - 2) / shape[-2], decay)
            row_factor = tf.math.rsqrt(rows) * tf.sqrt(
                tf.reduce_sum(rows, rank - 2, True) / shape[-2]
            )
            update = gradient * row_factor[..., None] * tf.math.rsqrt(columns)[..., None, :]
        else:
            update = gradient * tf.math.rsqrt(average("v", square, decay))
        if threshold := self.hparams.optimizer_adafactor_clipping_threshold:
            update /= tf.maximum(1.0, root_mean_square(update) / threshold)
        if self.hparams.optimizer_adafactor_multiply_by_parameter_scale:
            rate *= tf.maximum(root_mean_square(variable), self._SCALE_FLOOR)
        update *= rate
        if beta1 := self.hparams.optimizer_adafactor_beta1:
            update = average("m", update, beta1)
        variable.assign_sub(update, read_value=False)


_OPTIMIZERS: dict[str, type[Optimizer]] = {
    "adam": Adam,
    "adamw": AdamW,
    "adafactor": Adafactor,
    "momentum": Momentum,
    "lars": Lars,
    "muon": Muon,
    "rowadam": RowAdam,
}


def make_optimizer(
    hparams: HParams, parameters: Mapping[str, Parameter], placement: Placement = ONE_DEVICE
) -> Optimizer:
    """Reads `optimizer` in any case, with or without an underscore: `AdamW` is `adam_w`."""
    name = hparams.optimizer.lower().replace("_", "")
    return choose("optimizer", name, _OPTIMIZERS)(hparams, parameters, placement)
