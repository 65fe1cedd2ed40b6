"""Writes a problem's vocabularies, shards and manifest.

All is made in a scratch folder, so an error or a kill leaves the old data as it was.
"""

import contextlib
import filecmp
import functools
import itertools
import logging
import random
import shutil
import tempfile
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from t2t import logs, storage
from t2t.data_generators import records, schema
from t2t.data_generators.mixtures import Mixture
from t2t.data_generators.problem import (
    SPLIT_NAMES,
    DatasetSplit,
    Problem,
    Sample,
    given_options,
    repeatable,
    shard_counts,
    stream_of,
)
from t2t.data_generators.reading.corpus import FORMAT_VERSION, Corpus, manifest_path, same_data
from t2t.data_generators.records import RecordMaker
from t2t.data_generators.text_problems import Text2TextProblem
from t2t.data_generators.writing import freshness, opened_files, swap
from t2t.data_generators.writing.held_out import HeldOut
from t2t.data_generators.writing.overlap import Overlap
from t2t.data_generators.writing.shuffling import Shuffler
from t2t.errors import UserError, unknown_name
from t2t.features import Feature, Features
from t2t.metrics.texts import BLEU_TOKENIZERS

_log = logging.getLogger(__name__)

DEFAULT_SEED = 429459
# The share of training tokens that an inherited vocabulary may lack.
_MOST_UNKNOWN = 0.1


class Piece(NamedTuple):
    """A split, or in a mixture one part's share of it."""

    split: str
    part: str = ""

    def __str__(self) -> str:
        return SPLIT_NAMES[self.split] + f"-{self.part}" * bool(self.part)


# Gives the records of a piece in order, and leaves their statistics in the maker.
RecordSource = Callable[[Piece, RecordMaker], Iterable[bytes | None]]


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

        def made_here(piece: Piece, maker: RecordMaker) -> Iterator[bytes | None]:
            with job.watching(provenance):
                yield from job.made(piece, features, maker)

        job.replace(features, provenance, made_here)


