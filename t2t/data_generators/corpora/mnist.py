"""MNIST and Fashion-MNIST: grey images of 28 by 28 pixels, in ten classes.

MNIST is by Yann LeCun, Corinna Cortes and Christopher Burges, from NIST's data. Fashion-MNIST is
by Han Xiao, Kashif Rasul and Roland Vollgraf of Zalando Research (2017), under the MIT licence.
"""

import gzip
import math
import struct
import zlib
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from t2t import registry
from t2t.data_generators.download import maybe_download
from t2t.data_generators.image_problems import Image2ClassProblem
from t2t.data_generators.problem import ONE_SHARD_EACH, DatasetSplit, Sample
from t2t.errors import UserError

_FILES = [
    f"{part}-{kind}-ubyte.gz"
    for part in ("train", "t10k")
    for kind in ("images-idx3", "labels-idx1")
]
TEST_IMAGES = _FILES[2]
SIDE = 28
_MOST_ITEMS = 10**6


@registry.register_problem
class ImageMnist(Image2ClassProblem):
    """Handwritten digits. The last twelfth of the training images, 5,000, is dev."""

    is_generate_per_split = True
    dataset_splits = ONE_SHARD_EACH
    base_url: str = "https://storage.googleapis.com/cvdf-datasets/mnist"
    height, width, channels = SIDE, SIDE, 1

    _folder = "mnist"
    _labels: Sequence[str] = tuple("0123456789")
    _sha256: Sequence[str] = (
        "440fcabf73cc546fa21475e81ea370265605f56be210a4024d2ca8f203523609",
        "3552534a0a558bbed6aed32b30c495cca23d567ec52cac8be1a0730e8010255c",
        "8d422c7b0a1c1c79245a5bcf07fe86e33eeafee792b84584aec276f5a2dbc4e6",
        "f7ae60f92e00ec6debd23a6088c31dbd2371eca3ffa0defaefb259924204aec6",
    )

    def class_labels(self, data_dir: str | None = None) -> Sequence[str]:
        return self._labels

    def source_files(self, tmp_dir: str) -> Sequence[Path]:
        return [fetch(type(self), self.base_url, tmp_dir, name) for name in _FILES]

    def generate_samples(self, data_dir: str, tmp_dir: str, dataset_split: str) -> Iterator[Sample]:
        paths = self.source_files(tmp_dir)
        image_path, label_path = paths[2:] if dataset_split == DatasetSplit.TEST else paths[:2]
        images, labels = read_idx(image_path, (SIDE, SIDE)), read_idx(label_path, ())
        if len(images) != len(labels):
            raise UserError(
                f"{image_path} has {len(images)} images, but {label_path} has {len(labels)} labels."
            )
        cut = len(images) - len(images) // 12
        parts = {DatasetSplit.TRAIN: slice(cut), DatasetSplit.EVAL: slice(cut, None)}
        for index in range(len(images))[parts.get(dataset_split, slice(None))]:
            yield {"inputs": images[index, ..., None], "targets": labels[index]}


@registry.register_problem
class ImageFashionMnist(ImageMnist):
    """Photographs of clothes, in the layout of MNIST."""

    base_url = "https://storage.googleapis.com/tensorflow/tf-keras-datasets"
    _is_symmetric = True

    _folder = "fashion_mnist"
    _labels = (
        *("T-shirt/top", "Trouser", "Pullover", "Dress", "Coat"),
        *("Sandal", "Shirt", "Sneaker", "Bag", "Ankle boot"),
    )
    _sha256 = (
        "3aede38d61863908ad78613f6a32ed271626dd12800ba2636569512369268a84",
        "a04f17134ac03560a47e3764e11b92fc97de4d1bfaf8ba1a3aa29af54cc90845",
        "346e55b948d973a97e58d2351dde16a484bd415d4595297633bb08f03db6a073",
        "67da17c76eaffca5446c3361aaab5c3cd6d1c2608764d35dfb1850b086bf8dd5",
    )


def fetch(problem: type[ImageMnist], base_url: str, tmp_dir: str, name: str) -> Path:
    path = Path(tmp_dir, problem._folder, name)
    return maybe_download(f"{base_url}/{name}", path, problem._sha256[_FILES.index(name)])


def read_idx(path: Path, shape: tuple[int, ...]) -> np.ndarray:
    """A gzipped IDX file of bytes: its type, its rank, each size, and the values."""
    try:
        with gzip.open(path) as file:
            layout = struct.Struct(f">{2 + len(shape)}I")
            magic, count, *sizes = layout.unpack(file.read(layout.size))
            if (magic, tuple(sizes)) != (0x801 + len(shape), shape):
                raise ValueError(f"its header does not describe bytes of shape {['n', *shape]}")
            if count > _MOST_ITEMS:
                raise ValueError(f"it has {count:,} items, and the limit is {_MOST_ITEMS:,}")
            size = count * math.prod(shape)
            if len(data := file.read(size + 1)) != size:
                raise ValueError(f"it does not hold the {count:,} items that its header gives")
    except (OSError, EOFError, ValueError, struct.error, zlib.error) as error:
        raise UserError(f"Cannot read {path} as a gzipped IDX file: {error}.") from None
    return np.frombuffer(data, np.uint8).reshape(count, *shape)
