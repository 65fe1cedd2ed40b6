"""Decodes or scores lines from a file, a pipe or a person: one line out for each line in."""

import contextlib
import itertools
import logging
import os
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
from t2t.inference.alignment import Aligner
from t2t.inference.image_coding import ImageCoder
from t2t.inference.media_files import MediaFiles
from t2t.inference.pictures import Painter
from t2t.inference.predictor import formatted, open_run, text_model
from t2t.inference.text_model import TextModel
from t2t.models.ensemble import Ensemble
from t2t.search.options import DecodeOptions

_log = logging.getLogger(__name__)

# Lines are sorted by length within a window of this many batches, so memory stays flat.
_WINDOW_BATCHES = 32
# All that `str.splitlines` takes for the end of a line, and NUL, which makes a file look binary.
_LINE_BREAKS = re.compile("[\0\n\r\v\f\x1c-\x1e\x85\u2028\u2029]")

# Takes a window of lines and the index of its first, and returns the lines to write.
Job = Callable[[list[str], int], list[str]]


def decoding_job(
    model: TextModel | ImageCoder, options: DecodeOptions, picture_dir: Path | None
) -> Job:
    if isinstance(model, ImageCoder):
        return lambda lines, start: model.lines(lines, options, start, picture_dir)
    if picture_dir and model.takes_files:
        raise UserError("--picture_dir is for models of text, and for autoencoders.")
    if picture_dir and isinstance(model.model, Ensemble):
        raise UserError("--picture_dir is for one run, and not an ensemble.")
    show = Painter(model.model, picture_dir).draw if picture_dir else None
    return lambda lines, start: [
        formatted(each, options) for each in model.n_best(lines, options, start, show)
    ]


def _with_escapes(job: Job) -> Job:
    r"""Reads and writes a line feed as `\n`, and a backslash as `\\`."""

    def unescaped(line: str) -> str:
        return re.sub(r"\\([n\\])", lambda match: match[1].replace("n", "\n"), line)

    return lambda lines, start: [
        line.replace("\\", r"\\").replace("\n", r"\n")
        for line in job([unescaped(line) for line in lines], start)
    ]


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
    output_dir: list[str],
    checkpoint_path: str,
    t2t_usr_dir: str,
    options: DecodeOptions,
    source: str,
    destination: str,
    encoding: str,
    scoring: bool,
    interactive: bool,
    rescore_with: str,
    picture_dir: str,
    escapes: bool,
    aligns: bool,
    skips_bad_files: bool,
) -> None:
    """An empty `source` or `destination` is standard input or output."""
    if source and destination and Path(source).resolve() == Path(destination).resolve():
        raise UserError(f"--decode_to_file would overwrite the input, {source}.")
    model, _ = open_run(output_dir, checkpoint_path, t2t_usr_dir, rescore_with)
    model.files = MediaFiles(os.path.dirname(source), skips_bad_files)
    name = source or "standard input"
    aligner = Aligner(text_model(model), options, name) if aligns else None

    def warn() -> None:
        model.warn()
        if aligner:
            aligner.warn()

    job: Job
    if aligner:
        job = aligner.lines
    elif scoring:
        job = scoring_job(text_model(model), options, name)
    else:
        job = decoding_job(model, options, _picture_folder(picture_dir))
    job = _with_escapes(job) if escapes else job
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
                file.write(_LINE_BREAKS.sub(" ", line).encode(errors="replace") + b"\n")
            file.flush()
            count += len(chunk)
            bar.update(len(chunk))
            if interactive:
                warn()
    warn()
    if not interactive:
        _log.info("%d line(s) in %.1f s", count, time.monotonic() - started)


def _picture_folder(picture_dir: str) -> Path | None:
    """Pictures are named by line, so earlier ones would be overwritten or pass for new ones."""
    if not picture_dir:
        return None
    folder = Path(picture_dir).expanduser()
    if taken := next(folder.glob(f"{'[0-9]' * 6}*.png"), None):
        raise UserError(f"{taken} exists. Choose another --picture_dir, or empty this one.")
    folder.mkdir(parents=True, exist_ok=True)
    return folder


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
