"""Rules that change the scores of the next token, before a search takes the best of them."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import tensorflow as tf

from t2t.errors import UserError, excerpt
from t2t.features import Vocabulary
from t2t.search.options import DecodeOptions

__all__ = ["Rule", "SoFar"]

_FEW = 8  # So many banned ids are compared with the likeliest tokens, and more are looked up.
_ANY = -2


class SoFar(NamedTuple):
    """What a search has found before this step.

    Attributes:
        ids: [batch, beam, time], with any prompt. They may have -1 before them.
        generated: [batch, 1, 1]: how many of them follow the prompt. It is negative within that.
        log_partition: [batch, beam, 1]: what turns the model's log-probabilities into its logits.
    """

    ids: tf.Tensor
    generated: tf.Tensor
    log_partition: tf.Tensor


class Rule:
    """Changes log-probabilities. They are not normalised again, and add up to a hypothesis's score.

    Attributes:
        lowers: Set it to n in a rule that lowers at most n scores of a row, and raises none. If all
            rules do, the search finds the same from just its likeliest tokens, which is faster.
    """

    lowers: int | None = None

    def __call__(self, log_probs: tf.Tensor, ids: tf.Tensor, so_far: SoFar) -> tf.Tensor:
        """Returns the new log-probabilities. Minus infinity forbids a token.

        Args:
            log_probs: [batch, beam, candidates].
            ids: The candidates' ids, in the same shape. Unless `lowers` is set, they are the whole
                vocabulary, in order.
            so_far: What came before them.
        """
        raise NotImplementedError


class Forbid(Rule):
    """Forbids some ids: always, or until `length` tokens have been generated."""

    def __init__(self, ids: Sequence[int], length: int = 0) -> None:
        self.ids, self.length, self.lowers = ids, length, len(ids)

    def __call__(self, log_probs: tf.Tensor, ids: tf.Tensor, so_far: SoFar) -> tf.Tensor:
        forbidden = is_among(ids, self.ids)
        if self.length:
            forbidden &= so_far.generated < self.length
        return log_probs + tf.where(forbidden, -math.inf, 0.0)


class Renormalize(Rule):
    def __call__(self, log_probs: tf.Tensor, ids: tf.Tensor, so_far: SoFar) -> tf.Tensor:
        return tf.nn.log_softmax(log_probs)


class _OverHistory(Rule):
    """It reads all that the decoder has read, with any start id, as Transformers' rules do."""

    start_id: int | None = None

    def _history(self, so_far: SoFar, padding: int = 0) -> tf.Tensor:
        ids = tf.pad(so_far.ids, [[0, 0], [0, 0], [1 + padding, 0]], constant_values=-1)
        if self.start_id is None:
            return ids
        follows = tf.pad(ids[:, :, 1:], [[0, 0], [0, 0], [0, 1]])
        return tf.where((ids < 0) & (follows >= 0), self.start_id, ids)


class RepetitionPenalty(_OverHistory):
    """Divides the positive score, or multiplies the negative one, of each token that was seen.

    That is the logit, or in a beam search the log-probability (Keskar et al., 2019).
    """

    def __init__(self, penalty: float, on_logits: bool) -> None:
        self.penalty, self.on_logits = penalty, on_logits

    def __call__(self, log_probs: tf.Tensor, ids: tf.Tensor, so_far: SoFar) -> tf.Tensor:
        seen = self._history(so_far)
        seen = tf.where(seen < 0, tf.reduce_max(seen, 2, keepdims=True), seen)
        places, offset = _places(seen), so_far.log_partition if self.on_logits else 0.0
        before = tf.gather_nd(log_probs, places)
        x = before + offset
        x = tf.where(x < 0, x * self.penalty, x / self.penalty) - offset
        return tf.tensor_scatter_nd_update(log_probs, places, tf.where(seen < 0, before, x))


class NoRepeats(_OverHistory):
    """Forbids each token that would repeat a run of `size` tokens."""

    def __init__(self, size: int) -> None:
        self.size = size

    def __call__(self, log_probs: tf.Tensor, ids: tf.Tensor, so_far: SoFar) -> tf.Tensor:
        history = self._history(so_far, self.size)
        runs = tf.shape(history)[2] - self.size + 1
        lasts = history[:, :, self.size - 1 :]
        for i in range(self.size - 1):
            lasts = tf.where(
                history[:, :, i : i + runs] == history[:, :, runs + i, None], lasts, -1
            )
        return _without(log_probs, lasts)


