"""The contenders in decoding: random ids at base size, or `work`, a run and a file of text.

Neither has a length penalty, since theirs have different formulas.
"""

from pathlib import Path
from typing import Any

import sentencepiece

import t2t
from benchmarks.speed.sizes import BASE, BEAM
from benchmarks.speed.training import random_ids, random_model
from benchmarks.speed.turns import Entry

_LONGEST = 100


def _lines_and_vocabulary(run: str, source: str) -> tuple[list[str], Any]:
    [file] = Path(run).glob("vocab.*")
    vocabulary = sentencepiece.SentencePieceProcessor(str(file))
    return Path(source).read_text("utf-8").splitlines(), vocabulary


def ours(work: list[str] | None, precision: str, batch: int) -> Entry:
    given = {"precision": precision, "batch_size": batch, "beam_size": BEAM, "alpha": 0.0}
    if work:
        t2t.runtime.tune_for_command()
        model, (lines, vocabulary) = t2t.load(work[0]), _lines_and_vocabulary(*work)

        def facts() -> dict[str, Any]:
            texts = translate()
            return {"texts": texts, "tokens": sum(len(x) + 1 for x in vocabulary.encode(texts))}

        def translate() -> list[str]:
            return model.decode(lines, max_length=_LONGEST, **given)

        return translate, facts

    frozen = random_model(BASE)
    from t2t.models.decoding import Decoding
    from t2t.search.options import DecodeOptions

    frozen.inventory.packed = {}
    decoding, examples = Decoding(frozen), [{"inputs": x} for x in random_ids(BASE)[0, :batch]]
    options = DecodeOptions.create(
        f"min_length={BASE.length},max_length={BASE.length}", values=given
    )

    def decode() -> float:
        return (
            sum(each.score for [each] in decoding.decode(examples, options, range(batch))) / batch
        )

    return decode, lambda: {"score": decode(), "note": f"mean score {decode():.3f}"}


def ct2(
    work: list[str] | None, precision: str, batch: int, folder: str, workers: int, threads: int
) -> Entry:
    """Workers share the batch, and each has these threads. A token's name is its id."""
    import ctranslate2

    translator = ctranslate2.Translator(
        folder, compute_type=precision, inter_threads=workers, intra_threads=threads
    )

    def search(rows: Any, **lengths: int) -> Any:
        return translator.translate_batch(
            [[str(i) for i in row] for row in rows],
            max_batch_size=max(batch // workers, 1),
            beam_size=BEAM,
            length_penalty=0,
            disable_unk=True,
            return_scores=True,
            **lengths,
        )

    if work:
        lines, vocabulary = _lines_and_vocabulary(*work)

        def translate() -> list[str]:
            found = search(vocabulary.encode(lines, add_eos=True), max_decoding_length=_LONGEST)
            return vocabulary.decode([[int(i) for i in each.hypotheses[0]] for each in found])

        return translate, lambda: {"texts": translate()}

    ids = random_ids(BASE)[0, :batch]

    def decode() -> float:
        found = search(ids, min_decoding_length=BASE.length, max_decoding_length=BASE.length)
        return sum(each.scores[0] for each in found) / batch

    note = f"{ctranslate2.__version__}, mean score"
    return decode, lambda: {"score": decode(), "note": f"{note} {decode():.3f}"}
