"""The transducer loss (Graves, 2012). The blank is class 0."""

import functools
from collections.abc import Callable
from typing import Any

import tensorflow as tf

from t2t.ops.compiling import outside_xla
from t2t.ops.libraries import checked_lengths, floats, integers, kernels, require

# The most values of the joint network that exist at once, unless one frame of a batch has more.
_PIECE = 2**19


def transducer_loss(logits: Any, labels: Any, logit_lengths: Any, label_lengths: Any) -> tf.Tensor:
    """Returns the negative log-likelihood of each sequence's labels, as float32 [B].

    Args:
        logits: [B, T, U + 1, C], not normalised: at each frame, after each number of labels.
        labels: Padded [B, U], from 1 to C - 1.
        logit_lengths: [B]. With no frames, the loss of any labels is infinite.
        label_lengths: [B]
    """
    logits = floats("logits", logits)
    require(tf.rank(logits) == 4, "logits must have rank 4, but has rank", tf.rank(logits))
    following = _following(labels, label_lengths, tf.shape(logits)[2], tf.shape(logits)[3])

    @tf.custom_gradient
    def loss_of(logits: tf.Tensor) -> tuple[tf.Tensor, Callable]:
        steps, partitions = kernels("transducer").t2t_transducer_steps(logits, following)
        loss, shares = lattice(steps, logit_lengths, label_lengths)
        slopes = functools.partial(kernels("transducer").t2t_transducer_slopes, logits, following)
        return loss, lambda upstream: slopes(partitions, upstream[:, None, None, None] * shares)

    return loss_of(logits)


def transducer_joint_loss(
    frames: Any,
    predictions: Any,
    kernel: Any,
    bias: Any,
    labels: Any,
    frame_lengths: Any,
    label_lengths: Any,
) -> tf.Tensor:
    """The same for the logits `tanh(frame + prediction) @ kernel + bias`, which it never holds.

    It computes them a few frames at a time, and again for the gradient.

    Args:
        frames: [B, T, H]
        predictions: [B, U + 1, H], after each number of labels.
        kernel: [H, C]
        bias: [C]
        labels: Padded [B, U], from 1 to C - 1.
        frame_lengths: [B]
        label_lengths: [B]
    """

    @tf.custom_gradient
    def loss_of(*parts: tf.Tensor) -> tuple[tf.Tensor, Callable]:
        joint = Joint(*parts, labels=labels, label_lengths=label_lengths)
        loss, shares = lattice(joint.steps(), frame_lengths, label_lengths)
        return loss, lambda upstream: joint.gradients(upstream[:, None, None, None] * shares)

    return loss_of(
        _without_padding(floats("frames", frames), "frame_lengths", frame_lengths, 0),
        _without_padding(floats("predictions", predictions), "label_lengths", label_lengths, 1),
        floats("kernel", kernel),
        floats("bias", bias),
    )


def lattice(
    steps: tf.Tensor, frame_lengths: Any, label_lengths: Any
) -> tuple[tf.Tensor, tf.Tensor]:
    """The loss, and minus the share of the paths that takes each step."""
    lengths = integers("logit_lengths", frame_lengths), integers("label_lengths", label_lengths)
    loss, shares = kernels("transducer").t2t_transducer_lattice(steps, *lengths)
    return loss, shares


