"""The contenders in translation, and CTranslate2's settings.

Neither side has a length penalty, since theirs have different formulas. On both, only the best
BEAM candidates of a step may end, and a search stops once its best can no longer change.
"""

import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import t2t
from benchmarks.speed import public, turns
from benchmarks.speed.sizes import BASE, BEAM
from benchmarks.speed.training import random_ids, random_model
from benchmarks.speed.turns import CORES, TUNED_MALLOC, Contender, Entry

LONGEST = 100
_PACKED_MKL = {"CT2_USE_MKL": "1", "CT2_PACKED_GEMM": "1", "CT2_USE_EXPERIMENTAL_PACKED_GEMM": "1"}


def contenders(
    run: str, theirs: str, lines: list[str], precision: str, batch: int
) -> list[Contender]:
    """With no lines, the work is random ids at base size."""
    settings = {
        "tuned malloc": ([1, CORES, batch], TUNED_MALLOC),
        "pinned threads": ([1, CORES, batch], TUNED_MALLOC | {"OMP_PROC_BIND": "true"}),
        "packed MKL": ([1, CORES, batch], TUNED_MALLOC | _PACKED_MKL),
    }
    if batch == 1:
        settings["one thread"] = [1, 1, 1], TUNED_MALLOC
    else:
        settings["workers share a batch"] = [CORES, 1, max(batch // CORES, 1)], TUNED_MALLOC
    if len(lines) > batch > 1:
        settings["a batch a core"] = [CORES, 1, batch], TUNED_MALLOC
        settings["a batch a core, packed MKL"] = [CORES, 1, batch], TUNED_MALLOC | _PACKED_MKL
    kind, given = "text" if lines else "ids", [run, lines, precision, batch]
    return [Contender("t2t", f"decoding:our_{kind}", given)] + [
        Contender(f"CTranslate2, {name}", f"decoding:ct2_{kind}", [*given, theirs, *sizes], own)
        for name, (sizes, own) in settings.items()
    ]


def _entry(translate: Callable, lines: list[str], batch: int, **facts: Any) -> Entry:
    """At batch 1, each sentence has a call of its own."""

    def work() -> None:
        calls = [[line] for line in lines] if batch == 1 else [lines]
        facts["texts"] = [text for each in calls for text in translate(each)]

    return work, lambda: facts


def our_text(run: str, lines: list[str], precision: str, batch: int) -> Entry:
    t2t.runtime.tune_for_command()
    t2t.runtime.import_tensorflow()
    imported, model = turns.peak_mb(), t2t.load(run)
    given = {"precision": precision, "batch_size": batch, "beam_size": BEAM, "length_penalty": 0}
    work, facts = _entry(
        lambda x: model.decode(x, max_length=LONGEST, **given), lines, batch, import_mb=imported
    )

    def tokens() -> int:
        vocabulary = model.model.vocabulary_of("targets")
        return sum(len(vocabulary.encode(each)) + 1 for each in facts()["texts"])

    return work, lambda: facts() | {"tokens": tokens()}


def our_ids(run: str, lines: list[str], precision: str, batch: int) -> Entry:
    frozen = random_model(BASE)
    from t2t.models.decoding import Decoding
    from t2t.search.options import DecodeOptions

    frozen.inventory.packed = {}
    decoding, examples = Decoding(frozen), [{"inputs": x} for x in random_ids(BASE)[0, :batch]]
    given = {"precision": precision, "batch_size": batch, "beam_size": BEAM, "length_penalty": 0}
    options = DecodeOptions.create(
        f"min_length={BASE.length},max_length={BASE.length}", values=given
    )

    def decode() -> float:
        return sum(x.score for [x] in decoding.decode(examples, options, range(batch))) / batch

    return decode, lambda: {"score": decode(), "note": f"mean score {decode():.3f}"}


def _ct2(precision: str, folder: str, workers: int, threads: int, each: int) -> Callable:
    # It would import these for its converters, and they would count as its memory.
    sys.modules.update(dict.fromkeys(["torch", "transformers"]))  # type: ignore[arg-type]
    import ctranslate2

    translator = ctranslate2.Translator(
        folder, compute_type=precision, inter_threads=workers, intra_threads=threads
    )
    return lambda rows, **how: translator.translate_batch(
        rows, max_batch_size=each, beam_size=BEAM, length_penalty=0, **how
    )


def ct2_text(
    run: str, lines: list[str], precision: str, batch: int, folder: str, *sizes: int
) -> Entry:
    search = _ct2(precision, folder, *sizes)
    if Path(folder, "tokenizer.json").exists():
        tokenizer = public.tokenizer(folder)

        def translate(texts: list[str]) -> list[str]:
            found = search(
                [x.tokens for x in tokenizer.encode_batch(texts)], max_decoding_length=LONGEST
            )
            return tokenizer.decode_batch(
                [[*map(tokenizer.token_to_id, x.hypotheses[0])] for x in found]
            )
    else:  # It is a run of our own, where a token's name is its id.
        import sentencepiece

        vocabulary = sentencepiece.SentencePieceProcessor(str(*Path(run).glob("vocab.*")))

        def translate(texts: list[str]) -> list[str]:
            rows = [[*map(str, row)] for row in vocabulary.encode(texts, add_eos=True)]
            found = search(rows, max_decoding_length=LONGEST, disable_unk=True)
            return vocabulary.decode([[*map(int, each.hypotheses[0])] for each in found])

    return _entry(translate, lines, batch)


def ct2_ids(
    run: str, lines: list[str], precision: str, batch: int, folder: str, *sizes: int
) -> Entry:
    search, rows = _ct2(precision, folder, *sizes), random_ids(BASE)[0, :batch].astype(str).tolist()
    lengths = dict.fromkeys(["min_decoding_length", "max_decoding_length"], BASE.length)

    def decode() -> float:
        found = search(rows, disable_unk=True, return_scores=True, **lengths)
        return sum(each.scores[0] for each in found) / batch

    return decode, lambda: {"score": decode(), "note": f"mean score {decode():.3f}"}
