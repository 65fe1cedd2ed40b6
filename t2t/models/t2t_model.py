"""The base of models that predict their targets one token at a time."""

import dataclasses
from collections.abc import Callable
from typing import Any

import tensorflow as tf

from t2t.dims import BATCH, Dim
from t2t.errors import UserError, choose
from t2t.features import SEGMENTS, Batch, Features, Padded
from t2t.hparams import HParams
from t2t.layers.distillation import optimal_completion_loss
from t2t.layers.embedding import Embedding, InputEmbedding
from t2t.layers.losses import CrossEntropy, Sum, cross_entropy
from t2t.layers.module import Context
from t2t.layers.tokens import Tokens
from t2t.models import encoding
from t2t.models.model import Model, Outputs
from t2t.search.options import DecodeOptions
from t2t.search.strategy import search
from t2t.search.task import Hypotheses, Request, StepFunction, Task
from t2t.state import Slot, State, StateLayout

__all__ = ["T2TModel"]

_TIME = Dim("time")
_DISTILLS = {"likelihood": False, "ocd": True}


class T2TModel(Model):
    """Supplies embeddings, the output head, the loss and decoding. A subclass writes `body`.

    Attributes:
        hidden: The dim of embeddings and of what `body` returns.
        has_inputs: False for a language model.
        incremental: Set it in a subclass whose `body` keeps all it needs of earlier positions in
            the state, and lets neighbouring rows share a row of memory. Each decoding step then
            gives it one new position. Otherwise each gives it the whole prefix again, and one row
            of memory for each of its rows: slower, and right for any causal body.
    """

    incremental = False

    def __init__(self, hparams: HParams, features: Features) -> None:
        super().__init__(hparams, features)
        self.hidden = Dim("hidden_size", hparams.hidden_size)
        self.has_inputs = "inputs" in features
        vocab = self.vocab_dim("targets")
        tied = hparams.shared_embedding_and_softmax_weights
        self.target_embedding = Embedding(self, "embedding", vocab, self.hidden)
        self.head = self.target_embedding if tied else Embedding(self, "head", vocab, self.hidden)
        self._embed_inputs: Callable[[Padded, Context], Padded]
        if encoding.takes_frames(self):
            self._embed_inputs = encoding.frame_embedding(self, self.hidden)
        elif self.has_inputs:
            input_vocab = self.vocab_dim("inputs")
            self.input_embedding = (
                self.target_embedding
                if input_vocab == vocab and (hparams.shared_embedding or tied)
                else Embedding(self, "input_embedding", input_vocab, self.hidden)
            )
            self._embed_inputs = InputEmbedding(
                self, "inputs", self.input_embedding, features["inputs"], hparams.symbol_dropout
            )
        self._distills = choose("training_objective", hparams.training_objective, _DISTILLS)
        if self._distills:
            if not (self.has_inputs and features["targets"].is_sequence):
                raise UserError("training_objective=ocd needs inputs, and sequences as targets.")
            self.uses_custom_ops = True
        if not self.incremental:
            self._prefix = self.slot("prefix", [BATCH, _TIME, self.hidden])

    def encode(self, inputs: Padded, context: Context) -> Any:
        """Turns embedded inputs into the `memory` of `body`, once for each batch.

        The result is any nest of tensors with the batch first. By default it is `inputs` itself,
        whose values are [batch, time, hidden].
        """
        return inputs

    def body(
        self, targets: tf.Tensor, memory: Any, state: State, context: Context
    ) -> tuple[tf.Tensor, State]:
        """Maps [batch, time, hidden] to the same shape. No position may see a later one.

        Args:
            targets: The embedding of each position's previous token; zeros at the first.
            memory: What `encode` returned, or None for a language model.
            state: What came before `targets`. Return it, changed or not.
            context: Says whether this is training, gives seeds, and takes further losses.
        """
        raise UserError(f"{type(self).__name__} must define `body`.")

    def __call__(self, batch: Batch, context: Context) -> Outputs:
        targets = batch["targets"]
        if self._distills and context.training:
            samples = self._sample(batch, context)
            logits = self.logits({**batch, "targets": samples}, context)
            return Outputs({"ocd": optimal_completion_loss(logits, samples, targets)})
        smoothing = 0.0 if self._distills else self.hparams.label_smoothing
        x, labels, losses = self._predict(batch, context, smoothing)
        mask = tf.cast(targets.mask, tf.float32)
        tokens = tf.reduce_sum(mask)
        # A traced training step does not ask for the metrics, so it does not compute them.
        best = tf.argmax(self.head.logits(x.tensor), 1)
        wrong = x.restore(tf.cast(best != labels, tf.float32))
        errors = tf.reduce_sum(wrong, 1)
        is_example = tf.cast(targets.lengths > 0, tf.float32)
        all_right = is_example * tf.cast(errors == 0, tf.float32)
        return Outputs(
            {"cross_entropy": Sum(tf.reduce_sum(x.restore(losses.smoothed)), tokens)},
            {
                "log_perplexity": Sum(tf.reduce_sum(x.restore(losses.exact)), tokens),
                "accuracy": Sum(tokens - tf.reduce_sum(errors), tokens),
                "accuracy_per_sequence": Sum(tf.reduce_sum(all_right), tf.reduce_sum(is_example)),
            },
        )

    def logits(self, batch: Batch, context: Context) -> tf.Tensor:
        """[batch, time, vocab]: the logits of each target, given the true ones before it."""
        x = self._teacher_forced(batch, context)
        logits = self.head.logits(tf.reshape(x, [-1, self.hidden.size]))
        return tf.reshape(logits, [tf.shape(x)[0], tf.shape(x)[1], logits.shape[1]])

    def score(self, batch: Batch, context: Context) -> tf.Tensor:
        x, _, losses = self._predict(batch, context, smoothing=0.0)
        return -tf.reduce_sum(x.restore(losses.exact), 1)

    def decode(
        self, batch: Batch, request: Request, options: DecodeOptions, context: Context
    ) -> Hypotheses:
        step, memory = self._stepper(batch, context)
        slots = list(self.inventory.slots.values())
        return searched(self, step, memory, slots, request, options, context)

    def _stepper(self, batch: Batch, context: Context) -> tuple[StepFunction, Any]:
        """What a search needs: the step, and the memory to give it."""
        stepping = dataclasses.replace(context, is_step=True)

        def step(previous: tf.Tensor, memory: Any, state: State) -> tuple[tf.Tensor, State]:
            x = self.target_embedding(previous[:, None], context.dtype)
            x *= tf.cast(state.position > 0, x.dtype)
            if self.incremental:
                x, state = self.body(x, memory, state, stepping)
            else:
                if memory is not None:
                    rows = tf.size(previous)
                    memory = tf.nest.map_structure(
                        lambda x: tf.repeat(x, rows // tf.shape(x)[0], 0), memory
                    )
                x, state = state.append(self._prefix, x, _TIME)
                x, _ = self.body(x, memory, State.start(), context)
            return self.head.logits(x[:, -1]), state._replace(position=state.position + 1)

        return step, self._memory(batch, context)

    def _sample(self, batch: Batch, context: Context) -> Padded:
        """An output for each example, drawn without dropout, and little longer than its target."""
        lengths = batch["targets"].lengths
        keys = tf.random.stateless_uniform(
            tf.shape(lengths), context.next_seed(), 0, 2**31 - 1, tf.int32
        )
        no_prompts = Padded(batch["targets"].values[:, :0], 0 * lengths)
        request = Request(no_prompts, lengths + lengths // 4 + 2, keys)
        options = DecodeOptions.create("temperature=1")
        found = self.decode(batch, request, options, Context(dtype=context.dtype))
        return Padded(
            tf.cast(found.ids[:, 0], tf.int64), tf.where(lengths > 0, found.lengths[:, 0], 0)
        )

    def _memory(self, batch: Batch, context: Context) -> Any:
        if not self.has_inputs:
            return None
        return self.encode(self._embed_inputs(batch["inputs"], context), context)

    def _teacher_forced(self, batch: Batch, context: Context) -> tf.Tensor:
        targets, memory = batch["targets"], self._memory(batch, context)
        previous = self.target_embedding(targets.zero_padded[:, :-1], context.dtype)
        previous, starts = tf.pad(previous, [[0, 0], [1, 0], [0, 0]]), None
        if SEGMENTS in batch:
            starts = _segment_starts(batch[SEGMENTS], context)
            previous *= tf.cast(starts != tf.range(tf.shape(starts)[1]), previous.dtype)[..., None]
        result = self.body(previous, memory, State.start(), context.over(targets.mask, starts))
        if not isinstance(result, tuple) or result[0].shape[2:].as_list() != [self.hidden.size]:
            raise UserError(
                f"The `body` of {type(self).__name__} must return a tensor of "
                f"[batch, time, {self.hidden.size}] and the state."
            )
        return result[0]

    def _predict(
        self, batch: Batch, context: Context, smoothing: float
    ) -> tuple[Tokens, tf.Tensor, CrossEntropy]:
        targets = batch["targets"]
        x = Tokens(self._teacher_forced(batch, context), targets.mask, context.static_shapes)
        labels = x.select(targets.zero_padded)
        return x, labels, cross_entropy(x.tensor, self.head, labels, smoothing)


def searched(
    model: Model,
    step: StepFunction,
    memory: Any,
    slots: list[Slot],
    request: Request,
    options: DecodeOptions,
    context: Context,
) -> Hypotheses:
    vocabulary, layout = model.features["targets"].vocabulary, StateLayout(slots, context.dtype)
    assert vocabulary is not None
    size, eos_id = vocabulary.vocab_size, vocabulary.eos_id
    return search(Task(step, memory, layout, request, options, size, eos_id))


def _segment_starts(segments: Padded, context: Context) -> tf.Tensor:
    """[batch, time]: the first position with each position's number. Numbers rise along a row."""
    numbers = tf.where(segments.mask, segments.values, segments.values.dtype.max)
    if context.placement.is_mesh:  # DTensor has no search.
        return tf.reduce_sum(tf.cast(numbers[:, None, :] < numbers[:, :, None], tf.int32), 2)
    return tf.searchsorted(numbers, numbers)
