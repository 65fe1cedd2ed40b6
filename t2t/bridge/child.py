"""The child's end of the bridge, for a program in Python. It imports no TensorFlow."""

import math
import os
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np

from t2t.bridge import messages
from t2t.errors import UserError


class Request(NamedTuple):
    """One utterance.

    Attributes:
        name: Its name in the data.
        labels: The ids of its transcript, with no end of sentence. It may have none.
        log_posteriors: float32 [frames, classes]. A request for an automaton has 0 rows.
    """

    name: str
    labels: np.ndarray
    log_posteriors: np.ndarray


class Edges(NamedTuple):
    """An automaton that starts in state 0, and ends in state `states - 1`.

    Attributes:
        states: Their number.
        sources: The state that each edge leaves.
        targets: The state that it enters.
        emissions: The class that it scores.
        weights: Log-probabilities.
    """

    states: int
    sources: Any
    targets: Any
    emissions: Any
    weights: Any


class Parent:
    def __init__(self, config: str | None = None) -> None:
        pipes = messages.parse_config(config or os.environ.get(messages.VARIABLE, ""))
        if not {"c2p_fd", "p2c_fd"} <= pipes.keys():
            raise UserError("This program has no pipes to t2t. A t2t command must start it.")
        self._outgoing = os.fdopen(int(pipes["c2p_fd"]), "wb")
        self._incoming = os.fdopen(int(pipes["p2c_fd"]), "rb")

    def send(self, kind: str, fields: Mapping[str, Any]) -> None:
        self._outgoing.write(messages.encode(kind, fields))
        self._outgoing.flush()

    def serve(self, loss: Callable | None, automaton: Callable | None) -> None:
        while self._incoming.peek(1):
            kind, fields = messages.decode(self._read)
            if (function := {"loss": loss, "automaton": automaton}.get(kind)) is None:
                raise UserError(f"t2t asks for a {kind}, which this program does not serve.")
            answer = function(Request(**fields))
            if kind == "loss":
                value, gradient = (math.inf, []) if answer is None else answer
                self.send(kind, {"loss": float(value), "gradient": np.asarray(gradient, "f")})
            else:
                states, *columns = answer
                arrays = zip(Edges._fields[1:], map(np.asarray, columns), strict=True)
                self.send(kind, {"states": int(states), **dict(arrays)})

    def _read(self, count: int) -> bytes:
        if len(data := self._incoming.read(count)) < count:
            raise EOFError("t2t has gone.")
        return data


def feed(samples: Iterable[Mapping[str, Any]]) -> None:
    """Sends samples to the `t2t-datagen` that started this program. Values may be NumPy arrays.

    Args:
        samples: A dict for each example.
    """
    parent = Parent()
    for sample in samples:
        parent.send("sample", sample)
    parent.send("end", {})


def serve(
    *,
    loss: Callable[[Request], tuple[float, np.ndarray] | None] | None = None,
    automaton: Callable[[Request], Edges] | None = None,
) -> None:
    """Answers the `t2t-trainer` that started this program, until that ends.

    `loss` returns an utterance's loss and its gradient by the log posteriors, or None to have the
    utterance skipped and counted.

    Args:
        loss: Takes a `Request`, for `served=loss`.
        automaton: Takes a `Request` and returns `Edges`, for `served=automaton`.
    """
    Parent().serve(loss, automaton)
