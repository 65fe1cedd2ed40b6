"""Writes a SavedModel that needs no t2t, and our op libraries only where nothing else will do."""

import inspect
import logging
import re
import shutil
from collections.abc import Callable
from pathlib import Path
from typing import Any

import tensorflow as tf

from t2t.errors import UserError
from t2t.inference.export.graphs import Graphs
from t2t.models.model import Model, refuse_foreign_variables
from t2t.ops import loader
from t2t.search.options import DecodeOptions

_log = logging.getLogger(__name__)

_WRITES = re.compile(r"Assign|^Resource(Scatter|Apply|SparseApply|CountUpTo)")
_CALLS_PYTHON = re.compile("PyFunc")


def write(model: Model, options: DecodeOptions, model_id: str, folder: Path) -> dict[str, Any]:
    """Returns what the export's description should say of it."""
    root, functions, traced = Graphs(model, options), {}, {}
    signatures = root.signatures()
    # TensorFlow Serving's REST route refuses a signature with no input.
    any_texts = [tf.TensorSpec([None], tf.string, "inputs")]
    signatures["model_id"] = lambda x: {"model_id": tf.fill(tf.shape(x), model_id)}, any_texts
    for name, (function, specs) in signatures.items():
        if function not in traced:
            traced[function] = _traced(function, specs)
        functions[name] = traced[function]
    types = set().union(*(checked_ops(model, each) for each in traced.values()))
    tf.saved_model.save(root, str(folder), functions)
    needs_text = any(name.startswith("Sentencepiece") for name in types)
    if needs_text:
        _log.info("In Python, import tensorflow_text before loading it. TensorFlow Serving has it.")
    return {
        "signatures": list(functions),
        "needs_tensorflow_text": needs_text,
        "op_libraries": _carry_libraries(types, folder / "assets.extra"),
    }


def _traced(function: Callable[..., Any], specs: list[tf.TensorSpec]) -> Any:
    return tf.function(lambda *x: function(*x), autograph=False).get_concrete_function(*specs)


def checked_ops(model: Model, function: Any) -> set[str]:
    """The types of its ops, those in loops and branches included."""
    graph = function.graph.as_graph_def()
    nodes = [*graph.node, *(node for each in graph.library.function for node in each.node_def)]
    for node in nodes:
        if _WRITES.search(node.op):
            raise UserError(
                f"{type(model).__name__} assigns to a variable as it predicts ({node.op}), so each "
                "request would change the next. Do that only while context.training."
            )
        if _CALLS_PYTHON.search(node.op):
            raise UserError(f"{type(model).__name__} calls Python, which an export cannot hold.")
    refuse_foreign_variables(model, function.variables)
    return {node.op for node in nodes}


def _carry_libraries(types: set[str], folder: Path) -> list[str]:
    folder.mkdir(exist_ok=True)
    carried = []
    for library in loader.loaded():
        module = loader.load(library.name, library.sources)
        # Only functions: the module also imports typing's Any, which is the name of an op too.
        if used := sorted(x for x in types if inspect.isfunction(getattr(module, x, None))):
            shutil.copy(library.build().path, folder / f"{library.name}.so")
            carried.append(f"{folder.name}/{library.name}.so")
            _log.warning(
                "The model cannot do without %s, so the export carries %s. Give that to "
                "tf.load_op_library first. It was compiled for this processor and TensorFlow %s.",
                ", ".join(used),
                carried[-1],
                tf.__version__,
            )
    return carried
