"""A problem's generated data, as its manifest describes it. Reading it needs no Problem."""

import copy
import dataclasses
import functools
import hashlib
import json
from pathlib import Path
from typing import Any

from t2t import storage
from t2t.data_generators import schema
from t2t.data_generators.problem import SPLIT_NAMES
from t2t.data_generators.writing import swap
from t2t.dims import Dim
from t2t.errors import UserError, choose
from t2t.features import SCORED, SEGMENTS, Feature

FORMAT_VERSION = 1

_KEYS = ("features", "splits", "metrics", "bleu_tokenize", "options", "given_options", "sources")
_MANIFEST = ".manifest.json"
IS_NOISE = {"none": False, "span_corruption": True, "masked_tokens": True}
SWAPPED = {"inputs": "targets", "targets": "inputs"}


def manifest_path(data_dir: Path, problem: str) -> Path:
    return data_dir / f"{problem}{_MANIFEST}"


def has_data(data_dir: Path, problem: str) -> bool:
    path = manifest_path(data_dir, problem)
    return path.exists() or swap.is_under_way(path, problem)


def problems_in(data_dir: Path) -> list[str]:
    return sorted(x.name.removesuffix(_MANIFEST) for x in data_dir.glob(f"[!.]*{_MANIFEST}"))


def is_adopted(data_dir: Path, problem: str) -> bool:
    """Whether another tool wrote its shards, so that no Problem of ours says what is in them."""
    try:
        return bool(Corpus(data_dir, problem).manifest.get("adopted"))
    except UserError:
        return False


def same_data(first: dict[str, Any], second: dict[str, Any]) -> bool:
    """Whether two manifests describe the same shards and vocabularies."""
    return all(first.get(key) == second.get(key) for key in ("features", "splits"))


def _stamp(path: Path) -> tuple[int, int] | None:
    try:
        status = path.stat()
    except FileNotFoundError:
        return None
    return status.st_ino, status.st_ctime_ns


