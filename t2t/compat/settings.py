"""What becomes of each setting of Tensor2Tensor 1.x that t2t does not have."""

import dataclasses
import logging
from collections.abc import Mapping
from typing import Any

from t2t.errors import UserError, excerpt

_log = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class OldSetting:
    """With `only`, any other value asks for a feature that we lack. Without, none has an effect."""

    only: tuple[Any, ...] | None = None
    hint: str = ""

    def allows(self, value: Any) -> bool:
        return self.only is None or any(_same(value, each) for each in self.only)

    def check(self, label: str, value: Any) -> None:
        """Warns or refuses. `label` is such as "The flag --master"."""
        if not self.allows(value):
            message = f"{label} is {excerpt(value)}, which asks for something that t2t lacks."
            raise UserError(f"{message} {self.hint}".rstrip())
        hint = self.hint if self.only is None else ""
        _log.warning(f"{label} has no effect in t2t. {hint}".rstrip(), extra={"once": True})


def _same(given: Any, known: Any) -> bool:
    """`given` may be text from a command line."""
    text = str(given).strip("'\"").lower()
    if isinstance(known, int | float):
        try:
            return float({"true": 1, "false": 0}.get(text, text)) == known
        except ValueError:
            return text == "none" and not known
    return text == str(known).lower() or (not known and text in ("", "none", "{}", "[]"))


def ignored(names: str, hint: str = "") -> dict[str, OldSetting]:
    return dict.fromkeys(names.split(), OldSetting(None, hint))


def fixed(values: Mapping[str, Any], hint: str = "") -> dict[str, OldSetting]:
    """Each name maps to the one value that we can honour, or to a tuple of them."""
    return {
        name: OldSetting(value if isinstance(value, tuple) else (value,), hint)
        for name, value in values.items()
    }


def off(names: str, hint: str = "") -> dict[str, OldSetting]:
    """Features that must be false, 0 or empty."""
    return dict.fromkeys(names.split(), OldSetting((0, ""), hint))
