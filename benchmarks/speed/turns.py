"""Each contender has a process of its own. They take turns, so that a change in the machine's speed
falls on all alike."""

import contextlib
import dataclasses
import importlib
import json
import math
import os
import resource
import select
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

# What a contender's maker returns: the work to time, and what to tell afterwards.
Entry = tuple[Callable[[], object], Callable[[], dict[str, Any]]]

TUNED_MALLOC = {"MALLOC_MMAP_THRESHOLD_": str(2**32), "MALLOC_TRIM_THRESHOLD_": str(2**32)}
CORES = len(os.sched_getaffinity(0))
_TURN_SECONDS, _NEAR, _HOPELESS = 0.4, 1.2, 2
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
    worker = subprocess.Popen(
        [sys.executable, __file__, contender.maker],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
        env={**os.environ, **own, **contender.environment},
    )
    print(json.dumps([contender.maker, contender.arguments]), file=worker.stdin, flush=True)
    return worker


def _ask(worker: subprocess.Popen, question: str, patience: float | None = None) -> Any:
    """Past its patience, it ends the worker and returns infinity."""
    assert worker.stdin and worker.stdout
    print(question, file=worker.stdin, flush=True)
    if not select.select([worker.stdout], [], [], patience)[0]:
        worker.terminate()
        worker.wait()
        return math.inf
    if not (answer := worker.stdout.readline()):
        raise RuntimeError(f"A contender has failed: {worker.args!r}")
    time.sleep(0.05)  # Its threads may spin for a while.
    return json.loads(answer)


def race(contenders: Sequence[Contender], rounds: int) -> dict[str, Result]:
    """After a turn to warm up and a trial, a peer's slower settings drop out."""
    with contextlib.ExitStack() as stack:
        workers, best = {}, math.inf
        for each in contenders:
            _ask(worker := stack.enter_context(_start(each)), "ready")
            is_first = is_ours(each.name) or best == math.inf
            seconds = _ask(worker, "time", None if is_first else _HOPELESS * best + 1)
            if seconds == math.inf:
                print(
                    f"\n{each.name} is left out, as over {_HOPELESS} times too slow.",
                    end="",
                )
            else:
                workers[each.name], best = (
                    worker,
                    best if is_ours(each.name) else min(best, seconds),
                )
        trials = {name: _ask(worker, "time") for name, worker in workers.items()}
        best = min((x for name, x in trials.items() if not is_ours(name)), default=0)
        left = {k: x for k, x in workers.items() if is_ours(k) or trials[k] < _NEAR * best}
        times = [{name: _ask(x, "time") for name, x in left.items()} for _ in range(rounds)]
        return {
            name: Result(
                [each[name] for each in times] if name in left else [trials[name]],
                *_ask(worker, "facts"),
            )
            for name, worker in workers.items()
        }


def is_ours(name: str) -> bool:
    return name.startswith("t2t")


def peak_mb() -> float:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e3


def report(title: str, results: dict[str, Result], tokens: int, least_seconds: float = 0) -> str:
    """Prints a race. Returns the name of the best peer, of those that ran every round."""
    print(f"\n{title}")
    medians = {name: statistics.median(each.seconds) for name, each in results.items()}
    for name, each in results.items():
        share = f"{least_seconds / medians[name]:>5.0%} of the ceiling" if least_seconds else ""
        speed = f"{tokens / medians[name]:>8,.0f} tokens/s"
        print(f"  {name:<46}{speed}{each.peak_mb:>7,.0f} MB{share}  {each.facts.get('note', '')}")
    rounds = len(results["t2t"].seconds)
    peers = [k for k, x in results.items() if not is_ours(k) and len(x.seconds) == rounds]
    best = min(peers, key=medians.__getitem__, default="")
    for name in filter(is_ours, results) if best else ():
        ratios = [a / b for a, b in zip(results[best].seconds, results[name].seconds, strict=True)]
        spread = f"{min(ratios):.2f} to {max(ratios):.2f} by round"
        print(f"  {name} is {medians[best] / medians[name]:.2f} times the best peer ({spread})")
    return best


def once(function: str, arguments: Sequence[Any]) -> Any:
    """Calls it in another process, which takes its memory and threads away with it."""
    with _start(Contender("", function, arguments)) as worker:
        return _ask(worker, "result")


def _facts(entry: Entry) -> tuple[float, dict[str, Any]]:
    peak, facts = peak_mb(), entry[1]()
    return facts.get("peak_mb", peak), facts


def _serve() -> None:
    # A library may print too, so answers go by a descriptor of their own.
    answers = os.fdopen(os.dup(1), "w", 1)
    os.dup2(2, 1)
    maker, arguments = json.loads(input())
    module, function = maker.split(":")
    entry = getattr(importlib.import_module(f"benchmarks.speed.{module}"), function)(*arguments)
    for question in sys.stdin:
        if question != "time\n":
            given = {"ready": lambda: True, "result": lambda: entry, "facts": lambda: _facts(entry)}
            print(json.dumps(given[question.strip()]()), file=answers)
            continue
        started, count = time.perf_counter(), 0
        while time.perf_counter() - started < _TURN_SECONDS:
            entry[0]()
            count += 1
        print((time.perf_counter() - started) / count, file=answers)


if __name__ == "__main__":
    del sys.path[0]
    _serve()
