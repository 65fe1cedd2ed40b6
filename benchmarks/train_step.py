"""Times our training step beside the same model in PyTorch, in one run.

    pip install torch
    python benchmarks/train_step.py

Each contender has a process of its own. They take turns, a few steps at a time, so that a change
in the machine's speed falls on all alike. Ours is the step that `t2t-trainer` runs by default.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from typing import Any

import numpy as np

from t2t import runtime

LAYERS, HIDDEN, FILTER, HEADS, VOCAB = 3, 256, 1024, 4, 8192
PAIRS, LENGTH = 128, 16

TUNED_MALLOC = {"MALLOC_MMAP_THRESHOLD_": str(2**32), "MALLOC_TRIM_THRESHOLD_": str(2**32)}


def ours(name: str, ids: np.ndarray) -> tuple[Callable[[], float], Callable[[], dict[str, Any]]]:
    runtime.keep_freed_memory()
    runtime.import_tensorflow()
    from t2t import registry
    from t2t.data_generators.vocabularies import TokenVocabulary
    from t2t.dims import Dim
    from t2t.features import Feature, Padded
    from t2t.models.model import build_model
    from t2t.training.step import TrainStep

    vocabulary = TokenVocabulary([str(i) for i in range(VOCAB - TokenVocabulary.first_id)])
    features = {
        f"{role}s": Feature((Dim(role),), vocabulary=vocabulary, role=role)
        for role in ("input", "target")
    }
    hparams = registry.hparams("transformer_base").parse(
        f"num_hidden_layers={LAYERS},hidden_size={HIDDEN},filter_size={FILTER},num_heads={HEADS},"
        "use_target_space_embedding=false"
    )
    model = build_model("transformer", hparams, features)
    update, steps = TrainStep(model), iter(range(1, 2**31))

    def step(pairs: int = PAIRS, length: int = LENGTH) -> float:
        rows = zip(features, ids[:, :pairs, :length], strict=True)
        return update([{key: Padded.from_rows(x) for key, x in rows}], next(steps), 1e-4).loss

    def facts() -> dict[str, Any]:
        shapes = [(pairs, length) for pairs in (1, 7, 32) for length in (1, 5, 11)]
        for shape in shapes:
            step(*shape)
        weights = sum(each.variable.shape.num_elements() for each in model.parameters.values())
        note = f"{update.dtype.name}; traced {update.traces} time(s) for {len(shapes) + 1} shapes"
        return {"weights": weights, "note": note}

    return step, facts


def theirs(name: str, ids: np.ndarray) -> tuple[Callable[[], float], Callable[[], dict[str, Any]]]:
    import torch
    from torch_transformer import Transformer

    model = Transformer(LAYERS, HIDDEN, FILTER, HEADS, VOCAB, LENGTH)
    optimizer = torch.optim.Adam(model.parameters(), 1e-4, (0.9, 0.997), 1e-9, fused=True)
    forward = torch.compile(model) if "compiled" in name else model
    inputs, targets = torch.from_numpy(ids)

    def step() -> float:
        optimizer.zero_grad()
        with torch.autocast("cpu", torch.bfloat16, enabled="bfloat16" in name):
            loss = forward(inputs, targets)
        loss.backward()
        optimizer.step()
        return loss.item()

    weights = sum(each.numel() for each in model.parameters())
    return step, lambda: {"weights": weights, "note": f"version {torch.__version__}"}


def serve(name: str) -> None:
    """Answers a number of steps with their times, and 0 with facts about the model."""
    ids = np.random.default_rng(0).integers(3, VOCAB, [2, PAIRS, LENGTH])
    step, facts = (ours if name == "t2t" else theirs)(name, ids)
    for line in sys.stdin:
        times = []
        for _ in range(int(line)):
            started = time.perf_counter()
            if not np.isfinite(step()):
                raise RuntimeError(f"The loss of {name} is not finite.")
            times.append(time.perf_counter() - started)
        print(json.dumps(times or facts()), flush=True)


def ask(worker: subprocess.Popen, steps: int) -> Any:
    assert worker.stdin and worker.stdout
    print(steps, file=worker.stdin, flush=True)
    return json.loads(worker.stdout.readline() or "null")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=8)
    parser.add_argument("--steps", type=int, default=3, help="in each round")
    parser.add_argument("--serve", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.serve:
        return serve(arguments.serve)

    # Where the processor has no bfloat16, PyTorch emulates it, many times slower.
    dtypes = ["float32", *(["bfloat16"] if runtime.cpu_has_bfloat16() else [])]
    modes = ["eager", "eager, tuned malloc", "compiled, tuned malloc"]
    workers = {}
    for name in ["t2t", *(f"PyTorch {dtype}, {mode}" for dtype in dtypes for mode in modes)]:
        worker = subprocess.Popen(
            [sys.executable, __file__, "--serve", name],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
            env={
                **os.environ,
                "CUDA_VISIBLE_DEVICES": "",
                **(TUNED_MALLOC if "malloc" in name else {}),
            },
        )
        if ask(worker, 3) is None:
            sys.exit(f"{name} failed to warm up.")
        workers[name] = worker

    times: dict[str, list[float]] = {name: [] for name in workers}
    for _ in range(arguments.rounds):
        for name, worker in workers.items():
            times[name] += ask(worker, arguments.steps)
    speeds = {name: PAIRS * LENGTH / statistics.median(each) for name, each in times.items()}
    for name, worker in workers.items():
        facts = ask(worker, 0)
        worker.communicate()
        details = f"{facts['weights']:,} weights, {facts['note']}"
        print(f"{name:<42}{speeds[name]:>7,.0f} target tokens/s  {details}")
    ratio = speeds.pop("t2t") / max(speeds.values())
    print(f"t2t runs at {ratio:.2f} times PyTorch's best setting.")


if __name__ == "__main__":
    main()
