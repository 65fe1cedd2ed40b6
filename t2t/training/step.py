"""The traced training step: losses, gradients, accumulation, clipping and the update."""

import contextlib
import itertools
import logging
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import tensorflow as tf

from t2t import graph_cache, runtime
from t2t.backend import packing, primitives
from t2t.distribute.placement import Parameter
from t2t.errors import UserError, choose, unknown_name
from t2t.features import Batch, batch_signature
from t2t.hparams import HParams
from t2t.layers.module import Context
from t2t.models.model import Model, checked_outputs, refuse_foreign_variables
from t2t.ops import fused
from t2t.ops.libraries import named_failures
from t2t.training.optimizers import make_optimizer

_log = logging.getLogger(__name__)

BUCKET = 2**23  # About so many values, or 32 MB, are summed over replicas in one message.
_INT, _FLOAT = tf.TensorSpec([], tf.int32), tf.TensorSpec([], tf.float32)


class StepResult(NamedTuple):
    loss: float
    gradient_norm: float  # Before clipping.
    tokens: float  # The count of the model's first loss.
    skipped: dict[str, int]  # Examples, by reason.


class _Pass(NamedTuple):
    """What one global batch gives."""

    loss: tf.Tensor
    counts: list[tf.Tensor]  # That of the first loss, then those of skipped examples.
    gradients: dict[str, tf.Tensor]
    updates: list[tuple[tf.Variable, tf.Tensor]]  # For a trainable variable, the change.


def precision_of(hparams: HParams, has_kernels: bool = False) -> str:
    """With `auto`, the fastest on this machine. Without our kernels, int16 is float32."""
    int16 = "int16" if has_kernels else "float32"
    auto = int16 if runtime.int16_is_faster() else "float32"
    if runtime.bfloat16_is_faster():
        auto = "bfloat16"
    names = {"auto": auto, "float32": "float32", "bfloat16": "bfloat16", "int16": int16}
    return choose("precision", hparams.precision, names)


def compute_dtype(hparams: HParams) -> tf.DType:
    """That of activations."""
    return tf.as_dtype(precision_of(hparams))


