"""The LSTM: `c = f * c_prev + i * tanh(g)`, `y = o * tanh(c)`, with gates in the order i, f, g, o.

One op runs the whole recurrence, on a CPU or a GPU. For a single step, TensorFlow multiplies and a
kernel computes the cell. The twin is a loop of such steps, with a cell of plain ops.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import tensorflow as tf

from t2t import runtime
from t2t.ops.compiling import is_under_xla
from t2t.ops.libraries import checked_lengths, floats, kernels, kernels_unless_twin, runs_on_gpu


class LstmState(NamedTuple):
    hidden: tf.Tensor
    cell: tf.Tensor


def lstm(
    inputs: Any,
    lengths: Any,
    kernel: Any,
    recurrent_kernel: Any,
    bias: Any,
    initial_state: tuple[Any, Any] | None = None,
    reverse: bool = False,
    low_memory: bool = False,
) -> tuple[tf.Tensor, LstmState]:
    """Returns the outputs, float32 [B, T, H], and the final state.

    Args:
        inputs: [B, T, D]
        lengths: [B]. Past its end a sequence keeps its state, and its output is 0.
        kernel: [D, 4H]
        recurrent_kernel: [H, 4H]
        bias: [4H]
        initial_state: The output and the cell before the first step, each [B, H]. Zeros by default.
        reverse: Runs each sequence from its own last frame to its first.
        low_memory: Keeps only outputs and cells for the gradient, and computes the gates again.
    """
    inputs = tf.ensure_shape(floats("inputs", inputs), [None] * 3)
    weights = [floats("A weight", each) for each in (kernel, recurrent_kernel, bias)]
    lengths = checked_lengths("lengths", lengths, inputs)
    if initial_state is None:
        initial_state = (tf.zeros([tf.shape(inputs)[0], tf.shape(weights[1])[0]]),) * 2
    state = [floats("initial_state", each) for each in initial_state]

    library = kernels_unless_twin("lstm")
    if library and runtime.has_gpu() and not runs_on_gpu("lstm"):
        library = None
    if library is None or inputs.shape[1] == 1:
        cell = plain_cell if library is None or is_under_xla() else library.t2t_lstm_cell
        run = _stepwise(cell, lengths, reverse)
        run = tf.recompute_grad(run) if low_memory and inputs.shape[1] != 1 else run
    else:
        run = _fused(lengths, reverse, low_memory)
    outputs, *final = run(inputs, *weights, *state)
    shape = inputs.shape[:2].concatenate(final[0].shape[1:])
    return tf.ensure_shape(outputs, shape), LstmState(*final)


def plain_cell(gates: tf.Tensor, before: tf.Tensor) -> LstmState:
    i, f, g, o = tf.split(gates, 4, -1)
    cell = tf.sigmoid(f) * before + tf.sigmoid(i) * tf.tanh(g)
    return LstmState(tf.sigmoid(o) * tf.tanh(cell), cell)


@tf.RegisterGradient("T2tLstmCell")
def _cell_gradient(op: tf.Operation, *upstream: Any) -> Any:
    upstream = tuple(tf.zeros_like(op.inputs[1]) if each is None else each for each in upstream)
    return list(kernels("lstm").t2t_lstm_cell_grad(*op.inputs, *upstream))


def rows_of(x: tf.Tensor) -> tf.Tensor:
    """[..., channels] to [rows, channels]."""
    shape = tf.shape(x)
    return tf.reshape(x, [tf.reduce_prod(shape[:-1]), shape[-1]])


def _as_frames(rows: tf.Tensor, like: tf.Tensor) -> tf.Tensor:
    return tf.reshape(rows, [tf.shape(like)[0], tf.shape(like)[1], tf.shape(rows)[1]])


def _without_padding(inputs: tf.Tensor, lengths: tf.Tensor) -> tf.Tensor:
    """Padding reaches the kernel's gradient as 0 times itself, which is not always 0."""
    return tf.where(tf.sequence_mask(lengths, tf.shape(inputs)[1])[..., None], inputs, 0.0)


def _project(inputs: tf.Tensor, kernel: tf.Tensor, bias: tf.Tensor) -> tf.Tensor:
    return _as_frames(tf.nn.bias_add(rows_of(inputs) @ kernel, bias), inputs)


