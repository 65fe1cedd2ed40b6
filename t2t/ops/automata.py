"""Weighted automata, and sums and maxima over their paths. Scores are log-probabilities."""

import math
from typing import Any, NamedTuple

import tensorflow as tf

from t2t.errors import UserError
from t2t.ops.libraries import checked_lengths, floats, integers, kernels, require


class Automaton(NamedTuple):
    """A batch of automata, padded to E edges and S states. Their weights get no gradient.

    Attributes:
        sources: [B, E], the state that each edge leaves.
        targets: [B, E], the state that it enters.
        emissions: [B, E], the class whose score it takes from its frame.
        weights: [B, E]
        edge_counts: [B]
        start: [B]
        final_weights: [B, S], -inf for a state in which no path may end.
    """

    sources: Any
    targets: Any
    emissions: Any
    weights: Any
    edge_counts: Any
    start: Any
    final_weights: Any


def _checked_labels(labels: Any, label_lengths: Any) -> tuple[tf.Tensor, tf.Tensor, tf.Tensor]:
    labels = tf.ensure_shape(integers("labels", labels), [None, None])
    lengths = checked_lengths("label_lengths", label_lengths, labels)
    mask = tf.sequence_mask(lengths, tf.shape(labels)[1])
    labels = tf.where(mask, labels, 0)
    require((labels >= 0) & (labels < 2**31), "A label is out of range.")
    return labels, lengths, mask


def from_positions(
    edges: list[tuple], shape: Any, counts: tf.Tensor, finals: tf.Tensor
) -> Automaton:
    """Each of `edges` is a kind that every position has: (source, target, emission, weight)."""
    columns = []
    for index, dtype in enumerate([tf.int64, tf.int64, tf.int64, tf.float32]):
        kinds = [tf.broadcast_to(tf.cast(edge[index], dtype), shape) for edge in edges]
        columns.append(tf.reshape(tf.stack(kinds, 2), [shape[0], shape[1] * len(edges)]))
    sources, targets, emissions, weights = columns
    final_weights = tf.where(finals, 0.0, -math.inf)
    return Automaton(sources, targets, emissions, weights, counts, 0 * counts, final_weights)


def ctc_automaton(
    labels: Any,
    label_lengths: Any,
    blank: int = 0,
    label_loop: bool = True,
    num_classes: int | None = None,
) -> Automaton:
    """The CTC topology for padded labels [B, U]. A negative `blank` needs `num_classes`.

    Args:
        labels: Padded [B, U].
        label_lengths: [B]
        blank: Its class. A negative one counts from the end.
        label_loop: If false, a label takes exactly one frame.
        num_classes: The number of classes.
    """
    if blank < 0:
        if num_classes is None:
            raise UserError(f"blank={blank} counts from the end, so pass num_classes too.")
        blank += num_classes
    labels, lengths, mask = _checked_labels(labels, label_lengths)
    require(~mask | (labels != blank), f"A label is the blank, {blank}.")
    previous, own = tf.pad(labels, [[0, 0], [1, 0]]), tf.pad(labels, [[0, 0], [0, 1]])
    # State 2u is the blank before label u, and state 2u + 1 is that label.
    gap = 2 * tf.range(tf.shape(own)[1])
    before, follows = tf.maximum(gap - 1, 0), gap > 0

    def weight(exists: Any) -> tf.Tensor:
        return tf.where(exists, 0.0, -math.inf)

    edges = [
        (gap, gap, blank, 0.0),
        (before, gap, blank, weight(follows)),
        (gap, gap + 1, own, 0.0),
        (gap + 1, gap + 1, own, weight(label_loop)),
        (before, gap + 1, own, weight(follows & ((own != previous) | (not label_loop)))),
    ]
    from_end = 2 * lengths[:, None] - tf.range(2 * tf.shape(own)[1] - 1)
    return from_positions(edges, tf.shape(own), 5 * lengths + 2, (from_end == 0) | (from_end == 1))


