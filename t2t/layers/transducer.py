"""The transducer (Graves, 2012), with a predictor of the last labels (Ghodsi et al., 2020)."""

import math
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from t2t import ops
from t2t.dims import Dim
from t2t.features import Padded
from t2t.layers.dense import Dense
from t2t.layers.embedding import Embedding
from t2t.layers.module import Module, glorot
from t2t.layers.topologies import Alphabet, Emissions, Topology, ruled_out
from t2t.ops.transducer import Joint, lattice

# A search moves on from a frame after so many labels.
_MOST_A_FRAME = 8
_PRIME = 2**31 - 1


class _Beam(NamedTuple):
    ids: tf.Tensor  # [batch, beam, time], with zeros before them.
    names: tf.Tensor  # [batch, beam], a hash of the ids.
    scores: tf.Tensor  # [batch, beam]

    def best(self, count: int) -> "_Beam":
        order = tf.math.top_k(self.scores, count).indices
        return _Beam(*(tf.gather(each, order, batch_dims=1) for each in self))


class Transducer(Topology):
    """Its scores are the encoder's side of the joint network, and no probabilities."""

    def __init__(
        self, parent: Module, name: str, alphabet: Alphabet, width: int, history: int
    ) -> None:
        super().__init__(parent, name, alphabet)
        self.classes, self.history = Dim("joint_size", width), history
        self.bias = ruled_out(self.classes, [])
        self._tables = [
            Embedding(self, f"label_{index}", self.vocab, self.classes) for index in range(history)
        ]
        self._mix = Dense(self, "predictor", self.classes, self.classes, bias=False)
        self.kernel = self.param("output_kernel", [self.classes, self.vocab], glorot())
        # Most steps are blanks. Starting with that spares the encoder from learning it.
        blank = math.log(4 * (self.vocab.size or 1))
        self.offsets = self.param(
            "output_bias", [self.vocab], lambda _, n: blank * np.eye(1, n[0])[0]
        )

    def normalized(self, logits: tf.Tensor) -> tf.Tensor:
        return logits

    def _predicted(self, last: tf.Tensor) -> tf.Tensor:
        """From [batch, any, history] of labels."""
        total = sum(table(last[:, :, index]) for index, table in enumerate(self._tables))
        return self._mix(tf.nn.relu(total))

    def _output(self) -> tuple[tf.Tensor, tf.Tensor]:
        return tf.convert_to_tensor(self.kernel), self.offsets + ruled_out(self.vocab, [self.end])

    def _joint(self, scores: Padded, labels: Padded) -> tuple[Any, Any, Any, Any]:
        ids = tf.pad(tf.cast(labels.zero_padded, tf.int32), [[0, 0], [self.history, 0]])
        width = tf.shape(labels.values)[1] + 1
        last = tf.stack([ids[:, index : index + width] for index in range(self.history)], 2)
        return scores.zero_padded, self._predicted(last), *self._output()

    def _log_probs(self, frames: tf.Tensor, last: tf.Tensor) -> tf.Tensor:
        """[batch, beam, vocab], for one frame of each row."""
        kernel, bias = self._output()
        return tf.nn.log_softmax(tf.tanh(frames[:, None] + self._predicted(last)) @ kernel + bias)

    def log_total(self, scores: Padded, labels: Padded) -> tf.Tensor:
        given = labels.values, scores.lengths, labels.lengths
        return -ops.transducer_joint_loss(*self._joint(scores, labels), *given)

    def align(self, scores: Padded, labels: Padded) -> Emissions:
        """Each label's frame is the median over all paths, so no label comes before an earlier."""
        parts = self._joint(scores, labels)
        steps = Joint(*parts, labels=labels.values, label_lengths=labels.lengths).steps()
        loss, shares = lattice(steps, scores.lengths, labels.lengths)
        is_before = tf.cumsum(-shares[:, :, :-1, 1], 1) < 0.5
        return Emissions(tf.reduce_sum(tf.cast(is_before, tf.int32), 1), -loss)

    def search(self, scores: Padded, beam: int, penalty: float) -> list[tuple[Padded, tf.Tensor]]:
        if beam == 1:
            start = tf.zeros([tf.size(scores.lengths), self.history], tf.int32)
            return [(_spoken(self.greedy(scores, start, penalty)[0]), scores.lengths >= 0)]
        ids, _, totals = self._beam_search(scores, beam, penalty)
        return [(_spoken(ids[:, k]), totals[:, k] > -math.inf) for k in range(beam)]

    def greedy(self, scores: Padded, last: tf.Tensor, penalty: float) -> tuple[tf.Tensor, ...]:
        """Goes on from the last labels.

        Returns each step's label or 0 and its frame, of [batch, steps], and the path's score.
        """
        frames = tf.pad(scores.values, [[0, 0], [0, 1], [0, 0]])
        costs = penalty * (np.arange(self.vocab.size or 0) > 0)

        def step(time: tf.Tensor, stayed: tf.Tensor, last: tf.Tensor, *so_far: Any) -> Any:
            log_probs = self._log_probs(tf.gather(frames, time, batch_dims=1), last[:, None])
            may_emit = (time < scores.lengths) & (stayed < _MOST_A_FRAME)
            label = tf.where(may_emit, tf.argmax(log_probs[:, 0] - costs, 1, tf.int32), 0)
            found = tf.concat([so_far[0], tf.stack([label, time], 1)[:, None]], 1)
            score = tf.gather(log_probs[:, 0], label, batch_dims=1)
            total = so_far[1] + tf.where(time < scores.lengths, score, 0.0)
            last = tf.where(label[:, None] > 0, tf.concat([last[:, 1:], label[:, None]], 1), last)
            time = tf.minimum(time + tf.cast(label == 0, tf.int32), scores.lengths)
            return time, tf.where(label > 0, stayed + 1, 0), last, found, total

        zeros = 0 * scores.lengths
        found = tf.zeros([tf.size(zeros), 0, 2], tf.int32)
        *_, found, total = tf.while_loop(
            lambda time, *_: tf.reduce_any(time < scores.lengths),
            step,
            (zeros, zeros, last, found, tf.cast(zeros, tf.float32)),
            tuple(map(tf.TensorShape, ([None], [None], [None, None], [None, None, 2], [None]))),
        )
        return found[..., 0], found[..., 1], total

    def _beam_search(self, scores: Padded, beam: int, penalty: float) -> _Beam:
        """Frame by frame. Those with the same labels that leave a frame add their probabilities."""
        size = (self.vocab.size or 0) - 1
        shapes = _Beam(*map(tf.TensorShape, ([None, beam, None], [None, beam], [None, beam])))

        def emit(turn: tf.Tensor, alive: _Beam, done: _Beam, time: tf.Tensor) -> Any:
            log_probs = self._log_probs(scores.values[:, time], alive.ids[:, :, -self.history :])
            past_end = tf.one_hot(0, size + 1, 0.0, -math.inf)
            log_probs = tf.where((time < scores.lengths)[:, None, None], log_probs, past_end)
            done = _merged(done, alive._replace(scores=alive.scores + log_probs[..., 0])).best(beam)
            totals = alive.scores[..., None] + log_probs[..., 1:] - penalty
            totals, flat = tf.math.top_k(tf.reshape(totals, [-1, beam * size]), beam)
            ids, names = (tf.gather(each, flat // size, batch_dims=1) for each in alive[:2])
            labels = flat % size + 1
            names = (names * 1_000_003 + tf.cast(labels, tf.int64)) % _PRIME
            # What cannot enter the beam stops here, whatever the other rows still do.
            totals = tf.where(totals > done.scores[:, -1:], totals, -math.inf)
            alive = _Beam(tf.concat([ids, labels[..., None]], 2), names, totals)
            padded = tf.pad(done.ids, [[0, 0], [0, 0], [1, 0]])
            return turn + 1, alive, done._replace(ids=padded), time

        def over_frame(time: tf.Tensor, found: _Beam) -> Any:
            _, _, done, _ = tf.while_loop(
                lambda n, alive, *_: (n <= _MOST_A_FRAME) & tf.reduce_any(alive.scores > -math.inf),
                emit,
                (0, found, found._replace(scores=found.scores - math.inf), time),
                (tf.TensorShape([]), shapes, shapes, tf.TensorShape([])),
            )
            used = tf.math.count_nonzero(tf.reduce_any(done.ids > 0, [0, 1]), dtype=tf.int32)
            return time + 1, done._replace(ids=done.ids[:, :, -used - self.history :])

        zeros = tf.zeros([tf.size(scores.lengths), beam], tf.int32)
        first = tf.one_hot(zeros[:, 0], beam, 0.0, -math.inf)
        ids = tf.tile(zeros[..., None], [1, 1, self.history])
        return tf.while_loop(
            lambda time, _: tf.reduce_any(time < scores.lengths),
            over_frame,
            (0, _Beam(ids, tf.cast(zeros, tf.int64), first)),
            (tf.TensorShape([]), shapes),
        )[1]


def _merged(first: _Beam, second: _Beam) -> _Beam:
    ids, names, scores = (tf.concat(each, 1) for each in zip(first, second, strict=True))
    is_same, places = names[:, :, None] == names[:, None], tf.range(tf.shape(names)[1])
    is_same &= (scores > -math.inf)[:, None] & (scores > -math.inf)[:, :, None]
    totals = tf.reduce_logsumexp(tf.where(is_same, scores[:, None], -math.inf), 2)
    is_repeat = tf.reduce_any(is_same & (places < places[:, None]), 2)
    return _Beam(ids, names, tf.where(is_repeat, -math.inf, totals))


def _spoken(ids: tf.Tensor) -> Padded:
    labels = tf.ragged.boolean_mask(tf.cast(ids, tf.int64), ids > 0)
    return Padded(labels.to_tensor(), tf.cast(labels.row_lengths(), tf.int32))
