"""Pooling, scaled so that its constant is `k_coef_lip`."""

import math
from collections.abc import Sequence
from typing import Any, ClassVar

import keras
from keras import ops

from deel_style_lip import backend
from deel_style_lip.backend import Shape, Tensor
from deel_style_lip.core.layer import serializable
from deel_style_lip.core.operators import borders
from deel_style_lip.layers.channelwise import ChannelsLayer
from deel_style_lip.program.primitives.averages import AveragePool
from deel_style_lip.program.primitives.base import Primitive
from deel_style_lip.program.primitives.groups import L2Pool, NormPool
from deel_style_lip.user_io import arguments


class Pooling(ChannelsLayer):
    """A pooling over `rank` axes, which computes in at least float32: 300² overflows float16."""

    rank: ClassVar[int]

    def __init__(self, data_format: str | None = None, **kwargs: Any) -> None:
        super().__init__(data_format, **kwargs)
        self.input_spec = keras.InputSpec(ndim=self.rank + 2)

    def forward(self, inputs: Tensor) -> Tensor:
        return ops.cast(super().forward(backend.widened(inputs)), inputs.dtype)


class _Windows(Pooling):
    def __init__(
        self,
        pool_size: int | Sequence[int] = 2,
        strides: int | Sequence[int] | None = None,
        padding: str = "valid",
        data_format: str | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(data_format, **kwargs)
        strides = pool_size if strides is None else strides
        self.pool_size = arguments.per_axis("pool_size", pool_size, self.rank)
        self.strides = arguments.per_axis("strides", strides, self.rank)
        self.padding = arguments.one_of("padding", padding, ("valid",))

    def compute_output_shape(self, input_shape: Shape) -> Shape:
        stock = getattr(keras.layers, f"AveragePooling{self.rank}D")
        return stock(**self._geometry()).compute_output_shape(input_shape)

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), **self._geometry()}

    def _geometry(self) -> dict[str, Any]:
        names = ("pool_size", "strides", "padding", "data_format")
        return {name: getattr(self, name) for name in names}

    def _inverse_constant(self, exponent: float) -> float:
        """For a pooling whose constant on one window of n pixels is n^`exponent`."""
        overlap = borders.window_overlap(self.pool_size, self.strides)
        return math.prod(self.pool_size) ** -exponent / overlap


class _Average(_Windows):
    def _primitives(self, shape: Shape, *parameters: Tensor) -> list[Primitive]:
        return [AveragePool(self.pool_size, self.strides)]

    @property
    def _factor(self) -> float:
        return self.k_coef_lip * self._inverse_constant(-0.5)


class _L2Norm(_Windows):
    def _primitives(self, shape: Shape, *parameters: Tensor) -> list[Primitive]:
        return [L2Pool(self.pool_size, self.strides)]

    @property
    def _factor(self) -> float:
        return self.k_coef_lip * self._inverse_constant(0.0)


class _PNorm(_Windows):
    def __init__(self, *args: Any, p: float = 2.0, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.p = arguments.positive_number("p", float(p) if p == "inf" else p, infinite=True)
        if self.p < 1:
            raise ValueError(f"`p` must be at least 1 to have a constant, but received {p!r}.")

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), "p": self.p if self.p < math.inf else "inf"}  # as JSON

    def _primitives(self, shape: Shape, *parameters: Tensor) -> list[Primitive]:
        return [NormPool(self.pool_size, self.strides, self.p)]

    @property
    def _factor(self) -> float:
        return self.k_coef_lip * self._inverse_constant(max(0.0, 1 / self.p - 0.5))


@serializable
class ScaledAveragePooling2D(_Average):
    """The sum of each window, divided by the root of its size.

    Args:
        pool_size: the window, as one integer or one for each axis.
        strides: the step between windows; by default `pool_size`. If windows overlap, the output
            is also divided by √∏⌈pool_size / strides⌉.
        padding: `"valid"`.
        data_format: `"channels_last"` or `"channels_first"`; by default Keras's global setting.
        **kwargs: `k_coef_lip`, which scales the output, and the usual arguments of a layer.

    Shapes: as for `keras.layers.AveragePooling2D`. Height and width may be unknown.

    >>> float(ScaledAveragePooling2D(2)(ops.ones((1, 2, 2, 1)))[0, 0, 0, 0])
    2.0
    """

    rank = 2


@serializable
class ScaledL2NormPooling2D(_L2Norm):
    """The L2 norm of each window. It keeps the norm of the input and of the gradient.

    The arguments and shapes are those of `ScaledAveragePooling2D`. A window of zeros has
    output 0 and gradient 0.

    >>> window = ops.reshape(ops.array([3.0, 0.0, 0.0, -4.0]), (1, 2, 2, 1))
    >>> float(ScaledL2NormPooling2D(2)(window)[0, 0, 0, 0])
    5.0
    """

    rank = 2


@serializable
class ScaledPNormPooling2D(_PNorm):
    """The p-norm of each window of n pixels, divided by n^(1/p − 1/2) if p is below 2.

    It takes the arguments of `ScaledAveragePooling2D`, and the keyword `p`, from 1 to `math.inf`.
    For p = 2, `ScaledL2NormPooling2D` is faster.

    >>> window = ops.reshape(ops.array([3.0, 0.0, 0.0, -4.0]), (1, 2, 2, 1))
    >>> [round(float(ScaledPNormPooling2D(p=p)(window)[0, 0, 0, 0]), 4) for p in (1, math.inf)]
    [3.5, 4.0]
    """

    rank = 2


@serializable
class ScaledAveragePooling1D(_Average):
    """`ScaledAveragePooling2D` over one axis."""

    rank = 1


@serializable
class ScaledAveragePooling3D(_Average):
    """`ScaledAveragePooling2D` over three axes."""

    rank = 3


@serializable
class ScaledL2NormPooling1D(_L2Norm):
    """`ScaledL2NormPooling2D` over one axis."""

    rank = 1


@serializable
class ScaledL2NormPooling3D(_L2Norm):
    """`ScaledL2NormPooling2D` over three axes."""

    rank = 3


@serializable
class ScaledPNormPooling1D(_PNorm):
    """`ScaledPNormPooling2D` over one axis."""

    rank = 1


@serializable
class ScaledPNormPooling3D(_PNorm):
    """`ScaledPNormPooling2D` over three axes."""

    rank = 3
