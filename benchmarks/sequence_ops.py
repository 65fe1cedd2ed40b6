"""Times our ops beside their peers, in one run.

    pip install torch rapidfuzz
    python benchmarks/sequence_ops.py

Contenders take turns, and each figure is a median. All get both cores and the same malloc settings.
Before any timing, each result is compared with ours.
"""

import argparse
import ctypes
import statistics
import time
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from rapidfuzz import process
from rapidfuzz.distance import Levenshtein

from t2t import runtime

runtime.tune_for_command()
runtime.import_tensorflow()

import keras  # noqa: E402
import tensorflow as tf  # noqa: E402

from t2t import ops  # noqa: E402

# Each contender returns what can be compared: losses, outputs or distances.
Contenders = dict[str, Callable[[], Any]]

generator = np.random.default_rng(0)


def normal(*shape: int) -> np.ndarray:
    return generator.standard_normal(shape, np.float32)


def with_gradient(function: Callable, *arrays: Any) -> Callable[[], Any]:
    inputs = [tf.convert_to_tensor(array) for array in arrays]

    @tf.function(autograph=False)
    def both(*inputs: tf.Tensor) -> Any:
        with tf.GradientTape() as tape:
            tape.watch(inputs)
            result = function(*inputs)
        return result, tape.gradient(result, [*inputs, *tape.watched_variables()])

    return lambda: both(*inputs)[0]


def ctc(scale: int) -> Contenders:
    batch, frames, classes, count = 32, 500 * scale, 64, 100 * scale
    logits, labels = normal(batch, frames, classes), generator.integers(1, classes, [batch, count])
    sizes = np.full(batch, frames, np.int32), np.full(batch, count, np.int32)
    sparse = tf.sparse.from_dense(labels.astype(np.int32))
    automaton = ops.ctc_automaton(labels, sizes[1])
    leaf = torch.tensor(logits.transpose(1, 0, 2).copy(), requires_grad=True)

    def pytorch() -> Any:
        arguments = map(torch.from_numpy, (labels, *sizes))
        loss = torch.nn.functional.ctc_loss(leaf.log_softmax(2), *arguments, reduction="none")
        torch.autograd.grad(loss.sum(), leaf)
        return loss.detach()

    def tensorflow(x: tf.Tensor) -> tf.Tensor:
        return tf.nn.ctc_loss(sparse, x, None, sizes[0], logits_time_major=False, blank_index=0)

    def baum_welch(x: tf.Tensor) -> tf.Tensor:
        return -ops.forward_backward(tf.nn.log_softmax(x), sizes[0], automaton)[0]

    return {
        "t2t": with_gradient(lambda x: ops.ctc_loss(x, labels, *sizes), logits),
        "t2t, by Baum-Welch": with_gradient(baum_welch, logits),
        "PyTorch": pytorch,
        "tf.nn.ctc_loss": with_gradient(tensorflow, logits),
    }


def lstm_inputs(frames: int) -> list[np.ndarray]:
    return [normal(32, frames, 256), normal(256, 1024) / 16, normal(256, 1024) / 16, normal(1024)]


def our_lstm(low_memory: bool) -> Callable:
    def run(x: tf.Tensor, *weights: Any) -> tf.Tensor:
        kernel, recurrent_kernel, bias = weights
        lengths = tf.fill([32], x.shape[1])
        return ops.lstm(x, lengths, kernel, recurrent_kernel, bias, low_memory=low_memory)[0]

    return run


