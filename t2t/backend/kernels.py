"""The primitives on our CPU kernels. `Plain` says what each computes, and has their types."""

from typing import Any

import tensorflow as tf

from t2t.backend import packing, rounding
from t2t.backend.plain import Plain, tanh_gelu
from t2t.distribute import stored
from t2t.ops import libraries
from t2t.ops.fused import no_seed

_DTYPES = tf.float32, tf.bfloat16
_ACTIVATIONS = {tf.nn.gelu: "gelu", tanh_gelu: "tanh_gelu", tf.nn.silu: "silu"}
_OF_PACKED = "precision", "transposed", "depth", "widths", "dtype", "relu", "epsilon", "outliers"
_FEW = 256  # The kernel of top_k sorts by insertion.


class Kernels(Plain):
    """Any other dtype than those that models use is left to the twin."""

    def __init__(self, library: Any) -> None:
        self._library = library

    def linear(self, x: Any, matrices: Any, biases: Any = (), **how: Any) -> list[tf.Tensor]:
        if x.dtype not in _DTYPES:
            return super().linear(x, matrices, biases, **how)
        transposed, relu = how.get("transposed", False), how.get("relu", False)
        dtype, packed = how.get("dtype") or x.dtype, packing.CURRENT.get()
        if not packed:
            given = {"relu": relu, "transposed": transposed, **_drawn(how.get("drop"))}
            given["fixed_point"] = packing.IN_INT16.get()
            found = self._library.t2t_dense(x, list(matrices), list(biases), **given)
            return [tf.cast(y, dtype) for y in found]
        precision = "int8" if packed.is_int8 else x.dtype.name
        outliers = rounding.outlier_count(matrices, transposed) if packed.is_int8 else 0
        norm, epsilon = [], 0.0
        if op := _maker(x, "T2tNorm"):
            (x, *norm), epsilon = op.inputs, op.get_attr("epsilon")
        found = self._library.t2t_packed_dense(
            x,
            [packed.once(pack, each, precision, transposed, outliers) for each in matrices],
            _read(biases),
            norm,
            residual=[],
            epsilon=epsilon,
            precision=precision,
            transposed=transposed,
            depth=matrices[0].shape[transposed],
            widths=[each.shape[not transposed] for each in matrices],
            dtype=dtype,
            relu=relu,
            outliers=outliers,
        )
        return [self.dropout(y, how.get("drop")) for y in found]

    def norm(self, x: Any, scale: Any, bias: Any, epsilon: float) -> tf.Tensor:
        if x.dtype not in _DTYPES:
            return super().norm(x, scale, bias, epsilon)
        scale, *biases = _read([scale] if bias is None else [scale, bias])
        return self._library.t2t_norm(x, scale, biases, epsilon)

    def dropout(self, x: Any, drop: Any, residual: Any = None) -> tf.Tensor:
        residuals = [] if residual is None else [residual]
        if x.dtype not in _DTYPES or not x.shape.rank or not (drop or residuals):
            return super().dropout(x, drop, residual)
        if (
            not drop
            and (op := _maker(x, "T2tPackedDense"))
            and len(op.outputs) == 1
            and not op.get_attr("R")
        ):
            given = {name: op.get_attr(name) for name in _OF_PACKED}
            (rows, matrix, *rest), count = op.inputs, op.get_attr("M")
            return self._library.t2t_packed_dense(
                rows, [matrix], rest[:count], rest[count:], residuals, **given
            )[0]
        return self._library.t2t_dropout(x, residual=residuals, **_drawn(drop))

    def activate(self, x: Any, function: Any, gate: Any = None, drop: Any = None) -> tf.Tensor:
        if x.dtype not in _DTYPES or function not in _ACTIVATIONS:
            return super().activate(x, function, gate, drop)
        gates, name = [] if gate is None else [gate], _ACTIVATIONS[function]
        return self._library.t2t_activation(x, gates, function=name, **_drawn(drop))

    def rotate(self, x: Any, start: Any, frequencies: Any) -> tf.Tensor:
        rotate = self._library.t2t_rotate if x.dtype in _DTYPES else super().rotate
        return rotate(x, start, frequencies)

    def fork(self, x: Any) -> tuple[tf.Tensor, tf.Tensor]:
        return self._library.t2t_fork(x) if x.dtype in _DTYPES else (x, x)

    def attend(self, queries: Any, memory: Any, span: Any, head: int, **how: Any) -> tf.Tensor:
        if how.get("formula") or queries.dtype not in _DTYPES:
            return super().attend(queries, memory, span, head, **how)
        biases = [] if how.get("by_distance") is None else [how["by_distance"]]
        given = {"bias": biases, "head": head, "scale": how.get("scale") or 0.0}
        if not how.get("is_step"):
            given |= _drawn(how.get("drop"))
            return self._library.t2t_attention(queries, *memory.whole(), *span, **given)
        entries = [] if memory.entries is None else [memory.entries]
        return self._library.t2t_attention_step(queries, *memory[:2], *span, entries, **given)

    def with_padding_alike(self, x: Any, mask: Any, span: Any) -> tuple[Any, Any]:
        """If it is zero and sees nothing, it stays one row, which packed products take once."""
        if not packing.CURRENT.get():
            return x, span
        seen = tf.cast(mask, tf.int32) * span.end
        return x * tf.cast(mask, x.dtype)[..., None], span._replace(end=seen)

    def for_attending(self, x: Any, head: int) -> tf.Tensor:
        return x

    def append(self, old: Any, new: Any, in_place: bool = False) -> Any:
        return old._make(self._library.t2t_cache_append(*old, new.keys, new.values, in_place))

    def logit_sums(self, logits: Any, labels: Any, vocab: Any) -> tuple[tf.Tensor, ...]:
        if logits.dtype not in _DTYPES:
            return super().logit_sums(logits, labels, vocab)
        return self._library.t2t_logit_sums(logits, tf.cast(labels, tf.int64))

    def top_k(self, logits: Any, count: int) -> tuple[tf.Tensor, tf.Tensor]:
        return (self._library.t2t_likeliest if count <= _FEW else super().top_k)(logits, count)

    def beam_step(self, given: Any, twin: Any) -> tuple:
        values = given._asdict()
        pairs = zip(values.pop("alive"), values.pop("ended"), strict=True)
        values |= dict(zip(("ids", "lengths", "scores"), pairs, strict=True))
        last, rows, *parts = self._library.t2t_beam_step(**values)
        return last, rows, *map(given.alive._make, zip(*parts, strict=True))

    def global_norm(self, tensors: Any) -> tf.Tensor:
        return self._library.t2t_global_norm(tensors)

    def orthogonal(self, matrices: Any) -> list[tf.Tensor]:
        return self._library.t2t_orthogonal(matrices, packing.IN_INT16.get())

    def adam(self, updates: Any, step: Any) -> None:
        gradients, *variables = zip(*updates, strict=True)
        settings = [
            1.0 if step.scale is None else step.scale,
            *((0.0, step.rate * step.decay) if step.is_decoupled else (step.decay, 0.0)),
            step.rate * tf.sqrt(1 - step.beta2**step.count) / (1 - step.beta1**step.count),
            *(step.beta1, step.beta2, step.epsilon),
        ]
        handles = ([each.handle for each in group] for group in variables)
        self._library.t2t_adam(list(gradients), *handles, tf.stack(settings))


def _maker(x: tf.Tensor, kind: str) -> tf.Operation | None:
    """The op that has just made x, if it is of this kind. Another can then take over its work.

    TensorFlow does not run the first, unless something else comes to use x.
    """
    if not tf.is_symbolic_tensor(x) or x.graph is not tf.compat.v1.get_default_graph():
        return None
    return x.op if x.op.type == kind and x.dtype == tf.float32 and not x.consumers() else None


def pack(matrix: tf.Variable, precision: str, transposed: bool, outliers: int) -> tf.Tensor:
    library = libraries.kernels("layers")
    return library.t2t_pack(stored.lent(matrix), precision, transposed, outliers)


def _drawn(drop: Any) -> dict[str, Any]:
    return drop._asdict() if drop else {"seed": no_seed(), "dropped": 0}


def _read(variables: Any) -> list[Any]:
    """In a search they are read once, and not at every step."""
    packed = packing.CURRENT.get()
    return [packed.once(tf.identity, each) if packed else each for each in variables]
