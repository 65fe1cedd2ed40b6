"""The primitives that layers call, and the one place that chooses what runs them.

`Plain` states each primitive in TensorFlow's own ops: those are the twins. The other back ends
override the ones for which they have a form of their own.
"""

from typing import Any, cast

from t2t import runtime
from t2t.backend.compiled import Compiled, OnGpu
from t2t.backend.kernels import Kernels
from t2t.backend.mesh import OnMesh
from t2t.backend.plain import Plain
from t2t.distribute import placement
from t2t.ops import compiling, fused


def chosen() -> Plain:
    """The back end of the trace, or the eager call, that is under way."""
    if placement.current().is_mesh:
        return OnMesh()
    if library := fused.kernels():
        return Kernels(library)
    return Compiled() if compiling.is_under_xla() else OnGpu() if runtime.has_gpu() else Plain()


def prefers_xla() -> bool:
    """Whether a search is faster compiled, as it is where our fused kernels do not run."""
    return runtime.has_gpu()


class _Chosen:
    def __getattr__(self, name: str) -> Any:
        return getattr(chosen(), name)


primitives = cast(Plain, _Chosen())
