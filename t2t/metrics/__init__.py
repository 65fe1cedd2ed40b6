"""Which metrics there are, which way each is better, and measuring outputs by their names."""

import math
import numbers
from collections.abc import Iterable, Sequence
from typing import Any

from t2t import registry
from t2t.errors import UserError, excerpt
from t2t.metrics import labels, texts, transcripts  # noqa: F401
from t2t.metrics.texts import SACREBLEU, Lines

# These come from a pass with the true previous tokens given.
TEACHER_FORCED = ("log_perplexity", "accuracy", "accuracy_per_sequence")
# A problem of text reports these, which come from real decoding, as all registered ones do.
DECODED = ("bleu", "wer", "cer")
OF_FILES = ("bleu", "chrf")  # Where none is named.
_OF_MODELS = dict.fromkeys(("loss", "log_perplexity", "mse"), True)
_OF_MODELS |= dict.fromkeys(("accuracy", "accuracy_per_sequence", "psnr", "frame_accuracy"), False)


def is_minimized(name: str) -> bool | None:
    """None if that is not known. A mixture's part may stand before the name."""
    name = name.rpartition("/")[2]
    return _OF_MODELS.get(name, getattr(registry.METRICS.entries().get(name), "minimize", None))


def with_direction() -> list[str]:
    return [x for x in (*_OF_MODELS, *registry.METRICS.entries()) if is_minimized(x) is not None]


def names_in(text: str) -> list[str]:
    """Those of `--eval_metrics`."""
    return list(dict.fromkeys(text.replace(",", " ").split()))


def check_usable(name: str) -> None:
    """Refuses one that is not registered, or whose library is missing."""
    if registry.is_built_in(function := registry.METRICS[name]) and name not in DECODED:
        function(*[["O" if name == "span_f1" else "1"]] * 2)


def measure(
    names: Iterable[str],
    outputs: Lines,
    references: Sequence[Lines],
    tokenize: str = "auto",
    several_labels: bool | None = None,
) -> dict[str, Any]:
    """Each item of `references` is a whole reference. `bleu` brings its `bleu_signature`."""
    results: dict[str, Any] = {}
    for name in names:
        function = registry.METRICS[name]
        if name == "bleu" and is_sacrebleus(name):
            results[name], results["bleu_signature"] = texts.bleu(outputs, references, tokenize)
        elif is_sacrebleus(name):
            scorer = texts.scorer(name, references, tokenize)
            results[name] = scorer.corpus_score(outputs, texts.with_gaps(references)).score
        elif references[1:]:
            raise UserError(
                f"{name} takes one reference. Only {', '.join(SACREBLEU)} take several."
            )
        elif function is labels.macro_f1:
            results[name] = function(outputs, references[0], several_labels)
        else:
            results[name] = _finite(name, function(list(outputs), list(references[0])))
    return results


def is_sacrebleus(name: str) -> bool:
    return name in SACREBLEU and registry.is_built_in(registry.METRICS[name])


def _finite(name: str, value: Any) -> float:
    if not (isinstance(value, numbers.Real) and math.isfinite(value)):
        raise UserError(f"The metric {name} must return a finite number, not {excerpt(value)}.")
    return float(value)


def code_statistics(counts: Sequence[float]) -> dict[str, float]:
    """The share of codes that occur, and how many equally likely ones have the same entropy."""
    total = sum(counts)
    shares = [count / total for count in counts if count]
    entropy = -sum(share * math.log(share) for share in shares)
    return {"code_use": len(shares) / len(counts), "code_perplexity": math.exp(entropy)}
