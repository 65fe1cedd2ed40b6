"""One self-contained page of runs: their table, their curves, and their outputs side by side.

It has no script, and fetches nothing. All text goes through `_tag`, which escapes it.
"""

import html
import math
from collections.abc import Iterable, Sequence
from pathlib import Path

from t2t import storage
from t2t.studies.summaries import Summary, table_of

_MOST_LINES, _MOST_POINTS = 5000, 400
_WIDTH, _HEIGHT, _LEFT, _BELOW, _MARGIN = 420, 240, 60, 24, 12
# Okabe and Ito's, which the colour-blind can tell apart. Dashes set later runs apart.
_COLOURS = "#0072b2", "#e69f00", "#009e73", "#cc79a7", "#d55e00", "#56b4e9", "#777777"
_DASHES = "none", "6 3", "2 2", "8 3 2 3"
_STYLE = """
:root { color-scheme: light dark; font: 15px/1.4 system-ui, sans-serif }
body { margin: 1.5rem }
.scrolls { overflow-x: auto }
table { border-collapse: collapse }
th, td { border-bottom: 1px solid #8884; padding: .3rem .7rem; text-align: start;
  vertical-align: top; white-space: pre-wrap; overflow-wrap: break-word; unicode-bidi: plaintext }
.best { font-weight: bold }
.right { background: #009e7322 }
figure { display: inline-block; margin: 0 1rem 1rem 0; max-width: 100% }
svg { max-width: 100% }
text { fill: currentColor; font-size: 11px }
.key { display: inline-block; margin-right: 1.2rem }
"""


class _Markup(str):
    """It is HTML already."""


def _tag(name: str, *children: object, **attributes: object) -> _Markup:
    given = (
        f' {k.rstrip("_").replace("_", "-")}="{html.escape(str(x))}"' for k, x in attributes.items()
    )
    inside = (x if isinstance(x, _Markup) else html.escape(str(x)) for x in children)
    return _Markup(f"<{name}{''.join(given)}>{''.join(inside)}</{name}>")


def write(
    path: Path,
    title: str,
    runs: Sequence[Summary],
    source: Sequence[str] = (),
    references: Sequence[Sequence[str]] = (),
) -> None:
    header, *rows = table_of(runs)
    own = (
        _tag("tr", *(_tag("td", x) for x in row), class_="best" * (run.note == "best"))
        for run, row in zip(runs, rows, strict=True)
    )
    body = [_tag("h1", title), _table("runs", header, own)]
    if any(run.p_values for run in runs):
        body.append(_tag("p", "p is that of the paired bootstrap, against the first run."))
    names = dict.fromkeys(name for run in runs for name, points in run.curves.items() if points)
    if names:
        keys = (_key(index, run.run) for index, run in enumerate(runs))
        body += [_tag("h2", "Curves"), _tag("p", *keys), *(_chart(name, runs) for name in names)]
    if runs[0].outputs:
        body += [_tag("h2", "Outputs"), *_outputs(runs, source, references)]
    head = _Markup(
        '<meta charset="utf-8"><meta name="viewport" content="width=device-width">'
        '<meta http-equiv="Content-Security-Policy" '
        "content=\"default-src 'none'; style-src 'unsafe-inline'; img-src data:\">"
        '<link rel="icon" href="data:,">'
    )
    head = _tag("head", head, _tag("title", title), _tag("style", _Markup(_STYLE)))
    page = "<!doctype html>\n" + _tag("html", head, _tag("body", *body), lang="en")
    path.parent.mkdir(parents=True, exist_ok=True)
    storage.write_bytes(path, page.encode(errors="replace"))


def _table(name: str, header: Sequence[str], rows: Iterable[_Markup]) -> _Markup:
    head = _tag("thead", _tag("tr", *(_tag("th", each, scope="col") for each in header)))
    return _tag("div", _tag("table", head, _tag("tbody", *rows), id=name), class_="scrolls")


def _outputs(
    runs: Sequence[Summary], source: Sequence[str], references: Sequence[Sequence[str]]
) -> list[_Markup]:
    given = [("source", source)] * bool(source) + [("reference", each) for each in references]
    rows, count = [], len(runs[0].outputs)
    for line in range(min(count, _MOST_LINES)):
        right = {each[line].strip() for each in references}
        cells = [_tag("td", line + 1), *(_tag("td", column[line]) for _, column in given)]
        texts = (run.outputs[line] for run in runs)
        cells += [_tag("td", x, class_="right" * (x.strip() in right)) for x in texts]
        rows.append(_tag("tr", *cells))
    note = f"These are the first {_MOST_LINES:,} of {count:,} lines. " * (count > _MOST_LINES)
    note += "An output that is its reference is shaded." * bool(references)
    header = ["line", *(name for name, _ in given), *(run.run for run in runs)]
    return [_tag("p", note), _table("outputs", header, rows)]


def _stroke(index: int) -> dict[str, object]:
    dashes = _DASHES[index // len(_COLOURS) % len(_DASHES)]
    return {
        "stroke": _COLOURS[index % len(_COLOURS)],
        "stroke_dasharray": dashes,
        "stroke_width": 2,
    }


def _key(index: int, name: str) -> _Markup:
    line = _tag("svg", _tag("path", d="M0 5H24", **_stroke(index)), width=28, height=10)
    return _tag("span", line, name, class_="key")


def _chart(name: str, runs: Sequence[Summary]) -> _Markup:
    curves = [[x for x in run.curves.get(name, []) if math.isfinite(x[1])] for run in runs]
    steps, values = zip(*[point for curve in curves for point in curve] or [(0, 0.0)], strict=True)
    last, low, high = max(*steps, 1), min(values), max(values)
    right, bottom = _WIDTH - _MARGIN, _HEIGHT - _BELOW

    def place(step: float, value: float) -> tuple[float, float]:
        height = (value - low) / (high - low) if high > low else 0.5
        return round(_LEFT + (right - _LEFT) * step / last, 1), round(
            bottom - (bottom - _MARGIN) * height, 1
        )

    parts = []
    for value in dict.fromkeys(low + (high - low) * quarter / 4 for quarter in range(5)):
        y = place(0, value)[1]
        parts.append(_tag("path", d=f"M{_LEFT} {y}H{right}", stroke="#8884"))
        parts.append(_tag("text", f"{value:.4g}", x=_LEFT - 6, y=y + 4, text_anchor="end"))
    parts.append(_tag("text", "step 0", x=_LEFT, y=_HEIGHT - 6))
    parts.append(_tag("text", f"{last:,}", x=right, y=_HEIGHT - 6, text_anchor="end"))
    for index, (run, curve) in enumerate(zip(runs, curves, strict=True)):
        kept = curve[
            :: -1 - len(curve) // _MOST_POINTS
        ]  # Backwards, so that the last is among them.
        points, label = [place(*each) for each in kept], _tag("title", run.run)
        text = " ".join(f"{x},{y}" for x, y in points)
        parts.append(_tag("polyline", label, points=text, fill="none", **_stroke(index)))
        colour = _stroke(index)["stroke"]
        parts += [_tag("circle", label, cx=x, cy=y, r=3, fill=colour) for x, y in points[:1]]
    size = {"width": _WIDTH, "viewBox": f"0 0 {_WIDTH} {_HEIGHT}"}
    chart = _tag("svg", *parts, role="img", aria_label=f"{name} by step", **size)
    return _tag("figure", _tag("figcaption", name), chart)
