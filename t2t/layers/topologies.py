"""How labels lie over frames: CTC, an HMM, or whole segments.

Each topology turns an encoder's logits into scores, and sums or searches over the paths that
spell a transcript. Label 0 is the blank or the silence, and the end of sentence is never emitted.
"""

import abc
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from t2t import ops
from t2t.dims import Dim
from t2t.features import Padded
from t2t.layers.module import Context, Module, zeros
from t2t.ops.automata import Automaton, from_positions

_NEVER = -1e4
_PRIOR_MOMENTUM = 0.99
_LEAST_PRIOR = 1e-6
# Of two paths that tie, the one with fewer labels wins.
_TIE_BREAK = 1e-3


class Alphabet(NamedTuple):
    """A vocabulary's ids. Its padding, id 0, serves as the blank or the silence."""

    vocab: Dim
    end: int


class Path(NamedTuple):
    """Frames cut into segments. Each segment's label stands at its last frame."""

    labels: tf.Tensor  # [batch, frames], 0 for silence.
    closes: tf.Tensor  # [batch, frames], true at a segment's last frame.
    score: tf.Tensor  # [batch], -inf where there is no path.

    def spoken(self) -> Padded:
        labels = tf.ragged.boolean_mask(self.labels, self.closes & (self.labels != 0))
        return Padded(labels.to_tensor(), tf.cast(labels.row_lengths(), tf.int32))


class Emissions(NamedTuple):
    """In place of a path, where one frame may have several labels."""

    frames: tf.Tensor  # [batch, labels]
    score: tf.Tensor  # [batch]


class Prior(Module):
    """The running mean of the posteriors. Dividing by it stops silence from taking every frame."""

    def __init__(self, parent: Module, name: str, classes: Dim, scale: float) -> None:
        super().__init__(parent, name)
        self.scale = scale
        self.mean = self.param(
            "mean", [classes], lambda _, shape: np.full(shape, 1 / shape[0]), trainable=False
        )

    def __call__(self, log_probs: Padded, context: Context) -> tf.Tensor:
        if context.training:
            posteriors = Padded(tf.exp(tf.stop_gradient(log_probs.values)), log_probs.lengths)
            totals = context.placement.total(tf.reduce_sum(posteriors.zero_padded, [0, 1]))
            frames = tf.reduce_sum(totals)
            change = tf.math.divide_no_nan(totals - frames * self.mean, frames)
            context.update(self.mean, self.mean + (1 - _PRIOR_MOMENTUM) * change)
        return log_probs.values - self.scale * tf.math.log(tf.maximum(self.mean, _LEAST_PRIOR))


class Topology(Module, abc.ABC):
    """Scores are padded [batch, frames, classes], and labels have no end of sentence.

    Attributes:
        classes: What the encoder gives for each frame.
        bias: Rules out the classes that no path uses.
    """

    classes: Dim
    bias: np.ndarray

    def __init__(self, parent: Module, name: str, alphabet: Alphabet) -> None:
        super().__init__(parent, name)
        self.vocab, self.end = alphabet

    def _all_labels(self, scores: Padded) -> Padded:
        ids, zero = np.setdiff1d(range(self.vocab.size or 0), [0, self.end]), 0 * scores.lengths
        return Padded(tf.constant(ids, tf.int32) + zero[:, None], len(ids) + zero)

    def normalized(self, logits: tf.Tensor) -> tf.Tensor:
        return tf.nn.log_softmax(logits)

    @abc.abstractmethod
    def log_total(self, scores: Padded, labels: Padded) -> tf.Tensor:
        """[batch]: the log of the sum over a transcript's paths, or -inf if it has none."""

    @abc.abstractmethod
    def align(self, scores: Padded, labels: Padded) -> Path | Emissions:
        """A transcript's best path."""

    @abc.abstractmethod
    def search(self, scores: Padded, beam: int, penalty: float) -> list[tuple[Padded, tf.Tensor]]:
        """Up to `beam` transcripts, each with whether it exists. Each label costs `penalty`."""


