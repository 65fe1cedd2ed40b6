"""The training stream of a mixture. Each batch draws its examples from all parts."""

import collections
import dataclasses
import functools
import logging
import math
import random
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from t2t.data_generators.problem import DatasetSplit
from t2t.data_generators.reading.corpus import Corpus
from t2t.data_generators.reading.streams import ROUND_EXAMPLES, TrainingStream
from t2t.errors import UserError
from t2t.features import Batch
from t2t.hparams import HParams

_log = logging.getLogger(__name__)

_PART = "t2t_part"  # The key under which a record says where it came from.


def shares_of(corpus: Corpus, hparams: HParams) -> list[float]:
    """Each part's share of the examples that are drawn."""
    sizes = [_size(part) for part in corpus.parts().values()]
    weights, temperature = hparams.mixture_weights, hparams.mixture_temperature
    if weights and temperature != 1:
        raise UserError("Set mixture_weights or mixture_temperature, and not both.")
    if weights and (len(weights) != len(sizes) or not any(weights)):
        raise UserError(
            f"mixture_weights needs a weight for each of {', '.join(corpus.parts())}, and one "
            f"above 0, but is {weights}."
        )
    weights = weights or [(size / max(sizes)) ** (1 / temperature) for size in sizes]
    return [weight / sum(weights) for weight in weights]


def _size(corpus: Corpus) -> int:
    return int(corpus.split(DatasetSplit.TRAIN)["examples"])


@dataclasses.dataclass
class MixedStream(TrainingStream):
    """An epoch has as many examples as the parts together. A round has exactly each one's share.

    A part is read round and round, from where the number of the round puts it. So the position
    holds nothing of the parts, and the weights may change at any checkpoint.
    """

    shares: Sequence[float] = ()
    _drawn: collections.Counter = dataclasses.field(default_factory=collections.Counter)

    @functools.cached_property
    def _parts(self) -> dict[str, Corpus]:
        return self.corpus.parts()

    def report(self, max_dropped_share: float, positions: int = 0) -> None:
        for (name, part), share in zip(self._parts.items(), self.shares, strict=True):
            _log.info(
                f"The part {name} gives {share:.1%} of the examples, and has {_size(part):,}."
            )
            try:
                if share:
                    TrainingStream(part, self.batching, 0).report(max_dropped_share, positions)
            except UserError as error:
                raise UserError(f"In the part {name}: {error}") from None

    def take_counts(self) -> dict[str, int]:
        counts = {f"{name}/examples": self._drawn[i] for i, name in enumerate(self._parts)}
        self._drawn.clear()
        return counts

    @property
    def _rounds(self) -> int:
        return max(_size(self.corpus) // ROUND_EXAMPLES, 1)

    def _sources(self, epoch: int, index: int) -> Any:
        """For each part its runs of records, and for each example of the round its part."""
        number, size = epoch * self._rounds + index, _size(self.corpus) / self._rounds
        runs, counts = [], []
        for name, share in zip(self._parts, self.shares, strict=True):
            start, end = (math.floor(each * size * share) for each in (number, number + 1))
            paths, skips, takes = list(zip(*self._runs(name, start, end), strict=True)) or [()] * 3
            numbers = (tf.constant(each, tf.int64) for each in (skips, takes))
            runs.append((tf.constant(paths, tf.string), *numbers))
            counts.append(end - start)
        order = np.repeat(np.arange(len(counts)), counts).tolist()
        random.Random(f"{self.seed} {number}").shuffle(order)
        return runs, tf.constant(order, tf.int64)

    def _runs(self, name: str, start: int, end: int) -> Iterator[tuple[str, int, int]]:
        """Examples `start` to `end` of a part's passes, as shards with so many to skip and take."""
        part = self._parts[name]
        for turn in range(start // _size(part), -(-end // _size(part))):
            shards, first = part.shards(DatasetSplit.TRAIN), turn * _size(part)
            random.Random(f"{self.seed} {name} {turn}").shuffle(shards)
            for path, count in shards:
                skip, stop = max(start - first, 0), min(end - first, count)
                yield from [(str(path), skip, stop - skip)] * (skip < stop)
                first += count

    def _records(self, sources: Any) -> tf.data.Dataset:
        plain = tf.autograph.experimental.do_not_convert

        def of_part(index: int, runs: Any) -> tf.data.Dataset:
            # A record that follows another adds its features to it.
            mark = tf.train.Example()
            mark.features.feature[_PART].int64_list.value.append(index)
            read = plain(
                lambda path, skip, take: tf.data.TFRecordDataset(path).skip(skip).take(take)
            )
            records = tf.data.Dataset.from_tensor_slices(runs).flat_map(read)
            return records.map(plain(lambda record: record + mark.SerializeToString()))

        parts, order = [of_part(*each) for each in enumerate(sources[0])], sources[1]
        choices = tf.data.Dataset.from_tensor_slices(order)
        return tf.data.Dataset.choose_from_datasets(parts, choices) if parts[1:] else parts[0]

    def _parse(self, bucket: tf.Tensor, chunk: tf.Tensor) -> Any:
        spec = {_PART: tf.io.FixedLenFeature([], tf.int64)}
        return super()._parse(bucket, chunk), tf.io.parse_example(chunk, spec)[_PART]

    def _taken(self, element: Any) -> Batch:
        self._drawn.update(element[1].numpy().tolist())
        return dict(element[0])
