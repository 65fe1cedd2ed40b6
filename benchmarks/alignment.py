"""How well `t2t-decoder --align` places the digits of speech_fsdd_connected."""

import argparse
import collections
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

import soundfile

from t2t import runtime


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run", help="A run of fsdd_word_times.gin or fsdd_connected.gin.")
    parser.add_argument("--tmp_dir", required=True, help="Where its recordings are.")
    parser.add_argument("--split", choices=["eval", "test"], default="test")
    flags = parser.parse_args()
    runtime.import_tensorflow()
    from t2t import registry
    from t2t.data_generators.writing.generation import Generation
    from t2t.experiment.run_dir import RunDir

    corpus, spans, lines = RunDir(flags.run).corpus(), {}, []
    problem = registry.problem(corpus.problem, **corpus.manifest["given_options"])
    with tempfile.TemporaryDirectory() as scratch:
        generation = Generation(
            problem, Path(scratch), Path(flags.tmp_dir), corpus.manifest["seed"]
        )
        for sample in generation.samples(flags.split, "recordings"):
            path = Path(scratch, f"{sample['name']}.wav")
            soundfile.write(path, *sample["inputs"], subtype="FLOAT")
            spans[path.stem] = sample["spans"]
            lines.append(f"{path}\t{sample['targets']}\n")
        decoder = [sys.executable, "-m", "t2t.bin.t2t_decoder", f"--output_dir={flags.run}"]
        ctm = subprocess.check_output([*decoder, "--align"], input="".join(lines), text=True)
    found = collections.defaultdict(list)
    for name, _, start, duration, _ in map(str.split, ctm.splitlines()):
        found[name].append((float(start), float(start) + float(duration)))
    pairs = [pair for name in found for pair in zip(found[name], spans[name], strict=True)]
    inside = sum(start <= sum(ours) / 2 <= end for ours, (start, end) in pairs)
    errors = [abs(a - b) for pair in pairs for a, b in zip(*pair, strict=True)]
    digits = sum(map(len, spans.values()))
    print(f"{inside / digits:.2%} of {digits} digits have their midpoint inside the true span.")
    mean, median = (1000 * f(errors) for f in (statistics.mean, statistics.median))
    print(f"A start or an end is off by {mean:.0f} ms on average, with a median of {median:.0f}.")


if __name__ == "__main__":
    main()
