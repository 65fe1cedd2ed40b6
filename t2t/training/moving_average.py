"""An exponential moving average of the weights that train."""

import contextlib
from collections.abc import Iterator, Mapping

import tensorflow as tf

from t2t.distribute.placement import Parameter, Placement
from t2t.training.checkpoints import AVERAGE, Checkpoint


class MovingAverage:
    """The weights of n updates ago count `decay ** n` times the newest, and none before `since`.

    So it is a true mean from the first update on, with no bias toward where training began.
    """

    def __init__(
        self, weights: Mapping[str, Parameter], decay: float, placement: Placement
    ) -> None:
        self._weights, self._decay, self.since = weights, decay, 0
        self.values = {k: placement.zeros(f"{k}/average", x.dims) for k, x in weights.items()}
        self._move = placement.compile(self._traced, [tf.TensorSpec([], tf.float32)], xla=False)

    def _traced(self, share: tf.Tensor) -> tf.Tensor:
        for path, weight in self._weights.items():
            average = self.values[path].variable
            average.assign_add(share * (weight.variable - average), read_value=False)
        return share

    def restore(self, checkpoint: Checkpoint) -> None:
        """If that has no average, a new one starts there."""
        self.since = checkpoint.step
        if checkpoint.has_average:
            checkpoint.restore(self.values, AVERAGE)
            self.since = checkpoint.state["average_since"]

    def update(self, step: int) -> None:
        self._move((1 - self._decay) / (1 - self._decay ** (step - self.since)))

    @contextlib.contextmanager
    def in_place(self, step: int) -> Iterator[None]:
        """Puts it in the model for a while."""
        own = {path: x.read() for path, x in self._weights.items()} if step > self.since else {}
        try:
            for path in own:
                self._weights[path].write(self.values[path].read())
            yield
        finally:
            for path, value in own.items():
                self._weights[path].write(value)
