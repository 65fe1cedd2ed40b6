"""Keeps a run's traced graphs in the user's cache, so that the next command need not trace them.

A file holds a graph and the paths of the weights that it takes, and no weights. Its name is a hash
of all that tracing depends on, so one that is out of date is never asked for. The functions
here take the `Inventory` of a model.
"""

import contextlib
import functools
import hashlib
import json
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import tensorflow as tf
from tensorflow.core.framework.function_pb2 import FunctionDefLibrary
from tensorflow.python.eager import context

from t2t import graph_cache, runtime, storage
from t2t.backend import kernels
from t2t.backend.packing import PackedWeights
from t2t.ops import fused, libraries

_MAKERS = {each.__name__: each for each in (tf.identity, kernels.pack)}
_PACKAGES = "tensorflow", "numpy", "sentencepiece", "tokenizers"


def place_of(inventory: Any, *what: object) -> Path | None:
    """None where graphs are not kept: for a model with no identity, or without our kernels."""
    if not (inventory.identity and (folder := graph_cache.root()) and fused.kernels()):
        return None
    versions = [getattr(sys.modules.get(name), "__version__", "") for name in _PACKAGES]
    key = inventory.identity, what, _source(), versions, runtime.bfloat16_is_faster()
    return folder / "traced" / f"{hashlib.sha256(repr(key).encode()).hexdigest()}.pb"


@functools.cache
def _source() -> str:
    files = sorted(
        x for x in Path(__file__).parents[1].rglob("*") if x.suffix in (".py", ".h", ".cc")
    )
    return hashlib.sha256(b"".join(each.read_bytes() for each in files)).hexdigest()


def save(path: Path, inventory: Any, graph: Any) -> None:
    """Does nothing if the graph calls Python, or takes more than weights, or cannot be written."""
    paths = {each.variable.ref(): name for name, each in inventory.parameters.items()}
    known: dict[int, Any] = {
        id(value): [paths.get(variable), make.__name__, options]
        for (make, variable, *options), value in inventory.packed.items()
    }
    known |= {id(x.handle): [paths.get(x.ref()), "", []] for x in graph.variables}
    taken = [known.get(id(each), [None]) for each in graph.captured_inputs]
    library = FunctionDefLibrary(function=[graph.function_def])
    library.function.extend(graph.graph.as_graph_def().library.function)
    ops = {node.op for each in library.function for node in each.node_def}
    if any("PyFunc" in op for op in ops) or not all(x[0] and x[1] in ("", *_MAKERS) for x in taken):
        return
    header = {"taken": taken, "libraries": libraries.holding(ops)}
    content = json.dumps(header).encode() + b"\n" + library.SerializeToString()
    with contextlib.suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
        storage.write_bytes(path, hashlib.sha256(content).digest() + content)
        graph_cache.trim()


def load(path: Path, inventory: Any, specs: Sequence[tf.TensorSpec]) -> Callable[..., list] | None:
    """A function of flat tensors, or None if the file is missing or damaged."""
    try:
        data = path.read_bytes()
    except OSError:
        return None
    if hashlib.sha256(content := data[32:]).digest() != data[:32]:
        return None
    text, _, functions = content.partition(b"\n")
    header, library = json.loads(text), FunctionDefLibrary.FromString(functions)
    if not all(map(libraries.kernels_unless_twin, header["libraries"])):
        return None
    _register(library, f"kept_{data[:12].hex()}_")
    packed, weights = PackedWeights(False, tf.init_scope, inventory.packed), []
    for name, maker, options in header["taken"]:
        variable = inventory.parameters[name].variable
        weights.append(
            packed.once(_MAKERS[maker], variable, *options) if maker else variable.handle
        )
    name, count = library.function[0].signature.name.encode(), len(library.function[0].ret)

    def call(*arguments: Any) -> list[tf.Tensor]:
        given = [
            tf.convert_to_tensor(x, spec.dtype) for x, spec in zip(arguments, specs, strict=True)
        ]
        return context.context().call_function(name, [*given, *weights], count)

    return call


def _register(library: FunctionDefLibrary, prefix: str) -> None:
    """The prefix keeps its functions apart from those that this process traces."""
    for function in library.function:
        function.signature.name = prefix + function.signature.name
        for value in (x for node in function.node_def for x in node.attr.values()):
            for inner in [value.func] if value.HasField("func") else value.list.func:
                inner.name = prefix + inner.name
        if not context.context().has_function(function.signature.name):
            context.context().add_function_def(function)
