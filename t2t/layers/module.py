"""Module, which owns variables by path, and Context, which a call carries in place of any mode."""

import contextlib
import contextvars
import dataclasses
import hashlib
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from t2t.dims import Dim, check_distinct
from t2t.distribute.placement import ONE_DEVICE, Parameter, Placement, current
from t2t.errors import UserError
from t2t.state import Slot

__all__ = ["Context", "Module", "glorot", "normal", "ones", "zeros"]

Initializer = Callable[[np.random.Generator, tuple[int, ...]], np.ndarray]

_SEED: contextvars.ContextVar[int] = contextvars.ContextVar("seed", default=0)


def zeros(random: np.random.Generator, shape: tuple[int, ...]) -> np.ndarray:
    """The initializer of all zeros.

    Args:
        random: The variable's own generator, which every initializer is given.
        shape: The shape of the array to return.
    """
    return np.zeros(shape)


def ones(random: np.random.Generator, shape: tuple[int, ...]) -> np.ndarray:
    """The initializer of all ones.

    Args:
        random: The variable's own generator, which every initializer is given.
        shape: The shape of the array to return.
    """
    return np.ones(shape)


def normal(stddev: float) -> Initializer:
    """Returns an initializer that draws from a normal distribution around 0.

    Args:
        stddev: Its standard deviation.
    """
    return lambda random, shape: stddev * random.standard_normal(shape, np.float32)


def glorot(gain: float = 1.0) -> Initializer:
    """Returns a uniform initializer, for a variable whose last dim is its outputs.

    Args:
        gain: The variance, times the mean of fan-in and fan-out (Glorot and Bengio, 2010).
    """

    def initialize(random: np.random.Generator, shape: tuple[int, ...]) -> np.ndarray:
        limit = math.sqrt(6 * gain / (math.prod(shape[:-1]) + shape[-1]))
        return limit * (2 * random.random(shape, np.float32) - 1)

    return initialize


@contextlib.contextmanager
def initialized_from(seed: int, placement: Placement = ONE_DEVICE) -> Iterator[None]:
    """For the variables made inside. Each one's value depends only on the seed and its own path."""
    token = _SEED.set(seed)
    try:
        with placement.in_use():
            yield
    finally:
        _SEED.reset(token)


def overrides(layer: object, base: type, *methods: str) -> bool:
    """Whether a layer has its own version of any of these methods, which no kernel may skip."""
    return any(
        getattr(getattr(layer, x), "__func__", None) is not getattr(base, x) for x in methods
    )


def _hash(*parts: object) -> int:
    """31 bits, since XLA keeps only 32 of each half of a stateless seed."""
    return int.from_bytes(hashlib.sha256(repr(parts).encode()).digest()[:4]) >> 1


@dataclasses.dataclass(frozen=True)
class Lora:
    """Which layers get a low-rank adapter (Hu et al., 2021). Only those and `whole` then train."""

    rank: int
    alpha: float
    targets: Sequence[str]  # The names of Dense layers.
    whole: Sequence[str]  # The names of a model's own children.

    PARTS = "lora_a", "lora_b"

    def trains(self, path: str) -> bool:
        return path.rpartition("/")[2] in self.PARTS or path.partition("/")[0] in self.whole


@dataclasses.dataclass
class Inventory:
    """What a root module and all below it have declared, by path."""

    parameters: dict[str, Parameter] = dataclasses.field(default_factory=dict)
    slots: dict[str, Slot] = dataclasses.field(default_factory=dict)
    placement: Placement = dataclasses.field(default_factory=current)
    is_closed: bool = False
    lora: Lora | None = None
    # Once the weights will change no more, their packed forms are kept here.
    packed: dict[Any, Any] | None = None
    # All that the model was built from. It is set only where nothing can change the model later.
    identity: str = ""


class Module(tf.Module):
    """A layer. It takes its parent and a name, and makes all its variables in its constructor.

    Args:
        parent: The layer or model that owns it. Only a root has none.
        name: Its part of the path.
    """

    def __init__(self, parent: "Module | None" = None, name: str = "") -> None:
        super().__init__()
        self.path: str = name if parent is None else parent._path_of(name)
        self.inventory: Inventory = Inventory() if parent is None else parent.inventory

    def param(
        self, name: str, dims: Sequence[Dim], init: Initializer, *, trainable: bool = True
    ) -> tf.Variable:
        """Makes a float32 variable. `init(random, shape)` returns its value as a NumPy array.

        Args:
            name: Its part of the path.
            dims: Static dims, one for each axis.
            init: Such as `zeros` or `glorot()`.
            trainable: False for a statistic.
        """
        return self._param(name, dims, init, trainable, pads=False)

    def _param(
        self, name: str, dims: Sequence[Dim], init: Initializer, trainable: bool, pads: bool
    ) -> tf.Variable:
        path = self._claim(name)
        check_distinct(dims)
        shape = tuple(dim.size for dim in dims if dim.size is not None)
        if len(shape) < len(dims):
            raise UserError(f"The variable {path} needs static dims, but has {list(dims)}.")

        def value() -> np.ndarray:
            array = np.asarray(init(np.random.default_rng([_SEED.get(), _hash(path)]), shape), "f")
            if array.shape != shape:
                raise UserError(f"The initializer of {path} gave shape {array.shape}, not {shape}.")
            return array

        trainable &= not self.inventory.lora or self.inventory.lora.trains(path)
        parameter = self.inventory.placement.parameter(path, dims, value, trainable, pads)
        self.inventory.parameters[path] = parameter
        return parameter.variable

    def scope(self, name: str) -> "Module":
        """A parent for layers and variables that belong together.

        Args:
            name: Its part of the path.
        """
        return Module(self, name)

    def slot(self, name: str, dims: Sequence[Dim]) -> Slot:
        """Declares a tensor of decoding state. `dims` includes `BATCH`.

        Args:
            name: Its part of the path.
            dims: A dynamic one, other than the batch, starts empty.
        """
        return self._declare(Slot(self._claim(name), tuple(dims)))

    def _declare(self, slot: Slot) -> Slot:
        self.inventory.slots[slot.path] = slot
        return slot

    def _path_of(self, name: str) -> str:
        if not name.isidentifier():
            raise UserError(f"Name a module or variable like a Python variable, not {name!r}.")
        return f"{self.path}/{name}" if self.path else name

    def _claim(self, name: str) -> str:
        path = self._path_of(name)
        if self.inventory.is_closed:
            raise UserError(f"{path} is made after the model was built. Make it in a constructor.")
        if path in self.inventory.parameters or path in self.inventory.slots:
            raise UserError(f"{path} is made twice. Give each layer and variable its own name.")
        return path


