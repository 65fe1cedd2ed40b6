"""The Transformer (Vaswani et al., 2017) and its hparam sets."""

import dataclasses
from collections.abc import Callable
from typing import Any

import tensorflow as tf

from t2t import registry
from t2t.backend.plain import add_bias
from t2t.data_generators.reading.batching import longest_example
from t2t.dims import Dim
from t2t.errors import UserError
from t2t.features import Batch, Features, Padded
from t2t.hparams import HParams
from t2t.layers import positions, stacks, topologies
from t2t.layers.dense import Dense
from t2t.layers.dropout import dropout
from t2t.layers.feed_forward import FeedForward
from t2t.layers.module import Context, Module, overrides, zeros
from t2t.layers.speech_convolutions import ConvPositions
from t2t.models import encoding
from t2t.models.basic_hparams import Sizes, basic_params1, batch_frames
from t2t.models.model import Model, Outputs
from t2t.models.stack_options import TransformerHParams, for_encoder, options_from
from t2t.models.t2t_model import T2TModel
from t2t.search.options import DecodeOptions
from t2t.state import State

__all__ = ["Transformer", "TransformerParts"]


class TransformerParts:
    """The two methods by which a subclass swaps a part of any model made of these blocks."""

    hparams: HParams
    hidden: Dim

    def block_options(self, stack: str) -> stacks.BlockOptions:
        """Returns a stack's sizes and parts, as the hparams say. Use `dataclasses.replace` on it.

        Args:
            stack: "encoder" or "decoder".
        """
        depth = getattr(self.hparams, f"num_{stack}_layers") or self.hparams.num_hidden_layers
        options = options_from(self.hparams, self.hidden, depth)
        return for_encoder(options, self.hparams) if stack == "encoder" else options

    def add_positions(self, x: tf.Tensor, start: Any, context: Context) -> tf.Tensor:
        """Returns embeddings with their positions, which under `pos=timing` are sinusoids.

        Args:
            x: [batch, time, hidden], which is the shape of the result too.
            start: The position of its first frame.
            context: In packed rows, its `segment_starts` say where each text starts.
        """
        if self.hparams.pos != "timing":
            return x
        return positions.add_position_signal(x, start, context, self.hparams.max_position_offset)

    def _stack_input(
        self, x: tf.Tensor, start: Any, context: Context, entry: "StackEntry | None" = None
    ) -> tf.Tensor:
        if entry is None and self.hparams.pos in ("emb", "conv"):
            raise UserError(f"{type(self).__name__} has no learned positions. Set another pos.")
        x = self.add_positions(x, start, context)
        x = x if entry is None else entry(x, start, context)
        return dropout(x, self.hparams.layer_prepostprocess_dropout, context)


class StackEntry(Module):
    """Any learned positions, and then any norm, on the embeddings that a stack is given."""

    def __init__(self, model: Model, name: str, options: stacks.BlockOptions) -> None:
        super().__init__(model, name)
        hparams, inputs = model.hparams, model.features.get("inputs")
        self.positions: Callable[..., tf.Tensor] | None = None
        model.position_limit = count = hparams.max_positions
        if hparams.pos == "emb" and inputs and inputs.is_frames and hparams.max_input_positions:
            most = hparams.max_input_positions * model.input_stride
            if model.frame_limit > most:
                raise UserError(f"input_window is past the model's {most:,} frames.")
            model.frame_limit = model.frame_limit or most
            count = hparams.max_input_positions if name == "encoder_entry" else count
        if 0 < (most := model.frame_limit or count) < longest_example(hparams):
            raise UserError(
                f"max_length ({longest_example(hparams):,}) is past the model's {most:,} "
                "positions. Lower it, and cut longer examples with max_input_seq_length and "
                "max_target_seq_length."
            )
        if hparams.pos == "emb":
            if not count:
                raise UserError("pos=emb needs max_positions above 0.")
            size = hparams.hidden_size**-0.5 if hparams.multiply_embedding_mode == "none" else 1.0
            trains = hparams.train_positions and not (model.frame_limit and name == "encoder_entry")
            how = options.hidden, size, trains
            self.positions = positions.LearnedPositions(self, "positions", count, *how)
        if hparams.pos == "conv":
            if name != "encoder_entry" or options.chunk:
                raise UserError("pos=conv looks ahead, so it is for neither decoders nor chunks.")
            taps, groups = hparams.position_taps, hparams.position_groups
            if hparams.hidden_size % groups:
                raise UserError(f"position_groups ({groups}) must divide hidden_size.")
            self.positions = ConvPositions(self, "position_filter", options.hidden, taps, groups)
        self.norm = options.norm(self, "norm") if hparams.embedding_norm else None

    def __call__(self, x: tf.Tensor, start: Any, context: Context) -> tf.Tensor:
        x = x if self.positions is None else self.positions(x, start, context)
        return x if self.norm is None else self.norm(x, context)


