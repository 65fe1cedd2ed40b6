"""`Dim` and its arithmetic.

Two dims are equal when they lay out their elements in the same way, so neither `+` (concatenation)
nor `*` (merging, left outermost) commutes. Every dim is kept as a sum of products:

- `*` distributes from the right only. A sum on the right of a product stays one factor, the last.
- Neighbouring numbers in a product multiply, and neighbouring equal terms add their counts.
- A difference or quotient that does not cancel stays one opaque factor.
"""

from __future__ import annotations

import dataclasses
import functools
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple


@dataclasses.dataclass(frozen=True)
class _Atom:
    name: str
    size: int | None


@dataclasses.dataclass(frozen=True)
class _Group:
    terms: _Terms


@dataclasses.dataclass(frozen=True)
class _Operation:
    symbol: str
    left: _Terms
    right: _Terms


_Factor = int | _Atom | _Group | _Operation


class _Term(NamedTuple):
    """`copies` of a product, one after another. The first factor is never a number."""

    copies: int
    factors: tuple[_Factor, ...]


_Terms = tuple[_Term, ...]

_OPERATIONS: dict[str, Callable[[Any, Any], Any]] = {
    "-": operator.sub,
    "//": operator.floordiv,
    "ceildiv": lambda left, right: (left + right - 1) // right,
}


@dataclasses.dataclass(frozen=True, init=False, repr=False)
class Dim:
    """A name and a size. A size of None is dynamic: it is known only from a tensor.

    `match_priority` tells two copies of one dim apart within a tensor, as in a square weight. It
    plays no part in equality.

    Args:
        name: What layouts and messages call it.
        size: A whole number, or None.
        match_priority: Of two copies, the higher is contracted.
    """

    _terms: _Terms
    match_priority: int = dataclasses.field(compare=False)

    def __init__(self, name: str, size: int | None = None, match_priority: int = 0) -> None:
        if size is not None and (size := operator.index(size)) < 0:
            raise ValueError(f"The size of dim {name!r} must not be negative, but is {size}.")
        vars(self).update(_terms=_single(_Atom(name, size)), match_priority=match_priority)

    @property
    def name(self) -> str:
        """The name as given, or the expression that made this dim."""
        return _spell(self._terms)

    @functools.cached_property
    def size(self) -> int | None:
        return _evaluate(self._terms, {})

    @property
    def parts(self) -> tuple[Dim, ...]:
        """The dims whose concatenation this is: `(2 * a + b).parts == (a, a, b)`."""
        parts: list[Dim] = []
        for term in self._terms:
            if term.factors:
                parts += [_dim((_Term(1, term.factors),))] * term.copies
            else:
                parts.append(_dim((term,)))
        return tuple(parts)

    @property
    def factors(self) -> tuple[Dim, ...]:
        """The dims whose merging this is: `(a * b).factors == (a, b)`."""
        match self._terms:
            case (_Term(1, factors),) if factors:
                return tuple(_dim(_factor_terms(factor)) for factor in factors)
        return (self,)

    @property
    def outermost(self) -> Dim:
        """The first factor of a product: `(a * b).outermost == a`. Any other dim is its own."""
        return self.factors[0]

    def size_given(self, sizes: Mapping[Dim, Any]) -> Any:
        """The size where plain dims take `sizes`, which may be tensors of lengths.

        Args:
            sizes: By dim.
        """
        size = _evaluate(self._terms, {dim._terms: value for dim, value in sizes.items()})
        if size is None:
            raise ValueError(f"The size of {self} needs a dynamic dim that is not in {[*sizes]}.")
        return size

    def with_priority(self, match_priority: int) -> Dim:
        return _dim(self._terms, match_priority)

    def __add__(self, other: Dim | int) -> Dim:
        return _dim(_add(self._terms + _terms_of(other)))

    def __radd__(self, other: int) -> Dim:
        return _dim(_add(_terms_of(other) + self._terms))

    def __mul__(self, other: Dim | int) -> Dim:
        return _dim(_multiply(self._terms, _terms_of(other)))

    def __rmul__(self, other: int) -> Dim:
        return _dim(_multiply(_terms_of(other), self._terms))

    def __sub__(self, other: Dim | int) -> Dim:
        """Takes `other` off the end."""
        right = _terms_of(other)
        rest = _without_suffix(self._terms, right)
        result = _dim(_single(_Operation("-", self._terms, right)) if rest is None else rest)
        if result.size is not None and result.size < 0:
            raise ValueError(f"{self} is shorter than {other}.")
        return result

    def __floordiv__(self, other: Dim | int) -> Dim:
        """Takes the inner factor `other` away, rounding down."""
        return self._divide("//", _terms_of(other))

    def ceildiv(self, other: Dim | int) -> Dim:
        """Like `//`, rounding up: the length after subsampling with padding.

        Args:
            other: The divisor.
        """
        return self._divide("ceildiv", _terms_of(other))

    def _divide(self, symbol: str, right: _Terms) -> Dim:
        if _evaluate(right, {}) == 0:
            raise ZeroDivisionError(f"Cannot divide {self} by a dim of size 0.")
        left = self._terms
        match left:
            case (_Term(1, (_Operation() as inner,)),) if inner.symbol == symbol:
                left, right = inner.left, _multiply(right, inner.right)
        quotient = _exact_quotient(left, right)
        return _dim(_single(_Operation(symbol, left, right)) if quotient is None else quotient)

    def __repr__(self) -> str:
        priority = f", match_priority={self.match_priority}" if self.match_priority else ""
        return f"Dim({self.name!r}, {self.size}{priority})"


