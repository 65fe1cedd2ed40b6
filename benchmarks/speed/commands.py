"""Start-up and memory, of whole commands in processes of their own."""

import os
import subprocess
import sys
import time
from pathlib import Path


def _run(name: str, *flags: str, until: str = "") -> tuple[float, float]:
    """The seconds to the end, or to a line that starts with `until`; and the peak megabytes."""
    started, seconds = time.perf_counter(), 0.0
    command = [sys.executable, "-m", f"t2t.bin.t2t_{name}", *flags]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT) as process:
        for line in process.stdout or ():
            if until and not seconds and line.startswith(until.encode()):
                seconds = time.perf_counter() - started
        _, status, usage = os.wait4(process.pid, 0)
        process.returncode = status
    if status or (until and not seconds):
        raise RuntimeError(f"This has failed: {' '.join(command)}")
    return seconds or time.perf_counter() - started, usage.ru_maxrss / 1e3


def measure(folder: Path, run: str, source: str) -> None:
    print("\nWhole commands")
    flags = f"--gin_file={run}/config.gin", f"--output_dir={folder / 'run'}", "--train_steps=1"
    seconds, _ = _run("trainer", *flags, "--local_eval_frequency=0", until="step 1")
    print(f"  t2t-trainer, to the end of its first step: {seconds:.1f} s")
    lines = Path(source).read_bytes().splitlines(keepends=True)
    for part in lines[:1], lines, 10 * lines:
        (folder / "in").write_bytes(b"".join(part))
        files = f"--decode_from_file={folder / 'in'}", f"--decode_to_file={folder / 'out'}"
        seconds, peak = _run("decoder", f"--output_dir={run}", *files)
        print(f"  t2t-decoder, {len(part):,} line(s): {seconds:.1f} s, {peak:,.0f} MB")
