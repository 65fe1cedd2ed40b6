"""Writes a problem's vocabularies, shards and manifest.

All is made in a scratch folder, so an error or a kill leaves the old data as it was.
"""

import contextlib
import dataclasses
import filecmp
import functools
import itertools
import logging
import random
import shutil
import tempfile
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf
import tqdm

from t2t import logs, metrics, storage
from t2t.data_generators import records, schema
from t2t.data_generators.problem import (
    SPLIT_NAMES,
    DatasetSplit,
    Problem,
    Sample,
    repeatable,
    shard_counts,
    stream_of,
)
from t2t.data_generators.reading.corpus import FORMAT_VERSION, Corpus, manifest_path, same_data
from t2t.data_generators.text_problems import Text2TextProblem
from t2t.data_generators.writing import freshness, opened_files, swap
from t2t.data_generators.writing.held_out import HeldOut
from t2t.data_generators.writing.overlap import Overlap
from t2t.data_generators.writing.shuffling import Shuffler
from t2t.errors import UserError, unknown_name
from t2t.features import Feature, Features

_log = logging.getLogger(__name__)

DEFAULT_SEED = 429459
# The share of training tokens that an inherited vocabulary may lack.
_MOST_UNKNOWN = 0.1

# Gives the records of a split in order, and leaves their statistics in the maker.
RecordSource = Callable[[str, records.RecordMaker], Iterable[bytes | None]]


def generate(
    problem: Problem,
    data_dir: Path,
    tmp_dir: Path,
    seed: int = DEFAULT_SEED,
    check_features: Callable[[Features], None] = lambda features: None,
) -> None:
    """Generates the data, unless what is there is known to be up to date.

    `check_features` sees the new features before anything is replaced, and may refuse them.
    """
    job = Generation(problem, data_dir, tmp_dir, seed)
    with job.locked():
        provenance = freshness.provenance(problem, tmp_dir, seed)
        if job.is_up_to_date(provenance):
            return
        with job.watching(provenance):
            features = job.features()
        check_features(features)

        def made_here(split: str, maker: records.RecordMaker) -> Iterator[bytes | None]:
            with job.watching(provenance):
                for number, row in enumerate(job.rows(split, features), 1):
                    yield job.record(maker, split, number, row)

        job.replace(features, provenance, made_here)


def locked(
    data_dir: Path, name: str, wait: bool = False
) -> contextlib.AbstractContextManager[None]:
    busy = f"Another process is generating {name} in {data_dir}."
    return storage.locked(data_dir / f".{name}.lock", busy, wait)


def _whole_corpus(data_dir: Path, name: str) -> Corpus | None:
    """The data that is there, if none of it is missing or damaged."""
    try:
        corpus = Corpus(data_dir, name)
        corpus.check_shards(by_hash=True)
        schema.load(corpus.manifest["features"], data_dir)
    except storage.NewerFormatError:
        raise
    except (UserError, OSError):
        return None
    return corpus


def _was_held_out_by_position(problem: Problem, old: Corpus) -> bool:
    has_no_dev = old.manifest["options"].get("dev", "") is None or not problem.is_generate_per_split
    return has_no_dev and "also_in_train" not in old.manifest