def check_distinct(dims: Sequence[Dim]) -> None:
    """Refuses a dim that occurs twice, unless the two differ in `match_priority`.

    Args:
        dims: Those of a tensor.
    """
    seen = set()
    for dim in dims:
        if (dim, dim.match_priority) in seen:
            raise ValueError(
                f"{dim} occurs twice in {list(dims)}. Use two dims, or tell them apart with "
                "`with_priority`."
            )
        seen.add((dim, dim.match_priority))


def axis_of(dims: Sequence[Dim], dim: Dim) -> int:
    """The axis that holds `dim`. Of two such axes, the one with the higher `match_priority`.

    Args:
        dims: Those of a tensor.
        dim: One of them.
    """
    check_distinct(dims)
    axes = [axis for axis, candidate in enumerate(dims) if candidate == dim]
    if not axes:
        raise ValueError(f"{dim} is not among {list(dims)}.")
    return max(axes, key=lambda axis: dims[axis].match_priority)


def _dim(terms: _Terms, match_priority: int = 0) -> Dim:
    dim = object.__new__(Dim)
    vars(dim).update(_terms=terms, match_priority=match_priority)
    return dim


def _single(factor: _Factor) -> _Terms:
    return (_Term(1, (factor,)),)


def _terms_of(value: Dim | int) -> _Terms:
    if isinstance(value, Dim):
        return value._terms
    if operator.index(value) < 0:
        raise ValueError(f"A size must not be negative, but is {value}.")
    return _add((_Term(value, ()),))


def _add(terms: Sequence[_Term]) -> _Terms:
    merged: list[_Term] = []
    for term in terms:
        if merged and merged[-1].factors == term.factors:
            merged[-1] = _Term(merged[-1].copies + term.copies, term.factors)
        elif term.copies:
            merged.append(term)
    return tuple(merged)


def _multiply(left: _Terms, right: _Terms) -> _Terms:
    return _add([term for outer in left for term in _term_times(outer, right)] if right else [])


def _term_times(term: _Term, right: _Terms) -> _Terms:
    if not term.factors:
        if len(right) == 1:
            return (_Term(term.copies * right[0].copies, right[0].factors),)
        return _add(right * term.copies)
    *outer, last = term.factors
    if isinstance(last, _Group):
        right = _multiply(last.terms, right)
    elif isinstance(last, int):
        right = _multiply(_terms_of(last), right)
    else:
        outer.append(last)
    if len(right) > 1:
        return (_Term(term.copies, (*outer, _Group(right))),)
    copies, factors = right[0]
    return (_Term(term.copies, (*outer, *([copies] if copies > 1 else []), *factors)),)


def _without_suffix(left: _Terms, right: _Terms) -> _Terms | None:
    """Returns the x for which `x + right == left`, if there is one."""
    start = len(left) - len(right)
    if not right or start < 0:
        return None if right else left
    copies = left[start].copies - right[0].copies
    rest = _add((*left[:start], _Term(max(copies, 0), left[start].factors)))
    return rest if _add(rest + right) == left else None


def _exact_quotient(left: _Terms, right: _Terms) -> _Terms | None:
    """Returns the x for which `x * right == left`, if there is one. It works from the end."""
    quotient: _Terms = ()
    while left:
        for candidate in _last_terms_of_quotient(left[-1], right):
            rest = _without_suffix(left, _term_times(candidate, right))
            if rest is not None:
                left, quotient = rest, (candidate, *quotient)
                break
        else:
            return None
    return _add(quotient)


def _last_terms_of_quotient(term: _Term, right: _Terms) -> list[_Term]:
    """Guesses at the terms that, times `right`, end in `term`."""
    copies, factors = term
    guesses: list[_Term] = []
    for cut in range(len(factors), 0, -1):
        outer, inner = (_Term(copies, factors[:cut]),), _terms_of(1)
        for factor in factors[cut:]:
            inner = _multiply(inner, _factor_terms(factor))
        if quotient := _exact_quotient(inner, right):
            guesses += _multiply(outer, quotient)
    if len(right) == 1 and copies >= right[0].copies:
        guesses.append(_Term(copies // right[0].copies, ()))
    return [*guesses, _Term(1, ())]


def _factor_terms(factor: _Factor) -> _Terms:
    if isinstance(factor, _Group):
        return factor.terms
    return _terms_of(factor) if isinstance(factor, int) else _single(factor)


def _evaluate(terms: _Terms, sizes: Mapping[_Terms, Any]) -> Any:
    """The size of a sum, or None where it depends on an unknown one."""
    total = 0
    for copies, factors in terms:
        product = copies
        for factor in factors:
            size = _evaluate_factor(factor, sizes)
            if size is None:
                return None
            product = product * size
        total = total + product
    return total


def _evaluate_factor(factor: _Factor, sizes: Mapping[_Terms, Any]) -> Any:
    if isinstance(factor, int):
        return factor
    if isinstance(factor, _Atom):
        return sizes.get(_single(factor), factor.size)
    if isinstance(factor, _Group):
        return _evaluate(factor.terms, sizes)
    left, right = _evaluate(factor.left, sizes), _evaluate(factor.right, sizes)
    return None if left is None or right is None else _OPERATIONS[factor.symbol](left, right)


def _spell(terms: _Terms) -> str:
    def spell_factor(factor: _Factor) -> str:
        if isinstance(factor, _Operation):
            return f"(({_spell(factor.left)}) {factor.symbol} ({_spell(factor.right)}))"
        if isinstance(factor, _Group):
            return f"({_spell(factor.terms)})"
        return factor.name if isinstance(factor, _Atom) else str(factor)

    products = [
        factors if copies == 1 and factors else (copies, *factors) for copies, factors in terms
    ]
    return "+".join("*".join(map(spell_factor, product)) for product in products) or "0"


BATCH = Dim("batch")
