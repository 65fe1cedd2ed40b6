"""A classifier's figures for each class as a table, and its confusion matrix as a picture."""

import logging
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf
from PIL import Image, ImageDraw, ImageFont

from t2t import storage

_log = logging.getLogger(__name__)

_MOST_SHOWN, _MOST_COLUMNS, _LONGEST_NAME = 40, 12, 24
_CELL, _FONT = 34, 12  # Pixels.


def _commonest(classes: Mapping[str, Any]) -> list[str]:
    return sorted(sorted(classes, key=lambda x: -classes[x]["examples"])[:_MOST_SHOWN])


def _name(label: str) -> str:
    return "".join(x if x.isprintable() else " " for x in label[:_LONGEST_NAME])


def log(results: Mapping[str, Any], is_brief: bool = False) -> None:
    """With `is_brief` only the run's own log gets it."""
    for key in (each for each in results if each.rpartition("/")[2] == "classes"):
        classes, confusion = results[key], results.get(key.removesuffix("classes") + "confusion")
        labels = _commonest(classes)
        columns = labels if confusion and len(labels) <= _MOST_COLUMNS else []
        rows = [
            [key, "precision", "recall", "f1", "examples", *(f"as {_name(x)}" for x in columns)]
        ]
        for label in labels:
            *shares, count = classes[label].values()
            taken = (str((confusion or {}).get(label, {}).get(x, 0)) for x in columns)
            rows.append([_name(label), *(f"{x:.3f}" for x in shares), str(count), *taken])
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        lines = ("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)
        _log.info("%s", "\n".join(lines), extra={"file_only": is_brief})


def picture(results: Mapping[str, Any]) -> tf.Tensor:
    """uint8 [1, height, width, 3]. A row is a true class, shaded by the shares of its examples."""
    labels, font = _commonest(results["classes"]), ImageFont.load_default(_FONT)
    # The font has only Latin letters. Any other class goes by its place among the `classes`.
    places = {label: f"#{number}" for number, label in enumerate(results["classes"], 1)}
    names = [_name(x) if max(x) < "\u0100" else places[x] for x in labels]
    margin = int(max(map(font.getlength, ["predicted", *names]))) + _FONT
    side = margin + _CELL * len(labels)
    image, heads = (Image.new("RGB", (x, side), "white") for x in (side + 1, margin))
    draw, draw_heads = ImageDraw.Draw(image), ImageDraw.Draw(heads)
    for index, name in enumerate(names):
        draw_heads.text((_FONT / 2, margin + (index + 0.5) * _CELL), name, "black", font, "lm")
    draw_heads.text((_FONT / 2, margin - _FONT), "predicted", "gray", font, "lm")
    image.paste(heads.rotate(90, expand=True))
    draw.text((_FONT / 2, margin - _FONT / 2), "true", "gray", font, "lm")
    for row, true in enumerate(labels):
        top, counts = margin + row * _CELL, results["confusion"].get(true, {})
        draw.text((margin - _FONT / 2, top + _CELL / 2), names[row], "black", font, "rm")
        for column, predicted in enumerate(labels):
            left, count = margin + column * _CELL, counts.get(predicted, 0)
            share = count / (results["classes"][true]["examples"] or 1)
            shade = tuple(round(255 - share * (255 - x)) for x in (8, 64, 140))
            draw.rectangle((left, top, left + _CELL, top + _CELL), shade, "lightgray")
            middle, ink = (left + _CELL / 2, top + _CELL / 2), "white" if share > 0.5 else "black"
            draw.text(middle, str(count or ""), ink, font, "mm")
    return tf.constant(np.asarray(image)[None])


def save(images: Mapping[str, tf.Tensor], folder: Path) -> None:
    """Writes `confusion.png`, and for a mixture `<part>.confusion.png`."""
    for name in (each for each in images if each.rpartition("/")[2] == "confusion"):
        data = tf.io.encode_png(images[name][0]).numpy()
        storage.write_bytes(folder / f"{name.replace('/', '.')}.png", data)
