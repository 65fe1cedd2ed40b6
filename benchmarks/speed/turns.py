"""Each contender has a process of its own. They take turns, so that a change in the machine's speed
falls on all alike."""

import contextlib
import dataclasses
import importlib
import json
import os
import resource
import subprocess
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

# What a contender's maker returns: the work to time, and what to tell afterwards.
Entry = tuple[Callable[[], object], Callable[[], dict[str, Any]]]

_TURN_SECONDS = 0.4
_ROOT = Path(__file__).parents[2]


class Contender(NamedTuple):
    name: str
    maker: str  # As module:function.
    arguments: Sequence[Any]
    environment: Mapping[str, str] = {}


@dataclasses.dataclass
class Result:
    seconds: list[float]  # For each round, the mean of its turn.
    peak_mb: float
    facts: dict[str, Any]


def _start(contender: Contender) -> subprocess.Popen:
    paths = os.pathsep.join(filter(None, [str(_ROOT), os.environ.get("PYTHONPATH")]))
    own = {"CUDA_VISIBLE_DEVICES": "", "PYTHONPATH": paths}
    return subprocess.Popen(
        [sys.executable, __file__, contender.maker, json.dumps(contender.arguments)],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
        env={**os.environ, **own, **contender.environment},
    )


def _ask(worker: subprocess.Popen, question: str) -> Any:
    assert worker.stdin and worker.stdout
    print(question, file=worker.stdin, flush=True)
    if not (answer := worker.stdout.readline()):
        raise RuntimeError(f"A contender has failed: {worker.args!r}")
    time.sleep(0.05)  # Its threads may spin for a while.
    return json.loads(answer)


def race(contenders: Sequence[Contender], rounds: int) -> dict[str, Result]:
    with contextlib.ExitStack() as stack:
        workers = {}
        for each in contenders:
            workers[each.name] = stack.enter_context(_start(each))
            for _ in range(2):
                _ask(workers[each.name], "time")
        times = [{name: _ask(x, "time") for name, x in workers.items()} for _ in range(rounds)]
        return {
            name: Result([each[name] for each in times], *_ask(worker, "facts"))
            for name, worker in workers.items()
        }


def once(function: str, arguments: Sequence[Any]) -> None:
    """Calls it in another process, which takes its memory and threads away with it."""
    with _start(Contender("", function, arguments)) as worker:
        worker.communicate()
    if worker.returncode:
        raise RuntimeError(f"{function} has failed.")


def _serve(maker: str, arguments: Sequence[Any]) -> None:
    module, function = maker.split(":")
    entry = getattr(importlib.import_module(f"benchmarks.speed.{module}"), function)(*arguments)
    for question in sys.stdin:
        work, facts = entry
        if question == "facts\n":
            peak_mb = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e3
            print(json.dumps([peak_mb, facts()]), flush=True)
            continue
        started, count = time.perf_counter(), 0
        while time.perf_counter() - started < _TURN_SECONDS:
            work()
            count += 1
        print((time.perf_counter() - started) / count, flush=True)


if __name__ == "__main__":
    del sys.path[0]
    _serve(sys.argv[1], json.loads(sys.argv[2]))
