"""Packs the texts of a language model into rows of one length, so that little is padding."""

from collections.abc import Iterable, Iterator

from t2t.data_generators import records
from t2t.data_generators.problem import Sample
from t2t.errors import UserError, excerpt
from t2t.features import SEGMENTS, Features

# A text goes into the first of this many unfinished rows that has room.
_OPEN_ROWS = 16


def check_length(length: int) -> None:
    if not 2 <= length <= records.LONGEST_SEQUENCE:
        raise UserError(
            f"packed_length must be from 2 to {records.LONGEST_SEQUENCE}, but is {length}."
        )


def packed(
    samples: Iterable[Sample], features: Features, length: int, problem: str
) -> Iterator[Sample]:
    """A text is cut only if it is longer than a row. Only its last piece has an end of sentence."""
    if others := features.keys() - {"targets", SEGMENTS}:
        raise UserError(
            f"{problem} cannot be packed, since it also has {', '.join(sorted(others))}."
        )
    rows: list[tuple[list[int], list[int]]] = []  # Ids, and the number of each id's text.
    for number, sample in enumerate(samples, 1):
        try:
            if "targets" not in sample:
                raise UserError(f"it lacks targets: {excerpt(sample, 200)}.")
            ids = records.checked("targets", sample["targets"], features["targets"])
        except UserError as error:
            raise UserError(f"{problem}, sample {number}: {error}") from None
        if not ids:
            yield _row([], [])  # It is counted as empty.
        for start in range(0, len(ids), length):
            piece = ids[start : start + length]
            row = next((each for each in rows if len(each[0]) + len(piece) <= length), None)
            if row is None:
                rows.append(row := ([], []))
            row[0].extend(piece)
            row[1].extend([row[1][-1] + 1 if row[1] else 1] * len(piece))
            if len(rows) > _OPEN_ROWS:
                yield _row(*rows.pop(max(range(len(rows)), key=lambda i: len(rows[i][0]))))
    yield from (_row(*row) for row in rows)


def _row(ids: list[int], numbers: list[int]) -> Sample:
    return {"targets": records.FinalIds(ids), SEGMENTS: numbers}
