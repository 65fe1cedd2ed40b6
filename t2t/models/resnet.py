"""A residual network that labels images and video clips, and its hparam sets."""

import dataclasses
import functools
import math

import tensorflow as tf

from t2t import registry
from t2t.dims import Dim
from t2t.errors import UserError, choose
from t2t.features import Batch, Feature, Features, Padded
from t2t.hparams import HParams
from t2t.layers import resnet_blocks
from t2t.layers.augmentation import VIEWS, Augmentation
from t2t.layers.dropout import dropout
from t2t.layers.embedding import Embedding, one_hot
from t2t.layers.losses import Sum, cross_entropy
from t2t.layers.module import Context
from t2t.models.basic_hparams import training_hparams
from t2t.models.model import Model, Outputs
from t2t.search.options import DecodeOptions
from t2t.search.task import Hypotheses, Request

__all__ = ["resnet_3d_tiny", "resnet_50", "resnet_cifar_32", "resnet_tiny"]


@registry.register_model
class Resnet(Model):
    """Classifies images (He et al., 2016), or clips with 3-D convolutions (Hara et al., 2018)."""

    takes_crops = True

    def __init__(self, hparams: HParams, features: Features) -> None:
        super().__init__(hparams, features)
        inputs, vocab = features.get("inputs"), self.vocab_dim("targets")
        if not inputs or inputs.is_frames or not inputs.is_media or features["targets"].is_sequence:
            raise UserError(
                "resnet needs a class label as the target, and inputs of static dims: [height, "
                "width, channels] or [frames, height, width, channels]."
            )
        widths, depths = hparams.filter_sizes, hparams.layer_sizes
        if len(widths) != len(depths) + 1:
            raise UserError(
                f"filter_sizes has the width of the stem, then one for each of layer_sizes. "
                f"These are {widths} and {depths}."
            )
        self._augmentation = _augmentation(hparams, inputs)
        in_time = self._augmentation.crop[0] > 1
        window, halving = (3 if in_time else 1, 3, 3), (2 if in_time else 1, 2, 2)
        make = functools.partial(resnet_blocks.ConvNorm, momentum=hparams.batch_norm_momentum)
        size, stride = hparams.stem_size, hparams.stem_stride
        stem = (window[0], size, size), (1, stride, stride)
        self.stem = make(self, "stem", inputs.dims[-1].size or 0, widths[0], *stem)
        self._pools, shapes = (
            hparams.stem_pool,
            choose("block_fn", hparams.block_fn, resnet_blocks.BLOCKS),
        )
        self.blocks, channels = [], widths[0]
        for group, (width, depth) in enumerate(zip(widths[1:], depths, strict=True)):
            scope = self.scope(f"group_{group}")
            for index in range(depth):
                strides = halving if group and not index else resnet_blocks.POINT
                sizes = channels, width, window, strides
                self.blocks.append(
                    resnet_blocks.ResnetBlock(scope, f"layer_{index}", shapes, *sizes, make)
                )
                channels = self.blocks[-1].outputs
        self.head = Embedding(self, "head", vocab, Dim("pooled", channels))

    def __call__(self, batch: Batch, context: Context) -> Outputs:
        is_example = tf.cast(batch["targets"].lengths > 0, tf.float32)
        labels, smoothing = batch["targets"].zero_padded[:, 0], self.hparams.label_smoothing

        def mean(values: tf.Tensor) -> Sum:
            return Sum(tf.reduce_sum(values * is_example), tf.reduce_sum(is_example))

        if context.crops > 1:
            logits = self.log_probs(batch["inputs"], context)
            exact = smoothed = -tf.gather(logits, labels, batch_dims=1)
        else:
            x = self._pooled(self._crop(batch["inputs"], context), batch["inputs"], context)
            logits, (exact, smoothed) = (
                self.head.logits(x),
                cross_entropy(x, self.head, labels, smoothing),
            )
        accuracy = mean(tf.cast(tf.argmax(logits, 1) == labels, tf.float32))
        return Outputs(
            {"cross_entropy": mean(smoothed)},
            {
                "log_perplexity": mean(exact),
                "accuracy": accuracy,
                "accuracy_per_sequence": accuracy,
            },
        )

    def log_probs(self, inputs: Padded, context: Context) -> tf.Tensor:
        """[batch, classes], of the mean of the crops' probabilities."""

        def of(crop: tf.Tensor) -> tf.Tensor:
            return tf.nn.log_softmax(self.head.logits(self._pooled(crop, inputs, context)))

        if context.crops == 1:
            return of(self._crop(inputs, context))
        clips = self._clips(inputs)
        views = [view for view in VIEWS if self._augmentation.mirror or not view[2]]
        each = tf.map_fn(
            tf.autograph.experimental.do_not_convert(
                lambda view: of(self._augmentation.view(clips, *tf.unstack(view)))
            ),
            tf.constant(views),
            parallel_iterations=1,
            fn_output_signature=tf.float32,
        )
        return tf.reduce_logsumexp(each, 0) - math.log(len(views))

    def score(self, batch: Batch, context: Context) -> tf.Tensor:
        log_probs = self.log_probs(batch["inputs"], context)
        chosen = one_hot(batch["targets"].zero_padded[:, 0], log_probs.shape[1])
        return tf.reduce_sum(log_probs * chosen, 1)

    def decode(
        self, batch: Batch, request: Request, options: DecodeOptions, context: Context
    ) -> Hypotheses:
        if options.temperature:
            raise UserError("resnet does not sample. return_beams gives its likeliest classes.")
        spare = [[0, 0], [0, options.beam_size]]
        log_probs = tf.pad(
            self.log_probs(batch["inputs"], context), spare, constant_values=-math.inf
        )
        scores, ids = tf.math.top_k(log_probs, options.beam_size)
        return Hypotheses(ids[..., None], tf.ones_like(ids), scores)

    def _clips(self, inputs: Padded) -> tf.Tensor:
        x = tf.cast(inputs.values, tf.float32)
        x = x if inputs.values.dtype.is_floating else x / 255
        return x if x.shape.rank == 5 else tf.expand_dims(x, 1)

    def _crop(self, inputs: Padded, context: Context) -> tf.Tensor:
        clips, augmentation = self._clips(inputs), self._augmentation
        return augmentation.drawn(clips, context) if context.training else augmentation.view(clips)

    def _pooled(self, x: tf.Tensor, inputs: Padded, context: Context) -> tf.Tensor:
        if not inputs.values.dtype.is_floating:
            x = 4 * x - 2  # Photographs then have a variance near 1.
        context = context.over(inputs.lengths > 0)
        x = tf.nn.relu(self.stem(tf.cast(x, context.dtype), context))
        if self._pools:  # After a ReLU, the zeros around the image never win.
            x = functools.reduce(
                tf.maximum, resnet_blocks.shifted(x, (1, 3, 3), (1, 2, 2), context)
            )
        for block in self.blocks:
            x = block(x, context)
        return dropout(tf.reduce_mean(x, [1, 2, 3]), self.hparams.dropout, context)


