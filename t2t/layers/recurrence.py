"""Recurrence in depth (Dehghani et al., 2019), with adaptive computation time (Graves, 2016)."""

import dataclasses
from collections.abc import Callable

import numpy as np
import tensorflow as tf

from t2t.backend.plain import add_bias
from t2t.dims import Dim
from t2t.layers import positions
from t2t.layers.dense import Dense
from t2t.layers.module import Context, Heatmap, Module, normal
from t2t.state import State

Blocks = Callable[[tf.Tensor, State], tuple[tf.Tensor, State]]
StepSignal = Callable[[tf.Tensor, int], tf.Tensor]


class LearnedSteps(Module):
    """Adds a learned vector for each step."""

    def __init__(self, parent: Module, name: str, steps: Dim, hidden: Dim) -> None:
        super().__init__(parent, name)
        self.scale = (hidden.size or 1) ** 0.5
        self.vectors = self.param("vectors", [steps, hidden], normal(1 / self.scale))

    def __call__(self, x: tf.Tensor, step: int) -> tf.Tensor:
        return add_bias(x, self.vectors[step] * self.scale)


def sinusoid_steps(parent: Module, name: str, steps: Dim, hidden: Dim) -> StepSignal:
    """Adds the timing signal of the step's number."""
    return lambda x, step: x + positions.add_timing_signal(tf.zeros_like(x[:1, :1]), step)


@dataclasses.dataclass(frozen=True)
class HaltingOptions:
    epsilon: float
    initial_bias: float
    cost_weight: float
    accumulates: bool  # The output is the weighted sum of the states, not a running blend.


@dataclasses.dataclass(frozen=True)
class RecurrenceOptions:
    steps: int  # With halting, the most.
    position_signal: Callable[[tf.Tensor, tf.Tensor, Context], tf.Tensor] | None
    step_signal: Callable[[Module, str, Dim, Dim], StepSignal] | None
    halting: HaltingOptions | None


class Recurrence(Module):
    """Applies the blocks of its parent several times. Make it after them.

    The steps share weights but not decoding state: each gets its own copy of the blocks' slots. A
    position that has halted is still transformed, since others attend to it, and only its output
    is frozen. So halting saves no time, and cached decoding is exact.
    """

    def __init__(self, parent: Module, name: str, hidden: Dim, options: RecurrenceOptions) -> None:
        super().__init__(parent, name)
        self.options = options
        self.step_signal = options.step_signal and options.step_signal(
            self, "step_signal", Dim("steps", options.steps), hidden
        )
        self.halting = options.halting and Halting(self, "halting", hidden, options.halting)
        slots = self.inventory.slots
        self._shared = tuple(path for path in slots if path.startswith(f"{parent.path}/"))
        for path in self._shared:
            slot, copies = slots.pop(path), (_at(path, i) for i in range(options.steps))
            slots |= {each: dataclasses.replace(slot, path=each) for each in copies}

    def __call__(
        self, blocks: Blocks, x: tf.Tensor, state: State, context: Context
    ) -> tuple[tf.Tensor, State]:
        before, after, values = [], [], dict(state.values)
        for step in range(self.options.steps):
            if self.options.position_signal:
                x = self.options.position_signal(x, state.position, context)
            if self.step_signal:
                x = self.step_signal(x, step)
            before.append(x)
            own = {p: values[_at(p, step)] for p in self._shared if _at(p, step) in values}
            x, written = blocks(x, State(state.position, own))
            values |= {_at(path, step): value for path, value in written.values.items()}
            after.append(x)
        x = self.halting(before, after, context) if self.halting else x
        return x, State(state.position, values)


def _at(path: str, step: int) -> str:
    return f"{path}/{step}"


class Halting(Module):
    """Lets each position choose how many steps count for it.

    A running position's weight is a probability computed from its state. Once the sum of those
    would pass `1 - epsilon`, the weight is what remains of 1, and after that 0. The ponder time is
    the number of steps with a weight. The cost adds the remainder, which gives it a gradient.
    """

    def __init__(self, parent: Module, name: str, hidden: Dim, options: HaltingOptions) -> None:
        super().__init__(parent, name)
        self.options = options
        self.unit = Dense(self, "unit", hidden, Dim("halt", 1), bias=False)
        self.bias = self.param(
            "bias", [Dim("halt", 1)], lambda _, shape: np.full(shape, options.initial_bias)
        )

    def __call__(
        self, before: list[tf.Tensor], after: list[tf.Tensor], context: Context
    ) -> tf.Tensor:
        """Takes the states before and after each step, of [batch, time, hidden]."""
        total = time = remainder = tf.zeros([*tf.unstack(tf.shape(after[0]))[:2], 1])
        running, output = 1 + total, tf.zeros_like(after[0])
        for state, transformed in zip(before, after, strict=True):
            p = tf.sigmoid(self.unit(tf.cast(state, tf.float32)) + self.bias)
            halts = running * tf.cast(total + p > 1 - self.options.epsilon, tf.float32)
            time += running
            running -= halts
            rest = halts * (1 - total)
            remainder += rest
            total += running * p
            weight = tf.cast(running * p + rest, output.dtype)
            output += weight * (transformed if self.options.accumulates else transformed - output)

        time, remainder = time[..., 0], remainder[..., 0]
        mask = tf.ones_like(time) if context.mask is None else tf.cast(context.mask, tf.float32)
        count, cost = tf.reduce_sum(mask), tf.reduce_sum(mask * (time + remainder))
        context.add_loss(self.path, self.options.cost_weight * cost, count)
        context.add_metric("ponder_time", tf.reduce_sum(mask * time), count)
        if context.notes.heatmaps is not None:
            context.notes.heatmaps.append(Heatmap("halting", self.path, time))
        return output