class Joint:
    """The joint network over a batch, in pieces along time."""

    def __init__(self, *parts: tf.Tensor, labels: Any, label_lengths: Any) -> None:
        self._frames, self._predictions, self._kernel, self._bias = self._parts = parts
        batch, width, hidden = tf.unstack(tf.shape(self._predictions), 3)
        self._following = _following(labels, label_lengths, width, tf.size(self._bias))
        self._kernels, cells = kernels("transducer"), tf.maximum(batch * width, 1)
        self._size = tf.maximum(_PIECE // cells // tf.maximum(hidden, tf.size(self._bias)), 1)
        self._count = tf.maximum(-(-tf.shape(self._frames)[1] // self._size), 1)

    def _of(self, x: tf.Tensor, index: tf.Tensor) -> tf.Tensor:
        return x[:, index * self._size : (index + 1) * self._size]

    def _piece(self, index: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        hidden = tf.tanh(self._of(self._frames, index)[:, :, None] + self._predictions[:, None])
        logits = tf.nn.bias_add(tf.matmul(_rows(hidden), self._kernel), self._bias)
        shape = tf.concat([tf.shape(hidden)[:3], tf.shape(self._bias)], 0)
        return hidden, tf.reshape(logits, shape)

    def _over_pieces(self, function: Callable, sums: list[tf.Tensor]) -> list[tf.Tensor]:
        """The function gives a part of the first result, and a term for each of the others."""

        def turn(index: tf.Tensor, pieces: tf.TensorArray, sums: list[tf.Tensor]) -> Any:
            own, *terms = function(index)
            order = [1, 0, *range(2, own.shape.rank)]
            sums = [tf.ensure_shape(a + b, a.shape) for a, b in zip(sums, terms, strict=True)]
            return index + 1, pieces.write(index, tf.transpose(own, order)), sums

        with outside_xla():  # Its turns call our kernels.
            first = 0, tf.TensorArray(tf.float32, self._count, infer_shape=False), sums
            _, pieces, sums = tf.while_loop(
                lambda index, *_: index < self._count, turn, first, parallel_iterations=1
            )
            return [pieces.concat(), *sums]

    def steps(self) -> tf.Tensor:
        """[B, T, U + 1, 2]: the log-probabilities of the blank and of the next label."""

        def of_piece(index: tf.Tensor) -> list[tf.Tensor]:
            found = self._kernels.t2t_transducer_steps(self._piece(index)[1], self._following)
            return [tf.concat([found.steps, found.partitions[..., None]], 3)]

        both = tf.transpose(self._over_pieces(of_piece, [])[0], [1, 0, 2, 3])
        self._partitions = both[..., 2]
        return both[..., :2]

    def gradients(self, of_steps: tf.Tensor) -> list[tf.Tensor]:
        """After `steps`."""

        def of_piece(index: tf.Tensor) -> list[tf.Tensor]:
            hidden, logits = self._piece(index)
            own = (self._of(each, index) for each in (self._partitions, of_steps))
            of_logits = _rows(self._kernels.t2t_transducer_slopes(logits, self._following, *own))
            of_hidden = tf.reshape(
                tf.matmul(of_logits, self._kernel, False, True), tf.shape(hidden)
            )
            of_sum = tf.raw_ops.TanhGrad(y=hidden, dy=of_hidden)
            of_kernel, of_bias = (
                tf.matmul(_rows(hidden), of_logits, True),
                tf.reduce_sum(of_logits, 0),
            )
            return [tf.reduce_sum(of_sum, 2), tf.reduce_sum(of_sum, 1), of_kernel, of_bias]

        first, *rest = self._over_pieces(of_piece, [tf.zeros_like(x) for x in self._parts[1:]])
        return [tf.ensure_shape(tf.transpose(first, [1, 0, 2]), self._frames.shape), *rest]


def _rows(x: tf.Tensor) -> tf.Tensor:
    return tf.reshape(x, [-1, tf.shape(x)[-1]])


def _without_padding(x: tf.Tensor, name: str, lengths: Any, more: int) -> tf.Tensor:
    lengths = checked_lengths(name, lengths, x[:, more:]) + more
    return tf.where(tf.sequence_mask(lengths, tf.shape(x)[1])[..., None], x, 0.0)


def _following(labels: Any, lengths: Any, width: tf.Tensor, classes: tf.Tensor) -> tf.Tensor:
    """[B, U + 1]: the label that leaves each column. Past the last it is 0."""
    labels = integers("labels", labels)
    count = tf.shape(labels)[1]
    require(count + 1 == width, "There must be one more prediction than labels, which are", count)
    is_real = tf.sequence_mask(checked_lengths("label_lengths", lengths, labels), count)
    is_known = (labels > 0) & (labels < tf.cast(classes, tf.int64))
    require(is_known | ~is_real, "Labels must be from 1 to", classes - 1)
    return tf.pad(tf.where(is_real, tf.cast(labels, tf.int32), 0), [[0, 0], [0, 1]])
