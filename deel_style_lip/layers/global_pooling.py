"""Pooling over all pixels, scaled so that its constant is `k_coef_lip` at every input size."""

from typing import Any

from deel_style_lip.backend import Shape, Tensor
from deel_style_lip.core.layer import serializable
from deel_style_lip.layers.pooling import Pooling
from deel_style_lip.program.primitives.averages import Reduction
from deel_style_lip.program.primitives.base import Primitive
from deel_style_lip.program.primitives.groups import L2Norm


class _Global(Pooling):
    def __init__(
        self, data_format: str | None = None, *, keepdims: bool = False, **kwargs: Any
    ) -> None:
        super().__init__(data_format, **kwargs)
        self.keepdims = bool(keepdims)

    def compute_output_shape(self, input_shape: Shape) -> Shape:
        sizes: list[int | None] = [1] * self.rank if self.keepdims else []
        return self._with_sizes(input_shape, sizes, input_shape[self._channel_axis])

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), "keepdims": self.keepdims}

    @property
    def _axes(self) -> tuple[int, ...]:
        return tuple(range(1, self.rank + 1))


class _Average(_Global):
    def _primitives(self, shape: Shape, *parameters: Tensor) -> list[Primitive]:
        return [Reduction(self._axes, self.keepdims, 0.5)]


class _L2Norm(_Global):
    def _primitives(self, shape: Shape, *parameters: Tensor) -> list[Primitive]:
        return [L2Norm(self._axes, self.keepdims)]


@serializable
class ScaledGlobalAveragePooling2D(_Average):
    """The sum of each channel, divided by the root of the pixel count of the input at hand.

    Args:
        data_format: `"channels_last"` or `"channels_first"`; by default Keras's global setting.
        keepdims: whether to keep the pooled axes, with size 1.
        **kwargs: `k_coef_lip`, which scales the output, and the usual arguments of a layer.

    Shapes: as for `keras.layers.GlobalAveragePooling2D`. Height and width may be unknown.

    >>> float(ScaledGlobalAveragePooling2D()(ops.ones((1, 4, 4, 1)))[0, 0])
    4.0
    """

    rank = 2


@serializable
class ScaledGlobalL2NormPooling2D(_L2Norm):
    """The L2 norm of each channel, with the arguments of `ScaledGlobalAveragePooling2D`.

    >>> float(ScaledGlobalL2NormPooling2D()(-ops.ones((1, 4, 4, 1)))[0, 0])
    4.0
    """

    rank = 2


@serializable
class ScaledGlobalAveragePooling1D(_Average):
    """`ScaledGlobalAveragePooling2D` over one axis."""

    rank = 1


@serializable
class ScaledGlobalAveragePooling3D(_Average):
    """`ScaledGlobalAveragePooling2D` over three axes."""

    rank = 3


@serializable
class ScaledGlobalL2NormPooling1D(_L2Norm):
    """`ScaledGlobalL2NormPooling2D` over one axis."""

    rank = 1


@serializable
class ScaledGlobalL2NormPooling3D(_L2Norm):
    """`ScaledGlobalL2NormPooling2D` over three axes."""

    rank = 3
