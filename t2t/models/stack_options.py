"""The Transformer's hparams, and the sizes and parts of a stack that they stand for."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import tensorflow as tf

from t2t.backend.plain import tanh_gelu
from t2t.dims import Dim
from t2t.errors import UserError, choose
from t2t.hparams import Group, HParam, HParams, added
from t2t.layers import positions, stacks
from t2t.layers.conformer import ConformerBlock
from t2t.layers.convolution import SeparableTransition
from t2t.layers.experts import MixtureOfExperts
from t2t.layers.feed_forward import FeedForward, Widths
from t2t.layers.module import Module, glorot
from t2t.layers.norm import BatchNorm, LayerNorm, RMSNorm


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


def for_encoder(options: stacks.BlockOptions, hparams: HParams) -> stacks.BlockOptions:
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