class Generation:
    """The steps of generating one problem's data."""

    def __init__(self, problem: Problem, data_dir: Path, tmp_dir: Path, seed: int) -> None:
        self.problem, self.seed = problem, seed
        self.data_dir, self.tmp_dir = data_dir, tmp_dir
        self.scratch = swap.scratch_folder(data_dir, problem.name)
        self.opened: set[str] = set()
        self._digests: set[int] = set()
        data_dir.mkdir(parents=True, exist_ok=True)
        tmp_dir.mkdir(parents=True, exist_ok=True)
        problem._begin(data_dir, tmp_dir)

    def locked(self, wait: bool = False) -> contextlib.AbstractContextManager[None]:
        return locked(self.data_dir, self.problem.name, wait)

    def watching(self, provenance: dict[str, Any]) -> contextlib.AbstractContextManager[None]:
        """Notes in `opened` what the problem reads, if it does not say so itself."""
        is_needed = freshness.reads_unlisted_files(self.problem, provenance)
        return opened_files.watch(self.opened) if is_needed else contextlib.nullcontext()

    def is_up_to_date(self, provenance: dict[str, Any]) -> bool:
        name = self.problem.name
        if not (old := _whole_corpus(self.data_dir, name)):
            return False
        reason, stored = freshness.reason_to_regenerate(old, provenance), old.stored_features
        for feature in stored.keys() & self.problem._inherited.keys():
            own, wanted = stored[feature].vocabulary, self.problem._inherited[feature]
            if own and own.fingerprint != wanted.fingerprint:
                reason = reason or "it has another vocabulary than the run"
        if reason:
            _log.info("Generating %s again: %s.", name, reason)
            return False
        _log.info("The data of %s in %s is up to date.", name, self.data_dir)
        storage.write_json(manifest_path(self.data_dir, name), old.manifest | provenance)
        return True

    def features(self) -> Features:
        problem = self.problem
        shard_counts(problem)
        if problem.bleu_tokenize() not in metrics.BLEU_TOKENIZERS:
            raise unknown_name("BLEU tokenizer", problem.bleu_tokenize(), metrics.BLEU_TOKENIZERS)
        features = problem.features(lambda: self.samples(DatasetSplit.TRAIN, "vocabulary"))
        if not features or not all(isinstance(each, Feature) for each in features.values()):
            raise UserError(f"{type(problem).__name__}.features must return a dict of Features.")
        if prefix := isinstance(problem, Text2TextProblem) and problem.input_prefix:
            name = "inputs" if "inputs" in features else "targets"
            return {**features, name: dataclasses.replace(features[name], prefix=prefix)}
        return features

    def replace(self, features: Features, provenance: dict[str, Any], source: RecordSource) -> None:
        """Writes new data in place of any that is there."""
        problem, data_dir = self.problem, self.data_dir
        path, old = manifest_path(data_dir, problem.name), _whole_corpus(data_dir, problem.name)
        are_ours = path.exists() or self.scratch.exists()
        shutil.rmtree(self.scratch, ignore_errors=True)
        self.scratch.mkdir()
        try:
            counts, overlap = shard_counts(problem), Overlap(features)
            # Training comes last, so that only the inputs of the others need to be held.
            order = sorted(counts, key=lambda split: split == DatasetSplit.TRAIN)
            makers = {split: self.maker(split, features) for split in order}
            splits = {x: self._write(x, counts[x], makers[x], source, overlap) for x in order}
            features = makers[DatasetSplit.TRAIN].with_whitespace()
            self._check_unknown(features, splits[DatasetSplit.TRAIN])
            manifest = {
                "format_version": FORMAT_VERSION,
                "problem": problem.name,
                "features": schema.save(features, self.scratch, f"vocab.{problem.name}"),
                "metrics": list(problem.eval_metrics()),
                "bleu_tokenize": problem.bleu_tokenize(),
                "splits": {split: splits[split] for split in counts},
                "also_in_train": overlap.counts(),
                **provenance,
                **freshness.media_contents(problem),
            }
            overlap.warn(problem.name)
            ours = {str(x) for x in data_dir.glob(f"*{problem.name}*")}
            if opened := freshness.opened_sources(self.opened - ours):
                manifest["opened"] = opened
            # Shards that came out the same stay in place, for any trainer that is reading them.
            if old and same_data(old.manifest, manifest):
                storage.write_json(path, manifest)
                return
            if old and problem._inherited and _was_held_out_by_position(problem, old):
                _log.warning(
                    "Dev is now held out by a hash of each input, and has rows that the run has "
                    "trained on. For fair scores, give it a dev set of new rows."
                )
            if not are_ours:
                self._set_aside(swap.shards_in(data_dir, problem.name))
            swap.start(path, problem.name, manifest, old.manifest if old else None)
        finally:
            if not swap.is_under_way(path, problem.name):
                shutil.rmtree(self.scratch, ignore_errors=True)

    def _check_unknown(self, features: Features, train: dict[str, Any]) -> None:
        for name, unknown in train["unknown_tokens"].items():
            if features[name].vocabulary not in self.problem._inherited.values():
                continue
            share = unknown / train["tokens"][name]
            lacking = f"{share:.2%}" if share >= 1e-3 else f"{unknown:,}"
            said = f"The run's vocabulary lacks {lacking} of the tokens in the new {name}"
            if share > _MOST_UNKNOWN:
                raise UserError(
                    f"{said}. For a vocabulary of their own, run t2t-datagen with a new "
                    "--data_dir, and warm start a new run there with --warm_start_mode=matching."
                )
            _log.warning("%s, and they become <UNK>.", said)

    def _set_aside(self, shards: list[Path]) -> None:
        """Shards with no manifest may be another tool's, and the only copy."""
        names = [shard.name for shard in shards]
        same, _, _ = filecmp.cmpfiles(self.data_dir, self.scratch, names, shallow=False)
        if len(same) == len(shards):
            return
        folder = Path(tempfile.mkdtemp(".old", f"{self.problem.name}.", self.data_dir))
        for shard in shards:
            shard.rename(folder / shard.name)
        _log.warning("%d shard(s) had no manifest, and are now in %s.", len(shards), folder)

    def _stream(self, split: str) -> Iterator[Sample]:
        # Splits that are generated apart must not draw the same random samples.
        seed = self.seed + list(SPLIT_NAMES).index(split)
        random.seed(seed)
        np.random.seed(seed)
        return stream_of(self.problem, self.data_dir, self.tmp_dir, split)

    def _placed(self) -> Iterator[tuple[float, Sample]]:
        """The one stream of a problem whose samples are dealt out."""
        samples = repeatable(self.problem, self._stream(DatasetSplit.TRAIN), self._digests)
        return ((self.problem._place(sample), sample) for sample in samples)

    @functools.cached_property
    def _held_out(self) -> HeldOut:
        counts = shard_counts(self.problem)
        shares = {split: count / sum(counts.values()) for split, count in counts.items()}
        return HeldOut((place for place, _ in self._placed()), shares)

    def samples(self, split: str, purpose: str) -> Iterator[Sample]:
        if self.problem.is_generate_per_split:
            samples = self._stream(split)
        else:
            split_of, rows = self._held_out.split_of, enumerate(self._placed())
            samples = (sample for row, (place, sample) in rows if split_of(row, place) == split)
        quiet = not logs.shows_progress()
        with tqdm.tqdm(samples, purpose, unit=" samples", disable=quiet, leave=False) as progress:
            yield from progress

    def rows(self, split: str, features: Features) -> Iterable[Sample]:
        return self.problem._rows(self.samples(split, SPLIT_NAMES[split]), features, split)

    def maker(self, split: str, features: Features) -> records.RecordMaker:
        skips = getattr(self.problem, "skip_bad_files", False)
        return records.RecordMaker(features, split != DatasetSplit.TRAIN, skips)

    def record(
        self, maker: records.RecordMaker, split: str, number: int, row: Sample
    ) -> bytes | None:
        try:
            return maker(row)
        except UserError as error:
            label = f"{self.problem.name}, {SPLIT_NAMES[split]} sample {number}"
            raise UserError(f"{label}: {error}") from None

    def _write(
        self,
        split: str,
        shards: int,
        maker: records.RecordMaker,
        source: RecordSource,
        overlap: Overlap,
    ) -> dict[str, Any]:
        label = f"{self.problem.name}, {SPLIT_NAMES[split]}"
        shuffler = Shuffler(random.Random(f"{self.seed} {split}"), self.scratch)
        for record in filter(None, source(split, maker)):
            shuffler.add(record)
            overlap.add(split, record)
        total = maker.lengths.total()
        if empty := maker.skipped["empty"]:
            _log.warning("%s: skipped %d sample(s) with an empty side.", label, empty)
        if unreadable := maker.skipped["unreadable"]:
            _log.warning("%s: skipped %d sample(s) with a bad file.", label, unreadable)
        if long := maker.skipped["too_long"]:
            limits = f"{records.LONGEST_SEQUENCE} tokens or {records.LONGEST_TEXT} characters"
            _log.warning("%s: skipped %d sample(s) longer than %s.", label, long, limits)
        if maker.ignored_keys:
            keys = ", ".join(sorted(map(str, maker.ignored_keys)))
            _log.warning("%s: these keys are not features, and are not saved: %s.", label, keys)
        if not total and split == DatasetSplit.TRAIN:
            raise UserError(f"{self.problem.name} has no training examples.")

        shuffled, entries = iter(shuffler), []
        for index in range(shards):
            name = f"{self.problem.name}-{SPLIT_NAMES[split]}-{index:05d}-of-{shards:05d}"
            size = len(range(index, total, shards))
            entries.append(
                _write_shard(self.scratch / name, itertools.islice(shuffled, size), size)
            )
        return {
            "examples": total,
            "skipped": dict(+maker.skipped),
            "tokens": dict(maker.tokens),
            "unknown_tokens": dict(+maker.unknown_tokens),
            "shards": entries,
            "lengths": sorted([*lengths, count] for lengths, count in maker.lengths.items()),
        }


def _write_shard(path: Path, serialized: Iterator[bytes], count: int) -> dict[str, Any]:
    try:
        with tf.io.TFRecordWriter(str(path)) as writer:
            for record in serialized:
                writer.write(record)
    except tf.errors.OpError as error:
        raise UserError(f"Cannot write {path}: {error.message}") from None
    size, digest = path.stat().st_size, storage.sha256(path)
    return {"file": path.name, "examples": count, "bytes": size, "sha256": digest}
