"""The affine layer."""

from collections.abc import Sequence

import tensorflow as tf

from t2t.dims import BATCH, Dim
from t2t.layers import products
from t2t.layers.dropout import draw, dropout
from t2t.layers.module import Context, Initializer, Module, glorot, zeros
from t2t.ops import fused

__all__ = ["Dense"]


class Dense(Module):
    """Maps [..., inputs] to [..., outputs]."""

    def __init__(
        self,
        parent: Module,
        name: str,
        inputs: Dim,
        outputs: Dim,
        *,
        bias: bool = True,
        init: Initializer | None = None,
    ) -> None:
        super().__init__(parent, name)
        self.outputs = outputs
        self.kernel = self.param("kernel", [inputs.with_priority(1), outputs], init or glorot())
        self.bias = self.param("bias", [outputs], zeros) if bias else None

    def __call__(self, x: tf.Tensor) -> tf.Tensor:
        return together([self], x)[0]


def together(layers: Sequence[Dense], x: tf.Tensor, relu: bool = False) -> list[tf.Tensor]:
    """Applies several layers to one x. All have a bias, or none has."""
    placement = layers[0].inventory.placement
    return products.multiply(
        x,
        [each.kernel for each in layers],
        _biases(layers),
        relu=relu,
        place=lambda y, index: placement.place(y, [BATCH, layers[index].outputs]),
    )


def relu_dropout(layer: Dense, x: tf.Tensor, rate: float, context: Context) -> tf.Tensor:
    """`dropout(relu(layer(x)))`, with nothing kept for the gradient but the result."""
    if context.training and (library := fused.kernels(x.dtype)):
        drawn = draw(rate, context)
        return library.t2t_dense(x, [layer.kernel], _biases([layer]), relu=True, **drawn)[0]
    return dropout(together([layer], x, relu=True)[0], rate, context)


def _biases(layers: Sequence[Dense]) -> list[tf.Variable]:
    return [each.bias for each in layers if each.bias is not None]
