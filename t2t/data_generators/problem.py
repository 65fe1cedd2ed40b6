"""Problem: what the data is."""

import inspect
import json
import os
import types
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, Self

import numpy as np

from t2t import metrics
from t2t.data_generators import hub_datasets
from t2t.data_generators.writing import held_out
from t2t.errors import UserError, excerpt, unknown_name
from t2t.features import Features, Vocabulary

__all__ = ["DatasetSplit", "Problem"]

Sample = Mapping[str, Any]

_PLAIN = (str, int, float, list, tuple, dict, type(None))


class DatasetSplit:
    TRAIN = "train"
    EVAL = "eval"
    TEST = "test"


# What a split is called in the names of shards, and in messages.
SPLIT_NAMES = {DatasetSplit.TRAIN: "train", DatasetSplit.EVAL: "dev", DatasetSplit.TEST: "test"}
ONE_SHARD_EACH = tuple({"split": split, "shards": 1} for split in SPLIT_NAMES)


class Problem:
    """A data set: its samples, and the features that they have.

    Each constructor argument, and each public class attribute that holds plain data, is an
    option, which gin sets as `ClassName.option = value`. A property may override an attribute.

    Attributes:
        dataset_splits: The splits, and the number of shards in each.
        is_generate_per_split: If true, `generate_samples` is asked for each split. If false it
            is asked only for the training split, and its samples are dealt out to all splits in
            proportion to their shards, by a hash of each input.
    """

    dataset_splits: Sequence[Mapping[str, Any]] = (
        {"split": DatasetSplit.TRAIN, "shards": 100},
        {"split": DatasetSplit.EVAL, "shards": 1},
    )
    is_generate_per_split: bool = False

    _name = ""
    _given: Mapping[str, Any] = {}
    # Options that name input files. They are made absolute, and count among the sources.
    _file_options: tuple[str, ...] = ()
    # Options that may name folders. They are only made absolute.
    _folder_options: tuple[str, ...] = ()
    # Whether a data directory may supply the options that the problem cannot do without.
    _remembers_options = True
    # Options that say how to read its files, and so do not carry over to other files.
    _reading_options: tuple[str, ...] = ()
    # Options that are dicts whose order counts.
    _ordered_options: tuple[str, ...] = ()
    _is_symmetric = False
    # The vocabularies of a run, by feature. It uses these in place of building its own.
    _inherited: Mapping[str, Vocabulary] = {}
    # Whether those already have what `extra_vocab_size` adds.
    _has_grown = False

    def generate_samples(self, data_dir: str, tmp_dir: str, dataset_split: str) -> Iterable[Sample]:
        """Yields a dict for each example, with a value for each feature.

        It may be called several times, and Python's and NumPy's global generators are seeded
        before each. A feature with a vocabulary takes text or ids; any other takes an array.

        Args:
            data_dir: The data directory.
            tmp_dir: The folder for downloads.
            dataset_split: A `DatasetSplit`.
        """
        raise UserError(f"{type(self).__name__} must define generate_samples.")

    def features(self, training_samples: Callable[[], Iterable[Sample]]) -> Features:
        """Describes a sample. Call `training_samples()` to build a vocabulary from them.

        Args:
            training_samples: Gives the training samples anew at each call.
        """
        raise UserError(f"{type(self).__name__} must define features, or be a text problem.")

    def source_files(self, tmp_dir: str) -> Sequence[str | os.PathLike[str]] | None:
        """Fetches and returns every file that the samples come from. None means unknown.

        Shards of known sources are kept while those stay the same, and refused once they change.

        Args:
            tmp_dir: The folder for downloads.
        """
        return None

    def eval_metrics(self) -> Sequence[str]:
        """The metrics that evaluation reports, besides the loss."""
        return metrics.TEACHER_FORCED

    def bleu_tokenize(self) -> str:
        """The sacreBLEU tokenizer. "auto" goes by the script, and "none" suits tokenized text."""
        return "auto"

    def _prepared(self, sample: Sample) -> Sample:
        """Gives a sample's keys the names of the features, where a base class has its own."""
        return sample

    def _cleaned(self, samples: Iterable[Sample]) -> Iterable[Sample]:
        """The training samples that its options keep."""
        return samples

    def _place(self, sample: Sample) -> float:
        """What decides whether a sample is held out."""
        return held_out.place_of(sample.get("inputs", sample.get("targets", [*sample.values()])))

    def _rows(self, samples: Iterable[Sample], features: Features, split: str) -> Iterable[Sample]:
        """Turns samples into the examples to store, where a base class joins or cuts them."""
        return samples

    def _media_files(self) -> Iterable[str]:
        """Sources that are too many to list and hash. Their sizes and times stand for them."""
        return ()

    @classmethod
    def _may_be_mirrored(cls, options: Mapping[str, Any]) -> bool:
        """Whether a picture is known to keep its class in a mirror, as an arrow does not."""
        return cls._is_symmetric

    @classmethod
    def _usual_model(cls, options: Mapping[str, Any]) -> str:
        """The model for a run that names none, if that is not the usual one."""
        return ""

    def _begin(self, data_dir: Path, tmp_dir: Path) -> None:
        """Tells a problem its directories, before generation asks it anything."""

    def _shard_prefix(self) -> str:
        """What the names of shards to adopt start with."""
        return self.name

    def _stored_features(self, data_dir: Path) -> Features:
        """Those of shards to adopt. No vocabulary may be built, since the ids are made."""

        def no_samples() -> Iterable[Sample]:
            raise UserError(f"To adopt shards, {self.name} needs the vocabulary that made them.")

        return self.features(no_samples)

    @property
    def name(self) -> str:
        """The registered name."""
        return self._name or type(self).__name__

    @classmethod
    def configured(cls, name: str, options: Mapping[str, Any]) -> Self:
        """Makes an instance with these options. `registry.problem` calls this.

        Args:
            name: Its registered name.
            options: Values for its constructor and its attributes.
        """
        arguments, attributes = _arguments(cls), _attributes(cls)
        for option, value in options.items():
            if option not in arguments and option not in attributes:
                raise unknown_name(f"option of {cls.__name__}", option, [*arguments, *attributes])
            default = arguments[option].default if option in arguments else attributes[option]
            kind = _declared_type(cls, option, default)
            if not isinstance(value, kind) or (kind is int and isinstance(value, bool)):
                raise UserError(
                    f"{cls.__name__}.{option} must be of type {getattr(kind, '__name__', kind)}, "
                    f"but is {excerpt(value)}."
                )
        paths = *cls._file_options, *cls._folder_options
        options = {k: _absolute(v) if k in paths else v for k, v in options.items()}
        if missing := missing_options(cls, options):
            raise UserError(
                f'The problem {name} needs --gin_param="{cls.__name__}.{missing[0]} = ...".'
            )
        # A subclass can override a property, which an attribute of the instance cannot.
        overrides = {key: value for key, value in options.items() if key not in arguments}
        overrides |= {"_name": name, "_given": dict(options), "__module__": cls.__module__}
        subclass = type(cls.__name__, (cls,), overrides)
        return subclass(**{key: value for key, value in options.items() if key in arguments})


