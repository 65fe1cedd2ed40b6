"""Decodes or scores what a file, a pipe or a person gives: one line out for each row in."""

import contextlib
import dataclasses
import itertools
import logging
import os
import re
import sys
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import IO, Any

from t2t import logs, storage
from t2t.data_generators.media_files import media
from t2t.data_generators.tables.cells import Row
from t2t.data_generators.tables.writing import LINE_BREAKS, TableWriter, as_json
from t2t.errors import UserError
from t2t.experiment.run_dir import RunDir
from t2t.inference import input_rows
from t2t.inference.alignment import Aligner
from t2t.inference.input_reader import Input, checked_input
from t2t.inference.input_rows import Line
from t2t.inference.media_files import MediaFiles
from t2t.inference.pictures import Painter
from t2t.inference.predictor import Predictor
from t2t.inference.runs import Run, directories
from t2t.search.options import DecodeOptions
from t2t.speech import subtitles

_log, _once = logging.getLogger(__name__), logs.said_once(__name__)

# Lines are sorted by length within a window of this many batches, so memory stays flat.
_WINDOW_BATCHES = 32

# Takes a window of rows and the index of its first, and returns the lines to write.
Job = Callable[[list[Row], int], list[str]]


def decoding_job(model: Predictor, options: DecodeOptions, flags: Any) -> Job:
    picture_dir, is_json = _picture_folder(flags.picture_dir), flags.format == "json"
    if (coder := model.coder) and not is_json:
        return lambda rows, start: coder.lines(_texts(rows), options, start, picture_dir)
    if picture_dir and model.reader.takes_files:
        raise UserError("--picture_dir is for models of text, and for autoencoders.")
    show = Painter(model.model, picture_dir).draw if picture_dir else None

    def decode(rows: list[Row], start: int) -> list[str]:
        given = [_input(row, model, flags.chat) for row in rows], options, start, show
        if is_json:
            return [as_json(each) for each in model.predictions_of(*given)]
        return [model.formatted(each, options) for each in model.outputs_of(*given)]

    return decode


def timing_job(model: Predictor, options: DecodeOptions, kind: str) -> Job:
    """CTM has the words of any number of recordings, and subtitles are those of one."""
    if model.coder or not model.reader.transcribes:
        raise UserError(f"--format={kind} is for a model that transcribes recordings.")
    options, ctm, seen = dataclasses.replace(options, word_times=True), subtitles.Ctm(), list[str]()

    def decode(rows: list[Row], start: int) -> list[str]:
        paths, lines = _texts(rows), list[str]()
        seen.extend(filter(str.strip, paths if kind != "ctm" else ()))
        if seen[1:]:
            raise UserError(f"--format={kind} takes one recording. For several, use json or ctm.")
        examples = [model.reader.source_unless_blank(path, options) for path in paths]
        found = model.outputs_of(paths, options, start, examples=examples)
        for path, example, outputs in zip(paths, examples, found, strict=True):
            for words in (each.notes["words"] for each in outputs[:1]):
                if kind == "ctm":
                    lines += ctm.lines(media.typed_path(path), words)
                else:
                    cues = subtitles.cues(words, getattr(example, "seconds", 2.0**31))
                    lines += subtitles.subtitles(cues, kind)
        return lines

    return decode


def _input(row: Row, model: Predictor, is_chat: bool) -> Input:
    """A line's one tab parts a pair of texts. One in a table's cell does not."""
    if isinstance(row.cells[0], tuple):
        return checked_input(row.cells[0])
    text = "\t".join(row.cells)
    if is_chat:
        return [{"role": "user", "content": text}] if text.strip() else []
    is_pair = model.reader.takes_pairs and isinstance(row, Line) and text.strip().count("\t") == 1
    if model.reader.given.is_pair and text.strip() and not is_pair:
        raise UserError(f"Line {row.line} must hold two texts, with one tab between them.")
    return checked_input(text.strip().split("\t")) if is_pair else text


def _texts(rows: list[Row]) -> list[str]:
    return ["\t".join(row.cells) for row in rows]


def _unescaped(row: Row) -> Row:
    r"""Reads `\n` as a line feed, and `\\` as a backslash."""
    text = re.sub(r"\\([n\\])", lambda match: match[1].replace("n", "\n"), row.cells[0])
    return Line(row.line, [text])


def scoring_job(model: Predictor, options: DecodeOptions, source: str) -> Job:
    """A line is `input<TAB>target`, or for a language model just the text."""

    def score(rows: list[Row], start: int) -> list[str]:
        pairs: dict[int, Any] = {}
        has_inputs = model.reader.has_inputs or model.reader.answers
        for index, (number, cells, _) in enumerate(rows):
            parts: Sequence[Any] = (
                cells if cells[1:] else cells[0].split("\t") if has_inputs else [None, *cells]
            )
            if len(parts) == 3 and model.reader.takes_pairs:
                parts = tuple(parts[:2]), parts[2]
            if len(parts) == 2:
                pairs[start + index] = parts
            elif cells[0].strip():
                raise UserError(
                    f"{source}, line {number}: expected input<TAB>target, but found "
                    f"{len(parts) - 1} tabs."
                )
        found = model.scores_of([(key, a, b) for key, (a, b) in pairs.items()], options)
        scores = dict(zip(pairs, found, strict=True))
        return [f"{scores[i]:.6f}" if i in scores else "" for i in range(start, start + len(rows))]

    return score


