"""Stands in for the old base classes of problems. `adapter.py` makes ours from their subclasses."""

import functools
import itertools
import os
import re
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import tensorflow as tf

from t2t import metrics, storage
from t2t.compat import generator_utils
from t2t.compat import text_encoder as encoders
from t2t.data_generators import text_files
from t2t.data_generators.problem import SPLIT_NAMES, DatasetSplit
from t2t.errors import UserError

Samples = Iterable[dict[str, Any]]


def old_name(name: str) -> str:
    """The registered name of a class. Unlike ours, `My_Set` gives `my__set`."""
    name = re.sub("(?<=.)(?=[A-Z][a-z0-9])", "_", name)
    return re.sub("(?<=[a-z0-9])(?=[A-Z])", "_", name).lower()


class VocabType:
    CHARACTER = "character"  # It means bytes.
    SUBWORD = "subwords"
    TOKEN = "tokens"


class Problem:
    """Whatever is a plain attribute here, a subclass may make a property."""

    name = ""

    def __init__(self, was_reversed: bool = False, was_copy: bool = False) -> None:
        self._was_reversed, self._was_copy = was_reversed, was_copy

    def generate_data(self, data_dir: str, tmp_dir: str, task_id: int = -1) -> None:
        raise self._no_generator(data_dir)

    def _no_generator(self, data_dir: str) -> UserError:
        return UserError(
            f"{type(self).__name__} has no generator. If {data_dir} has its shards, run "
            f"t2t-datagen --adopt --problem={self.name} --data_dir={data_dir}."
        )

    def dataset_filename(self) -> str:
        return self.name

    def feature_encoders(self, data_dir: str) -> dict[str, Any]:
        return {"inputs": encoders.TextEncoder(), "targets": encoders.TextEncoder()}

    def get_feature_encoders(self, data_dir: str) -> dict[str, Any]:
        self._encoders = self.feature_encoders(data_dir)
        return self._encoders

    def hparams(self, defaults: Any, model_hparams: Any) -> None:
        """A subclass notes its modalities and the sizes of its vocabularies in `defaults`."""

    def example_reading_spec(self) -> tuple[dict[str, Any], Any]:
        return {name: tf.io.VarLenFeature(tf.int64) for name in ("inputs", "targets")}, None

    def eval_metrics(self) -> list[str]:
        return list(metrics.TEACHER_FORCED)

    @functools.cached_property
    def _scratch(self) -> tempfile.TemporaryDirectory[str]:
        """Where the files of a `generate_data` go. Our shards are made from those."""
        parent = getattr(self, "_scratch_parent", None)
        return tempfile.TemporaryDirectory(storage.PARTIAL_SUFFIX, ".", parent)

    def data_filepaths(
        self, split: str, output_dir: str, num_shards: int, shuffled: bool = False
    ) -> list[str]:
        start = os.path.join(self._scratch.name, f"{self.dataset_filename()}-{SPLIT_NAMES[split]}")
        return [f"{start}-{index:05}-of-{num_shards:05}" for index in range(num_shards)]

    def training_filepaths(
        self, data_dir: str, num_shards: int, shuffled: bool = False
    ) -> list[str]:
        return self.data_filepaths(DatasetSplit.TRAIN, data_dir, num_shards)

    def dev_filepaths(self, data_dir: str, num_shards: int, shuffled: bool = False) -> list[str]:
        return self.data_filepaths(DatasetSplit.EVAL, data_dir, num_shards)

    def test_filepaths(self, data_dir: str, num_shards: int, shuffled: bool = False) -> list[str]:
        return self.data_filepaths(DatasetSplit.TEST, data_dir, num_shards)


