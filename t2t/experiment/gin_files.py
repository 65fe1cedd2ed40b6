"""Reads gin files with their includes, parses them, and turns gin's errors into short ones."""

import contextlib
import inspect
import io
import itertools
import math
import os
import re
import tokenize
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import gin
from gin import config_parser

from t2t.data_generators import text_files
from t2t.errors import UserError, unknown_name

RECIPES = Path(__file__).parent.parent / "configs"

_DEEPEST_INCLUDE = 50
_MOST_SOURCES = 10_000


class Source(NamedTuple):
    """Gin text with no include. Its lines have the numbers that they have in its file."""

    name: str
    text: str

    @property
    def statements(self) -> list[Any]:
        """Nothing is imported or called for these. A reference or a macro is a `Reference`."""
        with _short_errors(self):
            return list(config_parser.ConfigParser(_named(self), _Unresolved()))

    def only(self, kept: Collection[int]) -> "Source":
        """The statements with these indices."""
        lines, statements = self.text.split("\n"), self.statements
        starts = [each.location.line_num - 1 for each in statements]
        ends, parts = [*starts[1:], len(lines)], [""] * len(lines)
        for index in kept:
            parts[starts[index] : ends[index]] = lines[starts[index] : ends[index]]
        return Source(self.name, "\n".join(parts))


class Reference(NamedTuple):
    name: str


class _Unresolved(config_parser.ParserDelegate):
    def configurable_reference(self, scoped_configurable_name: str, evaluate: bool) -> Reference:
        return Reference(scoped_configurable_name)

    def macro(self, macro_name: str) -> Reference:
        return Reference(macro_name)


class _Named(io.StringIO):
    """Gin names this in its errors."""

    name = ""


def _named(source: Source) -> _Named:
    file = _Named(source.text + "\n")
    file.name = source.name
    return file


def _find(name: str, including: Sequence[Path]) -> Path:
    """A file beside the one that includes it comes first, and a shipped recipe last."""
    given = Path(os.path.expanduser(name))
    places = [*(x.parent / given for x in including[-1:]), given]
    places += [*(x.parent / given for x in including[:-1]), RECIPES / name, RECIPES / f"{name}.gin"]
    found = [path for path in places if path.exists() and not path.is_dir()]
    # A user's g2p_demo.gin may include the recipe of that name.
    if others := [x for x in found if not any(map(x.samefile, including))]:
        return others[0]
    if found:
        raise UserError(f"{found[0]} includes itself.")
    recipes = [path.name for path in RECIPES.glob("*.gin")]
    error = unknown_name("gin file or recipe", name, recipes)
    raise UserError(f"{including[-1]}: {error}") if including else error


def source_of(path: Path) -> Source:
    lines = text_files.read_lines(path, encoding_option="a byte-order mark")
    return Source(str(path), "\n".join(lines))


def _included(name: str, including: Sequence[Path]) -> Iterator[Source]:
    if len(including) > _DEEPEST_INCLUDE:
        raise UserError(f"{including[0]} has includes more than {_DEEPEST_INCLUDE} deep.")
    path = _find(name, including)
    return _expanded(source_of(path), [*including, path])


def _expanded(source: Source, including: Sequence[Path]) -> Iterator[Source]:
    """The parts of a source, and between them what it includes. Each part has the imports."""
    imports: list[int] = []
    part: list[int] = []
    for index, statement in enumerate(source.statements):
        if isinstance(statement, config_parser.IncludeStatement):
            yield source.only(imports + part)
            yield from _included(statement.filename, including)
            part = []
        else:
            is_import = isinstance(statement, config_parser.ImportStatement)
            (imports if is_import else part).append(index)
    yield source.only(imports + part)


def read(files: Sequence[str], bindings: Sequence[str]) -> list[Source]:
    """The sources, in the order in which they apply."""
    groups = [_included(name, []) for name in files]
    groups += [_expanded(Source("--gin_param", each.strip()), []) for each in bindings]
    sources = list(itertools.islice(itertools.chain(*groups), _MOST_SOURCES + 1))
    if len(sources) > _MOST_SOURCES:
        raise UserError(f"The gin files have more than {_MOST_SOURCES:,} parts and includes.")
    return sources


def parse(sources: Sequence[Source], skip_unknown: bool = False) -> None:
    for source in sources:
        with _short_errors(source):
            gin.parse_config(_named(source), skip_unknown)


@contextlib.contextmanager
def _short_errors(source: Source) -> Iterator[None]:
    try:
        yield
    except (SyntaxError, tokenize.TokenError) as error:
        where, line = (
            getattr(error, "filename", None) or source.name,
            getattr(error, "lineno", None),
        )
        if where.endswith(".py"):
            raise
        shown = (getattr(error, "text", None) or source.text.splitlines()[-1]).strip()
        place = where if where == "--gin_param" or not line else f"{where}, line {line}"
        raise UserError(
            f"{place}: cannot read `{shown}`. Write Name.parameter = value, with a Python "
            "literal as the value. A string needs quotes that the shell does not remove."
        ) from None
    except RecursionError:
        raise UserError(f"{source.name} has a value that is nested too deeply.") from None
    except TypeError as error:
        if "unhashable" not in str(error):
            raise
        raise UserError(f"{source.name}: a list or a dict cannot be a dict's key.") from None
    except UserError:
        raise
    except (ValueError, KeyError, OSError, ModuleNotFoundError) as error:
        raise _shortened(source.name, str(error)) from None


def _shortened(source: str, message: str) -> UserError:
    # Gin has no public list of what it knows.
    known = {each.name: each for _, each in gin.config._REGISTRY.items()}
    if match := re.search(r"No configurable matching (?:reference )?'@?(.+?)(?:\(\))?'", message):
        names = [name for name, each in known.items() if not each.selector.startswith("gin.")]
        return UserError(f"{source}: {unknown_name('gin name', match[1], names)}")
    match = re.search(
        r"Configurable '(?:.*\.)?(\w+)' doesn't have a parameter named '(\w+)'", message
    )
    if match and match[1] in known:
        parameters = inspect.signature(known[match[1]].wrapped).parameters
        return UserError(
            f"{source}: {unknown_name(f'parameter of {match[1]}', match[2], parameters)}"
        )
    return UserError(f"{source}: {message.splitlines()[0]}")


def bound_names(config: str) -> set[str]:
    """The left-hand sides in what `gin.config_str` returned."""
    return set(re.findall(r"^([\w./]+) =", config, re.MULTILINE))


class _Infinity(float):
    """Gin leaves out a value whose `repr` it cannot read back, such as `inf`."""

    def __repr__(self) -> str:
        return "1e999" if self > 0 else "-1e999"


class InOrder(dict[Any, Any]):
    """Gin writes any other dict with its keys sorted."""

    def __repr__(self) -> str:
        return dict.__repr__(self)


def _writable(value: Any) -> Any:
    if type(value) in (list, tuple):
        return type(value)(map(_writable, value))
    if type(value) is dict:
        return {_writable(key): _writable(each) for key, each in value.items()}
    return _Infinity(value) if isinstance(value, float) and math.isinf(value) else value


def config_text() -> str:
    """Every binding, as a gin file."""
    for bindings in gin.config._CONFIG.values():
        bindings.update(_writable(bindings))
    return gin.config_str(max_line_length=100)
