"""Stands in for `tensor2tensor.data_generators.translate` and the problems beside it."""

import functools
import math
import os
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from t2t import storage
from t2t.compat import generator_utils, problems
from t2t.compat.text_encoder import SubwordTextEncoder
from t2t.data_generators import text_files
from t2t.data_generators.problem import DatasetSplit
from t2t.errors import UserError, excerpt

_SEGMENT = re.compile(r"<seg\b[^>]*>(.*)</seg>")


def _pairs(tmp_dir: str, datasets: Iterable[Any]) -> Iterator[tuple[str, str]]:
    """Rows are `[url, (source_file, target_file)]`."""
    for url, names in datasets:
        if len(names) != 2 or names[0] == "tmx":
            raise UserError(f"Expected (source_file, target_file), not {excerpt(names)}.")
        paths = tuple(generator_utils.source_file(tmp_dir, url, name) for name in names)
        if not all(path.suffix == ".sgm" for path in paths):
            yield from ((a.strip(), b.strip()) for a, b in text_files.read_parallel(paths))
            continue
        sides = [_SEGMENT.findall("\n".join(text_files.read_lines(path))) for path in paths]
        if len(sides[0]) != len(sides[1]):
            counts = " and ".join(f"{p} has {len(s)}" for p, s in zip(paths, sides, strict=True))
            raise UserError(f"The numbers of segments differ: {counts}.")
        yield from ((a.strip(), b.strip()) for a, b in zip(*sides, strict=True))


def compile_data(
    tmp_dir: str, datasets: Iterable[Any], filename: str, datatypes_to_clean: Any = None
) -> str:
    """Joins the pairs into `<filename>.lang1` and `.lang2`, afresh, and returns their stem."""
    if datatypes_to_clean:
        raise UserError("t2t has no cleaner for datatypes_to_clean. Clean the files beforehand.")
    stem = os.path.join(tmp_dir, filename)
    with (
        storage.replacing(Path(f"{stem}.lang1")) as a,
        storage.replacing(Path(f"{stem}.lang2")) as b,
    ):
        for source, target in _pairs(tmp_dir, datasets):
            if source and target:
                a.write(source.encode() + b"\n")
                b.write(target.encode() + b"\n")
    return stem


class TranslateProblem(problems.Text2TextProblem):
    is_generate_per_split = True

    def source_data_files(self, dataset_split: str) -> Iterable[Any]:
        raise UserError(
            f"{type(self).__name__} must define source_data_files. t2t does not have the lists of "
            "Tensor2Tensor's own translation data. Shards that exist can be used, with --adopt."
        )

    def vocab_data_files(self) -> Iterable[Any]:
        return self.source_data_files(DatasetSplit.TRAIN)

    def generate_samples(self, data_dir: str, tmp_dir: str, dataset_split: str) -> problems.Samples:
        pairs = _pairs(tmp_dir, self.source_data_files(dataset_split))
        return ({"inputs": source, "targets": target} for source, target in pairs)

    def generate_text_for_vocab(self, data_dir: str, tmp_dir: str) -> Iterator[str]:
        if type(self).generate_samples is TranslateProblem.generate_samples:
            return generator_utils.generate_lines_for_vocab(tmp_dir, self.vocab_data_files())
        return super().generate_text_for_vocab(data_dir, tmp_dir)


class _EnglishToChinese(TranslateProblem):
    """Each language has a vocabulary of its own."""

    @property
    def source_vocab_name(self) -> str:
        return f"{self.vocab_filename}.en"

    @property
    def target_vocab_name(self) -> str:
        return f"{self.vocab_filename}.zh"

    def _names(self) -> dict[str, str]:
        return {"inputs": self.source_vocab_name, "targets": self.target_vocab_name}

    def generate_encoded_samples(
        self, data_dir: str, tmp_dir: str, dataset_split: str
    ) -> problems.Samples:
        def texts(side: str) -> Iterator[str]:
            for sample in self.generate_samples(data_dir, tmp_dir, DatasetSplit.TRAIN):
                yield sample[side]

        source, target = (
            generator_utils.get_or_generate_vocab_inner(
                data_dir, name, self.approx_vocab_size, texts(side)
            )
            for side, name in self._names().items()
        )
        samples = self.generate_samples(data_dir, tmp_dir, dataset_split)
        return problems.text2text_generate_encoded(samples, source, target)

    def feature_encoders(self, data_dir: str) -> dict[str, Any]:
        return {k: SubwordTextEncoder(Path(data_dir, name)) for k, name in self._names().items()}


@functools.cache
def built_in(name: str) -> type[TranslateProblem] | None:
    """A base class such as TranslateEndeWmt32k. Its name says all that a subclass inherits."""
    if not (
        match := re.fullmatch(r"Translate[A-Za-z]+?(?:(?<!Bpe)([1-9]\d*)k|(Characters))", name)
    ):
        return None
    values: dict[str, Any] = {"__module__": __name__, "name": problems.old_name(name)}
    if match[2]:
        values["vocab_type"] = problems.VocabType.CHARACTER
    else:
        values["approx_vocab_size"] = 2 ** round(math.log2(1000 * int(match[1])))
    return type(name, (_EnglishToChinese if "Enzh" in name else TranslateProblem,), values)
