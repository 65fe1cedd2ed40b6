"""Flat, typed settings, and the `name=value,name=value` form that overrides them."""

import dataclasses
import math
import numbers
import re
import sys
from collections.abc import Mapping
from typing import Any

from t2t.errors import UserError, excerpt, unknown_name

__all__ = ["HParams"]

# Mesh TensorFlow's names for ours. They serve wherever an hparam of that name is not declared.
OLD_NAMES = {"d_model": "hidden_size", "d_ff": "filter_size"}

_TRUTH = {"true": True, "1": True, "false": False, "0": False}
_TYPE_WORDS = {bool: "true or false", int: "a whole number", float: "a number", str: "text"}
_ASSIGNMENT = re.compile(
    r"""\s*([\w.-]+)\s*=\s*(\[[^\]]*\]|"[^"]*"|'[^']*'|[^,\[\]]*?)\s*(?:,|\Z)"""
)


class UnknownHParamError(AttributeError, UserError):
    """Also an AttributeError, so that `hasattr` and `getattr` work on HParams."""


@dataclasses.dataclass(frozen=True)
class _Declaration:
    kind: type  # Of the value, or of a list's items.
    is_list: bool
    minimum: float | None
    below: float | None


class HParams:
    """Values that are read and set as attributes. Each keeps the type it was declared with.

    An HParams remembers which values a user changed and which were read, so that a setting with
    no effect can be reported.
    """

    _values: dict[str, Any]
    _declarations: dict[str, _Declaration]
    _changed: set[str]
    _assigned: set[str]
    _read: set[str]

    def __init__(self, **values: Any) -> None:
        vars(self).update(
            _values={}, _declarations={}, _changed=set(), _assigned=set(), _read=set()
        )
        for name, value in values.items():
            self.add_hparam(name, value)

    def add_hparam(
        self, name: str, value: Any, *, minimum: float | None = None, below: float | None = None
    ) -> None:
        """Declares a bool, int, float, str or list of one of these, with `minimum <= x < below`."""
        if name in self._values:
            raise UserError(f"The hparam {name} exists already. Write hparams.{name} = {value!r}.")
        if not name.isidentifier() or name.startswith("_") or hasattr(HParams, name):
            raise UserError(f"{name!r} cannot be the name of an hparam.")
        is_list = isinstance(value, list | tuple)
        sample = next(iter(value), "") if is_list else value
        kind = next((k for k in _TYPE_WORDS if isinstance(sample, k)), None)
        if kind is None:
            raise UserError(
                f"The hparam {name} must be a bool, int, float, str or a list of one of these, "
                f"not {excerpt(value)}."
            )
        self._declarations[name] = _Declaration(kind, is_list, minimum, below)
        self._values[name] = self._checked(name, value)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        name = self._declared(name)
        self._read.add(name)
        return self._values[name]

    def __setattr__(self, name: str, value: Any) -> None:
        # A shipped set changes values too, and that is nothing to tell the user about.
        by_user = not sys._getframe(1).f_globals.get("__name__", "").startswith("t2t.")
        self._set(name, value, by_user)

    def __contains__(self, name: str) -> bool:
        return name in self._values

    def __repr__(self) -> str:
        return f"HParams({', '.join(f'{k}={v!r}' for k, v in self.values().items())})"

    def values(self) -> dict[str, Any]:
        """Returns all values by name, ready for JSON."""
        return dict(sorted(self._values.items()))

    def override(self, values: Mapping[str, Any]) -> "HParams":
        """Sets several values, and returns self."""
        for name, value in values.items():
            self._set(name, value, by_user=True)
        return self

    def inherit(self, values: Mapping[str, Any]) -> None:
        """Sets values that come from a run, and so are not the user's present choice."""
        for name, value in values.items():
            self._set(name, value, by_user=False)
            self._changed.discard(name)

    def parse(self, text: str) -> "HParams":
        """Sets values from `a=1,b=[2,3],c=word`, and returns self."""
        for name, raw in split_assignments(text):
            declaration = self._declarations[self._declared(name)]
            if declaration.is_list:
                items = [item for item in raw.strip("[]").split(",") if item.strip()]
                self.override({name: [_from_text(item, declaration.kind) for item in items]})
            else:
                self.override({name: _from_text(raw, declaration.kind)})
        return self

    def was_assigned(self, name: str) -> bool:
        """Whether a user set it, even to the value that it had."""
        return name in self._assigned

    def was_read(self, name: str) -> bool:
        return name in self._read

    def unused(self) -> list[str]:
        """Names that a user changed and nothing has read."""
        return sorted(self._changed - self._read)

    def _set(self, name: str, value: Any, by_user: bool) -> None:
        name = self._declared(name)
        value = self._checked(name, value)
        self._assigned.update([name] * by_user)
        if by_user and value != self._values[name]:
            self._changed.add(name)
            self._read.discard(name)
        self._values[name] = value

    def _declared(self, name: str) -> str:
        for each in name, OLD_NAMES.get(name, name):
            if each in self._values:
                return each
        raise UnknownHParamError(str(unknown_name("hparam", name, self._values)), name=name)

    def _checked(self, name: str, value: Any) -> Any:
        declaration = self._declarations[name]
        if not declaration.is_list:
            return _checked_item(name, value, declaration)
        if not isinstance(value, list | tuple):
            raise UserError(f"{name} must be a list, but is {excerpt(value)}.")
        return [_checked_item(name, item, declaration) for item in value]


def split_assignments(text: str) -> list[tuple[str, str]]:
    """Splits `a=1,b=[2,3]` into names and unparsed values."""
    assignments, position = [], 0
    while text[position:].strip(", \t\r\n"):
        match = _ASSIGNMENT.match(text, position)
        if not match:
            raise UserError(
                f"Cannot read {excerpt(text[position:])}. Write name=value pairs with commas "
                "between them, and a list as name=[a,b]."
            )
        assignments.append((match[1], match[2]))
        position = match.end()
    return assignments


def _from_text(text: str, kind: type) -> Any:
    """Converts text where it can. What it cannot convert is left for the type check to refuse."""
    text = text.strip()
    if len(text) >= 2 and text[0] == text[-1] and text[0] in "'\"":
        text = text[1:-1]
    if kind is bool:
        return _TRUTH.get(text.lower(), text)
    if kind is not str:
        for convert in (int, float):
            try:
                return convert(text)
            except ValueError:
                continue
    return text


def _checked_item(name: str, value: Any, declaration: _Declaration) -> Any:
    kind = declaration.kind
    if kind is str and value in (None, "None"):
        value = "none"
    if kind in (bool, str):
        fits = isinstance(value, kind) or (kind is bool and value in (0, 1))
    else:
        fits = isinstance(value, numbers.Real) and not isinstance(value, bool)
        fits = fits and abs(value) < math.inf and (kind is float or value == int(value))
    if not fits:
        raise UserError(f"{name} must be {_TYPE_WORDS[kind]}, but is {excerpt(value)}.")
    if declaration.minimum is not None and value < declaration.minimum:
        raise UserError(f"{name} must be at least {declaration.minimum}, but is {value}.")
    if declaration.below is not None and value >= declaration.below:
        raise UserError(f"{name} must be below {declaration.below}, but is {value}.")
    return kind(value)
