"""Connectionist temporal classification: the loss, and greedy and prefix beam decoding."""

from typing import Any, NamedTuple

import tensorflow as tf

from t2t.errors import choose
from t2t.ops.libraries import checked_lengths, floats, integers, kernels, require


class CtcBeams(NamedTuple):
    labels: tf.Tensor  # [B, beam, T], int64
    lengths: tf.Tensor  # [B, beam]
    scores: tf.Tensor  # [B, beam]: the log-probability of the paths that the search kept.


def ctc_loss(
    logits: Any,
    labels: Any,
    logit_lengths: Any,
    label_lengths: Any,
    blank: int = 0,
    label_loop: bool = True,
    infeasible: str = "error",
) -> tf.Tensor:
    """Returns the negative log-likelihood of each sequence's labels, as float32 [B].

    Args:
        logits: [B, T, C], not normalised.
        labels: Padded [B, U], or one flat vector of all sequences.
        logit_lengths: [B]
        label_lengths: [B]
        blank: Its class. A negative one counts from the end.
        label_loop: If false, a label takes exactly one frame.
        infeasible: With too few frames for the labels, "error" raises, and "skip" gives a loss and
            a gradient of 0.
    """
    arguments = logits, labels, logit_lengths, label_lengths, blank, label_loop, infeasible
    return ctc_loss_and_skipped(*arguments)[0]


def ctc_loss_and_skipped(
    logits: Any,
    labels: Any,
    logit_lengths: Any,
    label_lengths: Any,
    blank: int = 0,
    label_loop: bool = True,
    infeasible: str = "skip",
) -> tuple[tf.Tensor, tf.Tensor]:
    """Like `ctc_loss`, and also returns which sequences were skipped, as bool [B].

    Args:
        logits: [B, T, C], not normalised.
        labels: Padded [B, U], or one flat vector of all sequences.
        logit_lengths: [B]
        label_lengths: [B]
        blank: Its class. A negative one counts from the end.
        label_loop: If false, a label takes exactly one frame.
        infeasible: As for `ctc_loss`.
    """
    loss, _, skipped = kernels("ctc").t2t_ctc_loss(
        floats("logits", logits),
        integers("labels", labels),
        integers("logit_lengths", logit_lengths),
        integers("label_lengths", label_lengths),
        blank=blank,
        label_loop=label_loop,
        skip_infeasible=choose("value of infeasible", infeasible, {"error": False, "skip": True}),
    )
    return loss, skipped


@tf.RegisterGradient("T2tCtcLoss")
def _ctc_loss_gradient(op: tf.Operation, upstream: tf.Tensor, *_: Any) -> list[Any]:
    # The kernel's gradient has none of its own, and a silent zero would be wrong.
    gradient = tf.raw_ops.PreventGradient(
        input=op.outputs[1], message="ctc_loss has no second derivative"
    )
    return [upstream[:, None, None] * gradient, None, None, None]


def ctc_greedy_decode(
    logits: Any, logit_lengths: Any, blank: int = 0, label_loop: bool = True
) -> tuple[tf.Tensor, tf.Tensor]:
    """Collapses the likeliest class of each frame. Returns labels [B, T] and their lengths.

    Args:
        logits: [B, T, C], not normalised.
        logit_lengths: [B]
        blank: Its class. A negative one counts from the end.
        label_loop: If false, a label takes exactly one frame.
    """
    logits = floats("logits", logits)
    lengths = checked_lengths("logit_lengths", logit_lengths, logits)
    _, time, classes = tf.unstack(tf.shape(logits), 3)
    require((-classes <= blank) & (blank < classes), f"The blank is {blank}; classes:", classes)
    best = tf.argmax(logits, 2)
    keep = tf.sequence_mask(lengths, time) & (best != tf.cast(blank % classes, tf.int64))
    if label_loop:
        keep &= best != tf.pad(best, [[0, 0], [1, 0]], constant_values=-1)[:, :-1]
    labels = tf.ragged.boolean_mask(best, keep)
    return labels.to_tensor(shape=tf.shape(best)), tf.cast(labels.row_lengths(), tf.int32)


def ctc_beam_search(
    logits: Any, logit_lengths: Any, beam_size: int, blank: int = 0, label_loop: bool = True
) -> CtcBeams:
    """Prefix beam search. The best comes first, and a place with no hypothesis scores -inf.

    Args:
        logits: [B, T, C], not normalised.
        logit_lengths: [B]
        beam_size: The hypotheses that it keeps and returns.
        blank: Its class. A negative one counts from the end.
        label_loop: If false, a label takes exactly one frame.
    """
    found = kernels("ctc").t2t_ctc_beam_search(
        tf.nn.log_softmax(tf.stop_gradient(floats("logits", logits))),
        integers("logit_lengths", logit_lengths),
        beam_size=beam_size,
        blank=blank,
        label_loop=label_loop,
    )
    return CtcBeams(*(tf.ensure_shape(x, [None, beam_size, *x.shape[2:]]) for x in found))
