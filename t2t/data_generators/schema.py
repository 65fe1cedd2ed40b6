"""Features as JSON, with their vocabularies as files beside it."""

import dataclasses
import hashlib
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from t2t import storage
from t2t.data_generators import vocabularies
from t2t.data_generators.vocabularies import (  # noqa: F401
    lexicons,
    old_vocabularies,
    pretrained_vocabularies,
    speech_vocabularies,
    targets,
)
from t2t.dims import Dim
from t2t.errors import UserError, choose
from t2t.features import VOCABULARIES, Feature, Features, FilterBank, Vocabulary

# Fields of a Feature that are saved where they are set, and do not change what its values mean.
_NOTES = ("prefix", "normal_form", "is_pair", "parts", "counts", "longest")


def describe(features: Features) -> dict[str, Any]:
    """What gives the values of the features their meaning."""
    return {
        name: {
            "dims": [[dim.name, dim.size] for dim in feature.dims],
            "dtype": feature.dtype,
            "role": feature.role,
            "vocabulary": feature.vocabulary and _describe_vocabulary(feature.vocabulary),
            **({"audio": _compared(feature.audio)} if feature.audio else {}),
        }
        for name, feature in features.items()
    }


def _compared(audio: FilterBank) -> dict[str, Any]:
    return {x.name: getattr(audio, x.name) for x in dataclasses.fields(audio) if x.compare}


def _describe_vocabulary(vocabulary: Vocabulary) -> dict[str, Any]:
    if type(vocabulary) not in VOCABULARIES.values():
        raise UserError(
            f"A run directory cannot hold a {type(vocabulary).__name__}, since opening one runs no "
            "user code. Use a built-in vocabulary, and prepare the text in generate_samples."
        )
    size, digest = vocabulary.vocab_size, vocabulary.fingerprint
    return {"kind": vocabulary.kind, "size": size, "sha256": digest}


def save(features: Features, directory: Path, prefix: str) -> dict[str, Any]:
    """Writes each vocabulary once, and returns the JSON that `load` takes."""
    schema, files = describe(features), {}
    for name, feature in features.items():
        schema[name]["kind"] = feature.kind
        schema[name] |= {"whitespace": list(feature.whitespace)} if feature.whitespace else {}
        schema[name] |= {key: value for key in _NOTES if (value := getattr(feature, key))}
        if feature.audio and feature.audio.channel is not None:
            schema[name]["audio"]["channel"] = feature.audio.channel
        if feature.arpa:
            schema[name]["arpa"] = f"{prefix}.{name}.arpa"
            storage.write_bytes(directory / schema[name]["arpa"], feature.arpa.encode())
        if vocabulary := feature.vocabulary:
            key = vocabulary.kind, vocabulary.fingerprint
            if key not in files:
                files[key] = f"{prefix}.{name}{vocabulary.suffix}"
                storage.write_bytes(directory / files[key], vocabulary.to_bytes())
            schema[name]["vocabulary"]["file"] = files[key]
    return schema


def vocabulary_files(schema: Mapping[str, Any]) -> set[str]:
    files = {entry["vocabulary"]["file"] for entry in schema.values() if entry["vocabulary"]}
    return files | {entry["arpa"] for entry in schema.values() if "arpa" in entry}


def load(schema: Mapping[str, Any], directory: Path) -> dict[str, Feature]:
    loaded: dict[str, Vocabulary] = {}
    features = {}
    for name, entry in schema.items():
        vocabulary = None
        if saved := entry["vocabulary"]:
            path = directory / Path(saved["file"]).name
            if path.name not in loaded:
                data = path.read_bytes()
                if hashlib.sha256(data).hexdigest() != saved["sha256"]:
                    raise UserError(f"{path} has changed since it was written. Restore it.")
                kind = choose("vocabulary", saved["kind"], VOCABULARIES)
                loaded[path.name] = kind.from_bytes(data)
            vocabulary = loaded[path.name]
        dims = tuple(Dim(*dim) for dim in entry["dims"])
        audio = FilterBank(**entry["audio"]) if "audio" in entry else None
        rest = entry["role"], audio, tuple(entry.get("whitespace", ())), entry.get("kind", "")
        notes = {key: entry[key] for key in _NOTES if key in entry}
        if "arpa" in entry:
            notes["arpa"] = (directory / Path(entry["arpa"]).name).read_text("utf-8")
        features[name] = Feature(dims, entry["dtype"], vocabulary, *rest, **notes)
    return features


def read_vocabulary(path: Path, unknown: str | None = None) -> Vocabulary:
    """Opens a vocabulary file from a data or run directory. Its name tells its kind.

    Any other name is a file of Tensor2Tensor, whose `.tokens` do not say which one is `unknown`.
    """
    if path.name == "bytes" and not path.exists():
        return vocabularies.ByteVocabulary()
    for kind in VOCABULARIES.values():
        if path.name.endswith(kind.suffix):
            try:
                return kind.from_bytes(path.read_bytes())
            except ValueError as error:
                raise UserError(f"{path} is not a vocabulary: {error}") from None
    if not re.search(r"subwords|tokens|vocab", path.name):
        suffixes = ", ".join([*(x.suffix for x in VOCABULARIES.values()), ".subwords", ".tokens"])
        raise UserError(f"The name of {path} must end in one of: {suffixes}.")
    return old_vocabularies.read(path, unknown)


def differences(before: Mapping[str, Any], after: Mapping[str, Any]) -> list[str]:
    """Says how two results of `describe` differ, in a line for each feature."""
    return [
        f"feature {name}: {_brief(before.get(name))} before, {_brief(after.get(name))} now"
        for name in sorted(before.keys() | after.keys())
        if before.get(name) != after.get(name)
    ]


def _brief(entry: Mapping[str, Any] | None) -> str:
    if entry is None:
        return "absent"
    if saved := entry["vocabulary"]:
        return f"a {saved['kind']} vocabulary of {saved['size']} (sha256 {saved['sha256'][:8]})"
    return f"{entry['role']} {entry['dtype']} {entry['dims']} {entry.get('audio', '')}".rstrip()
