"""Products of activations and weight matrices: in training, and packed for decoding."""

import contextlib
import contextvars
import dataclasses
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import tensorflow as tf

from t2t import runtime
from t2t.ops import fused

_LARGEST_INT8 = 127


@dataclasses.dataclass(frozen=True)
class Packing:
    """Matrices are made ready once, and then serve every step of a search.

    Attributes:
        is_int8: Otherwise a matrix takes the precision of what it is multiplied by.
        outside: Leaves the loop that is being traced, for the place where they are made.
        made: Those made so far.
    """

    is_int8: bool
    outside: Callable[[], contextlib.AbstractContextManager[Any]]
    made: dict[Any, Any]

    def once(self, make: Callable[..., Any], matrix: tf.Variable, *options: Any) -> Any:
        if (key := (make, matrix.ref(), *options)) not in self.made:
            with self.outside():
                self.made[key] = make(matrix, *options)
        return self.made[key]


_PACKING: contextvars.ContextVar[Packing | None] = contextvars.ContextVar("packing", default=None)


@contextlib.contextmanager
def packed(packing: Packing) -> Iterator[None]:
    """For the products that are traced inside, which then have no gradient."""
    token = _PACKING.set(packing)
    try:
        yield
    finally:
        _PACKING.reset(token)


def read(variables: Sequence[tf.Variable]) -> list[Any]:
    """For a kernel. In a search they are read once, and not at every step."""
    packing = _PACKING.get()
    return [packing.once(tf.identity, each) if packing else each for each in variables]


def multiply(
    x: tf.Tensor,
    matrices: Sequence[tf.Variable],
    biases: Sequence[tf.Variable] = (),
    *,
    transposed: bool = False,
    relu: bool = False,
    dtype: tf.DType | None = None,
    place: Callable[[tf.Tensor, int], tf.Tensor] = lambda y, index: y,
) -> list[tf.Tensor]:
    """Returns `x @ matrix + bias` for each matrix, for x of [..., inputs].

    Args:
        biases: One for each matrix, or none.
        dtype: Of the results. By default it is that of x.
        place: Splits each result, of [rows, outputs], over a mesh.
    """
    library, packing, dtype = fused.kernels(x.dtype), _PACKING.get(), dtype or x.dtype
    if library and packing:
        precision = "int8" if packing.is_int8 else x.dtype.name
        return library.t2t_packed_dense(
            x,
            [packing.once(library.t2t_pack, each, precision, transposed) for each in matrices],
            read(biases),
            precision=precision,
            depth=matrices[0].shape[transposed],
            widths=[each.shape[not transposed] for each in matrices],
            dtype=dtype,
            relu=relu,
        )
    if library:
        found = library.t2t_dense(
            x, list(matrices), list(biases), fused.no_seed(), relu=relu, transposed=transposed
        )
        return [tf.cast(y, dtype) for y in found]

    # One large product, in both directions, where a batched one would be many small ones.
    rows = x if x.shape.rank == 2 else tf.reshape(x, [-1, matrices[0].shape[transposed]])
    rows, results = _as_int8(rows, 1) if packing and packing.is_int8 else rows, []
    for index, matrix in enumerate(matrices):
        if packing and packing.is_int8:
            matrix = packing.once(_as_int8, matrix, int(transposed))
        y = place(_product(rows, tf.cast(matrix, x.dtype), transposed), index)
        y = add_bias(y, biases[index]) if biases else y
        y = tf.cast(tf.nn.relu(y) if relu else y, dtype)
        if x.shape.rank != 2:
            y = tf.reshape(y, [*tf.unstack(tf.shape(x))[:-1], matrix.shape[not transposed]])
        results.append(y)
    return results


def _product(x: tf.Tensor, matrix: tf.Tensor, transposed: bool) -> tf.Tensor:
    if x.dtype != tf.bfloat16 or runtime.bfloat16_is_faster():
        return tf.matmul(x, matrix, transpose_b=transposed)
    # TensorFlow would multiply in float32 here too, and then cut the results where it should round.
    wide = tf.matmul(tf.cast(x, tf.float32), tf.cast(matrix, tf.float32), transpose_b=transposed)
    return tf.cast(wide, tf.bfloat16)


def add_bias(x: tf.Tensor, bias: tf.Tensor) -> tf.Tensor:
    """Adds a float32 vector to each row of x, and keeps the dtype of x.

    In bfloat16, `tf.nn.bias_add` would sum the bias's gradient in bfloat16 too, and a sum stops
    growing there once it is 256 times its terms.
    """
    return tf.cast(tf.nn.bias_add(tf.cast(x, tf.float32), bias), x.dtype)


def _as_int8(x: tf.Tensor, axis: int) -> tf.Tensor:
    """The values that int8 can hold, where each vector along `axis` has a scale of its own."""
    largest = tf.reduce_max(tf.abs(x), axis, keepdims=True)
    return tf.round(x * (_LARGEST_INT8 / tf.maximum(largest, 1e-30))) * (largest / _LARGEST_INT8)