class Corpus:
    """With `reverse`, the stored inputs serve as targets and the stored targets as inputs.

    Attributes:
        part: If set, it stands for only this part of a mixture.
        noise: If set, this kind of noise makes inputs and targets of each stored text.
    """

    part = noise = ""

    def __init__(self, data_dir: Path, problem: str, reverse: bool = False) -> None:
        self.data_dir, self.problem, self.reverse = data_dir, problem, reverse
        self.remedy = f"Run t2t-datagen --problem={problem} --data_dir={data_dir}"
        path = manifest_path(data_dir, problem)
        if swap.is_under_way(path, problem):
            swap.finish(path, problem)
        if not path.is_file():
            state, hint = "no data", ""
            if any(data_dir.glob(f"{problem}-*-of-*")):
                state = "shards but no manifest, so their generation did not finish,"
                hint = " If Tensor2Tensor wrote them, add --adopt to that command."
            raise UserError(
                f"{data_dir} has {state} for {problem}. Give the trainer --generate_data, or: "
                f"{self.remedy}.{hint}"
            )
        self._stamp = _stamp(path)
        self.manifest = storage.versioned(storage.read_json(path), path, FORMAT_VERSION, _KEYS)
        self.remedy += " --adopt" if self.manifest.get("adopted") else ""

    def check_unchanged(self) -> None:
        """Refuses data that was replaced since this was opened. It is cheap enough for each batch.

        Generation removes the manifest before it touches a shard, so whatever was read before a
        check that passes is from the old data.
        """
        path = manifest_path(self.data_dir, self.problem)
        if (stamp := _stamp(path)) == self._stamp:
            return
        if stamp is None or not same_data(self.manifest, storage.read_json(path)):
            raise UserError(
                f"The data of {self.problem} in {self.data_dir} was replaced while in use. Give "
                "each version of it its own --data_dir."
            )
        self._stamp = stamp

    @functools.cached_property
    def stored_features(self) -> dict[str, Feature]:
        return schema.load(self.manifest["features"], self.data_dir)

    def parts(self) -> dict[str, "Corpus"]:
        """Those of a mixture, in order."""
        return {name: self._with(part=name) for name in self.manifest.get("parts", ())}

    def under(self, noise: str) -> "Corpus":
        """It takes the value of that hparam."""
        if choose("noise", noise, IS_NOISE) and self.stored_features.keys() - {"targets", SEGMENTS}:
            raise UserError(
                f"noise is for plain text, as in text2self_files, unlike {self.problem}."
            )
        return self._with(noise=noise) if IS_NOISE[noise] else self

    def _with(self, **values: str) -> "Corpus":
        other = copy.copy(self)
        vars(other).update(values, stored_features=self.stored_features)
        vars(other).pop("features", None)
        return other

    @property
    def _own(self) -> dict[str, Any]:
        return self.manifest["parts"][self.part] if self.part else self.manifest

    @functools.cached_property
    def features(self) -> dict[str, Feature]:
        stored = self.stored_features
        if self.noise:
            targets = stored["targets"]
            inputs = dataclasses.replace(targets, dims=(Dim("inputs_time"),), role="input")
            scored = {SCORED: Feature(targets.dims)} if self.noise == "masked_tokens" else {}
            return {"inputs": inputs, "targets": targets} | scored
        if not self.reverse:
            return stored
        sides = [stored.get(name) for name in SWAPPED]
        if not all(side and side.is_sequence and not side.is_frames for side in sides):
            raise UserError(
                f"_rev needs sequences of ids as inputs and targets, unlike {self.problem}."
            )
        if SCORED in stored:
            raise UserError(f"_rev cannot make texts of the tags of {self.problem}.")
        if stored["inputs"].prefix or any(stored["inputs"].parts.values()):
            raise UserError("_rev would have the model write the input_prefix. Leave one out.")
        return {
            name: dataclasses.replace(stored[self.stored_name(name)], role=feature.role)
            for name, feature in stored.items()
        }

    @property
    def bleu_tokenize(self) -> str:
        """Format 1 may say 13a where nobody chose it."""
        is_chosen = self.part or "tokenize" in self.manifest["given_options"]
        return name if (name := self._own["bleu_tokenize"]) != "13a" or is_chosen else "auto"

    def stored_name(self, feature: str) -> str:
        return SWAPPED.get(feature, feature) if self.reverse else feature

    def split(self, split: str) -> dict[str, Any]:
        """The manifest's entry for a split. One that the problem lacks has no examples."""
        return self._own["splits"].get(split, {"examples": 0, "shards": [], "lengths": []})

    def shards(self, split: str) -> list[tuple[Path, int]]:
        """Each shard that is not empty, with its number of examples."""
        entries = [each for each in self.split(split)["shards"] if each["examples"]]
        return [(self.data_dir / Path(each["file"]).name, each["examples"]) for each in entries]

    def length_counts(self, split: str) -> list[tuple[dict[str, int], int]]:
        """Each combination of sequence lengths, with the number of examples that have it."""
        names = [self.stored_name(n) for n, f in self.stored_features.items() if f.is_sequence]
        rows = self.split(split)["lengths"]
        if self.noise:  # It makes nothing longer than the text.
            return [(dict.fromkeys(self.features, row[0]), row[-1]) for row in rows]
        return [(dict(zip(names, row[:-1], strict=True)), row[-1]) for row in rows]

    def fingerprint(self, split: str) -> str:
        """Changes when the examples of a split, or their order, do."""
        hashes = [shard["sha256"] for shard in self.split(split)["shards"]]
        return hashlib.sha256(json.dumps([hashes, self.reverse]).encode()).hexdigest()

    def check_shards(self, by_hash: bool = False) -> None:
        """Refuses shards that are missing or of another size, or with `by_hash`, of other bytes."""
        for split in self.manifest["splits"].values():
            for shard in split["shards"]:
                path = self.data_dir / Path(shard["file"]).name
                whole = path.is_file() and path.stat().st_size == shard["bytes"]
                if not whole or (by_hash and storage.sha256(path) != shard["sha256"]):
                    raise UserError(f"The shard {path} is missing or damaged. {self.remedy}.")

    def summary(self) -> list[str]:
        """A line for each feature and each split."""
        lines = []
        for name, feature in self.features.items():
            dims = ", ".join(f"{d.name}={d.size}" if d.size else d.name for d in feature.dims)
            line = f"{name}: {feature.role}, {feature.dtype} [{dims}]"
            if vocabulary := feature.vocabulary:
                line += f", {vocabulary.kind} vocabulary of {vocabulary.vocab_size:,}"
            lines.append(line)
        for split, entry in self.manifest["splits"].items():
            parts = [f"{entry['examples']:,} examples in {len(entry['shards'])} shard(s)"]
            for name, count in entry["tokens"].items():
                unknown = entry["unknown_tokens"].get(name)
                note = f" ({unknown:,} unknown)" if unknown else ""
                unit = "tokens" if self.stored_features[name].vocabulary else "frames"
                parts.append(f"{count:,} {self.stored_name(name)} {unit}{note}")
            parts += [
                f"{n:,} skipped as {k.replace('_', ' ')}" for k, n in entry["skipped"].items()
            ]
            if shared := self.manifest.get("also_in_train", {}).get(split):
                parts.append(f"{shared:,} with an input that is also in train")
            lines.append(f"{SPLIT_NAMES[split]}: {', '.join(parts)}")
        for name, part in self.parts().items():
            counts = (f"{part.split(x)['examples']:,} {word}" for x, word in SPLIT_NAMES.items())
            lines.append(f"part {name}: {', '.join(counts)} examples")
        return lines