def write_dev_set(problem: Problem, features: Features, folder: Path, tmp_dir: Path) -> None:
    """Only a problem's dev set, for a model that has these features, in an empty folder."""
    job, piece = Generation(problem, folder, tmp_dir, DEFAULT_SEED), Piece(DatasetSplit.EVAL)
    job.scratch, maker = folder, job.maker(piece, features)
    shards = job.write(piece, 1, maker, job.made(piece, features, maker), Overlap(features))
    manifest = job.manifest(features, {piece.split: _entry(maker, shards)})
    manifest |= {"options": {}, "given_options": given_options(problem), "sources": None}
    storage.write_json(manifest_path(folder, problem.name), manifest)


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
        self._mixture = problem if isinstance(problem, Mixture) else None
        self._parts = {
            name: Generation(part.problem, data_dir, tmp_dir, seed)
            for name, part in (self._mixture.parts if self._mixture else {}).items()
        }

    def pieces(self) -> dict[Piece, int]:
        """With the number of shards in each."""
        return {
            Piece(split, name): count
            for name, job in (self._parts or {"": self}).items()
            for split, count in shard_counts(job.problem).items()
        }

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
        self.pieces()
        for name in (job.problem.bleu_tokenize() for job in (self, *self._parts.values())):
            if name not in BLEU_TOKENIZERS:
                raise unknown_name("BLEU tokenizer", name, BLEU_TOKENIZERS)
        features = problem.features(lambda: self.samples(DatasetSplit.TRAIN, "vocabulary"))
        if not features or not all(isinstance(each, Feature) for each in features.values()):
            raise UserError(f"{type(problem).__name__}.features must return a dict of Features.")
        return problem._noted(features) if isinstance(problem, Text2TextProblem) else features

    def manifest(self, features: Features, splits: dict[str, Any]) -> dict[str, Any]:
        """It writes the vocabularies."""
        return {
            "format_version": FORMAT_VERSION,
            "problem": self.problem.name,
            "features": schema.save(features, self.scratch, f"vocab.{self.problem.name}"),
            "metrics": list(self.problem.eval_metrics()),
            "bleu_tokenize": self.problem.bleu_tokenize(),
            "splits": splits,
        }

    def _write_all(self, features: Features, source: RecordSource) -> dict[str, Any]:
        """Writes the shards, and returns what the manifest says of them."""
        counts, overlap = self.pieces(), Overlap(features)
        makers, shards = {piece: self.maker(piece, features) for piece in counts}, {}
        # Training comes last, so that only the inputs of the others need to be held.
        for piece in sorted(counts, key=lambda each: each.split == DatasetSplit.TRAIN):
            made = source(piece, makers[piece])
            shards[piece] = self.write(piece, counts[piece], makers[piece], made, overlap)
        overlap.warn(self.problem.name)
        totals = {piece.split: RecordMaker(features, False) for piece in counts}
        for piece, maker in makers.items():
            totals[piece.split].add_statistics(maker.statistics())
        splits = {
            split: _entry(total, [x for k in counts if k.split == split for x in shards[k]])
            for split, total in totals.items()
        }
        self._check_unknown(features, splits[DatasetSplit.TRAIN])
        manifest = self.manifest(totals[DatasetSplit.TRAIN].noted_features(), splits)
        for name, job in self._parts.items():
            own = {k.split: _entry(makers[k], shards[k]) for k in counts if k.part == name}
            part = {"splits": own, "bleu_tokenize": job.problem.bleu_tokenize()}
            manifest.setdefault("parts", {})[name] = part
        return manifest | {"also_in_train": overlap.counts()}

    def replace(self, features: Features, provenance: dict[str, Any], source: RecordSource) -> None:
        """Writes new data in place of any that is there."""
        problem, data_dir = self.problem, self.data_dir
        path, old = manifest_path(data_dir, problem.name), _whole_corpus(data_dir, problem.name)
        are_ours = path.exists() or self.scratch.exists()
        shutil.rmtree(self.scratch, ignore_errors=True)
        self.scratch.mkdir()
        try:
            manifest = self._write_all(features, source) | provenance
            manifest |= freshness.media_contents(problem)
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
                    f"{said}. The problem's option extra_vocab_size adds them in a warm start. For "
                    "a vocabulary of their own, run t2t-datagen with a new "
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

    def samples(self, split: str, purpose: str, part: str = "") -> Iterator[Sample]:
        """A mixture gives those of one part, or of all."""
        if mixture := self._mixture:
            for name in [part] if part else self._parts:
                yield from (
                    mixture.shaped(name, x) for x in self._parts[name].samples(split, purpose)
                )
            return
        samples: Iterable[Sample]
        if self.problem.is_generate_per_split:
            samples = self._stream(split)
        else:
            split_of, rows = self._held_out.split_of, enumerate(self._placed())
            samples = (sample for row, (place, sample) in rows if split_of(row, place) == split)
        samples = self.problem._cleaned(samples) if split == DatasetSplit.TRAIN else samples
        with logs.progress(samples, desc=purpose, unit=" samples", leave=False) as progress:
            yield from progress

    def rows(self, piece: Piece, features: Features) -> Iterable[Sample]:
        samples = self.samples(piece.split, str(piece), piece.part)
        if self._mixture:
            return self._mixture.rows_of(piece.part, samples, features, piece.split)
        return self.problem._rows(samples, features, piece.split)

    def maker(self, piece: Piece, features: Features) -> RecordMaker:
        skips = getattr(self._parts.get(piece.part, self).problem, "skip_bad_files", False)
        return RecordMaker(features, piece.split != DatasetSplit.TRAIN, skips)

    def record(self, maker: RecordMaker, piece: Piece, number: int, row: Sample) -> bytes | None:
        try:
            return maker(row)
        except UserError as error:
            raise UserError(f"{self.problem.name}, {piece} sample {number}: {error}") from None

    def made(self, piece: Piece, features: Features, maker: RecordMaker) -> Iterator[Any]:
        rows = enumerate(self.rows(piece, features), 1)
        return (self.record(maker, piece, number, row) for number, row in rows)

    def write(
        self, piece: Piece, shards: int, maker: RecordMaker, made: Iterable[Any], overlap: Overlap
    ) -> list[dict[str, Any]]:
        """Shuffles records into shards, and returns the manifest's entry for each."""
        label, split = f"{self.problem.name}, {piece}", piece.split
        shuffler = Shuffler(random.Random(f"{self.seed} {split}"), self.scratch)
        for record in filter(None, made):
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
            raise UserError(f"{piece.part or self.problem.name} has no training examples.")

        shuffled, entries = iter(shuffler), []
        for index in range(shards):
            name = f"{self.problem.name}-{piece}-{index:05d}-of-{shards:05d}"
            size = len(range(index, total, shards))
            entries.append(
                _write_shard(self.scratch / name, itertools.islice(shuffled, size), size)
            )
        return entries


def _entry(maker: RecordMaker, shards: list[dict[str, Any]]) -> dict[str, Any]:
    return {
        "examples": maker.lengths.total(),
        "skipped": dict(+maker.skipped),
        "tokens": dict(maker.tokens),
        "unknown_tokens": dict(+maker.unknown_tokens),
        "shards": shards,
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