class Text2TextProblem(Problem):
    dataset_splits: Any = (
        {"split": DatasetSplit.TRAIN, "shards": 100},
        {"split": DatasetSplit.EVAL, "shards": 1},
    )
    is_generate_per_split = False
    has_inputs = True
    vocab_type = VocabType.SUBWORD
    approx_vocab_size = 2**15
    oov_token: str | None = None
    max_samples_for_vocab: int | None = None
    additional_reserved_tokens: Sequence[str] = ()
    use_vocab_from_other_problem: Any = None
    packed_length: int | None = None
    inputs_prefix = targets_prefix = ""

    @property
    def vocab_filename(self) -> str:
        if other := self.use_vocab_from_other_problem:
            return other.vocab_filename
        if self.vocab_type == VocabType.SUBWORD:
            return f"vocab.{self.dataset_filename()}.{self.approx_vocab_size}.subwords"
        return f"vocab.{self.dataset_filename()}.tokens"

    def generate_samples(self, data_dir: str, tmp_dir: str, dataset_split: str) -> Samples:
        raise self._no_generator(data_dir)

    def generate_text_for_vocab(self, data_dir: str, tmp_dir: str) -> Iterator[str]:
        samples = self.generate_samples(data_dir, tmp_dir, DatasetSplit.TRAIN)
        for sample in itertools.islice(samples, self.max_samples_for_vocab or None):
            texts = (sample.get(name) for name in ("inputs", "targets"))
            yield from (text for text in texts if isinstance(text, str | bytes))  # type: ignore[misc]

    def get_or_create_vocab(self, data_dir: str, tmp_dir: Any, force_get: bool = False) -> Any:
        if self.vocab_type == VocabType.CHARACTER:
            return encoders.ByteTextEncoder()
        path = os.path.join(data_dir, self.vocab_filename)
        if self.vocab_type == VocabType.TOKEN:
            return encoders.TokenTextEncoder(path, replace_oov=self.oov_token)
        if self.vocab_type != VocabType.SUBWORD:
            raise UserError(
                f"{type(self).__name__}.vocab_type is {self.vocab_type!r}, not a VocabType."
            )
        if force_get:
            return encoders.SubwordTextEncoder(path)
        if other := self.use_vocab_from_other_problem:
            return other.get_or_create_vocab(data_dir, tmp_dir)
        return generator_utils.get_or_generate_vocab_inner(
            data_dir,
            self.vocab_filename,
            self.approx_vocab_size,
            self.generate_text_for_vocab(data_dir, tmp_dir),
            reserved_tokens=[*encoders.RESERVED_TOKENS, *self.additional_reserved_tokens],
        )

    def feature_encoders(self, data_dir: str) -> dict[str, Any]:
        encoder = self.get_or_create_vocab(data_dir, None, force_get=True)
        return {"targets": encoder} | ({"inputs": encoder} if self.has_inputs else {})

    def generate_encoded_samples(self, data_dir: str, tmp_dir: str, dataset_split: str) -> Samples:
        samples = self.generate_samples(data_dir, tmp_dir, dataset_split)
        encoder = self.get_or_create_vocab(data_dir, tmp_dir)
        prefixes = self.inputs_prefix, self.targets_prefix
        return text2text_generate_encoded(samples, encoder, None, self.has_inputs, *prefixes)

    def generate_data(self, data_dir: str, tmp_dir: str, task_id: int = -1) -> None:
        """Only a subclass that overrides this, and calls it, comes here."""
        paths = {
            each["split"]: self.data_filepaths(each["split"], data_dir, each["shards"])
            for each in self.dataset_splits
        }
        if not self.is_generate_per_split:
            paths = {DatasetSplit.TRAIN: [path for each in paths.values() for path in each]}
        for split, files in paths.items():
            samples = self.generate_encoded_samples(data_dir, tmp_dir, split)
            generator_utils.generate_files(samples, files)

    def eval_metrics(self) -> list[str]:
        return [*metrics.TEACHER_FORCED, "bleu"]


class Text2SelfProblem(Text2TextProblem):
    has_inputs = False


class Text2ClassProblem(Text2TextProblem):
    num_classes = 0

    def class_labels(self, data_dir: str) -> Sequence[str]:
        return [f"ID_{index}" for index in range(self.num_classes)]

    def feature_encoders(self, data_dir: str) -> dict[str, Any]:
        labels = encoders.ClassLabelEncoder(self.class_labels(data_dir))
        return super().feature_encoders(data_dir) | {"targets": labels}

    def generate_encoded_samples(self, data_dir: str, tmp_dir: str, dataset_split: str) -> Samples:
        samples = self.generate_samples(data_dir, tmp_dir, dataset_split)
        encoder = self.get_or_create_vocab(data_dir, tmp_dir)
        for sample in samples:
            ids = [*encoder.encode(sample["inputs"]), encoders.EOS_ID]
            yield {"inputs": ids, "targets": [sample["label"]]}

    def eval_metrics(self) -> list[str]:
        return ["log_perplexity", "accuracy"]


def text2text_generate_encoded(
    sample_generator: Samples,
    vocab: Any,
    targets_vocab: Any = None,
    has_inputs: bool = True,
    inputs_prefix: str = "",
    targets_prefix: str = "",
) -> Iterator[dict[str, Any]]:
    sides = {"inputs": (vocab, inputs_prefix)} if has_inputs else {}
    sides["targets"] = targets_vocab or vocab, targets_prefix
    for sample in sample_generator:
        texts = {name: encoders.to_unicode(sample[name]) for name in sides}
        yield dict(sample) | {
            name: [*encoder.encode(prefix + texts[name]), encoders.EOS_ID]
            for name, (encoder, prefix) in sides.items()
        }


def txt_line_iterator(txt_path: str) -> Iterator[str]:
    return map(str.strip, text_files.read_lines(txt_path))


def text2self_txt_iterator(txt_path: str) -> Iterator[dict[str, Any]]:
    return ({"targets": line} for line in txt_line_iterator(txt_path))


def text2text_txt_tab_iterator(txt_path: str) -> Iterator[dict[str, Any]]:
    for number, line in enumerate(txt_line_iterator(txt_path), 1):
        source, tab, target = line.partition("\t")
        if tab:
            yield {"inputs": source.strip(), "targets": target.strip()}
        elif line:
            raise UserError(f"{txt_path}, line {number}: expected input<TAB>target.")
