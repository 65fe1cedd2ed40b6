"""What every search is given, and what it returns."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import tensorflow as tf

from t2t.features import PAD_ID, Padded
from t2t.ops import fused
from t2t.search.options import DecodeOptions
from t2t.state import State, StateLayout

# Maps the previous ids, of [rows], the memory and the state to float32 logits, of [rows, vocab],
# and the next state. The rows are the first example's hypotheses, then the second's, and so on.
StepFunction = Callable[[tf.Tensor, Any, State], tuple[tf.Tensor, State]]


# A key's multiples of this add to the seed, so that a new seed needs no new graph.
KEYS_A_SEED = 2**31


class Request(NamedTuple):
    """What differs between the examples of a batch."""

    prompts: Padded  # Ids that the output must start with. They cost nothing.
    limits: tf.Tensor  # [batch], the most tokens to add to the prompt.
    keys: tf.Tensor  # [batch], what an example's random draws depend on, besides the seed.


class Hypotheses(NamedTuple):
    """The best first. A score of -inf marks a place for which there was no hypothesis."""

    ids: tf.Tensor  # [batch, beam, time], with the prompt and end of sentence.
    lengths: tf.Tensor  # [batch, beam]
    scores: tf.Tensor  # [batch, beam]

    @classmethod
    def none(cls, batch: tf.Tensor, beam: int, score: float = -math.inf) -> "Hypotheses":
        lengths = tf.zeros([batch, beam], tf.int32)
        return cls(tf.zeros([batch, beam, 0], tf.int32), lengths, tf.fill([batch, beam], score))

    def best(self, count: int, by: tf.Tensor | None = None) -> "Hypotheses":
        """The `count` with the highest score, or the highest `by`, in that order."""
        _, order = tf.math.top_k(self.scores if by is None else by, count)
        return Hypotheses(*(take(part, order) for part in self))


@dataclasses.dataclass(frozen=True)
class Task:
    step: StepFunction
    memory: Any  # A nest of tensors that have a row for each example, or None.
    layout: StateLayout
    request: Request
    options: DecodeOptions
    vocab_size: int
    eos_id: int | None

    def generated(self, position: tf.Tensor) -> tf.Tensor:
        """[batch, 1]: how many tokens follow the prompt, before `position`. Negative within it."""
        return (position - self.request.prompts.lengths)[:, None]

    def is_eos(self, ids: tf.Tensor) -> tf.Tensor:
        return tf.equal(ids, -1 if self.eos_id is None else self.eos_id)

    def candidates(
        self, previous: tf.Tensor, state: State, count: int
    ) -> tuple[tf.Tensor, tf.Tensor, State]:
        """Steps from ids of [batch, beam]. Returns log-probabilities, their ids, and the state.

        Both are [batch, beam, n], and hold the `count` likeliest ids that are allowed. The others
        have -inf. What is left is not normalised again, so a hypothesis keeps the model's own
        probability. While an example's hypotheses are all alike, a beam of 1 may stand for them.
        """
        position, prompts = state.position, self.request.prompts
        logits, state = self.step(tf.reshape(previous, [-1]), self.memory, state)
        count = min(count + 2, self.vocab_size)  # Padding and the end may be forbidden.
        shape = [-1, previous.shape[1] or tf.shape(previous)[1], count]
        log_probs, ids = (tf.reshape(each, shape) for each in likeliest(logits, count))
        if self.eos_id is None:
            return log_probs, ids, state
        generated = self.generated(position)[:, :, None]
        forbidden = tf.equal(ids, PAD_ID)
        if self.options.min_length:
            forbidden |= self.is_eos(ids) & (generated < self.options.min_length)
        log_probs += tf.where(forbidden, -math.inf, 0.0)
        if prompts.values.shape[1] == 0:
            return log_probs, ids, state
        last = tf.shape(prompts.values)[1]
        forced = tf.pad(prompts.values, [[0, 0], [0, 1]])[:, tf.minimum(position, last), None, None]
        only_first = tf.constant([0.0] + [-math.inf] * (count - 1))
        ids = tf.where(generated < 0, tf.cast(forced, tf.int32), ids)
        return tf.where(generated < 0, only_first, log_probs), ids, state


def likeliest(logits: tf.Tensor, count: int) -> tuple[tf.Tensor, tf.Tensor]:
    """The `count` highest log-probabilities of each row, and their ids. All come in id order."""
    if count == logits.shape[1]:
        return tf.nn.log_softmax(logits), tf.broadcast_to(tf.range(count), tf.shape(logits))
    # The kernel sorts by insertion, which is for a few.
    if count <= 256 and (library := fused.kernels()):
        return library.t2t_likeliest(logits, count)
    return tf.math.top_k(tf.nn.log_softmax(logits), count)


def take(values: tf.Tensor, beams: tf.Tensor) -> tf.Tensor:
    """Picks `values[b, beams[b, k]]`."""
    return tf.gather(values, beams, batch_dims=1)
