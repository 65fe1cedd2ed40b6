"""The Transformer (Vaswani et al., 2017) and its hparam sets."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import tensorflow as tf

from t2t import registry
from t2t.backend.plain import add_bias, tanh_gelu
from t2t.data_generators.reading.batching import longest_example
from t2t.dims import Dim
from t2t.errors import UserError, choose
from t2t.features import Batch, Features, Padded
from t2t.hparams import Group, HParam, HParams, added
from t2t.layers import positions, stacks, topologies
from t2t.layers.conformer import ConformerBlock
from t2t.layers.convolution import SeparableTransition
from t2t.layers.dense import Dense
from t2t.layers.dropout import dropout
from t2t.layers.experts import MixtureOfExperts
from t2t.layers.feed_forward import FeedForward, Widths
from t2t.layers.module import Context, Module, glorot, overrides, zeros
from t2t.layers.norm import BatchNorm, LayerNorm, RMSNorm
from t2t.layers.speech_convolutions import ConvPositions
from t2t.models import encoding
from t2t.models.basic_hparams import Sizes, basic_params1, batch_frames
from t2t.models.model import Model, Outputs
from t2t.models.t2t_model import T2TModel
from t2t.search.options import DecodeOptions
from t2t.state import State

__all__ = ["Transformer", "TransformerParts"]


def _position_wise(parent: Module, name: str, causal: bool, widths: Widths, **how: Any) -> Module:
    return FeedForward(parent, name, **widths._asdict(), **how)


_NORMS: dict[str, Callable] = {"layer": LayerNorm, "rms": RMSNorm, "batch": BatchNorm}
_FEED_FORWARDS: dict[str, Callable] = {
    "dense_relu_dense": functools.partial(_position_wise, activation=tf.nn.relu),
    "dense_gelu_dense": functools.partial(_position_wise, activation=tf.nn.gelu),
    "dense_gelu_tanh_dense": functools.partial(_position_wise, activation=tanh_gelu),
    "dense_silu_dense": functools.partial(_position_wise, activation=tf.nn.silu),
    "geglu": functools.partial(_position_wise, activation=tanh_gelu, gated=True),
    "swiglu": functools.partial(_position_wise, activation=tf.nn.silu, gated=True),
    "sepconv": SeparableTransition,
    "moe": MixtureOfExperts,
}
_POSITIONS: dict[str, Callable] = {
    "timing": positions.AttentionPositions,
    "emb": positions.AttentionPositions,
    "conv": positions.AttentionPositions,
    "rotary": positions.RotaryPositions,
    "none": positions.AttentionPositions,
}
_IS_RELATIVE = {"dot_product": False, "dot_product_relative": True, "bucketed": False}
_IS_CONFORMER = {"transformer": False, "conformer": True}
_IS_PRE_NORM = {("n", "da"): True, ("none", "dan"): False}


class TransformerHParams(Group, effect="weights"):
    """The Transformer."""

    num_encoder_layers = HParam(0, minimum=0, effect="size")
    """When above 0, it overrides `num_hidden_layers` in the encoder."""
    num_decoder_layers = HParam(0, minimum=0, effect="size")
    """When above 0, it overrides `num_hidden_layers` in the decoder."""
    num_kv_heads = HParam(0, minimum=0)
    """Fewer key and value heads than `num_heads` give grouped-query attention. 0 means as many."""
    head_size = added(0, minimum=0)
    """The width of each head. 0 means `hidden_size / num_heads`."""
    attention_bias = added(False)
    """Attention's projections have biases."""
    attention_output_bias = added(True, needs="attention_bias")
    """With false, the last of them has none."""
    scale_queries = added(True)
    """Attention divides its logits by the root of the head's size."""
    query_key_norm = added(False)
    """In self-attention, each head of the queries and of the keys has an RMS norm."""
    ffn_layer = HParam("dense_relu_dense", choices=_FEED_FORWARDS)
    """The feed-forward layer. `sepconv` has separable convolutions of 3 and 5 taps along time, and
    `moe` is a mixture of experts. `geglu` gates the tanh form of GELU."""
    ffn_bias = added(True, needs="ffn_layer")
    """A position-wise feed-forward layer has biases."""
    moe_num_experts = HParam(16, minimum=2, below=1025, needs="ffn_layer")
    """The experts in each block."""
    moe_overhead_train = HParam(1.0, minimum=0.01, effect="training", needs="ffn_layer")
    """In training, an expert takes from each sequence at most this times an even share."""
    moe_loss_coef = HParam(0.001, minimum=0, effect="training", needs="ffn_layer")
    """Each layer's balance loss, when its experts are used evenly."""
    norm_type = HParam("layer", choices=_NORMS)
    """The kind of norm."""
    norm_epsilon = HParam(1e-6, minimum=1e-30)
    """Added under the norm's root."""
    embedding_norm = added(False)
    """A norm follows the sum of embeddings and positions."""
    scale_logits = added(False)
    """The decoder's output is divided by the root of `hidden_size`."""
    layer_preprocess_sequence = HParam("n")
    """`n` for pre-norm, or `none` for post-norm."""
    layer_postprocess_sequence = HParam("da")
    """`da` for pre-norm, or `dan` for post-norm."""
    pos = HParam("timing", choices=_POSITIONS)
    """How positions are told apart. `timing` adds sinusoids, `emb` learned vectors, and in an
    encoder `conv` a convolution of the embeddings."""
    position_taps = added(128, minimum=1, below=1025, needs="pos")
    """The width of that convolution."""
    position_groups = added(16, minimum=1, needs="pos")
    """Its groups of channels."""
    max_input_positions = added(0, minimum=0, below=2**24, effect="size", needs="pos")
    """When above 0, an encoder of frames has so many vectors, in place of `max_positions`."""
    max_positions = added(0, minimum=0, below=2**24, effect="size")
    """When above 0, no input, target, or prompt with its output may be longer. `pos=emb` has so
    many vectors."""
    train_positions = added(True, needs="pos")
    """With false, the vectors of `pos=emb` stay as they are."""
    rotary_base = added(10000.0, minimum=1, needs="pos")
    """Channel i turns by `rotary_base ** (-2 * i / head_size)` at each position."""
    rotary_factor = added(1.0, minimum=1, needs="pos")
    """The turns are slowed by this."""
    rotary_wavelengths = added([0.0, 0.0], minimum=0, needs="pos")
    """If set, channels with a wavelength below the first are not slowed, and only those above the
    second are slowed in full."""
    self_attention_type = HParam("dot_product", choices=_IS_RELATIVE)
    """The relative kind learns a vector for each distance. `bucketed` learns a bias for each head
    and range of distances, which a stack's blocks share."""
    max_relative_position = HParam(0, minimum=0, needs="self_attention_type")
    """The greatest distance with a vector of its own, or where the last bucket starts."""
    num_position_buckets = added(32, minimum=4, needs="self_attention_type")
    """The ranges of distances."""
    attention_window = HParam(0, minimum=0, below=2**31, before=0)
    """When above 0, a decoder's position attends to at most this many."""
    encoder_block = added("transformer", choices=_IS_CONFORMER)
    """A `conformer` block has a convolution too, and two halves of a feed-forward layer."""
    conv_kernel_size = added(15, minimum=3, below=1025, needs="encoder_block")
    """The taps of that convolution, which is an odd number."""
    attention_chunk = added(0, minimum=0, below=2**16)
    """When above 0, an encoder is causal by chunks of so many positions, and can take a stream."""
    attention_past_chunks = added(4, minimum=0, below=1025, needs="attention_chunk")
    """The earlier chunks that a position attends to, beside its own."""
    use_target_space_embedding = HParam(True)
    """Adds one learned vector to the encoder's input."""
    class_pooling = HParam("mean")
    """A classifier takes the `mean` of its encoder's positions, or the `max`, `first` or `last`."""
    head_activation = added("none")
    """With `tanh` or `relu`, a classifier has one more layer after pooling."""
    num_token_types = added(0, minimum=0)
    """When above 0, `transformer_encoder` adds a vector for each text of a pair, up to so many."""
    vector_pooling = added("mean", effect="training")
    """As `class_pooling`, for `embed`."""
    normalize_vectors = added(False, effect="training")
    """`embed` gives vectors of length 1."""
    default_decode_hparams = added("", effect="loss", is_text=True)
    """How it decodes where nothing else is asked for, as in `'beam_size=2,alpha=1'`."""
    ctc_loss_weight = HParam(0.0, minimum=0, effect="loss", before=0.0)
    """Adds a CTC loss on the encoder of `transformer`, for the decode hparam `ctc_weight`, or on
    that of a transducer, which then learns sooner."""
    initializer_gain = HParam(1.0, minimum=0, effect="training")
    """Scales the initial variance of the blocks' matrices."""
    layer_prepostprocess_dropout = HParam(0.1, minimum=0, below=1, effect="training")
    """On embeddings, and on what each sublayer adds."""
    attention_dropout = HParam(0.1, minimum=0, below=1, effect="training")
    """On attention's weights."""
    relu_dropout = HParam(0.1, minimum=0, below=1, effect="training")
    """Within feed-forward layers."""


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
        return _for_encoder(options, self.hparams) if stack == "encoder" else options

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


