"""Samples to `tf.train.Example` records, with every check, and records to padded batches."""

import collections
import dataclasses
import logging
import math
from collections.abc import Iterable
from typing import Any, TypeGuard

import numpy as np
import tensorflow as tf

from t2t.data_generators.media_files import media
from t2t.data_generators.problem import Sample
from t2t.data_generators.vocabularies import sentences, utf8
from t2t.errors import BadFileError, UserError, excerpt
from t2t.features import ALIGNMENT, ALIGNMENT_WEIGHTS, SCORED, Feature, Features, Padded

_log = logging.getLogger(__name__)

# A training sample with a longer sequence is counted and left out.
LONGEST_SEQUENCE = 2**16
# So is any sample with more characters, which is not tokenized. A subword has at most 16.
LONGEST_TEXT = 16 * LONGEST_SEQUENCE
_COUNTERS = ("skipped", "tokens", "unknown_tokens", "lengths", "whitespace", "labels")


class FinalIds(list[int]):
    """Ids that are stored as they are, even with no end of sentence.

    Attributes:
        text: What they stand for, where decoding them would give something else.
    """

    text: str | None = None


def text_key(name: str) -> str:
    """Dev and test records keep each text as it was given, since its ids may have lost some."""
    return f"{name}_text"


class RecordMaker:
    """Serializes the samples of one split, and keeps its statistics."""

    def __init__(self, features: Features, keep_text: bool, skips_bad_files: bool = False) -> None:
        self._features, self._keep_text = features, keep_text
        self._skips_bad_files = skips_bad_files
        self.skipped: collections.Counter[str] = collections.Counter()
        self.tokens: collections.Counter[str] = collections.Counter()
        self.unknown_tokens: collections.Counter[str] = collections.Counter()
        # How often each combination of sequence lengths occurs, in the order of the features.
        self.lengths: collections.Counter[tuple[int, ...]] = collections.Counter()
        self.whitespace: collections.Counter[tuple[str, str]] = collections.Counter()
        self.labels: collections.Counter[int] = collections.Counter()  # Among the targets, by id.
        self.ignored_keys: set[str] = set()

    def __call__(self, sample: Sample) -> bytes | None:
        """Returns None for a sample that is empty or too long, and counts it."""
        if missing := self._features.keys() - sample.keys():
            raise UserError(f"it lacks {', '.join(sorted(missing))}: {excerpt(sample, 200)}.")
        self.ignored_keys |= sample.keys() - self._features.keys()
        texts = {k: x for k, x in sample.items() if isinstance(x, str) and k in self._features}
        if is_pair(pair := sample.get("inputs")):
            texts["inputs"] = "\t".join(pair)
        if any(len(text) > LONGEST_TEXT for text in texts.values()):
            self.skipped["too_long"] += 1
            return None
        try:
            values = {name: checked(name, sample[name], f) for name, f in self._features.items()}
        except BadFileError as error:
            if not self._skips_bad_files:
                raise UserError(f"{error} The problem's option skip_bad_files skips it.") from None
            _log.warning("%s It is skipped.", error)
            self.skipped["unreadable"] += 1
            return None
        lengths = {name: len(values[name]) for name, f in self._features.items() if f.is_sequence}
        # Evaluation counts even an example that is too long to run.
        is_too_long = max(lengths.values(), default=0) > LONGEST_SEQUENCE and not self._keep_text
        if 0 in lengths.values() or is_too_long:
            self.skipped["empty" if 0 in lengths.values() else "too_long"] += 1
            return None
        for name in lengths.keys() & {ALIGNMENT, ALIGNMENT_WEIGHTS}:
            if lengths[name] != lengths.get("inputs", lengths[name]):
                raise UserError(
                    f"{name} has {lengths[name]} frames, and inputs {lengths['inputs']}."
                )
        self.lengths[tuple(lengths.values())] += 1
        self.tokens.update(lengths)
        for name, text in texts.items():
            self.whitespace[name, "line_breaks"] += "\n" in text.strip()
            self.whitespace[name, "margins"] += text != text.strip()
        self.labels.update(self._labels_in(values))

        example = tf.train.Example()
        fields = example.features.feature
        for name, feature in self._features.items():
            if feature.dtype == "uint8":
                fields[name].bytes_list.value.append(values[name].tobytes())
                continue
            flat = values[name] if isinstance(values[name], list) else values[name].ravel().tolist()
            field = fields[name].int64_list if feature.dtype == "int64" else fields[name].float_list
            field.value.extend(flat)
            if feature.vocabulary and feature.vocabulary.unknown_id is not None:
                self.unknown_tokens[name] += flat.count(feature.vocabulary.unknown_id)
            if self._keep_text and feature.vocabulary:
                given = texts.get(name, getattr(sample[name], "text", None))
                if given is None or feature.task == "multi":
                    given = feature.vocabulary.decode(flat)
                fields[text_key(name)].bytes_list.value.append(utf8(given))
        return example.SerializeToString(deterministic=True)

    def _labels_in(self, values: dict[str, Any]) -> Iterable[int]:
        task = self._features["targets"].task if "targets" in values else ""
        if task == "multi":
            return np.flatnonzero(values["targets"]).tolist()
        if task == "tags" and SCORED in values:
            return np.array(values["targets"])[np.array(values[SCORED]) > 0].tolist()
        return values["targets"] if task in ("single", "tags") else ()

    def noted_features(self) -> Features:
        """With the whitespace that more than a stray few texts had, and the labels' counts.

        Where a row may have several labels, the last count is that of the rows.
        """
        usual = [key for key, n in self.whitespace.items() if n > self.lengths.total() / 100]
        features = {
            name: dataclasses.replace(feature, whitespace=tuple(x for k, x in usual if k == name))
            for name, feature in self._features.items()
        }
        sequences = [name for name, feature in features.items() if feature.is_sequence]
        for place, name in (each for each in enumerate(sequences) if features[each[1]].audio):
            longest = max((lengths[place] for lengths in self.lengths), default=0)
            features[name] = dataclasses.replace(features[name], longest=longest)
        if self.labels and (targets := features["targets"]).vocabulary:
            counts = [self.labels[index] for index in range(targets.vocabulary.vocab_size)]
            counts += [self.lengths.total()] * (targets.task == "multi")
            features["targets"] = dataclasses.replace(targets, counts=counts)
        return features

    def statistics(self) -> dict[str, Any]:
        """As JSON, for the maker of another process to add."""
        counters = {name: list(getattr(self, name).items()) for name in _COUNTERS}
        return counters | {"ignored_keys": sorted(map(str, self.ignored_keys))}

    def add_statistics(self, statistics: dict[str, Any]) -> None:
        self.ignored_keys.update(statistics["ignored_keys"])
        for name in _COUNTERS:
            for key, count in statistics[name]:
                getattr(self, name)[tuple(key) if isinstance(key, list) else key] += count


