"""Activations that sort, and so keep the norm of every gradient."""

from typing import Any

from deel_style_lip.backend import Shape, Tensor
from deel_style_lip.core.layer import scaled, serializable
from deel_style_lip.core.operators import in_layout
from deel_style_lip.layers.channelwise import ChannelsLayer
from deel_style_lip.program.primitives.base import Primitive
from deel_style_lip.program.primitives.piecewise import Sort
from deel_style_lip.user_io import arguments


class _Sort(ChannelsLayer):
    """Sorts groups of `n` adjacent channels, or all of them if `n` is `None`."""

    def __init__(self, n: int | None, data_format: str | None, **kwargs: Any) -> None:
        super().__init__(data_format, **kwargs)
        self.n = None if n is None else arguments.positive_integer("n", n)
        self.supports_masking = True

    def build(self, input_shape: Shape) -> None:
        self._known_channels(input_shape, self._channel_axis, self.n or 1)

    def forward(self, inputs: Tensor) -> Tensor:
        sort = self._sort(tuple(inputs.shape)).exactly
        return scaled(in_layout(self.data_format, sort, inputs), self.k_coef_lip)

    def _primitives(self, shape: Shape, *parameters: Tensor) -> list[Primitive]:
        return [self._sort(shape)]

    def _sort(self, shape: Shape) -> Sort:
        channels = self._known_channels(shape, self._channel_axis, self.n or 1)
        return Sort(self.n or channels)


@serializable
class GroupSort(_Sort):
    """Sorts each group of `n` adjacent channels, in rising order (Anil et al., 2019).

    Args:
        n: the group size, which must divide the channel count. `None` sorts all channels.
        data_format: `"channels_last"` or `"channels_first"`; by default Keras's global setting.
        **kwargs: `k_coef_lip`, which scales the output, and the usual arguments of a layer.

    Shapes: any input of rank 2 or more, unchanged.

    >>> ops.convert_to_numpy(GroupSort(3)(ops.array([[3.0, 1.0, 2.0, 0.0, 9.0, 4.0]])))
    array([[1., 2., 3., 0., 4., 9.]], dtype=float32)
    """

    def __init__(self, n: int | None = None, data_format: str | None = None, **kwargs: Any) -> None:
        super().__init__(n, data_format, **kwargs)

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), "n": self.n}


@serializable
class GroupSort2(_Sort):
    """`GroupSort` on pairs: the fastest of the family, and the usual choice.

    >>> ops.convert_to_numpy(GroupSort2()(ops.array([[3.0, 1.0, 0.0, 2.0]])))
    array([[1., 3., 0., 2.]], dtype=float32)
    """

    def __init__(self, data_format: str | None = None, **kwargs: Any) -> None:
        if (n := kwargs.pop("n", 2)) != 2:  # deel-lip's config has it
            raise ValueError(f"{type(self).__name__} sorts pairs. For `n={n}`, use `GroupSort`.")
        super().__init__(2, data_format, **kwargs)


@serializable
class MaxMin(GroupSort2):
    """`GroupSort2` under the hKR paper's name. deel-lip's layer of this name is `CReLU` here."""


@serializable
class FullSort(_Sort):
    """`GroupSort` on all channels at once.

    >>> ops.convert_to_numpy(FullSort()(ops.array([[3.0, 1.0, 0.0, 2.0]])))
    array([[0., 1., 2., 3.]], dtype=float32)
    """

    def __init__(self, data_format: str | None = None, **kwargs: Any) -> None:
        kwargs.pop("n", None)  # deel-lip's config has the channel count
        super().__init__(None, data_format, **kwargs)
