"""Metric names, BLEU, error rates and the statistics of codes."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

from sacrebleu.metrics import BLEU

from t2t.errors import unknown_name

# These come from a pass with the true previous tokens given.
TEACHER_FORCED = ("log_perplexity", "accuracy", "accuracy_per_sequence")
# These come from real decoding.
DECODED = ("bleu", "wer", "cer")
LOWER_IS_BETTER = frozenset({"loss", "log_perplexity", "wer", "cer", "mse"})
HIGHER_IS_BETTER = frozenset(
    {"accuracy", "accuracy_per_sequence", "bleu", "psnr", "frame_accuracy"}
)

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


def code_statistics(counts: Sequence[float]) -> dict[str, float]:
    """The share of codes that occur, and how many equally likely ones have the same entropy."""
    total = sum(counts)
    shares = [count / total for count in counts if count]
    entropy = -sum(share * math.log(share) for share in shares)
    return {"code_use": len(shares) / len(counts), "code_perplexity": math.exp(entropy)}


def word_error_rate(hypotheses: Sequence[str], references: Sequence[str]) -> float:
    """All edits of whitespace-separated words, over all the references' words."""
    return _error_rate(hypotheses, references, str.split)


def character_error_rate(hypotheses: Sequence[str], references: Sequence[str]) -> float:
    """The same for code points. A run of whitespace counts as one space."""
    return _error_rate(hypotheses, references, lambda text: list(" ".join(text.split())))


def _error_rate(
    hypotheses: Sequence[str], references: Sequence[str], split: Callable[[str], list[str]]
) -> float:
    # TensorFlow's own op is fast enough here, and keeps evaluation free of a compiler.
    import tensorflow as tf

    def sparse(texts: Sequence[str]) -> tf.SparseTensor:
        rows = [split(text) for text in texts]
        flat = tf.constant([token for row in rows for token in row], tf.string)
        return tf.RaggedTensor.from_row_lengths(flat, [len(row) for row in rows]).to_sparse()

    truth = sparse(references)
    edits = tf.edit_distance(sparse(hypotheses), truth, normalize=False)
    return float(edits.numpy().sum(dtype=float)) / max(len(truth.values), 1)
