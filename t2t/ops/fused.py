"""The kernels behind the layers: when they serve, their gradients, and how their graphs are run.

`t2t.backend` calls them, and has their twins. They have no second derivatives.
"""

import contextlib
import contextvars
import functools
import os
from collections.abc import Iterator
from typing import Any

import tensorflow as tf
from tensorflow.python.eager import context as eager

from t2t import runtime
from t2t.ops import compiling, libraries, toolchain

_TRACEABLE = contextvars.ContextVar("traceable", default=False)


def kernels() -> Any:
    """None where the twins serve. They always do on a GPU, and under XLA, which fuses them."""
    has_twins = runtime.has_gpu() or compiling.is_under_xla()
    return None if has_twins else libraries.kernels_unless_twin("layers")


def may_serve() -> bool:
    """Whether `kernels` should give them. This compiles nothing."""
    can_be_had = toolchain.find_cxx() or libraries.BUILT_IN["layers"].built()
    return bool(can_be_had) and not runtime.has_gpu() and os.environ.get("T2T_OPS_TWINS") != "1"


@contextlib.contextmanager
def one_op_at_a_time() -> Iterator[None]:
    """For tracing and calling a graph on one CPU device.

    Each kernel uses every core, so nothing is gained by running two at once, and TensorFlow's usual
    executor takes longer to hand an op to another thread than many of them take to run.
    """
    context = eager.context()
    usual = context.function_call_options
    if not _TRACEABLE.get() and kernels() is not None:
        context.function_call_options = _single_threaded(usual.config_proto_serialized)
    try:
        yield
    finally:
        context.function_call_options = usual


@functools.cache
def _single_threaded(usual_config: bytes) -> Any:
    """In a large graph, Grappler would save memory with ops that this executor cannot run.

    No public function of TensorFlow turns that pass off. Its second round of the others would
    delay the first result, and speed up none.
    """
    config = tf.compat.v1.ConfigProto.FromString(usual_config)
    rewriting = config.graph_options.rewrite_options
    rewriting.memory_optimization = rewriting.NO_MEM_OPT
    rewriting.meta_optimizer_iterations = rewriting.ONE
    return eager.FunctionCallOptions("SINGLE_THREADED_EXECUTOR", config)


@contextlib.contextmanager
def traceable() -> Iterator[None]:
    """Keeps to the usual executor, since only that tells the profiler of each op."""
    token = _TRACEABLE.set(True)
    try:
        yield
    finally:
        _TRACEABLE.reset(token)


def _library() -> Any:
    return libraries.kernels("layers")


def _attributes(op: tf.Operation, *names: str) -> dict[str, Any]:
    return {name: op.get_attr(name) for name in names}


def _dense(op: tf.Operation, upstream: Any) -> list[tf.Tensor]:
    return [
        tf.zeros_like(output) if each is None else tf.convert_to_tensor(each)
        for output, each in zip(op.outputs, upstream, strict=True)
    ]


@tf.RegisterGradient("T2tDense")
def _dense_gradient(op: tf.Operation, *upstream: Any) -> list[Any]:
    x, *weights, _ = op.inputs
    count, given = op.get_attr("N"), _attributes(op, "relu", "transposed", "dropped", "fixed_point")
    # Any other output would only be kept alive for nothing.
    outputs = op.outputs if given["relu"] else [x] * count
    # A tape says which inputs it does not watch.
    unwatched = getattr(op, "skip_input_indices", None) or ()
    given["frozen"] = set(unwatched) >= set(range(1, 1 + len(weights)))
    dx, d_kernels, d_biases = _library().t2t_dense_grad(
        x, weights[:count], weights[count:], outputs, _dense(op, upstream), **given
    )
    return [dx, *([None] * len(weights) if given["frozen"] else [*d_kernels, *d_biases]), None]


@tf.RegisterGradient("T2tActivation")
def _activation_gradient(op: tf.Operation, upstream: Any) -> list[Any]:
    (x, *gate, seed), given = op.inputs, _attributes(op, "function", "dropped")
    dx, d_gate = _library().t2t_activation_grad(x, gate, seed, upstream, **given)
    return [dx, *d_gate, None]


@tf.RegisterGradient("T2tRotate")
def _rotate_gradient(op: tf.Operation, upstream: Any) -> list[Any]:
    return [_library().t2t_rotate(upstream, op.inputs[1], -op.inputs[2]), None, None]


@tf.RegisterGradient("T2tNorm")
def _norm_gradient(op: tf.Operation, upstream: Any) -> list[Any]:
    x, scale, *bias = op.inputs
    dx, d_scale, d_bias = _library().t2t_norm_grad(x, scale, bias, upstream, op.get_attr("epsilon"))
    return [dx, d_scale, *d_bias]


@tf.RegisterGradient("T2tDropout")
def _dropout_gradient(op: tf.Operation, upstream: Any) -> list[Any]:
    dropped = op.get_attr("dropped")
    dx = _library().t2t_dropout(upstream, op.inputs[1], [], dropped) if dropped else upstream
    return [dx, None, *[upstream] * op.get_attr("M")]


@tf.RegisterGradient("T2tFork")
def _fork_gradient(op: tf.Operation, *upstream: Any) -> tf.Tensor:
    first, second = _dense(op, upstream)
    return _library().t2t_dropout(first, no_seed(), [second], 0)


@tf.RegisterGradient("T2tAttention")
def _attention_gradient(op: tf.Operation, upstream: Any) -> list[Any]:
    inputs, given = list(op.inputs), _attributes(op, "head", "dropped", "scale")
    *slopes, d_bias = _library().t2t_attention_grad(*inputs[:6], upstream, inputs[6:], **given)
    return [*slopes, None, None, None, *d_bias]


@tf.RegisterGradient("T2tLogitSums")
def _logit_sums_gradient(op: tf.Operation, *upstream: Any) -> list[Any]:
    return [_library().t2t_logit_sums_grad(*op.inputs, op.outputs[0], *_dense(op, upstream)), None]


def no_seed() -> tf.Tensor:
    """For a kernel that drops nothing."""
    return tf.constant([], tf.int32)