def hmm_automaton(
    labels: Any,
    label_lengths: Any,
    states_per_label: int = 1,
    loop_weight: float = 0.0,
    forward_weight: float = 0.0,
) -> Automaton:
    """Left-to-right states for padded labels [B, U], each with an entry edge and a self-loop.

    State k of a label emits the class `label * states_per_label + k`.

    Args:
        labels: Padded [B, U].
        label_lengths: [B]
        states_per_label: The states in a row.
        loop_weight: The log weight of staying.
        forward_weight: The log weight of moving on.
    """
    if states_per_label < 1:
        raise UserError(f"states_per_label must be at least 1, but is {states_per_label}.")
    labels, lengths, _ = _checked_labels(labels, label_lengths)
    state = tf.range(tf.shape(labels)[1] * states_per_label)
    emissions = tf.gather(labels, state // states_per_label, axis=1) * states_per_label
    emissions += tf.cast(state % states_per_label, tf.int64)
    edges = [
        (state, state + 1, emissions, forward_weight),
        (state + 1, state + 1, emissions, loop_weight),
    ]
    lengths *= states_per_label
    finals = tf.range(tf.size(state) + 1) == lengths[:, None]
    return from_positions(edges, tf.shape(emissions), 2 * lengths, finals)


def _inputs(scores: Any, lengths: Any, automaton: Automaton) -> list[tf.Tensor]:
    fields = [
        tf.stop_gradient(floats(name, value)) if "weights" in name else integers(name, value)
        for name, value in automaton._asdict().items()
    ]
    return [floats("scores", scores), integers("lengths", lengths), *fields]


def forward_backward(
    scores: Any, lengths: Any, automaton: Automaton
) -> tuple[tf.Tensor, tf.Tensor]:
    """Baum-Welch over scores of [B, T, C].

    Returns the log of the total over all paths, [B], and the posteriors, [B, T, C]. These are the
    gradient of the total, and constants themselves. With no path they are -inf and 0.

    Args:
        scores: Log-probabilities of [B, T, C].
        lengths: [B], the frames of each sequence.
        automaton: One for each sequence.
    """
    total, posteriors = kernels("automata").t2t_forward_backward(
        *_inputs(scores, lengths, automaton)
    )
    return total, tf.stop_gradient(posteriors)


def segmental_forward_backward(
    scores: Any, lengths: Any, automaton: Automaton, length_model: Any = None, scale: float = 1.0
) -> tuple[tf.Tensor, tf.Tensor]:
    """Baum-Welch where an edge spans 1 to L frames.

    An edge over n frames from frame t scores its weight, plus
    `scale * scores[b, t, n - 1, emission] + length_model[n - 1]`. Returns the log total, [B], and
    the posterior of each segment, [B, T, L, C].

    Args:
        scores: [B, T, L, C].
        lengths: [B], the frames of each sequence.
        automaton: One for each sequence.
        length_model: [L], or None.
        scale: Of the scores.
    """
    scores = floats("scores", scores) * scale
    if length_model is not None:
        length_model = floats("length_model", length_model)
        fits = tf.size(length_model) == tf.shape(scores)[-2]
        require(fits, "length_model needs one entry for each length:", tf.shape(scores)[-2])
        scores += tf.reshape(length_model, [-1, 1])
    inputs = _inputs(scores, lengths, automaton)
    total, posteriors = kernels("automata").t2t_segmental_forward_backward(*inputs)
    return total, tf.stop_gradient(posteriors)


@tf.RegisterGradient("T2tForwardBackward")
@tf.RegisterGradient("T2tSegmentalForwardBackward")
def _total_gradient(op: tf.Operation, upstream: tf.Tensor, _: Any) -> list[Any]:
    posteriors = tf.raw_ops.PreventGradient(input=op.outputs[1], message="no second derivative")
    upstream = tf.reshape(upstream, [-1] + [1] * (posteriors.shape.rank - 1))
    return [upstream * posteriors] + [None] * (len(op.inputs) - 1)


def viterbi(scores: Any, lengths: Any, automaton: Automaton) -> tuple[tf.Tensor, tf.Tensor]:
    """Returns the best path's score, [B], and its emissions, int64 [B, T].

    Of paths that tie, the one whose last edge has the lowest index wins, and so on backward. With
    no path the score is -inf and the emissions are 0.

    Args:
        scores: Log-probabilities of [B, T, C].
        lengths: [B], the frames of each sequence.
        automaton: One for each sequence.
    """
    score, emissions = kernels("automata").t2t_viterbi(*_inputs(scores, lengths, automaton))
    return score, emissions


@tf.RegisterGradient("T2tViterbi")
def _viterbi_gradient(op: tf.Operation, upstream: tf.Tensor, _: Any) -> list[Any]:
    (scores, lengths, *rest), (score, path) = op.inputs, op.outputs
    _, time, classes = tf.unstack(tf.shape(scores), 3)
    on_path = tf.sequence_mask(lengths, time) & (score > -math.inf)[:, None]
    gradient = tf.one_hot(path, classes) * tf.where(on_path, upstream[:, None], 0.0)[..., None]
    return [gradient] + [None] * (1 + len(rest))
