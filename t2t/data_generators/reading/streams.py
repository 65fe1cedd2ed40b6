"""The endless stream of training batches, and one pass over a split."""

import dataclasses
import itertools
import logging
import random
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from t2t.data_generators import records
from t2t.data_generators.problem import DatasetSplit
from t2t.data_generators.reading.batching import Batching, reading_error
from t2t.data_generators.reading.corpus import Corpus
from t2t.data_generators.reading.transforms import Transforms
from t2t.errors import UserError
from t2t.features import SEGMENTS, Batch

_log = logging.getLogger(__name__)

ROUND_EXAMPLES = 500_000
_SHUFFLE_BYTES = 2**26
_PREFETCH = 4


class Position(NamedTuple):
    """Where the training stream stands. With the seed, it fixes every batch to come."""

    epoch: int = 0
    round: int = 0
    batch: int = 0


@dataclasses.dataclass
class TrainingStream:
    """Each epoch shuffles the shards, and takes them in rounds of about 500,000 examples.

    A round is shuffled and batched on its own. So the position is three numbers, with no saved
    shuffle buffer, and resuming reads at most one round again.
    """

    corpus: Corpus
    batching: Batching
    seed: int
    batch_shuffle_size: int = 512
    transforms: Transforms | None = None

    def report(self, max_dropped_share: float, positions: int = 0) -> None:
        """Says how many examples the hparams leave out, and refuses if that is too many."""
        counts = self.batching.census(self.corpus, DatasetSplit.TRAIN)
        total = self.corpus.split(DatasetSplit.TRAIN)["examples"]
        if counts["long"] and SEGMENTS in self.corpus.features:
            raise UserError(
                f"{counts['long']:,} packed rows are longer than max_length="
                f"{self.batching.max_length}. Raise that, or lower the problem's packed_length."
            )
        sides = (name for name in ("inputs", "targets") if name in self.batching.cuts)
        cuts = [f"{self.batching.cuts[name]} {name[:-1]} tokens" for name in sides]
        advice = f"With max_length={counts['longest']} all fit"
        if 0 < positions < counts["longest"]:
            advice = (
                f"The model has {positions:,} positions, and max_input_seq_length and "
                "max_target_seq_length cut examples to fit"
            )
        reasons = {
            "long": f"are left out, being longer than max_length={self.batching.max_length}. "
            f"{advice}",
            "short": f"are left out, being shorter than min_length={self.batching.min_length}",
            "cut": f"are cut off at {' or '.join(cuts)}",
        }
        lines = [
            f"{counts[name]:,} of {total:,} training examples {reason}."
            for name, reason in reasons.items()
            if counts[name]
        ]
        if not counts["kept"]:
            raise UserError(" ".join(["There is nothing to train on.", *lines]))
        if counts["long"] > max_dropped_share * total:
            raise UserError(f"{lines[0]} To train without them, set max_dropped_share=1.")
        for line in lines:
            _log.warning(line)

    def batches(self, start: Position) -> Iterator[tuple[Batch, Position]]:
        """Yields each batch from `start` on, with the position after it."""
        pipeline = tf.function(self._round, autograph=False, reduce_retracing=True)
        for epoch in itertools.count(start.epoch):
            for index in range(start.round if epoch == start.epoch else 0, self._rounds):
                skip = start.batch if (epoch, index) == start[:2] else 0
                seed = random.Random(f"{self.seed} {epoch} {index}").randrange(1, 2**31)
                numbers = (tf.constant(number, tf.int64) for number in (seed, skip))
                dataset = pipeline(self._sources(epoch, index), *numbers)
                for count, element in enumerate(_read(dataset, self.corpus), skip + 1):
                    yield self._taken(element), Position(epoch, index, count)

    def take_counts(self) -> dict[str, int]:
        """What it has to report of the batches since the last call."""
        return {}

    @property
    def _rounds(self) -> int:
        shards = self.corpus.shards(DatasetSplit.TRAIN)
        return min(max(sum(n for _, n in shards) // ROUND_EXAMPLES, 1), len(shards))

    def _sources(self, epoch: int, index: int) -> Any:
        shards = self.corpus.shards(DatasetSplit.TRAIN)
        random.Random(f"{self.seed} {epoch}").shuffle(shards)
        return tf.constant([str(path) for path, _ in shards[index :: self._rounds]])

    def _records(self, sources: Any) -> tf.data.Dataset:
        return tf.data.TFRecordDataset(sources)

    def _parse(self, bucket: tf.Tensor, chunk: tf.Tensor) -> Any:
        return self.batching.parse(bucket, chunk, self.corpus)

    def _taken(self, element: Any) -> Batch:
        return dict(element)

    def _round(self, sources: Any, seed: tf.Tensor, skip: tf.Tensor) -> tf.data.Dataset:
        split = self.corpus.split(DatasetSplit.TRAIN)
        record_bytes = sum(shard["bytes"] for shard in split["shards"]) // split["examples"]
        buffer = max(min(_SHUFFLE_BYTES // record_bytes, split["examples"]), 1)
        serialized = self._records(sources).shuffle(buffer, seed, False)
        serialized = self.transforms(serialized, seed) if self.transforms else serialized
        groups = self.batching.group(serialized, self.corpus)
        # This also spreads out the part-filled batches that end a round.
        groups = groups.shuffle(self.batch_shuffle_size, seed + 1, False).skip(skip)
        return groups.map(tf.autograph.experimental.do_not_convert(self._parse), tf.data.AUTOTUNE)


def one_pass(
    corpus: Corpus, split: str, batching: Batching, transforms: Transforms | None = None
) -> Iterator[tuple[Batch, list[str]]]:
    """Yields the batches of a dev or test split, each with the texts of its targets."""
    key = records.text_key(corpus.stored_name("targets"))
    spec, vocabulary = tf.io.FixedLenFeature([], tf.string, ""), None
    if corpus.manifest.get("adopted"):  # Such shards have only the ids.
        key, spec = corpus.stored_name("targets"), tf.io.RaggedFeature(tf.int64)
        vocabulary = corpus.features["targets"].vocabulary

    @tf.autograph.experimental.do_not_convert
    def parse(bucket: tf.Tensor, chunk: tf.Tensor) -> tuple[Batch, tf.Tensor]:
        texts = tf.io.parse_example(chunk, {key: spec})[key]
        return batching.parse(bucket, chunk, corpus), texts

    if paths := [str(path) for path, _ in corpus.shards(split)]:
        serialized = tf.data.TFRecordDataset(paths)
        serialized = transforms(serialized, 0) if transforms else serialized
        dataset = batching.group(serialized, corpus).map(parse, tf.data.AUTOTUNE)
        for batch, texts in _read(dataset, corpus):
            if vocabulary:
                yield batch, [vocabulary.decode(ids) for ids in texts.to_list()]
            else:
                yield batch, [text.decode() for text in texts.numpy()]


def first_examples(corpus: Corpus, split: str, count: int) -> Iterator[dict[str, np.ndarray]]:
    paths = [str(path) for path, _ in corpus.shards(split)]
    for chunk in _read(tf.data.TFRecordDataset(paths).take(count).batch(1), corpus):
        batch = Batching(batch_size=1).parse(tf.constant(0), chunk, corpus)
        yield {name: padded.values[0].numpy() for name, padded in batch.items()}


def _read(dataset: tf.data.Dataset, corpus: Corpus) -> Iterator:
    try:
        for element in records.untuned(dataset.prefetch(_PREFETCH)):
            corpus.check_unchanged()
            yield element
    except (tf.errors.DataLossError, tf.errors.NotFoundError) as error:
        corpus.check_unchanged()
        raise reading_error(corpus, error) from None
