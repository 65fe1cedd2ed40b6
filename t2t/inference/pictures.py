"""Attention maps and halting times as PNG files."""

import collections
import logging
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from t2t import storage
from t2t.errors import UserError, import_extra
from t2t.features import Feature, Padded
from t2t.layers.module import Context, Notes
from t2t.models.decoding import Example
from t2t.models.model import Model

_log = logging.getLogger(__name__)

MOST_LINES = 100
LONGEST = 512  # Positions, in an input or an output.
_MOST_LABELS = 64
_LONGEST_LABEL = 40
_MOST_INCHES = 60


class Painter:
    """Runs the model once more over an input and its output, and draws what the layers noted."""

    def __init__(self, model: Model, folder: Path) -> None:
        self._model, self._folder = model, folder
        self._new_figure = import_extra("matplotlib.figure", "plots").Figure
        self._drawn = 0

    def draw(self, number: int, example: Example) -> None:
        """Writes `<number>.<layer>.png` for each layer that attends or halts."""
        self._drawn += 1
        if self._drawn == MOST_LINES + 1:
            _log.warning("Only the first %d lines get pictures.", MOST_LINES)
        if self._drawn > MOST_LINES:
            return
        if max(map(len, example.values())) > LONGEST:
            _log.warning("Line %d gets no pictures, having over %d positions.", number, LONGEST)
            return
        context = Context(notes=Notes(heatmaps=[]))
        self._model.score({name: Padded.from_rows([x]) for name, x in example.items()}, context)
        if not context.notes.heatmaps:
            raise UserError(f"{type(self._model).__name__} has no attention or halting to draw.")
        layers = collections.defaultdict(list)
        for kind, path, values in context.notes.heatmaps:
            layers[kind, path].append(values[0].numpy())
        labels = {name: _labels(self._model.features[name], x) for name, x in example.items()}
        for (kind, path), steps in layers.items():
            own = labels.get("inputs" if path.startswith("encoder/") else "targets", [])
            if kind == "halting":
                figure = self._halting(steps[0], own)
            else:
                keys = labels.get("inputs", []) if kind == "cross_attention" else own
                figure = self._attention(np.array(steps), own, keys)
            name = f"{number:06d}.{path.replace('/', '.')}.png"
            # A character that the font lacks is drawn as a box, with a warning for each.
            with storage.replacing(self._folder / name) as file, warnings.catch_warnings():
                warnings.filterwarnings("ignore", "Glyph")
                figure.savefig(file, format="png", dpi=80, bbox_inches="tight")

    def _attention(self, weights: np.ndarray, queries: list[str], keys: list[str]) -> Any:
        """A row of panels for each time that the layer ran, and a column for each head."""
        steps, heads, height, width = weights.shape
        size = (
            min(heads * _inches(width), _MOST_INCHES),
            min(steps * _inches(height), _MOST_INCHES),
        )
        figure = self._new_figure(figsize=size)
        for (step, head), axes in np.ndenumerate(figure.subplots(steps, heads, squeeze=False)):
            axes.imshow(weights[step, head], vmin=0, vmax=1, aspect="auto", interpolation="nearest")
            axes.set_title(f"step {step + 1}, " * (steps > 1) + f"head {head + 1}", fontsize=9)
            _label(axes.xaxis, keys if step == steps - 1 else None, width, 90)
            _label(axes.yaxis, queries if head == 0 else None, height, 0)
        return figure

    def _halting(self, times: np.ndarray, labels: list[str]) -> Any:
        figure = self._new_figure(figsize=(4, _inches(len(times))))
        axes = figure.subplots()
        axes.barh(range(len(times)), times)
        axes.invert_yaxis()
        axes.set_xlabel("steps")
        axes.locator_params(axis="x", integer=True)
        _label(axes.yaxis, labels, len(times), 0)
        return figure


def _inches(positions: int) -> float:
    return 1.2 + 0.16 * min(positions, _MOST_LABELS)


def _label(axis: Any, labels: list[str] | None, size: int, rotation: int) -> None:
    """Where the positions are too many, or are not the tokens, they keep their numbers."""
    if labels is None:
        axis.set_ticks([])
    elif len(labels) == size <= _MOST_LABELS:
        axis.set_ticks(range(size), labels, fontsize=8, rotation=rotation, parse_math=False)


def _labels(feature: Feature, ids: Sequence[Any]) -> list[str]:
    vocabulary = feature.vocabulary
    assert vocabulary is not None
    texts = (
        "<EOS>"
        if np.ndim(each) == 0 and each in vocabulary.end_ids
        else vocabulary.decode(np.ravel(each).tolist())
        for each in ids
    )
    return [(x if x.isprintable() else repr(x)[1:-1])[:_LONGEST_LABEL] for x in texts]