class BannedRuns(_OverHistory):
    """Forbids the last id of each run, wherever the rest of it has just been seen."""

    def __init__(self, runs: Sequence[Sequence[int]]) -> None:
        longest = max(map(len, runs))
        self.runs = np.array([[_ANY] * (longest - len(run)) + [*run] for run in runs], np.int32)

    def __call__(self, log_probs: tf.Tensor, ids: tf.Tensor, so_far: SoFar) -> tf.Tensor:
        rests, lasts = self.runs[:, :-1], self.runs[:, -1]
        history = self._history(so_far, rests.shape[1])
        latest = history[:, :, None, tf.shape(history)[2] - rests.shape[1] :]
        is_due = tf.reduce_all((latest == rests) | (rests == _ANY), 3)
        return _without(log_probs, tf.where(is_due, lasts, -1))


def _places(tokens: tf.Tensor) -> tf.Tensor:
    """Where the ids of [batch, beam, n] lie in [batch, beam, vocab]. A negative one lies at 0."""
    zeros, (batch, beam, _) = tf.zeros_like(tokens), tf.unstack(tf.shape(tokens))
    rows, beams = tf.range(batch)[:, None, None] + zeros, tf.range(beam)[:, None] + zeros
    return tf.stack([rows, beams, tf.maximum(tokens, 0)], 3)


def _without(log_probs: tf.Tensor, tokens: tf.Tensor) -> tf.Tensor:
    changes = tf.where(tokens < 0, 0.0, -math.inf)
    return tf.tensor_scatter_nd_add(log_probs, _places(tokens), changes)


def word_rules(options: DecodeOptions, vocabulary: Vocabulary) -> list[Rule]:
    """The rules against repeats and banned words that the decode hparams ask for."""
    runs = _banned_runs(options, vocabulary)
    singles = [run[0] for run in runs if len(run) == 1][:_FEW]
    rules: list[_OverHistory] = []
    if options.repetition_penalty != 1:
        on_logits = options.beam_size == 1 or bool(options.temperature)
        rules.append(RepetitionPenalty(options.repetition_penalty, on_logits))
    if options.no_repeat_ngram_size:
        rules.append(NoRepeats(options.no_repeat_ngram_size))
    if len(runs) > len(singles):
        rules.append(BannedRuns(runs))
    for rule in rules:
        rule.start_id = vocabulary.start_id
    return [*rules, Forbid(singles)] if 0 < len(runs) == len(singles) else [*rules]


def _banned_runs(options: DecodeOptions, vocabulary: Vocabulary) -> list[tuple[int, ...]]:
    """A word has one spelling at the start of a text, one after a space and one after a mark."""
    runs = {tuple(map(int, each.split())) for each in options.banned_ids}
    if beyond := [run for run in runs if max(run) >= vocabulary.vocab_size]:
        raise UserError(f"banned_ids must be below {vocabulary.vocab_size:,}, unlike {beyond[0]}.")
    for word in options.banned_words:
        spellings = vocabulary.encode(word), *map(vocabulary.encode_rest, (word, f" {word}"))
        if not spellings[0]:
            raise UserError(f"The banned word {excerpt(word)} has no tokens.")
        # What the vocabulary cannot spell, the model cannot say.
        runs |= {tuple(ids) for ids in spellings if ids and vocabulary.unknown_id not in ids}
    return sorted(runs)


def rules_for(options: DecodeOptions, pad_id: int | None, ends: Sequence[int]) -> list[Rule]:
    """The rules that the decode hparams ask for. Padding is never an output."""
    rules: list[Rule] = [] if pad_id is None or pad_id in ends else [Forbid([pad_id])]
    rules += [Forbid(ends, options.min_length)] if options.min_length and ends else []
    return [*rules, Renormalize()] if options.renormalize else rules


def is_among(ids: tf.Tensor, some: Sequence[int]) -> tf.Tensor:
    found = tf.equal(ids, some[0] if some else -1)
    return found | is_among(ids, some[1:]) if some[1:] else found
