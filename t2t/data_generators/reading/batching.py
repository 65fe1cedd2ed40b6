"""Batches of about `batch_size` tokens, from buckets of examples of like length, on tf.data."""

import bisect
import collections
import dataclasses
import math
from collections.abc import Mapping
from typing import Any

import tensorflow as tf

from t2t.data_generators import records
from t2t.data_generators.problem import DatasetSplit
from t2t.data_generators.reading import shapes
from t2t.data_generators.reading.corpus import Corpus
from t2t.errors import UserError
from t2t.features import SCORED, SEGMENTS, Feature, Features, Padded
from t2t.hparams import HParams

# Records are measured this many at a time, which is far cheaper than one by one.
_MEASURED_TOGETHER = 256


def longest_example(hparams: HParams) -> int:
    by_batch = records.LONGEST_SEQUENCE if hparams.use_fixed_batch_size else hparams.batch_size
    return min(hparams.max_length or by_batch, records.LONGEST_SEQUENCE)


def input_cut(hparams: HParams, features: Features) -> int:
    """The length that inputs are cut to, in training and decoding alike. 0 is none."""
    inputs, targets = features.get("inputs"), features.get("targets")
    is_text = inputs and inputs.vocabulary and not inputs.has_sentences
    if is_text and targets and not targets.is_sequence and hparams.cut_class_inputs:
        return min(
            hparams.max_input_seq_length or records.LONGEST_SEQUENCE, longest_example(hparams)
        )
    return hparams.max_input_seq_length if inputs and inputs.is_sequence else 0


