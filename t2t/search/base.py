"""What every search is given, the part of a step that all share, and what they return."""

import abc
import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Self

import tensorflow as tf

from t2t.backend import primitives
from t2t.features import Padded
from t2t.search.options import DecodeOptions
from t2t.search.rules import Rule, SoFar
from t2t.state import State, StateLayout

# A key's multiples of this add to the seed, so that a new seed needs no new graph.
KEYS_A_SEED = 2**31


class Stepper(NamedTuple):
    """A model that has read a batch of inputs, and gives the logits of one token at a time.

    Attributes:
        step: Maps the previous ids, of [rows], the memory and the state to float32 logits, of
            [rows, vocab], and the next state. The rows are the first example's hypotheses, then
            the second's, and so on. At position 0 it ignores the ids.
        memory: A nest of tensors that have a row for each example, or None.
        layout: Of the state.
    """

    step: Callable[[tf.Tensor, Any, State], tuple[tf.Tensor, State]]
    memory: Any
    layout: StateLayout


class SearchRequest(NamedTuple):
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


class Progress(NamedTuple):
    """All of it has the batch first. A step changes nothing of an example that has finished."""

    previous: tf.Tensor  # [batch, beam], the last ids.
    running: tf.Tensor  # [batch, beam], or [batch, 1] where an example's all stop at once.
    alive: Hypotheses
    own: Any  # Whatever else the search keeps.


@dataclasses.dataclass(frozen=True)
class Search(abc.ABC):
    """A step and a list of rules. Its methods take and return tensors, so any loop can drive it.

    Attributes:
        ends: The ids that end a hypothesis.
    """

    stepper: Stepper
    request: SearchRequest
    options: DecodeOptions
    rules: Sequence[Rule]
    ends: Sequence[int]

    @abc.abstractmethod
    def _first(self, batch: tf.Tensor) -> Progress: ...

    @abc.abstractmethod
    def step(self, progress: Progress, state: State) -> tuple[Progress, State]:
        """Adds one token to each hypothesis that is running."""

    @abc.abstractmethod
    def result(self, progress: Progress) -> Hypotheses:
        """The best so far. It is final for an example that is not running."""

    def start(self) -> tuple[Progress, State]:
        progress = self._first(tf.shape(self.request.limits)[0])
        return progress, self.stepper.layout.zeros(tf.size(progress.previous))

    def given(self) -> tuple[SearchRequest, list[tf.Tensor]]:
        """All its tensors. Each has a row for each example."""
        return self.request, [x for x in tf.nest.flatten(self.stepper.memory) if tf.is_tensor(x)]

    def on(self, given: tuple[SearchRequest, list[tf.Tensor]]) -> Self:
        """The same search with other tensors, such as those of fewer examples."""
        new, old = iter(given[1]), self.stepper.memory
        memory = tf.nest.map_structure(lambda x: next(new) if tf.is_tensor(x) else x, old)
        stepper = self.stepper._replace(memory=memory)
        return dataclasses.replace(self, request=given[0], stepper=stepper)

    def _generated(self, position: tf.Tensor) -> tf.Tensor:
        """[batch, 1]: how many tokens follow the prompt, before `position`. Negative within it."""
        return (position - self.request.prompts.lengths)[:, None]

    def _candidates(
        self, progress: Progress, state: State, count: int | None
    ) -> tuple[tf.Tensor, tf.Tensor, State]:
        """Steps the model. Returns log-probabilities, their ids, and the state.

        Both are [batch, beam, n], and hold at least the `count` best under the rules, or all. While
        an example's hypotheses are all alike, a beam of 1 may stand for them.
        """
        position, prompts, previous = state.position, self.request.prompts, progress.previous
        logits, state = self.stepper.step(tf.reshape(previous, [-1]), self.stepper.memory, state)
        vocab, beam = logits.shape[1], previous.shape[1] or tf.shape(previous)[1]
        count = min((count or vocab) + sum(rule.lowers or vocab for rule in self.rules), vocab)
        if count < vocab:
            found = primitives.top_k(logits, count)
        else:
            found = tf.nn.log_softmax(logits), tf.broadcast_to(tf.range(vocab), tf.shape(logits))
        log_probs, ids = (tf.reshape(each, [-1, beam, count]) for each in found)
        so_far = SoFar(progress.alive.ids[:, :beam], self._generated(position)[:, :, None])
        for rule in self.rules:
            log_probs = rule(log_probs, ids, so_far)
        if prompts.values.shape[1] == 0:
            return log_probs, ids, state
        # Within its prompt, an example has one choice, which costs nothing.
        last, in_prompt = tf.shape(prompts.values)[1], so_far.generated < 0
        forced = tf.pad(prompts.values, [[0, 0], [0, 1]])[:, tf.minimum(position, last), None, None]
        only_first = tf.constant([0.0] + [-math.inf] * (count - 1))
        ids = tf.where(in_prompt, tf.cast(forced, tf.int32), ids)
        return tf.where(in_prompt, only_first, log_probs), ids, state


def take(values: tf.Tensor, beams: tf.Tensor) -> tf.Tensor:
    """Picks `values[b, beams[b, k]]`."""
    return tf.gather(values, beams, batch_dims=1)
