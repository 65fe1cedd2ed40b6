"""The primitives on a GPU, and under XLA. `Plain` says what each computes, and has their types."""

from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf
from tensorflow.compiler.tf2xla.python import xla

from t2t.backend import plain
from t2t.backend.arguments import Drop, KeysValues, Span
from t2t.backend.plain import Plain

# The most scores of attention, or logits, that exist at once. They take 128 MB in float32.
BLOCK = 2**25


class OnGpu(Plain):
    def rows(self, table: Any, ids: Any) -> tf.Tensor:
        """A GPU adds a row's gradients in any order. As whole numbers, they have one exact sum."""

        @tf.custom_gradient
        def rows_of(table: tf.Tensor) -> tuple[tf.Tensor, Callable]:
            def gradient(upstream: tf.Tensor) -> tf.Tensor:
                upstream = tf.convert_to_tensor(upstream)
                largest = tf.maximum(tf.reduce_max(tf.abs(upstream)), 1e-15)
                unit = largest * (tf.cast(tf.size(ids) + 1, tf.float32) * 2.0**-52)
                terms = tf.cast(tf.round(upstream / unit), tf.float64)
                sums = tf.math.unsorted_segment_sum(terms, ids, table.shape[0])
                return tf.cast(sums, tf.float32) * unit

            return tf.gather(table, ids), gradient

        return rows_of(tf.convert_to_tensor(table))


class Compiled(OnGpu):
    """No shape depends on a value here, and none changes in a loop."""

    def _kept(self, x: tf.Tensor, drop: Drop) -> tf.Tensor:
        columns = tf.shape(x)[-1] if x.shape.rank else 1
        rows = tf.range(tf.reduce_prod(tf.shape(x)[:-1]))
        return tf.reshape(_hashed(drop, rows, columns), tf.shape(x))

    def attend(self, queries: Any, memory: Any, span: Any, head: int, **how: Any) -> tf.Tensor:
        if how.get("formula") or how.get("is_step"):
            return super().attend(queries, memory, span, head, **how)
        drop, scale, by_distance = (how.get(name) for name in ("drop", "scale", "by_distance"))
        keys, values = (plain.split_heads(each, head) for each in memory.whole())
        batch, count = tf.shape(keys)[0], tf.shape(keys)[2]
        rows = tf.transpose(tf.reshape(queries, [batch, -1, queries.shape[2]]), [1, 0, 2])
        time, heads = tf.shape(rows)[0], queries.shape[2] // head
        bounds = [tf.transpose(each + tf.zeros([1, time], tf.int32)) for each in span]

        def block(q: Any, first: Any, end: Any, places: Any, *whole: Any) -> Any:
            (k, v, *table), q = whole, plain.split_heads(tf.transpose(q, [1, 0, 2]), head)
            logits = plain.grouped_product(q, k, _float32_scores) * (scale or head**-0.5)
            logits += Span(tf.transpose(first), tf.transpose(end)).bias(tf.shape(k)[2])
            if table:
                logits += self._distance_bias(table[0], places, tf.shape(k)[2])
            weights = tf.cast(tf.nn.softmax(logits), v.dtype)
            if drop:
                own = tf.range(tf.shape(q)[0])[:, None, None] * time + places - (count - time)
                kept = _hashed(drop, own * heads + tf.range(heads)[:, None], tf.shape(k)[2])
                weights *= tf.cast(kept, v.dtype) * drop.gain
            return [tf.transpose(plain.grouped_product(weights, v), [2, 0, 1, 3])]

        cut = rows, *bounds, tf.range(count - time, count)
        whole = [keys, values] + ([] if by_distance is None else [by_distance])
        [mixed] = in_blocks(block, cut, whole, [values.dtype], batch * heads * count)
        return tf.reshape(tf.transpose(mixed, [1, 0, 2, 3]), tf.shape(queries))

    def append(self, old: Any, new: Any, in_place: bool = False) -> KeysValues:
        """In a search the stores have all their room from the start, and entries move left.

        Whatever lies past the highest entry belongs to hypotheses that were dropped.
        """
        if not in_place:
            return super().append(old, new)
        free = tf.reduce_max(old.entries) + 1
        keys, values, entries = plain.as_stores(new, free)
        return KeysValues(
            xla.dynamic_update_slice(old.keys, keys, [free, 0]),
            xla.dynamic_update_slice(old.values, values, [free, 0]),
            tf.concat([old.entries[:, tf.shape(entries)[1] :], entries], 1),
        )

    def span_in_cache(self, span: Span, entries: tf.Tensor, used: Any) -> Span:
        unused = tf.shape(entries)[1] - used
        return Span(tf.maximum(span.first, 0) + unused, span.end + unused)

    def output_sums(self, x: Any, table: Any, biases: Any, labels: Any, vocab: Any) -> Any:
        def block(x: Any, labels: Any, table: Any, *biases: Any) -> Any:
            return super(Compiled, self).output_sums(x, table, biases, labels, vocab)

        whole = [tf.cast(table, x.dtype), *map(tf.convert_to_tensor, biases)]
        return in_blocks(block, [x, labels], whole, [tf.float32] * 3, table.shape[0])


