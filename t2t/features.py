"""Where data meets models: what a feature is, and what a batch of it looks like."""

import abc
import dataclasses
import functools
import hashlib
import itertools
import unicodedata
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np
import tensorflow as tf
from numpy.typing import ArrayLike

from t2t import registry
from t2t.dims import Dim, check_distinct
from t2t.errors import UserError, choose, unknown_name

__all__ = ["EOS_ID", "PAD_ID", "Batch", "Feature", "Padded", "Vocabulary"]

# Those of the built-in vocabularies of text. Code asks a vocabulary for its own.
PAD_ID = 0
EOS_ID = 1
# The feature that numbers the texts in a packed row of targets, from 1.
SEGMENTS = "targets_segmentation"
# For each target 1 if the loss counts it, as in an answer, and 0 if it is given, as in a prompt.
# A tagger's has WITHIN_WORD for each token of a word after the first.
SCORED, WITHIN_WORD = "targets_scored", 2
# For each frame of the inputs, its class or several, and perhaps a weight for each.
ALIGNMENT, ALIGNMENT_WEIGHTS = "alignment", "alignment_weights"
# The bytes of an utterance's name.
NAME = "name"

_NORMALIZATIONS = ("channels", "utterance", "none", "fixed", "whisper", "waveform")
_ROLES = ("input", "target", "extra")
_KINDS = ("tokens", "frames", "image", "video", "numbers")
_DTYPES = ("int64", "float32", "uint8")


