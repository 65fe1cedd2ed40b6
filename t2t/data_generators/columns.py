"""Which two columns of a table, or keys of a JSON object, hold the source and the target."""

import re
from collections.abc import Sequence

# Two names, or two positions counted from 0.
Columns = Sequence[str] | Sequence[int]

_SOURCES = {"inputs", "input", "source", "src", "sources", "text", "question", "prompt"}
_TARGETS = {"targets", "target", "tgt", "trg", "output", "outputs", "translation", "answer"}
_TARGETS |= {"summary", "label", "completion", "response", "reference"}
_TEXTS = {"inputs", "input", "text", "sentence", "review", "message", "document", "content"}
_LABELS = {"label", "labels", "class", "category", "sentiment", "intent", "topic"}
_PATHS = {"path", "audio", "file", "wav", "filename", "file_name", "filepath", "file_path"}
_PATHS |= {"recording", "audio_path", "audio_file", "audio_filepath", "wav_path", "wav_filename"}
_TRANSCRIPTS = {"transcript", "transcription", "text", "sentence", "words"}
# The names of a source and of a target, the likeliest first.
_USUAL = {
    "texts": [[_SOURCES, _TARGETS]],
    "labels": [[_TEXTS, _LABELS], [_TEXTS | _SOURCES, _LABELS | _TARGETS], [_SOURCES, _TARGETS]],
    "recordings": [[_PATHS, _TRANSCRIPTS], [_PATHS | _SOURCES - {"text"}, _TRANSCRIPTS | _TARGETS]],
}
_QUALIFIED = r"^(source|src|input|target|tgt|trg|output)_\(?\w{2,12}\)?$|^(.+)_(?:text|sentence)$"
# Words that a header is likely to have, and a first example is not.
_HEADER_WORDS = {"sentence", "language", "original", "translated", "column", "en", "de", "fr", "es"}
_HEADER_WORDS |= {"english", "german", "french", "spanish", "italian", "portuguese", "russian"}
_HEADER_WORDS |= {"chinese", "japanese", "korean", "arabic", "dutch", "deutsch", "word", "spelling"}


def plain(name: str) -> str:
    """A column's name without its case, quotes and spacing."""
    return re.sub(r"[\s_-]+", "_", name.strip().strip("\"'#").strip().casefold())


def might_be_header(cells: Sequence[str]) -> bool:
    """Whether every cell is a name of a few words, and one has a word that headers use."""
    names = [re.sub(r"[()]", "", plain(cell)) for cell in cells]
    are_names = all(re.fullmatch(r"[^\W_]+(_[^\W_]+)?", name) for name in names)
    return are_names and any(_HEADER_WORDS & set(name.split("_")) for name in names)


def locate(
    names: Sequence[str], columns: Columns | None, holds: str = "texts"
) -> tuple[int, int] | None:
    """The positions of the source and the target in a header. None if it does not name both once.

    With no `columns` it looks for the usual names, also as in `source_text` or `Target (DE)`.
    """
    found = [plain(name) for name in names]
    if columns is None:
        stems = [re.sub(_QUALIFIED, r"\1\2", name) for name in found]
        tries = (_positions(each, wanted) for wanted in _USUAL[holds] for each in (found, stems))
        return next(filter(None, tries), None)
    return _positions(found, [{plain(str(column))} for column in columns])


def _positions(found: list[str], wanted: list[set[str]]) -> tuple[int, int] | None:
    sources, targets = ([i for i, name in enumerate(found) if name in each] for each in wanted)
    return (sources[0], targets[0]) if len(sources) == len(targets) == 1 else None


def are_positions(columns: Columns | None) -> bool:
    return columns is not None and all(isinstance(column, int) for column in columns)