class Ctc(Topology):
    def __init__(self, parent: Module, name: str, alphabet: Alphabet) -> None:
        super().__init__(parent, name, alphabet)
        self.classes, self.bias = self.vocab, ruled_out(self.vocab, [self.end])

    def log_total(self, scores: Padded, labels: Padded) -> tf.Tensor:
        loss, skipped = ops.ctc_loss_and_skipped(
            scores.values, labels.values, scores.lengths, labels.lengths
        )
        return tf.where(skipped, -math.inf, -loss)

    def align(self, scores: Padded, labels: Padded) -> Path:
        score, path = ops.viterbi(*scores, ops.ctc_automaton(*labels))
        return Path(path, (path != tf.pad(path[:, 1:], [[0, 0], [0, 1]])) & scores.mask, score)

    def search(self, scores: Padded, beam: int, penalty: float) -> list[tuple[Padded, tf.Tensor]]:
        if beam == 1:
            return [(Padded(*ops.ctc_greedy_decode(*scores)), scores.lengths >= 0)]
        ids, lengths, partial = ops.ctc_beam_search(*scores, beam)
        return [(Padded(ids[:, k], lengths[:, k]), partial[:, k] > -math.inf) for k in range(beam)]


class Hmm(Topology):
    """Each label has `states` states in a row, and silence may come between labels.

    State k of a label is the class `label * states + k`, and silence is class 0.
    """

    def __init__(self, parent: Module, name: str, alphabet: Alphabet, states: int) -> None:
        super().__init__(parent, name, alphabet)
        self.states, self.classes = states, self.vocab * Dim("hmm_states", states)
        unused = *range(1, states), *range(self.end * states, (self.end + 1) * states)
        self.bias = ruled_out(self.classes, unused)

    def automaton(self, labels: Padded, marks: bool = False, loop_penalty: Any = None) -> Automaton:
        """An edge emits the class of the state that it leaves. A label is entered from a gate.

        With `marks`, an edge that ends a segment emits its class plus the number of classes. With
        `loop_penalty`, all the gates are one, so the labels may come in any order and number.
        """
        count, mark = self.states, self.classes.size if marks else 0
        ids = tf.pad(tf.cast(labels.zero_padded, tf.int32), [[0, 0], [0, 1]])
        place, is_loop = tf.range(tf.shape(ids)[1]), loop_penalty is not None
        gate, after = (0, 0) if is_loop else (place * (count + 1), (place + 1) * (count + 1))
        first = place * (count + 1) + 1
        # With one state, a label twice over has the classes of one long label. They share these.
        turn = math.log(0.5) if count == 1 else 0.0

        def leaving(source: Any, k: int, weight: float) -> list[tuple]:
            own, is_last = ids * count + k, k == count - 1
            onward = (after, own + mark) if is_last else (first + k + 1, own)
            return [(source, first + k, own, weight + turn), (source, *onward, weight + turn)]

        edges = [(gate, gate, mark, tf.where((place > 0) & is_loop, -math.inf, 0.0))]
        edges += leaving(gate, 0, -(loop_penalty or 0.0))
        for k in range(count):
            edges += leaving(first + k, k, 0.0)
        last = 0 * labels.lengths if is_loop else labels.lengths * (count + 1)
        finals = tf.range(tf.size(place) * (count + 1) + 1) == last[:, None]
        return from_positions(edges, tf.shape(ids), len(edges) * labels.lengths + 1, finals)

    def log_total(self, scores: Padded, labels: Padded) -> tf.Tensor:
        return ops.forward_backward(*scores, self.automaton(labels))[0]

    def align(self, scores: Padded, labels: Padded) -> Path:
        return self._best(scores, self.automaton(labels, marks=True))

    def search(self, scores: Padded, beam: int, penalty: float) -> list[tuple[Padded, tf.Tensor]]:
        loop = self.automaton(self._all_labels(scores), True, penalty + _TIE_BREAK)
        return [(self._best(scores, loop).spoken(), scores.lengths >= 0)]

    def _best(self, scores: Padded, marked: Automaton) -> Path:
        score, path = ops.viterbi(tf.tile(scores.values, [1, 1, 2]), scores.lengths, marked)
        return Path(path % self.classes.size // self.states, path >= self.classes.size, score)


class Segments(Topology):
    """A semi-Markov CRF (Lu et al., 2016), whose labels and silences span up to `longest` frames.

    A segment scores the sum over its frames, a term each for its first and last, and one for its
    length. Probabilities are normalised over all transcripts.
    """

    def __init__(self, parent: Module, name: str, alphabet: Alphabet, longest: int) -> None:
        super().__init__(parent, name, alphabet)
        self.longest, self.classes = longest, 3 * self.vocab
        self.bias = ruled_out(self.classes, [])
        self.length_model = self.param("length_model", [Dim("length", longest)], zeros)

    def normalized(self, logits: tf.Tensor) -> tf.Tensor:
        """This changes no probability, and keeps the sums small."""
        inside, first, last = tf.split(logits, 3, 2)
        return tf.concat([tf.nn.log_softmax(inside), first, last], 2)

    def log_total(self, scores: Padded, labels: Padded) -> tf.Tensor:
        table = self.table(scores)
        own, whole = (
            ops.segmental_forward_backward(table, scores.lengths, automaton)[0]
            for automaton in (self._chain(labels), self._loop(scores, 0.0))
        )
        return own - whole

    def align(self, scores: Padded, labels: Padded) -> Path:
        return self._best(scores, self._chain(labels))

    def search(self, scores: Padded, beam: int, penalty: float) -> list[tuple[Padded, tf.Tensor]]:
        return [(self._best(scores, self._loop(scores, penalty)).spoken(), scores.lengths >= 0)]

    def table(self, scores: Padded) -> tf.Tensor:
        """[batch, first frame, length - 1, label]"""
        inside, first, last = tf.split(scores.zero_padded, 3, 2)
        sums, time = tf.cumsum(inside, 1), tf.shape(inside)[1]
        ends = tf.minimum(tf.range(time)[:, None] + tf.range(self.longest), time - 1)
        from_start = (first + inside - sums)[:, :, None, :] + self.length_model[:, None]
        return from_start + tf.gather(sums + last, ends, axis=1)

    def _chain(self, labels: Padded) -> Automaton:
        ids = tf.pad(labels.zero_padded, [[0, 0], [0, 1]])
        place = tf.range(tf.shape(ids)[1])
        edges = [(place, place, 0, 0.0), (place, place + 1, ids, 0.0)]
        finals = place == labels.lengths[:, None]
        return from_positions(edges, tf.shape(ids), 2 * labels.lengths + 1, finals)

    def _loop(self, scores: Padded, penalty: float) -> Automaton:
        labels = self._all_labels(scores)
        ids = tf.pad(labels.values, [[0, 0], [1, 0]])
        edges = [(0, 0, ids, tf.where(ids == 0, 0.0, -penalty))]
        return from_positions(edges, tf.shape(ids), labels.lengths + 1, ids[:, :1] == 0)

    def _best(self, scores: Padded, automaton: Automaton) -> Path:
        """Viterbi over frames: a segment waits, at no cost, and is scored at its last frame."""
        table, longest, size = self.table(scores), self.longest, self.vocab.size or 0
        batch, time, waits = tf.shape(table)[0], tf.shape(table)[1], tf.range(longest)
        starts = tf.maximum(tf.range(time)[:, None] - waits, 0)
        by_end = tf.gather(tf.reshape(table, [batch, -1, size]), starts * longest + waits, axis=1)
        by_end = tf.pad(tf.reshape(by_end, [batch, time, longest * size]), [[0, 0], [0, 0], [1, 0]])
        score, path = ops.viterbi(by_end, scores.lengths, _with_waits(automaton, longest, size))
        return Path((path - 1) % size, path > 0, score)


def _with_waits(automaton: Automaton, longest: int, size: int) -> Automaton:
    """State `s * longest + j` has waited j frames in s. Waiting emits 0, and an edge that is taken
    then emits `1 + j * size +` its own class."""
    batch, states = tf.unstack(tf.shape(automaton.final_weights, tf.int64), 2)
    waited, every = tf.range(longest, dtype=tf.int64), tf.range(states * longest)
    waiting = every[every % longest < longest - 1][None] + tf.zeros([batch, 1], tf.int64)

    def joined(waits: tf.Tensor, edges: tf.Tensor, change: Callable) -> tf.Tensor:
        each = tf.broadcast_to(change(edges[..., None]), [*tf.unstack(tf.shape(edges), 2), longest])
        return tf.concat([waits, tf.reshape(each, [batch, -1])], 1)

    finals = tf.repeat(automaton.final_weights, longest, 1)
    return Automaton(
        joined(waiting, automaton.sources, lambda x: x * longest + waited),
        joined(waiting + 1, automaton.targets, lambda x: x * longest),
        joined(0 * waiting, automaton.emissions, lambda x: 1 + waited * size + x),
        joined(tf.zeros(tf.shape(waiting)), automaton.weights, lambda x: x),
        tf.shape(waiting)[1] + automaton.edge_counts * longest,
        automaton.start * longest,
        tf.where(every % longest == 0, finals, -math.inf),
    )


def without_end(targets: Padded, end: int | None) -> Padded:
    """A target that was cut off has none."""
    has_end = tf.reduce_any(targets.zero_padded == end, 1)
    return Padded(targets.values, targets.lengths - tf.cast(has_end, tf.int32))


def ruled_out(classes: Dim, which: Any) -> np.ndarray:
    return _NEVER * np.isin(np.arange(classes.size or 0), list(which)).astype(np.float32)
