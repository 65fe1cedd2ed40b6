"""Problems made from tensorflow-datasets (TFDS), by naming a data set and its fields."""

import functools
import logging
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from t2t import registry
from t2t.data_generators import records, text_problems
from t2t.data_generators.image_problems import Image2ClassProblem
from t2t.data_generators.problem import DatasetSplit, Problem, Sample
from t2t.errors import UserError, choose, unknown_name

__all__ = ["TfdsProblem"]

_log = logging.getLogger(__name__)

_READ_TOGETHER = 256


class TfdsProblem(Problem):
    """Supplies the samples of any Problem. List it before the base that gives the features.

    Attributes:
        tfds_name: The data set, with its config if it has one: "wmt14_translate/de-en".
        tfds_fields: The TFDS field behind each key of a sample. `a/b` is field b within a.
        tfds_splits: The TFDS split, or slice, behind each of `dataset_splits`.
        tfds_data_dir: Where TFDS keeps its data. The default is `<tmp_dir>/tensorflow_datasets`.
    """

    tfds_name: str = ""
    tfds_fields: Mapping[str, str] = {}
    tfds_splits: Mapping[str, str] = {
        DatasetSplit.TRAIN: "train",
        DatasetSplit.EVAL: "validation",
        DatasetSplit.TEST: "test",
    }
    tfds_data_dir: str | None = None
    is_generate_per_split = True
    train_shards: int = 100

    # Where it was prepared. Some sets learn their classes' names only then.
    _tmp_dir: str | None = None

    @property
    def dataset_splits(self) -> Sequence[Mapping[str, Any]]:  # type: ignore[override]
        return [
            {"split": split, "shards": self.train_shards if split == DatasetSplit.TRAIN else 1}
            for split in self.tfds_splits
        ]

    def source_files(self, tmp_dir: str) -> Sequence[Path]:
        """TFDS never changes a prepared version, so its description stands for its shards.

        Args:
            tmp_dir: The folder for downloads.
        """
        return [Path(self._prepared_builder(tmp_dir).data_dir, "dataset_info.json")]

    def generate_samples(self, data_dir: str, tmp_dir: str, dataset_split: str) -> Iterator[Sample]:
        builder, split = self._prepared_builder(tmp_dir), self.tfds_splits[dataset_split]
        try:
            dataset = builder.as_dataset(split=split, shuffle_files=False)
        except (AssertionError, KeyError, ValueError) as error:
            raise UserError(
                f"{self.tfds_name} has the splits {list(builder.info.splits)}, and cannot give "
                f"{split!r}: {error} Set {type(self).__name__}.tfds_splits."
            ) from None
        dataset = records.untuned(dataset).map(
            lambda example: {key: _field(example, path) for key, path in self.tfds_fields.items()}
        )
        # Crossing from TensorFlow to Python costs far more than one short example does.
        if all(spec.shape.is_fully_defined() for spec in dataset.element_spec.values()):
            batches = dataset.batch(_READ_TOGETHER).as_numpy_iterator()
            rows = (row for batch in batches for row in zip(*batch.values(), strict=True))
        else:
            rows = (example.values() for example in dataset.as_numpy_iterator())
        for row in rows:
            yield dict(zip(dataset.element_spec, map(self._plain, row), strict=True))

    def tfds_builder(self, tmp_dir: str | None = None) -> Any:
        """The TFDS builder, with nothing downloaded. Its fields are checked against ours.

        Args:
            tmp_dir: The folder for downloads.
        """
        # This import takes a second, and most problems do not need it.
        import tensorflow_datasets as tfds

        default = tmp_dir and str(Path(tmp_dir, "tensorflow_datasets"))
        name = self.tfds_name.partition("/")[0].partition(":")[0]
        known = tfds.list_builders(with_community_datasets=False)
        if name not in known:
            raise unknown_name("tfds_name", name, known)
        try:
            builder = tfds.builder(self.tfds_name, data_dir=self.tfds_data_dir or default)
        except (AssertionError, ValueError) as error:
            raise UserError(f"TFDS cannot open {self.tfds_name}: {error}") from None
        for path in self.tfds_fields.values():
            _field(builder.info.features, path)
        return builder

    def class_labels(self, data_dir: str | None = None) -> Sequence[str]:
        """For a problem with classes: the names that TFDS has for the field behind "label".

        Args:
            data_dir: Not used.
        """
        path = choose("key of tfds_fields", "label", self.tfds_fields)
        field = _field(self.tfds_builder(self._tmp_dir).info.features, path)
        return getattr(field, "names", None) or super().class_labels(data_dir)  # type: ignore[misc]

    def _prepared_builder(self, tmp_dir: str) -> Any:
        import tensorflow_datasets as tfds

        builder, self._tmp_dir = self.tfds_builder(tmp_dir), tmp_dir
        if not builder.is_prepared():
            _log.info("TFDS is downloading and preparing %s.", self.tfds_name)
            try:
                builder.download_and_prepare(
                    download_config=tfds.download.DownloadConfig(try_download_gcs=False)
                )
            except (OSError, tfds.download.DownloadError) as error:
                raise UserError(f"TFDS cannot prepare {self.tfds_name}: {error}") from None
        return builder

    def _plain(self, value: Any) -> Any:
        try:
            return value.decode() if isinstance(value, bytes) else value
        except UnicodeDecodeError as error:
            raise UserError(f"{self.tfds_name} holds text that is not UTF-8: {error}") from None


