"""The races on real weights and real text."""

from pathlib import Path

from benchmarks.speed import decoding, labelling, language, public, turns
from benchmarks.speed.sizes import BEAM
from benchmarks.speed.texts import Texts
from t2t import metrics

# The lines of test2016 in a turn, at batch 32 and at batch 1.
_LINES = {public.T5_SMALL: {32: 128, 1: 16}, public.FLAN: {32: 64, 1: 4}}
_REVIEWS = 384


def _translation(
    title: str, contenders: list[turns.Contender], references: list[str], rounds: int
) -> None:
    results = turns.race(contenders, rounds)
    ours = results["t2t"]
    for each in results.values():
        same = sum(a == b for a, b in zip(each.facts["texts"], ours.facts["texts"], strict=True))
        bleu = metrics.texts.bleu(each.facts["texts"], [references], "none").score
        each.facts["note"] = f"BLEU {bleu:.2f}, {same} of {len(references)} as ours"
    best = results[turns.report(f"{title}, beam {BEAM}", results, ours.facts["tokens"])]
    above = ours.peak_mb - ours.facts["import_mb"]
    print(
        f"  t2t takes {above:,.0f} MB above its import, {above / best.peak_mb:.2f} times that peer"
    )


def own_run(run: str, texts: Texts, folder: Path, rounds: int) -> None:
    turns.once("conversion:convert", [run, str(folder)])
    sources, references = texts.tokenized()
    contenders = decoding.contenders(run, str(folder), sources, "int8", 32)
    _translation(f"{run} on test2016, int8, batch 32", contenders, references, rounds)


def t5(name: str, texts: Texts, models: Path, rounds: int) -> None:
    for batch, count in _LINES[name].items():
        sources, references = (each[:count] for each in texts.requests())
        contenders = decoding.contenders(*public.prepared(name, models), sources, "int8", batch)
        _translation(f"{name}, int8, batch {batch}", contenders, references, rounds)


def smol(texts: Texts, models: Path, rounds: int) -> None:
    for prompt, new in (512, 1), (16, 128):
        given = *public.prepared(public.SMOL, models), texts.prose(), prompt, new
        results = turns.race(language.contenders(*given), rounds)
        if any(each.facts["counts"] != [prompt, new] for each in results.values()):
            raise RuntimeError(f"The contenders do not do the same work: {results}")
        title = f"{public.SMOL} at 8 bits: a prompt of {prompt} tokens, and {new} more"
        turns.report(title, results, max(prompt, new))


def bert(texts: Texts, models: Path, rounds: int) -> None:
    sentences, labels = texts.reviews()[0][:_REVIEWS], texts.reviews()[1][:_REVIEWS]
    results = turns.race(
        labelling.contenders(*public.prepared(public.BERT, models), sentences), rounds
    )
    for each in results.values():
        right = sum(a == b for a, b in zip(each.facts["labels"], labels, strict=True))
        each.facts["note"] = f"{right} of {len(labels)} right"
    tokens = max(each.facts.get("tokens", 0) for each in results.values())
    turns.report(f"{public.BERT}, int8, batch {labelling.BATCH}", results, tokens)
