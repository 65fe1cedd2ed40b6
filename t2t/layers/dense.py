"""The affine layer."""

from collections.abc import Sequence

import tensorflow as tf

from t2t.backend import primitives
from t2t.backend.arguments import Drop
from t2t.dims import Dim
from t2t.layers.module import Initializer, Module, glorot, overrides, zeros

__all__ = ["Dense"]


class Dense(Module):
    """Computes `x @ kernel + bias`.

    Args:
        parent: The layer or model that owns it.
        name: Its part of the path.
        inputs: The last dim of x.
        outputs: The last dim of the result.
        bias: Whether it has one. It starts at 0.
        init: Of the kernel. The default, `glorot()`, keeps the variance of x.
    """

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
        self._adapter: tuple[tf.Variable, tf.Variable] | None = None
        if (lora := self.inventory.lora) and name in lora.targets:
            rank, limit = Dim("lora_rank", lora.rank), (inputs.size or 1) ** -0.5
            self._gain = lora.alpha / lora.rank
            self._adapter = (
                self.param("lora_a", [inputs, rank], lambda r, n: r.uniform(-limit, limit, n)),
                self.param("lora_b", [rank, outputs], zeros),
            )

    def __call__(self, x: tf.Tensor) -> tf.Tensor:
        """Applies the layer.

        Args:
            x: [..., inputs], float32 or bfloat16.

        Returns:
            [..., outputs], in the dtype of x.
        """
        return _fused([self], x, relu=False, drop=None)[0]


def together(
    layers: Sequence[Dense], x: tf.Tensor, relu: bool = False, drop: Drop | None = None
) -> list[tf.Tensor]:
    """Returns `dropout(relu(layer(x)))` for each layer, from one primitive if none overrides it."""
    is_usual = all(
        isinstance(each, Dense) and not overrides(each, Dense, "__call__") for each in layers
    )
    if is_usual and len({each.bias is None for each in layers}) == 1:
        return _fused(layers, x, relu, drop)
    return [primitives.dropout(tf.nn.relu(f(x)) if relu else f(x), drop) for f in layers]


def _fused(layers: Sequence[Dense], x: tf.Tensor, relu: bool, drop: Drop | None) -> list[tf.Tensor]:
    kernels, outputs = [each.kernel for each in layers], [each.outputs for each in layers]
    biases = [each.bias for each in layers if each.bias is not None]
    if not (adapters := {i: each._adapter for i, each in enumerate(layers) if each._adapter}):
        return primitives.linear(x, kernels, biases, outputs=outputs, relu=relu, drop=drop)
    x, again = primitives.fork(x)
    ys = primitives.linear(x, kernels, biases, outputs=outputs)
    lows = primitives.linear(again, [down for down, _ in adapters.values()])
    for (index, (_, up)), low in zip(adapters.items(), lows, strict=True):
        [change] = primitives.linear(low * layers[index]._gain, [up], outputs=[outputs[index]])
        ys[index] = primitives.dropout(change, None, residual=ys[index])
    return [primitives.dropout(tf.nn.relu(y) if relu else y, drop) for y in ys]
