"""CIFAR-10, by Alex Krizhevsky, Vinod Nair and Geoffrey Hinton (Krizhevsky, 2009)."""

from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from t2t import registry
from t2t.data_generators.download import extract, maybe_download
from t2t.data_generators.image_problems import Image2ClassProblem
from t2t.data_generators.problem import ONE_SHARD_EACH, DatasetSplit, Sample
from t2t.errors import UserError

_SIDE = 32
_RECORD_BYTES = 1 + 3 * _SIDE**2  # The label, then the pixels, channel by channel.
_FILES = [*(f"data_batch_{number}.bin" for number in range(1, 6)), "test_batch.bin"]
_FOLDER = "cifar-10-batches-bin"
_LABELS = (
    *("airplane", "automobile", "bird", "cat", "deer"),
    *("dog", "frog", "horse", "ship", "truck"),
)


@registry.register_problem
class ImageCifar10(Image2ClassProblem):
    """Colour photographs of 32 by 32 pixels. The last tenth of the training set is dev."""

    is_generate_per_split = True
    dataset_splits = ONE_SHARD_EACH
    url: str = "https://www.cs.toronto.edu/~kriz/cifar-10-binary.tar.gz"
    height = width = _SIDE
    _is_symmetric = True

    _sha256 = "c4a38c50a1bc5f3a1c5537f2155ab9d68f9f25eb1ed8d9ddda3db29a59bca1dd"

    def class_labels(self, data_dir: str | None = None) -> Sequence[str]:
        return _LABELS

    def source_files(self, tmp_dir: str) -> Sequence[Path]:
        root = Path(tmp_dir, "cifar10")
        if not (root / _FOLDER).is_dir():
            if not (root / "unpacked").is_dir():
                archive = min(root.glob("cifar-10-binary*.tar.gz"), default=None)
                archive = archive or root / "cifar-10-binary.tar.gz"
                extract(maybe_download(self.url, archive, self._sha256), root / "unpacked")
            root /= "unpacked"
        return [root / _FOLDER / name for name in _FILES]

    def generate_samples(self, data_dir: str, tmp_dir: str, dataset_split: str) -> Iterator[Sample]:
        *training, test = self.source_files(tmp_dir)
        paths = [test] if dataset_split == DatasetSplit.TEST else training
        records = np.concatenate([_read_records(path) for path in paths])
        cut = len(records) - len(records) // 10
        parts = {DatasetSplit.TRAIN: records[:cut], DatasetSplit.EVAL: records[cut:]}
        for record in parts.get(dataset_split, records):
            pixels = record[1:].reshape(3, _SIDE, _SIDE).transpose(1, 2, 0)
            yield {"inputs": pixels, "label": record[0]}


def _read_records(path: Path) -> np.ndarray:
    count, rest = divmod(path.stat().st_size, _RECORD_BYTES)
    if rest or not 0 < count <= 10**5:
        raise UserError(
            f"{path} is cut short, or is not a CIFAR-10 batch: 1 to 100,000 records of "
            f"{_RECORD_BYTES:,} bytes."
        )
    records = np.fromfile(path, np.uint8).reshape(count, _RECORD_BYTES)
    if records[:, 0].max() >= len(_LABELS):
        raise UserError(f"{path} is not a CIFAR-10 batch: it has the label {records[:, 0].max()}.")
    return records
