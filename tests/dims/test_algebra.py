import dataclasses

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from t2t.dims import Dim, axis_of, check_distinct

a, b, c, time = Dim("a", 3), Dim("b", 5), Dim("c", 2), Dim("time")


@pytest.mark.parametrize(("a", "b"), [(a, b), (time, b), (a, time), (a + c, b * c)])
def test_the_laws(a, b):
    assert 2 * a == a + a
    assert a * 2 != 2 * a
    assert a + b != b + a
    assert a * b != b * a
    assert a + b - b == a
    assert a + b - a != b
    assert (a + b) * 2 == a * 2 + b * 2
    assert a * b + b == (a + 1) * b
    assert (a * b) // b == a
    assert (b * a) // b != a
    assert a.ceildiv(2).ceildiv(3) == a.ceildiv(6)
    assert a // 2 // 3 == a // 6 != a.ceildiv(6)
    assert hash(2 * a) == hash(a + a)


expressions = st.recursive(
    st.sampled_from([a, b, c]).map(lambda dim: (dim, dim.size)),
    lambda inner: st.one_of(
        st.tuples(inner, inner).map(lambda p: (p[0][0] + p[1][0], p[0][1] + p[1][1])),
        st.tuples(inner, inner).map(lambda p: (p[0][0] * p[1][0], p[0][1] * p[1][1])),
        st.tuples(inner, st.integers(1, 3)).map(lambda p: (p[1] * p[0][0], p[0][1] * p[1])),
        st.tuples(inner, st.integers(1, 3)).map(lambda p: (p[0][0] * p[1], p[0][1] * p[1])),
        st.tuples(inner, st.integers(1, 3)).map(lambda p: (p[0][0] + p[1], p[0][1] + p[1])),
    ),
    max_leaves=4,
)


@settings(max_examples=300)
@given(expressions, expressions, expressions)
def test_the_laws_hold_for_any_expressions(first, second, third):
    (x, m), (y, n), (z, _) = first, second, third
    assert (x.size, (x // y).size, x.ceildiv(y).size) == (m, m // n, -(-m // n))
    assert (x + y) + z == x + (y + z)
    assert (x * y) * z == x * (y * z)
    assert (x + y) * z == x * z + y * z
    assert x + y - y == x
    assert (x * y) // y == x
    assert sum(part.size for part in x.parts) == m


def test_sizes_follow_from_lengths():
    subsampled = (time - 2).ceildiv(3)
    assert subsampled.size is None
    assert subsampled.size_given({time: np.array([3, 5, 6, 20])}).tolist() == [1, 1, 2, 6]
    with pytest.raises(ValueError, match="needs a dynamic dim"):
        (time * Dim("other")).size_given({time: 3})


def test_parts_and_names():
    assert (2 * a + b).parts == (a, a, b)
    assert (a * (b + c) + 1).name == "a*(b+c)+1"


def test_misuse():
    with pytest.raises(dataclasses.FrozenInstanceError):
        a.match_priority = 4
    with pytest.raises(ValueError, match="negative"):
        Dim("a", -1)
    with pytest.raises(ValueError, match="shorter"):
        a - b
    with pytest.raises(ZeroDivisionError):
        a // 0
    with pytest.raises(ValueError, match="occurs twice"):
        check_distinct([a, b, a])
    assert axis_of([a, a.with_priority(1)], a) == 1
    assert Dim("a", 4) != a