@dataclasses.dataclass(frozen=True)
class Batching:
    """An example's length is that of its longest sequence, after any cuts.

    Attributes:
        batch_size: Tokens of each sequence in a batch, with padding; or examples, if `fixed_size`.
        min_length: Shorter examples are left out.
        max_length: Longer examples are left out.
        cuts: The length at which a feature is cut off, by name.
        static_shapes: Pads every batch of the training split to one of a few shapes.
        repeats: An epoch may hold an example more than once, as in a mixture.
        stretches: An example's lengths may be other than the stored ones, as under noise.
    """

    batch_size: int
    fixed_size: bool = False
    min_length: int = 0
    max_length: int = 256
    min_length_bucket: int = 8
    length_bucket_step: float = 1.1
    cuts: Mapping[str, int] = dataclasses.field(default_factory=dict)
    static_shapes: bool = False
    repeats: bool = False
    stretches: bool = False

    @classmethod
    def from_hparams(
        cls, hparams: HParams, features: Features, static_shapes: bool = False
    ) -> "Batching":
        cuts = {"inputs": input_cut(hparams, features), "targets": hparams.max_target_seq_length}
        if _is_aligned(features):
            cuts = dict.fromkeys(cuts, min(filter(None, cuts.values()), default=0))
        cuts[SEGMENTS] = cuts[SCORED] = cuts["targets"]
        return cls(
            hparams.batch_size,
            hparams.use_fixed_batch_size,
            hparams.min_length,
            longest_example(hparams),
            hparams.min_length_bucket,
            hparams.length_bucket_step,
            {name: length for name, length in cuts.items() if length},
            static_shapes,
        )

    def buckets(self) -> tuple[list[int], list[int]]:
        """The greatest length in each bucket, and the number of examples in its batches."""
        bounds = [min(self.min_length_bucket, self.max_length)]
        while bounds[-1] < self.max_length:
            grown = max(bounds[-1] + 1, int(bounds[-1] * self.length_bucket_step))
            bounds.append(min(grown, self.max_length))
        return bounds, [max(1, self.batch_size // (1 if self.fixed_size else n)) for n in bounds]

    def census(self, corpus: Corpus, split: str) -> dict[str, int]:
        """How many examples of a split are "kept", "cut" (of those kept), "short" and "long".

        Also the length of the "longest".
        """
        counts = dict.fromkeys(("kept", "cut", "short", "long", "longest"), 0)
        for lengths, count in corpus.length_counts(split):
            after = {name: self._most(name, n) for name, n in lengths.items()}
            length = max(after.values(), default=1)
            fate = "short" if length < self.min_length else "kept"
            fate = "long" if length > self.max_length else fate
            counts[fate] += count
            counts["longest"] = max(counts["longest"], length)
            counts["cut"] += count * (fate == "kept" and after != lengths)
        return counts

    def batches_an_epoch(self, corpus: Corpus, split: str) -> int:
        return sum(each.batches for each in self._shapes(corpus, split).values())

    def _shapes(self, corpus: Corpus, split: str) -> dict[int, shapes.Shape]:
        """The least shape that holds each batch of a bucket, for the buckets that have any."""
        bounds, sizes = self.buckets()
        counts = collections.Counter[int]()
        longest = collections.defaultdict[int, collections.Counter](collections.Counter)
        for lengths, count in corpus.length_counts(split):
            after = {name: self._most(name, n) for name, n in lengths.items()}
            if self.min_length <= (length := max(after.values(), default=1)) <= self.max_length:
                counts[bucket := bisect.bisect_left(bounds, length)] += count
                longest[bucket] |= collections.Counter({name: n or 1 for name, n in after.items()})
        for bucket, bound in enumerate(bounds if self.stretches else ()):
            names = (name for name, each in corpus.features.items() if each.is_sequence)
            longest[bucket] = collections.Counter({x: self._most(x, bound) for x in names})
        is_full = self.repeats or self.stretches
        return {
            k: shapes.Shape(
                sizes[k] if is_full else min(counts[k], sizes[k]),
                longest[k],
                math.ceil(counts[k] / sizes[k]),
            )
            for k in sorted(longest)
        }

    def _most(self, name: str, length: int) -> int:
        return min(length, self.cuts.get(name, length))

    def group(self, serialized: tf.data.Dataset, corpus: Corpus) -> tf.data.Dataset:
        """Turns records into (bucket, [records]). At the end, buckets give what they have left."""
        sequences = {n: f for n, f in corpus.features.items() if f.is_sequence}
        bounds, sizes = self.buckets()
        if not sequences:
            return serialized.batch(self.batch_size).map(lambda x: (tf.constant(0), x))

        def measure(chunk: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
            flat = _parse(chunk, corpus, sequences)
            lengths = [
                self._cut(name, records.lengths_of(flat[name], f)) for name, f in sequences.items()
            ]
            length = tf.reduce_max(lengths, 0)
            keep = (length >= self.min_length) & (length <= self.max_length)
            return tf.searchsorted(bounds, length[keep], out_type=tf.int64), chunk[keep]

        return (
            serialized.batch(_MEASURED_TOGETHER)
            .map(_plain(measure))
            .unbatch()
            .group_by_window(
                _plain(lambda bucket, record: bucket),
                _plain(lambda bucket, window: window.batch(max(sizes))),
                window_size_func=_plain(lambda bucket: tf.constant(sizes, tf.int64)[bucket]),
            )
            .map(_plain(lambda buckets, chunk: (tf.cast(buckets[0], tf.int32), chunk)))
        )

    def parse(self, bucket: tf.Tensor, chunk: tf.Tensor, corpus: Corpus) -> dict[str, Padded]:
        """Turns what `group` gives into a batch."""
        flat, batch = _parse(chunk, corpus, corpus.features), {}
        for name, feature in corpus.features.items():
            values, lengths = records.padded(flat[name], feature)
            if feature.is_pair and name in self.cuts:
                values, lengths = cut_pairs(Padded(values, lengths), self.cuts[name], feature)
            elif feature.is_sequence and name in self.cuts:
                # Without its end, a target would teach the model never to stop. A packed row
                # goes on in another.
                is_target = name == "targets" and not (SEGMENTS in flat or _is_aligned(flat))
                if feature.vocabulary and (is_target or feature.vocabulary.keeps_end):
                    is_last = tf.range(tf.shape(values)[1]) == self.cuts[name] - 1
                    is_cut = (lengths > self.cuts[name])[:, None]
                    end = tf.constant(feature.vocabulary.eos_id, tf.int64)
                    values = tf.where(is_last & is_cut, end, values)
                values, lengths = values[:, : self.cuts[name]], self._cut(name, lengths)
            batch[name] = Padded(values, lengths)
        if not self.static_shapes:
            return batch
        if not any(each.is_sequence for each in corpus.features.values()):
            return {k: _filled(x, self.batch_size) for k, x in batch.items()}
        own = self._shapes(corpus, DatasetSplit.TRAIN)
        few, place = shapes.shared(list(own.values())), tf.searchsorted(list(own), [bucket])[0]
        rows = tf.gather([each.rows for each in few], place)
        time = {k: tf.gather([each.lengths[k] for each in few], place) for k in few[0].lengths}
        return {name: _filled(x, rows, time.get(name)) for name, x in batch.items()}

    def _cut(self, name: str, lengths: tf.Tensor) -> tf.Tensor:
        return tf.minimum(lengths, self.cuts[name]) if name in self.cuts else lengths


def _is_aligned(features: Mapping[str, Any]) -> bool:
    """Whether there is a target for each token of the inputs."""
    return "inputs" in features and SCORED in features


def cut_pairs(x: Padded, length: int, feature: Feature) -> Padded:
    """As the vocabulary's `cut_pair`, for a batch."""
    vocabulary: Any = feature.vocabulary
    start, added = len(vocabulary.prefix_ids), len(vocabulary.encode_pair("", ""))
    first = tf.argmax(x.values == vocabulary.eos_id, 1, tf.int32) - start
    second, room = x.lengths - first - added, length - added
    half = (room + tf.cast(first > second, tf.int32)) // 2
    kept = tf.minimum(first, tf.maximum(room - second, half)) if room >= 2 else first
    kept = tf.where((x.lengths > length) & (second >= 0), kept, first)[:, None]
    places, lengths = (
        tf.range(tf.minimum(tf.shape(x.values)[1], length)),
        tf.minimum(x.lengths, length),
    )
    taken = places + tf.where(places < start + kept, 0, first[:, None] - kept)
    taken = tf.where(places == lengths[:, None] - 1, x.lengths[:, None] - 1, taken)
    return Padded(tf.gather(x.values, taken, batch_dims=1), lengths)


def _plain(function: Any) -> Any:
    return tf.autograph.experimental.do_not_convert(function)


def _parse(chunk: tf.Tensor, corpus: Corpus, features: Mapping[str, Feature]) -> dict[str, Any]:
    flat = records.parse_ragged(chunk, {corpus.stored_name(n): f for n, f in features.items()})
    return {name: flat[corpus.stored_name(name)] for name in features}


def _filled(x: Padded, rows: Any, length: tf.Tensor | None = None) -> Padded:
    shape = tf.shape(x.values)
    padding = [[0, rows - shape[0]]] + [[0, 0]] * (x.values.shape.rank - 1)
    if length is not None:
        padding[1] = [0, length - shape[1]]
    return Padded(tf.pad(x.values, padding), tf.pad(x.lengths, padding[:1]))


def reading_error(corpus: Corpus, error: tf.errors.OpError) -> UserError:
    cause = error.message.rpartition("}}")[2].strip().splitlines()[0]
    return UserError(f"A shard of {corpus.problem} cannot be read ({cause}). {corpus.remedy}.")
