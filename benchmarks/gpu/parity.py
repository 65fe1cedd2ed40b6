"""Each op, ten training steps and a search, on a device and on the CPU."""

import dataclasses
from collections.abc import Iterator
from typing import Any

import numpy as np
import tensorflow as tf

from benchmarks.gpu import cases, timing
from t2t import registry
from t2t.models.decoding import Decoding
from t2t.models.model import build_model
from t2t.training.step import TrainStep

_STEPS, _LENGTH = 10, 9
_MODELS = "transformer", "transformer_ctc", "lstm_seq2seq"


def _error(found: Any, expected: Any) -> float:
    """The largest difference in any array, relative to that array's largest value."""
    pairs = zip(map(np.array, found), map(np.array, expected), strict=True)
    return float(np.max([np.abs(x - y).max() / max(np.abs(y).max(), 1e-3) for x, y in pairs]))


def _trained(name: str, device: str, xla: bool) -> tuple[list[Any], list[Any]]:
    """The losses and then the weights; and the ids and the scores of a search with those."""
    like, batch = timing.model_and_batch((*cases.TINY, 8, _LENGTH))
    hparams = registry.hparams(f"{name}_tiny")
    hparams.override({each: 0 for each in hparams.values() if "dropout" in each})
    hparams.parse("hidden_size=32,num_hidden_layers=1,precision=float32,optimizer=momentum")
    if "ffn_layer" in hparams:  # Rounding can put a ReLU on the other side of its kink.
        hparams.ffn_layer = "dense_gelu_dense"
    with tf.device(device):
        model = build_model(name, hparams, like.features)
        update = TrainStep(model, xla=xla)
        losses = [update([batch], step, 0.02).loss for step in range(1, _STEPS + 1)]
        options = timing.search_options(_LENGTH, f"xla_compile={xla}")
        if name.endswith("ctc"):
            options = dataclasses.replace(options, min_length=0, xla_compile="false")
        examples = [{"inputs": row} for row in batch["inputs"].values.numpy()]
        found = [x for [x] in Decoding(model).decode(examples, options, range(len(examples)))]
    ids = [[*each.ids, *[0] * _LENGTH][:_LENGTH] for each in found]
    weights = [each.read() for each in model.parameters.values()]
    return [losses, *weights], [ids, [each.score for each in found]]


def errors(device: str) -> Iterator[tuple[str, float, float]]:
    """Yields each check's name, its error, and the most that it may be."""
    for name, (function, values) in timing.op_calls(100).items():
        found = []
        for place in device, "CPU:0":
            with tf.device(place):
                inputs = (tf.identity(each.astype("f")) for each in values)
                found.append(timing.with_gradients(function, *inputs))
        # An op with no kernel for a GPU would run on the CPU, and agree.
        yield name, _error(*found) if found[0][0].device.endswith(device) else np.inf, 2e-4
    for name in _MODELS:
        ours, plain = _trained(name, device, xla=True), _trained(name, "CPU:0", xla=False)
        yield f"{_STEPS} steps of {name}", _error(ours[0], plain[0]), 2e-3
        yield "its search", _error(ours[1], plain[1]), 2e-3
