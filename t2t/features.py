"""Where data meets models: what a feature is, and what a batch of it looks like."""

import abc
import dataclasses
import functools
import hashlib
from collections.abc import Iterable, Mapping
from typing import ClassVar, NamedTuple, Self

import numpy as np
import tensorflow as tf
from numpy.typing import ArrayLike

from t2t.dims import Dim, check_distinct
from t2t.errors import UserError

__all__ = ["EOS_ID", "PAD_ID", "Batch", "Feature", "Padded", "Vocabulary"]

PAD_ID = 0
EOS_ID = 1
# The feature that numbers the texts in a packed row of targets, from 1.
SEGMENTS = "targets_segmentation"

_ROLES = ("input", "target", "extra")
_DTYPES = ("int64", "float32")


class Vocabulary(abc.ABC):
    """Turns text into ids and back. `encode` adds no end of sentence, and any ids decode."""

    kind: ClassVar[str]
    # Class labels have neither an end of sentence nor a padding id.
    eos_id: ClassVar[int | None] = EOS_ID
    unknown_id: ClassVar[int | None] = None

    @property
    @abc.abstractmethod
    def vocab_size(self) -> int: ...

    @abc.abstractmethod
    def encode(self, text: str) -> list[int]: ...

    @abc.abstractmethod
    def decode(self, ids: Iterable[int]) -> str: ...

    @abc.abstractmethod
    def to_bytes(self) -> bytes:
        """The contents of the vocabulary's file."""

    @classmethod
    @abc.abstractmethod
    def from_bytes(cls, data: bytes) -> Self: ...

    def encode_with_eos(self, text: str) -> list[int]:
        return self.encode(text) + ([] if self.eos_id is None else [self.eos_id])

    @functools.cached_property
    def fingerprint(self) -> str:
        """The SHA-256 of its file. Two vocabularies are the same when this is."""
        return hashlib.sha256(self.to_bytes()).hexdigest()


@dataclasses.dataclass(frozen=True)
class Feature:
    """One field of an example.

    Attributes:
        dims: The dims of one example, with no batch dim. Only the first may be dynamic.
        dtype: "int64" or "float32".
        vocabulary: Set where the values are ids. An input with one may have a second dim: each
            position is then a sentence, whose ids end in an end of sentence and then zeros.
        role: "input" is given when decoding, "target" is predicted, and "extra" is for models
            that read it in training.
    """

    dims: tuple[Dim, ...]
    dtype: str = "int64"
    vocabulary: Vocabulary | None = None
    role: str = "extra"

    def __post_init__(self) -> None:
        object.__setattr__(self, "dims", tuple(self.dims))
        check_distinct(self.dims)
        if any(dim.size is None for dim in self.dims[1:]):
            raise UserError(f"Only a feature's first dim may be dynamic, unlike in {self.dims}.")
        if self.dtype not in _DTYPES:
            raise UserError(f"A feature's dtype is one of {_DTYPES}, not {self.dtype!r}.")
        if self.role not in _ROLES:
            raise UserError(f"A feature's role is one of {_ROLES}, not {self.role!r}.")
        is_text = len(self.dims) == 1 or (self.has_sentences and self.role == "input")
        if self.vocabulary is not None and (self.dtype != "int64" or not is_text):
            raise UserError(
                "A feature with a vocabulary is int64 and has one dim. An input may also be "
                "[sentences, words], with a dynamic first dim and at least 2 words."
            )

    @property
    def has_sentences(self) -> bool:
        """Whether it is text with a sentence at each position."""
        is_grid = len(self.dims) == 2 and self.is_sequence and self.frame_shape[0] > 1
        return is_grid and self.vocabulary is not None

    @property
    def is_image(self) -> bool:
        """Whether it has the form of pixels: int64 [height, width, 1 or 3 channels]."""
        is_grid = len(self.dims) == 3 and not self.is_sequence and self.dims[2].size in (1, 3)
        return is_grid and self.dtype == "int64"

    @property
    def is_sequence(self) -> bool:
        """Whether examples differ in length."""
        return bool(self.dims) and self.dims[0].size is None

    @property
    def frame_shape(self) -> list[int]:
        """The sizes after the first."""
        return [dim.size or 0 for dim in self.dims[1:]]

    def batch_spec(self) -> "Padded":
        """The signature of a batch of this feature."""
        return Padded(
            tf.TensorSpec([None, *(dim.size for dim in self.dims)], self.dtype),
            tf.TensorSpec([None], tf.int32),
        )


class Padded(NamedTuple):
    """A batch of one feature. The lengths alone say what is padding; no value does.

    A row of length 0 is not an example, and counts for nothing.
    """

    values: tf.Tensor  # [batch, *feature dims]
    lengths: tf.Tensor  # [batch], int32, along the feature's first dim; 1 for a scalar.

    @property
    def mask(self) -> tf.Tensor:
        """[batch, time], true where there is no padding."""
        return tf.range(tf.shape(self.values)[1]) < self.lengths[:, None]

    @property
    def zero_padded(self) -> tf.Tensor:
        """Ids with 0 in the padding, whatever it held, so that they can be looked up."""
        mask = self.mask[(..., *[None] * (self.values.shape.rank - 2))]
        return self.values * tf.cast(mask, self.values.dtype)

    @classmethod
    def from_rows(cls, rows: Iterable[ArrayLike]) -> "Padded":
        """Pads lists of ids, or of frames of ids."""
        arrays = [np.asarray(row, np.int64) for row in rows]
        lengths = np.array([len(array) for array in arrays], np.int32)
        frame = arrays[0].shape[1:] if arrays else ()
        values = np.zeros([len(arrays), lengths.max(initial=0), *frame], np.int64)
        for index, array in enumerate(arrays):
            values[index, : len(array)] = array
        return cls(tf.constant(values), tf.constant(lengths))


Batch = Mapping[str, Padded]
Features = Mapping[str, Feature]


def batch_signature(features: Features) -> dict[str, Padded]:
    return {name: feature.batch_spec() for name, feature in features.items()}
