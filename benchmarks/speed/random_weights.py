"""The races whose work is a size, and not a text: steps of training, and decoding at base size."""

import statistics
from collections.abc import Sequence
from pathlib import Path

from benchmarks.speed import decoding, fine_tuning, turns
from benchmarks.speed.sizes import BASE, BEAM, Size
from benchmarks.speed.turns import TUNED_MALLOC, Contender
from t2t import runtime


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


def training(name: str, size: Size, rounds: int, trainers: Sequence[Contender] = ()) -> None:
    """`trainers` are a short run and a longer one, whose difference is compared too."""
    # Where the processor has no bfloat16, PyTorch emulates it, many times slower.
    best = "bfloat16" if runtime.cpu_has_bfloat16() else "float32"
    settings = {("float32", "eager, tuned malloc")}
    settings |= {(best, x) for x in ("eager", "eager, tuned malloc", "compiled, tuned malloc")}
    contenders = [Contender("t2t", "training:ours", [size])]
    if runtime.int16_is_faster():
        contenders.append(Contender("t2t in float32", "training:ours", [size, "float32"]))
    for dtype, mode in sorted(settings, reverse=True):
        arguments, malloc = [size, dtype, "compiled" in mode], "malloc" in mode
        title = f"PyTorch {dtype}, {mode}"
        contenders += [
            Contender(title, "training:torch", arguments, TUNED_MALLOC if malloc else {})
        ]
    results = turns.race([*contenders, *trainers], rounds)
    runs = [results.pop(each.name) for each in trainers]
    if len({each.facts["weights"] for each in results.values()}) > 1:
        raise RuntimeError("The contenders train models of different sizes.")
    tokens = size.batch * size.length
    peer = turns.report(f"Training, {name}: {size}", results, tokens)
    if runs:
        short, long = runs
        more = long.facts["tokens"] - short.facts["tokens"]
        ours = [more / (a - b) for a, b in zip(long.seconds, short.seconds, strict=True)]
        ratios = [a * b / tokens for a, b in zip(ours, results[peer].seconds, strict=True)]
        speed, seconds = statistics.median(ours), statistics.median(results[peer].seconds)
        spread = f"{min(ratios):.2f} to {max(ratios):.2f} by round"
        share = f"{speed * seconds / tokens:.2f} times that peer ({spread})"
        print(f"  t2t-trainer on Multi30k: {speed:,.0f} tokens/s, {share}")


def tuning(rounds: int) -> None:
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
    turns.report(title, results, fine_tuning.PAIRS * fine_tuning.LENGTH)


def base_size(folder: Path, rounds: int) -> None:
    ceiling = ceilings(rounds)
    turns.once("conversion:convert", ["", str(folder)])
    cases = [("int8", 32), ("int8", 1), ("float32", 32), ("float32", 1), ("bfloat16", 32)]
    for precision, batch in (each for each in cases if each[0] in ceiling):
        contenders = decoding.contenders("", str(folder), [], precision, batch)
        # On a CPU, CTranslate2 has no bfloat16.
        results = turns.race(contenders[: 1 if precision == "bfloat16" else None], rounds)
        scores = [each.facts["score"] for each in results.values()]
        if max(scores) - min(scores) > (1e-2 if precision == "float32" else 0.05 * -min(scores)):
            raise RuntimeError(f"The contenders do not decode with the same weights: {scores}")
        size = BASE._replace(batch=batch)
        least = size.decoding_seconds(precision, ceiling[precision], ceiling["memory"])
        title = f"Decoding in {precision}, beam {BEAM}: {size}"
        turns.report(title, results, batch * size.length, least)
