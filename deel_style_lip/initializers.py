"""Initializers for stock Keras layers."""

from typing import Any

import keras

from deel_style_lip import constraints
from deel_style_lip.backend import Tensor
from deel_style_lip.core.layer import serializable


@serializable
class SpectralInitializer(keras.initializers.Initializer):
    """Draws a kernel, and applies a `SpectralConstraint` to it.

    As with Keras's own initializers, one instance draws the same values each time, so give each
    layer its own.

    Args:
        base_initializer: what to draw from.
        **kwargs: those of `SpectralConstraint`: `k_coef_lip`, `strides`, `eps_bjorck` and so on.

    >>> round(float(keras.ops.norm(SpectralInitializer(k_coef_lip=2)((5, 1)))), 4)
    2.0
    """

    def __init__(self, *, base_initializer: Any = "orthogonal", **kwargs: Any) -> None:
        self.base_initializer = keras.initializers.get(base_initializer)
        self.constraint = constraints.SpectralConstraint(**kwargs)

    def __call__(self, shape: tuple[int, ...], dtype: Any = None) -> Tensor:
        return self.constraint(self.base_initializer(shape, dtype=dtype))

    def get_config(self) -> dict[str, Any]:
        base = keras.initializers.serialize(self.base_initializer)
        return {"base_initializer": base, **self.constraint.get_config()}
