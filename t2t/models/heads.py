"""What an encoder's pooled output is trained to say, chosen by the targets."""

import tensorflow as tf

from t2t.dims import Dim
from t2t.errors import UserError
from t2t.features import Padded
from t2t.layers.embedding import Embedding
from t2t.layers.losses import CrossEntropy, Sum, cross_entropy
from t2t.models.model import Model, Outputs


class ClassHead(Embedding):
    """One class for each example, from a vector of [batch, width]."""

    def log_probs(self, x: tf.Tensor) -> tf.Tensor:
        return tf.nn.log_softmax(self.logits(x))

    def outputs(self, x: tf.Tensor, targets: Padded, smoothing: float) -> Outputs:
        losses = cross_entropy(x, self, targets.zero_padded[:, 0], smoothing)
        return class_outputs(self.logits(x), losses, targets)


def class_outputs(logits: tf.Tensor, losses: CrossEntropy, targets: Padded) -> Outputs:
    is_example = tf.cast(targets.lengths > 0, tf.float32)
    is_right = tf.cast(tf.argmax(logits, 1) == targets.zero_padded[:, 0], tf.float32)
    exact, smoothed, accuracy = (
        Sum(tf.reduce_sum(each * is_example), tf.reduce_sum(is_example))
        for each in (*losses, is_right)
    )
    metrics = {"log_perplexity": exact, "accuracy": accuracy, "accuracy_per_sequence": accuracy}
    return Outputs({"cross_entropy": smoothed}, metrics)


def make_head(model: Model, name: str, width: Dim) -> ClassHead:
    vocab = model.vocab_dim("targets")
    if "inputs" not in model.features or model.features["targets"].dims[0].size != 1:
        raise UserError(
            f"{type(model).__name__} needs inputs, and one class label as the target. For "
            "sequences, use a model with a decoder."
        )
    return ClassHead(model, name, vocab, width)
