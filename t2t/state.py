"""Decoding state: what layers carry from one step to the next.

A layer declares a Slot with its dims. Zeros, loop shapes and the reordering of beams all follow
from those dims, so no layer knows about beams.
"""

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple

import tensorflow as tf

from t2t.dims import BATCH, Dim, axis_of
from t2t.errors import UserError

__all__ = ["Slot", "State"]

# The dims along which a cache grows: the rows of its stores, and the positions that point to them.
STORED, CACHED = Dim("entries"), Dim("cache_time")


@dataclasses.dataclass(frozen=True)
class Slot:
    """One tensor of the state. Any dynamic dim but the batch starts empty.

    Attributes:
        path: Its key in the state.
        dims: One for each axis.
        dtype: By default, that of the activations.
        is_shared: It has no batch dim, and is not reordered: other slots point into it.
    """

    path: str
    dims: tuple[Dim, ...]
    dtype: tf.DType | None = None
    is_shared: bool = False

    def __post_init__(self) -> None:
        if not self.is_shared:
            axis_of(self.dims, BATCH)

    @property
    def is_bounded(self) -> bool:
        """Whether only a cache's dims grow, for which a search can make room beforehand."""
        return all(dim.size is not None or dim in (BATCH, STORED, CACHED) for dim in self.dims)

    def zeros(self, rows: Any, dtype: tf.DType) -> tf.Tensor:
        shape = [rows if dim == BATCH else dim.size or 0 for dim in self.dims]
        return tf.zeros(shape, self.dtype or dtype)


class State(NamedTuple):
    """How many positions came before, and the value of each slot by path.

    `State.start()` begins a sequence: a slot that is absent counts as zeros.

    Attributes:
        position: A scalar.
        values: By path.
    """

    position: Any
    values: dict[str, tf.Tensor]

    @classmethod
    def start(cls) -> "State":
        return cls(0, {})

    def read(self, slot: Slot, like: tf.Tensor) -> tf.Tensor:
        """The slot's value. `like` gives the dtype and, by its first axis, the batch size.

        Args:
            slot: What `Module.slot` returned.
            like: Any activation.
        """
        if slot.path in self.values:
            return self.values[slot.path]
        return slot.zeros(tf.shape(like)[0], like.dtype)

    def write(self, slot: Slot, value: tf.Tensor) -> "State":
        return State(self.position, {**self.values, slot.path: value})

    def append(self, slot: Slot, value: tf.Tensor, along: Dim) -> tuple[tf.Tensor, "State"]:
        """Extends a slot along one of its dims. Returns all that it now holds, and the state.

        Args:
            slot: What `Module.slot` returned.
            value: Has the slot's dims.
            along: Its dynamic dim.
        """
        if slot.path in self.values:
            value = tf.concat([self.values[slot.path], value], axis_of(slot.dims, along))
        return value, self.write(slot, value)


@dataclasses.dataclass(frozen=True)
class StateLayout:
    """All the slots of a model, for a search to create and rearrange."""

    slots: Sequence[Slot]
    dtype: tf.DType

    def zeros(self, rows: tf.Tensor) -> State:
        return State(tf.constant(0), {s.path: s.zeros(rows, self.dtype) for s in self.slots})

    def with_room(self, state: State, positions: tf.Tensor, rows: tf.Tensor) -> State:
        """Gives empty caches their final size, for up to so many rows. -1 points nowhere."""
        if not all(slot.is_bounded for slot in self.slots):
            raise UserError("XLA cannot search with this model, since its state grows.")
        room, values = {STORED: positions * rows, CACHED: positions}, dict(state.values)
        for slot in (each for each in self.slots if room.keys() & each.dims):
            padding = [[0, room.get(dim, 0)] for dim in slot.dims]
            values[slot.path] = tf.pad(values[slot.path], padding) - int(CACHED in slot.dims)
        return State(state.position, values)

    def shapes(self) -> State:
        """The shapes that hold at every turn of a loop."""
        return State(
            tf.TensorShape([]),
            {slot.path: tf.TensorShape([dim.size for dim in slot.dims]) for slot in self.slots},
        )

    def take_rows(self, state: State, rows: tf.Tensor) -> State:
        values = {
            slot.path: tf.gather(state.values[slot.path], rows, axis=axis_of(slot.dims, BATCH))
            for slot in self.slots
            if not slot.is_shared
        }
        return State(state.position, state.values | values)
