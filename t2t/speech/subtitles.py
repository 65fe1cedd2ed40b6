"""Timed words as SRT, WebVTT or CTM."""

import html
import itertools
import logging
import re
import textwrap
from collections.abc import Iterator, Sequence
from pathlib import PurePath

from t2t.speech.words import Word, joined

_log = logging.getLogger(__name__)

FORMATS = ("srt", "vtt", "ctm")
# A cue has up to two lines, and ends at a pause or with a sentence.
_LINE, _LONGEST_SECONDS, _PAUSE_SECONDS = 42, 7.0, 1.0
_LINGERS_SECONDS = 0.3
_ENDS_SENTENCE = re.compile(r"(?<!\b[A-Z])(?<!\b[MDS][rst])(?<!\bMrs)[.?!\u3002\uff01\uff1f]\W?$")


def cues(words: Sequence[Word], seconds: float) -> list[Word]:
    """Each has a start, an end and a text. None overlaps the next, or outlasts the recording."""
    groups: list[list[Word]] = []
    for word in words:
        if groups and _joins(groups[-1], word):
            groups[-1].append(word)
        else:
            groups.append([word])
    found, ends = [], [*(group[0]["start"] for group in groups[1:]), int(seconds * 1000) / 1000]
    for group, latest in zip(groups, ends, strict=False):
        end = round(min(group[-1]["end"] + _LINGERS_SECONDS, latest), 3)
        found.append({"start": group[0]["start"], "end": end, "text": _text(group)})
    return found


def _text(group: Sequence[Word]) -> str:
    return joined(each["word"] for each in group)


def _lines(text: str) -> list[str]:
    return textwrap.wrap(text, _LINE, break_long_words=False, break_on_hyphens=False)


def _joins(group: list[Word], word: Word) -> bool:
    if word["start"] <= group[0]["start"] or word["start"] == word["end"]:
        return True  # Either cue would last no time.
    is_near = word["start"] - group[-1]["end"] < _PAUSE_SECONDS
    is_short = word["end"] - group[0]["start"] <= _LONGEST_SECONDS
    text = _text([*group, word])
    fits = len(text) <= 2 * _LINE and len(_lines(text)) <= 2
    return is_near and is_short and fits and not _ENDS_SENTENCE.search(group[-1]["word"])


def subtitles(found: Sequence[Word], kind: str) -> Iterator[str]:
    """The lines of an "srt" or a "vtt" file, for cues."""
    yield from ["WEBVTT", ""] * (kind == "vtt")
    for number, cue in enumerate(found, 1):
        times = " --> ".join(_clock(cue[side]) for side in ("start", "end"))
        yield from [str(number), times.replace(".", ",")] if kind == "srt" else [times]
        for line in _lines(cue["text"]):
            # SRT has no escapes, and its players take angle brackets for markup.
            plain = line.translate({ord("<"): "\u2039", ord(">"): "\u203a"})
            yield html.escape(line, quote=False) if kind == "vtt" else plain
        yield ""


def _clock(seconds: float) -> str:
    minutes, milliseconds = divmod(round(seconds * 1000), 60_000)
    return f"{minutes // 60:02}:{minutes % 60:02}:{milliseconds / 1000:06.3f}"


class Ctm:
    """Lines of the recording, channel 1, the start, the duration and the word."""

    def __init__(self) -> None:
        self._paths: dict[str, str] = {}

    def lines(self, path: str, words: Sequence[Word]) -> Iterator[str]:
        name = re.sub(r"\s", "_", PurePath(path).stem)
        stem, copies = name, itertools.count(2)
        while self._paths.setdefault(name, path) != path:
            name = f"{stem}-{next(copies)}"
        if name != stem:
            _log.warning("%s is %s in the CTM, since %s came first.", path, name, self._paths[stem])
        for each in words:
            yield f"{name} 1 {each['start']:.3f} {each['end'] - each['start']:.3f} {each['word']}"
