"""Data generation as several tasks, which give the same shards as one process would.

The first task builds the vocabularies. Each then reads all the samples, and checks and encodes
every n-th into a part. When all parts are there they are woven back into the samples' order, and
shuffled into shards as usual. The tasks share only the data directory.
"""

import contextlib
import hashlib
import itertools
import json
import logging
import shutil
import struct
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import IO, Any

from t2t import storage
from t2t.data_generators import schema
from t2t.data_generators.problem import Problem, Sample, digest_with
from t2t.data_generators.records import RecordMaker
from t2t.data_generators.writing import freshness, generation
from t2t.errors import UserError
from t2t.features import Features

_log = logging.getLogger(__name__)

MOST_TASKS = 512  # The parts of a split are all open together.
_LENGTH = struct.Struct("<Q")  # A sample that is left out has length 0.


class Tasks:
    """Call `prepare`, then `write_part` for each index, in any processes, then `finish`."""

    def __init__(
        self, problem: Problem, data_dir: Path, tmp_dir: Path, seed: int, count: int
    ) -> None:
        if not 1 <= count <= MOST_TASKS:
            raise UserError(f"There can be from 1 to {MOST_TASKS} tasks, not {count}.")
        self.count = count
        self._job = generation.Generation(problem, data_dir, tmp_dir, seed)
        with self._job.locked(wait=True):  # Only one task at a time may download.
            self._provenance = freshness.provenance(problem, tmp_dir, seed)
        sources = [each["sha256"] for each in self._provenance["sources"] or []]
        # The times of files differ between machines that have their own copies.
        lasting: dict[str, Any] = {
            "sources": sources,
            "media": self._provenance.get("media", {}).get("sizes"),
        }
        lasting["inherited"] = {name: x.fingerprint for name, x in problem._inherited.items()}
        key = json.dumps([self._provenance | lasting, count], sort_keys=True)
        self._prefix = f".{problem.name}.parts-"
        self._folder = data_dir / (self._prefix + hashlib.sha256(key.encode()).hexdigest()[:16])
        self._plan = self._folder / "features.json"

    def prepare(self) -> bool:
        """Builds the vocabularies, unless another task has. False if the data is up to date."""
        with self._job.locked(wait=True):
            if not self._plan.exists():
                if self._job.is_up_to_date(self._provenance):
                    return False
                with self._job.watching(self._provenance):
                    features = self._job.features()
                self._folder.mkdir(exist_ok=True)
                storage.write_json(self._plan, schema.save(features, self._folder, "vocab"))
        return True

    def write_part(self, index: int) -> None:
        """The summary comes last, so a task that was killed counts as not run."""
        features, summary = self._features(), {}
        for piece in self._job.pieces():
            maker, digests = self._job.maker(piece, features), [0]
            rows = _digested(self._job.rows(piece, features), digests)
            part = storage.replacing(self._folder / f"{piece}-{index}")
            with part as file, self._job.watching(self._provenance):
                for number, row in itertools.islice(enumerate(rows, 1), index, None, self.count):
                    record = self._job.record(maker, piece, number, row) or b""
                    file.write(_LENGTH.pack(len(record)) + record)
            own = {"digest": digests[0], "statistics": maker.statistics()}
            summary[str(piece)] = own | {"opened": sorted(self._job.opened)}
        storage.write_json(self._summary(index), summary)

    def missing(self) -> list[int]:
        return [index for index in range(self.count) if not self._summary(index).exists()]

    def finish(self) -> bool:
        """Writes the shards if all parts are there. Returns whether the data is now whole."""
        with self._job.locked(wait=True):
            if not self._plan.exists():
                return True  # Another task has finished.
            if missing := self.missing():
                _log.info("%d task(s) are still to end, such as %d.", len(missing), missing[0])
                return False
            summaries = [storage.read_json(self._summary(index)) for index in range(self.count)]
            if any(
                len({each[split]["digest"] for each in summaries}) > 1 for split in summaries[0]
            ):
                shutil.rmtree(self._folder)
                raise UserError(
                    f"{type(self._job.problem).__name__}.generate_samples gave the tasks other "
                    "samples, or another order. Seed any generator of your own inside it, and "
                    "sort sets and directory listings."
                )
            self._job.opened.update(*(x["opened"] for each in summaries for x in each.values()))
            self._job.replace(self._features(), self._provenance, self._woven(summaries))
            for folder in self._job.data_dir.glob(f"{self._prefix}*"):
                shutil.rmtree(folder)
        return True

    def _woven(self, summaries: list[dict[str, Any]]) -> generation.RecordSource:
        def records(piece: generation.Piece, maker: RecordMaker) -> Iterator[bytes | None]:
            for summary in summaries:
                maker.add_statistics(summary[str(piece)]["statistics"])
            with contextlib.ExitStack() as stack:
                paths = (self._folder / f"{piece}-{index}" for index in range(self.count))
                parts = [_read_part(stack.enter_context(path.open("rb"))) for path in paths]
                yield from itertools.chain.from_iterable(itertools.zip_longest(*parts))

        return records

    def _features(self) -> Features:
        return schema.load(storage.read_json(self._plan), self._folder)

    def _summary(self, index: int) -> Path:
        return self._folder / f"part-{index}.json"


def _digested(rows: Iterable[Sample], digests: list[int]) -> Iterator[Sample]:
    for row in rows:
        digests[0] = digest_with(digests[0], row)
        yield row


def _read_part(file: IO[bytes]) -> Iterator[bytes]:
    while header := file.read(_LENGTH.size):
        yield file.read(*_LENGTH.unpack(header))
