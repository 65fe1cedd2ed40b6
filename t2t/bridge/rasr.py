"""The module that RASR's embedded Python imports, as our child. RASR fixes the names in it."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from t2t.bridge.child import Edges, Parent, Request

_parents: list[Parent] = []


def init(config: str, name: str | None = None, **others: Any) -> "_Control | None":
    """RASR's trainer calls this before its first segment, and so does each part of its control."""
    if not _parents:
        _parents.append(Parent(config))
    return _Control() if name else None


def getSegmentList(corpusName: str, segmentList: list[str], **others: Any) -> list[str]:
    return segmentList


def feedInputAndTarget(
    features: np.ndarray,
    weights: np.ndarray | None = None,
    segmentName: str | None = None,
    orthography: str | None = None,
    alignment: np.ndarray | None = None,
    speaker_name: str | None = None,
    speaker_gender: str | None = None,
    **others: Any,
) -> None:
    """`features` are [feature, time]."""
    sample = {"inputs": np.asarray(features, np.float32).T, "name": _text(segmentName or "")}
    if orthography is not None:
        sample["targets"] = " ".join(_text(orthography).split())
    if alignment is not None:
        sample["alignment"] = np.asarray(alignment, np.int64)
        if weights is not None:
            sample["alignment_weights"] = np.asarray(weights, np.float32)
    _parents[0].send("sample", sample)


def feedInput(features: np.ndarray, weights: Any = None, segmentName: str | None = None) -> None:
    feedInputAndTarget(features, weights, segmentName)


def feedInputAndTargetAlignment(
    features: np.ndarray, targetAlignment: Any, weights: Any = None, segmentName: str | None = None
) -> None:
    feedInputAndTarget(features, weights, segmentName, alignment=targetAlignment)


def feedInputAndTargetSegmentOrth(
    features: np.ndarray, targetSegmentOrth: str, weights: Any = None, segmentName: Any = None
) -> None:
    feedInputAndTarget(features, weights, segmentName, orthography=targetSegmentOrth)


def exit() -> None:
    for parent in _parents:
        parent.send("end", {})


def _text(value: str | bytes) -> Any:
    return value.decode() if isinstance(value, bytes) else value


class _Control:
    def run_control_loop(self, callback: Callable[..., Any], **others: Any) -> None:
        def loss(request: Request) -> tuple[float, np.ndarray] | None:
            name, _, scores = request
            value, signal = callback("get_loss_and_error_signal", name, len(scores), scores)
            return None if value is None or value == math.inf else (value, signal)

        def automaton(request: Request) -> Edges:
            action = "export_allophone_state_fsa_by_segment_name"
            states, count, edges, costs = callback(action, request.name)
            sources, targets, emissions = np.asarray(edges, np.int64).reshape(3, count)
            return Edges(states, sources, targets, emissions, -np.asarray(costs, np.float32))

        _parents[0].serve(loss, automaton)

    def exit(self, **others: Any) -> None:
        """The pipes close with the process."""
