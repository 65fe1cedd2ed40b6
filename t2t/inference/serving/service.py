"""A run behind a queue: what the server checks of each request, and how it decodes them."""

import dataclasses
import tempfile
from collections.abc import Mapping, Sequence
from concurrent.futures import Future
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np

from t2t.data_generators.vocabularies import utf8
from t2t.errors import BadFileError, UserError, excerpt, unknown_name
from t2t.inference.input_reader import InputReader
from t2t.inference.runs import Run
from t2t.inference.serving.batching import Batcher
from t2t.models.decoding import Decoding, Output
from t2t.search.base import KEYS_A_SEED
from t2t.search.options import DecodeOptions

# The decode hparams that a request may set. Some may be up to this, or to the server's own value.
_BOUNDED = {"beam_size": 16, "max_length": 1024, "extra_length": 1024, "min_length": 1024}
_FREE = "alpha", "temperature", "top_k", "top_p", "seed", "truncate", "insertion_penalty", "channel"
_UNKNOWN_NAMED = 20


class TooLongError(UserError):
    """An input or a request that is past a limit of size."""


class Input(NamedTuple):
    example: dict[str, Any]
    warnings: list[str]


class Service:
    """It traces both searches first, so that no request with its own settings waits for that."""

    def __init__(self, run: Run, decode_hparams: Sequence[str], max_queue: int) -> None:
        if not run.model.has_text_outputs:
            raise UserError("The server is for models that give text. t2t-exporter takes any.")
        self.run, self.max_queue, self._decode_hparams = run, max_queue, decode_hparams
        self.decoding, self.options = Decoding(run.model), DecodeOptions.create(*decode_hparams)
        self.reader = InputReader(run.model, self.decoding)
        for is_n_best in False, True:
            self.decoding.prepare(self.options_for({}, is_n_best))
        self.batcher = Batcher(self._decode, 2 * self.options.batch_size, max_queue)
        limit = self.reader.limit_in_words(self.options)
        self.too_long = f"It is too long. This model takes at most {limit}."

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.batcher.close()

    def options_for(self, parameters: Mapping[str, Any], is_n_best: bool) -> DecodeOptions:
        for name in parameters.keys() - {*_BOUNDED, *_FREE}:
            raise unknown_name("name in parameters", name, [*_BOUNDED, *_FREE])
        options = self.options
        if parameters:
            options = DecodeOptions.create(*self._decode_hparams, values=parameters)
        for name in parameters.keys() & _BOUNDED.keys():
            most = max(_BOUNDED[name], getattr(self.options, name) or 0)
            if parameters[name] > most:
                raise UserError(f"{name} may be at most {most:,} here, but is {parameters[name]}.")
        return dataclasses.replace(options, return_beams=is_n_best)

    def input(self, given: bytes | str, options: DecodeOptions) -> Input:
        """A client sends a text, or a file's contents. It never names a file of this machine."""
        reader, example, unknown = self.reader, None, []
        if reader.takes_files:
            example = {"inputs": self._values(given, options)}
        elif (example := reader.source_unless_blank(text := _text(given), options)) is not None:
            unknown = reader.unknown_in(text)[:_UNKNOWN_NAMED]
        if example is None or not self.decoding.fits(example, options):
            raise TooLongError(self.too_long)
        warnings = []
        if unknown:
            warnings.append(
                f"The model does not know {', '.join(excerpt(x, 30) for x in unknown)}."
            )
        limit = min(self.decoding.limit(options), self.decoding.trained_cut or 2**31)
        if reader.given.is_sequence and any(len(each) > limit for each in example.values()):
            warnings.append(f"Only its {'start' if reader.has_inputs else 'end'} was read.")
        return Input(example, warnings)

    def submit(self, inputs: Sequence[Input], options: DecodeOptions) -> Future[list[list[Output]]]:
        """Requests that differ only in their seeds are decoded together."""
        seed = (options := options.seeded()).seed
        kind = dataclasses.replace(options, seed=0)
        items = [(each.example, seed * KEYS_A_SEED + index) for index, each in enumerate(inputs)]
        return self.batcher.submit(kind, items)

    def _values(self, data: bytes | str, options: DecodeOptions) -> np.ndarray:
        if isinstance(data, str):
            raise UserError('This model takes a file. Send its contents as {"b64": "..."}.')
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder, "input.npy" if data.startswith(b"\x93NUMPY") else "input")
            path.write_bytes(data)
            try:
                return self.reader.values_of(path, options)
            except BadFileError as error:
                raise UserError(str(error).replace(f" {path}", "")) from None

    def _decode(self, options: DecodeOptions, items: list[tuple[Any, int]]) -> list[list[Output]]:
        return self.decoding.decode([x for x, _ in items], options, [key for _, key in items])


def _text(given: bytes | str) -> str:
    try:
        return (given if isinstance(given, bytes) else utf8(given)).decode()
    except UnicodeDecodeError:
        raise UserError("It is not UTF-8.") from None
