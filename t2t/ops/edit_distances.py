"""Levenshtein distances with unit costs, as int32. `a` is the hypothesis and `b` the reference.

Both are padded integers. Entry j of a row, [B, N + 1], is the distance from some hypothesis to the
first j symbols of b.
"""

from typing import Any

import tensorflow as tf

from t2t.errors import choose
from t2t.ops.libraries import checked_lengths, integers, kernels


def edit_distance(a: Any, a_lengths: Any, b: Any, b_lengths: Any) -> tf.Tensor:
    """Returns the distance of each pair, as [B].

    Args:
        a: The hypotheses, padded [B, M].
        a_lengths: [B]
        b: The references, padded [B, N].
        b_lengths: [B]
    """
    inputs = {"a": a, "a_lengths": a_lengths, "b": b, "b_lengths": b_lengths}
    return kernels("edit_distance").t2t_edit_distance(*(integers(*x) for x in inputs.items()))


def edit_distance_first_row(b: Any, b_lengths: Any) -> tf.Tensor:
    """The row of an empty hypothesis.

    Args:
        b: The references, padded [B, N].
        b_lengths: [B]
    """
    b = tf.ensure_shape(integers("b", b), [None, None])
    columns = tf.range(tf.shape(b)[1] + 1)
    return tf.where(columns <= checked_lengths("b_lengths", b_lengths, b)[:, None], columns, 0)


def _rows(row: Any, a: Any, a_lengths: Any, b: Any, b_lengths: Any, keep_all: bool = False) -> Any:
    row = edit_distance_first_row(b, b_lengths) if row is None else _row(row)
    inputs = {"b": b, "b_lengths": b_lengths, "a": a, "a_lengths": a_lengths}
    return kernels("edit_distance").t2t_edit_distance_rows(
        row, *(integers(*x) for x in inputs.items()), keep_all=keep_all
    )


def _row(row: Any) -> tf.Tensor:
    return tf.saturate_cast(integers("row", row), tf.int32)


def edit_distance_next_row(
    row: Any, symbols: Any, b: Any, b_lengths: Any, ended: Any = False
) -> tf.Tensor:
    """The row after one more of `symbols`, [B]. A sequence that has `ended` keeps its row.

    Args:
        row: [B, N + 1], as the last call gave it.
        symbols: [B]
        b: The references, padded [B, N].
        b_lengths: [B]
        ended: bool [B], or None.
    """
    symbols = integers("symbols", symbols)
    steps = tf.where(ended, tf.zeros_like(symbols), 1)
    return _rows(row, symbols[..., None], steps, b, b_lengths).last


def edit_distance_next_row_reduced(
    row: Any,
    candidates: Any,
    b: Any,
    b_lengths: Any,
    reduction: str = "min",
    blank: int | None = None,
    ended: Any = False,
) -> tf.Tensor:
    """[B, V]: for each of `candidates`, [V] or [B, V], the next row's "min" or its "last" entry.

    The `blank` keeps the old row, as does every candidate of a sequence that has `ended`.

    Args:
        row: [B, N + 1], as the last call gave it.
        candidates: [V] or [B, V].
        b: The references, padded [B, N].
        b_lengths: [B]
        reduction: "min" or "last".
        blank: A symbol that adds nothing, or None.
        ended: bool [B], or None.
    """
    row, candidates = _row(row), integers("candidates", candidates)
    if candidates.shape.rank == 1:
        candidates = tf.tile(candidates[None], [tf.shape(row)[0], 1])
    stays = tf.broadcast_to(tf.convert_to_tensor(ended, tf.bool)[..., None], tf.shape(candidates))
    return kernels("edit_distance").t2t_edit_distance_reduce(
        row,
        integers("b", b),
        integers("b_lengths", b_lengths),
        candidates,
        stays if blank is None else stays | (candidates == blank),
        minimum=choose("reduction", reduction, {"min": True, "last": False}),
    )


def optimal_completion_edit_distance(a: Any, a_lengths: Any, b: Any, b_lengths: Any) -> tf.Tensor:
    """[B]: the least distance over all continuations of a (Sabour et al., 2019).

    Args:
        a: The hypotheses, padded [B, M].
        a_lengths: [B]
        b: The references, padded [B, N].
        b_lengths: [B]
    """
    row = _rows(None, a, a_lengths, b, b_lengths).last
    return edit_distance_next_row_reduced(row, [0], b, b_lengths, ended=True)[:, 0]


def optimal_completion_edit_distance_per_successor(
    a: Any, a_lengths: Any, b: Any, b_lengths: Any, successors: Any
) -> tf.Tensor:
    """[B, V]: the same after appending each of `successors`, [V] or [B, V].

    Args:
        a: The hypotheses, padded [B, M].
        a_lengths: [B]
        b: The references, padded [B, N].
        b_lengths: [B]
        successors: [V] or [B, V].
    """
    row = _rows(None, a, a_lengths, b, b_lengths).last
    return edit_distance_next_row_reduced(row, successors, b, b_lengths)


def optimal_successors(a: Any, a_lengths: Any, b: Any, b_lengths: Any) -> tf.Tensor:
    """Bool [B, M, N]: whether `b[j]` after `a[:i]` keeps the optimal completion's distance."""
    rows = _rows(None, a, a_lengths, b, b_lengths, keep_all=True).rows[..., :-1]
    _, steps, columns = tf.unstack(tf.shape(rows), 3)
    valid = (
        tf.sequence_mask(a_lengths, steps)[..., None]
        & tf.sequence_mask(b_lengths, columns)[:, None]
    )
    # The last column is left out: b ends in the end of sentence, which nothing follows.
    rows = tf.where(valid, rows, rows.dtype.max)
    return valid & (rows == tf.reduce_min(rows, 2, keepdims=True))