def _augmentation(hparams: HParams, inputs: Feature) -> Augmentation:
    *sizes, channels = (dim.size or 0 for dim in inputs.dims)
    names, crop = ["crop_frames", "crop_height", "crop_width"][-len(sizes) :], [1]
    for name, size in zip(names, sizes, strict=True):
        room = size + 2 * hparams.crop_padding * (name != "crop_frames")
        crop.append(getattr(hparams, name) or size)
        if crop[-1] > room:
            raise UserError(f"{name} is {crop[-1]}, but the inputs have only {room}. 0 takes all.")
    result = Augmentation((crop[-3], crop[-2], crop[-1]), hparams.crop_padding, hparams.mirror)
    if channels != 3 or inputs.dtype == "float32":
        return result
    return dataclasses.replace(result, jitter=hparams.color_jitter, lighting=hparams.lighting_noise)


@registry.register_hparams
def resnet_cifar_32() -> HParams:
    """32 layers for images of 32 by 32 pixels, trained with momentum on shifts and mirrors."""
    hparams = training_hparams()
    hparams.batch_size = 128
    hparams.use_fixed_batch_size = True
    hparams.batch_shuffle_size = 8
    hparams.label_smoothing = 0.0
    hparams.clip_grad_norm = 0.0
    hparams.optimizer = "momentum"
    hparams.optimizer_momentum_nesterov = True
    hparams.weight_decay = 1e-4
    hparams.learning_rate_schedule = "constant*linear_warmup*cosdecay"
    hparams.learning_rate_constant = 0.1
    hparams.learning_rate_warmup_steps = 400
    hparams.learning_rate_decay_steps = 64000
    hparams.add_hparam("layer_sizes", [5, 5, 5], minimum=1)
    hparams.add_hparam("filter_sizes", [16, 16, 32, 64], minimum=1)
    hparams.add_hparam("block_fn", "residual")
    hparams.add_hparam("stem_size", 3, minimum=1)
    hparams.add_hparam("stem_stride", 1, minimum=1)
    hparams.add_hparam("stem_pool", False)
    hparams.add_hparam("batch_norm_momentum", 0.9, minimum=0, below=1)
    hparams.add_hparam("dropout", 0.0, minimum=0, below=1)
    for name in "crop_frames", "crop_height", "crop_width":
        hparams.add_hparam(name, 0, minimum=0)
    hparams.add_hparam("crop_padding", 4, minimum=0, below=1024)
    hparams.add_hparam("mirror", True)
    hparams.add_hparam("color_jitter", 0.0, minimum=0, below=1)
    hparams.add_hparam("lighting_noise", 0.0, minimum=0)
    return hparams


@registry.register_hparams
def resnet_50() -> HParams:
    """50 layers, on crops of 224 by 224 pixels."""
    hparams = resnet_cifar_32()
    hparams.layer_sizes = [3, 4, 6, 3]
    hparams.filter_sizes = [64, 64, 128, 256, 512]
    hparams.block_fn = "bottleneck"
    hparams.stem_size, hparams.stem_stride, hparams.stem_pool = 7, 2, True
    hparams.crop_height = hparams.crop_width = 224
    hparams.crop_padding = 0
    hparams.color_jitter, hparams.lighting_noise = 0.4, 0.1
    hparams.batch_size = 256
    hparams.learning_rate_warmup_steps = 5000
    hparams.learning_rate_decay_steps = 450_000
    return hparams


@registry.register_hparams
def resnet_tiny() -> HParams:
    """8 layers, whose first halves the image."""
    hparams = resnet_cifar_32()
    hparams.layer_sizes = [1, 1, 1]
    hparams.filter_sizes = [32, 32, 64, 96]
    hparams.stem_stride = 2
    hparams.crop_padding = 2
    hparams.batch_size = 64
    hparams.weight_decay = 5e-4
    hparams.learning_rate_schedule = "constant*linear_warmup*rsqrt_normalized_decay"
    hparams.learning_rate_warmup_steps = 200
    return hparams


@registry.register_hparams
def resnet_3d_tiny() -> HParams:
    """The same for clips: narrower, and with colour changes."""
    hparams = resnet_tiny()
    hparams.filter_sizes = [16, 16, 32, 48]
    hparams.stem_size = 5
    hparams.batch_size = 16
    hparams.learning_rate_constant = 0.05
    hparams.color_jitter, hparams.lighting_noise = 0.4, 0.1
    return hparams
