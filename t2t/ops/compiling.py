"""Has XLA compile all of a function but the ops that it cannot hold.

Those are our own and users' ops, calls of Python, checks, and sums over replicas. The traced graph
is cut around them into parts, and each op goes into the last part that it can. A part is named by
its content, so that XLA's cache on disk finds it again in another process.
"""

import contextlib
import contextvars
import functools
import graphlib
import hashlib
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import tensorflow as tf
from tensorflow.core.framework.function_pb2 import FunctionDef
from tensorflow.python.eager import context

# Parts take turns in being of these kinds, counted back from the end.
_COMPILED, _PLAIN, _SUMS = _KINDS = range(3)
_OUTSIDE, _SUM = "outside_xla", "sum_over_replicas"
_ON_THE_HOST = {"PyFunc", "PyFuncStateless", "EagerPyFunc"}
_SHAPES = {"Shape", "ShapeN", "Size", "Rank"}
_NAMING = "_class", "_gradient_op_type"  # Attributes that differ from one trace to the next.
_GRAPH = contextvars.ContextVar[tf.Graph | None]("graph", default=None)


def is_under_xla() -> bool:
    return tf.__internal__.get_enclosing_xla_context() is not None


def can_leave_xla() -> bool:
    """Whether an op that is traced now may run between parts. One in a loop or branch may not."""
    return _GRAPH.get() is tf.compat.v1.get_default_graph()


def outside_xla() -> contextlib.AbstractContextManager[Any]:
    """Ops that are traced inside run between parts."""
    return tf.name_scope(_OUTSIDE)


@tf.custom_gradient
def sum_between_parts(x: tf.Tensor) -> tuple[tf.Tensor, Callable]:
    """Stands for the `total` that a program is called with."""
    return tf.identity(x, _SUM), sum_between_parts


def call(function: Callable[..., Any], arguments: Sequence[Any]) -> Any:
    """Adds `function(*arguments)` to the graph that is being traced. All are nests of tensors."""
    return Program(function, arguments)(arguments)


class Program:
    """A function that is traced and cut once, for arguments like these."""

    def __init__(self, function: Callable[..., Any], like: Sequence[Any]) -> None:
        def flat(*tensors: tf.Tensor) -> Any:
            token = _GRAPH.set(tf.compat.v1.get_default_graph())
            try:
                return function(*tf.nest.pack_sequence_as(like, tensors))
            finally:
                _GRAPH.reset(token)

        specs = [tf.TensorSpec(each.shape, each.dtype) for each in tf.nest.flatten(like)]
        traced = tf.function(flat, autograph=False, jit_compile=True).get_concrete_function(*specs)
        self._graph, self._captured = traced.graph, traced.captured_inputs
        # Each result is a copy that waits for every stateful op, and so would hold them all back.
        self._results = [each.op.inputs[0] for each in self._graph.outputs]
        namer, parts = _Namer(self._graph), _Cutter(self._graph, self._results).parts()
        self._parts = [(x, x.kind != _SUMS and namer(_definition(x))) for x in parts]

    def __call__(
        self, arguments: Sequence[Any], total: Any = None, own: Callable = lambda x: x
    ) -> Any:
        """`total` sums over replicas, and `own` maps a variable's handle to this replica's."""
        given = *tf.nest.flatten(arguments), *map(own, self._captured)
        values = dict(zip((each.name for each in self._graph.inputs), given, strict=True))
        for part, name in self._parts:
            inputs = [values[each.name] for each in part.inputs]
            found = _called(part, name, inputs) if name else map(total, inputs)
            for old, new in zip(part.outputs, found, strict=True):
                values[old.name] = tf.ensure_shape(new, old.shape)
        outputs = [values[each.name] for each in self._results]
        return tf.nest.pack_sequence_as(self._graph.structured_outputs, outputs)


class _Part(NamedTuple):
    kind: int
    ops: dict[tf.Operation, list[tf.Tensor]]  # With the inputs of each.
    inputs: list[tf.Tensor]
    outputs: list[tf.Tensor]
    effects: list[tf.Operation]


