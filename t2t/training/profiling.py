"""`--profile`: a trace of a few steps, and the ops that took the most time."""

import collections
import contextlib
import logging
import re
from pathlib import Path
from typing import Self

import tensorflow as tf
from tensorflow.tsl.profiler.protobuf import xplane_pb2

from t2t.models.model import Model
from t2t.ops import fused
from t2t.training.hooks import Hook

_log = logging.getLogger(__name__)

# The first steps also set the graph up, and fill the allocator.
_SKIPPED, _TRACED, _SHOWN = 2, 20, 15
_OP_EVENT = re.compile(r"[^\s:]+:([A-Z_]\w*)")  # The name of a node, and its type.
_CONTAINERS = {"While", "StatelessWhile", "If", "StatelessIf", "StatefulPartitionedCall"}


class Profiler(Hook):
    """Use it as a context manager around training."""

    def __init__(self, run_dir: Path) -> None:
        self._run_dir, self._steps = run_dir, 0
        self._stack = contextlib.ExitStack()

    def __enter__(self) -> Self:
        return self

    def after_step(self, step: int, model: Model) -> None:
        self._steps += 1
        if self._steps == _SKIPPED - 1:
            self._stack.enter_context(fused.traceable())
        elif self._steps == _SKIPPED:
            tf.profiler.experimental.start(str(self._run_dir))
            self._stack.callback(self._finish)
        elif self._steps == _SKIPPED + _TRACED:
            self._stack.close()

    def __exit__(self, *failure: object) -> None:
        self._stack.close()
        if self._steps <= _SKIPPED and not any(failure):
            _log.warning("--profile needs more than %d steps, and had %d.", _SKIPPED, self._steps)

    def _finish(self) -> None:
        tf.profiler.experimental.stop()
        if steps := self._steps - _SKIPPED:
            trace = max(self._run_dir.glob("plugins/profile/*/*.xplane.pb"))
            print("\n".join(costliest_ops(trace, steps)), flush=True)
            _log.info("The trace of %d step(s) is %s", steps, trace)


def costliest_ops(trace: Path, steps: int) -> list[str]:
    """The lines of a table. With a GPU, its kernels stand in for the ops."""
    planes = xplane_pb2.XSpace.FromString(trace.read_bytes()).planes
    devices = [each for each in planes if each.name.startswith("/device:") and each.lines]
    times: collections.Counter[str] = collections.Counter()
    calls: collections.Counter[str] = collections.Counter()
    for plane in devices or planes:
        for event in (event for line in plane.lines for event in line.events):
            name = plane.event_metadata[event.metadata_id].name
            name = name if devices else (found := _OP_EVENT.fullmatch(name)) and found[1]
            if name and name not in _CONTAINERS:
                times[name] += event.duration_ps
                calls[name] += 1
    return [f"{'op':<32}{'ms/step':>10}{'share':>8}{'calls/step':>12}"] + [
        f"{name[:31]:<32}{time / steps / 1e9:>10.3f}{time / max(times.total(), 1):>8.1%}"
        f"{calls[name] / steps:>12.1f}"
        for name, time in times.most_common(_SHOWN)
    ]
