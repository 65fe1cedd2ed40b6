"""The real text that is timed. The test sets are downloaded as t2t-datagen does it."""

import functools
from pathlib import Path
from typing import Any, NamedTuple

from benchmarks.speed import turns

_TASK = "translate English to German: "


class Texts(NamedTuple):
    tmp_dir: str
    prose_file: str

    def tokenized(self) -> tuple[list[str], list[str]]:
        """Multi30k's test2016, English and German."""
        return _test_set("translate_ende_multi30k_tok", self.tmp_dir, "targets")

    def requests(self) -> tuple[list[str], list[str]]:
        """The same as it was written, and as T5 is asked."""
        sources, references = _test_set("translate_ende_multi30k", self.tmp_dir, "targets")
        return [_TASK + each for each in sources], references

    def reviews(self) -> tuple[list[str], list[int]]:
        """SST-2's test set."""
        return _test_set("sentiment_sst2", self.tmp_dir, "label")

    def prose(self) -> str:
        if not self.prose_file:
            raise SystemExit("Pass --prose, a file of English text.")
        return Path(self.prose_file).read_text("utf-8")[:100_000]


@functools.cache
def _test_set(problem: str, tmp_dir: str, answer: str) -> Any:
    return turns.once("texts:columns", [problem, tmp_dir, answer])


def columns(problem: str, tmp_dir: str, answer: str) -> list[list[Any]]:
    from t2t import registry, runtime

    runtime.import_tensorflow()
    samples = list(registry.problem(problem).generate_samples("", tmp_dir, "test"))
    return [[each[name] for each in samples] for name in ("inputs", answer)]
