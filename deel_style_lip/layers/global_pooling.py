"""Pooling over all pixels, scaled so that its constant is `k_coef_lip` at every input size."""

import math
from typing import Any

from keras import ops

from deel_style_lip.backend import Shape, Tensor
from deel_style_lip.core.layer import Gain, rounded_up, serializable
from deel_style_lip.layers.pooling import Pooling
from deel_style_lip.linalg import norms


class _Global(Pooling):
    def __init__(
        self, data_format: str | None = None, *, keepdims: bool = False, **kwargs: Any
    ) -> None:
        super().__init__(data_format, **kwargs)
        self.keepdims = bool(keepdims)

    def gain(self, input_shape: Shape) -> Gain:
        pixels = math.prod(size or 0 for size in self._sizes(input_shape))
        return Gain(rounded_up(self.k_coef_lip), roundings=pixels + 6 if pixels else None)

    def compute_output_shape(self, input_shape: Shape) -> Shape:
        sizes: list[int | None] = [1] * self.rank if self.keepdims else []
        return self._with_sizes(input_shape, sizes, input_shape[self._channel_axis])

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), "keepdims": self.keepdims}

    def _sum(self, x: Tensor) -> Tensor:
        return ops.sum(x, tuple(range(1, self.rank + 1)), keepdims=self.keepdims)


class _Average(_Global):
    def _pool(self, x: Tensor) -> Tensor:
        if None in tuple(x.shape[1:-1]):
            pixels = self._sum(ops.ones_like(x[..., :1], "int32"))  # float32 stops counting at 2²⁴
            return self._sum(x) / ops.sqrt(ops.cast(pixels, x.dtype))
        return self._sum(x) * math.prod(x.shape[1:-1]) ** -0.5


class _L2Norm(_Global):
    def _pool(self, x: Tensor) -> Tensor:
        return norms.safe_sqrt(self._sum(ops.square(x)))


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
