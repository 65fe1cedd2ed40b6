"""What an encoder's output is trained to say, chosen by the targets."""

from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from t2t.backend.plain import one_hot
from t2t.dims import Dim
from t2t.errors import UserError
from t2t.features import SCORED, WITHIN_WORD, Batch, Padded
from t2t.layers.embedding import Embedding
from t2t.layers.losses import CrossEntropy, Sum, cross_entropy
from t2t.layers.module import Context
from t2t.layers.tokens import Tokens
from t2t.models import class_weights
from t2t.models.model import Model, Outputs

# One for each class. With none, all count alike.
Weights = Sequence[float]


class Head(Embedding):
    """A table with a row for each label."""

    def __init__(self, model: Model, name: str, width: Dim, bias: bool) -> None:
        super().__init__(model, name, model.vocab_dim("targets"), width, bias=bias)
        self._labels: Any = (targets := model.features["targets"]).vocabulary
        is_weighed = targets.task != "regression"
        self._weights = class_weights.of(model.hparams.class_weights, targets) if is_weighed else ()


class ClassHead(Head):
    """One class for each example, from a vector of [batch, width]."""

    def log_probs(self, x: tf.Tensor) -> tf.Tensor:
        return tf.nn.log_softmax(self.logits(x))

    def outputs(self, x: tf.Tensor, targets: Padded, smoothing: float) -> Outputs:
        losses = cross_entropy(x, self, targets.zero_padded[:, 0], smoothing)
        return class_outputs(self.logits(x), losses, targets, self._weights)


class LabelSetHead(Head):
    """A yes or a no for each label. A label's weight multiplies the loss where it is true."""

    def estimate(self, x: tf.Tensor) -> tf.Tensor:
        return tf.sigmoid(self.logits(x)[:, : self.size])

    def outputs(self, x: tf.Tensor, targets: Padded, smoothing: float) -> Outputs:
        logits, true = self.logits(x)[:, : self.size], tf.cast(targets.values, tf.float32)
        weights = tf.constant(self._weights or 1.0)
        losses = weights * true * tf.nn.softplus(-logits) + (1 - true) * tf.nn.softplus(logits)
        wrong = tf.reduce_sum(tf.abs(tf.cast(logits >= 0, tf.float32) - true), 1)
        loss, accuracy = _means(targets, tf.reduce_mean(losses, 1), tf.cast(wrong == 0, tf.float32))
        return Outputs({"cross_entropy": loss}, {"accuracy": accuracy})


class NumberHead(Head):
    """A number, in deviations from the mean. The metric `mse` is in the data's own units."""

    def estimate(self, x: tf.Tensor) -> tf.Tensor:
        return self.logits(x)[:, :1]

    def outputs(self, x: tf.Tensor, targets: Padded, smoothing: float) -> Outputs:
        [loss] = _means(targets, tf.square(self.estimate(x) - targets.zero_padded)[:, 0])
        mse = Sum(loss.total * self._labels.deviation**2, loss.count)
        return Outputs({"squared_error": loss}, {"mse": mse})


class TagHead(Head):
    """One class for each position of [batch, time, width]."""

    def log_probs(self, x: Padded) -> tf.Tensor:
        rows = tf.nn.log_softmax(self.logits(tf.reshape(x.values, [-1, self.hidden.size])))
        return tf.reshape(rows, [*tf.unstack(tf.shape(x.values))[:2], rows.shape[1]])

    def outputs(self, x: Padded, batch: Batch, smoothing: float, context: Context) -> Outputs:
        return position_outputs(self, x, batch, smoothing, context, self._weights)


