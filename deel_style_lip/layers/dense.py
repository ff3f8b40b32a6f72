"""Fully connected layers."""

import math
from typing import Any

from deel_style_lip.core import operators, parametrizations
from deel_style_lip.core.layer import serializable
from deel_style_lip.layers.kernel import KernelLayer, SpectralLayer
from deel_style_lip.user_io import arguments


@serializable
class SpectralDense(SpectralLayer):
    """A dense layer whose kernel has all its singular values at `k_coef_lip`.

    Args:
        units: the size of the output's last axis.
        activation: a name, a function or a layer. Its constant multiplies the layer's.
        use_bias: whether to add a bias.
        **kwargs: `k_coef_lip`, the keywords of `SpectralOptions`, such as `eps_bjorck=None` for
            spectral normalisation alone, and the initializers, regularizers and constraints of
            `keras.layers.Dense`.

    Shapes: `(batch, ..., features)` to `(batch, ..., units)`.

    >>> outputs = SpectralDense(4)(keras.ops.array([[3.0, 4.0]]))
    >>> round(float(keras.ops.norm(outputs)), 4)
    5.0
    """

    def __init__(
        self, units: int, activation: Any = None, use_bias: bool = True, **kwargs: Any
    ) -> None:
        operator = operators.Dense(units=arguments.positive_integer("units", units))
        super().__init__(operator, activation=activation, use_bias=use_bias, **kwargs)


@serializable
class FrobeniusDense(KernelLayer):
    """A dense layer with weight vectors of norm `k_coef_lip`: the usual last layer.

    Args:
        units: the size of the output's last axis.
        activation: a name, a function or a layer. Its constant multiplies the layer's.
        use_bias: whether to add a bias.
        disjoint_neurons: if true, *each output* is `k_coef_lip`-Lipschitz, and all together can
            reach √units times that. Bounds and radii use the true figure. If false, the whole
            kernel has Frobenius norm `k_coef_lip`, and the whole layer keeps that constant.
        **kwargs: `k_coef_lip`, and the initializers, regularizers and constraints of
            `keras.layers.Dense`.

    Shapes: `(batch, ..., features)` to `(batch, ..., units)`.

    >>> layer = FrobeniusDense(1, kernel_initializer="ones")
    >>> round(float(layer(keras.ops.ones((1, 4)))[0, 0]), 4)
    2.0
    """

    def __init__(
        self,
        units: int,
        activation: Any = None,
        use_bias: bool = True,
        *,
        disjoint_neurons: bool = True,
        **kwargs: Any,
    ) -> None:
        operator = operators.Dense(units=arguments.positive_integer("units", units))
        constraint = parametrizations.Frobenius(by_column=bool(disjoint_neurons))
        super().__init__(operator, constraint, activation=activation, use_bias=use_bias, **kwargs)
        self.disjoint_neurons = constraint.by_column

    def target(self, constants: list[float]) -> tuple[float, float]:
        whole, each = super().target(constants)
        return whole * (math.sqrt(self.units) if self.disjoint_neurons else 1), each

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), "disjoint_neurons": self.disjoint_neurons}
