"""Encoders that score every frame at once, under CTC or another sequence loss."""

import dataclasses
import math

import tensorflow as tf

from t2t import registry
from t2t.bridge.server import Server
from t2t.dims import Dim
from t2t.errors import UserError
from t2t.features import Batch, Features, Padded
from t2t.hparams import HParams
from t2t.layers import stacks, topologies
from t2t.layers.dense import Dense
from t2t.layers.dropout import dropout
from t2t.layers.frames import FrameEmbedding
from t2t.layers.losses import Sum
from t2t.layers.module import Context, overrides
from t2t.layers.transducer import Transducer
from t2t.models import encoding, lstm, transformer
from t2t.models.basic_hparams import batch_frames
from t2t.models.model import Model, Outputs
from t2t.models.sequence_losses import SequenceLoss, SequenceLossHParams
from t2t.search.base import Hypotheses, SearchRequest
from t2t.search.options import DecodeOptions

__all__ = [
    "CtcModel",
    "conformer_ctc_speech",
    "conformer_transducer_speech",
    "lstm_ctc_speech",
    "lstm_ctc_tiny",
    "transformer_ctc_speech",
    "transformer_ctc_tiny",
]


class CtcModel(Model):
    """Supplies embeddings, the output layer, the loss and decoding. A subclass writes `body`.

    Each position of the input gives `upsample_inputs` frames, so that targets can be longer than
    inputs. They are split off after the encoder, which is cheaper than before it (Libovický and
    Helcl, 2018). The blank is id 0, and the end of sentence is not predicted.

    Args:
        hparams: Its settings, from a set such as `lstm_ctc_tiny`.
        features: The fields of an example, by name.
    """

    uses_custom_ops = True
    # Of the parts that the output of `body` is made of, such as an LSTM's two directions.
    _output_parts = 1

    def __init__(self, hparams: HParams, features: Features) -> None:
        super().__init__(hparams, features)
        self.hidden = Dim("hidden_size", hparams.hidden_size)
        self.loss = SequenceLoss(self)
        self.has_text_outputs = self.loss.topology is not None
        self._embed_inputs = encoding.input_embedding(self, self.hidden)
        self._around = encoding.AroundEncoder(self, self.hidden)
        encoded = self._output_parts * (self.hidden // self._output_parts)
        self.head = Dense(self, "head", encoded, hparams.upsample_inputs * self.loss.classes)

    def body(self, inputs: Padded, context: Context) -> Padded:
        """Returns the encoded inputs, with the same dims and any lengths.

        Args:
            inputs: [batch, time, hidden], with its lengths.
            context: Says whether this is training, and gives seeds.
        """
        raise UserError(f"{type(self).__name__} must define `body`.")

    @property
    def topology(self) -> topologies.Topology:
        if self.loss.topology is None:
            raise UserError("With num_frame_classes a model gives frame scores, and no text.")
        return self.loss.topology

    def frame_logits(self, batch: Batch, context: Context) -> Padded:
        """Returns float32 [batch, frames, classes], with its lengths.

        Args:
            batch: A `Padded` for the inputs.
            context: Says whether this is training, and gives seeds.
        """
        embedded = self._embed_inputs(batch["inputs"], context)
        return self._logits(self._around(lambda x: self.body(x, context), embedded, context))

    def _logits(self, x: Padded) -> Padded:
        logits = tf.cast(self.head(x.values), tf.float32)
        logits = tf.reshape(logits, [tf.shape(logits)[0], -1, self.loss.classes.size])
        if self.has_text_outputs:
            logits = tf.nn.bias_add(logits, self.topology.bias)
        return Padded(logits, x.lengths * self.hparams.upsample_inputs)

    def frame_scores(self, batch: Batch, context: Context) -> Padded:
        if isinstance(self.loss.topology, Transducer):
            raise UserError("A transducer's frames have no scores of their own, without labels.")
        return self.loss.log_probs(self.frame_logits(batch, context))

    def search_scores(self, batch: Batch, context: Context) -> Padded:
        return self._log_probs_and_scores(batch, context)[1]

    def use_server(self, server: Server | None) -> None:
        self.loss.server = server

    def _labels(self, batch: Batch) -> Padded:
        return topologies.without_end(batch["targets"], self.topology.end)

    def _log_probs_and_scores(self, batch: Batch, context: Context) -> tuple[Padded, Padded]:
        log_probs = self.loss.log_probs(self.frame_logits(batch, context))
        return log_probs, self.loss.scores(log_probs, context)

    def __call__(self, batch: Batch, context: Context) -> Outputs:
        log_probs, scores = self._log_probs_and_scores(batch, context)
        outputs = self.loss(log_probs, scores, batch)
        if context.training or not self.has_text_outputs:
            return outputs
        targets, labels = batch["targets"], self._labels(batch)
        exact, _ = encoding.transcript_loss(self.topology.log_total(log_probs, labels), targets)
        [(found, _)] = self.topology.search(scores, 1, 0.0)
        width = tf.minimum(tf.shape(found.values)[1], tf.shape(labels.values)[1])
        agree = tf.reduce_all(found.values[:, :width] == labels.zero_padded[:, :width], 1)
        is_example = targets.lengths > 0
        right = agree & (found.lengths == labels.lengths) & is_example
        accuracy = Sum(tf.math.count_nonzero(right), tf.math.count_nonzero(is_example))
        metrics = {"log_perplexity": exact, "accuracy_per_sequence": accuracy}
        return dataclasses.replace(outputs, metrics={**metrics, **outputs.metrics})

    def score(self, batch: Batch, context: Context) -> tf.Tensor:
        log_probs, _ = self._log_probs_and_scores(batch, context)
        return self.topology.log_total(log_probs, self._labels(batch))

    def align(self, batch: Batch, context: Context) -> topologies.Path | topologies.Emissions:
        """Returns the best path that spells the targets: `labels`, `closes` and `score`.

        A transducer gives the `frames` of the labels, and the `score`.

        Args:
            batch: A `Padded` for the inputs and for the targets.
            context: Gives the dtype.
        """
        _, scores = self._log_probs_and_scores(batch, context)
        return self.topology.align(scores, self._labels(batch))

    def decode(
        self, batch: Batch, request: SearchRequest, options: DecodeOptions, context: Context
    ) -> Hypotheses:
        # Each hypothesis is scored over all its alignments, and ranked by that.
        if options.temperature or options.min_length:
            raise UserError("A CTC model can neither sample nor keep to a min_length.")
        log_probs, scores = self._log_probs_and_scores(batch, context)
        beam, penalty, rows = options.beam_size, options.insertion_penalty, []
        searched = self.topology.search(scores, beam, penalty)
        widest = tf.reduce_max([tf.shape(labels.values)[1] for labels, _ in searched])
        for labels, exists in searched:
            room = tf.maximum(tf.shape(scores.values)[1], widest) + 1
            ids = tf.pad(labels.values, [[0, 0], [0, room - tf.shape(labels.values)[1]]])
            ids = tf.cast(ids, tf.int32) + tf.one_hot(labels.lengths, room, self.topology.end, 0)
            score = tf.where(exists, self.topology.log_total(log_probs, labels), -math.inf)
            rows.append((ids, tf.minimum(labels.lengths + 1, request.limits), score))
        rows += [(*rows[0][:2], rows[0][2] - math.inf)] * (beam - len(rows))
        found = Hypotheses(*(tf.stack(part, 1) for part in zip(*rows, strict=True)))
        return found.best(beam, found.scores - penalty * tf.cast(found.lengths, tf.float32))


@registry.register_model
class LstmCtc(CtcModel):
    """A bidirectional LSTM under the CTC loss (Graves et al., 2006)."""

    _output_parts = 2

    def __init__(self, hparams: HParams, features: Features) -> None:
        super().__init__(hparams, features)
        self.encoder = lstm.make_encoder(self, self.hidden)

    def body(self, inputs: Padded, context: Context) -> Padded:
        x, _ = self.encoder(inputs, context)
        return Padded(dropout(x.values, self.hparams.dropout, context), x.lengths)


@registry.register_model
class TransformerCtc(transformer.TransformerParts, CtcModel):
    """The Transformer's encoder under the CTC loss."""

    def __init__(self, hparams: HParams, features: Features) -> None:
        super().__init__(hparams, features)
        self.encoder = stacks.Encoder(self, "encoder", self.block_options("encoder"))
        self._entry = None
        if hparams.pos == "conv":
            self._entry = transformer.StackEntry(self, "encoder_entry", self.encoder.options)
        usual = hparams.default_decode_hparams or "beam_size=1" * self.is_causal
        self.decode_defaults = DecodeOptions.defaults_in(usual)

    def body(self, inputs: Padded, context: Context) -> Padded:
        x = self._stack_input(inputs.values, 0, context.over(inputs.mask), self._entry)
        return self.encoder(Padded(x, inputs.lengths), context)

    @property
    def is_causal(self) -> bool:
        """Whether `go_on` gives what the whole recording would."""
        is_ours = not overrides(self, TransformerCtc, "body", "frame_logits")
        is_local = isinstance(self._embed_inputs, FrameEmbedding) and not self.hparams.chunk_size
        return is_ours and is_local and self.encoder.options.chunk > 0

    def go_on(
        self, frames: tf.Tensor, start: tf.Tensor, pasts: list[tf.Tensor], context: Context
    ) -> tuple[tf.Tensor, list[tf.Tensor]]:
        # The scores of the next chunks, from position `start`, and the encoder's next `pasts`.
        # Before and after their frames stand those of one more position, or zeros.
        embedded = self._embed_inputs(Padded(frames, tf.shape(frames)[1:2]), context)
        x = self._stack_input(embedded.values[:, 1:-1], start, context)
        x, pasts = self.encoder.go_on(x, pasts, context)
        log_probs = self.loss.log_probs(self._logits(Padded(x, tf.shape(x)[1:2])))
        return self.loss.scores(log_probs, context).values, pasts


@registry.register_hparams
def lstm_ctc_tiny() -> HParams:
    """2 bidirectional layers of width 192, and 2 frames for each input."""
    hparams = lstm.lstm_seq2seq_tiny()
    hparams.num_hidden_layers = 2
    return hparams.include_built_in(SequenceLossHParams)


@registry.register_hparams
def transformer_ctc_tiny() -> HParams:
    """4 layers of width 128 with rotary positions, and 2 frames for each input."""
    hparams = transformer.transformer_tiny()
    hparams.num_hidden_layers = 4
    hparams.filter_size = 256
    hparams.pos = "rotary"
    hparams.batch_size = 800
    hparams.min_length_bucket = 4
    hparams.learning_rate_schedule = "constant*linear_warmup*rsqrt_normalized_decay"
    hparams.learning_rate_constant = 0.003
    hparams.learning_rate_warmup_steps = 200
    return hparams.include_built_in(SequenceLossHParams)


@registry.register_hparams
def lstm_ctc_speech() -> HParams:
    """3 bidirectional layers of width 256, and an output for every 3 frames."""
    hparams = batch_frames(lstm_ctc_tiny())
    hparams.num_hidden_layers = 3
    hparams.hidden_size = 256
    hparams.subsample_inputs, hparams.upsample_inputs = 3, 1
    hparams.learning_rate_constant = 0.002
    return hparams


@registry.register_hparams
def transformer_ctc_speech() -> HParams:
    """6 layers of width 192, and an output for every 3 frames."""
    hparams = batch_frames(transformer_ctc_tiny())
    hparams.num_hidden_layers = 6
    hparams.hidden_size, hparams.filter_size = 192, 768
    hparams.subsample_inputs, hparams.upsample_inputs = 3, 1
    hparams.learning_rate_constant = 0.002
    return hparams


@registry.register_hparams
def conformer_ctc_speech() -> HParams:
    """8 Conformer blocks of width 144, and an output for every 3 frames."""
    hparams = transformer_ctc_speech()
    hparams.encoder_block, hparams.ffn_layer = "conformer", "dense_silu_dense"
    hparams.num_hidden_layers = 8
    hparams.hidden_size, hparams.filter_size = 144, 576
    return hparams


@registry.register_hparams
def conformer_transducer_speech() -> HParams:
    """The same under a transducer, for streams: an output for every 4 frames, in chunks of 8."""
    hparams = conformer_ctc_speech()
    hparams.sequence_loss, hparams.ctc_loss_weight = "transducer", 0.3
    hparams.subsample_inputs, hparams.attention_chunk = 4, 8
    return hparams
