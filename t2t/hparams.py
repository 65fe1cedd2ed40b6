"""Flat, typed settings, and the `name=value,name=value` form that overrides them."""

import ast
import dataclasses
import inspect
import itertools
import logging
import math
import numbers
import re
import sys
from collections.abc import Iterable, Mapping
from typing import Any, ClassVar

from t2t.errors import UserError, excerpt, unknown_name

__all__ = ["HParams"]

_log = logging.getLogger(__name__)

# What another value does to trained weights.
EFFECTS = {
    "weights": "They mean something else, so a run cannot resume with it or hand them on.",
    "size": "Some change shape. A run cannot resume with it, but a warm start takes the rest.",
    "loss": "They stay good. Earlier evaluations no longer count.",
    "training": "They stay good.",
}
# Where a user's hparam has the name of one of ours, ours has this before its name.
OURS = "t2t_"
# Mesh TensorFlow's names for ours. They serve wherever an hparam of that name is not declared.
OLD_NAMES = {"d_model": "hidden_size", "d_ff": "filter_size"}

_TRUTH = {"true": True, "1": True, "false": False, "0": False}
_TYPE_WORDS = {bool: "true or false", int: "a whole number", float: "a number", str: "text"}
_ASSIGNMENT = re.compile(
    r"""\s*([\w.-]+)\s*=\s*(\[(?:"[^"]*"|[^\]])*+\]|"[^"]*"|'[^']*'|[^,\[\]]*?)\s*(?:,|\Z)"""
)
_ITEM = re.compile(r"""\s*(?:"[^"]*"|'[^']*')\s*(?=,|\Z)|[^,]+""")


class UnknownHParamError(AttributeError, UserError):
    """Also an AttributeError, so that `hasattr` and `getattr` work on HParams."""


@dataclasses.dataclass(frozen=True)
class HParam:
    """All that is known of one hparam. Its type is that of its default.

    Attributes:
        choices: For the help. The code that reads it refuses any other.
        effect: One of `EFFECTS`. By default it is its group's.
        before: Its value in the runs that were saved without it.
        since: The `RELEASE` that brought it. In an earlier run, its name is the user's.
        needs: The hparam that decides whether it is read. By default it is its group's.
        lasts: False if it suits one job's devices or data, and no warm start takes it.
        is_text: It holds a user's words, in which "None" is a word like any other.
        item: For a list that is empty by default, a value of the type of its items.
    """

    default: Any
    minimum: float | None = None
    below: float | None = None
    choices: Iterable[str] = ()
    effect: str = ""
    before: Any = None
    since: int = 1
    needs: str = ""
    lasts: bool = True
    is_text: bool = False
    item: Any = ""
    name: str = ""
    group: "type[Group] | None" = None  # None for a user's.

    @property
    def kind(self) -> type | None:
        """Of the value, or of a list's items."""
        is_list = isinstance(self.default, list | tuple)
        sample = next(iter(self.default), self.item) if is_list else self.default
        return next((each for each in _TYPE_WORDS if isinstance(sample, each)), None)


def hparam(default: Any, **facts: Any) -> Any:
    """An `HParam` for a field whose annotation is the type of its value."""
    return HParam(default, **facts)


def added(default: Any, **facts: Any) -> HParam:
    """An `HParam` that release 2 brought, and whose default is what earlier runs had."""
    return HParam(default, before=default, since=2, **facts)


class Group:
    """Built-in hparams that belong together. The docstring under each is its help.

    Attributes:
        models: If only these read the group, another model with such a set is a mistake.
    """

    declared: ClassVar[dict[str, HParam]]
    models: ClassVar[str] = ""

    def __init_subclass__(cls, effect: str = "", needs: str = "") -> None:
        cls.declared = {}
        for name, x in vars(cls).copy().items():
            if isinstance(x, HParam):
                own = {"effect": x.effect or effect, "needs": x.needs or needs}
                cls.declared[name] = dataclasses.replace(x, name=name, group=cls, **own)  # type: ignore[arg-type]
                setattr(cls, name, cls.declared[name])

    @classmethod
    def help(cls) -> dict[str, str]:
        """By name, each in one line."""
        tree: Any = ast.parse(inspect.getsource(cls))
        return {
            re.split(r"\W", ast.unparse(above))[0]: " ".join(ast.literal_eval(below.value).split())
            for above, below in itertools.pairwise(tree.body[0].body)
            if isinstance(below, ast.Expr)
        }