def run(flags: Any, options: DecodeOptions) -> None:
    """Takes the flags of `t2t-decoder`. With no files, it uses the standard streams."""
    source, destination = flags.decode_from_file or flags.score_file, flags.decode_to_file
    interactive = flags.decode_interactive or (not source and sys.stdin.isatty())
    source = "" if source == "-" else source
    output_dir, escapes = flags.output_dir, flags.escape_newlines
    if source and destination and Path(source).resolve() == Path(destination).resolve():
        raise UserError(f"--decode_to_file would overwrite the input, {source}.")
    if flags.picture_dir and directories(output_dir)[1:]:
        raise UserError("--picture_dir is for one run, and not an ensemble.")
    if flags.picture_dir and options.split_sentences:
        raise UserError("--picture_dir does not go with split_sentences.")
    opened = Run.open(output_dir, flags.checkpoint_path, flags.t2t_usr_dir, options)
    opened.keep_graphs(flags.t2t_usr_dir)
    model = Predictor.of(opened, flags.t2t_usr_dir, flags.rescore_with)
    has_targets = flags.score_file or flags.align
    texts = None if model.coder and not has_targets else model.reader
    (model.coder or model.reader).files = MediaFiles(os.path.dirname(source), flags.skip_bad_files)
    name = source or "standard input"
    aligner = Aligner(model, options, name) if flags.align else None

    def warn() -> int:
        return model.warn() + (aligner.warn() if aligner else 0)

    job: Job
    if aligner:
        job = lambda rows, start: aligner.lines(_texts(rows), start)  # noqa: E731
    elif flags.score_file:
        job = scoring_job(model, options, name)
    elif flags.format in subtitles.FORMATS:
        job = timing_job(model, options, flags.format)
    else:
        job = decoding_job(model, options, flags)
    sides = 2 if has_targets and texts and (texts.has_inputs or texts.answers) else 1
    run = RunDir(directories(output_dir)[0])
    rows, table = input_rows.table_rows(source, flags, run, options.part, sides) or (None, None)
    if rows is None:
        if flags.columns:
            raise UserError("--columns needs a table in a file.")
        rows = input_rows.lines(source, flags.encoding, interactive)
        rows = map(_unescaped, rows) if escapes else rows
    window = 1 if interactive or options.batch_size == 1 else options.batch_size * _WINDOW_BATCHES

    started, count, failures = time.monotonic(), 0, 0
    for each in filter(None, (model, model.rescorer)):
        each.decoding.name_of = lambda key: f"line {chunk[key - count].line}"
    column = "score" if flags.score_file else "output"
    writer = TableWriter(table, destination, column) if flags.format == "table" else None
    bar = logs.progress(shown=bool(destination) and not interactive, unit=" lines", leave=False)
    with _opened(destination) as file, bar:
        while chunk := list(itertools.islice(rows, window)):
            lines = job(chunk, count)
            text = writer.lines(chunk, lines) if writer else _as_lines(lines, flags)
            file.write(text.encode(errors="replace"))
            file.flush()
            count += len(chunk)
            bar.update(len(chunk))
            failures += warn() if interactive else 0
    if failures := failures + warn():
        raise UserError(
            f"{failures:,} of the {count:,} inputs in {name} got no result, as said above."
        )
    if not interactive:
        _log.info("%d line(s) in %.1f s", count, time.monotonic() - started)


def _as_lines(lines: list[str], flags: Any) -> str:
    if flags.escape_newlines and flags.format == "text":
        lines = [line.replace("\\", r"\\").replace("\n", r"\n") for line in lines]
    if any("\n" in line for line in lines):
        _once.warning("Line breaks are written as spaces. --escape_newlines keeps them.")
    return "".join(LINE_BREAKS.sub(" ", line) + "\n" for line in lines)


def _picture_folder(picture_dir: str) -> Path | None:
    """Pictures are named by line, so earlier ones would be overwritten or pass for new ones."""
    if not picture_dir:
        return None
    folder = Path(picture_dir).expanduser()
    if taken := next(folder.glob(f"{'[0-9]' * 6}*.png"), None):
        raise UserError(f"{taken} exists. Choose another --picture_dir, or empty this one.")
    folder.mkdir(parents=True, exist_ok=True)
    return folder


def _opened(destination: str) -> contextlib.AbstractContextManager[IO[bytes]]:
    """A regular file appears only when it is whole."""
    if not destination:
        return contextlib.nullcontext(sys.stdout.buffer)
    path = Path(destination)
    if re.match("/dev/(std|fd/)", destination) or (path.exists() and not path.is_file()):
        return path.open("wb")
    path.parent.mkdir(parents=True, exist_ok=True)
    return storage.replacing(path.resolve())
