"""Checkpoints: one `.npz` file each, which appears whole or not at all.

It holds `weights/<path>`, `slots/<path>/<name>` and `state`, which is JSON. Nothing is pickled,
and the zip format's checksums catch damage. One reader serves every use.

A moving average of the weights is under `average/<path>`. Under LoRA it holds only the weights that
train. The rest are in one more such file of the run.
"""

import contextlib
import copy
import functools
import json
import logging
import os
import re
import zipfile
import zlib
from collections.abc import Container, Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np

from t2t import storage
from t2t._version import RELEASE
from t2t.data_generators import schema
from t2t.dims.layouts import layout_of
from t2t.distribute.placement import Parameter
from t2t.errors import UserError
from t2t.layers.module import Lora
from t2t.models import declarations
from t2t.models.model import Model

_log = logging.getLogger(__name__)

FORMAT_VERSION = 1
WEIGHTS, SLOTS, AVERAGE = "weights/", "slots/", "average/"
FROZEN = "frozen.npz"
_PIECE = 2**20
DESCRIPTION = "model", "hparams", "effects", "release", "features", "layouts"


def describe_model(name: str, model: Model) -> dict[str, Any]:
    """The part of a checkpoint's state that says what its weights mean."""
    features = schema.describe(model.features)
    layouts = {path: [*map(layout_of, each.dims)] for path, each in model.parameters.items()}
    fused = {path: x for path, x in layouts.items() if not all(isinstance(n, int) for n in x)}
    hparams = model.hparams.values(), declarations.own_effects(model.hparams)
    return dict(zip(DESCRIPTION, (name, *hparams, RELEASE, features, fused), strict=True))


class Checkpoint:
    """An open checkpoint. It stays readable even if a trainer deletes the file meanwhile.

    It gives the weights of a model with no LoRA: any adapters are merged into their matrices.
    """

    _merges, _averages, _is_verified = True, False, False

    def __init__(self, path: Path) -> None:
        self.path = path
        with self._reading():
            self._archive = zipfile.ZipFile(path)
            state = json.loads(self._archive.read("state"))
        self.state = storage.versioned(state, path, FORMAT_VERSION, ("step", "model", "hparams"))
        self.step: int = self.state["step"]

    @contextlib.contextmanager
    def _reading(self) -> Iterator[None]:
        try:
            yield
        except (FileNotFoundError, PermissionError, MemoryError):
            raise
        except Exception as error:  # One changed bit makes zipfile or NumPy raise nearly anything.
            raise UserError(f"{self.path} is damaged, or is not a checkpoint: {error}.") from None

    def verify(self) -> "Checkpoint":
        """Checks every array against its checksum."""
        if self._is_verified:
            return self

        def check(name: str) -> None:
            with self._archive.open(name) as member:
                while member.read(_PIECE):
                    pass

        with self._reading(), ThreadPoolExecutor(min(os.cpu_count() or 1, 8)) as threads:
            list(threads.map(check, self._archive.namelist()))
        self._is_verified = True
        return self

    @property
    def identity(self) -> str:
        """The same for all copies of the file."""
        checksums = [member.CRC for member in self._archive.infolist()]
        return f"step {self.step}, checksum {zlib.crc32(repr(checksums).encode()):08x}"

    @functools.cached_property
    def _frozen(self) -> "Checkpoint | None":
        if "frozen" not in self.state:
            return None
        path = self.path.absolute().parent.parent / FROZEN
        if not path.is_file() or (found := Checkpoint(path)).identity != self.state["frozen"]:
            raise UserError(
                f"{self.path} holds only what LoRA trained, and needs its run's {path}."
            )
        return found

    def unmerged(self) -> "Checkpoint":
        """The same with its adapters, to go on training them."""
        other = copy.copy(self)
        other._merges = False
        return other

    @property
    def has_average(self) -> bool:
        return "average_since" in self.state

    def averaged(self) -> "Checkpoint":
        """The same with any moving average in place of the weights."""
        other = copy.copy(self)
        other._averages = self.has_average
        return other

    def paths(self, group: str = WEIGHTS) -> list[str]:
        names = self._archive.namelist()
        own = [name[len(group) : -len(".npy")] for name in names if name.startswith(group)]
        if group != WEIGHTS or not self._frozen:
            return own
        return self._frozen.paths() + [
            x for x in own if not (self._merges and x.endswith(Lora.PARTS))
        ]

    def read(self, path: str, group: str = WEIGHTS) -> np.ndarray:
        own = self._archive.NameToInfo
        if group != WEIGHTS or not self._frozen or f"{group}{path}.npy" in own:
            return self._read(path, group)
        value, (down, up) = (
            self._frozen.read(path),
            (path.removesuffix("kernel") + x for x in Lora.PARTS),
        )
        if self._merges and f"{group}{down}.npy" in own:
            gain = np.float32(self.state["lora_gain"])
            value += gain * self._read(down, group) @ self._read(up, group)
        return value

    def _read(self, path: str, group: str) -> np.ndarray:
        is_averaged = group == WEIGHTS and f"{AVERAGE}{path}.npy" in self._archive.NameToInfo
        group = AVERAGE if self._averages and is_averaged else group
        with self._reading(), self._archive.open(f"{group}{path}.npy") as member:
            array = np.lib.format.read_array(member, allow_pickle=False)
            if member.read(1):  # The checksum is tested only at the member's end.
                raise ValueError(f"{path} is longer than its shape")
            return array

    def restore(self, parameters: Mapping[str, Parameter], group: str = WEIGHTS) -> None:
        """Sets every variable. The checkpoint must hold exactly these, in the same shapes."""
        saved = set(self.paths(group))
        if "release" not in self.state and "head/table" in self.paths():
            # Release 1 gave an encoder's untied classes a second table, which nothing read.
            saved -= {x for x in saved - set(parameters) if x.startswith("embedding/table")}
        if saved != set(parameters):
            sides = (
                ("it lacks", parameters.keys() - saved),
                ("it also has", saved - set(parameters)),
            )
            found = "; ".join(f"{side} {some(sorted(paths))}" for side, paths in sides if paths)
            raise UserError(f"The {group[:-1]} in {self.path} do not fit: {found}.")
        for path, parameter in parameters.items():
            if (shape := self._shape(path, group)) != parameter.shape:
                raise UserError(
                    f"{path} has shape {shape} in {self.path}, but {parameter.shape} in the model."
                )
            parameter.write_later(functools.partial(self.read, path, group))

    def _shape(self, path: str, group: str) -> tuple[int, ...]:
        if self._frozen and f"{group}{path}.npy" not in self._archive.NameToInfo:
            return self._frozen._shape(path, group)
        with self._reading(), self._archive.open(f"{group}{path}.npy") as member:
            np.lib.format.read_magic(member)
            shape, _, dtype = np.lib.format.read_array_header_1_0(member)
        # Any other kind of array is read now, so that a refusal of it does not come later.
        return shape if dtype == np.float32 else self._read(path, group).shape

    def differences(self, description: Mapping[str, Any]) -> list[str]:
        """Why these weights would not mean the same in a model that `describe_model` described."""
        found = schema.differences(self.state["features"], description["features"])
        if self.state["model"] != description["model"]:
            found.append(f"model: {self.state['model']} before, {description['model']} now")
        return [*found, *self.changed_hparams(description, "weights", "size").values()]

    @property
    def hparams(self) -> dict[str, Any]:
        return declarations.saved_values(self.state["hparams"], self.state)

    def changed_hparams(self, description: Mapping[str, Any], *effects: str) -> dict[str, str]:
        """A line for each that has one of these effects, or any if none is given."""
        before, now = self.hparams, description["hparams"]
        own = self.state.get("effects", {}) | description.get("effects", {})
        return {
            name: f"{name}: {before[name]} before, {now[name]} now"
            for name in sorted(before.keys() & now.keys())
            if before[name] != now[name]
            and (not effects or declarations.effect_of(name, own) in effects)
        }


