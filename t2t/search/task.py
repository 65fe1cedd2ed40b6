"""What every search is given, and what it returns."""

import dataclasses
import math
from collections.abc import Callable
from typing import NamedTuple

import tensorflow as tf

from t2t.features import PAD_ID, Padded
from t2t.search.options import DecodeOptions
from t2t.state import State, StateLayout

# Maps the previous ids, of [rows], and the state to float32 logits, of [rows, vocab], and the next
# state. The rows are the hypotheses of the first example, then those of the second, and so on.
StepFunction = Callable[[tf.Tensor, State], tuple[tf.Tensor, State]]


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

    def best(self, count: int, by: tf.Tensor | None = None) -> "Hypotheses":
        """The `count` with the highest score, or the highest `by`, in that order."""
        _, order = tf.math.top_k(self.scores if by is None else by, count)
        return Hypotheses(*(take(part, order) for part in self))


@dataclasses.dataclass(frozen=True)
class Task:
    step: StepFunction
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

    def log_probs(self, previous: tf.Tensor, state: State) -> tuple[tf.Tensor, State]:
        """Steps from ids of [batch, beam] to [batch, beam, vocab], with -inf where forbidden.

        What is left is not normalised again, so a hypothesis keeps the model's own probability.
        """
        position, prompts = state.position, self.request.prompts
        logits, state = self.step(tf.reshape(previous, [-1]), state)
        log_probs = tf.nn.log_softmax(logits)
        log_probs = tf.reshape(log_probs, [-1, self.options.beam_size, self.vocab_size])
        if self.eos_id is None:
            return log_probs, state
        ids = tf.range(self.vocab_size)
        generated = self.generated(position)[:, :, None]
        forbidden = tf.equal(ids, PAD_ID)
        if self.options.min_length:
            forbidden |= self.is_eos(ids) & (generated < self.options.min_length)
        log_probs += tf.where(forbidden, -math.inf, 0.0)

        def prompted() -> tf.Tensor:
            is_next = tf.equal(ids, tf.cast(prompts.values[:, position, None, None], tf.int32))
            return tf.where(generated < 0, tf.where(is_next, 0.0, -math.inf), log_probs)

        in_prompt = position < tf.shape(prompts.values)[1]
        return tf.cond(in_prompt, prompted, lambda: log_probs), state


def take(values: tf.Tensor, beams: tf.Tensor) -> tf.Tensor:
    """Picks `values[b, beams[b, k]]`."""
    return tf.gather(values, beams, batch_dims=1)
