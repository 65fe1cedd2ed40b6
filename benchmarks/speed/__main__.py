"""Times t2t beside PyTorch, Transformers and CTranslate2, in one run.

    pip install torch ctranslate2 transformers
    python -m benchmarks.speed [--run=DIR --source=FILE --reference=FILE]

With a trained Transformer's run directory, it also decodes a real test set, and measures start-up
and memory through the commands.
"""

import argparse
import os
import statistics
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

from benchmarks.speed import commands, fine_tuning, turns
from benchmarks.speed.sizes import BASE, BEAM, TRAINING, Size
from benchmarks.speed.turns import Contender, Result
from t2t import metrics, runtime

TUNED_MALLOC = {"MALLOC_MMAP_THRESHOLD_": str(2**32), "MALLOC_TRIM_THRESHOLD_": str(2**32)}
PACKED_MKL = {"CT2_USE_MKL": "1", "CT2_PACKED_GEMM": "1", "CT2_USE_EXPERIMENTAL_PACKED_GEMM": "1"}


def ceilings(rounds: int) -> dict[str, float]:
    """The best that either library reaches: operations a second, and for "memory" bytes."""
    kinds = ["float32", *(["bfloat16"] * runtime.cpu_has_bfloat16()), "int8", "memory"]
    best = {}
    for kind in kinds:
        both = [
            Contender(name, f"ceilings:{name}", [kind], TUNED_MALLOC) for name in ("ours", "torch")
        ]
        results = turns.race(both, rounds).values()
        best[kind] = max(each.facts["work"] / min(each.seconds) for each in results)
    shown = ", ".join(f"{kind} {value / 1e9:,.0f}" for kind, value in best.items())
    print(f"Ceilings, in 10^9 operations or bytes a second: {shown}")
    return best


def report(title: str, results: dict[str, Result], tokens: int, least_seconds: float) -> None:
    print(f"\n{title}")
    medians = {name: statistics.median(each.seconds) for name, each in results.items()}
    for name, each in results.items():
        share = f"{least_seconds / medians[name]:>5.0%} of the ceiling" if least_seconds else ""
        speed = f"{tokens / medians[name]:>8,.0f} tokens/s"
        print(f"  {name:<46}{speed}{each.peak_mb:>7,.0f} MB{share}  {each.facts.get('note', '')}")
    if peers := [name for name in medians if not name.startswith("t2t")]:
        best = min(peers, key=medians.__getitem__)
        ratios = [a / b for a, b in zip(results[best].seconds, results["t2t"].seconds, strict=True)]
        spread = f"{min(ratios):.2f} to {max(ratios):.2f} by round"
        print(f"  t2t is {medians[best] / medians['t2t']:.2f} times the best peer ({spread})")


def training(name: str, size: Size, ceiling: dict[str, float], rounds: int) -> None:
    # Where the processor has no bfloat16, PyTorch emulates it, many times slower.
    best = "bfloat16" if runtime.cpu_has_bfloat16() else "float32"
    settings = {("float32", "eager, tuned malloc")}
    settings |= {(best, x) for x in ("eager", "eager, tuned malloc", "compiled, tuned malloc")}
    contenders = [Contender("t2t", "training:ours", [size])]
    for dtype, mode in sorted(settings):
        arguments, malloc = [size, dtype, "compiled" in mode], "malloc" in mode
        title = f"PyTorch {dtype}, {mode}"
        contenders += [
            Contender(title, "training:torch", arguments, TUNED_MALLOC if malloc else {})
        ]
    results = turns.race(contenders, rounds)
    if len({each.facts["weights"] for each in results.values()}) > 1:
        raise RuntimeError("The contenders train models of different sizes.")
    least = size.training_operations() / ceiling[best]
    report(f"Training, {name}: {size}", results, size.batch * size.length, least)


