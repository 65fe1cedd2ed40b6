"""A user directory with its own op. It is compiled when the directory is first imported.

t2t-trainer --t2t_usr_dir=examples/my_op --model=softsign_transformer --generate_data --output_dir=r
"""

from pathlib import Path
from typing import Any

import tensorflow as tf

from t2t import ops, registry
from t2t.layers.module import Context
from t2t.models.transformer import Transformer
from t2t.state import State

_library = ops.load("my_softsign", [Path(__file__).with_name("softsign_op.cc")])


def softsign(x: tf.Tensor) -> tf.Tensor:
    return tf.cast(_library.my_softsign(tf.cast(x, tf.float32)).y, x.dtype)


@tf.RegisterGradient("MySoftsign")
def _softsign_gradient(op: tf.Operation, d_y: tf.Tensor, d_slope: Any) -> list[tf.Tensor]:
    return [d_y * op.outputs[1]]


@registry.register_model
class SoftsignTransformer(Transformer):
    """A Transformer whose outputs are squashed by our op."""

    uses_custom_ops = True

    def body(
        self, targets: tf.Tensor, memory: Any, state: State, context: Context
    ) -> tuple[tf.Tensor, State]:
        x, state = super().body(targets, memory, state, context)
        return 4 * softsign(x), state