def position_outputs(
    table: Embedding,
    x: Padded,
    batch: Batch,
    smoothing: float,
    context: Context,
    weights: Weights = (),
) -> Outputs:
    """For a target at each position of the inputs. A word counts once in the metrics."""
    marks = batch[SCORED].values if SCORED in batch else tf.ones_like(batch["targets"].values)
    mask = x.mask & (marks > 0)
    tokens = Tokens(x.values, mask, context.static_shapes)
    labels = tokens.select(batch["targets"].zero_padded)
    losses = cross_entropy(tokens.tensor, table, labels, smoothing)
    counted = tf.cast(mask & (marks != WITHIN_WORD), tf.float32)
    shares = tokens.restore(_weights_of(labels, weights))
    total = tf.reduce_sum(shares * tokens.restore(losses.smoothed))
    is_wrong = tf.cast(tf.argmax(table.logits(tokens.tensor), 1) != labels, tf.float32)
    exact, errors = (counted * tokens.restore(each) for each in (losses.exact, is_wrong))
    loss = Sum(total, tf.reduce_sum(shares))
    return Outputs({"cross_entropy": loss}, _token_metrics(exact, errors, counted))


def token_outputs(
    x: Tokens, logits: tf.Tensor, labels: tf.Tensor, losses: CrossEntropy, mask: tf.Tensor
) -> Outputs:
    """A traced training step does not ask for the metrics, so it does not compute `logits`."""
    counted = tf.cast(mask, tf.float32)
    errors = x.restore(tf.cast(tf.argmax(logits, 1) != labels, tf.float32))
    loss = Sum(tf.reduce_sum(x.restore(losses.smoothed)), tf.reduce_sum(counted))
    return Outputs(
        {"cross_entropy": loss}, _token_metrics(x.restore(losses.exact), errors, counted)
    )


def _token_metrics(exact: tf.Tensor, errors: tf.Tensor, counted: tf.Tensor) -> dict[str, Sum]:
    """Each is [batch, time], and 0 where a token does not count."""
    counts, errors = tf.reduce_sum(counted, 1), tf.reduce_sum(errors, 1)
    tokens, is_example = tf.reduce_sum(counts), tf.cast(counts > 0, tf.float32)
    all_right = is_example * tf.cast(errors == 0, tf.float32)
    return {
        "log_perplexity": Sum(tf.reduce_sum(exact), tokens),
        "accuracy": Sum(tokens - tf.reduce_sum(errors), tokens),
        "accuracy_per_sequence": Sum(tf.reduce_sum(all_right), tf.reduce_sum(is_example)),
    }


def class_outputs(
    logits: tf.Tensor, losses: CrossEntropy, targets: Padded, weights: Weights = ()
) -> Outputs:
    """With weights, the loss is a weighted mean."""
    labels = targets.zero_padded[:, 0]
    is_right = tf.cast(tf.argmax(logits, 1) == labels, tf.float32)
    exact, loss, accuracy = _means(targets, *losses, is_right)
    if weights:
        shares = _weights_of(labels, weights)
        loss = Sum(*(each.total for each in _means(targets, shares * losses.smoothed, shares)))
    metrics = {"log_perplexity": exact, "accuracy": accuracy, "accuracy_per_sequence": accuracy}
    return Outputs({"cross_entropy": loss}, metrics)


def _means(targets: Padded, *values: tf.Tensor) -> list[Sum]:
    is_example = tf.cast(targets.lengths > 0, tf.float32)
    return [Sum(tf.reduce_sum(each * is_example), tf.reduce_sum(is_example)) for each in values]


def _weights_of(labels: tf.Tensor, weights: Weights) -> tf.Tensor:
    if not weights:
        return tf.ones_like(labels, tf.float32)
    return tf.reduce_sum(one_hot(labels, len(weights), tf.float32) * tf.constant(weights), 1)


def make_head(model: Model, name: str, width: Dim, bias: bool = False) -> ClassHead:
    model.vocabulary_of("targets")
    if "inputs" not in model.features or model.features["targets"].dims[0].size != 1:
        raise UserError(
            f"{type(model).__name__} needs inputs, and one class label as the target. For "
            "sequences, use a model with a decoder."
        )
    return ClassHead(model, name, width, bias)


def head_for_text(model: Model, name: str, width: Dim) -> Any:
    """A model with no targets has none."""
    if "targets" not in model.features:
        return None
    kinds = {"multi": LabelSetHead, "regression": NumberHead, "tags": TagHead}
    make = kinds.get(model.features["targets"].task, make_head)
    return make(model, name, width, model.hparams.logits_bias)