def pretrained(rounds: int) -> None:
    best = "bfloat16" if runtime.cpu_has_bfloat16() else "float32"
    contenders = [Contender("t2t", "fine_tuning:ours", [])]
    settings = {(x, y, False) for x in ("float32", best) for y in ("eager", "sdpa")}
    for dtype, attention, compiles in sorted({*settings, (best, "eager", True)}):
        title = f"Transformers {dtype}, {attention} attention{', compiled' * compiles}"
        arguments = [dtype, attention, compiles]
        contenders.append(Contender(title, "fine_tuning:transformers", arguments, TUNED_MALLOC))
    results = turns.race(contenders, rounds)
    losses = [each.facts["loss"] for each in results.values()]
    if max(losses) - min(losses) > 1e-3:
        raise RuntimeError(f"The contenders do not start from the same model: {losses}")
    title = f"Fine-tuning {fine_tuning.MODEL}: {fine_tuning.PAIRS} pairs of {fine_tuning.LENGTH}"
    report(title, results, fine_tuning.PAIRS * fine_tuning.LENGTH, 0)


def translators(folder: Path, work: Any, precision: str, batch: int) -> list[Contender]:
    cores = len(os.sched_getaffinity(0))
    settings = {
        "tuned malloc": ([1, cores], TUNED_MALLOC),
        "pinned threads": ([1, cores], TUNED_MALLOC | {"OMP_PROC_BIND": "true"}),
        "packed MKL": ([1, cores], TUNED_MALLOC | PACKED_MKL),
        "a worker a core" if batch > 1 else "one thread": ([min(cores, batch), 1], TUNED_MALLOC),
    }
    given = [work, precision, batch]
    return [Contender("t2t", "decoding:ours", given)] + [
        Contender(f"CTranslate2, {name}", "decoding:ct2", [*given, str(folder), *sizes], variables)
        for name, (sizes, variables) in settings.items()
    ]


def decoding(folder: Path, ceiling: dict[str, float], rounds: int) -> None:
    turns.once("conversion:convert", ["", str(folder)])
    cases = [("int8", 32), ("int8", 1), ("float32", 32), ("float32", 1), ("bfloat16", 32)]
    for precision, batch in (each for each in cases if each[0] in ceiling):
        contenders = translators(folder, None, precision, batch)
        # On a CPU, CTranslate2 has no bfloat16.
        results = turns.race(contenders[: 1 if precision == "bfloat16" else None], rounds)
        scores = [each.facts["score"] for each in results.values()]
        if max(scores) - min(scores) > (1e-2 if precision == "float32" else 0.05 * -min(scores)):
            raise RuntimeError(f"The contenders do not decode with the same weights: {scores}")
        size = BASE._replace(batch=batch)
        least = size.decoding_seconds(precision, ceiling[precision], ceiling["memory"])
        title = f"Decoding in {precision}, beam {BEAM}: {size}"
        report(title, results, batch * size.length, least)


def test_set(folder: Path, run: str, source: str, reference: str, rounds: int) -> None:
    turns.once("conversion:convert", [run, str(folder)])
    references = Path(reference).read_text("utf-8").splitlines()
    for precision in "float32", "int8":
        results = turns.race(translators(folder, [run, source], precision, 32), min(rounds, 3))
        for each in results.values():
            bleu = metrics.texts.bleu(each.facts["texts"], [references], "none").score
            each.facts["note"] = f"BLEU {bleu:.2f}"
        title = f"Decoding {source} in {precision}, beam {BEAM}, batch 32"
        report(title, results, results["t2t"].facts["tokens"], 0)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--only", nargs="+", choices=[*TRAINING, "pretrained", "decoding", "run"])
    for name in "run", "source", "reference":
        parser.add_argument(f"--{name}")
    given = parser.parse_args()
    if given.run and not (given.source and given.reference):
        parser.error("--run needs --source and --reference")
    has_ceiling = not given.only or set(given.only) - {"run", "pretrained"}
    ceiling = ceilings(given.rounds) if has_ceiling else {}

    def trained(folder: Path) -> None:
        test_set(folder, given.run, given.source, given.reference, given.rounds)
        commands.measure(folder, given.run, given.source)

    parts: dict[str, Callable[[Path], None]] = {}
    for name, size in TRAINING.items():
        parts[name] = lambda _, n=name, s=size: training(n, s, ceiling, given.rounds)  # type: ignore[misc]
    parts["pretrained"] = lambda _: pretrained(given.rounds)
    parts["decoding"] = lambda folder: decoding(folder, ceiling, given.rounds)
    parts |= {"run": trained} if given.run else {}
    for name in (each for each in parts if each in (given.only or parts)):
        with tempfile.TemporaryDirectory() as folder:
            parts[name](Path(folder))


if __name__ == "__main__":
    main()