class TrainStep:
    """Makes one update from `batches_per_step` batches. It is traced once, for any batch shape.

    Accumulated batches are weighted by the count of the model's first loss, so for that loss they
    give the gradient of one batch that holds them all. Replicas add up totals and counts before
    they divide, so they give the gradient of the whole batch too.
    """

    def __init__(self, model: Model, seed: int = 0, xla: bool = False, start: int = 0) -> None:
        """The optimizer counts its updates from the step after `start`, when its slots were new."""
        self.model, self.xla, self._seed, self._start = model, xla, seed, start
        self.placement = placement = model.inventory.placement
        has_kernels = fused.may_serve() and not (xla or placement.is_mesh)
        self.precision = precision_of(model.hparams, has_kernels)
        self.dtype = compute_dtype(model.hparams)
        self.batches_per_step = max(model.hparams.optimizer_multistep_accumulate_steps, 1)
        self._frozen = {model.parameters[path].variable.ref() for path in frozen_paths(model)}
        if model.inventory.lora:  # Its checkpoints would not hold a statistic that changed.
            self._frozen |= {
                x.variable.ref() for x in model.parameters.values() if not x.variable.trainable
            }
        trainable = {
            path: each
            for path, each in model.parameters.items()
            if each.variable.trainable and each.variable.ref() not in self._frozen
        }
        if not trainable:
            raise UserError("No variable is left to train. Check frozen_prefixes.")
        self.optimizer = make_optimizer(model.hparams, trainable, placement)
        self.sums: dict[str, Parameter] = {}
        self.traces = 0
        self._reasons: list[str] = []
        self._used: list[str] = []
        self._lengths_seen: dict[Any, Any] = {}

        batch = batch_signature(model.features)
        if self.batches_per_step == 1:
            self._whole = placement.compile(self.whole_step, (batch, _INT, _FLOAT), xla)
        else:
            self.sums = {k: placement.zeros(f"{k}/sum", x.dims) for k, x in trainable.items()}
            self._add = placement.compile(self._accumulate, (batch, _INT, _INT), xla)
            self._finish = placement.compile(self._apply_sums, (_FLOAT, _INT, _FLOAT), xla)

    def __call__(self, batches: Sequence[Batch], step: int, rate: float) -> StepResult:
        return self.results([self.start(batches, step, rate)])[0]

    @named_failures()
    @graph_cache.mended()
    def start(self, batches: Sequence[Batch], step: int, rate: float) -> tf.Tensor:
        """Hands a step to the device, and does not wait for it. `results` reads what it returns."""
        if self.batches_per_step == 1:
            return self._whole(batches[0], step, rate)
        first = step * self.batches_per_step
        sums = tf.add_n([self._add(batch, step, first + i) for i, batch in enumerate(batches)])
        loss, norm = tf.math.divide_no_nan(sums[0], sums[1]), self._finish(sums[1], step, rate)
        return tf.concat([[loss, norm], sums[1:]], 0)

    def results(self, started: list[tf.Tensor]) -> list[StepResult]:
        """Waits for the device, once."""
        rows = tf.stack(started).numpy().tolist()
        return [
            StepResult(loss, norm, count, dict(zip(self._reasons, map(int, skipped), strict=True)))
            for loss, norm, count, *skipped in rows
        ]

    def may_compile(self, batches: Sequence[Batch]) -> bool:
        """Whether the step may have to be compiled for these. It remembers them.

        DTensor takes a few lengths for a constant, and compiles again when they first change.
        """
        by_shape, before = self.placement.is_mesh or self.xla, dict(self._lengths_seen)
        for batch in batches:
            shapes = by_shape and tuple(tuple(x.values.shape) for x in batch.values())
            for name, x in batch.items():
                lengths = x.lengths.numpy().tolist() if self.placement.is_mesh else None
                if self._lengths_seen.setdefault((shapes, name), lengths) != lengths:
                    self._lengths_seen[shapes, name] = None
        return self._lengths_seen != before

    def whole_step(self, batch: Batch, step: tf.Tensor, rate: tf.Tensor) -> tf.Tensor:
        """What is traced where there is no accumulation."""
        found = self._pass(batch, step, step)
        norm = self._apply(found.gradients, step, rate)
        self._update_statistics(found)
        return tf.stack([found.loss, norm, *found.counts])

    def _accumulate(self, batch: Batch, step: tf.Tensor, batch_index: tf.Tensor) -> tf.Tensor:
        found = self._pass(batch, step, batch_index)
        for path, gradient in found.gradients.items():
            self.sums[path].variable.assign_add(gradient * found.counts[0], read_value=False)
        self._update_statistics(found)
        return tf.stack([found.loss * found.counts[0], *found.counts])

    def _apply_sums(self, count: tf.Tensor, step: tf.Tensor, rate: tf.Tensor) -> tf.Tensor:
        means = {}
        for path in self._used:
            total = self.sums[path].variable
            means[path] = tf.math.divide_no_nan(total, count)
            total.assign(tf.zeros_like(means[path]), read_value=False)
        return self._apply(means, step, rate)

    def _pass(self, batch: Batch, step: tf.Tensor, batch_index: tf.Tensor) -> _Pass:
        self.traces += 1
        is_static = self.xla or self.placement.is_mesh
        context = Context(
            True, self.dtype, step, self._seed, batch_index, is_static, self.placement
        )
        with self._in_precision(), tf.GradientTape() as tape:
            outputs = checked_outputs(self.model, batch, context)
            losses, self._reasons = list(outputs.losses.values()), list(outputs.skipped)
            counts = self._totals([*(each.count for each in losses), *outputs.skipped.values()])
            loss = tf.add_n(
                [tf.math.divide_no_nan(x.total, n) for x, n in zip(losses, counts, strict=False)]
            )
        refuse_foreign_variables(self.model, tape.watched_variables())
        variables = {path: each.variable for path, each in self.optimizer.parameters.items()}
        with self._in_precision():  # Some blocks may run again.
            found = tape.gradient(loss, variables)
        self._used = [path for path in variables if found[path] is not None]
        if not self._used:
            raise UserError(f"The loss of {type(self.model).__name__} depends on no variable.")
        if self.traces == 1 and (idle := [path for path in variables if found[path] is None]):
            _log.warning("The loss does not depend on these variables: %s", ", ".join(idle))
        dense = (self._dense(path, found[path]) for path in self._used)
        loss, *gradients = self._totals([loss, *dense])
        updates = [
            (variable, value - variable if variable.trainable else value)
            for variable, value in context.notes.updates
            if variable.ref() not in self._frozen
        ]
        counts = [counts[0], *counts[len(losses) :]]
        return _Pass(loss, counts, dict(zip(self._used, gradients, strict=True)), updates)

    def _in_precision(self) -> contextlib.AbstractContextManager[None]:
        return packing.in_int16(self.precision == "int16")

    def _dense(self, path: str, gradient: tf.Tensor) -> tf.Tensor:
        parameter = self.optimizer.parameters[path]
        gradient = tf.convert_to_tensor(gradient)
        gradient.set_shape(parameter.variable.shape)
        return primitives.place(gradient, parameter.dims)

    def _totals(self, tensors: list[tf.Tensor]) -> list[tf.Tensor]:
        """Sums over replicas, with no gradient. A bucket can leave as soon as it is full."""
        if self.placement.replicas == 1:
            return tensors
        ends, sums = itertools.accumulate(x.shape.num_elements() for x in tensors), []
        for _, pairs in itertools.groupby(
            zip(ends, tensors, strict=True), lambda x: x[0] // BUCKET
        ):
            bucket = [x for _, x in pairs]
            flat = tf.stop_gradient(tf.concat([tf.reshape(each, [-1]) for each in bucket], 0))
            sums += tf.split(self.placement.total(flat), [x.shape.num_elements() for x in bucket])
        return [tf.reshape(each, x.shape) for each, x in zip(sums, tensors, strict=True)]

    def _update_statistics(self, found: _Pass) -> None:
        # The backward pass may still be reading a variable, until the gradients are there.
        with tf.control_dependencies(list(found.gradients.values())):
            for variable, value in found.updates:
                assign = variable.assign_add if variable.trainable else variable.assign
                assign(value, read_value=False)

    def _apply(
        self, gradients: Mapping[str, tf.Tensor], step: tf.Tensor, rate: tf.Tensor
    ) -> tf.Tensor:
        norm = primitives.global_norm(list(gradients.values()))
        limit = self.model.hparams.clip_grad_norm
        scale = limit / tf.maximum(norm, limit) if limit else None
        with self._in_precision():
            self.optimizer.apply(gradients, rate, step - self._start, scale)
        return norm


def frozen_paths(model: Model) -> set[str]:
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
