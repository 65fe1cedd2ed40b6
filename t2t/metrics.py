"""Metric names, and BLEU."""

from collections.abc import Sequence
from typing import NamedTuple

from sacrebleu.metrics import BLEU

from t2t.errors import unknown_name

# These come from a pass with the true previous tokens given.
TEACHER_FORCED = ("log_perplexity", "accuracy", "accuracy_per_sequence")
# These come from real decoding.
DECODED = ("bleu",)
LOWER_IS_BETTER = frozenset({"loss", "log_perplexity"})

# sacreBLEU's other tokenizers need more packages, or download a model.
BLEU_TOKENIZERS = ("13a", "intl", "zh", "char", "none")


class Bleu(NamedTuple):
    score: float  # From 0 to 100.
    signature: str


def bleu(
    translations: Sequence[str],
    references: Sequence[Sequence[str]],
    tokenize: str = "13a",
    lowercase: bool = False,
) -> Bleu:
    """Corpus BLEU by sacreBLEU. Each item of `references` is a whole reference translation."""
    if tokenize not in BLEU_TOKENIZERS:
        raise unknown_name("BLEU tokenizer", tokenize, BLEU_TOKENIZERS)
    metric = BLEU(lowercase=lowercase, tokenize=tokenize, force=tokenize == "none")
    return Bleu(metric.corpus_score(translations, references).score, str(metric.get_signature()))
