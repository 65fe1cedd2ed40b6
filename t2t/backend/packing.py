"""How the sides of products are rounded, and weights that are packed once for a whole search."""

import contextlib
import contextvars
import dataclasses
from collections.abc import Callable, Iterator
from typing import Any

import tensorflow as tf

CURRENT: contextvars.ContextVar["PackedWeights | None"] = contextvars.ContextVar("", default=None)
IN_INT16 = contextvars.ContextVar("in_int16", default=False)


@contextlib.contextmanager
def in_int16(is_on: bool) -> Iterator[None]:
    """The kernel of `linear` multiplies in 16-bit fixed point, both ways. The twin is as ever."""
    token = IN_INT16.set(is_on)
    try:
        yield
    finally:
        IN_INT16.reset(token)


@dataclasses.dataclass(frozen=True)
class PackedWeights:
    """The packed forms of a model's variables.

    Attributes:
        is_int8: Otherwise a matrix takes the precision of what it is multiplied by.
        outside: Leaves the loop that is being traced, for the place where they are made.
        made: Those made so far.
    """

    is_int8: bool
    outside: Callable[[], contextlib.AbstractContextManager[Any]]
    made: dict[Any, Any]

    def once(self, make: Callable[..., Any], variable: tf.Variable, *options: Any) -> Any:
        if (key := (make, variable.ref(), *options)) not in self.made:
            with self.outside():
                self.made[key] = make(variable, *options)
        return self.made[key]

    @contextlib.contextmanager
    def in_use(self) -> Iterator[None]:
        """For the primitives that are traced inside, which then have no gradient."""
        token = CURRENT.set(self)
        try:
            yield
        finally:
            CURRENT.reset(token)
