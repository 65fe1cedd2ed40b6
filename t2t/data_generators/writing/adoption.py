"""Checks text shards that have no manifest, and writes one. No shard is changed."""

import collections
import glob
import logging
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf

from t2t import storage
from t2t.data_generators import records, schema
from t2t.data_generators.problem import SPLIT_NAMES, DatasetSplit, Problem, given_options
from t2t.data_generators.reading.corpus import FORMAT_VERSION, is_adopted, manifest_path
from t2t.data_generators.writing.generation import DEFAULT_SEED, locked
from t2t.errors import UserError
from t2t.features import Features

_log = logging.getLogger(__name__)

_CHUNK = 4096
# Ids that were made with another vocabulary seldom come back from their own text.
_TEXTS_TRIED = 200


def find_shards(data_dir: Path, prefix: str) -> dict[str, list[Path]]:
    """Each split's whole series, `<prefix>-train-00000-of-0000N` and so on."""
    found = {}
    for split, word in SPLIT_NAMES.items():
        pattern = re.compile(rf"{re.escape(prefix)}-{word}-\d{{5}}-of-(\d{{5}})")
        names = [path.name for path in data_dir.glob(f"{glob.escape(prefix)}-{word}-*")]
        counts = sorted({int(match[1]) for match in map(pattern.fullmatch, names) if match})
        if len(counts) > 1:
            raise UserError(f"{data_dir} mixes {word} shards of {counts[0]} and of {counts[1]}.")
        for count in counts:
            found[split] = [
                data_dir / f"{prefix}-{word}-{i:05}-of-{count:05}" for i in range(count)
            ]
            if missing := [path for path in found[split] if not path.is_file()]:
                raise UserError(f"{len(missing)} shard(s) are missing, such as {missing[0]}.")
    if not found:
        others = sorted({re.sub(r"-\w+-\d+-of-.*", "", x.name) for x in data_dir.glob("*-of-*")})
        hint = f" It has shards of: {', '.join(others[:12])}." if others else ""
        raise UserError(f"{data_dir} has no shard such as {prefix}-train-00000-of-00100.{hint}")
    return found


def stored_keys(shards: Mapping[str, list[Path]]) -> set[str]:
    """Those of the first record."""
    for path in (path for paths in shards.values() for path in paths):
        for chunk in _chunks(path):
            return set(tf.train.Example.FromString(_parsed_first(chunk, path)).features.feature)
    raise UserError("The shards hold no records.")


def _parsed_first(chunk: tf.Tensor, path: Path) -> bytes:
    try:
        tf.io.parse_example(chunk[:1], {"targets": tf.io.RaggedFeature(tf.int64)})
    except tf.errors.InvalidArgumentError:
        raise UserError(f"{path} does not hold tf.train.Example records of ids.") from None
    return chunk[0].numpy()


def adopt(
    problem: Problem, features: Features, shards: Mapping[str, list[Path]], data_dir: Path
) -> None:
    path = manifest_path(data_dir, problem.name)
    if path.exists() and not is_adopted(data_dir, problem.name):
        raise UserError(f"{path} exists, so this data is ready as it is.")
    if other := [name for name, each in features.items() if each.dtype == "uint8" or each.audio]:
        raise UserError(f"Only text can be adopted, and {other[0]} of {problem.name} is media.")
    keys = stored_keys(shards)
    if "inputs_segmentation" in keys:
        raise UserError("These shards are packed (inputs_segmentation). Generate them again.")
    if "inputs" in keys - features.keys():
        raise UserError(f"The shards have inputs, and the problem {problem.name} has none.")
    if ignored := keys - features.keys() - set(map(records.text_key, features)):
        _log.warning("These keys are not features, and are not read: %s.", ", ".join(ignored))
    with locked(data_dir, problem.name):
        splits = {split: _checked_split(paths, features) for split, paths in shards.items()}
        manifest = {
            "format_version": FORMAT_VERSION,
            "problem": problem.name,
            "features": schema.save(features, data_dir, f"vocab.{problem.name}"),
            "metrics": list(problem.eval_metrics()),
            "bleu_tokenize": problem.bleu_tokenize(),
            "splits": splits,
            "adopted": True,
            "options": given_options(problem),
            "given_options": {},
            "seed": DEFAULT_SEED,
            "sources": None,
        }
        storage.write_json(path, manifest)
    if DatasetSplit.TRAIN not in splits:
        _log.warning("There are no training shards, so this data serves only for evaluation.")


