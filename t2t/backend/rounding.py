"""The twin of int8.h and weights.h: it rounds the sides of a product, and keeps them floats."""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from t2t.backend.packing import PackedWeights

_HADAMARD = functools.reduce(np.kron, [np.array([[1, 1], [1, -1]], "f")] * 6) / 8
_OUTLIERS, _DEEP = 16, 1024


def outlier_count(matrices: Sequence[Any], is_table: bool) -> int:
    """How many inputs stay in float32. They would slow a shallow product too much."""
    has_some = len(matrices) == 1 and not is_table and matrices[0].shape[0] >= _DEEP
    return _OUTLIERS if has_some else 0


def for_int8(
    rows: tf.Tensor, matrices: Sequence[Any], is_table: bool, packed: PackedWeights
) -> tuple[tf.Tensor, list[tf.Tensor], tf.Tensor | None]:
    """Both sides, and for a table or a matrix with outliers, what to add to their product."""
    if outlier_count(matrices, is_table):
        kernel, is_rounded, outliers, exact = packed.once(_without_outliers, *matrices)
        aside = tf.gather(rows, outliers, axis=1)
        return _rounded(rows * is_rounded, False), [kernel], tf.matmul(aside, exact)
    if not is_table:
        return _rounded(rows, False), [packed.once(_kernel, each) for each in matrices], None
    table, means, deviations = packed.once(_table, *matrices)
    return _rounded(rows * deviations, False), [table], tf.matmul(rows, means[:, None])


def _without_outliers(variable: tf.Variable) -> tuple[tf.Tensor, ...]:
    matrix = tf.convert_to_tensor(variable)
    outliers = tf.math.top_k(tf.reduce_max(tf.abs(matrix), 1), _OUTLIERS).indices
    is_rounded = 1 - tf.reduce_sum(tf.one_hot(outliers, matrix.shape[0]), 0)
    return _kernel(matrix * is_rounded[:, None]), is_rounded, outliers, tf.gather(matrix, outliers)


def _kernel(matrix: Any) -> tf.Tensor:
    return tf.transpose(_rounded(tf.transpose(matrix), True))


def _table(table: tf.Variable) -> tuple[tf.Tensor, tf.Tensor, tf.Tensor]:
    means, variances = tf.nn.moments(table, [0])
    deviations = tf.sqrt(variances + 1e-8 * means**2 + 1e-30)
    return _rounded((table - means) / deviations, True), means, deviations


def _rounded(rows: tf.Tensor, is_weights: bool) -> tf.Tensor:
    depth = rows.shape[1]
    if whole := depth - depth % len(_HADAMARD):
        turned = tf.matmul(tf.reshape(rows[:, :whole], [-1, len(_HADAMARD)]), _HADAMARD)
        rows = tf.concat([tf.reshape(turned, [-1, whole]), rows[:, whole:]], 1)
    largest, most = tf.reduce_max(tf.abs(rows), 1), 126 if is_weights else 127
    if is_weights:
        eights = tf.reshape(tf.pad(rows, [[0, 0], [0, -depth % 8]]), [rows.shape[0], -1, 2, 2, 2])
        sums = tf.reduce_sum(tf.abs(eights), [2, 4]) + tf.abs(tf.reduce_sum(eights, [2, 4]))
        largest = tf.reduce_max(sums, [1, 2]) / 2
    largest = largest[:, None]
    return tf.round(rows * (most / tf.maximum(largest, 1e-30))) * (largest / most)
