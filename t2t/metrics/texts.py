"""Metrics of text: sacreBLEU's three, error rates, ROUGE and exact match."""

import functools
import re
import types
import unicodedata
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from rapidfuzz.distance import Levenshtein

from t2t import logs
from t2t.errors import import_extra, unknown_name
from t2t.registry import register_metric

_log = logs.said_once(__name__)

Lines = Sequence[str]
# These take several references.
SACREBLEU = ("bleu", "chrf", "ter")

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
    translations: Lines,
    references: Sequence[Lines],
    tokenize: str = "auto",
    lowercase: bool = False,
) -> Bleu:
    """Corpus BLEU by sacreBLEU. Each item of `references` is a whole reference translation."""
    metric = scorer("bleu", references, tokenize, lowercase)
    if tokenize != "none" and sum(line.endswith(" .") for line in translations) >= 100:
        _log.warning(
            "The translations look tokenized, so BLEU cannot be compared with that of plain text. "
            "If that is meant, set tokenize to none."
        )
    score = metric.corpus_score(translations, with_gaps(references)).score
    return Bleu(score, str(metric.get_signature()))


def scorer(
    name: str, references: Sequence[Lines], tokenize: str = "auto", lowercase: bool = False
) -> Any:
    """One of sacreBLEU's, as its command sets it up, but for scripts with no spaces."""
    from sacrebleu.metrics import BLEU, CHRF, TER  # Every command would wait for it.

    if tokenize not in BLEU_TOKENIZERS:
        raise unknown_name("BLEU tokenizer", tokenize, BLEU_TOKENIZERS)
    if tokenize == "auto":
        tokenize = _tokenizer_for([line for each in references for line in each])
    if name == "bleu":
        return BLEU(lowercase=lowercase, tokenize=tokenize, force=True)
    is_unspaced = tokenize in ("zh", "char")
    return CHRF() if name == "chrf" else TER(normalized=is_unspaced, asian_support=is_unspaced)


def with_gaps(references: Sequence[Lines]) -> list[tuple[Any, ...]]:
    """A blank line in one of several is a reference that is missing."""
    rows = zip(*references, strict=True)
    given = (
        [x if x.strip() else None for x in row] if "".join(row).strip() else row for row in rows
    )
    return list(zip(*given, strict=True))


def _by_sacrebleu(name: str, summary: str, minimize: bool) -> None:
    def metric(outputs: Lines, references: Lines) -> float:
        return float(scorer(name, [references]).corpus_score(outputs, [references]).score)

    metric.__doc__ = summary
    register_metric(name, minimize=minimize)(metric)


_by_sacrebleu("bleu", "sacreBLEU's BLEU, from 0 to 100.", minimize=False)
_by_sacrebleu("chrf", "sacreBLEU's chrF2, from 0 to 100.", minimize=False)
_by_sacrebleu("ter", "sacreBLEU's translation edit rate, in percent.", minimize=True)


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


def words_of(text: str) -> list[str]:
    """In a script with no spaces, each character counts as a word."""
    return UNSPACED.sub(r" \g<0> ", text).split()


def ratio(counts: np.ndarray) -> float:
    """Of [lines, 2]: the sum of the first column over that of the second."""
    total, count = counts.sum(0)
    return float(total / max(count, 1))


def _by_line(name: str, minimize: bool) -> Callable:
    """Registers the ratio of two counts that each line gives. A bootstrap then counts only once."""

    def register(counts: Callable[[Lines, Lines], Any]) -> Callable[[Lines, Lines], float]:
        def by_line(outputs: Lines, references: Lines) -> np.ndarray:
            return np.reshape(np.array(counts(outputs, references), float), [-1, 2])

        @functools.wraps(counts)
        def metric(outputs: Lines, references: Lines) -> float:
            return ratio(by_line(outputs, references))

        vars(metric)["by_line"] = by_line
        return register_metric(name, minimize=minimize)(metric)

    return register


@_by_line("wer", minimize=True)
def word_error_rate(outputs: Lines, references: Lines) -> np.ndarray:
    """All edits of whitespace-separated words, over all the references' words."""
    return _edits(outputs, references, str.split)


@_by_line("cer", minimize=True)
def character_error_rate(outputs: Lines, references: Lines) -> np.ndarray:
    """The same as wer for code points. A run of whitespace counts as one space."""
    return _edits(outputs, references, lambda text: list(" ".join(text.split())))


def _edits(outputs: Lines, references: Lines, split: Callable[[str], list[str]]) -> np.ndarray:
    pairs = zip(map(split, outputs), map(split, references), strict=True)
    return np.array([(Levenshtein.distance(*pair), len(pair[1])) for pair in pairs])


@_by_line("exact_match", minimize=False)
def exact_match(outputs: Lines, references: Lines) -> list[tuple[bool, int]]:
    """The share of outputs that are their reference, but for the whitespace around them."""
    return [(a.strip() == b.strip(), 1) for a, b in zip(outputs, references, strict=True)]


def _by_rouge_score(name: str, kind: str) -> None:
    def scores(outputs: Lines, references: Lines) -> list[tuple[float, int]]:
        library = import_extra("rouge_score.rouge_scorer", "metrics")
        score = library.RougeScorer([kind], tokenizer=_rouge_tokenizer(references)).score
        return [(score(b, a)[kind].fmeasure, 1) for a, b in zip(outputs, references, strict=True)]

    scores.__doc__ = f"The mean F1 of rouge-score's {kind}, with no stemming."
    _by_line(name, minimize=False)(scores)


_by_rouge_score("rouge_1", "rouge1")
_by_rouge_score("rouge_2", "rouge2")
_by_rouge_score("rouge_l", "rougeL")


def _rouge_tokenizer(references: Lines) -> Any:
    """The library's own keeps only a to z and digits, and so nothing of most scripts."""
    letters = re.findall(r"[^\W\d_]", "".join(references))
    if 2 * sum(map(str.isascii, letters)) >= len(letters):
        return import_extra("rouge_score.tokenizers", "metrics").DefaultTokenizer()

    def tokenize(text: str) -> list[str]:
        kept = (x if unicodedata.category(x)[0] in "LMN" else " " for x in text.lower())
        return words_of("".join(kept))

    return types.SimpleNamespace(tokenize=tokenize)
