"""Training throughput from one worker to two, at one core each, through `t2t-launch`.

Two separate jobs of one worker show what this machine's two cores can give at most.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

_WARM_UP = 5


def start(folder: Path, name: str, cores: list[int], batch: int, steps: int) -> subprocess.Popen:
    """Starts a job with a worker on each core."""
    flags = [
        *(
            "--problem=algorithmic_copy",
            f"--data_dir={folder}/data",
            f"--output_dir={folder / name}",
        ),
        *(f"--train_steps={steps}", "--log_step_count_steps=1", "--local_eval_frequency=0"),
        *("--hparams_set=transformer_tiny", f"--hparams=batch_size={batch}", "--verbosity=error"),
    ]
    launch = [sys.executable, "-m", "t2t.bin.t2t_launch", f"--workers={len(cores)}"]
    return subprocess.Popen(
        [*launch, "--verbosity=error", "--", *flags],
        preexec_fn=lambda: os.sched_setaffinity(0, cores),
    )


def speed(folder: Path, name: str, process: subprocess.Popen) -> float:
    if process.wait():
        sys.exit(f"The run {name} failed.")
    lines = (folder / name / "metrics.jsonl").read_text().splitlines()[_WARM_UP:]
    return statistics.median(json.loads(line)["tokens_per_second"] for line in lines)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--batch_size", type=int, default=4096, help="The global batch, in tokens.")
    parser.add_argument("--steps", type=int, default=30)
    parser.add_argument("--rounds", type=int, default=2)
    flags = parser.parse_args()
    cores = sorted(os.sched_getaffinity(0))[:2]
    if len(cores) < 2:
        sys.exit("This needs two cores.")
    jobs = {"one worker": [cores[:1]], "two workers": [cores], "two jobs": [cores[:1], cores[1:]]}
    speeds: dict[str, list[float]] = {kind: [] for kind in jobs}
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        datagen = [sys.executable, "-m", "t2t.bin.t2t_datagen", "--problem=algorithmic_copy"]
        subprocess.run([*datagen, f"--data_dir={folder}/data", "--verbosity=error"], check=True)
        for turn in range(flags.rounds):
            for kind, groups in jobs.items():
                names = {f"{kind} {turn} {group}": group for group in groups}
                running = {
                    k: start(folder, k, x, flags.batch_size, flags.steps) for k, x in names.items()
                }
                speeds[kind].append(sum(speed(folder, *each) for each in running.items()))
    for kind, values in speeds.items():
        ratio = statistics.mean(values) / statistics.mean(speeds["one worker"])
        print(f"{kind:<12} {', '.join(f'{x:,.0f}' for x in values)} tokens/s: {ratio:.2f} times")


if __name__ == "__main__":
    main()
