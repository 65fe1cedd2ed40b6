"""Lists of utterances that may be parts of recordings: Kaldi's directories, and manifests."""

import json
import math
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from t2t.data_generators import text_files
from t2t.data_generators.media_files import media
from t2t.data_generators.problem import Sample
from t2t.data_generators.tables import JSON_SUFFIXES
from t2t.data_generators.tables.columns import plain
from t2t.data_generators.tables.table_file import TableFile
from t2t.errors import UserError, excerpt

_KALDI_FILES = ("text", "wav.scp")


def files_of(path: str) -> list[str]:
    """Those that are read of a Kaldi directory, or else the one file."""
    if not os.path.isdir(path):
        return [path]
    has_segments = os.path.exists(os.path.join(path, "segments"))
    return [os.path.join(path, name) for name in (*_KALDI_FILES, *["segments"] * has_segments)]


def from_kaldi(folder: Path, audio_dir: str | None, encoding: str) -> list[Sample]:
    """Those of one recording stay together, so that it is decoded once."""
    texts, paths = (_by_key(folder / name, encoding) for name in _KALDI_FILES)
    segments = _by_key(folder / "segments", encoding) if (folder / "segments").exists() else None
    samples: list[tuple[str, Sample]] = []
    for name, (place, text) in texts.items():
        recording, times = name, None
        if segments is not None:
            if name not in segments:
                raise UserError(f"{place}: segments has no utterance {excerpt(name)}.")
            place, line = segments[name]
            recording, *times = line.split() or [""]
            if len(times) != 2:
                raise UserError(f"{place}: expected utterance, recording, start and end.")
        if recording not in paths:
            raise UserError(f"{place}: wav.scp has no recording {excerpt(recording)}.")
        source: Any = _kaldi_path(*paths[recording], folder, audio_dir)
        if times:
            start, end = (_seconds(each, place) for each in times)
            source = _clip(source, start, None if end == -1 else end, place)
        samples.append((recording, {"inputs": source, "targets": text, "name": name}))
    return [sample for _, sample in sorted(samples, key=lambda each: each[0])]


def _by_key(path: Path, encoding: str) -> dict[str, tuple[str, str]]:
    """For the first word of each line: where that line is, and the rest of it."""
    found: dict[str, tuple[str, str]] = {}
    for number, line in enumerate(text_files.read_lines(path, encoding), 1):
        key, *rest = line.strip().split(None, 1) or [""]
        if key in found:
            raise UserError(f"{path}, line {number}: {excerpt(key)} is there twice.")
        if key:
            found[key] = f"{path}, line {number}", "".join(rest)
    return found


def _kaldi_path(place: str, text: str, folder: Path, audio_dir: str | None) -> str:
    """Kaldi's relative paths start where its recipe was run, which is above the directory."""
    if text.endswith("|"):
        raise UserError(
            f"{place} is a command, which t2t never runs: {excerpt(text)}. Name the recording "
            "itself, since any common format and rate is read."
        )
    starts: list[Any] = [audio_dir] if audio_dir else [folder, *folder.absolute().parents[:3], ""]
    paths = [media.typed_path(text, start) for start in starts]
    return next(filter(os.path.exists, paths), paths[0])


def has_offsets(table: TableFile) -> bool:
    return table.suffix in JSON_SUFFIXES and any('"offset"' in x.lower() for x in table.lines())


def from_manifest(table: TableFile, folder: str) -> list[Sample]:
    """JSON Lines with `offset` and `duration`, beside the keys of a path and a transcript."""
    return sorted(_manifest_lines(table, folder), key=lambda sample: sample["inputs"].path)


def _manifest_lines(table: TableFile, folder: str) -> Iterator[Sample]:
    for number, line in (each for each in enumerate(table.lines(), 1) if each[1].strip()):
        try:
            record = json.loads(line, strict=False)
        except (ValueError, RecursionError):
            record = None
        record = {plain(k): x for k, x in record.items()} if isinstance(record, dict) else {}
        values = [[*record.values()][i] for i in (table.locate([*record]) or {}).values()]
        if [*map(type, values)] != [str, str]:
            wanted = 'an object with "audio_filepath" and "text"'
            raise table.error(number, f"expected {wanted}, but found {excerpt(line)}.")
        place, duration = f"{table.path}, line {number}", record.get("duration")
        start = _seconds(record.get("offset") or 0, place)
        end = None if duration is None else start + _seconds(duration, place)
        clip = _clip(media.typed_path(values[0], folder), start, end, place)
        yield {"inputs": clip, "targets": values[1]}


def _seconds(value: Any, place: str) -> float:
    try:
        return float(value)
    except (TypeError, ValueError, OverflowError):
        raise UserError(f"{place}: {excerpt(value)} is not a number of seconds.") from None


def _clip(path: str, start: float, end: float | None, place: str) -> media.Clip:
    if not 0 <= start < (math.inf if end is None else end):
        raise UserError(f"{place}: no part of a recording is from {start} to {end} seconds.")
    return media.Clip(path, start, end)
