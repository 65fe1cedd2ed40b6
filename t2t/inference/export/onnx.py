"""Writes a single-pass model as ONNX, and checks it in onnxruntime."""

import contextlib
import logging
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf

from t2t.errors import UserError, import_extra
from t2t.features import Feature, Padded
from t2t.inference.export import graphs, saved_model
from t2t.models.abilities import ScoresFrames
from t2t.models.model import Model, is_classifier, one_pass_of
from t2t.search.options import DecodeOptions

_OPSET = 18
_TOLERANCE = 1e-3
_FLOAT = 1  # onnx.TensorProto.FLOAT


def write(model: Model, options: DecodeOptions, model_id: str, folder: Path) -> dict[str, Any]:
    """Returns what the export's description should say of it."""
    run = _single_pass(model, options)
    if options.precision != "float32":
        raise UserError("ONNX is written in float32. onnxruntime has a quantiser of its own.")
    tf2onnx, runtime = (import_extra(name, "onnx") for name in ("tf2onnx", "onnxruntime"))
    specs = graphs.specs_of("inputs", model.features["inputs"])
    function = tf.function(lambda *tensors: run(*tensors), specs, autograph=False)
    saved_model.checked_ops(model, function.get_concrete_function())
    with _captured_errors() as errors:
        handlers = {"Erfc": (_erfc, ()), "FloorDiv": (_floor_div, ()), "FloorMod": (_floor_mod, ())}
        proto, _ = tf2onnx.convert.from_function(
            function, specs, opset=_OPSET, custom_op_handlers=handlers
        )
    if errors:
        raise UserError(f"tf2onnx cannot convert {type(model).__name__}: {errors[0]}")
    proto.metadata_props.add(key="model_id", value=model_id)
    (folder / "model.onnx").write_bytes(data := proto.SerializeToString())

    settings = runtime.SessionOptions()
    settings.log_severity_level = 3
    sample = _sample(model.features["inputs"])[: len(specs)]
    expected = function(*sample)
    given = {x.name: y.numpy() for x, y in zip(specs, sample, strict=True)}
    try:
        session = runtime.InferenceSession(data, settings, ["CPUExecutionProvider"])
        found = session.run([*expected], given)
    except Exception as error:  # Its errors have no other base.
        raise UserError(f"onnxruntime cannot run {type(model).__name__}: {error}") from None
    for (name, ours), theirs in zip(expected.items(), found, strict=True):
        if ours.shape != theirs.shape or not np.allclose(theirs, ours, _TOLERANCE, _TOLERANCE):
            raise UserError(f"In onnxruntime, {name} differs from TensorFlow's. Use a SavedModel.")
    return {"inputs": [spec.name for spec in specs], "outputs": [*expected]}


def _single_pass(model: Model, options: DecodeOptions) -> Callable[..., graphs.Tensors]:
    if isinstance(model, ScoresFrames):
        return lambda *tensors: graphs.frame_scores(model, options, *tensors)
    if not (is_classifier(model) or one_pass_of(model)):
        raise UserError(
            f"ONNX is for classifiers and CTC encoders, and {type(model).__name__} is neither. "
            "Use --format=saved_model."
        )
    return lambda *tensors: graphs.one_pass(model, options, *tensors)


def _erfc(graph: Any, node: Any, name: str, arguments: Any) -> None:
    """Exact GELU needs it, and ONNX has only Erf."""
    one = graph.make_const(f"{node.name}_one", np.float32(1)).output[0]
    erf = graph.make_node("Erf", node.input[:1]).output[0]
    node.type, node.domain = "Sub", ""
    graph.replace_inputs(node, [one, erf])


def _floor_div(graph: Any, node: Any, name: str, arguments: Any) -> None:
    """tf2onnx would round a negative quotient of integers toward zero."""
    x, y = node.input
    node.domain = ""
    if graph.get_dtype(x) == _FLOAT:
        node.type, inputs = "Floor", [graph.make_node("Div", [x, y]).output[0]]
    else:
        rest = graph.make_node("Mod", [x, y]).output[0]
        node.type, inputs = "Div", [graph.make_node("Sub", [x, rest]).output[0], y]
    graph.replace_inputs(node, inputs)


def _floor_mod(graph: Any, node: Any, name: str, arguments: Any) -> None:
    x, y = node.input
    quotient = graph.make_node("Div", [x, y])
    _floor_div(graph, quotient, name, arguments)
    node.type, node.domain = "Sub", ""
    graph.replace_inputs(node, [x, graph.make_node("Mul", [quotient.output[0], y]).output[0]])


def _sample(feature: Feature) -> Padded:
    """Two rows, the second of them padded if lengths can differ."""
    generator = np.random.default_rng(0)
    limit = feature.vocabulary.vocab_size if feature.vocabulary else 256
    shapes = ([feature.dims[0].size or length, *feature.frame_shape] for length in (23, 10))
    is_float = feature.dtype == "float32"
    rows = [
        generator.normal(size=x) if is_float else generator.integers(0, limit, x) for x in shapes
    ]
    return Padded.from_rows(rows, feature.dtype)


@contextlib.contextmanager
def _captured_errors() -> Iterator[list[str]]:
    """tf2onnx logs what it cannot convert, and goes on."""
    errors: list[str] = []

    class Handler(logging.Handler):
        def emit(self, record: logging.LogRecord) -> None:
            errors.append(record.getMessage().partition("\n")[0])

    log, handler = logging.getLogger("tf2onnx"), Handler(logging.ERROR)
    log.addHandler(handler)
    try:
        yield errors
    finally:
        log.removeHandler(handler)
