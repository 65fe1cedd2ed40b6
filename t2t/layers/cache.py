"""The keys and values that self-attention keeps while decoding."""

import tensorflow as tf

from t2t.backend import primitives
from t2t.backend.arguments import KeysValues
from t2t.backend.plain import as_stores
from t2t.dims import BATCH, Dim
from t2t.layers.module import Module
from t2t.state import CACHED, STORED, Slot, State


class Cache(Module):
    """A key or value is written once and never moves. A search reorders only the entries."""

    def __init__(self, parent: Module, name: str, width: Dim) -> None:
        super().__init__(parent, name)
        self._slots = [
            self._declare(Slot(self._claim(part), (STORED, width), is_shared=True))
            for part in ("keys", "values")
        ]
        dims = BATCH, CACHED
        self._slots.append(self._declare(Slot(self._claim("entries"), dims, dtype=tf.int32)))

    def append(
        self, new: KeysValues, state: State, in_place: bool = False
    ) -> tuple[KeysValues, State]:
        """Returns all that it now holds, and the state. With `in_place` the old one is used up."""
        old, whole = KeysValues(*(state.values.get(slot.path) for slot in self._slots)), new
        if old.keys is not None:  # A sequence's first part is kept as it came, with no entries.
            whole = primitives.append(as_stores(old) if old.entries is None else old, new, in_place)
        for slot, x in zip(self._slots, whole, strict=True):
            state = state if x is None else state.write(slot, x)
        return whole, state
