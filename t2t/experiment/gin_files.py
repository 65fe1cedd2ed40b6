"""Parses gin files and bindings, and turns gin's errors into short ones."""

import inspect
import io
import logging
import os
import re
import tokenize
from collections.abc import Sequence
from pathlib import Path

import gin

from t2t.data_generators import text_files
from t2t.errors import UserError, unknown_name

RECIPES = Path(__file__).parent.parent / "configs"

gin.add_config_file_search_path(str(RECIPES))


class _Source(io.StringIO):
    """Gin names this in its errors."""

    name = ""


def _find(name: str) -> Path:
    for path in Path(os.path.expanduser(name)), RECIPES / name, RECIPES / f"{name}.gin":
        if path.exists() and not path.is_dir():
            return path
    recipes = [path.name for path in RECIPES.glob("*.gin")]
    raise unknown_name("gin file or recipe", name, recipes)


def read(files: Sequence[str], bindings: Sequence[str]) -> list[tuple[str, str]]:
    """Returns the name and text of each source, in the order in which they apply."""
    sources = []
    for path in map(_find, files):
        # So that it can include its neighbours.
        gin.add_config_file_search_path(str(path.parent.absolute()))
        lines = text_files.read_lines(path, encoding_option="a byte-order mark")
        sources.append((str(path), "\n".join(lines)))
    return sources + [("--gin_param", binding.strip()) for binding in bindings]


def _is_no_missed_path(record: logging.LogRecord) -> bool:
    """Gin logs an error for each place where it looks for an include in vain, and looks on."""
    return not str(record.msg).startswith("Path not found")


def parse(sources: Sequence[tuple[str, str]], skip_unknown: bool = False) -> None:
    for name, text in sources:
        source = _Source(text + "\n")
        source.name = name
        logging.root.addFilter(_is_no_missed_path)
        try:
            gin.parse_config(source, skip_unknown)
        except (SyntaxError, tokenize.TokenError) as error:
            where, line = getattr(error, "filename", None) or name, getattr(error, "lineno", None)
            if where.endswith(".py"):
                raise
            shown = (getattr(error, "text", None) or text.splitlines()[-1]).strip()
            place = where if where == "--gin_param" or not line else f"{where}, line {line}"
            raise UserError(
                f"{place}: cannot read `{shown}`. Write Name.parameter = value, with a Python "
                "literal as the value. A string needs quotes that the shell does not remove."
            ) from None
        except RecursionError:
            raise UserError(f"{name} includes itself.") from None
        except UserError:
            raise
        except (ValueError, KeyError, OSError, ModuleNotFoundError) as error:
            raise _shortened(name, str(error)) from None
        finally:
            logging.root.removeFilter(_is_no_missed_path)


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
