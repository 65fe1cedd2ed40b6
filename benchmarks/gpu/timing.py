"""Our side of the timings: whole calls, each of which waits for the device."""

import itertools
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import tensorflow as tf

from benchmarks.gpu import cases
from benchmarks.speed.sizes import Size
from benchmarks.speed.training import random_ids, random_model
from t2t import ops
from t2t.features import Padded
from t2t.models.decoding import Decoding
from t2t.search.options import DecodeOptions
from t2t.training.step import TrainStep

Work = Callable[[], object]


def model_and_batch(sizes: tuple[int, ...]) -> tuple[Any, dict[str, Padded]]:
    model, ids = random_model(Size(*sizes)), random_ids(Size(*sizes))
    with tf.device("CPU:0"):
        return model, dict(zip(model.features, map(Padded.from_rows, ids), strict=True))


def search_options(length: int, *more: str) -> DecodeOptions:
    whole = f"beam_size={cases.BEAM},min_length={length},max_length={length}"
    return DecodeOptions.create(whole, *more)


def op_calls(frames: int) -> dict[str, tuple[Callable[..., tf.Tensor], list[np.ndarray]]]:
    """Each op as a function of the floats that it has a gradient to, and values for those."""
    random, rows, units = np.random.default_rng(0), cases.ROWS, cases.UNITS
    labels, counts = random.integers(1, cases.CLASSES, [2, rows, frames // 5]), [frames // 5] * rows
    scores, lengths = [random.normal(size=[rows, frames, cases.CLASSES])], [frames] * rows
    shapes = [rows, 2 * frames // 5, units], [units, 4 * units], [units, 4 * units], [4 * units]
    weights = [random.normal(0, units**-0.5, shape) for shape in shapes]

    def over_paths(op: Callable) -> Callable[..., tf.Tensor]:
        return lambda x: op(x, lengths, ops.ctc_automaton(labels[0], counts))[0]

    def distance() -> tf.Tensor:
        return ops.edit_distance(labels[0], counts, labels[1], counts)

    def lstm(x: tf.Tensor, *weights: tf.Tensor) -> tf.Tensor:
        return ops.lstm(x, [x.shape[1]] * rows, *weights)[0]

    return {
        f"CTC {frames}": (lambda x: ops.ctc_loss(x, labels[0], lengths, counts), scores),
        f"Baum-Welch {frames}": (over_paths(ops.forward_backward), scores),
        f"Viterbi {frames}": (over_paths(ops.viterbi), scores),
        f"edit distance {frames // 5}": (distance, []),
        f"LSTM {2 * frames // 5}": (lstm, weights),
    }


def with_gradients(function: Callable[..., tf.Tensor], *inputs: tf.Tensor) -> list[tf.Tensor]:
    with tf.GradientTape() as tape:
        tape.watch(inputs)
        found = function(*inputs)
    return [found, *(tape.gradient(found, inputs) if inputs else ())]


def _op(function: Callable[..., tf.Tensor], values: list[np.ndarray]) -> Work:
    inputs = [tf.identity(each.astype("f")) for each in values]
    graph = tf.function(lambda *x: with_gradients(function, *x), autograph=False)
    return lambda: (graph(*inputs), tf.test.experimental.sync_devices())


def _step(sizes: tuple[int, ...]) -> Work:
    model, batch = model_and_batch(sizes)
    update, steps = TrainStep(model, xla=True), itertools.count(1)
    return lambda: update([batch], next(steps), 1e-4)


def _search(sizes: tuple[int, ...], xla: bool) -> Work:
    model, batch = model_and_batch(sizes)
    decoding, options = Decoding(model), search_options(sizes[-1], f"xla_compile={xla}")
    examples = [{"inputs": row} for row in batch["inputs"].values.numpy()]
    return lambda: decoding.decode(examples, options, range(len(examples)))


def works(small: bool) -> Iterator[tuple[str, Work]]:
    for name, sizes in cases.steps(small).items():
        yield name, _step(sizes)
    for name, sizes in cases.searches(small).items():
        yield name, _search(sizes, xla=True)
        yield f"{name} without XLA", _search(sizes, xla=False)
    for frames in cases.frames(small):
        yield from ((name, _op(*call)) for name, call in op_calls(frames).items())
