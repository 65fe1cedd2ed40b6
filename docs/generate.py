"""Run it to write the pages that come from the source. MkDocs also calls its two hooks."""

import re
from pathlib import Path
from typing import Any

DOCS = Path(__file__).parent
_OUTSIDE = {"index.md": "README.md", "changelog.md": "CHANGELOG.md"}


def pages() -> dict[str, str]:
    return {"hparams.md": "\n".join(_hparams()) + "\n"}


def _hparams() -> list[str]:
    from t2t import registry
    from t2t.hparams import EFFECTS, Group
    from t2t.models import declarations
    from t2t.search.options import DecodeOptions

    base = registry.hparams("transformer_base").values()
    lines = [
        "# Hparams",
        "",
        "Set these with `--hparams=num_heads=4,pos=rotary`, or in gin as `hparams.num_heads = 4`.",
        "`t2t-trainer --registry_help` prints the same list. The defaults are those of",
        "`transformer_base` where it has the hparam, and `--dry_run` prints those of any set.",
        "",
        "| Effect | What another value does to trained weights |",
        "|---|---|",
        *(f"| {name} | {text} |" for name, text in EFFECTS.items()),
    ]
    groups: list[type[Group]] = [*declarations.groups(), DecodeOptions]
    for group in groups:
        title, _, more = (group.__doc__ or "").partition("\n")
        is_decode = group is DecodeOptions
        if is_decode:
            more = "Set these with `--decode_hparams`, or as keywords of `decode`."
        lines += ["", f"## {title.removesuffix('.')}", ""]
        lines += [" ".join(more.split()), ""] if more.strip() else []
        lines += ["| Name | Default | Range | Effect | Meaning |", "|---|---|---|---|---|"]
        for name, text in group.help().items():
            each = group.declared[name]
            limits = [f"`{choice}`" for choice in each.choices]
            limits += [] if each.minimum is None else [f"from {each.minimum:,}"]
            limits += [] if each.below is None else [f"below {each.below:,}"]
            default = each.default if is_decode else base.get(name, each.default)
            shown = f"`{default}`" if default != "" else "none"
            effect = "" if is_decode else each.effect
            lines.append(f"| `{name}` | {shown} | {', '.join(limits)} | {effect} | {text} |")
    return lines


def on_files(files: Any, config: Any) -> Any:
    """The README is the site's first page."""
    from mkdocs.structure.files import File

    for name, source in _OUTSIDE.items():
        text = (DOCS.parent / source).read_text("utf-8").replace("](CHANGELOG", "](docs/changelog")
        text = re.sub(r"\]\((?!#)", "](../", text).replace("](../docs/", "](")
        files.append(File.generated(config, name, content=text))
    return files


def on_page_markdown(markdown: str, **_: Any) -> str:
    """The site has no copy of the source, so a link into that keeps only its text."""
    return re.sub(r"\[([^\]]*)\]\(\.\./[^)]*\)", r"\1", markdown)


if __name__ == "__main__":
    for name, text in pages().items():
        (DOCS / name).write_text(text, "utf-8")
