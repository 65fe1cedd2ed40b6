"""What each precision costs in quality, on whole test sets."""

import math
from collections.abc import Callable
from typing import Any

import t2t
from benchmarks.speed import public
from benchmarks.speed.decoding import LONGEST
from benchmarks.speed.texts import Texts
from t2t import metrics

_PIECES, _CHARACTERS = 24, 2000


def _compare(
    title: str, run: str, measure: Callable[[Any, str], float], precisions: list[str]
) -> None:
    model = t2t.load(run)
    print(f"  {title}: " + ", ".join(f"{x} {measure(model, x):.2f}" for x in precisions))


def measure(texts: Texts, run: str, runs: dict[str, str], precisions: list[str]) -> None:
    """Each model decodes as it does by default."""
    t2t.runtime.tune_for_command()
    print("\nQuality")

    def bleu(pairs: tuple[list[str], list[str]], tokenizer: str) -> Callable:
        def of(model: Any, precision: str) -> float:
            found = model.decode(pairs[0], precision=precision, max_length=LONGEST)
            return metrics.texts.bleu(found, [pairs[1]], tokenizer).score

        return of

    def accuracy(model: Any, precision: str) -> float:
        sentences, labels = texts.reviews()
        found = map(model.labels.index, model.decode(sentences, precision=precision))
        return 100 * sum(a == b for a, b in zip(found, labels, strict=True)) / len(labels)

    def perplexity(model: Any, precision: str) -> float:
        text = texts.prose()
        pieces = [text[i * _CHARACTERS : (i + 1) * _CHARACTERS] for i in range(_PIECES)]
        rows = model.score(pieces, per_token=True, precision=precision, batch_size=4)
        return math.exp(-sum(map(sum, rows)) / sum(map(len, rows)))

    _compare("Perplexity of SmolLM2", runs[public.SMOL], perplexity, precisions)
    _compare("Accuracy of DistilBERT", runs[public.BERT], accuracy, precisions)
    for name in public.T5_SMALL, public.FLAN:
        _compare(f"BLEU of {name}", runs[name], bleu(texts.requests(), "13a"), precisions)
    if run:
        _compare(f"BLEU of {run}", run, bleu(texts.tokenized(), "none"), precisions)
