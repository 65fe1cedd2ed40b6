"""What the models with an encoder share: its inputs, of ids or frames, and what surrounds it."""

import math
from collections.abc import Callable
from typing import Any

import tensorflow as tf

from t2t import ops
from t2t.dims import Dim
from t2t.errors import UserError, choose
from t2t.features import Padded
from t2t.hparams import Group, HParam, HParams, added
from t2t.layers.contrastive import MaskedContrastive
from t2t.layers.embedding import Embedding, InputEmbedding
from t2t.layers.frames import FrameEmbedding, SpecAugment
from t2t.layers.losses import Sum
from t2t.layers.module import Context
from t2t.layers.speech_convolutions import MelConvolutions, WaveConvolutions
from t2t.layers.topologies import Alphabet
from t2t.models.model import Model
from t2t.ops.libraries import require

Encoder = Callable[[Padded], Padded]
IS_SCALED = {"sqrt_depth": True, "none": False}
_FRONTENDS = {"dense": FrameEmbedding, "conv_mel": MelConvolutions, "conv_wave": WaveConvolutions}


class EncoderHParams(Group, effect="training"):
    """Frames, chunks and the contrastive loss.

    Chunks and the contrastive loss work for text too.
    """

    frontend = added("dense", choices=_FRONTENDS, effect="weights")
    """What turns frames into positions: two `dense` layers, Whisper's `conv_mel`, or for frames of
    samples, the `conv_wave` of wav2vec 2.0."""
    input_window = added(0, minimum=0, below=2**16, effect="loss", needs="frontend")
    """When above 0, `conv_mel` pads each recording to so many frames. Whisper has learned 3,000.
    Fine-tuning on short recordings is many times faster with 0."""
    wave_channels = added(512, minimum=1, effect="size", needs="frontend")
    """The width of the convolutions of `conv_wave`."""
    wave_bias = added(False, effect="weights", needs="frontend")
    """They have biases."""
    wave_layer_norms = added(False, effect="weights", needs="frontend")
    """Each has a layer norm. Otherwise the first has a norm over time."""
    subsample_inputs = HParam(4, minimum=1, below=65, effect="weights")
    """Frames for each position of the encoder, which also sees as many on either side."""
    specaugment_time_masks = HParam(2, minimum=0, below=101)
    """In training, so many spans of time are zeroed (Park et al., 2019)."""
    specaugment_time_share = HParam(0.05, minimum=0, below=1)
    """The greatest share of an utterance in one span."""
    specaugment_channel_masks = HParam(2, minimum=0, below=101)
    """In training, so many spans of channels are zeroed."""
    specaugment_channel_share = HParam(0.2, minimum=0, below=1)
    """The greatest share of the channels in one span."""
    chunk_size = HParam(0, minimum=0, below=2**16, effect="weights", before=0)
    """When above 0, the encoder sees windows of this many positions apart, in training and
    decoding. Where they overlap, its outputs are averaged."""
    chunk_step = HParam(0, minimum=0, effect="weights", needs="chunk_size")
    """From the start of one window to the next. 0 means no overlap."""
    contrastive_loss_weight = HParam(0.0, minimum=0, before=0.0)
    """Adds the masked contrastive loss, in training."""
    contrastive_mask_share = HParam(0.2, minimum=0, below=1, needs="contrastive_loss_weight")
    """The share of the encoder's positions that it hides."""
    contrastive_mask_length = HParam(3, minimum=1, below=1025, needs="contrastive_loss_weight")
    """The length of a hidden span."""


def target_tables(model: Model, hidden: Dim) -> tuple[Embedding, Embedding]:
    """The embedding of the targets, and the output layer, which may be the same."""
    is_tied, bias = model.hparams.shared_embedding_and_softmax_weights, model.hparams.logits_bias
    table = _table(model, "embedding", model.vocab_dim("targets"), hidden, bias and is_tied)
    return table, table if is_tied else Embedding(model, "head", table.vocab, hidden, bias=bias)


def _table(model: Model, name: str, vocab: Dim, hidden: Dim, bias: bool = False) -> Embedding:
    scaled = choose("multiply_embedding_mode", model.hparams.multiply_embedding_mode, IS_SCALED)
    return Embedding(model, name, vocab, hidden, scaled=scaled, bias=bias)


