"""Estimates a language model of words, and writes it in the ARPA format."""

import collections
import math
from collections.abc import Iterable

from t2t.errors import UserError

START, END, UNKNOWN = "<s>", "</s>", "<unk>"
_MOST_NGRAMS = 2**22
_NEVER = -99


def arpa_of(texts: Iterable[str], order: int) -> str:
    """Interpolates as Witten and Bell (1991) do, which has nothing to tune on a small corpus."""
    counts: collections.Counter[tuple[str, ...]] = collections.Counter()
    for text in texts:
        words = START, *(x for x in text.split() if x not in (START, END, UNKNOWN)), END
        for end in range(2, len(words) + 1):
            counts.update(words[start:end] for start in range(max(end - order, 0), end))
        if len(counts) > _MOST_NGRAMS:
            raise UserError(
                f"The transcripts have over {_MOST_NGRAMS:,} n-grams. Lower ngram_order, or make "
                "an ARPA file with KenLM and pass it as the decode hparam lm."
            )
    totals, kinds = (collections.Counter[tuple[str, ...]]() for _ in range(2))
    for ngram, count in counts.items():
        totals[ngram[:-1]] += count
        kinds[ngram[:-1]] += 1
    spare = {history: kinds[history] / (kinds[history] + totals[history]) for history in totals}
    probabilities = {(): 1 / (kinds[()] + 1), (START,): 0.0}
    for ngram in sorted([*counts, (UNKNOWN,)], key=len):
        own, share = counts[ngram] / totals[ngram[:-1]], spare[ngram[:-1]]
        probabilities[ngram] = (1 - share) * own + share * probabilities[ngram[1:]]
    sections = [sorted(x for x in probabilities if len(x) == n) for n in range(1, order + 1)]
    sections = list(filter(None, sections))
    lines = ["\\data\\", *(f"ngram {len(each[0])}={len(each)}" for each in sections)]
    for section in sections:
        lines += ["", f"\\{len(section[0])}-grams:"]
        for ngram in section:
            back_off = f"\t{_log(spare[ngram])}" if ngram in spare else ""
            lines.append(f"{_log(probabilities[ngram])}\t{' '.join(ngram)}{back_off}")
    return "\n".join([*lines, "", "\\end\\", ""])


def _log(probability: float) -> str:
    return f"{math.log10(probability) if probability else _NEVER:.6f}"
