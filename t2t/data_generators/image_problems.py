"""Base classes for labelled images and video clips."""

import math
from collections.abc import Callable, Iterable

from t2t.data_generators.labelled import LabelledProblem, label_feature
from t2t.data_generators.problem import Sample
from t2t.data_generators.vocabularies import ClassLabels
from t2t.dims import Dim
from t2t.errors import UserError
from t2t.features import Feature, Features

__all__ = ["Image2ClassProblem", "Video2ClassProblem"]

_MOST_VALUES = 2**26


class Image2ClassProblem(LabelledProblem):
    """Samples are `{"inputs": a path or uint8 pixels, "label": an index or a name}`.

    An image of another size is scaled until it covers `height` by `width`, and its middle is
    kept. Set `num_classes`, or define `class_labels` to give the classes names.
    """

    height: int = 64
    width: int = 64
    channels: int = 3
    skip_bad_files: bool = False

    def features(self, training_samples: Callable[[], Iterable[Sample]]) -> Features:
        sizes, labels = self._sizes(), ClassLabels(self.class_labels(None))
        if min(sizes.values()) < 1 or math.prod(sizes.values()) > _MOST_VALUES:
            raise UserError(f"An example has from 1 to {_MOST_VALUES:,} values, unlike {sizes}.")
        if labels.vocab_size < 2:
            raise UserError(
                f"{type(self).__name__} needs two or more classes, but has {labels.tokens}."
            )
        dims = tuple(Dim(*each) for each in sizes.items())
        inputs = Feature(
            dims, "uint8", role="input", kind="video" if "frames" in sizes else "image"
        )
        return {"inputs": inputs, "targets": label_feature(labels)}

    def _sizes(self) -> dict[str, int]:
        return {"height": self.height, "width": self.width, "channels": self.channels}


class Video2ClassProblem(Image2ClassProblem):
    """The same for clips of [frames, height, width, channels], with any number of channels.

    The frames of a video file are spread evenly over its length.
    """

    frames: int = 16
    height = 128
    width = 171

    def _sizes(self) -> dict[str, int]:
        return {"frames": self.frames, **super()._sizes()}
