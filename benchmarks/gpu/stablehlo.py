"""Writes the programs that XLA gets, with all that a machine with JAX needs to run them."""

import json
import shutil
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf

from benchmarks.gpu import cases, timing
from t2t.features import Padded
from t2t.models.prediction import predict
from t2t.ops import compiling
from t2t.search.base import SearchRequest
from t2t.training.step import TrainStep

_HERE = Path(__file__).parent
_Program = tuple[Callable[..., tf.Tensor], tuple[Any, ...]]


def _training(sizes: tuple[int, ...], precision: str) -> _Program:
    model, batch = timing.model_and_batch(sizes)
    calm = {each: 0 for each in model.hparams.values() if "dropout" in each}
    model.hparams.override({"precision": precision} | (calm if precision == "float32" else {}))
    return TrainStep(model, xla=True).whole_step, (batch, tf.constant(1), tf.constant(1e-4))


def _decoding(sizes: tuple[int, ...], precision: str) -> _Program:
    (model, batch), (rows, length) = timing.model_and_batch(sizes), sizes[-2:]
    options = timing.search_options(length, f"precision={precision}")

    def scores(inputs: Padded) -> tf.Tensor:
        limits, room = tf.fill([rows], length), (tf.constant(length),)
        request = SearchRequest(Padded.from_rows([[]] * rows), limits, limits, room=room)
        return predict(model, options, model.decode, {"inputs": inputs}, request, options).scores

    return scores, (batch["inputs"],)


def _write(path: Path, program: _Program, is_check: bool) -> None:
    """A check has its weights and TensorFlow's result. The others have their statistics."""
    work, arguments = program
    function = tf.function(lambda *x: compiling.call(work, x), autograph=False, jit_compile=True)
    path.with_suffix(".mlir").write_text(
        function.experimental_get_compiler_ir(*arguments)("stablehlo")
    )
    arrays, drawn = [each.numpy() for each in tf.nest.flatten(arguments)], []
    for each in function.get_concrete_function(*arguments).captured_inputs:
        is_variable = each.dtype == tf.resource
        x = (
            tf.raw_ops.ReadVariableOp(resource=each, dtype="float32") if is_variable else each
        ).numpy()
        if is_check:
            arrays.append(x)
        else:
            drawn.append({"loc": float(x.mean()), "scale": float(x.std()), "size": x.shape})
    np.savez(path.with_suffix(".npz"), *arrays)
    expected = function(*arguments).numpy().tolist() if is_check else None
    path.with_suffix(".json").write_text(json.dumps({"drawn": drawn, "expected": expected}))
    print(path.with_suffix(".mlir"), flush=True)


def write(folder: Path, small: bool) -> None:
    (folder / "steps").mkdir(parents=True, exist_ok=True)
    for make, sizes_of in (_training, cases.steps), (_decoding, cases.searches):
        for is_check in (True,) if small else (True, False):
            for name, sizes in sizes_of(is_check).items():
                program = make(sizes, "float32" if is_check else "bfloat16")
                _write(folder / "steps" / name.replace(" ", "_"), program, is_check)
    shutil.copy(_HERE / "replay.py", folder)
    for name in "gpu/cases.py", "gpu/peers.py", "speed/torch_transformer.py":
        (copy := folder / "benchmarks" / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(_HERE.parent / name, copy)
