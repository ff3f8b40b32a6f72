"""Constraints for stock Keras layers: the hKR paper's three ways to bound a kernel.

Keras applies a constraint after each optimizer step and at no other time, so start the layer from
a `SpectralInitializer`. Certificates measure the weights in use, and hold either way.

A convolution's kernel is also divided by √∏⌈kernel_size / strides⌉, so that the *layer* keeps the
constant. The default `strides=1` is safe for every stride; the layer's own loses less signal.
"""

import abc
import dataclasses
from typing import Any

import keras
from keras import ops

from deel_style_lip import backend
from deel_style_lip.backend import Tensor
from deel_style_lip.core import operators, parametrizations, stock_kernels
from deel_style_lip.core.layer import serializable
from deel_style_lip.core.stock_kernels import Strides
from deel_style_lip.user_io import arguments


class BoundingConstraint(keras.constraints.Constraint, metaclass=abc.ABCMeta):
    """A constraint under which a stock layer keeps `k_coef_lip`."""

    def __init__(self, k_coef_lip: float, strides: Strides) -> None:
        self.k_coef_lip = arguments.positive_number("k_coef_lip", k_coef_lip)
        self.strides = stock_kernels.checked_strides(strides)

    @abc.abstractmethod
    def _parametrization(self) -> parametrizations.OnMatrices:
        """What gives the kernel, as a matrix, a norm of at most 1."""

    @backend.without_autograph
    def __call__(self, kernel: Tensor) -> Tensor:
        return stock_kernels.constrained(
            kernel, self._parametrization(), self.k_coef_lip, self.strides
        )

    def constant(self, operator: operators.Operator, kernel_shape: tuple[int, ...]) -> float:
        """What a layer of this geometry keeps, whose strides need not be the constraint's."""
        assumed = stock_kernels.operator_for(kernel_shape, self.strides)
        return self.k_coef_lip * operator.overlap / assumed.overlap

    def get_config(self) -> dict[str, Any]:
        return {"k_coef_lip": self.k_coef_lip, "strides": self.strides}


@serializable
class SpectralConstraint(BoundingConstraint):
    """Sets all singular values of the kernel to `k_coef_lip`, as `SpectralDense` does.

    Args:
        k_coef_lip: the layer's constant.
        strides: those of a convolution.
        **options: the keywords of the spectral layers, such as `eps_bjorck=None` to set only the
            largest singular value.

    >>> ops.convert_to_numpy(SpectralConstraint(2)(ops.array([[5.0, 0.0], [0.0, 1.0]]))).round(4)
    array([[2., 0.],
           [0., 2.]], dtype=float32)
    """

    def __init__(self, k_coef_lip: float = 1.0, *, strides: Strides = 1, **options: Any) -> None:
        super().__init__(k_coef_lip, strides)
        self.options = parametrizations.SpectralOptions(**options)

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), **dataclasses.asdict(self.options)}

    def _parametrization(self) -> parametrizations.OnMatrices:
        return self.options.parametrization()


@serializable
class FrobeniusConstraint(BoundingConstraint):
    """Sets the kernel's Frobenius norm, which is above its spectral norm, to `k_coef_lip`.

    >>> ops.convert_to_numpy(FrobeniusConstraint()(ops.array([[3.0, 4.0]])))
    array([[0.6, 0.8]], dtype=float32)
    """

    def __init__(self, *, k_coef_lip: float = 1.0, strides: Strides = 1) -> None:
        super().__init__(k_coef_lip, strides)

    def _parametrization(self) -> parametrizations.OnMatrices:
        return parametrizations.Frobenius(by_column=False)


@serializable
class AutoWeightClipConstraint(BoundingConstraint):
    """Clips each of the kernel's n entries to ±1/(`scale`·√n), for a constant of 1/`scale`.

    >>> ops.convert_to_numpy(AutoWeightClipConstraint()(ops.array([[3.0, -4.0], [0.25, 0.0]])))
    array([[ 0.5 , -0.5 ],
           [ 0.25,  0.  ]], dtype=float32)
    """

    def __init__(self, scale: float = 1.0, *, strides: Strides = 1) -> None:
        self.scale = arguments.positive_number("scale", scale)
        super().__init__(1 / self.scale, strides)

    def get_config(self) -> dict[str, Any]:
        return {"scale": self.scale, "strides": self.strides}

    def _parametrization(self) -> parametrizations.OnMatrices:
        return parametrizations.Clipped()


@serializable
class WeightClipConstraint(keras.constraints.Constraint):
    """Clips each entry to ±`c`, as the first WGAN does. It sets no particular constant.

    >>> ops.convert_to_numpy(WeightClipConstraint(0.5)(ops.array([3.0, 0.25])))
    array([0.5 , 0.25], dtype=float32)
    """

    def __init__(self, c: float = 2.0) -> None:
        self.c = arguments.positive_number("c", c)

    def __call__(self, weight: Tensor) -> Tensor:
        return ops.clip(weight, -self.c, self.c)

    def get_config(self) -> dict[str, Any]:
        return {"c": self.c}
