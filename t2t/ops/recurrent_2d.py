"""The 2-D LSTM, with gates in the order i, f, g, o, lambda.

`c = i * tanh(g) + f * (lambda * c_up + (1 - lambda) * c_left)`, and `y = o * tanh(c)`.
"""

from typing import Any

import tensorflow as tf

from t2t.ops.libraries import checked_lengths, floats, kernels, kernels_unless_twin
from t2t.ops.recurrent import LstmState, plain_cell, rows_of


def lstm_2d(
    inputs: Any,
    heights: Any,
    widths: Any,
    recurrent_kernel: Any,
    initial_row: tuple[Any, Any] | None = None,
) -> tuple[tf.Tensor, LstmState]:
    """Returns the outputs, float32 [B, R, C, H], and each grid's last row, to go on from.

    Args:
        inputs: [B, R, C, 5H], the inputs' term of the gates, with any bias. The caller projects,
            since a grid is often a sum of a row's and a column's term, and far cheaper so.
        heights: [B], each grid's rows.
        widths: [B], each grid's columns.
        recurrent_kernel: [2H, 5H], for the output above and then the output on the left.
        initial_row: The outputs and the cells above the grid, each [B, C, H]. Zeros by default.
    """
    inputs = tf.ensure_shape(floats("inputs", inputs), [None] * 4)
    kernel = floats("recurrent_kernel", recurrent_kernel)
    heights = checked_lengths("heights", heights, inputs, axis=1)
    widths = checked_lengths("widths", widths, inputs, axis=2)
    batch, _, columns, _ = tf.unstack(tf.shape(inputs))
    if initial_row is None:
        initial_row = (tf.zeros([batch, columns, tf.shape(kernel)[0] // 2]),) * 2
    in_row = tf.sequence_mask(widths, columns)[..., None]
    above = [tf.where(in_row, floats("initial_row", each), 0.0) for each in initial_row]

    if library := kernels_unless_twin("lstm"):
        sizes = tf.cast(heights, tf.int64), tf.cast(widths, tf.int64)
        outputs, cells, _ = library.t2t_lstm_grid(inputs, kernel, *sizes, *above)
    else:
        outputs, cells = _plain(inputs, heights, widths, kernel, above)
    last = [
        tf.gather(tf.concat([first[:, None], grid], 1), heights, batch_dims=1)
        for first, grid in zip(above, (outputs, cells), strict=True)
    ]
    return outputs, LstmState(*last)


@tf.RegisterGradient("T2tLstmGrid")
def _grid_gradient(op: tf.Operation, d_outputs: Any, d_cells: Any, _: Any) -> list[Any]:
    _, kernel, heights, widths, hidden_above, cells_above = op.inputs
    outputs, cells, gates = op.outputs
    upstream = [tf.zeros_like(outputs) if each is None else each for each in (d_outputs, d_cells)]
    d_gates, *d_above = kernels("lstm").t2t_lstm_grid_grad(
        gates, kernel, heights, widths, cells, cells_above, *upstream
    )
    up = tf.concat([hidden_above[:, None], outputs], 1)[:, :-1]
    left = tf.pad(outputs, [[0, 0], [0, 0], [1, 0], [0, 0]])[:, :, :-1]
    d_kernel = [tf.matmul(rows_of(x), rows_of(d_gates), transpose_a=True) for x in (up, left)]
    return [d_gates, tf.concat(d_kernel, 0), None, None, *d_above]


def _plain(inputs: Any, heights: Any, widths: Any, kernel: Any, above: Any) -> list[tf.Tensor]:
    """The twin, one point at a time."""
    _, rows, columns, _ = tf.unstack(tf.shape(inputs))
    inside = tf.sequence_mask(heights, rows)[..., None] & tf.sequence_mask(widths, columns)[:, None]
    units = kernel.shape[0] // 2

    def point(left: LstmState, given: tuple[tf.Tensor, LstmState]) -> LstmState:
        projected, up = given
        gates = projected + tf.concat([up.hidden, left.hidden], 1) @ kernel
        share = tf.sigmoid(gates[:, 4 * units :])
        new = plain_cell(gates[:, : 4 * units], share * up.cell + (1 - share) * left.cell)
        return LstmState(*(tf.ensure_shape(x, left.cell.shape) for x in new))

    def row(up: LstmState, projected: tf.Tensor) -> LstmState:
        new = tf.scan(point, (projected, up), LstmState(*[tf.zeros_like(up.cell[0])] * 2))
        return LstmState(*(tf.ensure_shape(x, up.cell.shape) for x in new))

    by_row = tf.transpose(tf.where(inside[..., None], inputs, 0.0), [1, 2, 0, 3])  # [R, C, B, 5H]
    grids = tf.scan(row, by_row, LstmState(*(tf.transpose(x, [1, 0, 2]) for x in above)))
    return [tf.where(inside[..., None], tf.transpose(x, [2, 0, 1, 3]), 0.0) for x in grids]
