"""Base classes for text. A subclass needs only `generate_samples`."""

import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

from t2t import metrics
from t2t.data_generators import answers, schema, text_files, vocabularies
from t2t.data_generators.labelled import LabelledProblem, label_feature
from t2t.data_generators.problem import Problem, Sample
from t2t.data_generators.writing import packing
from t2t.dims import Dim
from t2t.errors import UserError, choose, excerpt
from t2t.features import SCORED, SEGMENTS, VOCABULARIES, Feature, Features, Vocabulary

__all__ = [
    "Text2ClassProblem",
    "Text2SelfProblem",
    "Text2TextProblem",
    "VocabType",
    "text2text_txt_iterator",
]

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
        input_prefix: Put before each input, in decoding too.
    """

    vocab_type: str = VocabType.SUBWORD
    approx_vocab_size: int = 2**15
    target_vocab_type: str | None = None
    vocab_file: str | None = None
    target_vocab_file: str | None = None
    input_prefix: str = ""

    _file_options: tuple[str, ...] = ("vocab_file", "target_vocab_file")

    def features(self, training_samples: Samples) -> Features:
        if self._of_language_model():
            return self._answer_features()
        if self.target_vocab_type or self.target_vocab_file:
            kind = self.target_vocab_type or self.vocab_type
            inputs = self._vocabulary(training_samples, ["inputs"])
            targets = self._vocabulary(
                training_samples, ["targets"], (kind, self.target_vocab_file)
            )
        else:
            inputs = targets = self._vocabulary(training_samples, ["inputs", "targets"])
            if not self.vocab_file:  # The run may have had a vocabulary for each side.
                targets = self._inherited_vocabulary("targets") or inputs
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

    def _prepared(self, sample: Sample) -> Sample:
        if not self.input_prefix:
            return sample
        if not isinstance(text := sample.get("inputs"), str) or "messages" in sample:
            raise UserError(f"input_prefix is for inputs of text, unlike {excerpt(sample)}.")
        return {**sample, "inputs": text and self.input_prefix + text}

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
        if file:
            return schema.read_vocabulary(Path(file).expanduser())
        if inherited := self._inherited_vocabulary(names[0]):
            return inherited
        if not 4 <= self.approx_vocab_size <= 2**24:
            raise UserError(
                f"approx_vocab_size must be from 4 to 2**24, not {self.approx_vocab_size}."
            )

        def texts() -> Iterator[str]:
            for number, sample in enumerate(samples(), 1):
                for name in names:
                    if not isinstance(sample.get(name), str):
                        raise UserError(
                            f"{self.name}, train sample {number}: {name!r} must be text, in "
                            f"{excerpt(sample, 200)}."
                        )
                    yield sample[name]

        return builder.build(texts(), self.approx_vocab_size)


class Text2SelfProblem(Text2TextProblem):
    """A language model. Samples are `{"targets": text}`.

    Attributes:
        packed_length: If set, short texts share rows of up to this many tokens, and longer ones
            are cut into such rows. A Transformer keeps the texts of a row apart.
    """

    packed_length: int | None = None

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

    Set `num_classes`, or define `class_labels` to give the classes names.
    """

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
        return text_feature("inputs", self._vocabulary(training_samples, ["inputs"]))

    def _labels(self, training_samples: Samples) -> Sequence[str]:
        return self.class_labels(None)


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