class Vocabulary(abc.ABC):
    """Turns text into ids and back, and says which ids are special.

    Attributes:
        kind: What a data or run directory records. A built-in class registers itself under it.
        suffix: Of its file. By default it is `.<kind>.json`.
        unit: What a message calls its tokens.
        pad_id: It is never an output, and is CTC's blank. Class labels have none.
        start_id: What a decoder reads before the first token. With none, it reads zeros.
        eos_id: The end of sentence, which follows each text. Class labels have none.
        unknown_id: Stands for any token that it lacks.
        prefix_ids: They stand before each text.
        first_is_given: A language model does not predict a text's first id, but starts from it.
        keeps_end: An input that is cut keeps its end of sentence.
        task: For labels, what one example has: a "single" one, "multi"ple, or for "regression" a
            number. Text has none.
        dtype: Of what `encode` gives.
        languages: If each text starts with a prompt that names its language, their ids by code.
    """

    kind: ClassVar[str]
    suffix: ClassVar[str]
    unit: ClassVar[str] = "parts of words"
    pad_id: int | None = PAD_ID
    start_id: int | None = None
    eos_id: int | None = EOS_ID
    unknown_id: int | None = None
    prefix_ids: Sequence[int] = ()
    first_is_given = False
    keeps_end = False
    task: ClassVar[str] = ""
    dtype: ClassVar[str] = "int64"
    languages: Mapping[str, int] = {}

    def __init_subclass__(cls) -> None:
        if "kind" in vars(cls) and registry.is_built_in(cls):
            cls.suffix = vars(cls).get("suffix", f".{cls.kind}.json")
            VOCABULARIES[cls.kind] = cls

    @property
    def end_ids(self) -> tuple[int, ...]:
        """Each of these ends an output."""
        return () if self.eos_id is None else (self.eos_id,)

    @property
    @abc.abstractmethod
    def vocab_size(self) -> int:
        """The number of ids, special ones included."""

    @abc.abstractmethod
    def encode(self, text: str) -> list[int]:
        """Returns the ids of a text, with no end of sentence.

        Args:
            text: Any string.
        """

    @abc.abstractmethod
    def decode(self, ids: Iterable[int]) -> str:
        """Returns the text, with nothing for padding or an end of sentence.

        Args:
            ids: Any integers.
        """

    @abc.abstractmethod
    def to_bytes(self) -> bytes:
        """The contents of the vocabulary's file."""

    @classmethod
    @abc.abstractmethod
    def from_bytes(cls, data: bytes) -> Self: ...

    def graph_tokenizer(self) -> Any:
        # Its twin in TensorFlow's ops. With none, an export takes and gives ids.
        return None

    def encode_with_eos(self, text: str) -> list[int]:
        end = [] if self.eos_id is None else [self.eos_id]
        return [*self.prefix_ids, *self.encode(text), *end]

    def encode_scored(self, text: str) -> list[int]:
        # The ids of a text that a user asks the score of.
        return self.encode_with_eos(text)

    def encode_start(self, text: str) -> list[int]:
        # The ids of a prompt, or of the start of a target.
        return self.encode_with_eos(text)[:-1] if self.prefix_ids else self.encode(text)

    def encode_rest(self, text: str) -> list[int]:
        # The ids of a text that goes on from another, without the space that a start may get.
        head, ids = self.encode("\n"), self.encode("\n" + text)
        return ids[len(head) :] if ids[: len(head)] == head else self.encode(text)

    def cut(self, ids: Any, length: int) -> Any:
        # An input as training would cut it.
        return ids[:length]

    @property
    def between_ids(self) -> Sequence[int]:
        # They part the texts of a pair, and start with the end of sentence.
        return self.end_ids[:1]

    @property
    def mask_ids(self) -> Sequence[int]:
        # They stand for what noise has hidden, one for each span in turn.
        return () if self.unknown_id is None else (self.unknown_id,)

    def encode_pair(self, first: str, second: str) -> list[int]:
        return self._pair(self.encode(first), self.encode(second))

    def _pair(self, first: list[int], second: list[int]) -> list[int]:
        return [*self.prefix_ids, *first, *self.between_ids, *second, self.end_ids[0]]

    def cut_pair(self, ids: Any, length: int) -> list[int]:
        # It keeps its end. The longer text loses its last tokens first.
        ids, start = [int(x) for x in ids], len(self.prefix_ids)
        if self.eos_id not in ids[:-1] or (room := length - len(self._pair([], []))) < 2:
            return [*ids[: length - 1], ids[-1]]
        first = ids[start : ids.index(self.end_ids[0], start)]
        second = ids[len(self._pair(first, [])) - 1 : -1]
        kept = min(len(first), max(room - len(second), (room + (len(first) > len(second))) // 2))
        return self._pair(first[:kept], second[: room - kept])

    @property
    def meaning(self) -> str:
        # The same for two vocabularies whose ids mean the same, so that they can share a table.
        return self.fingerprint

    @functools.cached_property
    def fingerprint(self) -> str:
        """The SHA-256 of its file. Two vocabularies are the same when this is."""
        return hashlib.sha256(self.to_bytes()).hexdigest()


VOCABULARIES: dict[str, type[Vocabulary]] = {}


@dataclasses.dataclass(frozen=True)
class FilterBank:
    """How recordings become frames. A run keeps it, so that decoding does the same."""

    sample_rate: int
    window_ms: int
    hop_ms: int
    normalization: str
    # Which of a file's channels to take, from 0. It does not change what a frame means.
    channel: int | None = dataclasses.field(default=None, compare=False)

    def __post_init__(self) -> None:
        if not (1000 <= self.sample_rate <= 96000 and 1 <= self.hop_ms <= self.window_ms <= 1000):
            raise UserError(
                "Filter banks need a sample_rate from 1,000 to 96,000, and 1 <= hop_ms <= "
                f"window_ms <= 1,000, but have {self.sample_rate}, {self.hop_ms} and "
                f"{self.window_ms}."
            )
        if (self.channel or 0) < 0:
            raise UserError(f"channel counts from 0, but is {self.channel}.")
        if self.normalization not in _NORMALIZATIONS:
            raise unknown_name("normalization", self.normalization, _NORMALIZATIONS)

    @property
    def window(self) -> int:
        return round(self.sample_rate * self.window_ms / 1000)

    @property
    def hop(self) -> int:
        return round(self.sample_rate * self.hop_ms / 1000)

    def centres(self, samples: int) -> np.ndarray:
        """The middle of each frame of a recording, in seconds."""
        starts = np.arange(0, max(samples - self.window, 0) + 1, self.hop)
        return (starts + self.window / 2) / self.sample_rate


@dataclasses.dataclass(frozen=True)
class Feature:
    """One field of an example.

    Attributes:
        dims: The dims of one example, with no batch dim. Only the first may be dynamic.
        dtype: "int64", "float32" or "uint8".
        vocabulary: Set where the values are ids. An input with one may have a second dim: each
            position is then a sentence, whose ids end in an end of sentence and then zeros.
        role: "input" is given when decoding, "target" is predicted, and "extra" is for models
            that read it in training.
        audio: Set where the values are filter banks.
        whitespace: What its training texts had, of "line_breaks" and "margins" around them.
        kind: "tokens", "frames" of float32 [time, channels], an "image" of [height, width,
            channels], a "video" of such, or other "numbers". It chooses how files are read and how
            a model takes it. If it is left out, it is the first of these that the form allows.
        prefix: What was put before each training input, and so is before each one to decode.
        normal_form: The Unicode form, such as "NFC", that its texts are brought to, if any.
        is_pair: Whether each example has two texts.
        parts: For a mixture, the name of each part and its own prefix, which follows `prefix`.
        counts: For labels, how often training has each.
        longest: For recordings, the most frames that training had.
        arpa: For transcripts, a language model of the training texts, as an ARPA file has it.
    """

    dims: tuple[Dim, ...]
    dtype: str = "int64"
    vocabulary: Vocabulary | None = None
    role: str = "extra"
    audio: FilterBank | None = None
    whitespace: tuple[str, ...] = dataclasses.field(default=(), compare=False)
    kind: str = ""
    prefix: str = dataclasses.field(default="", compare=False)
    normal_form: str = dataclasses.field(default="", compare=False)
    is_pair: bool = dataclasses.field(default=False, compare=False)
    parts: Mapping[str, str] = dataclasses.field(default_factory=dict, compare=False)
    counts: Sequence[int] = dataclasses.field(default=(), compare=False, repr=False)
    longest: int = dataclasses.field(default=0, compare=False)
    arpa: str = dataclasses.field(default="", compare=False, repr=False)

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
        if self.vocabulary is not None and (self.dtype != self.vocabulary.dtype or not is_text):
            raise UserError(
                "A feature with a vocabulary is int64 and has one dim. An input may also be "
                "[sentences, words], with a dynamic first dim and at least 2 words."
            )
        form = len(self.dims), self.is_sequence
        as_frames, has_ids = form == (2, True) and self.dtype == "float32", bool(self.vocabulary)
        fits = has_ids, as_frames, form == (3, False), form == (4, False), not has_ids
        allowed = list(itertools.compress(_KINDS, fits))
        object.__setattr__(self, "kind", self.kind or allowed[0])
        if self.kind not in allowed:
            raise unknown_name(f"kind for {self.dtype} {list(self.dims)}", self.kind, allowed)

    def trimmed(self, text: str) -> str:
        """Without the whitespace around it, unless training had that.

        Args:
            text: An input or a target.
        """
        return text if "margins" in self.whitespace else text.strip()

    def prefix_of(self, part: str) -> str:
        # What stands before an input of a mixture's part, or with "" before any.
        if part and not self.parts:
            raise UserError("The decode hparam part is for a run that was trained on a mixture.")
        return self.prefix + (choose("part", part, self.parts) if part else "")

    @property
    def task(self) -> str:
        """That of its labels, or "tags" for a sequence of them. Anything else has none."""
        task = self.vocabulary.task if self.vocabulary else ""
        return "tags" if task and self.is_sequence else task

    @property
    def has_sentences(self) -> bool:
        """Whether it is text with a sentence at each position."""
        is_grid = len(self.dims) == 2 and self.is_sequence and self.frame_shape[0] > 1
        return is_grid and self.vocabulary is not None

    @property
    def is_image(self) -> bool:
        """Whether it is an image of pixels, in 1 or 3 channels."""
        return self.kind == "image" and self.dims[2].size in (1, 3) and self.dtype != "float32"

    @property
    def is_frames(self) -> bool:
        """Whether it is frames, as of speech."""
        return self.kind == "frames"

    @property
    def is_media(self) -> bool:
        """Whether it is frames, an image or a video, and so can come from a file."""
        return self.kind in ("frames", "image", "video")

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

    Attributes:
        values: [batch, *the feature's dims].
        lengths: int32 [batch], along the feature's first dim; 1 for a scalar.
    """

    values: tf.Tensor
    lengths: tf.Tensor

    @property
    def mask(self) -> tf.Tensor:
        """[batch, time], true where there is no padding."""
        return tf.range(tf.shape(self.values)[1]) < self.lengths[:, None]

    @property
    def zero_padded(self) -> tf.Tensor:
        """The values with 0 in the padding, whatever it held, so that ids can be looked up."""
        mask = self.mask[(..., *[None] * (self.values.shape.rank - 2))]
        if self.values.dtype.is_floating:
            return tf.where(mask, self.values, tf.zeros([], self.values.dtype))
        return self.values * tf.cast(mask, self.values.dtype)

    @classmethod
    def from_rows(cls, rows: Iterable[ArrayLike], dtype: str = "int64") -> "Padded":
        """Pads rows to the longest of them.

        Args:
            rows: Lists of ids, or arrays of frames.
            dtype: Of the values.
        """
        arrays = [np.asarray(row, dtype) for row in rows]
        lengths = np.array([len(array) for array in arrays], np.int32)
        frame = arrays[0].shape[1:] if arrays else ()
        values = np.zeros([len(arrays), lengths.max(initial=0), *frame], dtype)
        for index, array in enumerate(arrays):
            values[index, : len(array)] = array
        return cls(tf.constant(values), tf.constant(lengths))


def normalized(text: str, form: Any) -> str:
    return unicodedata.normalize(form, text) if form else text


Batch = Mapping[str, Padded]
Features = Mapping[str, Feature]


def batch_signature(features: Features) -> dict[str, Padded]:
    return {name: feature.batch_spec() for name, feature in features.items()}
