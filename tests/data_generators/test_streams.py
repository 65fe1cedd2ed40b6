import collections
import itertools

import pytest
import tensorflow as tf

from t2t import UserError
from t2t.data_generators.reading import shapes, streams
from t2t.data_generators.reading.batching import Batching
from t2t.data_generators.reading.corpus import Corpus
from t2t.data_generators.reading.streams import Position, TrainingStream
from t2t.data_generators.text_problems import Text2TextProblem
from t2t.data_generators.writing import generation

PAIRS = [(f"{i:03}" + "a" * (i % 23), "b" * (1 + i % 17)) for i in range(300)]
BATCHING = Batching(batch_size=100, min_length_bucket=4, length_bucket_step=1.3)


class Lengths(Text2TextProblem):
    vocab_type = "bytes"
    is_generate_per_split = True
    dataset_splits = [{"split": "train", "shards": 6}, {"split": "eval", "shards": 2}]

    def generate_samples(self, data_dir, tmp_dir, dataset_split):
        return ({"inputs": a, "targets": b} for a, b in PAIRS)


@pytest.fixture(scope="module")
def corpus(tmp_path_factory):
    folder = tmp_path_factory.mktemp("streams")
    generation.generate(Lengths.configured("lengths", {}), folder, folder)
    return Corpus(folder, "lengths")


@pytest.fixture(params=[1, 3], ids=["one round", "three rounds"])
def rounds(request, monkeypatch):
    monkeypatch.setattr(streams, "ROUND_EXAMPLES", len(PAIRS) // request.param)
    return request.param


def pairs_of(batch):
    sides = [
        [
            bytes(i - 2 for i in row[:n] if i > 1).decode()
            for row, n in zip(*map(list, (x.values.numpy(), x.lengths.numpy())), strict=True)
            if n
        ]
        for x in (batch["inputs"], batch["targets"])
    ]
    return list(zip(*sides, strict=True))


def take(corpus, count, seed=0, start=None, batching=BATCHING):
    batches = TrainingStream(corpus, batching, seed).batches(start or Position())
    return list(itertools.islice(batches, count))


def test_each_epoch_has_every_example_once_in_a_new_order(corpus, rounds):
    epochs = collections.defaultdict(list)
    stream = take(corpus, 200)
    for batch, position in stream:
        epochs[position.epoch] += pairs_of(batch)
        assert max(x.values.shape.num_elements() for x in batch.values()) <= 100
    assert sorted(epochs[0]) == sorted(epochs[1]) == PAIRS
    assert epochs[0] != epochs[1]
    assert {position.round for _, position in stream} == set(range(rounds))


def test_the_stream_is_fixed_by_the_seed_and_the_position(corpus, rounds):
    stream = [(pairs_of(batch), position) for batch, position in take(corpus, 110)]
    ends = [i for i in range(100) if stream[i + 1][1].batch == 1]
    for index in 0, 9, ends[0], ends[-1], ends[-1] + 1:
        resumed = take(corpus, 8, start=stream[index][1])
        assert [(pairs_of(batch), at) for batch, at in resumed] == stream[index + 1 : index + 9]
    assert pairs_of(take(corpus, 1, seed=1)[0][0]) != stream[0][0]


def test_filters_and_cuts_agree_with_their_census(corpus):
    batching = Batching(100, min_length=8, max_length=15, cuts={"targets": 10})
    kept = [(a, b) for a, b in PAIRS if 8 <= max(len(a) + 1, min(len(b) + 1, 10)) <= 15]
    expected = [(a, b[:9]) for a, b in kept]  # The tenth token is the end of sentence.
    found = [
        pair for batch, _ in streams.one_pass(corpus, "eval", batching) for pair in pairs_of(batch)
    ]
    assert sorted(found) == expected
    census = batching.census(corpus, "eval")
    assert census["kept"] == len(expected)
    assert census["cut"] == sum(len(b) >= 10 for _, b in kept)
    assert census["long"] == sum(len(a) >= 15 for a, _ in PAIRS)


def test_static_shapes_hold_the_same_examples_in_ten_shapes(corpus):
    fine = Batching(100, min_length_bucket=4, length_bucket_step=1)
    static, count = (
        Batching(**{**vars(fine), "static_shapes": True}),
        fine.batches_an_epoch(corpus, "train"),
    )
    plain, padded = take(corpus, count, batching=fine), take(corpus, count, batching=static)
    assert [pairs_of(batch) for batch, _ in plain] == [pairs_of(batch) for batch, _ in padded]
    longest = collections.defaultdict(list)
    for batch, _ in padded:
        shape = tuple(tuple(x.values.shape) for x in batch.values())
        longest[shape].append([max(x.lengths.numpy()) for x in batch.values()])
    assert len({max(map(len, pair)) for pair in PAIRS}) > 20 and len(longest) == 10
    for (inputs, targets), lengths in longest.items():  # Each side has only the room that it needs.
        assert [inputs[1], targets[1]] == [max(side) for side in zip(*lengths, strict=True)]
        assert inputs[0] * inputs[1] <= 150


def test_a_rare_long_bucket_shares_no_shape_that_would_not_fit():
    own = [shapes.Shape(4096 // 2**n, {"targets": 2**n}, 1) for n in range(13)]
    assert shapes.shared(own) == own


def test_a_fixed_batch_size_counts_examples(corpus):
    sizes = [len(pairs_of(b)) for b, _ in take(corpus, 30, batching=Batching(7, fixed_size=True))]
    assert max(sizes) == 7 == sorted(sizes)[15]


def test_a_flipped_bit_is_caught_when_read(tmp_path):
    generation.generate(Lengths.configured("lengths", {}), tmp_path, tmp_path)
    shard = next(tmp_path.glob("*-train-*"))
    data = bytearray(shard.read_bytes())
    data[len(data) // 2] ^= 1
    shard.write_bytes(data)
    with pytest.raises(UserError, match=r"A shard of lengths cannot be read \(corrupted"):
        take(Corpus(tmp_path, "lengths"), 100)


def test_a_reader_survives_the_same_data_again_and_refuses_other_data(tmp_path):
    def generate(**options):
        generation.generate(Lengths.configured("lengths", options), tmp_path, tmp_path)

    generate()
    batches = TrainingStream(Corpus(tmp_path, "lengths"), BATCHING, 0).batches(Position())
    generate()
    assert len(list(itertools.islice(batches, 100))) == 100
    generate(vocab_type="character")
    with pytest.raises(UserError, match="replaced while in use"):
        next(batches)


def test_no_iterator_has_a_tuning_thread_to_wait_for(corpus, monkeypatch):
    usual, tuned = tf.data.Dataset.__iter__, []

    def noted(dataset):
        tuned.append(dataset.options().autotune.enabled)
        return usual(dataset)

    monkeypatch.setattr(tf.data.Dataset, "__iter__", noted)
    take(corpus, 1)
    next(streams.one_pass(corpus, "eval", BATCHING))
    next(streams.first_examples(corpus, "train", 1))
    assert tuned == [False] * 3
