"""Every primitive in TensorFlow's own ops. These twins serve wherever nothing else does."""

import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from t2t import runtime
from t2t.backend import packing, rounding
from t2t.backend.arguments import DROP_LEVELS, AdamStep, BeamStep, Drop, KeysValues, Span
from t2t.dims import BATCH, Dim
from t2t.ops.compiling import is_under_xla

Sizes = tuple[int, int, int]  # Along frames, height and width.
POINT = 1, 1, 1


class Plain:
    """Activations are float32 or bfloat16. Variables are float32, and so is every long sum."""

    def place(self, x: tf.Tensor, dims: Sequence[Dim]) -> tf.Tensor:
        """Says which dims x has, so that a mesh can split it."""
        return x

    def linear(
        self,
        x: tf.Tensor,
        matrices: Sequence[tf.Variable],
        biases: Sequence[tf.Variable] = (),
        *,
        outputs: Sequence[Dim] = (),
        transposed: bool = False,
        relu: bool = False,
        drop: Drop | None = None,
        dtype: tf.DType | None = None,
    ) -> list[tf.Tensor]:
        """Returns `dropout(relu(x @ matrix + bias))` for each matrix, for x of [..., inputs].

        Args:
            biases: One for each matrix, or none.
            outputs: The last dim of each result, or none.
            dtype: Of the results. By default it is that of x.
        """
        packed, results = packing.CURRENT.get(), []
        # One large product, in both directions, where a batched one would be many small ones.
        rows = x if x.shape.rank == 2 else tf.reshape(x, [-1, matrices[0].shape[transposed]])
        offset = None
        if packed and packed.is_int8:
            rows, matrices, offset = rounding.for_int8(rows, matrices, transposed, packed)
        for index, matrix in enumerate(matrices):
            y = _product(rows, tf.cast(matrix, x.dtype), transposed)
            y = y if offset is None else y + offset
            y = self.place(y, [BATCH, outputs[index]]) if outputs else y
            y = add_bias(y, biases[index]) if biases else y
            y = tf.cast(tf.nn.relu(y) if relu else y, dtype or x.dtype)
            if x.shape.rank != 2:
                y = tf.reshape(y, [*tf.unstack(tf.shape(x))[:-1], matrix.shape[not transposed]])
            results.append(self.dropout(y, drop))
        return results

    def lookup(self, table: tf.Variable, ids: tf.Tensor, vocab: Dim) -> tf.Tensor:
        """The table's row for each id."""
        return self.rows(table, ids)

    def rows(self, table: Any, ids: tf.Tensor) -> tf.Tensor:
        """The same for a float32 table that no mesh splits."""
        # After a gather from the variable itself, TensorFlow would copy it at every read.
        return tf.gather(tf.convert_to_tensor(table), ids)

    def norm(
        self, x: tf.Tensor, scale: tf.Variable, bias: tf.Variable | None, epsilon: float
    ) -> tf.Tensor:
        """Layer norm over the last axis, or with no bias RMS norm."""
        rows = tf.cast(tf.reshape(x, [-1, scale.shape[0]]), tf.float32)
        if bias is None:
            rows = _unit_rms(rows, epsilon) * scale
        else:
            rows = tf.nn.bias_add(_unit_rms(_centered(rows), epsilon) * scale, bias)
        return tf.reshape(tf.cast(rows, x.dtype), tf.shape(x))

    def dropout(self, x: tf.Tensor, drop: Drop | None, residual: Any = None) -> tf.Tensor:
        """Returns `dropout(x)`, plus any residual of the same shape."""
        if drop:
            x *= tf.cast(self._kept(x, drop), x.dtype) * drop.gain
        return x if residual is None else residual + x

    def _kept(self, x: tf.Tensor, drop: Drop) -> tf.Tensor:
        """Each element draws 16 random bits, half the generator's work for a float."""
        size = tf.size(x)
        words = tf.random.stateless_uniform(
            [(size + 1) // 2], drop.seed, None, None, tf.int32, alg="philox"
        )
        draws = tf.reshape(tf.reshape(tf.bitcast(words, tf.int16), [-1])[:size], tf.shape(x))
        return draws >= drop.dropped - DROP_LEVELS // 2

    def activate(
        self, x: tf.Tensor, function: Callable, gate: Any = None, drop: Drop | None = None
    ) -> tf.Tensor:
        """Returns `dropout(function(x) * gate)`."""
        return self.dropout(function(x) if gate is None else function(x) * gate, drop)

    def rotate(self, x: tf.Tensor, start: Any, frequencies: np.ndarray) -> tf.Tensor:
        """Turns channels i and i + head / 2 of [batch, time, heads * head], as positions go by."""
        (batch, time, _), half = tf.unstack(tf.shape(x)), len(frequencies)
        angles = tf.cast(start + tf.range(time), tf.float32)[:, None, None] * frequencies
        cos, sin = tf.cast(tf.cos(angles), x.dtype), tf.cast(tf.sin(angles), x.dtype)
        heads = tf.reshape(x, [batch, time, x.shape[2] // (2 * half), 2 * half])
        first, second = tf.split(heads, 2, -1)
        turned = tf.concat([first * cos - second * sin, second * cos + first * sin], -1)
        return tf.reshape(turned, [batch, time, x.shape[2]])

    def fork(self, x: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        """x twice, for two uses whose gradients are then added in one pass."""
        return x, x

    def attend(
        self,
        queries: tf.Tensor,
        memory: KeysValues,
        span: Span,
        head: int,
        *,
        drop: Drop | None = None,
        is_step: bool = False,
        scale: float | None = None,
        by_distance: tf.Tensor | None = None,
        formula: Callable[..., tf.Tensor] | None = None,
    ) -> tf.Tensor:
        """Returns `dropout(softmax(q k * scale + bias)) v`, in the shape of the queries.

        Args:
            queries: [rows, time, heads * head]. Neighbouring rows may share a row of memory, and
                neighbouring heads a head of it.
            is_step: Set where a search adds positions, and needs no gradient.
            scale: By default it is 1 / sqrt(head).
            by_distance: [heads, 2 * n + 1], the bias of a key that lies from -n to n after its
                query. A farther one has the first or the last.
            formula: Replaces the usual one. It takes float32 queries and keys, and values, each
                [batch, heads, time, head], and the bias, which also hides keys.
        """
        keys, values = (split_heads(each, head) for each in memory.whole())
        rows = tf.reshape(queries, [tf.shape(keys)[0], -1, queries.shape[2]])
        # A trained model's logits pass 30, where bfloat16 is off by an eighth.
        q, k = tf.cast(split_heads(rows, head), tf.float32), tf.cast(keys, tf.float32)
        bias, groups = span.bias(tf.shape(keys)[2]), q.shape[1] // k.shape[1]
        if by_distance is not None:
            count = tf.shape(k)[2]
            bias += self._distance_bias(by_distance, tf.range(count - tf.shape(q)[2], count), count)
        if formula:
            k, values = (tf.repeat(x, groups, 1) if groups > 1 else x for x in (k, values))
            mixed = formula(q, k, values, bias)
        else:
            by_keys = functools.partial(tf.matmul, transpose_b=True)
            weights = tf.nn.softmax(grouped_product(q * (scale or head**-0.5), k, by_keys) + bias)
            mixed = grouped_product(self.dropout(tf.cast(weights, values.dtype), drop), values)
        return tf.reshape(tf.transpose(mixed, [0, 2, 1, 3]), tf.shape(queries))

    def _distance_bias(self, table: tf.Tensor, places: tf.Tensor, keys: tf.Tensor) -> tf.Tensor:
        """[heads, queries, keys], for queries at these places among the keys."""
        reach = table.shape[1] // 2
        columns = tf.clip_by_value(tf.range(keys) - places[:, None], -reach, reach) + reach
        return tf.transpose(self.rows(tf.transpose(table), columns), [2, 0, 1])

    def with_padding_alike(self, x: tf.Tensor, mask: tf.Tensor, span: Span) -> tuple[Any, Span]:
        """An encoder's input and span. They may change at padding, where that saves work."""
        return x, span

    def for_attending(self, x: tf.Tensor, head: int) -> tf.Tensor:
        """Keys or values that many calls of `attend` will read, in the layout that suits it."""
        return split_heads(x, head)

    def append(self, old: KeysValues, new: KeysValues, in_place: bool = False) -> KeysValues:
        """Adds new keys and values, which have the batch first, to stores with their entries.

        `in_place` promises that nothing else will use `old`.
        """
        added = as_stores(new, tf.shape(old.keys)[0])
        parts = zip(old, added, (0, 0, 1), strict=True)
        return KeysValues(*(tf.concat([before, after], axis) for before, after, axis in parts))

    def span_in_cache(self, span: Span, entries: tf.Tensor, used: Any) -> Span:
        """A span of positions as one of columns, of which a search has `used` so many."""
        return span

    def output_sums(
        self, x: tf.Tensor, table: Any, biases: Sequence[Any], labels: tf.Tensor, vocab: Dim
    ) -> Sequence[tf.Tensor]:
        """`logit_sums` of an output layer's logits for x of [rows, hidden]."""
        # They stay in the dtype of x, which in bfloat16 halves the largest tensor of a step.
        return self.logit_sums(self.linear(x, [table], biases, transposed=True)[0], labels, vocab)

    def vocab_logits(self, logits: tf.Tensor, vocab: Dim) -> tf.Tensor:
        """[rows, vocab] as float32, with no chance for ids that were added to make it divide."""
        return tf.cast(logits, tf.float32)

    def logit_sums(self, logits: tf.Tensor, labels: tf.Tensor, vocab: Dim) -> tuple[tf.Tensor, ...]:
        """For each row: the log-partition, the label's logit, and the sum of the logits.

        All three come from the same rounded logits, or the loss of a sure model could be negative.
        """
        is_real = (np.arange(logits.shape[1]) < (vocab.size or 0)).astype("f")

        @tf.custom_gradient
        def sums(logits: tf.Tensor) -> tuple[tuple[tf.Tensor, ...], Callable]:
            probabilities = tf.nn.softmax(logits)
            is_label = self.place(one_hot(labels, len(is_real)), [BATCH, vocab])
            # The largest probability is at least 1 / vocab, so its logarithm is safe.
            log_partition = tf.reduce_max(logits, 1) - tf.math.log(tf.reduce_max(probabilities, 1))
            found = log_partition, *(tf.reduce_sum(logits * x, 1) for x in (is_label, is_real))

            def gradient(*upstream: tf.Tensor) -> tf.Tensor:
                of_partition, of_label, of_sum = (tf.expand_dims(each, 1) for each in upstream)
                return probabilities * of_partition + is_label * of_label + is_real * of_sum

            return found, gradient

        return sums(self.vocab_logits(logits, vocab))

    def top_k(self, logits: tf.Tensor, count: int) -> tuple[tf.Tensor, tf.Tensor]:
        """The `count` highest log-probabilities of each row, and their ids."""
        return tf.math.top_k(tf.nn.log_softmax(logits), count)

    def beam_step(self, given: BeamStep, twin: Callable[[BeamStep], tuple]) -> tuple:
        """The last ids, the rows that they follow, and the new `alive` and `ended`.

        Its twin is part of the search, and stands there.
        """
        return twin(given)

    def pick(self, x: tf.Tensor, indices: tf.Tensor, axis: int) -> tf.Tensor:
        """Takes `indices[b]`, of [batch, count], along an axis of `x[b]`."""
        return tf.gather(x, indices, axis=axis, batch_dims=1)

    def mean_of_picks(self, tables: tf.Tensor, picks: tf.Tensor) -> tf.Tensor:
        """[tables, entries, width] and indices of [tables, rows, n] to [tables, rows, width]."""
        return tf.reduce_mean(tf.gather(tables, picks, batch_dims=1), 2)

    def sum_by_pick(self, rows: tf.Tensor, picks: tf.Tensor, entries: int) -> tf.Tensor:
        """[tables, entries, width]: the sum of the rows that picked each entry."""
        tables, _, count = picks.shape
        places = picks + entries * tf.range(tables)[:, None, None]
        each = tf.repeat(rows[:, :, None], count, 2)
        sums = tf.math.unsorted_segment_sum(each, places, tables * entries)
        return tf.reshape(sums, [tables, entries, -1])

    def count_below(self, ordered: tf.Tensor, x: tf.Tensor, or_equal: bool = False) -> tf.Tensor:
        """For each of x, how many of the rising values along the last axis lie below it."""
        return tf.searchsorted(ordered, x, side="right" if or_equal else "left")

    def shifted(self, x: tf.Tensor, window: Sizes, strides: Sizes) -> list[tf.Tensor]:
        """What each place of a centred window sees of clips. Outside a clip are zeros."""
        seen = [x]
        for axis, (size, step) in enumerate(zip(window, strides, strict=True), 1):
            if size > 1 or step > 1:
                seen = [part for each in seen for part in self._slices(each, axis, size, step)]
        return seen

    def _slices(self, x: tf.Tensor, axis: int, size: int, step: int) -> Iterator[tf.Tensor]:
        """On a CPU, these are far faster than strided ones."""
        length, inner = x.shape[axis], math.prod(x.shape[axis + 1 :])
        count = -(-length // step)
        groups = count + (size + step - 2) // step
        padding = [size // 2, groups * step - size // 2 - length]
        flat = tf.pad(tf.reshape(x, [-1, length, inner]), [[0, 0], padding, [0, 0]])
        flat = tf.reshape(flat, [-1, groups, step * inner])
        for start in range(size):
            part = tf.slice(flat, [0, start // step, start % step * inner], [-1, count, inner])
            yield tf.reshape(part, [-1, *x.shape[1:axis], count, *x.shape[axis + 1 :]])

    def convolve(self, x: tf.Tensor, kernel: tf.Tensor, strides: Sizes, outputs: Dim) -> tf.Tensor:
        """Convolves clips with [*window, inputs, outputs], into any shape with those last."""
        (frames, height, width), (step, *others) = kernel.shape[:3], strides
        if (frames, height, width) == POINT:
            return self._convolved_by_product(x, kernel, strides)
        # Neighbouring frames become channels, since 2-D kernels are far faster on a CPU.
        seen = tf.concat(self.shifted(x, (frames, 1, 1), (step, 1, 1)), 4)
        kernel = tf.transpose(kernel, [1, 2, 0, 3, 4])
        kernel = tf.reshape(kernel, [height, width, seen.shape[4], -1])
        padding = [[0, 0], *([n // 2, (n - 1) // 2] for n in (height, width)), [0, 0]]
        return conv2d(tf.reshape(seen, [-1, *seen.shape[2:]]), kernel, others, padding)

    def _convolved_by_product(self, x: tf.Tensor, kernel: tf.Tensor, strides: Sizes) -> tf.Tensor:
        seen = tf.concat(self.shifted(x, kernel.shape[:3], strides), 4)
        width = seen.shape[4]
        return _product(tf.reshape(seen, [-1, width]), tf.reshape(kernel, [width, -1]), False)

    def global_norm(self, tensors: list[tf.Tensor]) -> tf.Tensor:
        """The norm of all their values together."""
        # Two gradients can be equal, and DTensor crashes on an add_n with a term twice.
        return tf.sqrt(2 * tf.reduce_sum([tf.nn.l2_loss(each) for each in tensors]))

    def orthogonal(self, matrices: list[tf.Tensor]) -> list[tf.Tensor]:
        """Each with its singular values taken near 1, in five turns of Newton and Schulz."""

        def near(x: tf.Tensor) -> tf.Tensor:
            is_tall = x.shape[0] > x.shape[1]
            x *= tf.math.rsqrt(tf.maximum(tf.reduce_sum(x * x), 1e-30))
            for _ in range(5):
                gram = tf.matmul(x, x, is_tall, not is_tall)
                factor = 2.0315 * gram @ gram - 4.775 * gram
                x = 3.4445 * x + (x @ factor if is_tall else factor @ x)
            return x

        return [near(each) for each in matrices]

    def adam(self, updates: Sequence[Sequence[Any]], step: AdamStep) -> None:
        """Each update is a gradient, its variable, and the variable's two moments."""
        for gradient, *variables in updates:
            gradient = gradient if step.scale is None else gradient * step.scale
            if step.decay and (weights := variables[0]).shape.rank > 1:
                if step.is_decoupled:
                    # The backward pass may be reading the weights, until their gradient is there.
                    with tf.control_dependencies([gradient]):
                        weights.assign_sub(step.rate * step.decay * weights, read_value=False)
                else:
                    gradient += step.decay * weights
            tf.raw_ops.ResourceApplyAdam(
                **{k: x.handle for k, x in zip(("var", "m", "v"), variables, strict=True)},
                **{k: getattr(step, k) for k in ("beta1", "beta2", "epsilon")},
                beta1_power=step.beta1**step.count,
                beta2_power=step.beta2**step.count,
                lr=step.rate,
                grad=gradient,
            )


def tanh_gelu(x: tf.Tensor) -> tf.Tensor:
    return tf.nn.gelu(x, approximate=True)


def distances(queries: tf.Tensor, keys: tf.Tensor, reach: int) -> tf.Tensor:
    """[queries, keys]: how far each key lies after each query. Those are the last positions."""
    after = tf.range(keys) - (keys - queries + tf.range(queries))[:, None]
    return tf.clip_by_value(after, -reach, reach)


def add_bias(x: tf.Tensor, bias: tf.Tensor) -> tf.Tensor:
    """Adds a float32 vector to each row of x, and keeps the dtype of x.

    In bfloat16, `tf.nn.bias_add` would sum the bias's gradient in bfloat16 too, and a sum stops
    growing there once it is 256 times its terms.
    """
    return tf.cast(tf.nn.bias_add(tf.cast(x, tf.float32), bias), x.dtype)


def one_hot(ids: tf.Tensor, depth: Any, dtype: tf.DType = tf.float32) -> tf.Tensor:
    """Like `tf.one_hot`, whose new axis DTensor cannot split."""
    return tf.cast(tf.expand_dims(ids, -1) == tf.cast(tf.range(depth), ids.dtype), dtype)


def as_stores(x: KeysValues, first: Any = 0) -> KeysValues:
    """Turns keys and values with the batch first into stores, whose entries count from `first`."""
    (batch, time, _), width = tf.unstack(tf.shape(x.keys)), x.keys.shape[2]
    entries = tf.reshape(first + tf.range(batch * time), [batch, time])
    return KeysValues(tf.reshape(x.keys, [-1, width]), tf.reshape(x.values, [-1, width]), entries)


def conv2d(x: tf.Tensor, kernel: tf.Tensor, strides: Any, padding: Any) -> tf.Tensor:
    """Like `tf.nn.conv2d`, with every sum in float32."""
    if x.dtype == tf.bfloat16 and not isinstance(padding, str):
        # Given the padding's sizes, TensorFlow would take the gradients without oneDNN. They would
        # then be summed in bfloat16, and take twenty times as long.
        x, padding = tf.pad(x, padding), "VALID"
    return widely(lambda a, b: tf.nn.conv2d(a, b, strides, padding), x, kernel)


def _product(x: tf.Tensor, matrix: tf.Tensor, transposed: bool) -> tf.Tensor:
    return widely(lambda a, b: tf.matmul(a, b, transpose_b=transposed), x, matrix)


def widely(multiply: Callable, x: tf.Tensor, weights: tf.Tensor) -> tf.Tensor:
    """With no bfloat16 in hardware, TensorFlow would cut results, or sum them in bfloat16."""
    if x.dtype != tf.bfloat16 or runtime.bfloat16_is_faster() or is_under_xla():
        return multiply(x, weights)
    return tf.cast(multiply(tf.cast(x, tf.float32), tf.cast(weights, tf.float32)), tf.bfloat16)


def split_heads(x: tf.Tensor, head: int) -> tf.Tensor:
    """[batch, time, heads * head] to [batch, heads, time, head], unless it is that already."""
    if x.shape.rank == 4:
        return x
    batch, time, _ = tf.unstack(tf.shape(x))
    return tf.transpose(tf.reshape(x, [batch, time, x.shape[2] // head, head]), [0, 2, 1, 3])


def grouped_product(x: tf.Tensor, y: tf.Tensor, multiply: Callable = tf.matmul) -> tf.Tensor:
    """Multiplies [batch, heads, time, a] by [batch, kv_heads, a, b], with no copy of y."""
    heads, kv_heads = x.shape[1], y.shape[1]
    if heads == kv_heads:
        return multiply(x, y)
    batch, _, time, inner = tf.unstack(tf.shape(x))
    x = tf.reshape(x, [batch, kv_heads, time * heads // kv_heads, inner])
    product = multiply(x, y)
    return tf.reshape(product, [batch, heads, time, tf.shape(product)[3]])


def _row_mean(rows: tf.Tensor) -> tf.Tensor:
    return tf.reduce_mean(rows, 1, keepdims=True)


# Both gradients are written out, since the derived ones take twice the passes over memory.


@tf.custom_gradient
def _centered(rows: tf.Tensor) -> tuple[tf.Tensor, Callable]:
    return rows - _row_mean(rows), lambda upstream: upstream - _row_mean(upstream)


def _unit_rms(rows: tf.Tensor, epsilon: float) -> tf.Tensor:
    @tf.custom_gradient
    def normalize(x: tf.Tensor) -> tuple[tf.Tensor, Callable]:
        inverse = tf.math.rsqrt(_row_mean(tf.square(x)) + epsilon)
        y = x * inverse
        return y, lambda upstream: (upstream - y * _row_mean(upstream * y)) * inverse

    return normalize(rows)
