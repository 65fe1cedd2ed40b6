"""A model with a decoder, whose search also counts its CTC head and a language model."""

import dataclasses
import math
from typing import Any

import tensorflow as tf

from t2t.dims import BATCH, Dim
from t2t.errors import UserError
from t2t.features import Batch, Padded
from t2t.layers.module import Context
from t2t.models.abilities import Steps, require
from t2t.models.model import Model
from t2t.search.base import Stepper
from t2t.search.options import DecodeOptions
from t2t.search.rules import Rule
from t2t.state import Slot, State, StateLayout

# For each frame: the log-probability of the prefix, ending in its last label and in a blank.
_PREFIX = Slot("CTC prefix", (BATCH, Dim("frames"), Dim("endings", 2)), tf.float64)
_LAST = Slot("CTC last", (BATCH, Dim("label", 1)), tf.float64)
_NEVER = -1e5
_OF_LM = "lm:"


class Joint(Model):
    """A token scores `(1 - w) * attention + w * CTC + v * language` (Watanabe et al., 2017)."""

    def __init__(self, model: Any, language: Any, options: DecodeOptions) -> None:
        super().__init__(model.hparams, model.features)
        vocabulary = model.vocabulary_of("targets")
        require(model, Steps, "ctc_weight, or a run as lm,")
        if options.ctc_weight and not getattr(model, "ctc", None):
            raise UserError("ctc_weight needs one transformer that has a ctc_loss_weight.")
        if language and ("inputs" in language.features or not isinstance(language, Steps)):
            raise UserError(f"lm must be a language model, unlike {options.lm}.")
        is_alike = not language or language.vocabulary_of("targets").meaning == vocabulary.meaning
        if not is_alike or vocabulary.pad_id is None:
            raise UserError(
                f"{options.lm} has another vocabulary. Train it with this run's as its vocab_file."
            )
        self._model, self._language, self._options = model, language, options
        self.input_stride, self.inventory.packed = model.input_stride, model.inventory.packed
        self._declare(_PREFIX)  # It grows, which keeps the search from XLA.

    def logits(self, batch: Batch, context: Context) -> tf.Tensor:
        return self._model.logits(batch, context)

    def search_rules(self, options: DecodeOptions) -> list[Rule]:
        return list(self._model.search_rules(options))

    def stepper(self, batch: Batch, context: Context) -> Stepper:
        own, weight = self._model.stepper(batch, context), self._options.ctc_weight
        vocabulary = self.vocabulary_of("targets")
        frames = _over_frames(self._model.ctc_logits(context)) if weight else None
        other = self._language and self._language.stepper({}, context)
        slots = [*own.layout.slots, *[_PREFIX, _LAST] * bool(weight)]
        for slot in other.layout.slots if other else ():
            slots.append(dataclasses.replace(slot, path=_OF_LM + slot.path))

        def step(ids: tf.Tensor, memory: Any, state: State) -> tuple[tf.Tensor, State]:
            logits, after = own.step(ids, memory[0], state)
            scores, values = (1 - weight) * tf.nn.log_softmax(logits), dict(after.values)
            if other:
                its = {x.path: state.values[_OF_LM + x.path] for x in other.layout.slots}
                logits, (_, its) = other.step(ids, None, State(state.position, its))
                scores += self._options.lm_weight * tf.nn.log_softmax(logits)
                values |= {_OF_LM + path: x for path, x in its.items()}
            if weight:
                gains, its = _prefix_step(ids[:, 0], memory[1], state, vocabulary.end_ids[0])
                scores, values = scores + weight * gains, values | its
            # The search normalises these. Padding, which it never writes, takes what they lack.
            is_pad = tf.range(scores.shape[1]) == vocabulary.pad_id
            total = tf.reduce_sum(tf.where(is_pad, 0.0, tf.exp(scores)), 1, keepdims=True)
            rest = tf.math.log(tf.maximum(1 - total, 1e-30))
            return tf.where(is_pad, rest, scores), State(after.position, values)

        return Stepper(step, (own.memory, frames), StateLayout(slots, context.dtype))


def _over_frames(logits: Padded) -> tf.Tensor:
    """Log-probabilities, in which padding is a blank for certain."""
    log_probs = tf.maximum(tf.nn.log_softmax(logits.values), _NEVER)
    blank = tf.one_hot(0, log_probs.shape[2], 0.0, _NEVER)
    return tf.cast(tf.where(logits.mask[..., None], log_probs, blank), tf.float64)


def _arriving(entering: tf.Tensor, staying: tf.Tensor) -> tf.Tensor:
    """Solves `x[t] = logaddexp(x[t - 1], entering[t]) + staying[t]` for all frames at once."""
    sums = tf.cumsum(staying, 1)
    return sums + tf.math.cumulative_logsumexp(entering - sums + staying, 1)


def _prefix_step(
    ids: tf.Tensor, frames: tf.Tensor, state: State, end: int
) -> tuple[tf.Tensor, dict[str, tf.Tensor]]:
    """How the log-probability of all transcripts that start so would change with each next token.

    A prefix has a value before the first frame too.
    """
    batch, time, size = tf.shape(frames)[0], tf.shape(frames)[1], frames.shape[2]
    ids, by_class = tf.cast(ids, tf.int32), tf.transpose(frames, [0, 2, 1])
    own, blanks = (
        tf.reshape(tf.gather(by_class, tf.reshape(x, [batch, -1]), batch_dims=1), [-1, time])
        for x in (ids, 0 * ids)
    )
    never = tf.fill([tf.size(ids), 1], tf.constant(100 * _NEVER, tf.float64))
    empty = tf.pad(tf.cumsum(blanks, 1), [[0, 0], [1, 0]])
    before = state.values[_PREFIX.path]  # At first it has no frames.
    before = tf.pad(before, [[0, 0], [0, time + 1 - tf.shape(before)[1]], [0, 0]])
    repeats = tf.cast(state.values[_LAST.path], tf.int32) == ids[:, None]
    entering = tf.where(repeats, before[..., 1], tf.reduce_logsumexp(before, 2))
    in_label = tf.concat([never, _arriving(entering[:, :-1], own)], 1)
    in_blank = tf.concat([never, _arriving(in_label[:, :-1], blanks)], 1)
    is_first = state.position == 0
    prefix = tf.stack([tf.where(is_first, never, in_label), tf.where(is_first, empty, in_blank)], 2)
    either, ids = tf.reduce_logsumexp(prefix, 2), tf.where(is_first, 0, ids)
    peak = tf.reduce_max(either, 1, keepdims=True)
    shares = tf.reshape(tf.exp(either[:, :-1] - peak), [batch, -1, time])
    grown = peak + tf.math.log(tf.reshape(shares @ tf.exp(frames), [-1, size]) + 1e-300)
    again = tf.reduce_logsumexp(prefix[:, :-1, 1] + own, 1, keepdims=True)
    grown = tf.where(tf.range(size) == ids[:, None], again, grown)
    grown = tf.where(tf.range(size) == end, either[:, -1:], grown)
    grown = tf.where(tf.range(size) == 0, -math.inf + 0 * peak, grown)
    # A prefix is a whole transcript, or goes on with some label.
    gains = tf.maximum(tf.nn.log_softmax(grown), _NEVER)
    last = tf.cast(ids[:, None], tf.float64)
    return tf.cast(gains, tf.float32), {_PREFIX.path: prefix, _LAST.path: last}
