"""A run behind a queue: what the server checks of each input, and how it decodes them."""

import dataclasses
import tempfile
from pathlib import Path
from typing import Any, Self

import numpy as np

from t2t.data_generators import media
from t2t.data_generators.vocabularies import utf8
from t2t.errors import BadFileError, UserError
from t2t.inference.runs import Run
from t2t.inference.serving.batching import Batcher
from t2t.inference.text_model import Candidate, TextModel
from t2t.models.autoencoder import AutoencoderVq
from t2t.search.options import DecodeOptions

# For each token that an input may have. It keeps a huge text from being tokenized at all.
_CHARACTERS_A_TOKEN = 64


class TooLongError(UserError):
    """The decoder would cut such an input and warn, but a client would never see the warning."""


class Service:
    """It traces both searches first, so that no request waits for that."""

    def __init__(self, run: Run, options: DecodeOptions, max_queue: int) -> None:
        if isinstance(run.model, AutoencoderVq) or not run.model.has_text_outputs:
            raise UserError("The server is for models that give text. t2t-exporter takes any.")
        self.run, self.options, self.max_queue = run, options, max_queue
        self._model, self._count = TextModel(run.model), 0
        self.takes_files = self._model.takes_files
        for is_n_best in False, True:
            self._model.prepare(dataclasses.replace(options, return_beams=is_n_best))
        self.batcher = Batcher(self._decode, 2 * options.batch_size, max_queue)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.batcher.close()

    def example(self, given: bytes | str) -> dict[str, Any]:
        """A client sends a text, or a file's contents. It never names a file of this machine."""
        limit, model = self.options.max_input_size, self.run.model
        if self.takes_files:
            example = {"inputs": self._values(given)}
        else:
            text = _text(given)
            if len(text) > limit * _CHARACTERS_A_TOKEN:
                raise TooLongError(f"It has over {limit * _CHARACTERS_A_TOKEN:,} characters.")
            example = self._model.source_unless_blank(text)
        for name, values in example.items():
            if model.features[name].is_sequence and len(values) > limit * model.input_stride:
                raise TooLongError(f"It is longer than max_input_size, {limit:,} positions.")
        return example

    def _values(self, data: bytes | str) -> np.ndarray:
        if isinstance(data, str):
            raise UserError('This model takes a file. Send its contents as {"b64": "..."}.')
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder, "input.npy" if data.startswith(b"\x93NUMPY") else "input")
            path.write_bytes(data)
            try:
                return media.values_of(path, self.run.model.features["inputs"])
            except BadFileError as error:
                raise UserError(str(error).replace(f" {path}", "")) from None

    def _decode(self, is_n_best: bool, examples: list[dict[str, Any]]) -> list[list[Candidate]]:
        options = dataclasses.replace(self.options, return_beams=is_n_best)
        # As in a file, each input that is sampled from gets draws of its own.
        first, self._count = self._count, (self._count + len(examples)) % 2**30
        return self._model.candidates(examples, options, first)


def _text(given: bytes | str) -> str:
    try:
        return (given if isinstance(given, bytes) else utf8(given)).decode()
    except UnicodeDecodeError:
        raise UserError("It is not UTF-8.") from None