def _stepwise(cell: Callable, lengths: tf.Tensor, reverse: bool) -> Callable:
    def run(inputs: Any, kernel: Any, recurrent: Any, bias: Any, *first: Any) -> tuple[Any, ...]:
        projected = _project(_without_padding(inputs, lengths), kernel, bias)
        projected = tf.transpose(projected, [1, 0, 2])  # [T, B, 4H]
        time = tf.shape(projected)[0]
        frames = tf.TensorArray(tf.float32, time, element_shape=projected.shape[1:]).unstack(
            projected
        )

        def step(t: Any, gates: tf.Tensor, state: Any) -> tuple[tf.Tensor, Any]:
            running = (t < lengths)[:, None]
            new = cell(gates + state[0] @ recurrent, state[1])
            kept = (tf.where(running, x, y) for x, y in zip(new, state, strict=True))
            return tf.where(running, new[0], 0.0), tuple(kept)

        if inputs.shape[1] == 1:
            output, last = step(0, projected[0], first)
            return output[:, None], *last

        # For tf2onnx, the loop does not read `time`, and writes its outputs turn by turn.
        order = tf.range(time - 1, -1, -1) if reverse else tf.range(time)

        def body(turn: tf.Tensor, state: Any, outputs: tf.TensorArray) -> tuple[Any, ...]:
            t = tf.gather(order, turn)
            output, new = step(t, frames.read(t), state)
            new = tuple(tf.ensure_shape(x, y.shape) for x, y in zip(new, first, strict=True))
            return turn + 1, new, outputs.write(turn, output)

        start = 0, first, tf.TensorArray(tf.float32, time, element_shape=first[0].shape)
        _, last, outputs = tf.while_loop(lambda *_: True, body, start, maximum_iterations=time)
        stacked = tf.reverse(outputs.stack(), [0]) if reverse else outputs.stack()
        return tf.transpose(stacked, [1, 0, 2]), *last

    return run


def _fused(lengths: tf.Tensor, reverse: bool, low_memory: bool) -> Callable:
    library, lengths = kernels("lstm"), tf.cast(lengths, tf.int64)

    @tf.custom_gradient
    def run(*arguments: tf.Tensor) -> Any:
        # An eager tape would otherwise keep what the ops below make.
        inputs, kernel, recurrent, bias, hidden, cell = map(tf.stop_gradient, arguments)
        outputs, last_hidden, last_cell, gates, cells = library.t2t_lstm(
            _project(inputs, kernel, bias), recurrent, lengths, hidden, cell, reverse=reverse
        )
        saved_gates = None if low_memory else gates

        def gradient(*upstream: tf.Tensor) -> tuple[tf.Tensor, ...]:
            # Without the dependency, this would run, and hold its memory, in the forward pass.
            with tf.control_dependencies(upstream):
                x, y = tf.identity(inputs), tf.identity(outputs)
            previous = rows_of(_previous_outputs(y, hidden, lengths, reverse))
            all_gates = saved_gates
            if all_gates is None:
                all_gates = _project(x, kernel, bias) + _as_frames(previous @ recurrent, x)
            d_gates, d_hidden, d_cell = library.t2t_lstm_grad(
                all_gates, recurrent, lengths, cells, cell, *upstream, reverse=reverse
            )
            d_gates = rows_of(d_gates)
            return (
                _as_frames(tf.matmul(d_gates, kernel, transpose_b=True), x),
                tf.matmul(rows_of(_without_padding(x, lengths)), d_gates, transpose_a=True),
                tf.matmul(previous, d_gates, transpose_a=True),
                tf.reduce_sum(d_gates, 0),
                d_hidden,
                d_cell,
            )

        return (outputs, last_hidden, last_cell), gradient

    return run


def _previous_outputs(
    outputs: tf.Tensor, first: tf.Tensor, lengths: tf.Tensor, reverse: bool
) -> tf.Tensor:
    """[B, T, H]: the output that each step started from."""
    if not reverse:
        return tf.concat([first[:, None], outputs], 1)[:, :-1]
    is_first = tf.range(tf.shape(outputs, tf.int64)[1]) == lengths[:, None] - 1
    return tf.where(
        is_first[..., None], first[:, None], tf.pad(outputs, [[0, 0], [0, 1], [0, 0]])[:, 1:]
    )
