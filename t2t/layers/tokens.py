"""The real positions of a padded batch, as the rows of one matrix."""

import tensorflow as tf

from t2t import dims
from t2t.dims import BATCH, Dim

_TIME = Dim("time")


class Tokens:
    """The positions of a batch as rows. Padding is left out, unless shapes must be static."""

    def __init__(self, x: tf.Tensor, mask: tf.Tensor, static_shapes: bool) -> None:
        self._mask = mask
        self._packing = None if static_shapes else dims.pack(*[(mask, (BATCH, _TIME))] * 2)[1]
        self.tensor = self.select(x)

    def select(self, x: tf.Tensor) -> tf.Tensor:
        """[batch, time, ...] to [rows, ...]."""
        named = x, (BATCH, _TIME, *(Dim("channels", size) for size in x.shape[2:]))
        if self._packing is None:
            return dims.merge(named, [BATCH, _TIME]).tensor
        return dims.pack(named, self._packing)[0].tensor

    def restore(self, rows: tf.Tensor) -> tf.Tensor:
        """[rows] to [batch, time], with zeros in the padding."""
        if self._packing is None:
            return tf.where(self._mask, tf.reshape(rows, tf.shape(self._mask)), 0.0)
        return dims.unpack((rows, [self._packing.dim]), self._packing).tensor
