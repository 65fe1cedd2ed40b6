"""An image autoencoder over lines of text: a path gives codes, and codes give a picture."""

import functools
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf

from t2t.data_generators.media_files import image_files
from t2t.errors import UserError
from t2t.features import Padded
from t2t.inference.media_files import MediaFiles
from t2t.models.prediction import predict
from t2t.search.options import DecodeOptions

_CODES = re.compile(r"[0-9]{1,9}(\s+[0-9]{1,9})*")


class ImageCoder:
    def __init__(self, model: Any) -> None:
        self._model, self.files = model, MediaFiles()

    def lines(
        self,
        lines: Sequence[str],
        options: DecodeOptions,
        start: int = 0,
        picture_dir: Path | None = None,
    ) -> list[str]:
        """Gives each line's codes. A picture is named by its line's number, from `start + 1`."""
        run = functools.partial(predict, self._model, options)
        rows = [index for index, line in enumerate(lines) if line.strip()]
        results = [""] * len(lines)
        for first in range(0, len(rows), options.batch_size):
            given = {}
            for row in rows[first : first + options.batch_size]:
                try:
                    if (values := self._read(lines[row].strip())) is not None:
                        given[row] = values
                except UserError as error:
                    raise UserError(f"Line {start + row + 1}: {error}") from None
            if images := {row: each for row, each in given.items() if each.ndim > 1}:
                found = run(self._model.codes, Padded.from_rows(images.values()))
                given |= dict(zip(images, found.numpy(), strict=True))
            for row, codes in given.items():
                results[row] = " ".join(map(str, codes))
            if picture_dir and given:
                drawn = run(self._model.images, tf.constant(np.stack([*given.values()])))
                for row, pixels in zip(given, drawn.numpy(), strict=True):
                    image_files.write_png(picture_dir / f"{start + row + 1:06d}.png", pixels)
        return results

    def _read(self, line: str) -> np.ndarray | None:
        """The codes that a line holds, or the pixels of the file that it names."""
        if not _CODES.fullmatch(line):
            return self.files.read(
                line, lambda path: image_files.read_image(path, self._model.shape)
            )
        codes = np.array(line.split(), np.int32)
        (rows, columns), limit = self._model.grid, self._model.bottleneck.num_codes
        if len(codes) != rows * columns or codes.max() >= limit:
            raise UserError(
                f"an image has {rows * columns} codes below {limit}, but these are {len(codes)}, "
                f"up to {codes.max()}."
            )
        return codes
