"""Helpers that take a plain tensor with its dims, as a pair, and return another such pair.

The order of a tensor's axes never changes what a helper computes.
"""

import functools
import itertools
import math
import operator
import string
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import tensorflow as tf

from t2t.dims.algebra import Dim, axis_of, check_distinct

Pair = tuple[tf.Tensor, Sequence[Dim]]

_PACKINGS = itertools.count()


class Named(NamedTuple):
    """A tensor and the dim of each of its axes.

    Attributes:
        tensor: Any tensor.
        dims: One for each axis.
    """

    tensor: tf.Tensor
    dims: tuple[Dim, ...]

    def arranged(self, dims: Sequence[Dim]) -> tf.Tensor:
        """Returns the tensor with its axes in the order of `dims`.

        Args:
            dims: Its own dims, in any order.
        """
        check_distinct(dims)
        if len(dims) != len(self.dims):
            raise ValueError(f"Cannot arrange {list(self.dims)} as {list(dims)}.")
        order = _axes(self.dims, dims)
        return self.tensor if order == sorted(order) else tf.transpose(self.tensor, order)


class Packing(NamedTuple):
    """Which frames `pack` kept. `dim` is the new batch dim that runs over them.

    Attributes:
        dim: The new dim.
        source_dims: Those of the mask.
        source_shape: Their sizes.
        indices: [kept], into the flattened source dims.
    """

    dim: Dim
    source_dims: tuple[Dim, ...]
    source_shape: tf.Tensor
    indices: tf.Tensor


def dot(left: Pair, right: Pair, over: Dim | Sequence[Dim]) -> Named:
    """Contracts the dims `over`, wherever they lie. Other dims in both tensors are batch dims.

    The result has the remaining dims of `left`, then those that only `right` has.

    Args:
        left: A tensor and its dims.
        right: Another.
        over: One dim or several, which both have.
    """
    a, b = _named(left), _named(right)
    letters = iter(string.ascii_letters)
    a_letters = [next(letters) for _ in a.dims]
    b_letters = [next(letters) for _ in b.dims]
    a_summed, b_summed = _axes(a.dims, _listed(over)), _axes(b.dims, _listed(over))
    for i, j in zip(a_summed, b_summed, strict=True):
        b_letters[j] = a_letters[i]
    kept = {a_letters[i]: dim for i, dim in enumerate(a.dims) if i not in a_summed}
    shared = {(dim, dim.match_priority): letter for letter, dim in kept.items()}
    for j, dim in enumerate(b.dims):
        if j not in b_summed:
            b_letters[j] = shared.get((dim, dim.match_priority), b_letters[j])
            kept[b_letters[j]] = dim
    # The einsum kernel folds a transpose into the matrix product wherever the layout allows.
    equation = f"{''.join(a_letters)},{''.join(b_letters)}->{''.join(kept)}"
    return _named((tf.einsum(equation, a.tensor, b.tensor), tuple(kept.values())))


def softmax(x: Pair, over: Dim, mask: Pair | None = None) -> Named:
    """Normalises along `over`. Where `mask` is false the result is 0.

    Args:
        x: A tensor and its dims.
        over: One of its dims.
        mask: A bool tensor and its dims, or None.
    """
    tensor, dims = _named(x)
    axis = axis_of(dims, over)
    if mask is None:
        return Named(tf.nn.softmax(tensor, axis), dims)
    keep = _broadcastable(_named(mask), dims)
    weights = tf.nn.softmax(tf.where(keep, tensor, tensor.dtype.min), axis)
    return Named(tf.where(keep, weights, tf.zeros((), tensor.dtype)), dims)


def reduce(
    x: Pair, over: Dim | Sequence[Dim], reducer: Callable[..., tf.Tensor] = tf.reduce_sum
) -> Named:
    """Removes the dims `over` with `reducer(tensor, axes)`, such as `tf.reduce_max`.

    Args:
        x: A tensor and its dims.
        over: One dim or several.
        reducer: By default it sums.
    """
    tensor, dims = _named(x)
    axes = _axes(dims, _listed(over))
    return Named(reducer(tensor, axes), tuple(d for i, d in enumerate(dims) if i not in axes))


def merge(x: Pair, parts: Sequence[Dim]) -> Named:
    """Joins `parts`, first outermost, into their product, at the place of the earliest of them.

    Args:
        x: A tensor and its dims.
        parts: Some of its dims.
    """
    named = _named(x)
    axes = _axes(named.dims, parts)
    others = [dim for axis, dim in enumerate(named.dims) if axis not in axes]
    before, after = others[: min(axes)], others[min(axes) :]
    tensor = named.arranged([*before, *(named.dims[axis] for axis in axes), *after])
    shape, start, end = _shape(tensor), len(before), len(before) + len(axes)
    tensor = tf.reshape(tensor, [*shape[:start], math.prod(shape[start:end]), *shape[end:]])
    return _named((tensor, (*before, functools.reduce(operator.mul, parts), *after)))


