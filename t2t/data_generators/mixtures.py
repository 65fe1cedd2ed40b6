"""Several problems as one, under one vocabulary. Each part keeps shards of its own."""

import dataclasses
import os
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple, cast

from t2t import registry
from t2t.data_generators import schema, text_problems
from t2t.data_generators.labelled import LabelledProblem, label_feature
from t2t.data_generators.problem import Sample, given_options, option_files
from t2t.data_generators.text_problems import VOCABULARY_OPTIONS, Samples, Text2TextProblem
from t2t.data_generators.vocabularies import ClassLabels
from t2t.errors import UserError, excerpt
from t2t.features import Feature, Features

_MOST_PARTS = 256
_LISTED = ("single", "multi", "tags")  # The tasks whose labels are names.
# These are the mixture's alone. A part may override those after them.
_SHARED = (*VOCABULARY_OPTIONS, "extra_vocab_size", "unicode_normalization")
_HANDED_ON = (*_SHARED, "remove_duplicates", "max_length_ratio")


class Part(NamedTuple):
    problem: Any
    is_reversed: bool
    prefix: str


@registry.register_problem
class Mixture(Text2TextProblem):
    """Several corpora or problems under one vocabulary, drawn by weights.

    Args:
        parts: By name, a dict of each part's `problem`, perhaps with `_rev`, and its options.
    """

    approx_vocab_size = 2**13

    _ordered_options = ("parts",)
    _reading_options = (*Text2TextProblem._reading_options, "parts")

    def __init__(self, parts: Mapping[str, Mapping[str, Any]]) -> None:
        if not (isinstance(parts, Mapping) and 1 <= len(parts) <= _MOST_PARTS):
            raise UserError(
                f"Mixture.parts must be a dict of 1 to {_MOST_PARTS} parts, as in {{'de': "
                f"{{'problem': 'text2text_files', 'train': 'a.tsv'}}}}, but is {excerpt(parts)}."
            )
        self.parts, whole = {}, {}
        for name, options in parts.items():
            try:
                self.parts[name] = part = self._part(name, options)
            except UserError as error:
                raise UserError(f"In the part {name!r} of Mixture.parts: {error}") from None
            own = given_options(part.problem) | {"input_prefix": part.prefix}
            whole[name] = {key: own.get(key, value) for key, value in options.items()}
        self._given = {**self._given, "parts": whole}  # Its paths are absolute.
        self._problems = [each.problem for each in self.parts.values()]
        of_text = [each for each in self._problems if not isinstance(each, LabelledProblem)]
        self._writes_labels = 0 < len(of_text) < len(self._problems)
        self._leading = of_text or self._problems  # Those whose features it has.

    def _part(self, name: Any, options: Any) -> Part:
        if not (isinstance(name, str) and re.fullmatch(r"\w[\w.-]{0,63}", name)):
            raise UserError("its name must be up to 64 letters, digits, _, - and dots.")
        if not (isinstance(options, Mapping) and isinstance(options.get("problem"), str)):
            raise UserError("it must be a dict with a 'problem', such as 'text2text_files'.")
        if shared := [key for key in _SHARED if key in options]:
            raise UserError(f"all parts share {shared[0]}. Set Mixture.{shared[0]}.")
        registered, is_reversed = registry.split_problem_name(options["problem"])
        kind = registry.PROBLEMS[registered]
        if not (issubclass(kind, Text2TextProblem) and kind._remembers_options) or kind is Mixture:
            raise UserError(f"{registered} cannot be mixed. Problems of text and speech can.")
        if is_reversed and kind._text_keys != text_problems.SIDES:
            raise UserError(f"_rev needs text on both sides, unlike {registered}.")
        if not isinstance(prefix := options.get("input_prefix", kind.input_prefix), str):
            raise UserError(f"input_prefix must be text, but is {excerpt(prefix)}.")
        is_set = (
            x for x in _HANDED_ON if x in self._given or getattr(self, x) != getattr(Mixture, x)
        )
        own = {key: getattr(self, key) for key in is_set} | dict(options) | {"input_prefix": ""}
        del own["problem"]
        return Part(registry.problem(registered, **own), is_reversed, prefix)

    @classmethod
    def _usual_model(cls, options: Mapping[str, Any]) -> str:
        models = {kind._usual_model(own) for kind, own in parts_in(options).values()}
        return models.pop() if len(models) == 1 else ""

    def _begin(self, data_dir: Path, tmp_dir: Path) -> None:
        for each in self._problems:
            each._inherited, each._has_grown = self._inherited, self._has_grown

    def source_files(self, tmp_dir: str) -> Sequence[str | os.PathLike[str]] | None:
        found = [each.source_files(tmp_dir) for each in self._problems]
        more = [path for each in self._problems for path in option_files(each)]
        return None if None in found else [*(path for each in found for path in each), *more]

    def _media_files(self) -> Iterator[str]:
        return (path for each in self._problems for path in each._media_files())

    def shaped(self, name: str, sample: Sample) -> Sample:
        """A sample of a part, as one of the mixture. Beside texts, a class is its name."""
        part = self.parts[name]
        if part.is_reversed:
            sample = {**sample, "inputs": sample.get("targets"), "targets": sample.get("inputs")}
        if isinstance(part.problem, LabelledProblem) and not isinstance(sample.get("targets"), str):
            names = part.problem.class_labels(None) if sample.get("inputs") else ()
            sample = {**sample, "targets": names[sample["targets"]]} if names else sample
        if self._writes_labels and isinstance(sample.get("inputs"), tuple):
            sample = {**sample, "inputs": "\n".join(sample["inputs"])}
        if self._writes_labels and sample.get("inputs") == "":
            sample = {**sample, "targets": ""}
        return text_problems.prefixed(sample, self.input_prefix + part.prefix)

    def features(self, training_samples: Samples) -> Features:
        """The first part builds the vocabulary from the samples of all. Classes are pooled."""
        first, *others = self._leading
        for other in () if self._of_language_model() else others:
            if other._text_keys != first._text_keys:
                raise _unmixable(first, other, "their texts are on other sides")
        features = dict(first.features(training_samples))
        built = {name: each.vocabulary for name, each in features.items() if each.vocabulary}
        for other in others:
            other._inherited, other._has_grown = built, True
            theirs = dict(other.features(training_samples))
            if (task := features["targets"].task) == theirs["targets"].task and task in _LISTED:
                features["targets"] = theirs["targets"] = _pooled(features, theirs)
            if found := schema.differences(*map(schema.describe, (features, theirs))):
                raise _unmixable(first, other, found[0])
        return features

    def _noted(self, features: Features) -> Features:
        noted = dict(super()._noted(features))
        name = "inputs" if "inputs" in noted else "targets"
        prefixes = {key: each.prefix for key, each in self.parts.items()}
        return noted | {name: dataclasses.replace(noted[name], parts=prefixes)}

    def rows_of(
        self, name: str, samples: Iterable[Sample], features: Features, split: str
    ) -> Iterable[Sample]:
        maker = self if self._writes_labels else self.parts[name].problem
        return maker._rows(samples, features, split)

    def eval_metrics(self) -> Sequence[str]:
        """Those that all parts have."""
        own = [each.eval_metrics() for each in self._leading]
        shared = [name for name in own[0] if all(name in each for each in own)]
        return [*shared, *["exact_match"] * (self._writes_labels and not self._of_language_model())]


def _unmixable(first: Any, other: Any, reason: str) -> UserError:
    return UserError(
        f"{first.name} and {other.name} cannot be mixed: {reason}. Parts must be of one kind, but "
        "for classes beside texts."
    )


def _pooled(*sides: Features) -> Feature:
    """Targets with the labels of both."""
    ours, theirs = (cast(ClassLabels, each["targets"].vocabulary) for each in sides)
    pooled = type(ours)([*dict.fromkeys([*ours.tokens, *theirs.tokens])])
    if (targets := sides[0]["targets"]).is_sequence:
        return dataclasses.replace(targets, vocabulary=pooled)
    return label_feature(pooled)


def parts_in(options: Mapping[str, Any]) -> dict[str, tuple[Any, Mapping[str, Any]]]:
    """By name, the class and the options of each registered part that a mixture's options list."""
    parts, found = options.get("parts"), {}
    for name, own in parts.items() if isinstance(parts, Mapping) else ():
        if isinstance(own, Mapping):
            problem = registry.split_problem_name(str(own.get("problem")))[0]
            if kind := registry.PROBLEMS.entries().get(problem):
                found[name] = kind, own
    return found