def _field(nest: Any, path: str) -> Any:
    def inside(parent: Any, key: str) -> Any:
        return choose("TFDS field", key, dict(parent.items()) if hasattr(parent, "items") else {})

    return functools.reduce(inside, path.split("/"), nest)


@registry.register_problem
class TranslateEndeWmt32k(TfdsProblem, text_problems.Text2TextProblem):
    """WMT 2014 English to German, from TFDS. Dev is newstest2013, and test newstest2014."""

    tfds_name = "wmt14_translate/de-en"
    tfds_fields = {"inputs": "en", "targets": "de"}


@registry.register_problem
class TranslateEnfrWmt32k(TfdsProblem, text_problems.Text2TextProblem):
    """WMT 2014 English to French, from TFDS."""

    tfds_name = "wmt14_translate/fr-en"
    tfds_fields = {"inputs": "en", "targets": "fr"}


@registry.register_problem
class SummarizeCnnDailymail32k(TfdsProblem, text_problems.Text2TextProblem):
    """News articles to their highlights, from TFDS."""

    tfds_name = "cnn_dailymail"
    tfds_fields = {"inputs": "article", "targets": "highlights"}

    def eval_metrics(self) -> Sequence[str]:
        return ("log_perplexity", "accuracy")


@registry.register_problem
class LanguagemodelLm1b32k(TfdsProblem, text_problems.Text2SelfProblem):
    """The One Billion Word benchmark, from TFDS. Dev is 10,000 training sentences."""

    tfds_name = "lm1b"
    tfds_fields = {"targets": "text"}
    tfds_splits = {"train": "train[10000:]", "eval": "train[:10000]", "test": "test"}


@registry.register_problem("sentiment_imdb")
class SentimentIMDB(TfdsProblem, text_problems.Text2ClassProblem):
    """Film reviews to neg or pos, from TFDS. Dev is a tenth of the training set."""

    tfds_name = "imdb_reviews"
    tfds_fields = {"inputs": "text", "label": "label"}
    tfds_splits = {"train": "train[10%:]", "eval": "train[:10%]", "test": "test"}
    approx_vocab_size = 2**13
    train_shards = 10


@registry.register_problem
class ImageTfds(TfdsProblem, Image2ClassProblem):
    """Any TFDS set of labelled images, by its tfds_name. Dev is a twentieth of the training set."""

    tfds_name = "cifar100"
    tfds_fields = {"inputs": "image", "label": "label"}
    tfds_splits = {"train": "train[5%:]", "eval": "train[:5%]", "test": "test"}
    height = width = 32
    train_shards = 10

    @classmethod
    def _may_be_mirrored(cls, options: Mapping[str, Any]) -> bool:
        return str(options.get("tfds_name", cls.tfds_name)).startswith(("cifar", "imagenet"))