def _for_encoder(options: stacks.BlockOptions, hparams: HParams) -> stacks.BlockOptions:
    if chunk := hparams.attention_chunk:
        past = hparams.attention_past_chunks
        options = dataclasses.replace(options, chunk=chunk, past_chunks=past)
    if not choose("encoder_block", hparams.encoder_block, _IS_CONFORMER):
        return options
    if not (options.pre_norm and (taps := hparams.conv_kernel_size) % 2):
        raise UserError("encoder_block=conformer needs pre-norm, and an odd conv_kernel_size.")
    return dataclasses.replace(options, block=functools.partial(ConformerBlock, taps=taps))


def options_from(
    hparams: HParams, hidden: Dim, depth: int, ffn_layer: str = ""
) -> stacks.BlockOptions:
    """Turns hparams into the sizes and parts of a stack."""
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
    if getattr(transition, "func", None) is _position_wise:
        transition = functools.partial(transition, bias=hparams.ffn_bias)
    heads, kv_heads, head = hparams.num_heads, hparams.num_kv_heads, _own_head_dim(hparams)
    if kv_heads and heads % kv_heads:
        raise UserError(f"num_kv_heads ({kv_heads}) must divide num_heads ({heads}).")
    inner, init = Dim("filter_size", hparams.filter_size), glorot(hparams.initializer_gain)
    widths = Widths(hidden, inner, hparams.relu_dropout, init)
    head_norm = functools.partial(RMSNorm, dim=head, epsilon=hparams.norm_epsilon)
    return stacks.BlockOptions(
        depth=depth,
        hidden=hidden,
        heads=Dim("heads", heads),
        kv_heads=Dim("heads", kv_heads or heads),
        head=head,
        attention_dropout=hparams.attention_dropout,
        positions=_attention_positions(hparams, head.size or 0),
        distance_bias=_distance_bias(hparams),
        bias=hparams.attention_bias,
        output_bias=hparams.attention_bias and hparams.attention_output_bias,
        scale_queries=hparams.scale_queries,
        head_norm=head_norm if hparams.query_key_norm else None,
        init=init,
        window=hparams.attention_window,
        feed_forward=functools.partial(transition, widths=widths),
        norm=functools.partial(norm, dim=hidden, epsilon=hparams.norm_epsilon),
        pre_norm=_IS_PRE_NORM[order],
        dropout=hparams.layer_prepostprocess_dropout,
        recomputes=hparams.recompute_activations,
    )


