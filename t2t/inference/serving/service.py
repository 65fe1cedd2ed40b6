"""A run behind a queue: what the server checks of each request, and how it decodes them."""

import dataclasses
import functools
import tempfile
from collections.abc import AsyncGenerator, Callable, Generator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple, Self

from t2t.data_generators.vocabularies import utf8
from t2t.errors import BadFileError, UserError, excerpt, unknown_name
from t2t.inference.input_reader import InputReader
from t2t.inference.runs import Run, model_of
from t2t.inference.serving.batching import Batcher, FullError, Inbox
from t2t.models.decoding import Decoding, Output
from t2t.models.limits import LONGEST_BY_DEFAULT
from t2t.search.base import KEYS_A_SEED
from t2t.search.options import DecodeOptions
from t2t.speech.recordings import Recording
from t2t.speech.transcribing import decoding_for

# The decode hparams that a request may set. Some may be up to this, or to the server's own value.
_BOUNDED = {"beam_size": 16, "max_length": 1024, "extra_length": 1024, "min_length": 1024}
_FREE = (
    *("alpha", "temperature", "top_k", "top_p", "seed", "truncate", "insertion_penalty", "channel"),
    *("length_penalty", "early_stopping", "repetition_penalty", "no_repeat_ngram_size"),
    *("banned_words", "stop", "target_prefix", "part", "split_sentences"),
    *("language", "task"),
)
PARAMETERS = (*_BOUNDED, *_FREE)
_MOST_STREAMS = 64  # Each holds its own cache.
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
        decoding = decoding_for(run.model, functools.partial(model_of, None))
        self.decoding, self.options = decoding, DecodeOptions.create(*decode_hparams)
        self.reader = InputReader(run.model, self.decoding)
        self._usual = [dataclasses.replace(self.options, return_beams=x) for x in (False, True)]
        for each in self._usual:
            self.decoding.prepare(each)
        self._inbox = Inbox()
        self._streams = 0
        # A transcriber has tools that only one thread may use.
        threads = decoding.lanes(self.options) if type(decoding) is Decoding else 1
        enough = self.options.batch_size * (2 if threads == 1 else 1)
        self.batcher = Batcher(self._decode, enough, max_queue, threads)
        limit = self.reader.limit_in_words(self.options)
        self.too_long = f"It is too long. This model takes at most {limit}."

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.batcher.close()

    def options_for(self, parameters: Mapping[str, Any], is_n_best: bool) -> DecodeOptions:
        if not parameters:
            return self._usual[is_n_best]
        for name in parameters.keys() - set(PARAMETERS):
            raise unknown_name("name in parameters", name, PARAMETERS)
        options = DecodeOptions.create(*self._decode_hparams, values=parameters)
        for name in parameters.keys() & _BOUNDED.keys():
            most = max(_BOUNDED[name], getattr(self.options, name) or 0)
            if name != "beam_size":
                most = max(most, min(self.run.model.position_limit, LONGEST_BY_DEFAULT))
            if parameters[name] > most:
                raise UserError(f"{name} may be at most {most:,} here, but is {parameters[name]}.")
        return dataclasses.replace(options, return_beams=is_n_best)

    def input(self, given: Any, options: DecodeOptions, keeps_blank: bool = False) -> Input:
        """A client sends a text, a pair, a chat, ids as a `dict`, or a file's contents.

        It never names a file of this machine.
        """
        reader, example, unknown = self.reader, None, []
        if reader.takes_files:
            example = self._of_file(given, options)
        elif isinstance(given, dict):
            example = reader.of_ids(given["ids"])
        else:
            given = _text(given) if isinstance(given, bytes | str) else given
            example = (reader.source if keeps_blank else reader.source_unless_blank)(given, options)
            unknown = [] if example is None else reader.unknown_in(given)[:_UNKNOWN_NAMED]
        if example is None or not self.decoding.fits(example, options):
            raise TooLongError(self.too_long)
        warnings = []
        if unknown:
            warnings.append(
                f"The model does not know {', '.join(excerpt(x, 30) for x in unknown)}."
            )
        limit = min(self.decoding.limit(options), self.decoding.trained_cut or 2**31)
        read = (x for each in getattr(example, "sentences", [example]) for x in each.values())
        is_whole = isinstance(example, Recording) or not reader.given.is_sequence
        if not is_whole and any(len(each) > limit for each in read):
            warnings.append(f"Only its {'start' if reader.has_inputs else 'end'} was read.")
        return Input(example, warnings)

    async def results(
        self, inputs: Sequence[Input], options: DecodeOptions, method: str = "decode"
    ) -> list[list[Output]]:
        """Requests that differ only in their seeds are decoded, or embedded, together."""
        first = options.drawn_seed() * KEYS_A_SEED
        items = [(each.example, first + index) for index, each in enumerate(inputs)]
        return await self._inbox.result(self.batcher.submit((method, _unseeded(options)), items))

    async def call(self, function: Callable[[], Any]) -> Any:
        """Only the batcher's threads use the model."""
        return (await self._inbox.result(self.batcher.call(function)))[0]

    async def stream(
        self, given: Input, options: DecodeOptions, index: int = 0
    ) -> AsyncGenerator[str | list[Output], None]:
        """Yields pieces of text, and then the outputs. Other requests get turns between them."""
        if self._streams >= min(_MOST_STREAMS, self.max_queue):
            raise FullError
        pieces, item = self.decoding.stream(given.example, options.seeded(), index), ""
        self._streams += 1
        try:
            while isinstance(item, str):
                yield (item := await self.call(lambda: _next_or_result(pieces)))
        finally:
            self._streams -= 1

    def _of_file(self, data: Any, options: DecodeOptions) -> dict[str, Any]:
        if not isinstance(data, bytes):
            raise UserError('This model takes a file. Send its contents as {"b64": "..."}.')
        is_array = data.startswith(b"\x93NUMPY")
        if self.reader.transcribes and not is_array:
            return self.reader.of_file(data, options)
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder, "input.npy" if is_array else "input")
            path.write_bytes(data)
            try:
                return self.reader.of_file(path, options)
            except BadFileError as error:
                raise UserError(str(error).replace(f" {path}", "")) from None

    def _decode(self, kind: tuple[str, DecodeOptions], items: list[tuple[Any, int]]) -> list[Any]:
        examples, keys = zip(*items, strict=True) if items else ((), ())
        return getattr(self.decoding, kind[0])(examples, kind[1], keys)


@functools.lru_cache(64)
def _unseeded(options: DecodeOptions) -> DecodeOptions:
    return dataclasses.replace(options.seeded(), seed=0)


def _next_or_result(pieces: Generator[str, None, Any]) -> Any:
    try:
        return next(pieces)
    except StopIteration as end:
        return end.value


def _text(given: bytes | str) -> str:
    try:
        return (given if isinstance(given, bytes) else utf8(given)).decode()
    except UnicodeDecodeError:
        raise UserError("It is not UTF-8.") from None