def _chunks(path: Path) -> Iterator[tf.Tensor]:
    try:
        yield from records.untuned(tf.data.TFRecordDataset(str(path)).batch(_CHUNK))
    except tf.errors.DataLossError:
        raise UserError(f"{path} is cut short, damaged or compressed.") from None


def _checked_split(paths: list[Path], features: Features) -> dict[str, Any]:
    sequences = [name for name, feature in features.items() if feature.is_sequence]
    tokens, unknown = collections.Counter[str](), collections.Counter[str]()
    lengths, entries = collections.Counter[tuple[int, ...]](), []
    for path in paths:
        count = 0
        for chunk in _chunks(path):
            rows = _checked_rows(chunk, features, path, count)
            if not lengths:
                _check_vocabularies(rows, features, path)
            sizes = [records.lengths_of(rows[n], features[n]).numpy().tolist() for n in sequences]
            lengths.update(zip(*sizes, strict=True))
            tokens.update({name: sum(each) for name, each in zip(sequences, sizes, strict=True)})
            for name, feature in features.items():
                if feature.vocabulary and feature.vocabulary.unknown_id is not None:
                    is_unknown = rows[name].values.numpy() == feature.vocabulary.unknown_id
                    unknown[name] += int(is_unknown.sum())
            count += len(chunk)
        size, digest = path.stat().st_size, storage.sha256(path)
        entries.append({"file": path.name, "examples": count, "bytes": size, "sha256": digest})
    return {
        "examples": lengths.total(),
        "skipped": {},
        "tokens": dict(tokens),
        "unknown_tokens": dict(+unknown),
        "shards": entries,
        "lengths": sorted([*each, count] for each, count in lengths.items()),
    }


def _checked_rows(
    chunk: tf.Tensor, features: Features, path: Path, start: int
) -> dict[str, tf.RaggedTensor]:
    def require(holds: np.ndarray, complaint: str) -> None:
        if not holds.all():
            raise UserError(f"{path}, record {start + int(holds.argmin()) + 1}: {complaint}")

    try:
        parsed = records.parse_ragged(chunk, features)
    except tf.errors.InvalidArgumentError:
        wanted = ", ".join(f"{feature.dtype} {name}" for name, feature in features.items())
        raise UserError(f"Not all records of {path} are tf.train.Example with {wanted}.") from None
    for name, feature in features.items():
        rows, sizes = parsed[name], parsed[name].row_lengths().numpy()
        require(sizes > 0, f"it has no {name}.")
        if not feature.is_sequence:
            size = int(np.prod([dim.size or 0 for dim in feature.dims]))
            require(sizes == size, f"{name} must have {size} value(s).")
        if vocabulary := feature.vocabulary:
            size = vocabulary.vocab_size
            require(
                tf.reduce_all((rows >= 0) & (rows < size), 1).numpy(),
                f"{name} has an id outside the vocabulary of {size:,}. Is that the right one?",
            )
            # A language model's text may be chopped anywhere.
            if (end := vocabulary.eos_id) is not None and "inputs" in features:
                last = rows.values.numpy()[sizes.cumsum() - 1]
                require(last == end, f"{name} does not end in the end of sentence, id {end}.")
    return parsed


def _check_vocabularies(rows: dict[str, tf.RaggedTensor], features: Features, path: Path) -> None:
    for name, feature in features.items():
        vocabulary = feature.vocabulary
        if vocabulary and "subwords" in vocabulary.kind and "inputs" in features:
            tried = rows[name][:_TEXTS_TRIED].to_list()
            same = sum(vocabulary.encode_with_eos(vocabulary.decode(ids)) == ids for ids in tried)
            if same < len(tried) / 2:
                raise UserError(
                    f"The {name} in {path} were made with another vocabulary: only {same} of "
                    f"{len(tried)} give the same ids when decoded and encoded again."
                )
