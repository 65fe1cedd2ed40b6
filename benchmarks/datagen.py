"""Shows how the time and memory of `t2t-datagen` grow with the corpus.

    python benchmarks/datagen.py --tmp_dir=DIR

The corpus is Multi30k's training set, fetched into `DIR/multi30k`, and then repeated. In each
further copy one word of every sentence gets a new ending, so the set of words grows too.
"""

import argparse
import os
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from t2t.data_generators.text_files import read_lines

COPIES = (1, 3, 10)


def datagen(*flags: str) -> tuple[float, float]:
    """Returns the command's seconds and its peak memory in MB."""
    started = time.perf_counter()
    command = [sys.executable, "-m", "t2t.bin.t2t_datagen", "--verbosity=error", *flags]
    _, status, usage = os.wait4(subprocess.Popen(command).pid, 0)
    if status:
        sys.exit("t2t-datagen failed.")
    return time.perf_counter() - started, usage.ru_maxrss / 1024


def write_corpus(source: Path, path: Path, copies: int, lines: int | None = None) -> None:
    generator = random.Random(0)
    with path.open("w", encoding="utf-8") as file:
        for copy in range(copies):
            for line in list(read_lines(source))[:lines]:
                words = line.split()
                if copy:
                    words[generator.randrange(len(words))] += chr(ord("a") + copy)
                print(*words, file=file)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tmp_dir", required=True)
    tmp_dir = parser.parse_args().tmp_dir
    with tempfile.TemporaryDirectory() as scratch:
        datagen(
            "--problem=translate_ende_multi30k", f"--tmp_dir={tmp_dir}", f"--data_dir={scratch}"
        )

        def measure(copies: int, lines: int | None = None) -> tuple[float, float]:
            paths = [Path(scratch, f"train.{language}") for language in ("en", "de")]
            for path in paths:
                write_corpus(Path(tmp_dir, "multi30k/raw", f"{path.name}.gz"), path, copies, lines)
            return datagen(
                "--problem=text2text_files",
                f"--gin_param=Text2TextFiles.train = {tuple(map(str, paths))}",
                f"--data_dir={scratch}/{copies}-{lines}",
            )

        start_up, base_memory = measure(1, lines=10)
        print(f"start-up (10 pairs): {start_up:.1f} s, {base_memory:.0f} MB")
        for copies in COPIES:
            seconds, memory = measure(copies)
            each = (seconds - start_up) / copies
            print(f"{copies:>2} x Multi30k: {seconds:.1f} s ({each:.1f} s a copy), {memory:.0f} MB")


if __name__ == "__main__":
    main()
