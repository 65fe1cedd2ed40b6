"""Compiles op libraries on first use, into a cache.

A build lives in `<cache>/<name>-<key>/<compilers>/`. The key covers the sources with their headers,
TensorFlow, the flags and the processor. The compilers have a level of their own, so that a machine
with none can use a build that was made ahead of time.
"""

import dataclasses
import hashlib
import logging
import os
import re
import shutil
import tempfile
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import filelock
import tensorflow as tf

from t2t import runtime, storage
from t2t.errors import UserError
from t2t.ops import toolchain
from t2t.ops.toolchain import BuildError, Compiler

_log = logging.getLogger(__name__)

_SUFFIXES = (".cc", ".cpp", ".cu", ".h", ".cuh")
_WHICH_NVCC = (
    "That of the extra gpu needs driver 580 and capability 7.5. Otherwise install an older CUDA "
    "toolkit, and name its nvcc in NVCC."
)
_FILE, _RECORD = "library.so", "build.json"


def cache_dir() -> Path:
    return (
        Path(os.environ.get("T2T_OPS_CACHE") or storage.cache_dir() / "ops").expanduser().absolute()
    )


def _digest(parts: Iterable[object]) -> str:
    return hashlib.sha256(repr(list(parts)).encode()).hexdigest()[:16]


def _with_headers(sources: Sequence[Path]) -> list[Path]:
    """Follows `#include "..."` beside each file and among our kernels."""
    files = list(sources)
    for file in files:
        for name in re.findall(r'^\s*#\s*include\s*"(.+?)"', file.read_text("latin-1"), re.M):
            places = ((folder / name).resolve() for folder in (file.parent, toolchain.KERNELS))
            found = next((path for path in places if path.is_file()), None)
            if found and found not in files:
                files.append(found)
    return files


@dataclasses.dataclass(frozen=True)
class Build:
    path: Path
    devices: list[str]
    compilers: list[str]
    cuda_error: str