def _kind(op: tf.Operation) -> int:
    if op.type == "Identity" and op.name.rpartition("/")[2].startswith(_SUM):
        return _SUMS
    is_stock = hasattr(tf.raw_ops, op.type) or op.type.startswith("Xla")
    is_outside = not is_stock or op.type in _ON_THE_HOST or _OUTSIDE in op.name
    return _PLAIN if is_outside else _COMPILED


def _parents(op: tf.Operation) -> list[tf.Operation]:
    return [*(each.op for each in op.inputs), *op.control_inputs]


class _Cutter:
    """XLA must know every shape, and what is computed from shapes alone, as it compiles a part.

    So such an op has no home, and each part that needs it has a copy.
    """

    def __init__(self, graph: Any, results: list[tf.Tensor]) -> None:
        self._graph, self._results, self._arguments = graph, results, {x.op for x in graph.inputs}
        parents = {op: _parents(op) for op in graph.get_operations()}
        order, constant = list(graphlib.TopologicalSorter(parents).static_order()), set()
        for op in order:
            is_pure = _kind(op) == _COMPILED and op.outputs and not op.op_def.is_stateful
            if is_pure and (op.type in _SHAPES or all(x in constant for x in parents[op])):
                constant |= {op} - self._arguments
        self._effects = set(graph.control_outputs)
        last = dict.fromkeys(self._effects, _PLAIN - len(_KINDS)) | {x.op: 0 for x in results}
        self._homes: dict[tf.Operation, int] = {}
        for op in (each for each in reversed(order) if each in last):
            place = last[op]
            if op not in constant and op not in self._arguments:
                self._homes[op] = place = place + (_kind(op) - place) % len(_KINDS)
            place += _kind(op) == _SUMS  # One sum may be of another.
            for parent in parents[op]:
                last[parent] = max(last.get(parent, place), place)
        self._outline = functools.cache(self._outline)  # type: ignore[method-assign]

    def parts(self) -> list[_Part]:
        """In the order of running."""
        wanted, parts = {each.name: each for each in self._results}, []
        for place in range(-len(_KINDS), max(self._homes.values(), default=0) + len(_KINDS)):
            outputs = [x for x in wanted.values() if self._is_from(x, place)]
            own = [op for op, home in self._homes.items() if home == place]
            if place % len(_KINDS) == _SUMS:
                outputs = [op.outputs[0] for op in reversed(own)]
                parts.append(_Part(_SUMS, {}, [x.op.inputs[0] for x in outputs], outputs, []))
            else:
                parts.append(self._part(place, outputs, [x for x in own if x in self._effects]))
            wanted = {k: x for k, x in wanted.items() if not self._is_from(x, place)}
            wanted |= {each.name: each for each in parts[-1].inputs}
        return [each for each in reversed(parts) if each.outputs or each.effects]

    def _is_from(self, x: tf.Tensor, place: int) -> bool:
        if x.op in self._homes or x.op in self._arguments:
            return self._homes.get(x.op) == place
        return place >= 0 and place % len(_KINDS) == _COMPILED

    def _part(self, place: int, outputs: list[tf.Tensor], effects: list[tf.Operation]) -> _Part:
        def is_given(x: tf.Tensor) -> bool:
            # A list of tensors cannot leave XLA, so the loop that filled it runs again.
            is_earlier = self._homes.get(x.op, place) != place and x.dtype != tf.variant
            return is_earlier or x.op in self._arguments

        ops: dict[tf.Operation, list[tf.Tensor]] = {}
        inputs, left = dict[str, tf.Tensor](), [*(each.op for each in outputs), *effects]
        while left:
            if (op := left.pop()) in ops:
                continue
            ops[op] = [
                self._outline(x.ref()) if op.type in _SHAPES and is_given(x) else x
                for x in op.inputs
            ]
            inputs |= {x.name: x for x in ops[op] if is_given(x)}
            left += [x.op for x in ops[op] if not is_given(x)]
            left += [each for each in op.control_inputs if self._homes.get(each) == place]
        return _Part(place % len(_KINDS), ops, list(inputs.values()), outputs, effects)

    def _outline(self, reference: Any) -> tf.Tensor:
        """Has the shape of a tensor of an earlier part, which hands over only an empty one."""
        if (x := reference.deref()).op in self._arguments:
            return x
        with self._graph.as_default():
            empty = tf.fill(tf.pad(tf.shape(x), [[0, 1]]), 0.0)
            self._homes[empty.op] = self._homes[x.op]
            return tf.cast(tf.reduce_sum(empty, -1), x.dtype)


