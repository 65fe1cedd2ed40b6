"""Which named dims are split over which axes of a mesh of devices."""

import dataclasses
import math
import re
from collections.abc import Iterable, Mapping, Sequence

from t2t.dims import Dim
from t2t.errors import UserError, excerpt, unknown_name
from t2t.hparams import OLD_NAMES

# The usual layout names these axes, and a mesh may leave either out.
_OPTIONAL_AXES = ("batch", "model")
_MOST_DEVICES = 2**16


@dataclasses.dataclass(frozen=True)
class Layout:
    """The size of each axis of the mesh, and the axis of each dim that is split."""

    sizes: Mapping[str, int]
    rules: Mapping[str, str]

    @classmethod
    def parse(cls, mesh_shape: str, layout: str) -> "Layout":
        sizes = _pairs("mesh_shape", mesh_shape, "[1-9][0-9]{0,5}", "batch:2;model:2")
        rules = _pairs("layout", layout, r"\w+", "batch:batch;heads:model")
        for axis in rules.values():
            if axis not in (*sizes, *_OPTIONAL_AXES):
                raise unknown_name("mesh axis in layout", axis, sizes)
        result = cls({axis: int(size) for axis, size in sizes.items()}, rules)
        if result.devices > _MOST_DEVICES:
            raise UserError(f"A mesh has at most {_MOST_DEVICES:,} devices, unlike {mesh_shape}.")
        if idle := [a for a, size in result.sizes.items() if size > 1 and a not in rules.values()]:
            raise UserError(
                f"layout puts no dim on the mesh axis {idle[0]}, so its devices would all do the "
                f"same work. Add a rule such as batch:{idle[0]} or heads:{idle[0]}."
            )
        return result

    @property
    def devices(self) -> int:
        return math.prod(self.sizes.values())

    def parts(self, axis: str | None) -> int:
        return self.sizes.get(axis or "", 1)

    def axes(self, dims: Sequence[Dim]) -> list[str | None]:
        """The axis of each dim, or None.

        A merged dim is split by its outermost factor. Where two dims of a tensor ask for one
        axis, the rule that comes first in the layout gets it.
        """
        names = [rule_name(dim) for dim in dims]
        found: list[str | None] = [None] * len(dims)
        for name, axis in self.rules.items():
            if name in names and axis not in found and self.parts(axis) > 1:
                found[names.index(name)] = axis
        return found

    def stored_shape(self, path: str, dims: Sequence[Dim], pads: bool) -> tuple[int, ...]:
        """The whole variable's shape. With `pads`, a vocabulary grows until it divides."""
        shape = []
        for dim, axis in zip(dims, self.axes(dims), strict=True):
            size, parts = dim.size or 0, self.parts(axis)
            if pads and rule_name(dim) == "vocab":
                size += -size % parts
            elif (outer := dim.outermost.size or 0) % parts:
                raise UserError(
                    f"layout splits {rule_name(dim)} over the {parts} devices of the axis {axis}, "
                    f"but in {path} its size is {outer}. Make that a multiple of {parts}."
                )
            shape.append(size)
        return tuple(shape)

    def check_names(self, dims: Iterable[Dim]) -> None:
        known = {"batch", *(name for name in map(rule_name, dims) if name.isidentifier())}
        for name in self.rules.keys() - known:
            raise unknown_name("dim in layout", name, known, "--dry_run lists the model's dims.")


def rule_name(dim: Dim) -> str:
    """What a layout calls a dim. All vocabularies are `vocab`."""
    name = dim.outermost.name
    return "vocab" if name.endswith("_vocab") else name


def _pairs(hparam: str, text: str, value: str, example: str) -> dict[str, str]:
    pairs: dict[str, str] = {}
    for part in filter(str.strip, re.split("[;,]", text)):
        match = re.fullmatch(rf"\s*([A-Za-z]\w*)\s*:\s*({value})\s*", part, re.ASCII)
        if not match:
            raise UserError(f"{hparam} must be like {example}, but has {excerpt(part)}.")
        name = OLD_NAMES.get(match[1], match[1]) if hparam == "layout" else match[1]
        if name in pairs:
            raise UserError(f"{hparam} names {name} twice.")
        pairs[name] = match[2]
    return pairs