def input_embedding(model: Model, hidden: Dim, of_targets: Embedding | None = None) -> Any:
    """For frames, or for ids, which share the targets' table where the hparams allow."""
    hparams, feature, table = model.hparams, model.features.get("inputs"), of_targets
    if not (feature and feature.is_frames):
        vocab, feature = model.vocab_dim("inputs"), model.features["inputs"]
        if not (table and table.vocab == vocab and _shares_table(hparams)):
            table = _table(model, "input_embedding", vocab, hidden)
        return InputEmbedding(model, "inputs", table, feature, hparams.symbol_dropout)
    kind = choose("frontend", hparams.frontend, _FRONTENDS)
    has_samples = bool(feature.audio and feature.audio.normalization == "waveform")
    if has_samples != (kind is WaveConvolutions):
        raise UserError("frontend=conv_wave and the option normalization = 'waveform' go together.")
    if has_samples:
        model.input_stride, width = WaveConvolutions.stride, Dim("wave", hparams.wave_channels)
        how = hparams.wave_bias, hparams.wave_layer_norms
        return WaveConvolutions(model, "inputs", width, hidden, *how)
    masks = SpecAugment(
        hparams.specaugment_time_masks,
        hparams.specaugment_time_share,
        hparams.specaugment_channel_masks,
        hparams.specaugment_channel_share,
    )
    if kind is MelConvolutions:
        model.input_stride, model.frame_limit = MelConvolutions.stride, hparams.input_window
        return MelConvolutions(model, "inputs", feature.dims[1], hidden, model.frame_limit, masks)
    model.input_stride = hparams.subsample_inputs
    return FrameEmbedding(model, "inputs", feature.dims[1], hidden, model.input_stride, masks)


def _shares_table(hparams: HParams) -> bool:
    return bool(hparams.shared_embedding or hparams.shared_embedding_and_softmax_weights)


class AroundEncoder:
    """Runs an encoder on chunks, and under the masked contrastive loss, as the hparams ask."""

    def __init__(self, model: Model, hidden: Dim) -> None:
        hparams = model.hparams
        self._size = hparams.chunk_size
        self._step = self._size and (hparams.chunk_step or self._size)
        if self._step > self._size:
            raise UserError(f"chunk_step ({self._step}) exceeds chunk_size ({self._size}).")
        self._contrastive = None
        if weight := hparams.contrastive_loss_weight:
            model.has_dynamic_shapes = True
            share, span = hparams.contrastive_mask_share, hparams.contrastive_mask_length
            self._contrastive = MaskedContrastive(model, "contrastive", hidden, weight, share, span)

    def __call__(self, encoder: Encoder, x: Padded, context: Context) -> Padded:
        def run(x: Padded) -> Padded:
            return self._on_chunks(encoder, x) if self._size else encoder(x)

        encoded = self._contrastive(run, x, context) if self._contrastive else run(x)
        context.notes.encoded.append(encoded)
        return encoded

    def _on_chunks(self, encoder: Encoder, x: Padded) -> Padded:
        chunks, mask = ops.chunk(*x, self._size, self._step)
        lengths = tf.reshape(tf.reduce_sum(tf.cast(mask, tf.int32), 2), [-1])
        encoded = encoder(Padded(tf.reshape(chunks, [-1, self._size, x.values.shape[2]]), lengths))
        require(
            tf.reduce_all(encoded.lengths == lengths), "Chunks need an encoder that keeps lengths."
        )
        outputs = tf.reshape(tf.cast(encoded.values, tf.float32), tf.shape(chunks))
        joined = ops.unchunk(outputs, mask, self._step, tf.shape(x.values)[1])
        return Padded(tf.ensure_shape(tf.cast(joined, x.values.dtype), x.values.shape), x.lengths)


def alphabet(model: Model) -> Alphabet:
    """The targets' ids, as a topology needs them."""
    vocabulary = model.vocabulary_of("targets")
    if vocabulary.pad_id != 0 or vocabulary.eos_id is None:
        raise UserError(
            "A CTC or HMM loss needs a vocabulary with an end, and with id 0 for a blank."
        )
    return Alphabet(model.vocab_dim("targets"), vocabulary.eos_id)


def transcript_loss(log_totals: tf.Tensor, targets: Padded) -> tuple[Sum, tf.Tensor]:
    """The loss for each target token, and the number of examples that have no path."""
    skipped = log_totals == -math.inf
    total = -tf.reduce_sum(tf.where(skipped, 0.0, log_totals))
    tokens = tf.cast(tf.reduce_sum(tf.where(skipped, 0, targets.lengths)), tf.float32)
    return Sum(total, tokens), tf.math.count_nonzero(skipped)
