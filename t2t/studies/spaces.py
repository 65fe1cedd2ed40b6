"""What a sweep tries: reading `--space`, and handing a trial's settings to the trainer."""

import ast
import itertools
import math
import re
from collections.abc import Mapping, Sequence
from typing import Any

from t2t import registry
from t2t.errors import UserError, excerpt
from t2t.hparams import join_assignments
from t2t.ranges import Range, RangedHParams, Space

_FORM = re.compile(r"\s*([\w./]+\.\w+)\s*=\s*(?:(uniform|log|int)(\(.*\))|(\[.*\]))\s*", re.DOTALL)
_LONGEST = 2**16  # Characters.


def read(texts: Sequence[str], hparams_range: str) -> Space:
    """`--space` wins over the registered range."""
    space: Space = {}
    for text in texts:
        name, values = _parsed(text)
        if space.setdefault(name, values) is not values:
            raise UserError(f"--space names {name} twice.")
    ranges = RangedHParams()
    if hparams_range:
        registry.RANGES[hparams_range](ranges)
    if not (space := ranges.space | space):
        raise UserError("Pass --space, as in 'hparams.num_heads=[2,4]', or --hparams_range.")
    if odd := [
        k for k, x in space.items() if isinstance(x, list) and len({*map(repr, x)}) < len(x or [0])
    ]:
        raise UserError(f"The list for {odd[0]} must have values, and each only once.")
    return space


def _parsed(text: str) -> tuple[str, Any]:
    try:
        match: Any = _FORM.fullmatch(text[:_LONGEST])
        values = _literal(ast.parse(match[3] or match[4], mode="eval").body)
        values = Range(match[2], *values) if match[2] else values
    except (TypeError, ValueError, SyntaxError, RecursionError, MemoryError):
        raise UserError(
            f"Cannot read --space={excerpt(text)}. Write a gin name, =, and a list or a range, as "
            "in hparams.num_heads=[2,4]. Ranges are uniform(a,b), log(a,b) and int(a,b)."
        ) from None
    return match[1].removeprefix("t2t."), values.checked(match[1]) if match[2] else values


def _literal(node: ast.expr) -> Any:
    """A bare word is a string, as in `--hparams`."""
    if isinstance(node, ast.Name):
        return {"true": True, "false": False}.get(node.id, node.id)
    if isinstance(node, ast.List):
        return [_literal(each) for each in node.elts]
    return ast.literal_eval(node)


def grid_size(space: Space) -> int:
    """0 if it has a range."""
    return math.prod(len(x) if isinstance(x, list) else 0 for x in space.values())


def grid_point(space: Space, number: int) -> dict[str, Any]:
    """The last name changes fastest."""
    points = itertools.islice(itertools.product(*space.values()), number, None)
    return dict(zip(space, next(points), strict=True))


def corners(space: Space) -> list[dict[str, Any]]:
    """Settings in which each value of a list, and each end of a range, occurs."""
    values = {name: x if isinstance(x, list) else list(x[1:]) for name, x in space.items()}
    count = max(map(len, values.values()))
    return [{name: x[min(i, len(x) - 1)] for name, x in values.items()} for i in range(count)]


def suggested(trial: Any, space: Space) -> dict[str, Any]:
    """Asks Optuna, which stores each value of a list as its text."""
    settings = {}
    for name, values in space.items():
        if isinstance(values, list):
            texts = list(map(repr, values))
            settings[name] = values[texts.index(trial.suggest_categorical(name, texts))]
        else:
            suggest = trial.suggest_int if "int" in values.kind else trial.suggest_float
            settings[name] = suggest(name, values.low, values.high, log="log" in values.kind)
    return settings


def as_flags(settings: Mapping[str, Any]) -> list[str]:
    """They win over the trainer's flags before them."""
    flags = []
    for name, value in settings.items():
        owner, _, key = name.rpartition(".")
        if owner == "hparams":
            flags.append(f"--hparams={join_assignments({key: value})}")
        elif owner == "Experiment" and not isinstance(value, list | tuple | type(None)):
            flags.append(f"--{key}={value}")
        else:
            flags.append(f"--gin_param={name} = {value!r}")
    return flags
