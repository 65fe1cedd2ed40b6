"""Rules that change the scores of the next token, before a search takes the best of them."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import tensorflow as tf

from t2t.search.options import DecodeOptions

__all__ = ["Rule", "SoFar"]


class SoFar(NamedTuple):
    """What a search has found before this step.

    Attributes:
        ids: [batch, beam, time], with any prompt.
        generated: [batch, 1, 1]: how many of them follow the prompt. It is negative within that.
    """

    ids: tf.Tensor
    generated: tf.Tensor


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


def rules_for(options: DecodeOptions, pad_id: int | None, ends: Sequence[int]) -> list[Rule]:
    """The rules that the decode hparams ask for. Padding is never an output."""
    rules: list[Rule] = [] if pad_id is None or pad_id in ends else [Forbid([pad_id])]
    return [*rules, Forbid(ends, options.min_length)] if options.min_length and ends else rules


def is_among(ids: tf.Tensor, some: Sequence[int]) -> tf.Tensor:
    found = tf.equal(ids, some[0] if some else -1)
    return found | is_among(ids, some[1:]) if some[1:] else found
