"""The sizes that are timed, and the least work that each needs."""

from typing import NamedTuple

BEAM = 4
_BYTES = {"float32": 4, "bfloat16": 2, "int8": 1}


class Size(NamedTuple):
    layers: int
    hidden: int
    filter: int
    heads: int
    vocab: int
    batch: int
    length: int

    def __str__(self) -> str:
        return ", ".join(f"{name} {value}" for name, value in self._asdict().items())

    def _weights(self) -> tuple[int, int]:
        """Of the matrices that each input token meets, and each output token."""
        square, feed_forward = self.hidden**2, 2 * self.hidden * self.filter
        each = self.layers * (6 * square + feed_forward)
        return each, each + self.vocab * self.hidden

    def decoding_seconds(self, precision: str, operations: float, bandwidth: float) -> float:
        """The encoder, and each step, must both read its weights and multiply by them."""

        def least(weights: int, rows: int) -> float:
            return weights * max(2 * rows / operations, _BYTES[precision] / bandwidth)

        encoder, decoder = self._weights()
        steps = self.length * least(decoder, self.batch * BEAM)
        return least(encoder, self.batch * self.length) + steps


BASE = Size(6, 512, 2048, 8, 32768, 128, 16)
SMALL = Size(3, 256, 1024, 4, 8192, 128, 16)
TRAINING = {"small": SMALL, "base": BASE, "long": SMALL._replace(batch=8, length=256)}
