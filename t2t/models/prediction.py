"""Traces what a model predicts, in the precision that the decode hparams ask for."""

import contextlib
import dataclasses
import functools
import threading
from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

from t2t import gpus
from t2t.backend import kept_graphs
from t2t.backend.packing import PackedWeights
from t2t.features import SCORED, Feature, Padded, batch_signature
from t2t.layers.module import Context, overrides
from t2t.models import fixed_shapes
from t2t.models.abilities import TakesCrops, require
from t2t.models.model import Model, is_searched, search_of
from t2t.ops import compiling, fused, side_by_side
from t2t.search import loop
from t2t.search.base import Hypotheses, Search, SearchRequest
from t2t.search.options import DecodeOptions

_GRAPHS_KEPT = 16
_TO_SAVE_MEMORY = "Lower the decode hparam batch_size, beam_size or max_length."


def predict(
    model: Model, options: DecodeOptions, function: Callable[..., Any], *arguments: Any
) -> Any:
    """Returns `function(*arguments, context)`, eagerly or in the graph that is being traced.

    A frozen model's matrices are packed now and kept. Any other's are packed by the graph, each
    time that it starts, so they are never out of date.
    """
    if options.crops > 1:
        require(model, TakesCrops, "The decode hparam crops")
    is_int8, kept = options.precision == "int8", model.inventory.packed
    context = Context(dtype=tf.as_dtype("float32" if is_int8 else options.precision))
    context.crops, context.static_shapes = options.crops, compiling.is_under_xla()
    is_eager = kept is not None or tf.executing_eagerly()
    outside = tf.init_scope if is_eager else tf.compat.v1.get_default_graph().as_default
    with PackedWeights(is_int8, outside, {} if kept is None else kept).in_use():
        return function(*arguments, context)


def traced(
    model: Model,
    options: DecodeOptions,
    function: Callable[..., Any],
    signature: Sequence[Any],
    xla: bool = False,
) -> tuple[Callable[..., Any], Any]:
    """Returns `predict` of a function as a graph, traced here and once, and the nest it gives."""
    graph = _trace(model, options, function, signature, xla)
    return functools.partial(_run, graph, xla), graph.structured_outputs


def _specs(signature: Sequence[Any]) -> list[tf.TensorSpec]:
    # Looking up a trace by nested arguments takes a millisecond, as long as a step of a search.
    return [tf.TensorSpec(each.shape, each.dtype) for each in tf.nest.flatten(signature)]


def _trace(
    model: Model, options: DecodeOptions, function: Callable, signature: Sequence[Any], xla: bool
) -> Any:
    def flat(*tensors: tf.Tensor) -> Any:
        whole = functools.partial(predict, model, options, function)
        arguments = tf.nest.pack_sequence_as(signature, tensors)
        return compiling.call(whole, arguments) if xla else whole(*arguments)

    with contextlib.nullcontext() if xla else fused.one_op_at_a_time():
        return tf.function(flat, autograph=False).get_concrete_function(*_specs(signature))


def _run(graph: Callable[..., Any], xla: bool, *arguments: Any) -> Any:
    running = contextlib.nullcontext() if xla else fused.one_op_at_a_time()
    with running, side_by_side.counted(), gpus.out_of_memory(_TO_SAVE_MEMORY):
        return graph(*tf.nest.flatten(arguments))


class Recent:
    """Keeps the last few things that were costly to make."""

    def __init__(self, most: int) -> None:
        self._most, self._kept, self._lock = most, dict[Any, Any](), threading.RLock()

    def __len__(self) -> int:
        return len(self._kept)

    def get(self, key: Any, make: Callable[[], Any]) -> Any:
        with self._lock:
            found = self._kept.pop(key, None) or make()
            self._kept = dict([*self._kept.items(), (key, found)][-self._most :])
        return found


