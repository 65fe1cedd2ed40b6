"""Our own op libraries, and the one place that chooses between a kernel and its plain twin."""

import contextlib
import contextvars
import functools
import logging
import os
import re
from collections.abc import Iterator
from typing import Any

import tensorflow as tf

from t2t.errors import UserError
from t2t.ops import compiling, loader, toolchain

_log = logging.getLogger(__name__)

BUILT_IN = {
    name: loader.Library(name, tuple(sorted((toolchain.KERNELS / name).glob("*.c[cu]"))))
    for name in ("automata", "ctc", "edit_distance", "lstm", "transducer", "layers")
}

_TWINS = contextvars.ContextVar("twins", default=False)


def _is_shut_in() -> bool:
    """Whether XLA would have to compile an op that is traced now."""
    return compiling.is_under_xla() and not compiling.can_leave_xla()


@functools.cache
def _module(name: str) -> Any:
    return loader.load(name, BUILT_IN[name].sources)


def kernels(name: str) -> Any:
    """For ops that have no twin."""
    if _is_shut_in():
        raise UserError(f"XLA cannot compile the ops of the library {name}. Pass --noxla_compile.")
    return _module(name)


@contextlib.contextmanager
def twins() -> Iterator[None]:
    """What is run or traced inside uses plain TensorFlow wherever a kernel has a twin."""
    token = _TWINS.set(True)
    try:
        yield
    finally:
        _TWINS.reset(token)


def kernels_unless_twin(name: str) -> Any:
    """None within `twins`, where XLA must hold it, with no compiler, or on `T2T_OPS_TWINS=1`."""
    if _TWINS.get() or _is_shut_in() or os.environ.get("T2T_OPS_TWINS") == "1":
        return None
    return _module_if_it_builds(name)


@functools.cache
def _module_if_it_builds(name: str) -> Any:
    try:
        return _module(name)
    except toolchain.BuildError as error:
        _log.warning(
            "Plain TensorFlow stands in for the %s kernels, and is slower. %s", name, error
        )
        return None


def holding(ops: set[str]) -> list[str]:
    """The names of our libraries, among those that are loaded, with any of these ops."""
    loaded = (each.name for each in loader.loaded() if each.name in BUILT_IN)
    return [name for name in loaded if any(hasattr(_module(name), op) for op in ops)]


def runs_on_gpu(name: str) -> bool:
    return "GPU" in loader.loaded_build(BUILT_IN[name]).devices


def integers(name: str, values: Any) -> tf.Tensor:
    """Widens any integers to int64, which cannot change one. Anything else is refused."""
    tensor = tf.convert_to_tensor(values, dtype_hint=tf.int64)
    if not tensor.dtype.is_integer and tensor.shape.num_elements() != 0:
        raise UserError(f"{name} must be integers, but has dtype {tensor.dtype.name}.")
    return tf.cast(tensor, tf.int64)


def floats(name: str, values: Any) -> tf.Tensor:
    """Kernels compute in float32."""
    tensor = tf.convert_to_tensor(values, dtype_hint=tf.float32)
    if not tensor.dtype.is_floating:
        raise UserError(f"{name} must be floats, but has dtype {tensor.dtype.name}.")
    return tf.cast(tensor, tf.float32)


def checked_lengths(name: str, lengths: Any, padded: tf.Tensor, axis: int = 1) -> tf.Tensor:
    """The kernels' check of lengths, for functions in plain TensorFlow. Returns int32."""
    if compiling.is_under_xla():  # The host would have to wait, to check what a model worked out.
        return tf.cast(lengths, tf.int32)
    lengths, shape = integers(name, lengths), tf.shape(padded, tf.int64)
    require(
        tf.reduce_all(tf.shape(lengths, tf.int64) == shape[:1]) & (tf.rank(lengths) == 1),
        f"Batch sizes differ: {name} must have one entry for each sequence, of which there are",
        shape[0],
    )
    require(
        (lengths >= 0) & (lengths <= shape[axis]),
        f"{name} must be from 0 to the padded size, which is",
        shape[axis],
    )
    return tf.cast(lengths, tf.int32)


def require(condition: tf.Tensor, message: str, *values: Any) -> None:
    """Raises InvalidArgumentError unless all of `condition` holds, and names the first sequence."""
    if _is_shut_in():  # XLA drops assertions.
        return
    rows = tf.reshape(condition, [-1, 1]) if condition.shape.rank == 0 else condition
    holds = tf.reduce_all(rows, tf.range(1, tf.rank(rows)))
    first = tf.argmin(tf.concat([tf.cast(holds, tf.float32), [0]], 0))  # A GPU takes no int32.
    if condition.shape.rank != 0:
        message, values = "Sequence {}: " + message, (first, *values)
    template = message + " {}" * (len(values) - message.count("{}"))

    all_hold, tensors = tf.reduce_all(holds), list(map(tf.convert_to_tensor, values))
    with compiling.outside_xla(), tf.device("CPU:0"):
        tf.debugging.Assert(all_hold, [tf.strings.format(template, tensors)])


@contextlib.contextmanager
def named_failures() -> Iterator[None]:
    """Turns a `require` that fails within a graph into its message."""
    try:
        yield
    except tf.errors.InvalidArgumentError as error:
        if found := re.search(r"assertion failed: \[(.*)\]", error.message):
            raise UserError(found[1].rstrip(".") + ".") from None
        raise
