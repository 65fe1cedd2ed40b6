"""Runs a graph on several batches at once, with a core for each.

An op of a small model is over in microseconds, so threads that share it mostly wait.
"""

import collections
import contextlib
import contextvars
import ctypes
import functools
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import tensorflow as tf

from t2t.ops import fused, libraries, loader

# Each holds a batch in memory.
_MOST_LANES = 16


def lanes() -> int:
    """How many batches can run at once. Only our kernels can keep to one thread."""
    if fused.kernels() is None:
        return 1
    asked = tf.config.threading.get_intra_op_parallelism_threads()
    asked = asked or int(os.environ.get("TF_NUM_INTRAOP_THREADS") or 0)
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return min(asked or cores or 1, _MOST_LANES)


@functools.cache
def _library() -> Any:
    # This kind keeps Python's lock during a call, which is far shorter than getting that back.
    return ctypes.PyDLL(str(loader.loaded_build(libraries.BUILT_IN["layers"]).path))


@functools.cache
def _threads(count: int) -> ThreadPoolExecutor:
    return ThreadPoolExecutor(count, "lane")


@contextlib.contextmanager
def counted() -> Iterator[None]:
    """Around any call of a graph. While it is the only one, its kernels take all the cores."""
    count = _library().T2tCountGraphs if fused.kernels() else lambda change: None
    count(1)
    try:
        yield
    finally:
        count(-1)


def results(graph: Callable[..., Any], every: Iterable[Sequence[Any]]) -> Iterator[Any]:
    """Yields `graph(*arguments)` for each, in order. It takes only a few ahead."""
    started, most, threads = collections.deque[Future](), 2 * lanes(), _threads(lanes())
    try:
        for arguments in every:
            started.append(threads.submit(contextvars.copy_context().run, graph, *arguments))
            if len(started) >= most:
                yield started.popleft().result()
        while started:
            yield started.popleft().result()
    finally:
        for each in started:
            each.cancel()
