"""The base of models that predict their targets one token at a time."""

import dataclasses
from typing import Any

import tensorflow as tf

from t2t.backend import primitives
from t2t.dims import BATCH, Dim
from t2t.errors import UserError, choose
from t2t.features import SCORED, SEGMENTS, Batch, Features, Padded
from t2t.hparams import HParams
from t2t.layers.distillation import optimal_completion_loss
from t2t.layers.dropout import drop_symbols
from t2t.layers.losses import CrossEntropy, cross_entropy
from t2t.layers.module import Context
from t2t.layers.tokens import Tokens
from t2t.models import encoding, heads
from t2t.models.model import Model, Outputs
from t2t.search.base import SearchRequest, Stepper
from t2t.search.options import DecodeOptions
from t2t.state import Slot, State, StateLayout

__all__ = ["T2TModel"]

_TIME = Dim("time")
_PADDING = Slot("prompt padding", (BATCH, Dim("one", 1)), tf.int32)
_DISTILLS = {"likelihood": False, "ocd": True}


class T2TModel(Model):
    """Supplies embeddings, the output head, the loss and decoding. A subclass writes `body`.

    Args:
        hparams: Its settings, from a set that starts from `basic_params1`.
        features: The fields of an example, by name.

    Attributes:
        hidden: The dim of embeddings and of what `body` returns.
        has_inputs: False for a language model.
        incremental: Set it in a subclass whose `body` keeps all it needs of earlier positions in
            the state, and lets neighbouring rows share a row of memory. Each decoding step then
            gives it one new position. Otherwise each gives it the whole prefix again, and one row
            of memory for each of its rows: slower, and right for any causal body.
    """

    incremental = False
    reads_at_once = False  # Though incremental, its body may be given a whole prompt.

    def __init__(self, hparams: HParams, features: Features) -> None:
        super().__init__(hparams, features)
        self.hidden = Dim("hidden_size", hparams.hidden_size)
        self.has_inputs = "inputs" in features
        self.target_embedding, self.head = encoding.target_tables(self, self.hidden)
        if self.has_inputs:
            self._embed_inputs = encoding.input_embedding(self, self.hidden, self.target_embedding)
        self._distills = choose("training_objective", hparams.training_objective, _DISTILLS)
        if self._distills:
            if not (self.has_inputs and features["targets"].is_sequence):
                raise UserError("training_objective=ocd needs inputs, and sequences as targets.")
            self.uses_custom_ops = True
        if not self.incremental:
            self._prefix = self.slot("prefix", [BATCH, _TIME, self.hidden])

    def encode(self, inputs: Padded, context: Context) -> Any:
        """Turns embedded inputs into the `memory` of `body`, once for each batch.

        Args:
            inputs: [batch, time, hidden], with its lengths.
            context: Says whether this is training, gives seeds, and takes further losses.

        Returns:
            Any nest of tensors with the batch first. By default it is `inputs` itself.
        """
        return inputs

    def body(
        self, targets: tf.Tensor, memory: Any, state: State, context: Context
    ) -> tuple[tf.Tensor, State]:
        """Maps [batch, time, hidden] to the same shape. No position may see a later one.

        Args:
            targets: The embedding of each position's previous token; at the first, that of the
                vocabulary's start id, or zeros.
            memory: What `encode` returned, or None for a language model.
            state: What came before `targets`. Return it, changed or not.
            context: Says whether this is training, gives seeds, and takes further losses.

        Returns:
            A tensor like `targets`, and the state.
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
        logits = self.head.logits(x.tensor)
        return heads.token_outputs(x, logits, labels, losses, scored_mask(self, batch))

    def logits(self, batch: Batch, context: Context) -> tf.Tensor:
        """Returns [batch, time, vocab]: the logits of each target, given the true ones before it.

        Args:
            batch: A `Padded` for the targets, and for any inputs.
            context: Says whether this is training, and gives seeds.
        """
        x = self._teacher_forced(batch, context)
        logits = self.head.logits(tf.reshape(x, [-1, self.hidden.size]))
        return tf.reshape(logits, [tf.shape(x)[0], tf.shape(x)[1], logits.shape[1]])

    def score(self, batch: Batch, context: Context) -> tf.Tensor:
        return tf.reduce_sum(self.token_scores(batch, context), 1)

    def token_scores(self, batch: Batch, context: Context) -> tf.Tensor:
        """Returns [batch, time]: each target's log-probability, or 0 where it is not predicted.

        Args:
            batch: A `Padded` for the targets, and for any inputs.
            context: Gives the dtype.
        """
        x, _, losses = self._predict(batch, context, smoothing=0.0)
        return -x.restore(losses.exact)

    def stepper(self, batch: Batch, context: Context) -> Stepper:
        """Encodes the inputs, and returns the step that a search repeats.

        Args:
            batch: A `Padded` for any inputs.
            context: Gives the dtype.
        """

        def step(ids: tf.Tensor, memory: Any, state: State) -> tuple[tf.Tensor, State]:
            time, padding = ids.shape[1] or tf.shape(ids)[1], None
            if self.skips_padding:
                count = tf.reduce_sum(tf.cast(ids < 0, tf.int32), 1, keepdims=True)
                padding = state.values[_PADDING.path] + count
                state, ids = state.write(_PADDING, padding), tf.maximum(ids, 0)
            x, own = self._embed_previous(ids, state.position, padding, context)
            if self.incremental:
                x, state = self.body(x, memory, state, dataclasses.replace(own, is_step=True))
            else:
                if memory is not None:
                    rows = tf.shape(ids)[0]
                    memory = tf.nest.map_structure(
                        lambda x: tf.repeat(x, rows // tf.shape(x)[0], 0), memory
                    )
                x, state = state.append(self._prefix, x, _TIME)
                x, _ = self.body(x, memory, State.start(), own)
            return self.head.logits(x[:, -1]), state._replace(position=state.position + time)

        if self.inventory.packed is not None and self.head is not self.target_embedding:
            # A graph drops this product. The largest matrix is thus packed first, and the rest can
            # take the memory that its float32 form leaves.
            self.head.logits(tf.zeros([1, self.hidden.size], context.dtype))
        slots = [*self.inventory.slots.values(), *[_PADDING] * self.skips_padding]
        at_once = self.reads_at_once or not self.incremental
        memory = self._memory(batch, context)
        return Stepper(step, memory, StateLayout(slots, context.dtype), at_once)

    def _embed_previous(
        self, ids: tf.Tensor, position: Any, starts: tf.Tensor | None, context: Context
    ) -> tuple[tf.Tensor, Context]:
        """The body's input and context. `starts` are where each row's texts do, if not at 0.

        At the start of a text stands the vocabulary's start id, or if it has none, zeros. Where
        the first id is given, the text starts only with that, so nothing sees what is before it.
        """
        vocabulary, time = self.vocabulary_of("targets"), ids.shape[1] or tf.shape(ids)[1]
        is_start = position + tf.range(time) == (0 if starts is None else starts)
        if vocabulary.start_id is None:
            x = self.target_embedding(ids, context.dtype)
            x *= tf.expand_dims(tf.cast(~is_start, x.dtype), -1)
        else:
            ids = tf.where(is_start, tf.cast(vocabulary.start_id, ids.dtype), ids)
            x = self.target_embedding(ids, context.dtype)
        if vocabulary.first_is_given:
            starts = tf.constant([[1]]) if starts is None else starts + 1
        return x, dataclasses.replace(context, segment_starts=starts)

    def _sample(self, batch: Batch, context: Context) -> Padded:
        """An output for each example, drawn without dropout, and little longer than its target."""
        lengths = batch["targets"].lengths
        keys = tf.random.stateless_uniform(
            tf.shape(lengths), context.next_seed(), 0, 2**31 - 1, tf.int32
        )
        no_prompts = Padded(batch["targets"].values[:, :0], 0 * lengths)
        longest = tf.shape(batch["targets"].values)[1]
        room = (longest + longest // 4 + 2,) * context.static_shapes
        request = SearchRequest(no_prompts, lengths + lengths // 4 + 2, keys, room=room)
        options = DecodeOptions.create("temperature=1")
        plain = Context(dtype=context.dtype, static_shapes=context.static_shapes)
        found = self.decode(batch, request, options, plain)
        return Padded(
            tf.cast(found.ids[:, 0], tf.int64), tf.where(lengths > 0, found.lengths[:, 0], 0)
        )

    def _memory(self, batch: Batch, context: Context) -> Any:
        if not self.has_inputs:
            return None
        return self.encode(self._embed_inputs(batch["inputs"], context), context)

    def _teacher_forced(self, batch: Batch, context: Context) -> tf.Tensor:
        targets, memory = batch["targets"], self._memory(batch, context)
        starts = _segment_starts(batch[SEGMENTS]) if SEGMENTS in batch else None
        known = targets.zero_padded
        if self.vocabulary_of("targets").languages:
            known = self._with_languages(known, memory, context)
        ids = tf.concat([0 * known[:, :1], known[:, :-1]], 1)  # A GPU cannot pad int64.
        previous, context = self._embed_previous(ids, 0, starts, context.over(targets.mask))
        previous = drop_symbols(previous, self.hparams.target_symbol_dropout, context)
        result = self.body(previous, memory, State.start(), context)
        if not isinstance(result, tuple) or result[0].shape[2:].as_list() != [self.hidden.size]:
            raise UserError(
                f"The `body` of {type(self).__name__} must return a tensor of "
                f"[batch, time, {self.hidden.size}] and the state."
            )
        return result[0]

    def _with_languages(self, ids: tf.Tensor, memory: Any, context: Context) -> tf.Tensor:
        """Where a text starts with the start id, the likeliest language takes its place."""
        vocabulary = self.vocabulary_of("targets")
        plain = Context(dtype=context.dtype, static_shapes=context.static_shapes)
        first, plain = self._embed_previous(ids[:, :1], 0, None, plain)
        logits = self.head.logits(self.body(first, memory, State.start(), plain)[0][:, 0])
        codes = tf.constant([*vocabulary.languages.values()], ids.dtype)
        detected = tf.gather(codes, tf.argmax(tf.gather(logits, codes, axis=1), 1))
        return tf.where(ids == vocabulary.start_id, detected[:, None], ids)

    def _predict(
        self, batch: Batch, context: Context, smoothing: float
    ) -> tuple[Tokens, tf.Tensor, CrossEntropy]:
        mask = scored_mask(self, batch)
        x = Tokens(self._teacher_forced(batch, context), mask, context.static_shapes)
        labels = x.select(batch["targets"].zero_padded)
        return x, labels, cross_entropy(x.tensor, self.head, labels, smoothing)


def scored_mask(model: Model, batch: Batch) -> tf.Tensor:
    """[batch, time]: the targets that are predicted, and are neither padding nor given."""
    mask = batch["targets"].mask
    if SCORED in batch:
        mask &= batch[SCORED].values > 0
    if (vocabulary := model.vocabulary_of("targets")).languages:
        mask &= batch["targets"].values != vocabulary.start_id
    if vocabulary.first_is_given:
        starts = _segment_starts(batch[SEGMENTS]) if SEGMENTS in batch else 0
        mask &= tf.range(tf.shape(mask)[1]) != starts
    return mask


def _segment_starts(segments: Padded) -> tf.Tensor:
    """[batch, time]: the first position with each position's number. Numbers rise along a row."""
    numbers = tf.where(segments.mask, segments.values, segments.values.dtype.max)
    return primitives.count_below(numbers, numbers)
