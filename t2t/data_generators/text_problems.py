"""Base classes for text. A subclass needs only `generate_samples`."""

import contextlib
import dataclasses
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import tensorflow as tf

from t2t import metrics
from t2t.data_generators import answers, cleaning, records, schema, text_files, vocabularies
from t2t.data_generators.labelled import LabelledProblem, label_feature
from t2t.data_generators.problem import Problem, Sample
from t2t.data_generators.vocabularies import growing
from t2t.data_generators.writing import packing
from t2t.dims import Dim
from t2t.errors import UserError, choose, excerpt, unknown_name
from t2t.features import SCORED, SEGMENTS, VOCABULARIES, Feature, Features, Vocabulary, normalized

__all__ = [
    "Text2ClassProblem",
    "Text2SelfProblem",
    "Text2TextProblem",
    "VocabType",
    "text2text_txt_iterator",
]

SIDES = ("inputs", "targets")
VOCABULARY_OPTIONS = (
    *("vocab_type", "approx_vocab_size", "vocab_file"),
    *("target_vocab_type", "target_vocab_file"),
)
_NORMAL_FORMS = ("NFC", "NFKC", "NFD", "NFKD")

Samples = Callable[[], Iterable[Sample]]


class VocabType:
    """The values of a text problem's `vocab_type`."""

    SUBWORD = "subwords"
    TOKEN = "tokens"
    CHARACTER = "character"
    BYTE = "bytes"


