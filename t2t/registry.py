"""Names for problems, models, hparam sets and their ranges, bottlenecks and metrics.

Each `register_*` works bare, where CamelCase becomes snake_case, or with a name:

    @registry.register_problem
    class PoetryLines(text_problems.Text2TextProblem): ...      # poetry_lines

    @registry.register_hparams("my_set")
    def anything(): ...
"""

import importlib
import inspect
import logging
import re
import sys
from collections.abc import Callable
from typing import Any, TypeVar, overload

from t2t import runtime
from t2t.errors import UserError, unknown_name
from t2t.hparams import HParams

__all__ = [
    "hparams",
    "list_hparams",
    "list_models",
    "list_problems",
    "model",
    "problem",
    "register_bottleneck",
    "register_hparams",
    "register_metric",
    "register_model",
    "register_problem",
    "register_ranged_hparams",
]

Entry = TypeVar("Entry", bound=Callable[..., Any])

_log = logging.getLogger(__name__)

_REVERSED = "_rev"


class Registry:
    """One table of names."""

    def __init__(self, kind: str) -> None:
        self.kind = kind
        # The module that registers what ships with t2t. It is imported on the first look-up.
        self.built_ins: str | None = None
        self._entries: dict[str, Any] = {}

    @overload
    def register(self, entry_or_name: str | None = None) -> Callable[[Entry], Entry]: ...
    @overload
    def register(self, entry_or_name: Entry) -> Entry: ...
    def register(self, entry_or_name: Any = None) -> Any:
        """A decorator that registers a class or function. Yours wins over a built-in one.

        Args:
            entry_or_name: The name, or when it is used bare, the class or function.
        """
        if callable(entry_or_name):
            return self._add(entry_or_name, None)
        return lambda entry: self._add(entry, entry_or_name)

    def _add(self, entry: Entry, name: str | None) -> Entry:
        name = snake_case(entry.__name__) if name is None else name
        if not re.fullmatch(r"\w[\w.]*", name):
            raise UserError(f"The {self.kind} name {name!r} must be letters, digits, _ and dots.")
        first = self._entries.setdefault(name, entry)
        if is_built_in(first) != is_built_in(entry):  # A later release may have taken the name.
            _log.warning("The %s %s is yours, and not the built-in one.", self.kind, name)
            self._entries[name] = first if is_built_in(entry) else entry
        elif first.__module__ == entry.__module__ == "__main__" and _is_interactive():
            self._entries[name] = entry  # A notebook's cell is run again.
        elif first is not entry and not (self is HPARAMS and _are_equal_sets(first, entry)):
            raise UserError(
                f"The {self.kind} {name!r} is registered twice: by {_origin(first)} "
                f"and by {_origin(entry)}. Rename one of them."
            )
        return entry

    def entries(self) -> dict[str, Any]:
        if self.built_ins:
            if self is not METRICS:
                runtime.import_tensorflow()
            importlib.import_module(self.built_ins)
        return dict(sorted(self._entries.items()))

    def __getitem__(self, name: str) -> Any:
        entries = self.entries()
        if name not in entries:
            hint = "--registry_help lists all, and --t2t_usr_dir adds your own."
            raise unknown_name(self.kind, name, entries, hint)
        return entries[name]


PROBLEMS = Registry("problem")
MODELS = Registry("model")
HPARAMS = Registry("hparams set")
BOTTLENECKS = Registry("bottleneck")
METRICS = Registry("metric")
RANGES = Registry("hparams range")

register_problem = PROBLEMS.register
register_model = MODELS.register
register_hparams = HPARAMS.register
register_bottleneck = BOTTLENECKS.register
register_ranged_hparams = RANGES.register


def register_metric(entry_or_name: Any = None, *, minimize: bool | None = None) -> Any:
    """A decorator for `f(outputs, references) -> float`, which takes two lists of texts.

    Args:
        entry_or_name: The name, or when it is used bare, the function.
        minimize: Whether lower is better. Early stopping and sweeps need to know.
    """
    name = None if callable(entry_or_name) else entry_or_name

    def register(function: Any) -> Any:
        function.minimize = minimize
        return METRICS.register(name)(function)

    return register(entry_or_name) if callable(entry_or_name) else register


def _is_interactive() -> bool:
    return not hasattr(sys.modules["__main__"], "__file__")


def snake_case(name: str) -> str:
    """`TranslateEndeWmt32k` gives `translate_ende_wmt32k`, and `LSTMNet` gives `lstm_net`."""
    return re.sub(r"(?<=[a-z0-9])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z0-9])", "_", name).lower()


def _are_equal_sets(first: Callable[[], Any], second: Callable[[], Any]) -> bool:
    """Two scripts, such as one to train and one to decode, often both define their set."""
    try:
        return bool(first().values() == second().values())
    except (NameError, AttributeError, UserError):  # It needs what its file defines further down.
        return False


def _origin(entry: Any) -> str:
    entry = inspect.unwrap(entry)
    try:
        place = f"{inspect.getsourcefile(entry)}:{inspect.getsourcelines(entry)[1]}"
    except (OSError, TypeError):
        place = entry.__module__
    return f"{entry.__qualname__} ({place})"


def is_built_in(entry: Any) -> bool:
    """Whether a class or function ships with t2t."""
    return bool(entry.__module__.startswith("t2t."))


def split_problem_name(name: str) -> tuple[str, bool]:
    """Returns a problem's registered name, and whether `_rev` swaps its inputs and targets."""
    if name.endswith(_REVERSED) and name not in PROBLEMS.entries():
        return name.removesuffix(_REVERSED), True
    return name, False


def problem(name: str, /, **options: Any) -> Any:
    """Returns a new instance of a Problem.

    Args:
        name: Its registered name, perhaps with `_rev`.
        **options: As gin would set them, such as `vocab_type="bytes"`.
    """
    registered, _ = split_problem_name(name)
    return PROBLEMS[registered].configured(registered, options)


def model(name: str) -> Any:
    """Returns a model class.

    Args:
        name: Its registered name.
    """
    return MODELS[name]


def hparams(name: str) -> HParams:
    """Returns a new copy of an hparam set.

    Args:
        name: Its registered name.
    """
    values = HPARAMS[name]()
    if not isinstance(values, HParams):
        raise UserError(
            f"The hparams set {name!r} returned {type(values).__name__}. End it with "
            "`return hparams`."
        )
    return values


def list_problems() -> list[str]:
    """Returns the names of all problems, in order."""
    return list(PROBLEMS.entries())


def list_models() -> list[str]:
    """Returns the names of all models, in order."""
    return list(MODELS.entries())


def list_hparams() -> list[str]:
    """Returns the names of all hparam sets, in order."""
    return list(HPARAMS.entries())


def help_text() -> str:
    """Lists every name, with the first line of its docstring."""
    sections = []
    for table in PROBLEMS, MODELS, HPARAMS, RANGES, BOTTLENECKS, METRICS:
        lines = [f"{table.kind.capitalize()}s:"]
        for name, entry in table.entries().items():
            summary = (entry.__doc__ or "").strip().partition("\n")[0]
            lines.append(f"  {name:<36} {summary}".rstrip())
        sections.append("\n".join(lines))
    return "\n\n".join(sections)
