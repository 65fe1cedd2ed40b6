"""Named dims: their algebra, and a few helpers that act on a plain tensor with its dims."""

from t2t.dims.algebra import BATCH, Dim, axis_of, check_distinct
from t2t.dims.tensors import Named, Packing, dot, merge, pack, reduce, softmax, split, unpack

__all__ = [
    "BATCH",
    "Dim",
    "Named",
    "Packing",
    "axis_of",
    "check_distinct",
    "dot",
    "merge",
    "pack",
    "reduce",
    "softmax",
    "split",
    "unpack",
]
