"""A Transformer whose attention compares by cosine, with a learned sharpness for each head.

t2t-trainer --t2t_usr_dir=examples/my_attention --model=my_transformer --generate_data \\
    --output_dir=cosine
"""

import dataclasses

import tensorflow as tf

from t2t import registry
from t2t.dims import Dim
from t2t.layers.attention import Scores
from t2t.layers.module import Module, zeros
from t2t.layers.stacks import BlockOptions
from t2t.models.transformer import Transformer


class CosineScores(Scores):
    """Query-key normalisation (Henry et al., 2020)."""

    def __init__(self, parent: Module, name: str, heads: Dim) -> None:
        super().__init__(parent, name, heads)
        self.log_sharpness = self.param("log_sharpness", [heads], zeros)

    def logits(self, queries: tf.Tensor, keys: tf.Tensor) -> tf.Tensor:
        queries, keys = tf.math.l2_normalize(queries, -1), tf.math.l2_normalize(keys, -1)
        sharpness = 10 * tf.exp(self.log_sharpness)[:, None, None]
        return sharpness * tf.matmul(queries, keys, transpose_b=True)


@registry.register_model
class MyTransformer(Transformer):
    """The Transformer with cosine attention."""

    def block_options(self, stack: str) -> BlockOptions:
        return dataclasses.replace(super().block_options(stack), scores=CosineScores)
