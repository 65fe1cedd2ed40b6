"""Which two columns of a table, or keys of a JSON object, hold the source and the target."""

import re
from collections.abc import Sequence

from t2t.metrics.texts import UNSPACED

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
    names: Sequence[str], columns: Columns | None, holds: str, sides: Sequence[int] = (0, 1)
) -> list[int] | None:
    """The positions of the source (side 0) or the target (1) or both, if a header names each once.

    With no `columns` it looks for the usual names, also as in `source_text` or `Target (DE)`.
    """
    found = [plain(name) for name in names]
    stems = [re.sub(_QUALIFIED, r"\1\2", name) for name in found]
    tries = [(each, wanted) for wanted in _USUAL[holds] for each in (found, stems)]
    if columns:
        named = [None if each is None else {plain(str(each))} for each in columns]
        taken = set().union(*filter(None, named))
        tries = [(each, [x or wanted[1] - taken for x in named]) for each, wanted in tries[::2]]
    for header, wanted in tries:
        places = [[i for i, name in enumerate(header) if name in wanted[side]] for side in sides]
        if all(len(each) == 1 for each in places):
            return [each[0] for each in places]
    return None


def is_running_text(cell: str) -> bool:
    """Whether it is a sentence or more, and not a name, a number, a time or a path."""
    words = sum(any(map(str.isalpha, word)) for word in cell[:200].split())
    is_sentence = bool(re.search(r"\s.*[.?!:]\W?$", cell[-200:])) and words > 0
    is_spaced = (words >= 3 or is_sentence) and not re.fullmatch(r".{0,20}\d:\d\d.{0,20}", cell)
    return is_spaced or len(UNSPACED.findall(cell[:200])) >= 8


def are_positions(columns: Columns | None) -> bool:
    return columns is not None and all(isinstance(column, int) for column in columns)
