"""A U-Net whose constant is 1."""

from collections.abc import Sequence
from typing import Any

import keras
import numpy as np

from deel_style_lip import layers
from deel_style_lip.data.rows import Rows
from deel_style_lip.models import families, scaling
from deel_style_lip.training.containers import Model
from deel_style_lip.user_io import arguments

_LAST = "channels_last"


def unet(
    input_shape: Sequence[int],
    classes: int,
    *,
    filters: int = 16,
    stages: int = 2,
    data: np.ndarray | Rows | None = None,
    tolerance: Any = None,
    metadata: dict[str, Any] | None = None,
) -> Model:
    """Logits for each pixel, with the classes last. It takes 1 to 3 spatial axes.

    Half of the channels skip each stage, and the other half go down and up again. Since the two
    halves share any change, joining them adds nothing to the constant, as a copy would.

    Args:
        input_shape: that of one sample, as for `convnet`.
        classes: the number of logits of each pixel.
        filters: the channels at full size, a multiple of 4.
        stages: how many times to halve the sizes.
        data, tolerance, metadata: as for `mlp`.

    >>> unet((10, 10, 1), 3, filters=4, stages=1).output_shape
    (None, 10, 10, 3)
    """
    start = scaling.started(input_shape, data, tolerance, None, "scaling")
    (*sizes, _), reshaping = families.as_map(start.input_shape[1:])
    rank, stages = len(sizes), arguments.positive_integer("stages", stages, least=0)
    if rank > 3 or arguments.positive_integer("filters", filters) % 4:
        raise ValueError(
            f"A U-Net takes 1 to 3 spatial axes and `filters` that 4 divides, but received the "
            f"sizes {sizes} and {filters} filters."
        )
    margins = [(0, -size % 2**stages) for size in sizes]
    padding, cropping = (
        [
            getattr(keras.layers, f"{kind}{rank}D")(
                *([margins[0]] if rank == 1 else [margins, _LAST])
            )
        ]
        * bool(np.any(margins))
        for kind in ("ZeroPadding", "Cropping")
    )
    x = inputs = keras.Input(start.input_shape[1:])
    for layer in (*start.layers, *reshaping, *padding):
        x = layer(x)
    x = _down_and_up(_convolved(x, filters), stages)
    for layer in (*cropping, layers.FrobeniusDense(classes)):
        x = layer(x)
    return Model(inputs, x, name="lipschitz_unet", k_coef_lip=start.k_coef_lip, metadata=metadata)


def _down_and_up(x: Any, stages: int) -> Any:
    if not stages:
        return x
    skipped, deeper = keras.ops.split(x, 2, axis=-1)
    deeper = layers.InvertibleDownSampling(2, _LAST)(deeper)
    deeper = _down_and_up(_convolved(deeper, deeper.shape[-1]), stages - 1)
    joined = keras.layers.Concatenate()([skipped, layers.InvertibleUpSampling(2, _LAST)(deeper)])
    return _convolved(joined, joined.shape[-1])


def _convolved(x: Any, filters: int) -> Any:
    kind = getattr(layers, f"OrthoConv{x.ndim - 2}D")
    return layers.GroupSort2(_LAST)(kind(filters, 3, padding="same", data_format=_LAST)(x))