def some(paths: list[str]) -> str:
    return ", ".join(paths[:3]) + (f" and {len(paths) - 3} more" if len(paths) > 3 else "")


class Checkpoints:
    """The checkpoints of a run directory."""

    def __init__(self, run_dir: Path) -> None:
        self.run_dir = run_dir
        self.folder = run_dir / "checkpoints"

    def path(self, step: int) -> Path:
        return self.folder / f"model.ckpt-{step}.npz"

    def steps(self) -> list[int]:
        matches = (re.fullmatch(r"model\.ckpt-(\d+)\.npz", p.name) for p in self.folder.glob("*"))
        return sorted(int(match[1]) for match in matches if match)

    def newest(self) -> Checkpoint:
        """The last whole checkpoint. One that a copy or a disk has damaged is passed over."""
        failure = UserError(f"{self.run_dir} has no checkpoint yet.")
        for step in reversed(self.steps()):
            try:
                return Checkpoint(self.path(step)).verify()
            except storage.NewerFormatError:
                raise
            except UserError as error:
                _log.warning("%s", error)
                failure = UserError(f"{self.run_dir} has no whole checkpoint.")
        raise failure

    def find(self, which: str | int | os.PathLike[str]) -> Checkpoint:
        """Opens a file, a step number, "best" or "newest"."""
        if (which := str(which)) == "newest":
            return self.newest()
        if which == "best":
            if (best := self.newest().state.get("best_step")) is None:
                raise UserError(f"{self.run_dir} was never evaluated, so no checkpoint is best.")
            which = str(best)
        if Path(which).parent.resolve() == self.run_dir.resolve() and not Path(which).is_file():
            which = Path(which).name  # Such as run/model.ckpt-3000.
        for name in which, f"{which}.npz":
            for path in Path(name), self.folder / name, self.folder / f"model.ckpt-{name}":
                if path.is_file():
                    return Checkpoint(path)
        steps = ", ".join(map(str, self.steps()[-20:])) or "none"
        raise UserError(f"There is no checkpoint {which}. The steps in {self.run_dir}: {steps}.")

    def save(
        self,
        state: Mapping[str, Any],
        arrays: Iterable[tuple[str, np.ndarray]],
        path: Path | None = None,
    ) -> Path:
        """Writes one array at a time, and refuses to save one that is not finite."""
        self.folder.mkdir(parents=True, exist_ok=True)
        path = path or self.path(state["step"])
        with storage.replacing(path) as file, zipfile.ZipFile(file, "w") as archive:
            text = json.dumps({"format_version": FORMAT_VERSION, **state})
            archive.writestr(zipfile.ZipInfo("state"), text)
            for name, array in arrays:
                if not np.isfinite(array).all():
                    raise NotFiniteError(name)
                with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                    np.lib.format.write_array(member, np.asarray(array), allow_pickle=False)
        return path

    def prune(self, last_step: int, keep: int, best_steps: Container[int | None]) -> None:
        """Keeps the `keep` newest up to `last_step`, and the best. Clears away killed saves."""
        for step in [step for step in self.steps() if step <= last_step][:-keep]:
            if step not in best_steps:
                self.path(step).unlink()
        for partial in self.folder.glob(f".*{storage.PARTIAL_SUFFIX}"):
            partial.unlink()


class NotFiniteError(UserError):
    """Its message is the name of the array."""


def arrays_of(parameters: Mapping[str, Parameter], group: str) -> Iterator[tuple[str, np.ndarray]]:
    return ((group + path, each.read()) for path, each in parameters.items())
