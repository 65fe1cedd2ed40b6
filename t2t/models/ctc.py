"""Encoders that predict all their targets at once, under the CTC loss."""

import math

import tensorflow as tf

from t2t import ops, registry
from t2t.dims import Dim
from t2t.errors import UserError
from t2t.features import EOS_ID, PAD_ID, Batch, Features, Padded
from t2t.hparams import HParams
from t2t.layers import stacks
from t2t.layers.dense import Dense
from t2t.layers.dropout import dropout
from t2t.layers.embedding import Embedding, InputEmbedding
from t2t.layers.losses import Sum
from t2t.layers.module import Context
from t2t.models import lstm, transformer
from t2t.models.model import Model, Outputs
from t2t.search.options import DecodeOptions
from t2t.search.task import Hypotheses, Request

__all__ = ["CtcModel", "lstm_ctc_tiny", "transformer_ctc_tiny"]

_BLANK = PAD_ID
_NEVER = -1e4


class CtcModel(Model):
    """Supplies embeddings, the output layer, the loss and decoding. A subclass writes `body`.

    Each position of the input gives `upsample_inputs` frames, so that targets can be longer than
    inputs. They are split off after the encoder, which is cheaper than before it (Libovický and
    Helcl, 2018). The blank is id 0, and the end of sentence is not predicted.
    """

    uses_custom_ops = True

    def __init__(self, hparams: HParams, features: Features) -> None:
        super().__init__(hparams, features)
        self.hidden = Dim("hidden_size", hparams.hidden_size)
        self.vocab = self.vocab_dim("targets")
        if not features["targets"].is_sequence:
            raise UserError(f"{type(self).__name__} needs sequences as targets, not class labels.")
        self.embedding = Embedding(self, "input_embedding", self.vocab_dim("inputs"), self.hidden)
        self._embed_inputs = InputEmbedding(
            self, "inputs", self.embedding, features["inputs"], hparams.symbol_dropout
        )
        self.head = Dense(self, "head", self.hidden, hparams.upsample_inputs * self.vocab)

    def body(self, inputs: Padded, context: Context) -> Padded:
        """Maps embedded inputs, [batch, time, hidden], to the same dims, with any lengths."""
        raise UserError(f"{type(self).__name__} must define `body`.")

    def frame_logits(self, batch: Batch, context: Context) -> Padded:
        """Float32 [batch, frames, vocab]."""
        x = self.body(self._embed_inputs(batch["inputs"], context), context)
        logits = tf.cast(self.head(x.values), tf.float32)
        logits = tf.reshape(logits, [tf.shape(logits)[0], -1, self.vocab.size])
        logits = tf.nn.bias_add(logits, tf.one_hot(EOS_ID, self.vocab.size, _NEVER))
        return Padded(logits, x.lengths * self.hparams.upsample_inputs)

    def __call__(self, batch: Batch, context: Context) -> Outputs:
        logits, targets = self.frame_logits(batch, context), batch["targets"]
        labels = _without_eos(targets)
        losses, skipped = _losses(logits, labels)
        tokens = tf.reduce_sum(tf.where(skipped, 0, targets.lengths))
        loss = Sum(tf.reduce_sum(losses), tf.cast(tokens, tf.float32))

        found = Padded(*ops.ctc_greedy_decode(*logits, _BLANK))
        width = tf.minimum(tf.shape(found.values)[1], tf.shape(labels.values)[1])
        agree = tf.reduce_all(found.values[:, :width] == labels.zero_padded[:, :width], 1)
        is_example = targets.lengths > 0
        right = agree & (found.lengths == labels.lengths) & is_example
        accuracy = Sum(tf.math.count_nonzero(right), tf.math.count_nonzero(is_example))
        return Outputs(
            {"ctc": loss},
            {"log_perplexity": loss, "accuracy_per_sequence": accuracy},
            {"unalignable": tf.math.count_nonzero(skipped)},
        )

    def score(self, batch: Batch, context: Context) -> tf.Tensor:
        return _log_probs(self.frame_logits(batch, context), _without_eos(batch["targets"]))

    def decode(
        self, batch: Batch, request: Request, options: DecodeOptions, context: Context
    ) -> Hypotheses:
        """Each hypothesis is scored over all its alignments, and ranked by that."""
        if options.temperature or options.min_length:
            raise UserError("A CTC model can neither sample nor keep to a min_length.")
        logits, beam = self.frame_logits(batch, context), options.beam_size
        if beam == 1:
            ids, lengths = (each[:, None] for each in ops.ctc_greedy_decode(*logits, _BLANK))
            exists = tf.ones_like(lengths, tf.bool)
        else:
            ids, lengths, partial = ops.ctc_beam_search(*logits, beam, _BLANK)
            exists = partial > -math.inf
        scores = tf.stack(
            [_log_probs(logits, Padded(ids[:, k], lengths[:, k])) for k in range(beam)], 1
        )
        ids = tf.pad(tf.cast(ids, tf.int32), [[0, 0], [0, 0], [0, 1]])
        ids += EOS_ID * tf.one_hot(lengths, tf.shape(ids)[2], dtype=tf.int32)
        lengths = tf.minimum(lengths + 1, request.limits[:, None])
        return Hypotheses(ids, lengths, tf.where(exists, scores, -math.inf)).best(beam)


def _without_eos(targets: Padded) -> Padded:
    """A target that was cut off has none."""
    has_eos = tf.reduce_any(targets.zero_padded == EOS_ID, 1)
    return Padded(targets.values, targets.lengths - tf.cast(has_eos, tf.int32))


def _losses(logits: Padded, labels: Padded) -> tuple[tf.Tensor, tf.Tensor]:
    return ops.ctc_loss_and_skipped(
        logits.values, labels.values, logits.lengths, labels.lengths, _BLANK
    )


def _log_probs(logits: Padded, labels: Padded) -> tf.Tensor:
    losses, skipped = _losses(logits, labels)
    return tf.where(skipped, -math.inf, -losses)


@registry.register_model
class LstmCtc(CtcModel):
    """A bidirectional LSTM under the CTC loss (Graves et al., 2006)."""

    def __init__(self, hparams: HParams, features: Features) -> None:
        super().__init__(hparams, features)
        self.encoder = lstm.make_encoder(self, self.hidden)

    def body(self, inputs: Padded, context: Context) -> Padded:
        x, _ = self.encoder(inputs, context)
        return Padded(dropout(x.values, self.hparams.dropout, context), x.lengths)


@registry.register_model
class TransformerCtc(CtcModel):
    """The Transformer's encoder under the CTC loss."""

    def __init__(self, hparams: HParams, features: Features) -> None:
        super().__init__(hparams, features)
        layout = transformer.stack_layout(hparams, self.hidden, "encoder")
        self.encoder = stacks.Encoder(self, "encoder", *layout)

    def body(self, inputs: Padded, context: Context) -> Padded:
        x = transformer.stack_input(inputs.values, 0, self.hparams, context)
        return self.encoder(Padded(x, inputs.lengths), context)


@registry.register_hparams
def lstm_ctc_tiny() -> HParams:
    """2 bidirectional layers of width 192, and 2 frames for each input."""
    hparams = lstm.lstm_seq2seq_tiny()
    hparams.num_hidden_layers = 2
    hparams.add_hparam("upsample_inputs", 2, minimum=1)
    return hparams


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
    hparams.add_hparam("upsample_inputs", 2, minimum=1)
    return hparams
