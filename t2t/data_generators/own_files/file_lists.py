"""The files that a split names: one, a pattern, or a list of these or of pairs of them."""

import glob
import os
import re
from typing import Any

from t2t.errors import UserError, excerpt

# Matches of a name, or of each name of a pair.
Entry = list[list[str]]


def entries(option: str, files: Any, allows_pairs: bool) -> list[Entry]:
    listed = list(files) if isinstance(files, list | tuple) else [files]
    groups = [x if allows_pairs and isinstance(x, list | tuple) else [x] for x in listed]
    are_paths = all(isinstance(path, str | os.PathLike) for group in groups for path in group)
    if not (groups and are_paths and all(1 <= len(group) <= 2 for group in groups)):
        wanted = "a file, as in 'a.txt', a pattern, or a list of files"
        if allows_pairs:
            wanted = "a table, two parallel files as in ('a.en', 'a.de'), or a list of either"
        raise UserError(f"{option} must be {wanted}, but is {excerpt(files)}.")
    return [[matches(os.fspath(path)) for path in group] for group in groups]


def matches(pattern: str) -> list[str]:
    """With none it is the pattern itself, which is then named as a file that does not exist."""
    if os.path.exists(pattern) or pattern.startswith("hf:") or not re.search(r"[*?[]", pattern):
        return [pattern]
    root = pattern
    while root and not os.path.isdir(root):  # A folder's own name may have brackets.
        root = os.path.dirname(root)
    found = glob.glob(glob.escape(root) + pattern[len(root) :], recursive=True)
    return sorted(filter(os.path.isfile, found)) or [pattern]


def pairs(sources: list[str], targets: list[str]) -> list[list[str]]:
    """Several must have the same names, but for what sets the sides apart, as .en and .de do."""
    if _stems(sources) != _stems(targets):
        raise UserError(
            f"Cannot pair the files {excerpt(sources, 200)} with {excerpt(targets, 200)}. List "
            "the pairs, as in [('a.en', 'a.de'), ('b.en', 'b.de')]."
        )
    return [list(pair) for pair in zip(sources, targets, strict=True)]


def _stems(paths: list[str]) -> list[str]:
    """Without the characters that all start with, and those that all end with."""
    for _ in "start", "end":
        shared = len(os.path.commonprefix(paths))  # noqa: RUF071
        paths = [path[shared:][::-1] for path in paths]
    return paths