def head_dim(hparams: HParams) -> Dim:
    heads, hidden = hparams.num_heads, hparams.hidden_size
    if hidden % heads:
        raise UserError(f"num_heads ({heads}) must divide hidden_size ({hidden}).")
    return Dim("head_size", hidden // heads)


def _own_head_dim(hparams: HParams) -> Dim:
    return Dim("head_size", hparams.head_size) if hparams.head_size else head_dim(hparams)


def _distance_bias(hparams: HParams) -> Callable | None:
    if hparams.self_attention_type != "bucketed":
        return None
    buckets, reach = hparams.num_position_buckets, hparams.max_relative_position
    if reach <= buckets // 2:
        raise UserError(
            f"self_attention_type=bucketed needs max_relative_position above {buckets // 2}, half "
            "of num_position_buckets. T5 has 128."
        )
    heads = Dim("heads", hparams.num_heads)
    return functools.partial(positions.DistanceBias, heads=heads, buckets=buckets, reach=reach)


def _attention_positions(hparams: HParams, head: int) -> Callable:
    maker = choose("pos", hparams.pos, _POSITIONS)
    is_rotary = maker is positions.RotaryPositions
    if is_rotary and head % 2:
        raise UserError(
            f"pos=rotary needs an even hidden_size / num_heads, or head_size, but it is {head}."
        )
    if is_rotary:
        lengths = hparams.rotary_wavelengths
        if len(lengths) != 2 or (any(lengths) and not 0 < lengths[0] < lengths[1]):
            raise UserError(f"rotary_wavelengths must be two rising lengths, unlike {lengths}.")
        maker = functools.partial(
            maker, base=hparams.rotary_base, factor=hparams.rotary_factor, wavelengths=lengths
        )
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