def split(x: Pair, dim: Dim, parts: Sequence[Dim]) -> Named:
    """Undoes `merge`. At most one of `parts` may be dynamic.

    Args:
        x: A tensor and its dims.
        dim: One of its dims.
        parts: Its factors, the outermost first.
    """
    tensor, dims = _named(x)
    axis, shape = axis_of(dims, dim), _shape(tensor)
    static = [part.size for part in parts if part.size is not None]
    known = math.prod(static)
    if len(parts) - len(static) > 1:
        raise ValueError(f"Cannot split into more than one dynamic dim: {list(parts)}.")
    if dim.size is not None and (
        dim.size % known if len(static) < len(parts) else dim.size - known
    ):
        raise ValueError(f"{dim} does not split into {list(parts)}.")
    sizes = [shape[axis] // known if part.size is None else part.size for part in parts]
    tensor = tf.reshape(tensor, [*shape[:axis], *sizes, *shape[axis + 1 :]])
    return _named((tensor, (*dims[:axis], *parts, *dims[axis + 1 :])))


def pack(x: Pair, mask: Pair | Packing) -> tuple[Named, Packing]:
    """Flattens the frames where `mask` is true into one new dim, which comes first.

    Frames follow the order of the mask's dims. Pass the Packing that one call returns in place of
    the mask, and another tensor gets the same dim.

    Args:
        x: A tensor and its dims.
        mask: A bool tensor and its dims, or a `Packing`.
    """
    packing = mask if isinstance(mask, Packing) else _packing(_named(mask))
    named = _named(x)
    axes = _axes(named.dims, packing.source_dims)
    others = [dim for axis, dim in enumerate(named.dims) if axis not in axes]
    tensor = named.arranged([*(named.dims[axis] for axis in axes), *others])
    frames = tf.reshape(tensor, [-1, *_shape(tensor)[len(axes) :]])
    return _named((tf.gather(frames, packing.indices), (packing.dim, *others))), packing


def unpack(x: Pair, packing: Packing) -> Named:
    """Puts packed frames back in their places, with zeros in the others.

    Args:
        x: A tensor and its dims.
        packing: What `pack` returned.
    """
    named = _named(x)
    others = [dim for dim in named.dims if dim != packing.dim]
    frames = named.arranged([packing.dim, *others])
    rest = _shape(frames)[1:]
    flat = tf.scatter_nd(
        packing.indices[:, None], frames, [tf.reduce_prod(packing.source_shape), *rest]
    )
    tensor = tf.reshape(flat, [*tf.unstack(packing.source_shape), *rest])
    return _named((tensor, (*packing.source_dims, *others)))


def _packing(mask: Named) -> Packing:
    indices = tf.cast(tf.where(tf.reshape(mask.tensor, [-1]))[:, 0], tf.int32)
    # Two masks keep different frames, so each packing has a dim of its own.
    dim = Dim(f"packed_{next(_PACKINGS)}")
    return Packing(dim, mask.dims, tf.shape(mask.tensor), indices)


def _named(pair: Pair) -> Named:
    tensor, dims = tf.convert_to_tensor(pair[0]), tuple(pair[1])
    check_distinct(dims)
    if not tensor.shape.is_compatible_with([dim.size for dim in dims]):
        raise ValueError(f"A tensor of shape {tensor.shape} does not have the dims {list(dims)}.")
    return Named(tensor, dims)


def _listed(dims: Dim | Sequence[Dim]) -> Sequence[Dim]:
    return [dims] if isinstance(dims, Dim) else dims


def _axes(dims: Sequence[Dim], wanted: Sequence[Dim]) -> list[int]:
    """The axis of each wanted dim. Where one is wanted twice, priorities pair the copies up."""
    check_distinct(wanted)
    free, axes = dict(enumerate(dims)), {}
    for index in sorted(range(len(wanted)), key=lambda i: -wanted[i].match_priority):
        axes[index] = list(free)[axis_of(list(free.values()), wanted[index])]
        del free[axes[index]]
    return [axes[index] for index in range(len(wanted))]


def _shape(tensor: tf.Tensor) -> list[Any]:
    """Each size as a number where it is static, and as a tensor otherwise."""
    return [tf.shape(tensor)[i] if size is None else size for i, size in enumerate(tensor.shape)]


def _broadcastable(x: Named, dims: Sequence[Dim]) -> tf.Tensor:
    axes = _axes(dims, x.dims)
    tensor = tf.transpose(x.tensor, sorted(range(len(axes)), key=axes.__getitem__))
    return tensor[tuple(slice(None) if axis in axes else None for axis in range(len(dims)))]
