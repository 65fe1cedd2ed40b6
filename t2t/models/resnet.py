"""A residual network that labels images and video clips, and its hparam sets."""

import dataclasses
import functools
import math

import tensorflow as tf

from t2t import registry
from t2t.backend import primitives
from t2t.backend.plain import POINT
from t2t.dims import Dim
from t2t.errors import UserError, choose
from t2t.features import Batch, Feature, Features, Padded
from t2t.hparams import Group, HParam, HParams
from t2t.layers.augmentation import VIEWS, Augmentation
from t2t.layers.dropout import dropout
from t2t.layers.losses import CrossEntropy
from t2t.layers.module import Context
from t2t.layers.resnet_blocks import BLOCKS, ConvNorm, Form, ResnetBlock
from t2t.models import heads
from t2t.models.basic_hparams import Sizes, training_hparams
from t2t.models.model import Model, Outputs

__all__ = ["resnet_3d_tiny", "resnet_50", "resnet_cifar_32", "resnet_tiny"]


class ResnetHParams(Group, effect="training"):
    """ResNet, and the augmentation of images and clips.

    Each augmentation is drawn once for a whole clip, and colour changes apply only to RGB.
    """

    layer_sizes = HParam([5, 5, 5], minimum=1, effect="size")
    """The blocks in each group."""
    filter_sizes = HParam([16, 16, 32, 64], minimum=1, effect="size")
    """The width of the stem, and then of each group."""
    block_fn = HParam("residual", choices=BLOCKS, effect="weights")
    """A bottleneck's outputs are four times as wide."""
    stem_size = HParam(3, minimum=1, effect="weights")
    """The side of the first convolution."""
    stem_stride = HParam(1, minimum=1, effect="weights")
    """The stride of the first convolution."""
    stem_pool = HParam(False, effect="weights")
    """Whether max pooling follows it."""
    crop_height = HParam(0, minimum=0, effect="weights")
    """Training takes a random crop, and evaluation the middle. 0 is the whole size."""
    crop_width = HParam(0, minimum=0, effect="weights")
    """The same across."""
    crop_frames = HParam(0, minimum=0, effect="weights")
    """The same in time."""
    crop_padding = HParam(4, minimum=0, below=1024, effect="weights")
    """Black pixels on each side, before the crop."""
    mirror = HParam(True, lasts=False)
    """Mirrors half of the examples. Unless you set it, only CIFAR, ImageNet, Fashion-MNIST and the
    moving digits are mirrored. It changes no sign, so it does not suit optical flow."""
    color_jitter = HParam(0.0, minimum=0, below=1)
    """The most that brightness, contrast and saturation change, as a share."""
    lighting_noise = HParam(0.0, minimum=0)
    """The deviation of noise along ImageNet's principal colours (Krizhevsky et al., 2012)."""


@registry.register_model
class Resnet(Model):
    """Classifies images (He et al., 2016), or clips with 3-D convolutions (Hara et al., 2018)."""

    def __init__(self, hparams: HParams, features: Features) -> None:
        super().__init__(hparams, features)
        inputs, targets = features.get("inputs"), features.get("targets")
        if (
            not inputs
            or inputs.kind not in ("image", "video")
            or not targets
            or targets.is_sequence
        ):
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
        size, stride, momentum = hparams.stem_size, hparams.stem_stride, hparams.batch_norm_momentum
        stem = (window[0], size, size), (1, stride, stride), momentum
        self.stem = ConvNorm(self, "stem", Form(inputs.dims[-1].size or 0, widths[0], *stem))
        self._pools, shapes = hparams.stem_pool, choose("block_fn", hparams.block_fn, BLOCKS)
        self.blocks, channels = [], widths[0]
        for group, (width, depth) in enumerate(zip(widths[1:], depths, strict=True)):
            scope = self.scope(f"group_{group}")
            for index in range(depth):
                strides = halving if group and not index else POINT
                form = Form(channels, width, window, strides, momentum)
                self.blocks.append(ResnetBlock(scope, f"layer_{index}", shapes, form))
                channels = self.blocks[-1].outputs
        self.head = heads.make_head(self, "head", Dim("pooled", channels))

    def __call__(self, batch: Batch, context: Context) -> Outputs:
        inputs, targets = batch["inputs"], batch["targets"]
        if context.crops == 1:
            x = self._pooled(self._crop(inputs, context), inputs, context)
            return self.head.outputs(x, targets, self.hparams.label_smoothing)
        log_probs = self.over_crops(inputs, context)
        loss = -tf.gather(log_probs, targets.zero_padded[:, 0], batch_dims=1)
        return heads.class_outputs(log_probs, CrossEntropy(loss, loss), targets)

    def classify(self, batch: Batch, context: Context) -> tf.Tensor:
        inputs = batch["inputs"]
        if context.crops > 1:
            return self.over_crops(inputs, context)
        return self.head.log_probs(self._pooled(self._crop(inputs, context), inputs, context))

    def over_crops(self, inputs: Padded, context: Context) -> tf.Tensor:
        """[batch, classes]: the log of the mean of the crops' probabilities."""

        def of(view: tf.Tensor) -> tf.Tensor:
            crop = self._augmentation.view(clips, *tf.unstack(view))
            return self.head.log_probs(self._pooled(crop, inputs, context))

        clips = self._clips(inputs)
        views = [view for view in VIEWS if self._augmentation.mirror or not view[2]]
        each = tf.map_fn(
            tf.autograph.experimental.do_not_convert(of),
            tf.constant(views),
            parallel_iterations=1,
            fn_output_signature=tf.float32,
        )
        return tf.reduce_logsumexp(each, 0) - math.log(len(views))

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
            x = functools.reduce(tf.maximum, primitives.shifted(x, (1, 3, 3), (1, 2, 2)))
        for block in self.blocks:
            x = block(x, context)
        mean = tf.cast(tf.reduce_mean(tf.cast(x, tf.float32), [1, 2, 3]), x.dtype)
        return dropout(mean, self.hparams.dropout, context)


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
    hparams.include_built_in(ResnetHParams, Sizes.batch_norm_momentum, Sizes.dropout)
    hparams.batch_norm_momentum, hparams.dropout = 0.9, 0.0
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
