"""The Transformer (Vaswani et al., 2017) and its hparam sets."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import tensorflow as tf

from t2t import registry
from t2t.dims import Dim
from t2t.errors import UserError, choose
from t2t.features import Batch, Features, Padded
from t2t.hparams import HParams
from t2t.layers import positions, stacks, topologies
from t2t.layers.attention import AttentionOptions
from t2t.layers.convolution import SeparableTransition
from t2t.layers.dense import Dense
from t2t.layers.dropout import dropout
from t2t.layers.experts import MixtureOfExperts
from t2t.layers.feed_forward import FeedForward
from t2t.layers.module import Context, Module, glorot, zeros
from t2t.layers.norm import BatchNorm, LayerNorm, RMSNorm
from t2t.layers.products import add_bias
from t2t.models import encoding
from t2t.models.basic_hparams import basic_params1, batch_frames
from t2t.models.model import Outputs
from t2t.models.t2t_model import T2TModel
from t2t.state import State


def _position_wise(parent: Module, name: str, causal: bool, **options: Any) -> FeedForward:
    return FeedForward(parent, name, **options)


_NORMS: dict[str, Callable] = {"layer": LayerNorm, "rms": RMSNorm, "batch": BatchNorm}
_FEED_FORWARDS: dict[str, Callable[..., stacks.Transition]] = {
    "dense_relu_dense": functools.partial(_position_wise, activation=tf.nn.relu),
    "dense_gelu_dense": functools.partial(_position_wise, activation=tf.nn.gelu),
    "swiglu": functools.partial(_position_wise, activation=tf.nn.silu, gated=True),
    "sepconv": SeparableTransition,
    "moe": MixtureOfExperts,
}
_POSITIONS = {
    "timing": positions.AttentionPositions,
    "rotary": positions.RotaryPositions,
    "none": positions.AttentionPositions,
}
_IS_RELATIVE = {"dot_product": False, "dot_product_relative": True}
_IS_PRE_NORM = {("n", "da"): True, ("none", "dan"): False}


@registry.register_model
class Transformer(T2TModel):
    """An encoder and a decoder. With no inputs it is a language model."""

    incremental = True

    def __init__(self, hparams: HParams, features: Features) -> None:
        super().__init__(hparams, features)
        self.input_bias, self._ctc = None, None
        if self.has_inputs:
            self.encoder = stacks.Encoder(self, "encoder", *self._layout("encoder"))
            if hparams.use_target_space_embedding:
                self.input_bias = self.param("input_bias", [self.hidden], zeros)
            self._around = encoding.AroundEncoder(self, self.hidden)
            if hparams.ctc_loss_weight:
                if not features["targets"].is_sequence:
                    raise UserError("ctc_loss_weight needs sequences as targets.")
                self.uses_custom_ops = True
                self._ctc = topologies.Ctc(self, "ctc", self.vocab_dim("targets"))
                self._ctc_head = Dense(self._ctc, "head", self.hidden, self._ctc.classes)
        self.decoder = stacks.Decoder(self, "decoder", *self._layout("decoder"), self.has_inputs)

    def _layout(self, stack: str) -> tuple[stacks.BlockOptions, int]:
        return stack_layout(self.hparams, self.hidden, stack)

    def encode(self, inputs: Padded, context: Context) -> stacks.Memory:
        def encoder(inputs: Padded) -> Padded:
            x = inputs.values
            if self.input_bias is not None:
                x = add_bias(x, self.input_bias)
            x = stack_input(x, 0, self.hparams, context)
            return self.encoder(Padded(x, inputs.lengths), context)

        return self.decoder.remember(self._around(encoder, inputs, context))

    def __call__(self, batch: Batch, context: Context) -> Outputs:
        outputs = super().__call__(batch, context)
        if self._ctc is None:
            return outputs
        encoded, targets = context.notes.encoded[-1], batch["targets"]
        logits = tf.cast(self._ctc_head(encoded.values), tf.float32) + self._ctc.bias
        totals = self._ctc.log_total(Padded(logits, encoded.lengths), encoding.without_eos(targets))
        (total, count), skipped = encoding.transcript_loss(totals, targets)
        context.add_loss("ctc", self.hparams.ctc_loss_weight * total, count)
        return dataclasses.replace(outputs, skipped={"unalignable": skipped})

    def body(
        self, targets: tf.Tensor, memory: stacks.Memory | None, state: State, context: Context
    ) -> tuple[tf.Tensor, State]:
        x = stack_input(targets, state.position, self.hparams, context)
        return self.decoder(x, memory, state, context)


def stack_input(x: tf.Tensor, start: Any, hparams: HParams, context: Context) -> tf.Tensor:
    """Gives embeddings their positions, if `pos` asks for that here, and their dropout."""
    if hparams.pos == "timing":
        x = positions.add_position_signal(x, start, context, hparams.max_position_offset)
    return dropout(x, hparams.layer_prepostprocess_dropout, context)


def stack_layout(hparams: HParams, hidden: Dim, stack: str) -> tuple[stacks.BlockOptions, int]:
    """The kind and number of the blocks in the "encoder" or the "decoder"."""
    depth = getattr(hparams, f"num_{stack}_layers") or hparams.num_hidden_layers
    return block_options(hparams, hidden), depth


def block_options(hparams: HParams, hidden: Dim, ffn_layer: str = "") -> stacks.BlockOptions:
    """Turns hparams into the sizes and parts of a block."""
    order = hparams.layer_preprocess_sequence or "none", hparams.layer_postprocess_sequence
    if order not in _IS_PRE_NORM:
        raise UserError(
            "layer_preprocess_sequence and layer_postprocess_sequence must be n and da (pre-norm) "
            f"or none and dan (post-norm), but are {order[0]} and {order[1]}."
        )
    norm = choose("norm_type", hparams.norm_type, _NORMS)
    if norm is BatchNorm:
        norm = functools.partial(BatchNorm, momentum=hparams.batch_norm_momentum)
    transition = choose("ffn_layer", ffn_layer or hparams.ffn_layer, _FEED_FORWARDS)
    if transition is MixtureOfExperts:
        transition = functools.partial(
            MixtureOfExperts,
            experts=Dim("experts", hparams.moe_num_experts),
            capacity_factor=hparams.moe_overhead_train,
            loss_weight=hparams.moe_loss_coef,
        )
    return stacks.BlockOptions(
        hidden=hidden,
        attention=_attention_options(hparams),
        feed_forward=functools.partial(
            transition,
            hidden=hidden,
            inner=Dim("filter_size", hparams.filter_size),
            dropout_rate=hparams.relu_dropout,
            init=glorot(hparams.initializer_gain),
        ),
        norm=functools.partial(norm, dim=hidden, epsilon=hparams.norm_epsilon),
        pre_norm=_IS_PRE_NORM[order],
        dropout=hparams.layer_prepostprocess_dropout,
        recomputes=hparams.recompute_activations,
    )


def head_size(hparams: HParams) -> int:
    heads, hidden = hparams.num_heads, hparams.hidden_size
    if hidden % heads:
        raise UserError(f"num_heads ({heads}) must divide hidden_size ({hidden}).")
    return hidden // heads


def _attention_options(hparams: HParams) -> AttentionOptions:
    heads, kv_heads = hparams.num_heads, hparams.num_kv_heads or hparams.num_heads
    head = head_size(hparams)
    if heads % kv_heads:
        raise UserError(f"num_kv_heads ({kv_heads}) must divide num_heads ({heads}).")
    return AttentionOptions(
        heads=Dim("heads", heads),
        kv_heads=Dim("heads", kv_heads),
        head=Dim("head_size", head),
        dropout=hparams.attention_dropout,
        positions=_attention_positions(hparams, head),
        init=glorot(hparams.initializer_gain),
        window=hparams.attention_window,
    )


def _attention_positions(hparams: HParams, head: int) -> Callable:
    maker = choose("pos", hparams.pos, _POSITIONS)
    is_rotary = maker is positions.RotaryPositions
    if is_rotary and head % 2:
        raise UserError(f"pos=rotary needs an even hidden_size / num_heads, but it is {head}.")
    if not choose("self_attention_type", hparams.self_attention_type, _IS_RELATIVE):
        return maker
    if is_rotary or not hparams.max_relative_position:
        raise UserError(
            "self_attention_type=dot_product_relative needs max_relative_position above 0, "
            "and pos=none or pos=timing."
        )
    return functools.partial(
        positions.RelativePositions, max_distance=hparams.max_relative_position
    )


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

    hparams.add_hparam("num_hidden_layers", 6, minimum=1)
    hparams.add_hparam("num_encoder_layers", 0, minimum=0)
    hparams.add_hparam("num_decoder_layers", 0, minimum=0)
    hparams.add_hparam("filter_size", 2048, minimum=1)
    hparams.add_hparam("num_heads", 8, minimum=1)
    hparams.add_hparam("num_kv_heads", 0, minimum=0)
    hparams.add_hparam("ffn_layer", "dense_relu_dense")
    hparams.add_hparam("moe_num_experts", 16, minimum=2, below=1025)
    hparams.add_hparam("moe_overhead_train", 1.0, minimum=0.01)
    hparams.add_hparam("moe_loss_coef", 0.001, minimum=0)
    hparams.add_hparam("norm_type", "layer")
    hparams.add_hparam("batch_norm_momentum", 0.99, minimum=0, below=1)
    hparams.add_hparam("norm_epsilon", 1e-6, minimum=1e-30)
    hparams.add_hparam("layer_preprocess_sequence", "n")
    hparams.add_hparam("layer_postprocess_sequence", "da")
    hparams.add_hparam("pos", "timing")
    hparams.add_hparam("self_attention_type", "dot_product")
    hparams.add_hparam("max_relative_position", 0, minimum=0)
    hparams.add_hparam("attention_window", 0, minimum=0, below=2**31)
    hparams.add_hparam("ctc_loss_weight", 0.0, minimum=0)
    hparams.add_hparam("class_pooling", "mean")
    hparams.add_hparam("use_target_space_embedding", True)
    hparams.add_hparam("initializer_gain", 1.0, minimum=0)
    for name in "layer_prepostprocess_dropout", "attention_dropout", "relu_dropout":
        hparams.add_hparam(name, 0.1, minimum=0, below=1)
    return hparams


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
