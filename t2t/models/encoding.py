"""What the models with an encoder share: its inputs, of ids or frames, and what surrounds it."""

import math
from collections.abc import Callable

import tensorflow as tf

from t2t import ops
from t2t.dims import Dim
from t2t.errors import UserError
from t2t.features import EOS_ID, Padded
from t2t.layers.contrastive import MaskedContrastive
from t2t.layers.frames import FrameEmbedding, SpecAugment
from t2t.layers.losses import Sum
from t2t.layers.module import Context
from t2t.models.model import Model
from t2t.ops.libraries import require

Encoder = Callable[[Padded], Padded]


def takes_frames(model: Model) -> bool:
    return "inputs" in model.features and model.features["inputs"].is_frames


def frame_embedding(model: Model, hidden: Dim) -> FrameEmbedding:
    hparams = model.hparams
    masks = SpecAugment(
        hparams.specaugment_time_masks,
        hparams.specaugment_time_share,
        hparams.specaugment_channel_masks,
        hparams.specaugment_channel_share,
    )
    model.input_stride = hparams.subsample_inputs
    channels = model.features["inputs"].dims[1]
    return FrameEmbedding(model, "inputs", channels, hidden, model.input_stride, masks)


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
            model.uses_custom_ops = True  # As with those, XLA and a mesh cannot run it.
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


def without_eos(targets: Padded) -> Padded:
    """A target that was cut off has none."""
    has_eos = tf.reduce_any(targets.zero_padded == EOS_ID, 1)
    return Padded(targets.values, targets.lengths - tf.cast(has_eos, tf.int32))


def transcript_loss(log_totals: tf.Tensor, targets: Padded) -> tuple[Sum, tf.Tensor]:
    """The loss for each target token, and the number of examples that have no path."""
    skipped = log_totals == -math.inf
    total = -tf.reduce_sum(tf.where(skipped, 0.0, log_totals))
    tokens = tf.cast(tf.reduce_sum(tf.where(skipped, 0, targets.lengths)), tf.float32)
    return Sum(total, tokens), tf.math.count_nonzero(skipped)
