"""Makes one of our Problems from a problem class of Tensor2Tensor 1.x."""

import functools
import logging
import math
import types
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, ClassVar

import tensorflow as tf

from t2t import metrics, registry
from t2t.compat import problems, text_encoder
from t2t.data_generators import records
from t2t.data_generators.labelled import label_feature
from t2t.data_generators.problem import Problem, Sample
from t2t.data_generators.text_problems import text_feature
from t2t.data_generators.vocabularies import ClassLabels
from t2t.data_generators.writing import adoption
from t2t.dims import Dim
from t2t.errors import UserError, excerpt
from t2t.features import Feature, Features

_log = logging.getLogger(__name__)

_SIDES = ("inputs", "targets")
# These build graphs of TensorFlow 1, and so change what the model sees or is measured by.
_UNSUPPORTED = ("preprocess_example", "preprocess", "dataset", "input_fn", "eval_metric_fns")


def adapted(old: type, name: str) -> type[Problem]:
    values = {"_adapted": old, "__module__": old.__module__, "__doc__": old.__doc__}
    return type(old.__name__, (Adapter,), values | {"_name": name})


class Adapter(Problem):
    _adapted: ClassVar[Any]

    @functools.cached_property
    def _old(self) -> Any:
        old = self._adapted()
        if methods := [name for name in _UNSUPPORTED if hasattr(old, name)]:
            raise UserError(
                f"{self._adapted.__name__} defines {methods[0]}, which t2t would not call. Do that "
                "work in generate_samples."
            )
        if getattr(old, "packed_length", None):
            _log.warning("packed_length has no effect here. Batches hold texts of like length.")
        return old

    def _overrides(self, method: str) -> bool:
        return not getattr(self._adapted, method).__module__.startswith("t2t.")

    @property
    def _writes_files(self) -> bool:
        is_text = isinstance(self._old, problems.Text2TextProblem)
        return not is_text or self._overrides("generate_data")

    @property
    def dataset_splits(self) -> Sequence[Mapping[str, Any]]:  # type: ignore[override]
        if not self._writes_files:
            return self._old.dataset_splits
        return [{"split": split, "shards": len(paths)} for split, paths in self._files.items()]

    @property
    def is_generate_per_split(self) -> bool:  # type: ignore[override]
        return self._writes_files or bool(self._old.is_generate_per_split)

    def _begin(self, data_dir: Path, tmp_dir: Path) -> None:
        self._data_dir, self._tmp_dir = str(data_dir), str(tmp_dir)

    @functools.cached_property
    def _files(self) -> dict[str, list[Path]]:
        """Runs the problem's own `generate_data`, once."""
        old = self._old
        old._scratch_parent = self._data_dir
        old.generate_data(self._data_dir, self._tmp_dir, -1)
        if not any(Path(old._scratch.name).iterdir()):
            raise UserError(
                f"{self._adapted.__name__}.generate_data wrote nothing to self.training_filepaths. "
                "If it wrote shards into the data directory, run t2t-datagen again with --adopt."
            )
        return adoption.find_shards(Path(old._scratch.name), old.dataset_filename())

    def generate_samples(self, data_dir: str, tmp_dir: str, dataset_split: str) -> Iterator[Sample]:
        old = self._old
        if self._writes_files:
            samples = _records(self._files[dataset_split])
        elif self._gives_text():
            samples = map(self._as_text, old.generate_samples(data_dir, tmp_dir, dataset_split))
        else:
            samples = old.generate_encoded_samples(data_dir, tmp_dir, dataset_split)
        return (sample for sample in samples if sample is not None)

    def _gives_text(self) -> bool:
        """Then t2t encodes it, and keeps the dev text as it was for BLEU."""
        plain = problems.Text2TextProblem, problems.Text2ClassProblem
        return any(
            self._adapted.generate_encoded_samples is x.generate_encoded_samples for x in plain
        )

    def _as_text(self, sample: Any) -> Any:
        if not isinstance(sample, Mapping):
            return sample
        texts = {
            side: getattr(self._old, f"{side}_prefix") + text_encoder.to_unicode(sample[side])
            for side in _SIDES
            if isinstance(sample.get(side), str | bytes)
        }
        if isinstance(self._old, problems.Text2ClassProblem):
            sample = {"targets" if key == "label" else key: x for key, x in sample.items()}
        return {**sample, **texts}

    def features(self, training_samples: Callable[[], Iterable[Sample]]) -> Features:
        next(iter(training_samples()), None)  # Old problems make their vocabularies on the way.
        if not self._writes_files and self._gives_text():
            self._old.get_or_create_vocab(self._data_dir, self._tmp_dir)
        return self._stored_features(Path(self._data_dir))

    def _shard_prefix(self) -> str:
        return self._old.dataset_filename()

    def _stored_features(self, data_dir: Path) -> Features:
        encoders, features = self._old.get_feature_encoders(str(data_dir)), {}
        modalities, sizes = self._modalities(str(data_dir))
        for side in (
            each for each in _SIDES if each in encoders and each in (modalities or _SIDES)
        ):
            size, encoder = sizes.get(side), encoders[side]
            if modalities.get(side) == "class_label" and type(encoder) is text_encoder.TextEncoder:
                encoder = text_encoder.ClassLabelEncoder([str(i) for i in range(size or 0)])
            vocabulary = text_encoder.vocabulary_of(encoder, size)
            if size and size != vocabulary.vocab_size:
                message = "%s gives %s a vocab_size of %d, and its encoder's %d is used."
                _log.warning(message, self._adapted.__name__, side, size, vocabulary.vocab_size)
            if isinstance(vocabulary, ClassLabels):
                features[side] = label_feature(vocabulary)
            else:
                features[side] = text_feature(side, vocabulary)
        fields = self._old.example_reading_spec()[0]
        extras = {name: _extra(name, spec) for name, spec in fields.items() if name not in _SIDES}
        self._is_translation = "inputs" in features and features["targets"].is_sequence
        return features | {name: feature for name, feature in extras.items() if feature}

    def _modalities(self, data_dir: str) -> tuple[dict[str, str], dict[str, int]]:
        """What the problem's `hparams` say. Releases before 1.10 gave (modality, size) pairs."""
        defaults = types.SimpleNamespace(modality={}, vocab_size={}, input_modality={})
        of_model = types.SimpleNamespace(data_dir=data_dir)
        self._old.hparams(defaults, of_model)
        if changed := [name for name in vars(of_model) if name != "data_dir"]:
            raise UserError(
                f"{self._adapted.__name__}.hparams sets {changed[0]}. Use a hparam set."
            )
        pairs = dict(defaults.input_modality)
        pairs |= (
            {"targets": defaults.target_modality} if hasattr(defaults, "target_modality") else {}
        )
        kinds = defaults.modality | {name: kind for name, (kind, _) in pairs.items()}
        for side in _SIDES:
            if kinds.get(side, "symbol") not in ("symbol", "class_label"):
                raise UserError(
                    f"{self._adapted.__name__} gives {side} the modality {excerpt(kinds[side])}. "
                    "Only symbols and class labels carry over. Port it to a Problem of t2t."
                )
        if "targets" not in kinds or isinstance(self._old, problems.Text2TextProblem):
            kinds = {}  # Its encoders say which sides it has.
        return kinds, defaults.vocab_size | {name: size for name, (_, size) in pairs.items()}

    def eval_metrics(self) -> Sequence[str]:
        wanted = list(dict.fromkeys(self._old.eval_metrics()))
        known = [
            *metrics.TEACHER_FORCED,
            *(registry.METRICS.entries() if self._is_translation else ()),
        ]
        if (lacking := [x for x in wanted if x not in known]) and self._overrides("eval_metrics"):
            _log.warning(
                "t2t does not report these metrics here: %s.", ", ".join(map(str, lacking))
            )
        return [name for name in wanted if name in known]


def _extra(name: str, spec: Any) -> Feature | None:
    """A field that is not of numbers is left out, and generation says so."""
    if spec.dtype not in (tf.int64, tf.float32):
        return None
    is_fixed = isinstance(spec, tf.io.FixedLenFeature)
    return Feature(
        (Dim(f"{name}_values", math.prod(spec.shape) if is_fixed else None),), spec.dtype.name
    )


def _records(paths: list[Path]) -> Iterator[dict[str, list[Any]]]:
    dataset = tf.data.TFRecordDataset([str(path) for path in paths])
    for record in records.untuned(dataset).as_numpy_iterator():
        fields = tf.train.Example.FromString(record).features.feature
        yield {
            k: list(getattr(v, v.WhichOneof("kind") or "int64_list").value)
            for k, v in fields.items()
        }
