import collections
import random
import tracemalloc

import pytest

from t2t.data_generators.writing import shuffling


def shuffler_of(records, scratch, seed=0):
    shuffler = shuffling.Shuffler(random.Random(seed), scratch)
    for record in records:
        shuffler.add(record)
    return shuffler


@pytest.mark.parametrize("memory", [1, 10**6])
def test_every_order_is_equally_likely(monkeypatch, tmp_path, memory):
    monkeypatch.setattr(shuffling, "_MEMORY_BYTES", memory)
    monkeypatch.setattr(shuffling, "_PILES", 2)
    orders = collections.Counter(
        tuple(shuffler_of([b"a", b"", b"ccc"], tmp_path, seed)) for seed in range(600)
    )
    assert {tuple(sorted(order)) for order in orders} == {(b"", b"a", b"ccc")}
    # The 99.9th percentile of chi-squared with 5 degrees of freedom.
    assert len(orders) == 6 and sum((n - 100) ** 2 / 100 for n in orders.values()) < 20.5


def test_memory_does_not_grow_with_the_records(monkeypatch, tmp_path):
    monkeypatch.setattr(shuffling, "_MEMORY_BYTES", 100_000)
    tracemalloc.start()
    shuffled = shuffler_of((b"%01000d" % i for i in range(20_000)), tmp_path)
    total, peak = sum(map(int, shuffled)), tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert total == sum(range(20_000))
    assert peak < 2_000_000  # The records take 20 MB.
    assert not list(tmp_path.iterdir())
