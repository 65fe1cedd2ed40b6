"""Reads a file of outputs and its references, to measure them. This imports no TensorFlow."""

from collections.abc import Sequence

from t2t.data_generators import text_files
from t2t.errors import UserError


def columns_of(paths: Sequence[str], encoding: str) -> list[Sequence[str]]:
    """The lines of each file. All have as many."""
    if not (rows := list(text_files.read_parallel(tuple(paths), encoding, "--encoding"))):
        raise UserError(f"{paths[0]} has no lines to score.")
    return list(zip(*rows, strict=True))