class Heatmap(NamedTuple):
    """What a layer shows of one call, for `--picture_dir`."""

    kind: str  # "self_attention", "cross_attention" or "halting".
    path: str
    values: tf.Tensor


@dataclasses.dataclass
class Notes:
    """What the layers of one call hand back beside their outputs. Sums of one name add up."""

    losses: list[tuple[str, Any, Any]] = dataclasses.field(default_factory=list)
    metrics: list[tuple[str, Any, Any]] = dataclasses.field(default_factory=list)
    updates: list[tuple[tf.Variable, tf.Tensor]] = dataclasses.field(default_factory=list)
    code_counts: list[tuple[str, tf.Tensor]] = dataclasses.field(default_factory=list)
    heatmaps: list[Heatmap] | None = None  # Layers add theirs only where a list is given.
    shows_self_attention: bool = True
    encoded: list[Any] = dataclasses.field(default_factory=list)  # For auxiliary losses.


@dataclasses.dataclass
class Context:
    """The circumstances of one call. Make a new one for each.

    Attributes:
        training: Whether dropout is on.
        dtype: Of activations. Variables, norms, softmax and losses stay float32.
        step: The number of the update being computed, from 1.
        seed: The run's seed.
        batch_index: Tells apart all the batches of a run, also those within one update.
        static_shapes: Set under XLA and on a mesh, where no shape may depend on a value.
        placement: Sums statistics over replicas, and splits activations on a mesh.
        mask: [batch, time], false in the padding of the sequence at hand. None if it has none.
        segment_starts: In packed rows, [batch, time]: where each position's own text starts.
        crops: Outside training, how many crops of an image are averaged.
        is_step: Set where a search adds positions. It never uses a state twice.
        notes: What layers hand back beside their outputs.
        draws: Counts the seeds that were given out.
    """

    training: bool = False
    dtype: tf.DType = tf.float32
    step: Any = 0
    seed: int = 0
    batch_index: Any = 0
    static_shapes: bool = False
    placement: Placement = ONE_DEVICE
    mask: tf.Tensor | None = None
    segment_starts: tf.Tensor | None = None
    crops: int = 1
    is_step: bool = False
    notes: Notes = dataclasses.field(default_factory=Notes, repr=False)
    draws: list[None] = dataclasses.field(default_factory=list, repr=False)

    def next_seed(self, shared: bool = False) -> tf.Tensor:
        """A new seed for one `tf.random.stateless_*` call. Unless `shared`, replicas' differ.

        Args:
            shared: Whether all replicas get the same.
        """
        self.draws.append(None)
        key = _hash(self.seed, len(self.draws) - 1)
        return self._seed(key if shared else key ^ self.placement.replica())

    def seed_of(self, purpose: object) -> tf.Tensor:
        """A seed that is the same wherever this call asks for it, and on every replica.

        Args:
            purpose: Any value that has a stable `repr`.
        """
        return self._seed(_hash(self.seed, purpose))

    def _seed(self, key: Any) -> tf.Tensor:
        return tf.stack([key, tf.cast(self.batch_index, tf.int32)])

    def over(self, mask: tf.Tensor, segment_starts: tf.Tensor | None = None) -> "Context":
        """The same call, for the layers that work on one sequence.

        Args:
            mask: bool [batch, time].
            segment_starts: [batch, time] for packed rows.
        """
        return dataclasses.replace(self, mask=mask, segment_starts=segment_starts)

    def add_loss(self, name: str, total: Any, count: Any) -> None:
        """Adds `total / count` to what training minimises.

        Args:
            name: Losses of one name add up.
            total: A scalar.
            count: A scalar.
        """
        self.notes.losses.append((name, total, count))

    def add_metric(self, name: str, total: Any, count: Any) -> None:
        """Has evaluation report `total / count`, each summed over the whole split.

        Args:
            name: Metrics of one name add up.
            total: A scalar.
            count: A scalar.
        """
        self.notes.metrics.append((name, total, count))

    def update(self, variable: tf.Variable, value: tf.Tensor) -> None:
        """Has the trainer assign a statistic after this batch, unless it is frozen.

        Args:
            variable: One that `Module.param` made.
            value: Its next value.
        """
        self.notes.updates.append((variable, value))
