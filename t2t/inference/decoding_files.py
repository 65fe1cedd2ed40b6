"""Decodes or scores lines from a file, a pipe or a person: one line out for each line in."""

import contextlib
import itertools
import logging
import re
import sys
import time
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import IO

import tqdm

from t2t import logs, storage
from t2t.data_generators import text_files
from t2t.errors import UserError
from t2t.inference.predictor import TextModel, formatted
from t2t.search.options import DecodeOptions

_log = logging.getLogger(__name__)

# Lines are sorted by length within a window of this many batches, so memory stays flat.
_WINDOW_BATCHES = 32
# All that `str.splitlines` takes for the end of a line, and NUL, which makes a file look binary.
_LINE_BREAKS = re.compile("[\0\n\r\v\f\x1c-\x1e\x85\u2028\u2029]")

# Takes a window of lines and the index of its first, and returns a line for each.
Job = Callable[[list[str], int], list[str]]


def decoding_job(model: TextModel, options: DecodeOptions) -> Job:
    return lambda lines, start: [formatted(x, options) for x in model.n_best(lines, options, start)]


def scoring_job(model: TextModel, options: DecodeOptions, source: str) -> Job:
    """Lines are `input<TAB>target`, or for a language model just the text."""

    def score(lines: list[str], start: int) -> list[str]:
        pairs = {}
        for index, line in enumerate(lines):
            parts = line.split("\t") if model.has_inputs else ["", line]
            if len(parts) == 2:
                pairs[index] = parts
            elif line.strip():
                raise UserError(
                    f"{source}, line {start + index + 1}: expected input<TAB>target, but found "
                    f"{len(parts) - 1} tabs."
                )
        inputs, targets = ([parts[side] for parts in pairs.values()] for side in (0, 1))
        scores = dict(zip(pairs, model.score(inputs, targets, options), strict=True))
        return [f"{scores[i]:.6f}" if i in scores else "" for i in range(len(lines))]

    return score


def run(
    *,
    output_dir: str,
    checkpoint_path: str,
    t2t_usr_dir: str,
    options: DecodeOptions,
    source: str,
    destination: str,
    encoding: str,
    scoring: bool,
    interactive: bool,
) -> None:
    """An empty `source` or `destination` is standard input or output."""
    if source and destination and Path(source).resolve() == Path(destination).resolve():
        raise UserError(f"--decode_to_file would overwrite the input, {source}.")
    model = TextModel(output_dir, checkpoint_path, t2t_usr_dir)
    name = source or "standard input"
    job = scoring_job(model, options, name) if scoring else decoding_job(model, options)
    if source:
        lines = text_files.read_lines(source, encoding, "--encoding")
    elif interactive and sys.stdin.isatty():
        lines = _typed_lines()
    else:
        lines = text_files.stream_lines(sys.stdin.buffer, name, encoding, "--encoding")
    window = 1 if interactive or options.batch_size == 1 else options.batch_size * _WINDOW_BATCHES

    started, count = time.monotonic(), 0
    quiet = interactive or not (destination and logs.shows_progress())
    with _opened(destination) as file, tqdm.tqdm(unit=" lines", disable=quiet, leave=False) as bar:
        for chunk in _windows(lines, window):
            for line in job(chunk, count):
                file.write(_LINE_BREAKS.sub(" ", line).encode() + b"\n")
            file.flush()
            count += len(chunk)
            bar.update(len(chunk))
            if interactive:
                model.decoding.warn()
    model.decoding.warn()
    if not interactive:
        _log.info("%d line(s) in %.1f s", count, time.monotonic() - started)


def _typed_lines() -> Iterator[str]:
    _log.info("Type a line and press Enter. Ctrl-D ends.")
    sys.stdin.reconfigure(errors="replace")  # type: ignore[union-attr]
    while True:
        print("> ", end="", file=sys.stderr, flush=True)
        if not (line := sys.stdin.readline()):
            print(file=sys.stderr)
            return
        yield line.rstrip("\r\n")


def _windows(lines: Iterable[str], size: int) -> Iterator[list[str]]:
    remaining = iter(lines)
    return iter(lambda: list(itertools.islice(remaining, size)), [])


def _opened(destination: str) -> contextlib.AbstractContextManager[IO[bytes]]:
    """A regular file appears only when it is whole."""
    if not destination:
        return contextlib.nullcontext(sys.stdout.buffer)
    path = Path(destination)
    if re.match("/dev/(std|fd/)", destination) or (path.exists() and not path.is_file()):
        return path.open("wb")
    path.parent.mkdir(parents=True, exist_ok=True)
    return storage.replacing(path.resolve())