def _output_names(op: tf.Operation) -> Iterable[str]:
    """As a function's nodes call them."""
    for arg in op.op_def.output_arg:
        count = len(op.get_attr(arg.type_list_attr)) if arg.type_list_attr else 1
        for index in range(op.get_attr(arg.number_attr) if arg.number_attr else count):
            yield f"{op.name}:{arg.name}:{index}"


def _definition(part: _Part) -> FunctionDef:
    names = {
        x.name: y for op in part.ops for x, y in zip(op.outputs, _output_names(op), strict=True)
    }
    function = FunctionDef()
    for index, x in enumerate(part.inputs):
        names[x.name] = f"input {index}"
        function.signature.input_arg.add(name=names[x.name], type=x.dtype.as_datatype_enum)
    for op, inputs in part.ops.items():
        (node := function.node_def.add()).CopyFrom(op.node_def)
        after = [f"^{each.name}" for each in op.control_inputs if each in part.ops]
        node.input[:] = [*(names[x.name] for x in inputs), *sorted(after)]
    for index, x in enumerate(part.outputs):
        function.signature.output_arg.add(name=f"output {index}", type=x.dtype.as_datatype_enum)
        function.ret[f"output {index}"] = names[x.name]
    function.control_ret.update({op.name: op.name for op in part.effects})
    function.signature.is_stateful = any(op.op_def.is_stateful for op in part.ops)
    return function


class _Namer:
    """Registers functions under names that hold nothing of this process, inside or out."""

    def __init__(self, graph: tf.Graph) -> None:
        self._inner = {x.signature.name: x for x in graph.as_graph_def().library.function}

    def __call__(self, old: FunctionDef) -> str:
        names = {x.name: f"input_{i}" for i, x in enumerate(old.signature.input_arg)}
        names |= {x.name: f"{x.op}_{i}" for i, x in enumerate(old.node_def)}

        def renamed(text: str) -> str:
            name, colon, output = text.removeprefix("^").partition(":")
            return "^" * text.startswith("^") + names[name] + colon + output

        new = FunctionDef()
        new.signature.is_stateful = old.signature.is_stateful
        for arg in old.signature.input_arg:
            new.signature.input_arg.add(name=names[arg.name], type=arg.type)
        for index, arg in enumerate(old.signature.output_arg):
            new.signature.output_arg.add(name=f"output_{index}", type=arg.type)
            new.ret[f"output_{index}"] = renamed(old.ret[arg.name])
        new.signature.control_output.extend(sorted(names[x] for x in old.control_ret.values()))
        new.control_ret.update({name: name for name in new.signature.control_output})
        for node in old.node_def:
            attributes = {k: x for k, x in node.attr.items() if k not in _NAMING}
            inputs = map(renamed, node.input)
            added = new.node_def.add(
                name=names[node.name], op=node.op, input=inputs, attr=attributes
            )
            for value in added.attr.values():
                for inner in [value.func] if value.HasField("func") else value.list.func:
                    inner.name = self(self._inner[inner.name])
        content = new.SerializeToString(deterministic=True)
        new.signature.name = f"t2t_{hashlib.sha256(content).hexdigest()[:24]}"
        if not context.context().has_function(new.signature.name):
            context.context().add_function_def(new)
        return new.signature.name


def _called(part: _Part, name: str, inputs: list[tf.Tensor]) -> list[tf.Tensor]:
    value, dtypes = tf.compat.v1.AttrValue, [each.dtype for each in part.outputs]
    attributes = {
        "f": value(func={"name": name}),
        "Tin": value(list={"type": [each.dtype.as_datatype_enum for each in inputs]}),
        "Tout": value(list={"type": [each.as_datatype_enum for each in dtypes]}),
        "_XlaMustCompile": value(b=part.kind == _COMPILED),
    }
    graph = tf.compat.v1.get_default_graph()
    return graph.create_op("StatefulPartitionedCall", inputs, dtypes, attrs=attributes).outputs
