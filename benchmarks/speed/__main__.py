"""Times t2t beside PyTorch, Transformers, CTranslate2, llama.cpp and onnxruntime, in one run.

    pip install torch ctranslate2 transformers gguf onnxruntime
    python -m benchmarks.speed --run=DIR --prose=FILE

llama.cpp's llama-server must be on the PATH.
"""

import argparse
import statistics
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

from benchmarks.speed import commands, costs, public, random_weights, real_weights, serving, turns
from benchmarks.speed.sizes import TRAINING
from benchmarks.speed.texts import Texts
from t2t import storage

_ON_REQUEST = "long", "tuning", "random"
_OF_A_RUN = "run", "server"


def baum_welch(rounds: int) -> None:
    both = [turns.Contender(f"t2t {x}", "sums:loss_and_gradient", [x]) for x in (False, True)]
    ctc, general = turns.race(both, rounds).values()
    if abs(ctc.facts["loss"] - general.facts["loss"]) > 0.01:
        raise RuntimeError("The two do not give the same loss.")
    fast, slow = (1e3 * statistics.median(each.seconds) for each in (ctc, general))
    print(f"\nCTC: {fast:.1f} ms. By Baum-Welch: {slow:.1f} ms, {slow / fast:.1f} times as long.")


def parts(given: argparse.Namespace) -> dict[str, Callable[[Path], object]]:
    """Each takes an empty folder."""
    texts, models, rounds = Texts(given.tmp_dir, given.prose), given.models, given.rounds

    def run_of(name: str) -> str:
        return public.prepared(name, models)[0]

    def server(_: Path) -> None:
        serving.measure(given.run, texts.tokenized()[0], "int8", rounds)
        serving.measure(run_of(public.T5_SMALL), texts.requests()[0], "int8", rounds)

    def quality(_: Path) -> None:
        runs = {x: run_of(x) for x in (public.SMOL, public.BERT, public.T5_SMALL, public.FLAN)}
        costs.measure(texts, given.run, runs, given.precisions)

    return {
        "start": lambda x: commands.start_up(
            run_of(public.T5_SMALL), texts.requests()[0][0], x, rounds
        ),
        "run": lambda x: real_weights.own_run(given.run, texts, x, rounds),
        "t5": lambda _: real_weights.t5(public.T5_SMALL, texts, models, rounds),
        "flan": lambda _: real_weights.t5(public.FLAN, texts, models, rounds),
        "smol": lambda _: real_weights.smol(texts, models, rounds),
        "bert": lambda _: real_weights.bert(texts, models, rounds),
        "small": lambda x: random_weights.training(
            "small", TRAINING["small"], rounds, commands.trainers(given.tmp_dir, x)
        ),
        "base": lambda _: random_weights.training("base", TRAINING["base"], rounds),
        "long": lambda _: random_weights.training("long", TRAINING["long"], rounds),
        "tuning": lambda _: random_weights.tuning(rounds),
        "random": lambda x: random_weights.base_size(x, rounds),
        "server": server,
        "sums": lambda _: baum_welch(rounds),
        "quality": quality,  # It comes last, since it alone imports TensorFlow here.
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--run", default="", help="A run of multi30k_tiny.gin.")
    parser.add_argument("--prose", default="", help="English text, for prompts and perplexity.")
    parser.add_argument("--tmp_dir", default=str(storage.cache_dir() / "downloads"))
    parser.add_argument("--models", type=Path, default=storage.cache_dir() / "benchmarks")
    parser.add_argument("--precisions", nargs="+", default=["float32", "bfloat16", "int8"])
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument(
        "--only", nargs="+", help=f"Parts, by name. These run only so: {_ON_REQUEST}."
    )
    every = parts(given := parser.parse_args())
    chosen = set(given.only or every.keys() - {*_ON_REQUEST})
    if chosen - every.keys():
        parser.error(f"The parts are: {', '.join(every)}.")
    if chosen & {*_OF_A_RUN} and not given.run:
        parser.error(f"These parts need --run: {', '.join(_OF_A_RUN)}.")
    for name in (each for each in every if each in chosen):
        with tempfile.TemporaryDirectory() as folder:
            every[name](Path(folder))
        sys.stdout.flush()


if __name__ == "__main__":
    main()
