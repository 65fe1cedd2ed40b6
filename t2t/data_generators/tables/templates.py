"""Makes one text of several cells."""

import string
from collections.abc import Sequence

from t2t.errors import UserError, excerpt


class Template:
    """Such as `{title}: {text}`. Braces hold a column's name and no more, and `{{` is a brace.

    Attributes:
        fields: The names, each once.
    """

    def __init__(self, text: str, owner: str) -> None:
        try:
            self._parts = list(string.Formatter().parse(text))
        except ValueError:
            self._parts = []
        names = [name for _, name, _, _ in self._parts if name is not None]
        if not (names and all(names)) or any(form or how for _, _, form, how in self._parts):
            raise UserError(
                f"{owner}input_template must name columns in braces, as in '{{title}}: {{text}}', "
                f"but is {excerpt(text)}. Write a brace itself twice."
            )
        self.fields = list(dict.fromkeys(names))

    def filled(self, cells: Sequence[str]) -> str:
        """An empty cell at either end takes the whitespace beside it along. Only such give ""."""
        values = dict(zip(self.fields, cells, strict=True))
        pieces = [
            x for text, name, _, _ in self._parts for x in (text or None, values.get(name or ""))
        ]
        first, *_, last = 2 * (kept := [each for each in pieces if each is not None])
        text = "".join(kept) if "".join(cells).strip() else ""
        text = text if first else text.lstrip()
        return text if last else text.rstrip()
