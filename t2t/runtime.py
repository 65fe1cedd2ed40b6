"""Starting TensorFlow quietly, and what the machine can do. Importing this starts nothing."""

import atexit
import contextlib
import ctypes
import functools
import gc
import logging
import os
import platform
import re
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

from t2t import gpus, graph_cache

_log = logging.getLogger(__name__)

_KERAS = "keras.src.optimizers"


@functools.cache
def import_tensorflow() -> None:
    """Imports TensorFlow with our defaults. Its start-up messages go to the debug log."""
    if gpus.present():
        gpus.load_libraries()
        os.environ.setdefault("TF_FORCE_GPU_ALLOW_GROWTH", "true")
    if "tensorflow" not in sys.modules:
        os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
        # On one core, a `tf.cond` within a loop would wait for ever for a second thread.
        if hasattr(os, "sched_getaffinity") and len(os.sched_getaffinity(0)) == 1:
            os.environ.setdefault("TF_NUM_INTEROP_THREADS", "2")
        if cpu_has_bfloat16():
            os.environ.setdefault("TF_ENABLE_ONEDNN_OPTS", "1")
        graph_cache.turn_on(processor())
        with _captured_stderr(), _only_what_is_needed():
            import tensorflow as tf

            tf.config.list_physical_devices()
        tf.get_logger().setLevel(logging.ERROR)
    # Otherwise a GPU would round the sides of a float32 product to 11 bits.
    sys.modules["tensorflow"].config.experimental.enable_tensor_float_32_execution(False)


@contextlib.contextmanager
def _only_what_is_needed() -> Iterator[None]:
    """Searching for garbage among objects that will live on takes a third of an import's time.

    Keras takes a fifth. TensorFlow tries to import it, and `tf.keras` does so when it is used.
    """
    was_enabled = gc.isenabled()
    gc.disable()
    sys.modules.setdefault(_KERAS, None)  # type: ignore[arg-type]
    try:
        yield
    finally:
        if sys.modules[_KERAS] is None:
            del sys.modules[_KERAS]
        if was_enabled:
            gc.enable()


def tune_for_command() -> None:
    """Changes the whole process, so commands call it and the library does not."""
    _keep_freed_memory()
    gc.set_threshold(100_000)  # Tracing makes objects by the million, and frees few.
    atexit.register(gc.freeze)  # Otherwise Python searches all of them, again and again, to exit.


@contextlib.contextmanager
def _captured_stderr() -> Iterator[None]:
    """Holds back what native code writes to descriptor 2, and shows it only on a failure."""
    sys.stderr.flush()
    with tempfile.TemporaryFile() as held:
        original = os.dup(2)
        os.dup2(held.fileno(), 2)
        level = logging.ERROR
        try:
            yield
            level = logging.DEBUG
        finally:
            sys.stderr.flush()
            os.dup2(original, 2)
            os.close(original)
            held.seek(0)
            if text := held.read().decode(errors="replace").strip():
                _log.log(level, "TensorFlow wrote:\n%s", text)


def _keep_freed_memory() -> None:
    """Stops glibc from handing large freed blocks back to the kernel.

    Each step frees and allocates the same tensors, and would fault all their pages in again.
    """
    if platform.libc_ver()[0] != "glibc":
        return
    trim_threshold, mmap_max = -1, -4  # From malloc.h.
    libc = ctypes.CDLL(None)
    libc.mallopt(trim_threshold, 2**31 - 1)
    libc.mallopt(mmap_max, 0)


@functools.cache
def processor() -> str:
    """Its name and its instructions, on which native code depends."""
    try:
        first = Path("/proc/cpuinfo").read_text().partition("\n\n")[0]
    except OSError:
        return f"{platform.machine()} {platform.processor()}"
    return " ".join(re.findall(r"^(?:flags|Features|model name|CPU part)\s*:(.*)", first, re.M))


@functools.cache
def cpu_has_bfloat16() -> bool:
    """Whether the processor multiplies bfloat16 natively."""
    return bool({*processor().split()} & {"avx512_bf16", "amx_bf16"})


def int16_is_faster() -> bool:
    """Whether the processor multiplies more of those than floats. With AVX-512 it need not."""
    return {*processor().split()} & {"avx2", "avx512f"} == {"avx2"}


def start(worker_gpu: int | None) -> None:
    """Imports TensorFlow for a command that uses one GPU at most."""
    import_tensorflow()
    if names := gpus.use(worker_gpu and 1):
        _log.info("Devices: %s.", names[0])
    elif worker_gpu is None:
        gpus.warn_if_unusable()


def has_gpu() -> bool:
    import tensorflow as tf

    return bool(tf.config.get_visible_devices("GPU"))


def bfloat16_is_faster() -> bool:
    """Whether the device that will train runs bfloat16 faster than float32."""
    import tensorflow as tf

    if visible := tf.config.get_visible_devices("GPU"):
        details = tf.config.experimental.get_device_details(visible[0])
        return tuple(details.get("compute_capability", (0, 0))) >= (8, 0)
    return cpu_has_bfloat16() and os.environ.get("TF_ENABLE_ONEDNN_OPTS") != "0"