def _arguments(cls: type) -> dict[str, inspect.Parameter]:
    parameters = inspect.signature(cls).parameters
    return {k: p for k, p in parameters.items() if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)}


def _attributes(cls: type) -> dict[str, Any]:
    return {
        name: value
        for base in reversed(cls.__mro__)
        for name, value in vars(base).items()
        if not name.startswith("_") and isinstance(value, _PLAIN)
    }


def missing_options(cls: type, options: Mapping[str, Any]) -> list[str]:
    """The options that have no default and were not given."""
    return [k for k, p in _arguments(cls).items() if p.default is p.empty and k not in options]


def _declared_type(cls: type, option: str, default: Any) -> Any:
    """That of the default, or an annotation such as `str | None`. Otherwise anything goes."""
    for base in cls.__mro__:
        kind = vars(base).get("__annotations__", {}).get(option)
        if isinstance(kind, types.UnionType) and set(kind.__args__) <= {bool, int, str, type(None)}:
            return kind
    return type(default) if type(default) in (bool, int, str) else object


def _absolute(paths: Any) -> Any:
    if isinstance(paths, list | tuple):
        return [_absolute(path) for path in paths]
    if source := hub_datasets.parse(paths):
        return str(source)
    is_path = paths and isinstance(paths, str | os.PathLike)
    return os.path.abspath(os.path.expanduser(paths)) if is_path else paths


