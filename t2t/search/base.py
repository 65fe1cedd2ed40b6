"""What every search is given, the part of a step that all share, and what they return."""

import abc
import dataclasses
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, Self

import tensorflow as tf

from t2t.backend import primitives
from t2t.features import Padded
from t2t.search.options import DecodeOptions
from t2t.search.rules import Rule, SoFar, is_among
from t2t.state import State, StateLayout

# A key's multiples of this add to the seed, so that a new seed needs no new graph.
KEYS_A_SEED = 2**31


class Stepper(NamedTuple):
    """A model that has read a batch of inputs, and gives the logits of one token at a time.

    Attributes:
        step: Maps the latest ids, of [rows, 1], the memory and the state to float32 logits, of
            [rows, vocab], and the next state. The rows are the first example's hypotheses, then
            the second's, and so on. It ignores the id at position 0, and uses up the state.
        memory: A nest of tensors that have a row for each example, or None.
        layout: Of the state.
        at_once: Whether its first step may have several positions, and so read a whole prompt.
    """

    step: Callable[[tf.Tensor, Any, State], tuple[tf.Tensor, State]]
    memory: Any
    layout: StateLayout
    at_once: bool = False


class SearchRequest(NamedTuple):
    """What differs between the examples of a batch."""

    prompts: Padded  # Ids that the output must start with. They cost nothing.
    limits: tf.Tensor  # [batch], the most tokens to add to the prompt.
    keys: tf.Tensor  # [batch], what an example's random draws depend on, besides the seed.
    heat: tuple[tf.Tensor, ...] = ()  # [batch] each, a temperature and a top_p for the options'.
    room: tuple[tf.Tensor, ...] = ()  # Under XLA, one scalar: the most tokens, with any prompt.