@registry.register_model
class Transformer(TransformerParts, T2TModel):
    """An encoder and a decoder. With no inputs it is a language model.

    Args:
        hparams: Its settings, from a set such as `transformer_base`.
        features: The fields of an example, by name.
    """

    incremental = True

    def __init__(self, hparams: HParams, features: Features) -> None:
        super().__init__(hparams, features)
        self.input_bias, self.ctc = None, None
        if self.has_inputs:
            self.encoder = stacks.Encoder(self, "encoder", self.block_options("encoder"))
            self._encoder_entry = StackEntry(self, "encoder_entry", self.encoder.options)
            if hparams.use_target_space_embedding:
                self.input_bias = self.param("input_bias", [self.hidden], zeros)
            self._around = encoding.AroundEncoder(self, self.hidden)
            if hparams.ctc_loss_weight:
                if not features["targets"].is_sequence:
                    raise UserError("ctc_loss_weight needs sequences as targets.")
                self.uses_custom_ops = True
                self.ctc = topologies.Ctc(self, "ctc", encoding.alphabet(self))
                self._ctc_head = Dense(self.ctc, "head", self.hidden, self.ctc.classes)
        options = self.block_options("decoder")
        self.decoder = stacks.Decoder(self, "decoder", options, self.has_inputs)
        self._decoder_entry = StackEntry(self, "decoder_entry", options)
        self._logit_scale = hparams.hidden_size**-0.5 if hparams.scale_logits else None
        self.decode_defaults = DecodeOptions.defaults_in(hparams.default_decode_hparams)
        self.reads_at_once = not overrides(self, Transformer, "body")
        # Any other part might not keep to `context.segment_starts`.
        parts = (type(x.feed_forward) is FeedForward for x in self.decoder.blocks)
        is_plain = all(parts) and registry.is_built_in(type(self)) and not options.recurrence
        self.skips_padding = is_plain and not self.has_inputs

    def encode(self, inputs: Padded, context: Context) -> stacks.Memory:
        def encoder(inputs: Padded) -> Padded:
            x = inputs.values
            if self.input_bias is not None:
                x = add_bias(x, self.input_bias)
            x = self._stack_input(x, 0, context.over(inputs.mask), self._encoder_entry)
            return self.encoder(Padded(x, inputs.lengths), context)

        return self.decoder.remember(self._around(encoder, inputs, context))

    def __call__(self, batch: Batch, context: Context) -> Outputs:
        outputs = super().__call__(batch, context)
        if self.ctc is None:
            return outputs
        targets = batch["targets"]
        labels = topologies.without_end(targets, self.ctc.end)
        totals = self.ctc.log_total(self.ctc_logits(context), labels)
        (total, count), skipped = encoding.transcript_loss(totals, targets)
        context.add_loss("ctc", self.hparams.ctc_loss_weight * total, count)
        return dataclasses.replace(outputs, skipped={"unalignable": skipped})

    def ctc_logits(self, context: Context) -> Padded:
        # Of the inputs that were last encoded under this context.
        assert self.ctc
        values, lengths = context.notes.encoded[-1]
        return Padded(tf.cast(self._ctc_head(values), tf.float32) + self.ctc.bias, lengths)

    def body(
        self, targets: tf.Tensor, memory: stacks.Memory | None, state: State, context: Context
    ) -> tuple[tf.Tensor, State]:
        x = self._stack_input(targets, state.position, context, self._decoder_entry)
        x, state = self.decoder(x, memory, state, context)
        return (x * self._logit_scale if self._logit_scale else x), state


@registry.register_hparams
def transformer_base() -> HParams:
    """6+6 pre-norm layers of width 512. Its rate suits 8 batches to an update."""
    hparams = basic_params1()
    hparams.hidden_size = 512
    hparams.shared_embedding_and_softmax_weights = True
    hparams.clip_grad_norm = 0.0
    hparams.optimizer_adam_epsilon = 1e-9
    hparams.learning_rate_schedule = "constant*linear_warmup*rsqrt_decay*rsqrt_hidden_size"
    hparams.learning_rate_constant = 2.0
    hparams.learning_rate = 0.2
    hparams.learning_rate_warmup_steps = 8000
    shared = Sizes.num_hidden_layers, Sizes.filter_size, Sizes.num_heads, Sizes.batch_norm_momentum
    return hparams.include_built_in(*shared, TransformerHParams)


@registry.register_hparams
def transformer_base_single_gpu() -> HParams:
    """The base model, with a smaller batch and a longer warm-up."""
    hparams = transformer_base()
    hparams.batch_size = 1024
    hparams.learning_rate_schedule = "constant*linear_warmup*rsqrt_decay"
    hparams.learning_rate_constant = 0.1
    hparams.learning_rate_warmup_steps = 16000
    return hparams


@registry.register_hparams
def transformer_big() -> HParams:
    """6+6 layers of width 1,024."""
    hparams = transformer_base()
    hparams.hidden_size = 1024
    hparams.filter_size = 4096
    hparams.num_heads = 16
    hparams.batch_size = 2048
    hparams.layer_prepostprocess_dropout = 0.3
    return hparams


@registry.register_hparams
def transformer_small() -> HParams:
    """2+2 layers of width 256."""
    hparams = transformer_base()
    hparams.num_hidden_layers = 2
    hparams.hidden_size = 256
    hparams.filter_size = 1024
    hparams.num_heads = 4
    return hparams


@registry.register_hparams
def transformer_tiny() -> HParams:
    """2+2 layers of width 128."""
    hparams = transformer_small()
    hparams.hidden_size = 128
    hparams.filter_size = 512
    return hparams


@registry.register_hparams
def transformer_relative() -> HParams:
    """The base model, with learned relative positions in place of sinusoids."""
    hparams = transformer_base()
    hparams.pos = "none"
    hparams.self_attention_type = "dot_product_relative"
    hparams.max_relative_position = 20
    return hparams


@registry.register_hparams
def transformer_speech() -> HParams:
    """6+2 layers of width 256 over frames, with CTC as an auxiliary loss."""
    hparams = batch_frames(transformer_small())
    hparams.num_encoder_layers = 6
    hparams.ctc_loss_weight = 0.3
    return hparams
