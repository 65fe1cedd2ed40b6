"""What a model can do. Decoding, ensembles, exports and the server ask for these, never a class."""

from typing import Any, Protocol, runtime_checkable

import tensorflow as tf

from t2t.errors import UserError
from t2t.features import Batch, Padded
from t2t.layers.module import Context
from t2t.search.base import Stepper


@runtime_checkable
class Steps(Protocol):
    """It can predict one token at a time."""

    def stepper(self, batch: Batch, context: Context) -> Stepper: ...
    def logits(self, batch: Batch, context: Context) -> tf.Tensor: ...


@runtime_checkable
class Classifies(Protocol):
    """It can score classes."""

    def classify(self, batch: Batch, context: Context) -> tf.Tensor: ...


@runtime_checkable
class ScoresTokens(Protocol):
    """It can score each token, as one that predicts one at a time does."""

    def token_scores(self, batch: Batch, context: Context) -> tf.Tensor: ...


@runtime_checkable
class Tags(Protocol):
    """It can give each token a class."""

    def tag(self, batch: Batch, context: Context) -> tf.Tensor: ...


@runtime_checkable
class Embeds(Protocol):
    """It can turn a text into a vector, as transformer_encoder does."""

    def embed(self, batch: Batch, context: Context) -> tf.Tensor: ...


@runtime_checkable
class TakesCrops(Protocol):
    """It can average crops, as resnet does."""

    def over_crops(self, inputs: Padded, context: Context) -> tf.Tensor: ...


@runtime_checkable
class ScoresFrames(Protocol):
    """It can score each frame, as lstm_ctc and transformer_ctc do."""

    def frame_scores(self, batch: Batch, context: Context) -> Padded: ...
    def align(self, batch: Batch, context: Context) -> Any: ...


@runtime_checkable
class Codes(Protocol):
    """It can turn images into codes and back."""

    grid: tuple[int, ...]

    def codes(self, images: Padded, context: Context) -> tf.Tensor: ...
    def images(self, codes: tf.Tensor, context: Context) -> tf.Tensor: ...


@runtime_checkable
class TakesServer(Protocol):
    """It can take its loss from another program."""

    def use_server(self, server: Any) -> None: ...


def require(model: Any, ability: type, purpose: str) -> Any:
    """Returns the model, or raises the one message for an ability that it lacks."""
    if not isinstance(model, ability):
        words = str(ability.__doc__).removeprefix("It ")
        raise UserError(f"{purpose} needs a model that {words} {type(model).__name__} cannot.")
    return model


def class_log_probs(model: Any, batch: Batch, context: Context) -> tf.Tensor:
    """[batch, classes], also from a model with a decoder that was trained on labels."""
    if isinstance(model, Classifies):
        return model.classify(batch, context)
    ones = tf.ones_like(batch["inputs"].lengths)
    batch = {**batch, "targets": Padded(tf.zeros([tf.size(ones), 1], tf.int64), ones)}
    return tf.nn.log_softmax(require(model, Steps, "This").logits(batch, context)[:, 0])
