"""Runs through JAX what `python -m benchmarks.gpu --stablehlo=DIR` wrote beside this file.

That checks and times the programs that XLA gets, and not TensorFlow's own runtime.
`benchmarks/gpu/peers.py` there times PyTorch.
"""

import argparse
import json
import sys
import time
from pathlib import Path

import jax
import numpy as np
from jax.extend import backend

from benchmarks.gpu import cases


def replay(path: Path, runs: bool) -> bool:
    """Returns whether it agrees with TensorFlow."""
    facts, device = json.loads(path.with_suffix(".json").read_text()), jax.devices()[0]
    # A GPU's compiler does not take this op, which changes nothing.
    text, started = path.read_text().replace("mhlo.copy", "stablehlo.convert"), time.perf_counter()
    program = device.client.compile_and_load(text, [device], backend.get_compile_options(1, 1))
    scratch = program.get_compiled_memory_stats().temp_size_in_bytes / 2**30
    seconds = time.perf_counter() - started
    shown = f"{path.stem:<22}compiled in {seconds:.0f} s, scratch {scratch:.2f} GiB"
    if not runs:
        print(shown, flush=True)
        return True
    random, arrays = np.random.default_rng(0), list(np.load(path.with_suffix(".npz")).values())
    arrays += [random.normal(**each).astype("f") for each in facts["drawn"]]
    given = jax.device_put(arrays, device)

    def run() -> np.ndarray:
        """A training step uses its variables up, and returns their new values after its result."""
        found, *updated = program.execute(given)
        fresh = iter(updated)
        given[:] = [next(fresh) if each.is_deleted() else each for each in given]
        return np.asarray(found)

    if facts["expected"] is None:
        print(f"{shown}, {1e3 * cases.median_seconds(run):.2f} ms", flush=True)
        return True
    agrees = np.allclose(found := run(), facts["expected"], rtol=1e-3)
    print(f"{shown}, {'ok' if agrees else 'FAIL'}: {found.tolist()} for {facts['expected']}")
    return agrees


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help="Such as training_128_x_32. By default, all.")
    parser.add_argument("--memory", action="store_true", help="Compile, and run nothing.")
    given, steps = parser.parse_args(), Path(__file__).with_name("steps")
    jax.config.update("jax_enable_x64", True)
    print(f"JAX {jax.__version__} on {jax.devices()[0].device_kind}")
    paths = [steps / f"{name}.mlir" for name in given.names] or sorted(steps.glob("*.mlir"))
    return int(not all([replay(path, not given.memory) for path in paths]))  # noqa: C419


if __name__ == "__main__":
    sys.exit(main())
