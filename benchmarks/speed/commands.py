"""Whole commands, timed from outside."""

import os
import re
import shutil
import statistics
import subprocess
import sys
import time
from pathlib import Path

from benchmarks.speed.sizes import SMALL
from benchmarks.speed.turns import Contender, Entry

_IMPORTS = {
    "import tensorflow": "import gc; gc.disable(); import tensorflow; print()",
    "the same without Keras": "import t2t; t2t.runtime.import_tensorflow(); print()",
}
_STEPS = 10, 110


def command(name: str, *flags: str) -> list[str]:
    return [sys.executable, "-m", f"t2t.bin.t2t_{name}", *flags]


def _to_first_line(words: list[str], line: str, variables: dict[str, str]) -> float:
    started, pipe, quiet = time.perf_counter(), subprocess.PIPE, subprocess.DEVNULL
    with subprocess.Popen(
        words, stdin=pipe, stdout=pipe, stderr=quiet, env=os.environ | variables
    ) as process:
        assert process.stdin and process.stdout
        with process.stdin:
            process.stdin.write(line.encode())
        answer, seconds = process.stdout.readline(), time.perf_counter() - started
    if process.returncode or not answer:
        raise RuntimeError(f"This has failed: {' '.join(words)}")
    return seconds


def start_up(run: str, line: str, folder: Path, rounds: int) -> None:
    """The first round, which fills the caches of bytecode and of graphs, is left out."""
    decoder = command("decoder", f"--output_dir={run}", "--decode_hparams=beam_size=4")
    every = {name: ([sys.executable, "-c", code], "", "") for name, code in _IMPORTS.items()}
    every["t2t-decoder"] = decoder, line, str(folder / "graphs")
    every["t2t-decoder, with no graph kept"] = decoder, line, ""
    own = {"PYTHONDONTWRITEBYTECODE": ""}
    if sys.dont_write_bytecode:
        own["PYTHONPYCACHEPREFIX"] = str(folder / "bytecode")
    times = [
        [_to_first_line(x, y, own | {"T2T_GRAPH_CACHE": kept}) for x, y, kept in every.values()]
        for _ in range(1 + rounds)
    ]
    print(f"\nFrom the command to its first line, with {run}")
    medians = [statistics.median(each) for each in zip(*times[1:], strict=True)]
    for name, seconds in zip(every, medians, strict=True):
        shares = (
            f"{seconds / medians[0]:.2f} times the first, {seconds / medians[1]:.2f} the second"
        )
        print(f"  {name:<34}{seconds:5.2f} s, {shares}")


def trainers(tmp_dir: str, folder: Path) -> list[Contender]:
    """A short run and a longer one on Multi30k, whose data is made here."""
    data = "--problem=translate_ende_multi30k", f"--data_dir={folder / 'data'}"
    subprocess.run(
        command("datagen", *data, f"--tmp_dir={tmp_dir}"), check=True, capture_output=True
    )
    return [
        Contender(f"t2t-trainer, {n} steps", "commands:trainer", [data, n, str(folder / "run")])
        for n in _STEPS
    ]


def trainer(data: list[str], steps: int, run: str) -> Entry:
    """It tells the target tokens of a run, padding not counted."""
    sizes = (
        f"num_hidden_layers={SMALL.layers},hidden_size={SMALL.hidden},filter_size={SMALL.filter},"
        f"num_heads={SMALL.heads},batch_size={SMALL.batch * SMALL.length}"
    )
    flags = "--hparams_set=transformer_base", f"--hparams={sizes}", "--local_eval_frequency=0"
    words = command("trainer", *data, *flags, f"--train_steps={steps}", f"--output_dir={run}")
    facts = {}

    def train() -> None:
        subprocess.run(words, check=True, capture_output=True)
        counts = re.findall(r'"tokens": (\d+)', Path(run, "metrics.jsonl").read_text())
        facts["tokens"] = sum(map(int, counts))
        shutil.rmtree(run)

    return train, lambda: facts
