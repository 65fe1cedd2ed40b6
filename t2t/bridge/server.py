"""A child process that serves losses or automata, asked a batch at a time, its answers checked."""

import contextlib
import math
import threading
from collections.abc import Iterator
from typing import Any

import numpy as np

from t2t.bridge.process import RASR_CONTROL, Child, ChildError, words_of
from t2t.errors import excerpt

_MOST_STATES = 2**22


class Server(contextlib.AbstractContextManager):
    """Its methods run inside a graph, which hides their errors. Leaving it raises those again."""

    def __init__(self, command: str, is_rasr: bool, timeout: float) -> None:
        words = [*words_of(command), *(RASR_CONTROL if is_rasr else ())]
        self._child = Child(words, timeout, "--server_timeout_secs")
        self._lock = threading.Lock()  # Replicas ask at the same time.
        self._failure: ChildError | None = None

    def __exit__(self, *exception: Any) -> None:
        self._child.__exit__(*exception)
        if self._failure:
            raise self._failure from None

    def losses(
        self, names: Any, labels: Any, label_counts: Any, scores: np.ndarray, frames: Any
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The loss of each row, its gradient by `scores`, and whether it was skipped."""
        losses, skipped = np.zeros(len(frames), np.float32), np.zeros(len(frames), bool)
        gradients = np.zeros_like(scores)
        with self._asking():
            for row in np.flatnonzero(frames):
                own = scores[row, : frames[row]]
                name, answer = self._ask("loss", names[row], labels[row, : label_counts[row]], own)
                loss, gradient = answer.get("loss"), answer.get("gradient")
                if isinstance(loss, float) and loss == math.inf:
                    skipped[row] = True
                elif not isinstance(loss, int | float) or not abs(loss) < 1e38:
                    self._child.fail(f"gave {name!r} the loss {excerpt(loss)}")
                elif not _is_array(gradient, own.shape, "f") or not np.isfinite(gradient).all():  # type: ignore[arg-type]
                    self._child.fail(
                        f"gave {name!r} a gradient that is not finite floats of {list(own.shape)}, "
                        f"but of {list(getattr(gradient, 'shape', ()))}: {excerpt(gradient)}"
                    )
                else:
                    losses[row], gradients[row, : len(own)] = loss, gradient
        return losses, gradients, skipped

    def automata(
        self, names: Any, labels: Any, label_counts: Any, classes: int, frames: Any
    ) -> list[np.ndarray]:
        """The fields of an `ops.Automaton`. A row with no frames gets the empty path."""
        found, no_scores = {}, np.zeros([0, classes], np.float32)
        with self._asking():
            for row in np.flatnonzero(frames):
                own = labels[row, : label_counts[row]]
                found[row] = self._checked(
                    *self._ask("automaton", names[row], own, no_scores), classes
                )
        counts, last = np.zeros([2, len(frames)], np.int64)
        for row, (states, columns) in found.items():
            counts[row], last[row] = len(columns[0]), states - 1
        padded = [np.zeros([len(frames), counts.max(initial=1)], kind) for kind in "qqqf"]
        for row, (_, columns) in found.items():
            for whole, column in zip(padded, columns, strict=True):
                whole[row, : len(column)] = column
        finals = np.where(np.arange(last.max(initial=0) + 1) == last[:, None], 0, -np.inf)
        return [*padded, counts, 0 * counts, finals.astype(np.float32)]

    def _checked(self, name: str, answer: dict[str, Any], classes: int) -> tuple[int, list[Any]]:
        states, weights = answer.get("states"), answer.get("weights")
        if not isinstance(states, int) or not 1 <= states <= _MOST_STATES:
            self._child.fail(f"gave {name!r} an automaton of {excerpt(states)} states")
        shape = (getattr(weights, "size", 0),)
        if not _is_array(weights, shape, "fiu") or not (weights < 1e38).all():  # type: ignore[operator, union-attr]
            self._child.fail(f"gave {name!r} the weights {excerpt(weights)}")
        limits = {"sources": states, "targets": states, "emissions": classes}
        for key, limit in limits.items():
            values: Any = answer.get(key)
            is_right = _is_array(values, shape, "iu" if shape[0] else "iuf")
            if not is_right or ((values < 0) | (values >= limit)).any():
                self._child.fail(
                    f"gave {name!r} {key} that are not {shape[0]} whole numbers from 0 to "
                    f"{limit - 1}: {excerpt(values)}"
                )
        return states, [*(answer[key] for key in limits), weights]

    def _ask(self, kind: str, name: Any, labels: Any, scores: Any) -> tuple[str, dict[str, Any]]:
        text = name.tobytes().rstrip(b"\0").decode(errors="replace")
        self._child.send(kind, name=text, labels=labels, log_posteriors=scores)
        return text, self._child.receive(kind)[1]

    @contextlib.contextmanager
    def _asking(self) -> Iterator[None]:
        with self._lock:
            if self._failure:
                raise self._failure
            try:
                yield
            except ChildError as error:
                self._failure = error
                raise


def started(
    command: str, is_rasr: bool, timeout: float
) -> contextlib.AbstractContextManager[Server | None]:
    return Server(command, is_rasr, timeout) if command else contextlib.nullcontext()


def _is_array(value: Any, shape: tuple[int, ...], kinds: str) -> bool:
    return isinstance(value, np.ndarray) and value.shape == shape and value.dtype.kind in kinds