class Text2TextProblem(Problem):
    """Samples are `{"inputs": text, "targets": text}`. The name plus `_rev` swaps the two.

    A pretrained language model learns to answer each input. For that a sample may also be
    `{"messages": [{"role": "user", "content": text}, ...]}`.

    Attributes:
        vocab_type: A VocabType.
        approx_vocab_size: The number of ids to aim for, reserved ones included.
        target_vocab_type: If set, targets have a vocabulary of their own, of this type.
        vocab_file: A vocabulary file from another data or run directory, to use in place of
            building one.
        target_vocab_file: The same, for targets that have their own vocabulary.
        extra_vocab_size: Adds up to so many tokens from this data to `vocab_file`, or to the
            vocabulary of a warm start.
        input_prefix: Put before each input, in decoding too.
        unicode_normalization: "NFC", "NFKC", "NFD" or "NFKD", for all text, in decoding too.
        remove_duplicates: Training keeps only the first of samples that are the same.
        max_length_ratio: If above 0, training leaves out a pair with over so many times more words
            on one side than on the other.
    """

    vocab_type: str = VocabType.SUBWORD
    approx_vocab_size: int = 2**15
    target_vocab_type: str | None = None
    vocab_file: str | None = None
    target_vocab_file: str | None = None
    extra_vocab_size: int = 0
    input_prefix: str = ""
    unicode_normalization: str | None = None
    remove_duplicates: bool = False
    max_length_ratio: float = 0.0

    _file_options: tuple[str, ...] = ("vocab_file", "target_vocab_file")
    _reading_options: tuple[str, ...] = ("extra_vocab_size",)
    _text_keys: tuple[str, ...] = SIDES

    def features(self, training_samples: Samples) -> Features:
        if self._of_language_model():
            return self._answer_features()
        inherited = map(self._inherited_vocabulary, SIDES)
        if self.target_vocab_type or self.target_vocab_file:
            kind = self.target_vocab_type or self.vocab_type
            inputs = self._vocabulary(training_samples, ["inputs"])
            targets = self._vocabulary(
                training_samples, ["targets"], (kind, self.target_vocab_file)
            )
        elif not self.vocab_file and len({x and x.fingerprint for x in inherited}) > 1:
            inputs, targets = (self._vocabulary(training_samples, [name]) for name in SIDES)
        else:
            inputs = targets = self._vocabulary(training_samples, [*SIDES])
        return {k: text_feature(k, x) for k, x in (("inputs", inputs), ("targets", targets))}

    def eval_metrics(self) -> Sequence[str]:
        return (*metrics.TEACHER_FORCED, *(() if self._of_language_model() else metrics.DECODED))

    def _of_language_model(self) -> Vocabulary | None:
        """The vocabulary of a pretrained language model, if the data is for one."""
        found = self._inherited.get("targets")
        return found if found and found.first_is_given and "inputs" not in self._inherited else None

    def _answer_features(self) -> Features:
        targets = text_feature("targets", self._inherited["targets"])
        return {"targets": targets, SCORED: Feature(targets.dims)}

    @property
    def _normal_form(self) -> str:
        if (form := (self.unicode_normalization or "").upper()) not in ("", *_NORMAL_FORMS):
            raise unknown_name("unicode_normalization", form, _NORMAL_FORMS)
        return form

    def _noted(self, features: Features) -> Features:
        """With what decoding must do to a text, as generation did."""
        noted = dict(features)
        if self.input_prefix:
            name = "inputs" if "inputs" in features else "targets"
            noted[name] = dataclasses.replace(noted[name], prefix=self.input_prefix)
        for name in (x for x in SIDES if self._normal_form and x in noted):
            if noted[name].vocabulary and not noted[name].task:
                noted[name] = dataclasses.replace(noted[name], normal_form=self._normal_form)
        return noted

    def _normalized(self, sample: Sample) -> Sample:
        if not (form := self._normal_form):
            return sample
        own = {key: sample[key] for key in (*self._text_keys, "messages") if key in sample}
        normal = lambda x: normalized(x, form) if isinstance(x, str) else x  # noqa: E731
        return {**sample, **tf.nest.map_structure(normal, own)}

    def _place(self, sample: Sample) -> float:
        return super()._place(self._normalized(sample))

    def _prepared(self, sample: Sample) -> Sample:
        return prefixed(self._normalized(sample), self.input_prefix)

    def _cleaned(self, samples: Iterable[Sample]) -> Iterable[Sample]:
        if type(ratio := self.max_length_ratio) not in (int, float) or not (
            ratio >= 1 or not ratio
        ):
            raise UserError(f"max_length_ratio must be 0, or from 1 up, not {excerpt(ratio)}.")
        if ratio and self._text_keys != SIDES:
            raise UserError("max_length_ratio is for problems with text on both sides.")
        if not (ratio or self.remove_duplicates):
            return samples
        return cleaning.cleaned(samples, self.name, self.remove_duplicates, ratio)

    def _rows(self, samples: Iterable[Sample], features: Features, split: str) -> Iterable[Sample]:
        if SCORED in features and self._of_language_model():
            return answers.rows(samples, features["targets"].vocabulary, self.name)
        return samples

    def _inherited_vocabulary(self, feature: str) -> Vocabulary | None:
        """The run's for this feature, or else the one that it had for any text."""
        found = [self._inherited.get(feature), *self._inherited.values()]
        return next((each for each in found if each and each.eos_id is not None), None)

    def _vocabulary(
        self, samples: Samples, names: list[str], kind_and_file: tuple[str, Any] | None = None
    ) -> Vocabulary:
        kind, file = kind_and_file or (self.vocab_type, self.vocab_file)
        builders: dict[str, Any] = {k: x for k, x in VOCABULARIES.items() if hasattr(x, "build")}
        builder = choose("vocab_type", kind, builders)
        for option, least in ("approx_vocab_size", 4), ("extra_vocab_size", 0):
            if not least <= (size := getattr(self, option)) <= 2**24:
                raise UserError(f"{option} must be from {least} to 2**24, not {size}.")

        def texts() -> Iterator[str]:
            for number, sample in enumerate(samples(), 1):
                for name in names:
                    own: Any = value if records.is_pair(value := sample.get(name)) else [value]
                    if not isinstance(own[0], str):
                        raise UserError(
                            f"{self.name}, train sample {number}: {name!r} must be text, in "
                            f"{excerpt(sample, 200)}."
                        )
                    yield from own

        known = self._inherited_vocabulary(names[0])
        if known and self.extra_vocab_size and self._has_grown:
            return known
        if known := schema.read_vocabulary(Path(file).expanduser()) if file else known:
            extra = self.extra_vocab_size
            return growing.grown(known, texts(), extra) if extra else known
        if self.extra_vocab_size:
            raise UserError("extra_vocab_size needs a vocab_file or a warm start to add to.")
        return builder.build(texts(), self.approx_vocab_size)


