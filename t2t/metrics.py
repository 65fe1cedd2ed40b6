"""Metric names, BLEU, error rates and the statistics of codes."""

import math
import re
from collections.abc import Callable, Sequence
from typing import NamedTuple

from sacrebleu.metrics import BLEU

from t2t import logs
from t2t.errors import unknown_name

_log = logs.said_once(__name__)

# These come from a pass with the true previous tokens given.
TEACHER_FORCED = ("log_perplexity", "accuracy", "accuracy_per_sequence")
# These come from real decoding.
DECODED = ("bleu", "wer", "cer")
LOWER_IS_BETTER = frozenset({"loss", "log_perplexity", "wer", "cer", "mse"})
HIGHER_IS_BETTER = frozenset(
    {"accuracy", "accuracy_per_sequence", "bleu", "psnr", "frame_accuracy"}
)

# sacreBLEU's other tokenizers need more packages, or download a model.
BLEU_TOKENIZERS = ("auto", "13a", "intl", "zh", "char", "none")

_HAN = "\u3400-\u9fff\uf900-\ufaff\U00020000-\U0003ffff"
# Thai, Lao, Tibetan, Burmese, Khmer and kana, which are also written with no space between words.
_OTHERS = "\u0e00-\u109f\u1780-\u17ff\u3040-\u30ff\uff66-\uff9f"
UNSPACED = re.compile(f"[{_HAN}{_OTHERS}]")


class Bleu(NamedTuple):
    score: float  # From 0 to 100.
    signature: str


def bleu(
    translations: Sequence[str],
    references: Sequence[Sequence[str]],
    tokenize: str = "auto",
    lowercase: bool = False,
) -> Bleu:
    """Corpus BLEU by sacreBLEU. Each item of `references` is a whole reference translation.

    A blank line in one of several is a reference that is missing.
    """
    if tokenize not in BLEU_TOKENIZERS:
        raise unknown_name("BLEU tokenizer", tokenize, BLEU_TOKENIZERS)
    if tokenize == "auto":
        tokenize = _tokenizer_for([line for each in references for line in each])
    if tokenize != "none" and sum(line.endswith(" .") for line in translations) >= 100:
        _log.warning(
            "The translations look tokenized, so BLEU cannot be compared with that of plain text. "
            "If that is meant, set tokenize to none."
        )
    rows = zip(*references, strict=True)
    given = (
        [x if x.strip() else None for x in row] if "".join(row).strip() else row for row in rows
    )
    metric = BLEU(lowercase=lowercase, tokenize=tokenize, force=True)
    score = metric.corpus_score(translations, list(zip(*given, strict=True))).score
    return Bleu(score, str(metric.get_signature()))


def _tokenizer_for(lines: Sequence[str]) -> str:
    text = "\n".join(lines)
    runs = re.findall(f"{UNSPACED.pattern}+", text)
    unspaced, others = sum(map(len, runs)), len(re.findall(f"[{_OTHERS}]", text))
    # A word of another script counts as two characters.
    is_rare = unspaced <= 2 * len(re.findall(rf"[^\W\d_{_HAN}{_OTHERS}]+", text))
    is_segmented = 4 * len(re.findall(f"{UNSPACED.pattern} {UNSPACED.pattern}", text)) > unspaced
    if is_rare or is_segmented:
        return "13a"
    return "char" if 10 * others > unspaced else "zh"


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
