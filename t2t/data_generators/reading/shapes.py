"""The few shapes that batches are padded to, where each shape must be compiled."""

import itertools
import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

SHAPES = 10
# A shared shape has at most this many times the positions of the largest batch.
_MOST_GROWTH = 1.5


class Shape(NamedTuple):
    rows: int
    lengths: Mapping[str, int]  # Of each sequence.
    batches: int  # In an epoch.

    def joined(self, other: "Shape") -> "Shape":
        lengths = {name: max(n, other.lengths[name]) for name, n in self.lengths.items()}
        return Shape(max(self.rows, other.rows), lengths, self.batches + other.batches)

    @property
    def size(self) -> int:
        return self.rows * sum(self.lengths.values())


def shared(own: Sequence[Shape]) -> list[Shape]:
    """For the shapes of buckets, in order of length, the one that each is padded to.

    Neighbours are joined, first where that adds the least padding to an epoch. The batches keep
    their examples, so a run takes the same steps with this padding as without.
    """
    most = _MOST_GROWTH * max(each.size for each in own)

    def cost(a: Shape, b: Shape) -> float:
        both = a.joined(b)
        added = sum(each.batches * (both.size - each.size) for each in (a, b))
        return added if both.size <= most else math.inf

    shapes, members = list(own), [1] * len(own)
    costs = list(itertools.starmap(cost, itertools.pairwise(shapes)))
    while len(shapes) > SHAPES and min(costs) < math.inf:
        at = costs.index(min(costs))
        shapes[at] = shapes[at].joined(shapes.pop(at + 1))
        members[at] += members.pop(at + 1)
        del costs[at]
        for near in range(max(at - 1, 0), min(at + 1, len(costs))):
            costs[near] = cost(*shapes[near : near + 2])
    return [shape for shape, count in zip(shapes, members, strict=True) for _ in range(count)]