class Graphs:
    """A model's traced searches and passes. The last few are kept."""

    def __init__(self, model: Model) -> None:
        self._model, self._traces = model, Recent(_GRAPHS_KEPT)
        self.inputs = {name: x for name, x in model.features.items() if x.role == "input"}
        self.features = dict(model.features)
        if targets := model.features.get("targets"):
            self.features.setdefault(SCORED, Feature(targets.dims))
        # No code of a user's reads the options, so some can be tensors, and need no new trace.
        self._is_plain = is_searched(model) and not overrides(model, Model, "search_rules")

    def search(self, options: DecodeOptions) -> Callable[..., Hypotheses]:
        """It takes a batch and a request."""

        def trace(options: DecodeOptions) -> Callable:
            def decode(batch: Any, request: SearchRequest, context: Context) -> Hypotheses:
                return self._model.decode(batch, request, options, context)

            batch, request = self._signature(options)
            if not fixed_shapes.are_wanted(self._model, options):
                return self._graph("search", options, decode, [batch, request], Hypotheses)
            request = request._replace(room=(tf.TensorSpec([], tf.int32),))
            compiled = traced(self._model, options, decode, [batch, request], xla=True)[0]
            return functools.partial(fixed_shapes.search, self._model, compiled)

        return self._kept("search", self._in_graph(options), trace)

    def steps(self, options: DecodeOptions) -> tuple[Callable, Callable, Search]:
        """The start of a search and its step, as two graphs, and the search that they are of."""
        return self._kept("steps", self._in_graph(options), self._traced_steps)

    def one_pass(self, method: str, options: DecodeOptions) -> Callable[..., tf.Tensor]:
        """A method of the model that takes a batch."""
        more = {"score": ["targets"], "token_scores": ["targets", SCORED]}.get(method, [])
        signature = [batch_signature(self.inputs | {name: self.features[name] for name in more})]
        function = getattr(self._model, method)
        plain = DecodeOptions.create(f"precision={options.precision},crops={options.crops}")
        trace = functools.partial(self._graph, method, function=function, signature=signature)
        return self._kept(method, plain, trace)

    def heat(self, options: DecodeOptions, rows: int) -> tuple[tf.Tensor, ...]:
        """That of a request."""
        values = (options.temperature, options.top_p) * (self._is_plain and options.temperature > 0)
        return tuple(tf.constant([value] * rows, tf.float64) for value in values)

    def _in_graph(self, options: DecodeOptions) -> DecodeOptions:
        options = options.in_graph()
        if self._is_plain and (options.temperature or options.beam_size == 1):
            temperature, top_p = float(options.temperature > 0), 0.5 if options.top_p < 1 else 1.0
            return dataclasses.replace(
                options, temperature=temperature, top_p=top_p, return_beams=False
            )
        return options

    def _kept(
        self, kind: str, options: DecodeOptions, trace: Callable[[DecodeOptions], Any]
    ) -> Any:
        return self._traces.get((kind, options), lambda: trace(options))

    def _graph(
        self,
        kind: str,
        options: DecodeOptions,
        function: Callable,
        signature: Sequence[Any],
        result: Callable[..., Any] = lambda only: only,
    ) -> Callable[..., Any]:
        """From the user's cache, if it is there. `result` gives its flat outputs their form."""
        place = kept_graphs.place_of(self._model.inventory, kind, options.values())
        if kept := place and kept_graphs.load(place, self._model.inventory, _specs(signature)):
            return lambda *arguments: result(*_run(kept, False, *arguments))
        graph = _trace(self._model, options, function, signature, False)
        if place:
            kept_graphs.save(place, self._model.inventory, graph)
        return functools.partial(_run, graph, False)

    def _signature(self, options: DecodeOptions) -> list[Any]:
        each, keys, real = (tf.TensorSpec([None], x) for x in (tf.int32, tf.int64, tf.float64))
        prompts = Padded(tf.TensorSpec([None, 0 if self.inputs else None], tf.int64), each)
        heat = (real,) * len(self.heat(options, 0))
        return [batch_signature(self.inputs), SearchRequest(prompts, each, keys, heat)]

    def _traced_steps(self, options: DecodeOptions) -> tuple[Callable, Callable, Search]:
        made = []

        def start(batch: Any, request: SearchRequest, context: Context) -> Any:
            made.append(search_of(self._model, batch, request, options, context))
            return made[0].given(), *made[0].start()

        def step(given: Any, progress: Any, state: Any, context: Context) -> Any:
            progress, state = (search := made[0].on(given)).step(progress, state)
            return progress, state, search.result(progress)

        first, (given, *rest) = traced(self._model, options, start, self._signature(options))
        shapes = (
            tf.nest.map_structure(lambda x: x.shape, given),
            *loop.step_shapes(made[0], rest[0]),
        )
        specs = tf.nest.map_structure(
            lambda x, y: tf.TensorSpec(y, x.dtype), (given, *rest), shapes
        )
        return first, traced(self._model, options, step, specs)[0], made[0]
