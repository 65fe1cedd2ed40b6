"""The paired bootstrap (Koehn, 2004), with sacreBLEU's resamples and its form of the test."""

from collections.abc import Callable, Sequence

import numpy as np
from sacrebleu.significance import PairedTest

from t2t import metrics, registry
from t2t.metrics import labels, texts
from t2t.metrics.texts import Lines

_RESAMPLES, _SEED = 1000, 12345


def p_value(
    name: str, first: Lines, second: Lines, references: Sequence[Lines], tokenize: str = "auto"
) -> float:
    """How often the choice of lines alone would set two systems so far apart, either way."""
    scores = [metrics.measure([name], x, references, tokenize)[name] for x in (first, second)]
    if not (difference := abs(scores[0] - scores[1])):
        return 1.0  # sacreBLEU gives two equal systems the least p that it can.
    if metrics.is_sacrebleus(name):
        scorers = {name: texts.scorer(name, references, tokenize)}
        test = PairedTest([("a", first), ("b", second)], scorers, texts.with_gaps(references), "bs")
        [(_, found)] = (x for key, x in test()[1].items() if key != "System")
        return float(found.p_value)  # type: ignore[union-attr, arg-type]
    of_first, of_second = (_of_rows(name, each, references[0]) for each in (first, second))
    generator = np.random.default_rng(_SEED)
    draws = (generator.choice(len(first), len(first)) for _ in range(_RESAMPLES))
    gaps = np.array([abs(of_first(rows) - of_second(rows)) for rows in draws])
    return float(np.sum(gaps - gaps.mean() > difference) + 1) / (_RESAMPLES + 1)


def _of_rows(name: str, outputs: Lines, references: Lines) -> Callable[[np.ndarray], float]:
    function = registry.METRICS[name]
    if by_line := getattr(function, "by_line", None):
        counts = by_line(outputs, references)
        return lambda rows: texts.ratio(counts[rows])
    more = [bool(labels.list_among(references))] * (function is labels.macro_f1)
    return lambda rows: function([outputs[i] for i in rows], [references[i] for i in rows], *more)
