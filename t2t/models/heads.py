"""What an encoder's output is trained to say, chosen by the targets."""

import tensorflow as tf

from t2t.dims import Dim
from t2t.errors import UserError
from t2t.features import Padded
from t2t.layers.embedding import Embedding
from t2t.layers.losses import CrossEntropy, Sum, cross_entropy
from t2t.layers.module import Context
from t2t.layers.tokens import Tokens
from t2t.models.model import Model, Outputs


class ClassHead(Embedding):
    """One class for each example, from a vector of [batch, width]."""

    def log_probs(self, x: tf.Tensor) -> tf.Tensor:
        return tf.nn.log_softmax(self.logits(x))

    def outputs(self, x: tf.Tensor, targets: Padded, smoothing: float) -> Outputs:
        losses = cross_entropy(x, self, targets.zero_padded[:, 0], smoothing)
        return class_outputs(self.logits(x), losses, targets)


class TagHead(Embedding):
    """One class for each position of [batch, time, width]."""

    def log_probs(self, x: Padded) -> tf.Tensor:
        rows = tf.nn.log_softmax(self.logits(tf.reshape(x.values, [-1, self.hidden.size])))
        return tf.reshape(rows, [*tf.unstack(tf.shape(x.values))[:2], rows.shape[1]])

    def outputs(self, x: Padded, targets: Padded, smoothing: float, context: Context) -> Outputs:
        tokens = Tokens(x.values, x.mask, context.static_shapes)
        labels = tokens.select(targets.zero_padded)
        losses = cross_entropy(tokens.tensor, self, labels, smoothing)
        return token_outputs(tokens, self.logits(tokens.tensor), labels, losses, x.mask)


def token_outputs(
    x: Tokens, logits: tf.Tensor, labels: tf.Tensor, losses: CrossEntropy, mask: tf.Tensor
) -> Outputs:
    """A traced training step does not ask for the metrics, so it does not compute `logits`."""
    counts = tf.reduce_sum(tf.cast(mask, tf.float32), 1)
    tokens, is_example = tf.reduce_sum(counts), tf.cast(counts > 0, tf.float32)
    errors = tf.reduce_sum(x.restore(tf.cast(tf.argmax(logits, 1) != labels, tf.float32)), 1)
    all_right = is_example * tf.cast(errors == 0, tf.float32)
    return Outputs(
        {"cross_entropy": Sum(tf.reduce_sum(x.restore(losses.smoothed)), tokens)},
        {
            "log_perplexity": Sum(tf.reduce_sum(x.restore(losses.exact)), tokens),
            "accuracy": Sum(tokens - tf.reduce_sum(errors), tokens),
            "accuracy_per_sequence": Sum(tf.reduce_sum(all_right), tf.reduce_sum(is_example)),
        },
    )


def class_outputs(logits: tf.Tensor, losses: CrossEntropy, targets: Padded) -> Outputs:
    is_example = tf.cast(targets.lengths > 0, tf.float32)
    is_right = tf.cast(tf.argmax(logits, 1) == targets.zero_padded[:, 0], tf.float32)
    exact, smoothed, accuracy = (
        Sum(tf.reduce_sum(each * is_example), tf.reduce_sum(is_example))
        for each in (*losses, is_right)
    )
    metrics = {"log_perplexity": exact, "accuracy": accuracy, "accuracy_per_sequence": accuracy}
    return Outputs({"cross_entropy": smoothed}, metrics)


def make_head(model: Model, name: str, width: Dim, bias: bool = False) -> ClassHead:
    vocab = model.vocab_dim("targets")
    if "inputs" not in model.features or model.features["targets"].dims[0].size != 1:
        raise UserError(
            f"{type(model).__name__} needs inputs, and one class label as the target. For "
            "sequences, use a model with a decoder."
        )
    return ClassHead(model, name, vocab, width, bias=bias)


def head_for_text(model: Model, name: str, width: Dim) -> ClassHead | TagHead | None:
    """A sequence of labels is tags. A model with no targets has no head."""
    if "targets" not in model.features:
        return None
    if model.features["targets"].is_sequence and model.vocabulary_of("targets").eos_id is None:
        return TagHead(
            model, name, model.vocab_dim("targets"), width, bias=model.hparams.logits_bias
        )
    return make_head(model, name, width, model.hparams.logits_bias)
