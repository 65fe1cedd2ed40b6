"""The compilers, their flags, and the commands that turn sources into an op library."""

import ctypes
import dataclasses
import functools
import os
import platform
import re
import shlex
import shutil
import subprocess
from collections.abc import Sequence
from pathlib import Path

import tensorflow as tf

from t2t import gpus, runtime
from t2t.errors import UserError

KERNELS, TRIAL = Path(__file__).parent / "kernels", "trial.so"

_CXX_FLAGS = (
    *("-O3", "-fPIC", "-DNDEBUG", "-w"),
    # These let loops with selects and sums become vector code. They keep NaN and infinity.
    *("-fno-math-errno", "-fno-trapping-math", "-fopenmp-simd"),
)
_NVCC_FLAGS = "-O3", "-std=c++17", "-Xcompiler=-fPIC"
# With no GPU at hand: machine code for Ampere, Ada and Hopper, and PTX for the others.
_ANY_GPU = (75, "compute"), (80, "sm"), (90, "sm")


class BuildError(UserError):
    """A compiler is missing, or has failed."""


@dataclasses.dataclass(frozen=True)
class Compiler:
    command: tuple[str, ...]
    version: str
    flags: tuple[str, ...] = ()


def _find(variable: str, *defaults: str) -> Compiler | None:
    """An environment variable that is set names the only candidate."""
    for candidate in [os.environ[variable]] if variable in os.environ else defaults:
        words = shlex.split(candidate)
        if words and (path := shutil.which(words[0])):
            return _identified((path, *words[1:]), Path(path).stat().st_mtime_ns)
    return None


@functools.cache
def _identified(command: tuple[str, ...], changed: int) -> Compiler:
    try:
        output = subprocess.run([*command, "--version"], capture_output=True, text=True).stdout
    except OSError as error:
        output = str(error)
    return Compiler(command, next((x for x in output.splitlines() if re.search(r"\d\.\d", x)), ""))


def find_cxx() -> Compiler | None:
    return _find("CXX", "g++", "c++")


def find_nvcc() -> Compiler | None:
    """The first whose code the driver and the GPUs can run, with the flags for those."""
    places = ["nvcc", "/usr/local/cuda/bin/nvcc", *map(shlex.quote, gpus.installed("bin/nvcc"))]
    for nvcc in filter(None, (_find("NVCC", each) for each in places)):
        if targets := _targets(nvcc, gpus.driver()):
            flags = (f"-gencode=arch=compute_{arch},code={kind}_{arch}" for arch, kind in targets)
            return dataclasses.replace(nvcc, flags=tuple(flags))
    return None


@functools.cache
def _targets(nvcc: Compiler, driver: gpus.Driver | None) -> Sequence[tuple[int, str]]:
    """A driver runs machine code of its own major version of CUDA, and no PTX of a later one."""
    if not driver or not driver.gpus:
        return _ANY_GPU
    found = re.search(r"(\d+)\.(\d+)", nvcc.version)
    version = (int(found[1]), int(found[2])) if found else driver.cuda
    try:
        known = [int(x) for x in re.findall(r"_(\d+)\b", _run([*nvcc.command, "--list-gpu-arch"]))]
    except BuildError:
        return ()
    targets = set()
    for capability in (each.capability for each in driver.gpus):
        arch = max((each for each in known if each <= capability), default=0)
        is_native = arch // 10 == capability // 10
        if not arch or version[0] > driver.cuda[0] or (version > driver.cuda and not is_native):
            return ()
        targets.add((arch, "sm" if is_native else "compute"))
    return sorted(targets)


def cxx_flags() -> list[str]:
    """`T2T_OPS_PORTABLE=1` keeps to the instructions that the whole architecture has."""
    native = {"x86_64": ["-march=native"], "aarch64": ["-mcpu=native"]}.get(platform.machine(), [])
    extra = shlex.split(os.environ.get("T2T_OPS_CXXFLAGS", ""))
    return [*_CXX_FLAGS, *([] if os.environ.get("T2T_OPS_PORTABLE") == "1" else native), *extra]


def nvcc_flags() -> list[str]:
    return [*_NVCC_FLAGS, *shlex.split(os.environ.get("T2T_OPS_NVCCFLAGS", ""))]


def processor() -> str:
    """What code that was built with `cxx_flags` depends on."""
    is_native = any(flag.endswith("=native") for flag in cxx_flags())
    return runtime.processor() if is_native else platform.machine()


def build(cxx: Compiler, nvcc: Compiler | None, sources: Sequence[Path], library: Path) -> None:
    """With nvcc, the `.cu` sources are linked in and the others see `T2T_CUDA` defined.

    Beside the library it then puts a small one, built the same way, for `trial_launch`.
    """
    includes, cuda = [f"-I{KERNELS}"], []
    if nvcc:
        compiler = *nvcc.command, *nvcc.flags, *nvcc_flags(), *includes
        trial = str(KERNELS / "common/trial.cu"), "-o", str(library.with_name(TRIAL))
        for index, source in enumerate(path for path in sources if path.suffix == ".cu"):
            cuda.append(str(library.with_name(f"{index}.o")))
            _run([*compiler, "-c", str(source), "-o", cuda[-1]])
        _run([*compiler, "-shared", *cuda_library_flags(nvcc), *trial])
        # The static runtime lets the library load on a machine with no GPU.
        cuda += ["-DT2T_CUDA", *cuda_library_flags(nvcc), "-lcudart_static", "-ldl", "-lrt"]
    plain = [str(path) for path in sources if path.suffix in (".cc", ".cpp")]
    compiling = [*tf.sysconfig.get_compile_flags(), *cxx_flags(), *includes]
    linking = [*cuda, *tf.sysconfig.get_link_flags(), "-o", str(library)]
    _run([*cxx.command, "-shared", *compiling, *plain, *linking])


def trial_launch(library: Path) -> str:
    """Runs a kernel on each GPU that TensorFlow uses. Returns why that failed, if it did."""
    launch = ctypes.CDLL(str(library.with_name(TRIAL))).T2tTrialLaunch
    launch.restype = ctypes.c_char_p
    indices = (int(x.name.rpartition(":")[2]) for x in tf.config.get_visible_devices("GPU"))
    return next(filter(None, map(launch, indices)), b"").decode()


def cuda_library_flags(nvcc: Compiler) -> list[str]:
    """Asks nvcc where its libraries are, since it may be a script in another place."""
    plan = _run([*nvcc.command, "--dryrun", "-shared", "nothing.o"])
    folders = dict.fromkeys(Path(x) for x in re.findall(r'-L"?([^"\s]+)', plan))
    # Toolkits from pip and conda keep in lib what nvcc expects in lib64.
    return [f"-L{each}" for folder in folders for each in (folder, folder.with_name("lib"))]


def _run(command: list[str]) -> str:
    try:
        done = subprocess.run(
            command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, errors="replace"
        )
    except OSError as error:
        raise BuildError(f"Cannot run {command[0]}: {error.strerror}.") from None
    if done.returncode:
        lines = done.stdout.strip().splitlines()
        first = next((i for i, line in enumerate(lines) if "error" in line), 0)
        shown = "\n".join(line[:300] for line in lines[first : first + 8])
        raise BuildError(f"{Path(command[0]).name} failed with status {done.returncode}:\n{shown}")
    return done.stdout
