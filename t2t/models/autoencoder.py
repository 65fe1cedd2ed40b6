"""An image autoencoder around a discrete bottleneck (van den Oord et al., 2017)."""

import dataclasses
import math

import tensorflow as tf

from t2t import registry
from t2t.dims import Dim
from t2t.errors import UserError
from t2t.features import Batch, Features, Padded
from t2t.hparams import HParams
from t2t.layers.bottlenecks import Quantized
from t2t.layers.convolution import Conv2D
from t2t.layers.dense import Dense
from t2t.layers.losses import Sum
from t2t.layers.module import Context, Module, glorot
from t2t.layers.norm import RMSNorm
from t2t.models.basic_hparams import Sizes, training_hparams
from t2t.models.bottleneck_hparams import BottleneckHParams, make_bottleneck
from t2t.models.model import Model, Outputs

__all__ = ["autoencoder_vq_small"]

# Pixels are scaled so that photographs have a variance near 1.
_MIDDLE, _SPREAD = 127.5, 64.0


class _ResidualStack(Module):
    def __init__(self, parent: Module, name: str, hidden: Dim, inner: Dim, depth: int) -> None:
        super().__init__(parent, name)
        scopes = [self.scope(f"layer_{index}") for index in range(depth)]
        self.filters = [Conv2D(scope, "filter", hidden, inner, 3) for scope in scopes]
        self.mixers = [Dense(scope, "mix", inner, hidden) for scope in scopes]

    def __call__(self, x: tf.Tensor) -> tf.Tensor:
        for convolve, mix in zip(self.filters, self.mixers, strict=True):
            x += mix(tf.nn.relu(convolve(x)))
        return x


@registry.register_model
class AutoencoderVq(Model):
    """Turns an image into a grid of codes, one for each square patch, and back.

    An image whose sides the patch does not divide is padded with grey.
    """

    has_text_outputs = False

    def __init__(self, hparams: HParams, features: Features) -> None:
        super().__init__(hparams, features)
        image = features.get("inputs")
        if image is None or not image.is_image:
            raise UserError(
                f"{type(self).__name__} needs images as inputs: pixels from 0 to 255, with static "
                "dims [height, width, channels] and 1 or 3 channels."
            )
        self.shape = tuple(dim.size or 0 for dim in image.dims)
        self.patch = 2**hparams.num_compress_steps
        self.grid = tuple(math.ceil(side / self.patch) for side in self.shape[:2])
        hidden = Dim("hidden_size", hparams.hidden_size)
        sizes = hidden, Dim("filter_size", hparams.filter_size), hparams.num_hidden_layers
        pixels = Dim("patch", self.patch**2 * self.shape[2])
        self.from_pixels = Dense(self, "from_pixels", pixels, hidden)
        self.encoder = _ResidualStack(self, "encoder", *sizes)
        self.norm = RMSNorm(self, "norm", hidden, epsilon=1.0)
        self.bottleneck = make_bottleneck(self, hidden, hparams)
        self.decoder = _ResidualStack(self, "decoder", *sizes)
        self.to_pixels = Dense(self, "to_pixels", hidden, pixels, init=glorot(0.1))

    def __call__(self, batch: Batch, context: Context) -> Outputs:
        images = batch["inputs"]
        is_example = tf.cast(images.lengths > 0, tf.float32)
        truth = tf.cast(images.zero_padded, tf.float32)
        drawn = self._draw(self._quantize(images, context).values)
        saved = _to_bytes(drawn)

        def mean(each: tf.Tensor) -> Sum:
            return Sum(tf.reduce_sum(each * is_example), tf.reduce_sum(is_example))

        error = tf.reduce_mean(tf.square((tf.cast(saved, tf.float32) - truth) / 255), [1, 2, 3])
        # A perfect image counts as one with a single value off by one.
        least = 1 / (255**2 * math.prod(self.shape))
        psnr = -10 / math.log(10) * tf.math.log(tf.maximum(error, least))
        return Outputs(
            {"pixels": mean(tf.reduce_mean(tf.square((drawn - truth) / _SPREAD), [1, 2, 3]))},
            {"psnr": mean(psnr), "mse": mean(error)},
            images={"reconstructions": tf.concat([_to_bytes(truth), saved], 2)},
        )

    def codes(self, images: Padded, context: Context) -> tf.Tensor:
        """[batch, grid height * grid width], row by row."""
        return self._quantize(images, context).codes

    def images(self, codes: tf.Tensor, context: Context) -> tf.Tensor:
        """uint8 [batch, height, width, channels], from codes alone."""
        return _to_bytes(self._draw(self.bottleneck.embed(codes, context.dtype)))

    def _quantize(self, images: Padded, context: Context) -> Quantized:
        (height, width, channels), (rows, columns), patch = self.shape, self.grid, self.patch
        x = (tf.cast(images.zero_padded, tf.float32) - _MIDDLE) / _SPREAD
        x = tf.pad(x, [[0, 0], [0, rows * patch - height], [0, columns * patch - width], [0, 0]])
        x = tf.transpose(
            tf.reshape(x, [-1, rows, patch, columns, patch * channels]), [0, 1, 3, 2, 4]
        )
        x = tf.reshape(tf.cast(x, context.dtype), [-1, rows, columns, patch**2 * channels])
        x = self.norm(self.encoder(self.from_pixels(x)))
        x = tf.reshape(x, [-1, rows * columns, x.shape[-1]])
        return self.bottleneck(Padded(x, tf.sign(images.lengths) * rows * columns), context)

    def _draw(self, x: tf.Tensor) -> tf.Tensor:
        (height, width, channels), (rows, columns), patch = self.shape, self.grid, self.patch
        x = self.to_pixels(self.decoder(tf.reshape(x, [-1, rows, columns, x.shape[-1]])))
        x = tf.transpose(
            tf.reshape(x, [-1, rows, columns, patch, patch * channels]), [0, 1, 3, 2, 4]
        )
        x = tf.reshape(x, [-1, rows * patch, columns * patch, channels])[:, :height, :width]
        return tf.cast(x, tf.float32) * _SPREAD + _MIDDLE


def _to_bytes(images: tf.Tensor) -> tf.Tensor:
    return tf.cast(tf.clip_by_value(tf.round(images), 0, 255), tf.uint8)


@registry.register_hparams
def autoencoder_vq_small() -> HParams:
    """2+2 residual layers of width 48, and one of 256 codes for each 4 by 4 pixels."""
    hparams = training_hparams()
    hparams.batch_size = 32
    hparams.use_fixed_batch_size = True
    hparams.optimizer_adam_beta2 = 0.99
    hparams.learning_rate_schedule = "constant*linear_warmup*rsqrt_normalized_decay"
    hparams.learning_rate_constant = 0.003
    hparams.include_built_in(Sizes.hidden_size, Sizes.filter_size, BottleneckHParams)
    hparams.include_built_in(dataclasses.replace(Sizes.num_hidden_layers, default=2, minimum=0))
    hparams.hidden_size = hparams.filter_size = 48
    return hparams