@dataclasses.dataclass(frozen=True)
class Library:
    name: str
    sources: tuple[Path, ...]

    @classmethod
    def create(cls, name: str, sources: Iterable[str | os.PathLike[str]]) -> "Library":
        listed = [sources] if isinstance(sources, str | os.PathLike) else sources
        paths = tuple(Path(source).resolve() for source in listed)
        if not re.fullmatch(r"\w+", name):
            raise UserError(f"An op library's name is letters, digits and _, not {name!r}.")
        for path in paths:
            if not path.is_file() or path.suffix not in _SUFFIXES:
                raise UserError(
                    f"{path} must be a file that ends in one of {', '.join(_SUFFIXES)}."
                )
        if not any(path.suffix in (".cc", ".cpp") for path in paths):
            raise UserError(f"The op library {name} needs a .cc source.")
        return cls(name, paths)

    def _folder(self) -> Path:
        files = [(path.name, storage.sha256(path)) for path in _with_headers(self.sources)]
        # Where TensorFlow is installed changes nothing.
        abi = [flag for flag in tf.sysconfig.get_compile_flags() if not flag.startswith("-I")]
        flags = toolchain.cxx_flags(), toolchain.nvcc_flags(), abi
        key = files, tf.__version__, tf.version.GIT_VERSION, flags, toolchain.processor()
        return cache_dir() / f"{self.name}-{_digest(key)}"

    @property
    def has_cuda(self) -> bool:
        return any(path.suffix == ".cu" for path in self.sources)

    def _compilers(self, with_cuda: bool) -> tuple[Compiler | None, Compiler | None]:
        return toolchain.find_cxx(), toolchain.find_nvcc() if with_cuda and self.has_cuda else None

    def built(self, with_cuda: bool = True) -> Build | None:
        """The build that `build` would return without compiling."""
        compilers = self._compilers(with_cuda)
        folders = self._folder().glob(_digest(compilers) if compilers[0] else "[0-9a-f]*")
        every = filter(None, map(_read_build, sorted(folders)))
        builds = (each for each in every if with_cuda or "GPU" not in each.devices)
        return max(builds, key=lambda build: len(build.devices), default=None)

    def build(self, retry_cuda: bool = False, with_cuda: bool = True) -> Build:
        def usable() -> Build | None:
            found = self.built(with_cuda)
            return None if found and found.cuda_error and retry_cuda and cxx else found

        cxx, nvcc = self._compilers(with_cuda)
        if found := usable():
            return found
        if cxx is None:
            raise BuildError(
                f"The op library {self.name} needs a C++17 compiler, and none was found. Install "
                "g++, as with `apt install g++`, or name a compiler in CXX."
            )
        folder = self._folder()
        try:
            folder.mkdir(parents=True, exist_ok=True)
            # The system frees this lock if its holder dies.
            with filelock.FileLock(folder / ".lock"):
                return usable() or self._compile(cxx, nvcc, folder)
        except OSError as error:
            raise BuildError(
                f"Cannot build in {folder}: {error.strerror}. T2T_OPS_CACHE names another place."
            ) from None

    def why_not_on_gpu(self, build: Build) -> str:
        """Empty if its CUDA kernels can run, or if there are none or no GPU."""
        if build.cuda_error:
            return f"its CUDA build failed. {build.cuda_error}"
        if not (self.has_cuda and runtime.has_gpu()):
            return ""
        if "GPU" not in build.devices:
            return f"no nvcc suits this GPU and driver. {_WHICH_NVCC}"
        failure = toolchain.trial_launch(build.path)
        return failure and f"a trial launch failed: {failure}."

    def _compile(self, cxx: Compiler, nvcc: Compiler | None, folder: Path) -> Build:
        _log.info("Compiling the op library %s. This happens once.", self.name)
        for stale in folder.glob(f".*{storage.PARTIAL_SUFFIX}"):
            shutil.rmtree(stale, ignore_errors=True)
        destination, cuda_error = folder / _digest((cxx, nvcc)), ""
        with tempfile.TemporaryDirectory(storage.PARTIAL_SUFFIX, ".", folder) as scratch:
            library = Path(scratch, _FILE)
            try:
                toolchain.build(cxx, nvcc, self.sources, library)
            except BuildError as error:
                if nvcc is None:
                    raise
                cuda_error, nvcc = str(error), None
                toolchain.build(cxx, None, self.sources, library)
            record = {
                "devices": ["CPU", *(["GPU"] if nvcc else [])],
                "compilers": [each.version for each in (cxx, nvcc) if each],
                "cuda_error": cuda_error,
            }
            destination.mkdir(exist_ok=True)
            for made in Path(scratch).glob("*.so"):
                made.replace(destination / made.name)
        storage.write_json(
            destination / _RECORD, record | {"sha256": storage.sha256(destination / _FILE)}
        )
        return Build(destination / _FILE, **record)  # type: ignore[arg-type]


def _read_build(folder: Path) -> Build | None:
    """None also for a damaged one, since loading a cut-off library can crash the process."""
    try:
        record = storage.read_json(folder / _RECORD)
        is_whole = record.pop("sha256", None) == storage.sha256(folder / _FILE)
    except (OSError, UserError):
        return None
    return Build(folder / _FILE, **record) if is_whole else None


_loaded: dict[Library, tuple[Any, Build]] = {}


def load(name: str, sources: Iterable[str | os.PathLike[str]]) -> Any:
    """Returns a module with a function for each op in the sources, as `tf.load_op_library` does.

    `.cc` files are compiled by g++. Where nvcc is found, `.cu` files are too, and the `.cc` files
    see `T2T_CUDA` defined. If that fails, or a trial launch does, the library is built for the CPU,
    with a warning.

    Args:
        name: Letters, digits and `_`.
        sources: The paths of its `.cc` and `.cu` files.
    """
    library = Library.create(name, sources)
    if library not in _loaded:
        build = library.build()
        if cause := library.why_not_on_gpu(build):
            _log.warning("The op library %s runs only on the CPU, since %s", name, cause)
            build = library.build(with_cuda=False) if "GPU" in build.devices else build
        try:
            _loaded[library] = tf.load_op_library(str(build.path)), build
        except tf.errors.OpError as error:
            raise UserError(f"Cannot load the op library {name}: {error.message}") from None
    return _loaded[library][0]


def loaded_build(library: Library) -> Build:
    return _loaded[Library.create(library.name, library.sources)][1]


def loaded() -> list[Library]:
    return list(_loaded)