class Hypotheses(NamedTuple):
    """The best first. A score of -inf marks a place for which there was no hypothesis."""

    ids: tf.Tensor  # [batch, beam, time], with the prompt and end of sentence.
    lengths: tf.Tensor  # [batch, beam]
    scores: tf.Tensor  # [batch, beam]

    @classmethod
    def none(cls, batch: tf.Tensor, beam: int) -> "Hypotheses":
        lengths = tf.zeros([batch, beam], tf.int32)
        return cls(tf.zeros([batch, beam, 0], tf.int32), lengths, tf.fill([batch, beam], -math.inf))

    def starting_with(self, ids: tf.Tensor) -> "Hypotheses":
        """For empty ones, and ids of [batch, time]."""
        every = tf.tile(tf.cast(ids, tf.int32)[:, None], [1, self.lengths.shape[1], 1])
        return self._replace(ids=every, lengths=self.lengths + tf.shape(ids)[1])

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
        forced: The ids that each output starts with. They count as generated, and cost nothing.
        slides: Whether ids keep their size: they start as -1, and each step moves them left.
    """

    stepper: Stepper
    request: SearchRequest
    options: DecodeOptions
    rules: Sequence[Rule]
    ends: Sequence[int]
    forced: Sequence[int] = ()
    slides: bool = False

    @abc.abstractmethod
    def _first(self, none: Hypotheses) -> Progress: ...

    @abc.abstractmethod
    def step(self, progress: Progress, state: State) -> tuple[Progress, State]:
        """Adds one token to each hypothesis that is running."""

    @abc.abstractmethod
    def result(self, progress: Progress) -> Hypotheses:
        """The best so far. It is final for an example that is not running."""

    @abc.abstractmethod
    def stop(self, progress: Progress, which: tf.Tensor) -> Progress:
        """Ends the live hypotheses that [batch, beam] marks, as an end id would have."""

    def start(self) -> tuple[Progress, State]:
        none = Hypotheses.none(tf.shape(self.request.limits)[0], self.options.beam_size)
        if self.reads_prompts:  # As much as all of them have. The rest is forced, step by step.
            values, lengths = self.request.prompts
            none = none.starting_with(values[:, : tf.reduce_min(lengths)])
        progress = self._first(none)
        return progress, self.stepper.layout.zeros(tf.size(progress.previous))

    @property
    def reads_prompts(self) -> bool:
        return self.stepper.at_once and self.request.prompts.values.shape[1] != 0

    def given(self) -> tuple[SearchRequest, list[tf.Tensor]]:
        """All its tensors. Each has a row for each example."""
        return self.request, [x for x in tf.nest.flatten(self.stepper.memory) if tf.is_tensor(x)]

    def on(self, given: tuple[SearchRequest, list[tf.Tensor]]) -> Self:
        """The same search with other tensors, such as those of fewer examples."""
        new, old = iter(given[1]), self.stepper.memory
        memory = tf.nest.map_structure(lambda x: next(new) if tf.is_tensor(x) else x, old)
        stepper = self.stepper._replace(memory=memory)
        return dataclasses.replace(self, request=given[0], stepper=stepper)

    def _generated(self, progress: Progress) -> tf.Tensor:
        """[batch, 1]: how many tokens follow the prompt so far. It is negative within that."""
        return (tf.reduce_max(progress.alive.lengths, 1) - self.request.prompts.lengths)[:, None]

    def _longer(self, ids: tf.Tensor, new: tf.Tensor) -> tf.Tensor:
        """Adds [batch, beam] to [batch, beam, time]."""
        return tf.concat([ids[:, :, 1:] if self.slides else ids, new[..., None]], 2)

    def _is_end(self, ids: tf.Tensor, generated: tf.Tensor) -> tf.Tensor:
        """A chat's prompt holds ends too."""
        return is_among(ids, self.ends) & (generated > 0)

    def _candidates(
        self, progress: Progress, state: State, count: int | None
    ) -> tuple[tf.Tensor, tf.Tensor, State]:
        """Steps the model. Returns log-probabilities, their ids, and the state.

        Both are [batch, beam, n], and hold at least the `count` best under the rules, or all. While
        an example's hypotheses are all alike, a beam of 1 may stand for them.
        """
        beam = progress.previous.shape[1] or tf.shape(progress.previous)[1]
        so_far, unread = progress.alive.ids[:, :beam], tf.reshape(progress.previous, [-1, 1])
        if self.reads_prompts:
            unread = tf.pad(so_far, [[0, 0], [0, 0], [1, 0]])[:, :, state.position :]
            unread = tf.reshape(unread, [-1, tf.shape(unread)[2]])
        logits, state = self.stepper.step(unread, self.stepper.memory, state)
        vocab, generated = logits.shape[1], self._generated(progress)[:, :, None]
        count = min((count or vocab) + sum(rule.lowers or vocab for rule in self.rules), vocab)
        if count < vocab:
            found = primitives.top_k(logits, count)
        else:
            found = tf.nn.log_softmax(logits), tf.broadcast_to(tf.range(vocab), tf.shape(logits))
        log_probs, ids = (tf.reshape(each, [-1, beam, count]) for each in found)
        partition = tf.reshape(tf.reduce_max(logits, 1), [-1, beam]) - tf.reduce_max(log_probs, 2)
        for rule in self.rules:
            log_probs = rule(log_probs, ids, SoFar(so_far, generated, partition[..., None]))
        only_first = tf.constant([0.0] + [-math.inf] * (count - 1))
        for applies, choice in self._choices_made(generated):
            ids, log_probs = (
                tf.where(applies, choice, ids),
                tf.where(applies, only_first, log_probs),
            )
        return log_probs, ids, state

    def _choices_made(self, generated: tf.Tensor) -> Iterator[tuple[tf.Tensor, Any]]:
        """Where an example has only one id to choose, and that id. Both are [batch, 1, 1]."""
        prompts, limits = self.request.prompts, self.request.limits[:, None, None]
        if prompts.values.shape[1] != 0:
            padded = tf.pad(tf.cast(prompts.values, tf.int32), [[0, 0], [0, 1]])
            yield (
                generated < 0,
                take(padded, tf.minimum(generated, 0) + prompts.lengths[:, None, None]),
            )
        if self.forced:
            place = tf.clip_by_value(generated, 0, len(self.forced) - 1)
            yield place == generated, tf.gather(self.forced, place)
        if self.options.force_end and self.ends:
            yield generated == limits - 1, self.ends[0]


def take(values: tf.Tensor, beams: tf.Tensor) -> tf.Tensor:
    """Picks `values[b, beams[b, k]]`."""
    return tf.gather(values, beams, batch_dims=1)
