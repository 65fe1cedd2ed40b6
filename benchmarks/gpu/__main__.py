"""Checks a GPU against the CPU, and times it beside PyTorch. Paste what it prints into a report.

    python -m benchmarks.gpu [--torch_python=PATH]
    python -m benchmarks.gpu --stablehlo=DIR    # Needs no GPU. Then, on one: python DIR/replay.py

PyTorch brings CUDA libraries of its own, so it may live in another environment.
"""

import argparse
import json
import subprocess
import sys
from pathlib import Path

from benchmarks.gpu import cases
from t2t import __version__, gpus, runtime


def _peer_seconds(python: str, device: str, small: bool) -> dict[str, dict[str, float]]:
    script = str(Path(__file__).with_name("peers.py"))
    command = [python, script, f"--device={device}", "--json", *["--small"] * small]
    done = subprocess.run(command, stdout=subprocess.PIPE, text=True)
    if done.returncode:
        print(f"PyTorch is left out, since it has failed under {python}.")
    return {} if done.returncode else json.loads(done.stdout)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--stablehlo", type=Path, help="Write the steps there, and stop.")
    parser.add_argument("--torch_python", default=sys.executable, help="One that has PyTorch.")
    parser.add_argument("--device", choices=["gpu", "cpu"], default="gpu", help="cpu tries this.")
    parser.add_argument("--small", action="store_true", help="Time only tiny cases.")
    given = parser.parse_args()
    runtime.tune_for_command()
    runtime.import_tensorflow()
    import tensorflow as tf

    from benchmarks.gpu import parity, stablehlo, timing
    from t2t.ops import inventory

    if given.stablehlo:
        gpus.use(0)
        stablehlo.write(given.stablehlo, given.small)
        return 0
    if given.device == "gpu" and (cause := gpus.trouble()):
        sys.exit(f"{cause} --stablehlo needs no GPU.")
    gpus.use(int(given.device == "gpu"))
    inventory.build_all()
    print(f"t2t {__version__}, TensorFlow {tf.__version__}", *inventory.describe(), sep="\n")

    failures = 0
    print(f"\nThe {given.device.upper()} against the CPU's plain path")
    for name, error, tolerance in parity.errors(f"{given.device.upper()}:0"):
        failures += not error <= tolerance
        print(
            f"  {'ok' if error <= tolerance else 'FAIL':<6}{name:<44}error {error:.1e}", flush=True
        )

    # First, since TensorFlow never gives memory back.
    peers = _peer_seconds(given.torch_python, given.device.replace("gpu", "cuda"), given.small)
    print(f"\nMilliseconds, as medians of {cases.ROUNDS}, with any gradient")
    for name, work in timing.works(given.small):
        seconds, theirs = cases.median_seconds(work), peers.get(name, {})
        shown = "".join(f"  PyTorch {mode} {1e3 * x:.2f}" for mode, x in theirs.items())
        shown += f"  {min(theirs.values()) / seconds:.2f} times its best" if theirs else ""
        print(f"  {name:<32}t2t {1e3 * seconds:.2f}{shown}", flush=True)
    return int(failures > 0)


if __name__ == "__main__":
    sys.exit(main())