def lstm(scale: int) -> Contenders:
    x, *weights = lstm_inputs(200 * scale)
    layer = keras.layers.LSTM(256, return_sequences=True)
    layer.build(x.shape)
    layer.set_weights(weights)
    module, leaf = torch.nn.LSTM(256, 256, batch_first=True), torch.tensor(x, requires_grad=True)
    for parameter, value in zip(module.parameters(), [*weights, 0 * weights[2]], strict=True):
        parameter.data = torch.tensor(value.T.copy())

    def pytorch() -> Any:
        outputs = module(leaf)[0]
        torch.autograd.grad(outputs.sum(), [leaf, *module.parameters()])
        return outputs.detach()

    return {
        "t2t": with_gradient(our_lstm(False), x, *weights),
        "t2t, low memory": with_gradient(our_lstm(True), x, *weights),
        "PyTorch": pytorch,
        "Keras": with_gradient(layer, x),
    }


def edit_distance(scale: int) -> Contenders:
    a, b = generator.integers(97, 123, [2, 512, 200 * scale])
    lengths = tf.fill([512], 200 * scale)
    texts = [[row.astype(np.uint8).tobytes().decode() for row in side] for side in (a, b)]
    dense, sparse = [tf.constant(x) for x in (a, b)], [tf.sparse.from_dense(x) for x in (a, b)]
    lengths = tf.cast(lengths, tf.int64)

    def rapidfuzz(workers: int) -> Callable[[], Any]:
        return lambda: process.cpdist(*texts, scorer=Levenshtein.distance, workers=workers)

    return {
        "t2t": lambda: ops.edit_distance(dense[0], lengths, dense[1], lengths),
        "RapidFuzz, one thread": rapidfuzz(1),
        "RapidFuzz, all threads": rapidfuzz(-1),
        "tf.edit_distance": lambda: tf.edit_distance(*sparse, normalize=False),
    }


def compare(contenders: Contenders, rounds: int) -> Iterator[str]:
    ours = np.asarray(contenders["t2t"]())
    for name, run in contenders.items():
        np.testing.assert_allclose(np.asarray(run()), ours, rtol=1e-3, atol=1e-3, err_msg=name)
    times: dict[str, list[float]] = {name: [] for name in contenders}
    for _ in range(rounds):
        for name, run in contenders.items():
            time.sleep(0.03)  # The last contender's threads spin for a while before they sleep.
            turn = time.perf_counter()
            while (started := time.perf_counter()) < turn + 0.05:
                run()
                times[name].append(time.perf_counter() - started)
    medians = {name: statistics.median(each) for name, each in times.items()}
    for name, seconds in medians.items():
        yield f"  {name:<24}{1000 * seconds:>10.2f} ms {seconds / medians['t2t']:>8.2f} times ours"


class _HeapUse(ctypes.Structure):
    """glibc's mallinfo2. Field 7 is the bytes in use."""

    _fields_ = [("values", ctypes.c_size_t * 10)]


def saved_megabytes(low_memory: bool) -> float:
    """What the heap holds for the gradient after a forward pass, outputs included."""
    heap = ctypes.CDLL(None).mallinfo2
    heap.restype = _HeapUse
    inputs = [tf.constant(array) for array in lstm_inputs(200)]
    before = heap().values[7]
    with tf.GradientTape() as tape:
        tape.watch(inputs)
        outputs = our_lstm(low_memory)(*inputs)
    held = heap().values[7] - before
    tape.gradient(outputs, inputs)
    return held / 1e6


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--scales", type=int, nargs="+", default=[1, 10], help="of the lengths")
    parser.add_argument("--ops", nargs="+", default=["ctc", "lstm", "edit_distance"])
    arguments = parser.parse_args()
    for work in ctc, lstm, edit_distance:
        for scale in arguments.scales if work.__name__ in arguments.ops else []:
            print(f"{work.__name__}, at {scale} times the length", flush=True)
            print("\n".join(compare(work(scale), rounds=9 if scale == 1 else 2)), flush=True)
    if not runtime.cpu_has_bfloat16():  # There oneDNN is on, and keeps a heap of its own.
        usual, low = saved_megabytes(False), saved_megabytes(True)
        print(f"LSTM activations kept: {usual:.1f} MB; {low:.1f} MB in low-memory mode")


if __name__ == "__main__":
    main()
