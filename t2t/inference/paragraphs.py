"""Cuts a text into sentences, by rules of thumb."""

import re

_CLOSERS = "\"')\\]\u00bb\u00ab\u201d\u201c\u2019\u300d\u300f\uff09"
_END = re.compile(
    # A mark that needs a space after it, one of Chinese or Japanese that does not, or a line's end.
    rf"(?P<spaced>[.!?\u2026\u0964\u061f][{_CLOSERS}]{{0,3}})(?=\s)"
    rf"|[\u3002\uff01\uff1f][\u3002\uff01\uff1f{_CLOSERS}]*+"
    r"|(?<=\S)(?=[^\S\r\n]*+[\r\n])"
)
# What a name or a number follows. No list can be whole, and this has English and German.
_ABBREVIATIONS = """mr mrs ms dr prof st sr jr gen col lt sgt capt gov sen rep rev mt vs fig vol pp
    approx jan feb mar apr aug sep sept oct nov dec hr fr nr bzw ca vgl evtl ggf inkl sog abs"""
_LEADS_ON = re.compile(
    rf"(?:\A|[\s(])(?:(?:[^\W\d_]\.)+|(?:{'|'.join(_ABBREVIATIONS.split())})\.)\Z", re.IGNORECASE
)
# As in "1. Open it", or "am 3. Mai".
_ORDINAL = re.compile(
    r"(?:\A|\n|\b(?:am|im|vom|zum|zur|der|die|das|den|dem|des) )\s*\d{1,3}\.\Z", re.IGNORECASE
)
_SPACE = re.compile(r"\s*")
_LOOKED_AT = 24


def split(text: str) -> tuple[list[str], list[str]]:
    """The sentences, and the whitespace before each and after the last. They join to the text."""
    sentences, gaps = [], [_gap(text, 0)]
    start = len(gaps[0])
    for match in _END.finditer(text):
        if (end := match.end()) > start and not (match["spaced"] and _goes_on(text, start, end)):
            sentences.append(text[start:end])
            gaps.append(_gap(text, end))
            start = end + len(gaps[-1])
    if rest := text[start:].rstrip():
        return [*sentences, rest], [*gaps, text[start + len(rest) :]]
    return sentences, gaps


def _gap(text: str, start: int) -> str:
    return _SPACE.match(text, start)[0]  # type: ignore[index]


def _goes_on(text: str, start: int, end: int) -> bool:
    """A mark that stands apart, as in tokenized text, always ends one."""
    before, gap = text[max(start, end - _LOOKED_AT) : end], _gap(text, end)
    if "\n" in gap or "\r" in gap or before[-2:-1].isspace():
        return False
    is_lower = text[end + len(gap) : end + len(gap) + 1].islower()
    return is_lower or bool(_LEADS_ON.search(before) or _ORDINAL.search(before))
