"""The keys and values that self-attention keeps while decoding."""

from typing import NamedTuple

import tensorflow as tf

from t2t.dims import BATCH, Dim
from t2t.layers.module import Module
from t2t.ops import fused
from t2t.state import Slot, State


class KeysValues(NamedTuple):
    """Each is [batch, time, kv_heads * head], or with `entries` a store of [entries, the same]."""

    keys: tf.Tensor
    values: tf.Tensor
    entries: tf.Tensor | None = None  # [batch, time]: the rows of the stores that a sequence has.

    def gathered(self) -> "KeysValues":
        if self.entries is None:
            return self
        return KeysValues(*(tf.gather(store, self.entries) for store in self[:2]))


class Cache(Module):
    """A key or value is written once and never moves. A search reorders only the entries."""

    def __init__(self, parent: Module, name: str, width: Dim) -> None:
        super().__init__(parent, name)
        self._stores = [
            self._declare(Slot(self._claim(part), (Dim("entries"), width), is_shared=True))
            for part in ("keys", "values")
        ]
        dims = BATCH, Dim("cache_time")
        self._entries = self._declare(Slot(self._claim("entries"), dims, dtype=tf.int32))

    def append(self, new: KeysValues, state: State) -> tuple[KeysValues, State]:
        """Returns all that it now holds, and the state."""
        if self._stores[0].path not in state.values:
            for slot, x in zip(self._stores, new, strict=False):
                state = state.write(slot, x)
            return new, state
        stores = [state.values[slot.path] for slot in self._stores]
        if (entries := state.values.get(self._entries.path)) is None:  # They are as they came.
            entries, stores = _numbered(stores[0], 0), [_flat(x) for x in stores]
        if library := fused.kernels(new.keys.dtype):
            whole = KeysValues(*library.t2t_cache_append(*stores, entries, *new[:2]))
        else:
            entries = tf.concat([entries, _numbered(new.keys, tf.shape(stores[0])[0])], 1)
            stores = [tf.concat([old, _flat(x)], 0) for old, x in zip(stores, new, strict=False)]
            whole = KeysValues(stores[0], stores[1], entries)
        for slot, x in zip([*self._stores, self._entries], whole, strict=True):
            state = state.write(slot, x)
        return whole, state


def _flat(x: tf.Tensor) -> tf.Tensor:
    return tf.reshape(x, [-1, x.shape[2]])


def _numbered(x: tf.Tensor, first: tf.Tensor | int) -> tf.Tensor:
    batch, time, _ = tf.unstack(tf.shape(x))
    return tf.reshape(first + tf.range(batch * time), [batch, time])
