"""All op libraries at once: ours, and those that this process has loaded."""

import concurrent.futures
import logging
import os
from collections.abc import Iterator

from t2t import gpus
from t2t.ops import libraries, loader, toolchain

_log = logging.getLogger(__name__)


def _all() -> list[loader.Library]:
    every = [*libraries.BUILT_IN.values(), *loader.loaded()]
    return list({tuple(x.resolve() for x in each.sources): each for each in every}.values())


def build_all() -> None:
    """Builds what is missing, side by side, and tries any failed CUDA build again."""
    with concurrent.futures.ThreadPoolExecutor(min(os.cpu_count() or 1, 4)) as pool:
        builds = pool.map(lambda library: library.build(retry_cuda=True), _all())
        for library, build in zip(_all(), builds, strict=True):
            if build.cuda_error:
                _log.warning("The CUDA build of %s failed. %s", library.name, build.cuda_error)


def describe() -> Iterator[str]:
    yield f"cache: {loader.cache_dir()}"
    for name, compiler in ("C++", toolchain.find_cxx()), ("CUDA", toolchain.find_nvcc()):
        yield f"{name} compiler: {compiler.version if compiler else 'none found'}"
    yield from gpus.describe()
    for library in _all():
        if build := library.built():
            yield f"{library.name}: built for {' and '.join(build.devices)}, in {build.path}"
            if cause := library.why_not_on_gpu(build):
                yield f"{library.name}: runs only on the CPU, since {cause.splitlines()[0]}"
        else:
            yield f"{library.name}: not built"