class Text2SelfProblem(Text2TextProblem):
    """A language model. Samples are `{"targets": text}`.

    Attributes:
        packed_length: If set, short texts share rows of up to this many tokens, and longer ones
            are cut into such rows. A Transformer keeps the texts of a row apart.
    """

    packed_length: int | None = None

    _text_keys = ("targets",)

    def features(self, training_samples: Samples) -> Features:
        if self.packed_length:
            packing.check_length(self.packed_length)
        targets = text_feature("targets", self._vocabulary(training_samples, ["targets"]))
        return {"targets": targets} | (
            {SEGMENTS: Feature(targets.dims)} if self.packed_length else {}
        )

    def _rows(self, samples: Iterable[Sample], features: Features, split: str) -> Iterable[Sample]:
        if not self.packed_length or SCORED in features:
            return super()._rows(samples, features, split)
        return packing.packed(samples, features, self.packed_length, self.name)

    def eval_metrics(self) -> Sequence[str]:
        return ("log_perplexity", "accuracy")


class Text2ClassProblem(LabelledProblem, Text2TextProblem):
    """Samples are `{"inputs": text, "label": label}`, where a label is an index or a name.

    Set `num_classes`, or define `class_labels` to give the classes names. The inputs may all be
    tuples of two texts.
    """

    _text_keys = ("inputs",)

    def features(self, training_samples: Samples) -> Features:
        inputs = self._inputs(training_samples)
        labels = vocabularies.ClassLabels(self._labels(training_samples))
        if labels.vocab_size < 2 or self.num_classes not in (0, labels.vocab_size):
            raise UserError(
                f"{type(self).__name__} needs num_classes or class_labels, with two or more "
                f"classes. It has num_classes={self.num_classes} and {labels.vocab_size} labels."
            )
        return {"inputs": inputs, "targets": label_feature(labels)}

    def _inputs(self, training_samples: Samples) -> Feature:
        inputs = text_feature("inputs", self._vocabulary(training_samples, ["inputs"]))
        first = None
        with contextlib.suppress(UserError):  # Shards to adopt have no samples.
            given = (sample.get("inputs") for sample in training_samples())
            first = next((each for each in given if not isinstance(each, str) or each), None)
        return dataclasses.replace(inputs, is_pair=records.is_pair(first))

    def _labels(self, training_samples: Samples) -> Sequence[str]:
        return self.class_labels(None)


def prefixed(sample: Sample, prefix: str) -> Sample:
    if not prefix:
        return sample
    if records.is_pair(text := sample.get("inputs")):
        return {**sample, "inputs": (prefix + text[0], text[1])}
    if not isinstance(text, str) or "messages" in sample:
        raise UserError(f"input_prefix is for inputs of text, unlike {excerpt(sample)}.")
    return {**sample, "inputs": text and prefix + text}


def text_feature(name: str, vocabulary: Vocabulary) -> Feature:
    return Feature((Dim(f"{name}_time"),), vocabulary=vocabulary, role=name.removesuffix("s"))


def text2text_txt_iterator(
    source_txt_path: str | os.PathLike[str],
    target_txt_path: str | os.PathLike[str],
    encoding: str = "utf-8",
) -> Iterator[Sample]:
    """Yields a sample for each line of two parallel files, without surrounding whitespace.

    Args:
        source_txt_path: The file of the inputs.
        target_txt_path: The file of the targets, with as many lines.
        encoding: Of a file with no byte-order mark.
    """
    for source, target in text_files.read_parallel((source_txt_path, target_txt_path), encoding):
        yield {"inputs": source.strip(), "targets": target.strip()}
