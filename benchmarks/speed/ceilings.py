"""The most that the machine gives: a product of 2,048-square matrices, and a read of 512 MB."""

import numpy as np

from benchmarks.speed.turns import Entry
from t2t import runtime

_SIDE, _FLOATS = 2048, 2**27


def _work(kind: str) -> dict[str, int]:
    return {"work": 4 * _FLOATS if kind == "memory" else 2 * _SIDE**3}


def _values(kind: str) -> np.ndarray:
    return np.random.default_rng(0).random(_FLOATS if kind == "memory" else (_SIDE, _SIDE), "f")


def ours(kind: str) -> Entry:
    runtime.import_tensorflow()
    import tensorflow as tf

    from t2t.ops import libraries

    library, x = libraries.kernels("layers"), tf.constant(_values(kind))
    if kind == "memory":
        return lambda: library.t2t_global_norm([x]), lambda: _work(kind)
    packed, x = library.t2t_pack(x, kind, False), tf.cast(x, kind.replace("int8", "float32"))
    given = {"precision": kind, "depth": _SIDE, "widths": [_SIDE], "dtype": x.dtype}
    return lambda: library.t2t_packed_dense(x, [packed], [], [], [], **given), lambda: _work(kind)


def torch(kind: str) -> Entry:
    import torch

    x = torch.from_numpy(_values(kind))
    if kind == "memory":
        return x.sum, lambda: _work(kind)
    x, product = (100 * x).to(getattr(torch, kind)), torch._int_mm if kind == "int8" else torch.mm
    return lambda: product(x, x), lambda: _work(kind)