def is_pair(value: Any) -> TypeGuard[tuple[str, str]]:
    return isinstance(value, tuple) and [type(each) for each in value] == [str, str]


def checked(name: str, value: Any, feature: Feature) -> Any:
    """A list of ids, with its end of sentence, or an array of the feature's shape."""
    vocabulary = feature.vocabulary
    if isinstance(value, FinalIds):
        return value
    if feature.has_sentences:
        if not isinstance(value, str):
            raise UserError(f"{name} must be text, but is {excerpt(value)}.")
        return np.array(sentences.encode(value, feature), np.int64)
    if vocabulary and feature.is_pair:
        if value != "" and not is_pair(value):
            raise UserError(f"{name} must be a pair of texts, as the others, not {excerpt(value)}.")
        return vocabulary.encode_pair(*value) if any(value) else []
    if vocabulary and isinstance(value, str):
        ids = vocabulary.encode_with_eos(value) if value or not feature.is_sequence else []
        return [] if ids == [*vocabulary.prefix_ids, vocabulary.eos_id] else ids
    if media.is_source(value, feature):
        value = media.values_of(value, feature)
    try:
        array = np.asarray(value)
    except ValueError:
        raise UserError(f"{name} is not a rectangular array: {excerpt(value)}.") from None
    if feature.is_sequence and array.shape[:1] == (0,):
        return []
    if array.dtype.kind not in ("biuf" if feature.dtype == "float32" else "biu"):
        wanted = "text or ids" if vocabulary else feature.dtype
        raise UserError(f"{name} must be {wanted}, but is {excerpt(value)}.")
    sizes = [dim.size for dim in feature.dims]
    if sizes == [1] and not array.shape:
        array = array[None]
    if not tf.TensorShape(sizes).is_compatible_with(array.shape):
        raise UserError(f"{name} must have shape {sizes}, but has {list(array.shape)}.")
    if feature.dtype == "uint8" and not 0 <= array.min() <= array.max() <= 255:
        raise UserError(
            f"{name} must be from 0 to 255, but is from {array.min()} to {array.max()}."
        )
    with np.errstate(over="ignore"):
        array = array.astype(feature.dtype)
    if not np.isfinite(array).all():
        raise UserError(f"{name} holds NaN, or a value too large for {feature.dtype}.")
    if not vocabulary or feature.dtype != "int64":
        return array
    if array.min() < 0 or array.max() >= vocabulary.vocab_size:
        raise UserError(f"{name} must be from 0 to {vocabulary.vocab_size - 1}: {excerpt(value)}.")
    ids = array.tolist()
    return ids if vocabulary.eos_id in (None, ids[-1]) else [*ids, vocabulary.eos_id]


def parse_ragged(records: tf.Tensor, features: Features) -> dict[str, tf.RaggedTensor]:
    """Parses [batch] records into each feature's flat values."""
    as_bytes = {name for name, feature in features.items() if feature.dtype == "uint8"}
    spec = {
        n: tf.io.FixedLenFeature([], tf.string) if n in as_bytes else tf.io.RaggedFeature(f.dtype)
        for n, f in features.items()
    }
    parsed = tf.io.parse_example(records, spec)
    for name in as_bytes:
        values = tf.io.decode_raw(tf.strings.reduce_join(parsed[name]), tf.uint8)
        lengths = tf.strings.length(parsed[name])
        parsed[name] = tf.RaggedTensor.from_row_lengths(values, lengths, validate=False)
    return parsed


def lengths_of(flat: tf.RaggedTensor, feature: Feature) -> tf.Tensor:
    return tf.cast(flat.row_lengths(), tf.int32) // math.prod(feature.frame_shape)


def padded(flat: tf.RaggedTensor, feature: Feature) -> Padded:
    lengths = lengths_of(flat, feature)
    time = [tf.reduce_max(lengths) if feature.is_sequence else dim.size for dim in feature.dims[:1]]
    values = tf.reshape(flat.to_tensor(), [tf.size(lengths), *time, *feature.frame_shape])
    return Padded(values, lengths)


def untuned(dataset: tf.data.Dataset) -> tf.data.Dataset:
    """For every dataset that is iterated over. Its parallel maps then take all the cores.

    At its end, an iterator of TensorFlow 2.21 waits for the tuning thread to wake by itself. That
    takes up to a minute, in each epoch.
    """
    options = tf.data.Options()
    options.autotune.enabled = False
    return dataset.with_options(options)