class HParams:
    """Values that are read and set as attributes. Each keeps the type it was declared with.

    It remembers which values a user changed and which were read, so that a setting with no effect
    can be reported.

    Args:
        **values: Each is declared as by `add_hparam`.
    """

    _values: dict[str, Any]
    _declarations: dict[str, HParam]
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
        self,
        name: str,
        value: Any,
        *,
        minimum: float | None = None,
        below: float | None = None,
        effect: str = "",
    ) -> None:
        """Declares an hparam of your own.

        If a later release has one of this name, your code still reads yours, and ours becomes
        `t2t_<name>`. The name of one that every release has had just sets that.

        Args:
            name: A Python name.
            value: A bool, int, float, str or a list of one of these. It fixes the type.
            minimum: The least value.
            below: Every value is less than this.
            effect: "training" or "loss" lets a run resume with another value. The default is
                "weights", or "training" for a name with `dropout` in it.
        """
        if not name.isidentifier() or name.startswith("_") or hasattr(HParams, name):
            raise UserError(f"{name!r} cannot be the name of an hparam.")
        if effect and effect not in EFFECTS:
            raise unknown_name("effect", effect, EFFECTS)
        new, old = HParam(value, minimum, below, effect=effect), self._declarations.get(name)
        if new.kind is None:
            raise UserError(
                f"The hparam {name} must be a bool, int, float, str or a list of one of these, "
                f"not {excerpt(value)}."
            )
        if old and not old.group:
            raise UserError(f"The hparam {name} exists already. Write hparams.{name} = {value!r}.")
        if old and old.since == 1 and (new.kind is str) == (old.kind is str):
            return self._set(name, value, by_user=True)
        if old:
            _log.debug("The hparam %s is yours, and the built-in one is %s%s.", name, OURS, name)
            self._declarations[OURS + name], self._values[OURS + name] = old, self._values[name]
            self._assigned.add(name)
            self._changed.add(name)
            new = dataclasses.replace(new, effect=effect or "weights")
        self._declarations[name] = new
        self._values[name] = self._checked(name, value)

    def include_built_in(self, *parts: type[Group] | HParam) -> "HParams":
        # For the built-in sets: whole groups, or single hparams of one.
        for part in parts:
            for each in [part] if isinstance(part, HParam) else part.declared.values():
                self._declarations[each.name] = each
                self._values[each.name] = self._checked(each.name, each.default)
        return self

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return self.read_as_user(
            OURS + name if OURS + name in self._values and _is_our_call() else name
        )

    def __setattr__(self, name: str, value: Any) -> None:
        # A shipped set changes values too, and that is nothing to tell the user about.
        self._set(name, value, by_user=not _is_our_call())

    def read_as_user(self, name: str) -> Any:
        # The value that a user's code gets, whoever asks.
        self._read.add(name := self._declared(name))
        return self._values[name]

    def declarations_by_name(self) -> dict[str, HParam]:
        return dict(self._declarations)

    def __contains__(self, name: str) -> bool:
        return name in self._values

    def __repr__(self) -> str:
        return f"HParams({', '.join(f'{k}={v!r}' for k, v in self.values().items())})"

    def values(self) -> dict[str, Any]:
        """Returns all values by name, ready for JSON."""
        return dict(sorted(self._values.items()))

    def override(self, values: Mapping[str, Any]) -> "HParams":
        """Sets several values, and returns self.

        Args:
            values: By name. An unknown name or a value that does not fit is an error.
        """
        for name, value in values.items():
            self._set(name, value, by_user=True)
        return self

    def inherit_values(self, values: Mapping[str, Any]) -> None:
        """Sets values that come from a run, and so are not the user's present choice.

        Args:
            values: By name.
        """
        for name, value in values.items():
            self._set(name, value, by_user=False)
            self._changed.discard(name)

    def parse(self, text: str) -> "HParams":
        """Sets values as `--hparams` does, and returns self.

        Args:
            text: Such as `a=1,b=[2,3],c=word`.
        """
        for name, raw in split_assignments(text):
            declaration = self._declarations[self._declared(name)]
            if isinstance(declaration.default, list | tuple):
                items = [item for item in _ITEM.findall(raw.strip("[]")) if item.strip()]
                self.override({name: [_from_text(item, declaration.kind) for item in items]})
            else:
                self.override({name: _from_text(raw, declaration.kind)})
        return self

    def was_assigned(self, name: str) -> bool:
        """Whether a user set it, even to the value that it had.

        Args:
            name: Of an hparam.
        """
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
        if not isinstance(declaration.default, list | tuple):
            return _checked_item(name, value, declaration)
        if not isinstance(value, list | tuple):
            raise UserError(f"{name} must be a list, but is {excerpt(value)}.")
        return [_checked_item(name, item, declaration) for item in value]


def _is_our_call() -> bool:
    """Whether the code that reads or sets an attribute ships with t2t."""
    module = sys._getframe(2).f_globals.get("__name__", "")
    return module.startswith("t2t.") and module != "t2t.compat.hparams"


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


def join_assignments(values: Mapping[str, Any]) -> str:
    """The text that `HParams.parse` reads as these values."""

    def text(value: Any) -> str:
        if isinstance(value, list | tuple):
            return f"[{','.join(map(text, value))}]"
        if not isinstance(value, str):
            return str(value)
        if '"' in value and "'" in value:
            raise UserError(f"A value may hold one kind of quote, unlike {excerpt(value)}.")
        return f"'{value}'" if '"' in value else f'"{value}"'

    return ",".join(f"{name}={text(value)}" for name, value in values.items())


def _from_text(text: str, kind: type | None) -> Any:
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


def _checked_item(name: str, value: Any, declaration: HParam) -> Any:
    kind: Any = declaration.kind
    if kind is str and value in (None, "None") and not declaration.is_text:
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
