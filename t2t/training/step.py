"""The traced training step: losses, gradients, accumulation, clipping and the update."""

import logging
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import tensorflow as tf

from t2t import runtime
from t2t.errors import UserError, choose, unknown_name
from t2t.features import Batch, batch_signature
from t2t.hparams import HParams
from t2t.layers.module import Context
from t2t.models.model import Model, checked_outputs, refuse_foreign_variables
from t2t.training.optimizers import make_optimizer

_log = logging.getLogger(__name__)

_INT, _FLOAT = tf.TensorSpec([], tf.int32), tf.TensorSpec([], tf.float32)


class StepResult(NamedTuple):
    loss: float
    gradient_norm: float  # Before clipping.
    tokens: float  # The count of the model's first loss.
    skipped: dict[str, int]  # Examples, by reason.


def compute_dtype(hparams: HParams) -> tf.DType:
    auto = tf.bfloat16 if runtime.bfloat16_is_faster() else tf.float32
    dtypes = {"auto": auto, "float32": tf.float32, "bfloat16": tf.bfloat16}
    return choose("precision", hparams.precision, dtypes)


class TrainStep:
    """Makes one update from `batches_per_step` batches. It is traced once, for any batch shape.

    Accumulated batches are weighted by the count of the model's first loss, so for that loss they
    give the gradient of one batch that holds them all.
    """

    def __init__(self, model: Model, seed: int = 0, xla: bool = False) -> None:
        self.model, self.xla, self._seed = model, xla, seed
        self.dtype = compute_dtype(model.hparams)
        self.batches_per_step = max(model.hparams.optimizer_multistep_accumulate_steps, 1)
        self._frozen = {model.parameters[path].variable.ref() for path in _frozen_paths(model)}
        trainable = {
            path: each
            for path, each in model.parameters.items()
            if each.variable.trainable and each.variable.ref() not in self._frozen
        }
        if not trainable:
            raise UserError("No variable is left to train. Check frozen_prefixes.")
        self.optimizer = make_optimizer(model.hparams, trainable)
        self.traces = 0
        self._reasons: list[str] = []

        def traced(function: Callable, *signature: object) -> Callable:
            step = tf.function(function, signature, autograph=False, jit_compile=xla)
            step.get_concrete_function()
            return step

        batch = batch_signature(model.features)
        if self.batches_per_step == 1:
            self._whole = traced(self._whole_step, batch, _INT, _FLOAT)
        else:
            self._sums: dict[str, tf.Variable] = {}
            self._add = traced(self._accumulate, batch, _INT, _INT)
            self._finish = traced(self._apply_sums, _FLOAT, _INT, _FLOAT)

    def __call__(self, batches: Sequence[Batch], step: int, rate: float) -> StepResult:
        if self.batches_per_step == 1:
            loss, norm, count, *skipped = self._whole(batches[0], step, rate).numpy().tolist()
        else:
            first = step * self.batches_per_step
            sums = sum(self._add(batch, step, first + i) for i, batch in enumerate(batches))
            total, count, *skipped = tf.convert_to_tensor(sums).numpy().tolist()
            loss, norm = total / (count or 1), float(self._finish(count, step, rate))
        return StepResult(
            loss, norm, count, dict(zip(self._reasons, map(int, skipped), strict=True))
        )

    def _whole_step(self, batch: Batch, step: tf.Tensor, rate: tf.Tensor) -> tf.Tensor:
        loss, counts, gradients = self._gradients(batch, step, step)
        return tf.stack([loss, self._apply(gradients, step, rate), *counts])

    def _accumulate(self, batch: Batch, step: tf.Tensor, batch_index: tf.Tensor) -> tf.Tensor:
        loss, (count, *skipped), gradients = self._gradients(batch, step, batch_index)
        for path, gradient in gradients.items():
            if path not in self._sums:
                with tf.init_scope():
                    self._sums[path] = tf.Variable(tf.zeros(gradient.shape), trainable=False)
            self._sums[path].assign_add(gradient * count, read_value=False)
        return tf.stack([loss * count, count, *skipped])

    def _apply_sums(self, count: tf.Tensor, step: tf.Tensor, rate: tf.Tensor) -> tf.Tensor:
        means = {path: tf.math.divide_no_nan(total, count) for path, total in self._sums.items()}
        for total in self._sums.values():
            total.assign(tf.zeros(total.shape), read_value=False)
        return self._apply(means, step, rate)

    def _gradients(
        self, batch: Batch, step: tf.Tensor, batch_index: tf.Tensor
    ) -> tuple[tf.Tensor, list[tf.Tensor], dict[str, tf.Tensor]]:
        """The loss; its count, followed by those of skipped examples; and the gradients."""
        self.traces += 1
        context = Context(True, self.dtype, step, self._seed, batch_index, static_shapes=self.xla)
        with tf.GradientTape() as tape:
            outputs = checked_outputs(self.model, batch, context)
            losses, self._reasons = list(outputs.losses.values()), list(outputs.skipped)
            loss = tf.add_n([tf.math.divide_no_nan(*each) for each in losses])
        refuse_foreign_variables(self.model, tape.watched_variables())
        variables = {path: each.variable for path, each in self.optimizer.parameters.items()}
        found = tape.gradient(loss, variables)
        gradients = {
            path: tf.ensure_shape(tf.convert_to_tensor(found[path]), variable.shape)
            for path, variable in variables.items()
            if found[path] is not None
        }
        if not gradients:
            raise UserError(f"The loss of {type(self.model).__name__} depends on no variable.")
        if idle := [path for path in variables if path not in gradients]:
            _log.warning("The loss does not depend on these variables: %s", ", ".join(idle))
        # The backward pass may still be reading a variable, until the gradients are there.
        with tf.control_dependencies(list(gradients.values())):
            for variable, value in context.notes.updates:
                if variable.ref() not in self._frozen:
                    variable.assign(value, read_value=False)
        return loss, [losses[0].count, *outputs.skipped.values()], gradients

    def _apply(
        self, gradients: Mapping[str, tf.Tensor], step: tf.Tensor, rate: tf.Tensor
    ) -> tf.Tensor:
        norm = tf.sqrt(2 * tf.add_n([tf.nn.l2_loss(each) for each in gradients.values()]))
        if limit := self.model.hparams.clip_grad_norm:
            scale = limit / tf.maximum(norm, limit)
            gradients = {path: gradient * scale for path, gradient in gradients.items()}
        self.optimizer.apply(gradients, rate, step)
        return norm


def _frozen_paths(model: Model) -> set[str]:
    """What `frozen_prefixes` names. A prefix matches whole parts of a path."""
    frozen = set()
    for prefix in model.hparams.frozen_prefixes:
        start = prefix.strip("/") + "/"
        if not (matches := {path for path in model.parameters if f"{path}/".startswith(start)}):
            splits = [path.split("/") for path in model.parameters]
            known = {"/".join(parts[: i + 1]) for parts in splits for i in range(len(parts))}
            raise unknown_name("path in frozen_prefixes", prefix, known, "--dry_run lists all.")
        frozen |= matches
    return frozen
