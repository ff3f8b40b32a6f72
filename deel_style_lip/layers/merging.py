"""A residual connection that keeps the constant."""

import math
from typing import Any

import keras
import numpy as np
from keras import ops

from deel_style_lip.backend import Tensor
from deel_style_lip.core.layer import serializable
from deel_style_lip.program.primitive_layer import PrimitiveLayer
from deel_style_lip.program.primitives.affine import Sum
from deel_style_lip.program.primitives.base import Primitive
from deel_style_lip.user_io import arguments


@serializable
class ResidualMerge(PrimitiveLayer):
    """α·shortcut + (1 − α)·branch, with α learnt in (0, 1). Call it on `[shortcut, branch]`.

    If both are 1-Lipschitz functions of the model's input, so is the result, while
    `keras.layers.Add` would double the constant.

    Args:
        alpha: the shortcut's starting share. Pass `trainable=False` to keep it.
        **kwargs: `k_coef_lip`, which scales the output, and the usual arguments of a layer.

    Shapes: two equal ones, and the same again. Nothing is broadcast.

    >>> float(ResidualMerge()([ops.array([[4.0]]), ops.array([[2.0]])])[0, 0])
    3.0
    """

    def __init__(self, alpha: float = 0.5, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.alpha = arguments.fraction("alpha", alpha)

    def build(self, input_shape: Any) -> None:
        self.compute_output_shape(input_shape)
        start = keras.initializers.Constant(math.log(self.alpha / (1 - self.alpha)))
        self.logit = self._add_exact_weight(name="logit", shape=(1,), initializer=start)

    def forward(self, inputs: Tensor) -> Tensor:
        self.compute_output_shape([tuple(x.shape) for x in inputs])
        shares = tuple(ops.cast(share, self.compute_dtype) for share in self._shares())
        return Sum(shares, broadcasts=False).apply(*inputs)

    def primitives(self, input_shape: Any) -> list[Primitive]:
        self.compute_output_shape(input_shape)
        return [Sum(tuple(map(np.array, self._shares())), broadcasts=False)]

    def target(self, constants: list[float]) -> tuple[float, float]:
        larger = ops.maximum if any(map(ops.is_tensor, constants)) else max
        return super().target([larger(*constants)])

    def compute_output_shape(self, input_shape: Any) -> Any:
        shapes = [tuple(shape[1:]) for shape in input_shape if isinstance(shape, list | tuple)]
        if len(shapes) != 2 or len(input_shape) != 2 or shapes[0] != shapes[1]:
            raise ValueError(
                f"ResidualMerge takes a list of two tensors of one shape, but layer {self.name!r} "
                f"received the shapes {input_shape}."
            )
        return tuple(input_shape[0])

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), "alpha": self.alpha}

    def _shares(self) -> list[Tensor]:
        share = ops.sigmoid(self.logit)
        return [share * self.k_coef_lip, (1 - share) * self.k_coef_lip]
