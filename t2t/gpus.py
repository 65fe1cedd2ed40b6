"""NVIDIA's driver and libraries, and which GPUs a process uses. Importing this starts nothing."""

import contextlib
import ctypes
import functools
import glob
import logging
import os
import sys
from collections.abc import Iterator
from typing import NamedTuple

from t2t.errors import UserError

_log = logging.getLogger(__name__)

# TensorFlow 2.21 uses a GPU only if the first seven load. It needs the last for several.
_LIBRARIES = (
    *("cudart.so.12", "cublasLt.so.12", "cublas.so.12", "cufft.so.11", "cusparse.so.12"),
    *("cusolver.so.11", "cudnn.so.9", "nccl.so.2"),
)
_INSTALL = 'In a clone of t2t, run: pip install ".[gpu]"'
_MAJOR, _MINOR = 75, 76  # Attributes of a device, from cuda.h.


class Gpu(NamedTuple):
    name: str
    capability: int  # 90 is 9.0.


class Driver(NamedTuple):
    cuda: tuple[int, int]  # The newest version that it runs.
    gpus: tuple[Gpu, ...]  # Those that CUDA_VISIBLE_DEVICES leaves.


@functools.cache
def driver() -> Driver | None:
    try:
        cuda = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return None

    def number(function: str, *arguments: int) -> int:
        getattr(cuda, function)(ctypes.byref(value := ctypes.c_int()), *arguments)
        return value.value

    gpus, version = [], number("cuDriverGetVersion")
    for index in range(0 if cuda.cuInit(0) else number("cuDeviceGetCount")):
        device, name = number("cuDeviceGet", index), ctypes.create_string_buffer(256)
        cuda.cuDeviceGetName(name, len(name), device)
        major, minor = (number("cuDeviceGetAttribute", each, device) for each in (_MAJOR, _MINOR))
        gpus.append(Gpu(name.value.decode(), 10 * major + minor))
    return Driver((version // 1000, version % 1000 // 10), tuple(gpus))


def present() -> tuple[Gpu, ...]:
    return found.gpus if (found := driver()) else ()


def installed(pattern: str) -> list[str]:
    """The files that NVIDIA's Python packages have under this pattern."""
    roots = (glob.escape(os.path.abspath(each)) for each in sys.path)
    return [path for root in roots for path in sorted(glob.glob(f"{root}/nvidia/*/{pattern}"))]


@functools.cache
def load_libraries() -> list[str]:
    """Returns those that are missing. By itself, TensorFlow would not find pip's cusolver."""
    missing = []
    for name in (f"lib{each}" for each in _LIBRARIES):
        try:
            ctypes.CDLL([*installed(f"lib/{name}"), name][0])
        except OSError:
            missing.append(name)
    return missing


def trouble() -> str:
    """Why TensorFlow has no GPU. It is empty if it has one."""
    import tensorflow as tf

    if tf.config.list_physical_devices("GPU"):
        return ""
    if not driver():
        return "There is no NVIDIA driver."
    if not present():
        shown = os.environ.get("CUDA_VISIBLE_DEVICES")
        hint = "See nvidia-smi" if shown is None else f"CUDA_VISIBLE_DEVICES is {shown!r}"
        return f"The NVIDIA driver shows no GPU. {hint}."
    cause = "TF_CPP_MIN_LOG_LEVEL=0 with --verbosity=debug may say why."
    if missing := load_libraries():
        cause = f"it lacks {', '.join(missing)}. {_INSTALL}"
    return f"TensorFlow cannot use the {present()[0].name}: {cause}"


def use(count: int | None, every: bool = False) -> list[str]:
    """Leaves TensorFlow `count` GPUs, by default one if it has one, or `every` one. Returns names.

    Call it before any op has run.
    """
    import tensorflow as tf

    found = tf.config.list_physical_devices("GPU")
    if (count or 0) > len(found):
        cause = trouble() or f"This process has {len(found)}."
        raise UserError(
            f"--worker_gpu is {count}, and there are not so many GPUs. {cause.rstrip('.')}. "
            "--worker_gpu=0 keeps to the CPU, and there --logical_cpus=N makes N devices."
        )
    used = [] if count == 0 else found if every else found[: count or 1]
    if used != tf.config.get_visible_devices("GPU"):
        tf.config.set_visible_devices(used, "GPU")
    return [tf.config.experimental.get_device_details(x).get("device_name", x.name) for x in used]


def warn_if_unusable() -> None:
    """For a user who has not chosen the CPU."""
    is_hidden = os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1")
    if driver() and not is_hidden and (cause := trouble()):
        _log.warning("This runs on the CPU. %s", cause)


@contextlib.contextmanager
def out_of_memory(advice: str) -> Iterator[None]:
    import tensorflow as tf

    try:
        yield
    except tf.errors.ResourceExhaustedError:
        raise UserError(f"The device has run out of memory. {advice}") from None


def describe() -> Iterator[str]:
    found = driver()
    yield "NVIDIA driver: " + ("for CUDA {}.{}".format(*found.cuda) if found else "none found")
    yield from (f"GPU: {each.name}, capability {each.capability / 10}" for each in present())
    missing = load_libraries()
    yield "CUDA libraries: " + (f"{', '.join(missing)} missing" if missing else "all load")
    cause = trouble()
    yield f"TensorFlow sees no GPU. {cause}" if cause else "TensorFlow sees a GPU"