def option_files(problem: Problem) -> list[str]:
    values = (_absolute(getattr(problem, name)) or [] for name in problem._file_options)
    return [path for value in values for path in ([value] if isinstance(value, str) else value)]


def given_options(problem: Problem) -> dict[str, Any]:
    """The options as they were passed, in their JSON form. They make the same problem again."""
    return _as_json(problem._given)


def default_options(cls: type) -> dict[str, Any]:
    """Each option's default, in its JSON form."""
    return _as_json(_attributes(cls) | {k: p.default for k, p in _arguments(cls).items()})


def option_values(problem: Problem) -> dict[str, Any]:
    """Every option, given or not, in its JSON form."""
    defaults = {name: parameter.default for name, parameter in _arguments(type(problem)).items()}
    attributes = {name: getattr(problem, name) for name in _attributes(type(problem))}
    return _as_json({**attributes, **defaults, **problem._given})


def _as_json(values: Mapping[str, Any]) -> dict[str, Any]:
    def plain(value: object) -> str:
        if isinstance(value, os.PathLike):
            return os.fspath(value)
        return f"<{getattr(value, '__qualname__', type(value).__qualname__)}>"

    return json.loads(json.dumps(values, default=plain))


def shard_counts(problem: Problem) -> dict[str, int]:
    """`dataset_splits`, checked."""
    counts = {}
    for entry in problem.dataset_splits:
        split, shards = (
            entry.get(k) if isinstance(entry, Mapping) else 0 for k in ("split", "shards")
        )
        if split not in SPLIT_NAMES or split in counts or not isinstance(shards, int) or shards < 1:
            raise UserError(
                f"Each of {type(problem).__name__}.dataset_splits must be like {{'split': "
                f"DatasetSplit.TRAIN, 'shards': 10}}, with no split twice, not {excerpt(entry)}."
            )
        counts[split] = shards
    if DatasetSplit.TRAIN not in counts:
        raise UserError(f"{type(problem).__name__}.dataset_splits has no training split.")
    return counts


def stream_of(problem: Problem, data_dir: Path, tmp_dir: Path, split: str) -> Iterator[Sample]:
    """What `generate_samples` gives, checked."""
    samples = problem.generate_samples(str(data_dir), str(tmp_dir), split)
    if not isinstance(samples, Iterable):
        raise UserError(f"{type(problem).__name__}.generate_samples must yield its samples.")
    for sample in samples:
        if not isinstance(sample, Mapping):
            raise UserError(
                f"{type(problem).__name__}.generate_samples gave {excerpt(sample)}, not a dict."
            )
        yield problem._prepared(sample)


def digest_with(digest: int, sample: Any) -> int:
    """Extends a checksum by the plain values of a sample."""
    for value in sample.values() if isinstance(sample, Mapping) else ():
        if isinstance(value, np.ndarray) and not value.dtype.hasobject:
            digest = zlib.crc32(value.tobytes(), digest)
        elif isinstance(value, str | int | float | list | tuple):
            digest = zlib.crc32(ascii(value).encode(), digest)
    return digest


def repeatable(problem: Problem, samples: Iterable[Any], digests: set[int]) -> Iterator[Any]:
    """Refuses a stream that differs from its earlier passes, whose checksums are `digests`."""
    digest = 0
    for sample in samples:
        digest = digest_with(digest, sample)
        yield sample
    digests.add(digest)
    if len(digests) > 1:
        raise UserError(
            f"{type(problem).__name__}.generate_samples gave other samples, or another order, when "
            "it was called again, so its splits would overlap. Seed any generator of your own "
            "inside it, or set is_generate_per_split = True."
        )
