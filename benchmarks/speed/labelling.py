"""The contenders in classifying sentences, in batches of like length."""

from pathlib import Path
from typing import Any

import numpy as np

import t2t
from benchmarks.speed import public
from benchmarks.speed.turns import CORES, Contender, Entry

BATCH = 32


def contenders(run: str, theirs: str, lines: list[str]) -> list[Contender]:
    return [Contender("t2t", "labelling:ours", [run, lines])] + [
        Contender(f"onnxruntime, {x.stem}, {n} at once", "labelling:onnx", [str(x), lines, n])
        for x in sorted(Path(theirs).glob("*.onnx"))
        for n in sorted({1, CORES})
    ]


def ours(run: str, lines: list[str]) -> Entry:
    t2t.runtime.tune_for_command()
    model, facts = t2t.load(run), dict[str, Any]()

    def work() -> None:
        found = model.decode(lines, precision="int8", batch_size=BATCH)
        facts["labels"] = [model.labels.index(each) for each in found]

    return work, lambda: facts


def onnx(path: str, lines: list[str], workers: int) -> Entry:
    from concurrent.futures import ThreadPoolExecutor

    import onnxruntime

    options, facts = onnxruntime.SessionOptions(), dict[str, Any]()
    options.intra_op_num_threads = CORES // workers
    session, threads = onnxruntime.InferenceSession(path, options), ThreadPoolExecutor(workers)
    tokenizer = public.tokenizer(str(Path(path).parent))

    def labels(rows: list[list[int]]) -> np.ndarray:
        ids = np.array([row + [0] * (len(rows[0]) - len(row)) for row in rows])
        given = {"input_ids": ids, "attention_mask": (ids > 0).astype(np.int64)}
        return session.run(None, given)[0].argmax(1)

    def work() -> None:
        rows = [each.ids for each in tokenizer.encode_batch(lines)]
        order = np.argsort([-len(row) for row in rows], kind="stable")
        batches = ([rows[i] for i in order[n : n + BATCH]] for n in range(0, len(rows), BATCH))
        found = np.concatenate(list(threads.map(labels, batches)))
        facts.update(labels=found[np.argsort(order)].tolist(), tokens=sum(map(len, rows)))

    return work, lambda: facts