def _hashed(drop: Drop, rows: tf.Tensor, columns: Any) -> tf.Tensor:
    """[..., columns]: what the kernels of dropout.h keep of these rows.

    XLA computes such a draw within whatever uses it, where its own generator would write it out.
    """

    def stirred(x: tf.Tensor, shift: int, factor: int = 1, twist: Any = 0) -> tf.Tensor:
        shifted = tf.bitwise.right_shift(x, tf.constant(shift, x.dtype))
        return tf.bitwise.bitwise_xor(tf.bitwise.bitwise_xor(x, shifted), twist) * factor

    def mixed(x: tf.Tensor) -> tf.Tensor:
        return stirred(stirred(stirred(x, 30, 0xBF58476D1CE4E5B9), 27, 0x94D049BB133111EB), 31)

    high, low = tf.unstack(tf.cast(tf.bitcast(drop.seed, tf.uint32), tf.uint64))
    own = mixed(mixed(high * 2**32 + low) + tf.cast(rows + 1, tf.uint64) * 0x9E3779B97F4A7C15)
    halves = own, tf.bitwise.right_shift(own, tf.constant(32, tf.uint64))
    start, twist = (tf.cast(each, tf.uint32)[..., None] for each in halves)
    x = stirred(start + tf.cast(tf.range(columns), tf.uint32), 16, 0x85EBCA6B)
    return stirred(stirred(x, 13, 0xC2B2AE35, twist), 16, 0x9E3779B1) >= drop.dropped << 16


def in_blocks(
    function: Callable[..., Sequence[tf.Tensor]],
    cut: Sequence[tf.Tensor],
    whole: Sequence[tf.Tensor],
    dtypes: Sequence[tf.DType],
    scores_a_row: Any,
) -> list[tf.Tensor]:
    """Joins `function(*blocks, *whole)` over blocks of the rows of `cut`.

    The gradient, to the first of `cut` and to `whole`, computes each block again. Where there is
    only one, XLA removes both loops, and then the repeated work.
    """
    rows = tf.shape(cut[0])[0]
    count = tf.maximum(-(-rows // tf.maximum(BLOCK // tf.maximum(scores_a_row, 1), 1)), 1)
    size = -(-rows // count)

    def blocks(x: tf.Tensor) -> tf.Tensor:
        padded = tf.pad(x, [[0, count * size - rows]] + [[0, 0]] * (x.shape.rank - 1))
        shaped = tf.reshape(padded, [count, size, *tf.unstack(tf.shape(x))[1:]])
        return tf.ensure_shape(shaped, [None, None, *x.shape[1:]])

    def looped(work: Callable, given: Any, kinds: Any, sums: Any) -> list[tf.Tensor]:
        """`work` returns blocks of these dtypes to join, and then terms to add to `sums`."""

        def body(index: tf.Tensor, arrays: Any, sums: Any) -> Any:
            made = work(*(tf.gather(each, index) for each in parts))
            terms = zip(sums, made[len(arrays) :], strict=True)
            arrays = [x.write(index, y) for x, y in zip(arrays, made, strict=False)]
            return index + 1, arrays, [x + tf.cast(y, x.dtype) for x, y in terms]

        parts, start = [*map(blocks, given)], (0, [tf.TensorArray(x, count) for x in kinds], sums)
        _, arrays, sums = tf.while_loop(lambda *_: True, body, start, maximum_iterations=count)
        return [*(joined(each.stack()) for each in arrays), *sums]

    def joined(x: tf.Tensor) -> tf.Tensor:
        shaped = tf.reshape(x, [count * size, *tf.unstack(tf.shape(x))[2:]])
        return tf.ensure_shape(shaped[:rows], [None, *x.shape[2:]])

    @tf.custom_gradient
    def run(first: tf.Tensor, *whole: tf.Tensor) -> Any:
        def backward(*given: tf.Tensor) -> list[tf.Tensor]:
            own, sources = given[: len(cut)], [given[0], *map(tf.identity, whole)]
            with tf.GradientTape() as tape:
                tape.watch(sources)
                found = list(function(*own, *sources[1:]))
            slopes = tape.gradient(found, sources, list(given[len(cut) :]))
            return list(map(tf.convert_to_tensor, slopes))

        def gradient(*upstream: tf.Tensor) -> list[tf.Tensor]:
            given = first, *cut[1:], *map(tf.convert_to_tensor, upstream)
            sums = [tf.zeros_like(each, tf.float32) for each in whole]
            found = looped(backward, given, [first.dtype], sums)
            return [tf.cast(x, y.dtype) for x, y in zip(found, (first, *whole), strict=True)]

        return looped(lambda *x: function(*x, *whole), (first, *cut[1:]), dtypes, []), gradient

    return run(cut[0], *whole)


@tf.custom_gradient
def _float32_scores(queries: tf.Tensor, keys: tf.Tensor) -> tuple[tf.Tensor, Callable]:
    """Sides of bfloat16 stay so, as a GPU's fast products need, and the sums are not rounded."""

    def gradient(upstream: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        upstream = tf.cast(upstream, queries.dtype)
        return tf.matmul(upstream, keys), tf.matmul(upstream, queries, transpose_a=True)

    return tf.raw_ops.BatchMatMulV3(x=queries, y=keys, Tout=tf.float32, adj_y=True), gradient
