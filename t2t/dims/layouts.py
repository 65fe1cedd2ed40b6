"""How a dim's elements are laid out, as JSON, and which elements two layouts share."""

import itertools
import math
from typing import Any

import numpy as np

from t2t.dims.algebra import Dim


def layout_of(dim: Dim) -> Any:
    """A size, or `["+", ...]` or `["*", ...]` with the layouts of the parts or the factors."""
    for symbol, pieces in ("+", dim.parts), ("*", dim.factors):
        if len(pieces) > 1:
            return [symbol, *map(layout_of, pieces)]
    return dim.size


def plain_dims(dim: Dim) -> set[Dim]:
    """Those that it is a sum or a product of."""
    pieces = dim.parts if len(dim.parts) > 1 else dim.factors
    return set().union(*map(plain_dims, pieces)) if len(pieces) > 1 else {dim}


def overlap(old: Any, new: Any) -> tuple[np.ndarray, np.ndarray]:
    """The indices in each layout of the elements that both have. Each part keeps its start."""
    symbols = [None if isinstance(each, int) else each[0] for each in (old, new)]
    if "+" in symbols:
        sides = [x[1:] if s == "+" else [x] for x, s in zip((old, new), symbols, strict=True)]
        pairs = [overlap(*pair) for pair in zip(*sides, strict=False)]
        first, second = (
            np.concatenate([pair[k] + _size(["+", *sides[k][:i]]) for i, pair in enumerate(pairs)])
            for k in (0, 1)
        )
    elif "*" in symbols:
        sides = [x[1:] if s else [x] for x, s in zip((old, new), symbols, strict=True)]
        first = second = np.zeros(1, int)
        for a, b in itertools.zip_longest(*sides, fillvalue=1):
            inner = overlap(a, b)
            first = np.add.outer(first * _size(a), inner[0]).ravel()
            second = np.add.outer(second * _size(b), inner[1]).ravel()
    else:
        first = second = np.arange(min(_size(old), _size(new)))
    return first, second


def _size(layout: Any) -> int:
    if isinstance(layout, int):
        return layout
    sizes = [_size(each) for each in layout[1:]]
    return sum(sizes) if layout[0] == "+" else math.prod(sizes)
