"""Clips of MNIST's digits, whose class is how one of them moves."""

import math
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
from PIL import Image

from t2t import registry
from t2t.data_generators.corpora import mnist
from t2t.data_generators.image_problems import Video2ClassProblem
from t2t.data_generators.problem import ONE_SHARD_EACH, DatasetSplit, Sample
from t2t.errors import UserError

# What changes over a clip: the column and the row, in heights of the frame, the logarithm of the
# size, and the angle. A change of column or angle takes either sign, so a mirror keeps the class.
_MOTIONS = {
    "up": (0, -0.35, 0, 0),
    "down": (0, 0.35, 0, 0),
    "sideways": (0.35, 0, 0, 0),
    "growing": (0, 0, 0.6, 0),
    "shrinking": (0, 0, -0.6, 0),
    "turning": (0, 0, 0, 1.2),
}
_TENTHS = {DatasetSplit.TRAIN: (0, 8), DatasetSplit.EVAL: (8, 9), DatasetSplit.TEST: (9, 10)}
_NOISE = 12


@registry.register_problem
class VideoMovingDigits(Video2ClassProblem):
    """One digit moves in one of six ways, and another stands still. No single frame tells how.

    The digits are MNIST's 10,000 test images, of which each split has its own.
    """

    is_generate_per_split = True
    dataset_splits = ONE_SHARD_EACH
    base_url: str = mnist.ImageMnist.base_url
    frames, height, width, channels = 8, 32, 40, 1
    train_size: int = 12000
    test_size: int = 1000
    _is_symmetric = True

    def class_labels(self, data_dir: str | None = None) -> Sequence[str]:
        return list(_MOTIONS)

    def source_files(self, tmp_dir: str) -> Sequence[Path]:
        return [mnist.fetch(mnist.ImageMnist, self.base_url, tmp_dir, mnist.TEST_IMAGES)]

    def generate_samples(self, data_dir: str, tmp_dir: str, dataset_split: str) -> Iterator[Sample]:
        [path] = self.source_files(tmp_dir)
        digits = mnist.read_idx(path, (mnist.SIDE, mnist.SIDE))
        if len(digits) < 10:
            raise UserError(f"{path} has {len(digits)} images, and three splits need 10.")
        start, end = (len(digits) * each // 10 for each in _TENTHS[dataset_split])
        random = np.random.default_rng(np.random.randint(2**31))
        for _ in range(self.train_size if dataset_split == DatasetSplit.TRAIN else self.test_size):
            label = int(random.integers(len(_MOTIONS)))
            moving, still = map(Image.fromarray, digits[random.integers(start, end, 2)])
            sign = random.choice([-1, 1])
            change = np.multiply(list(_MOTIONS.values())[label], [sign, 1, 1, sign])
            change *= random.uniform(0.5, 1)
            middle, times = self._pose(random), np.linspace(-0.5, 0.5, self.frames)
            clip = np.stack([self._drawn(moving, middle + time * change) for time in times])
            clip = np.maximum(clip, self._drawn(still, self._pose(random)))
            clip = np.clip(clip + random.normal(0, _NOISE, clip.shape), 0, 255).astype(np.uint8)
            yield {"inputs": np.repeat(clip[..., None], self.channels, 3), "label": label}

    def _pose(self, random: np.random.Generator) -> np.ndarray:
        """The same for every class, in the middle of the clip."""
        columns = self.width / self.height
        return random.uniform([0.2, 0.2, -0.8, -0.6], [max(columns - 0.2, 0.2), 0.8, -0.3, 0.6])

    def _drawn(self, digit: Image.Image, pose: np.ndarray) -> np.ndarray:
        x, y = pose[:2] * self.height
        shrink = digit.height / (self.height * math.exp(pose[2]))
        cos, sin, centre = shrink * math.cos(pose[3]), shrink * math.sin(pose[3]), digit.height / 2
        to_digit = cos, sin, centre - cos * x - sin * y, -sin, cos, centre + sin * x - cos * y
        size = self.width, self.height
        return np.asarray(
            digit.transform(size, Image.Transform.AFFINE, to_digit, Image.Resampling.BILINEAR)
        )
