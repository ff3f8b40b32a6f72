"""Networks for any input shape that take data in its own units, and give radii in them."""

import math
from collections.abc import Sequence
from typing import Any

import keras
import numpy as np

from deel_style_lip import layers
from deel_style_lip.data import layouts
from deel_style_lip.data.rows import Rows
from deel_style_lip.models import scaling
from deel_style_lip.training.containers import Sequential
from deel_style_lip.user_io import arguments

_MOST_FEATURES = 4096  # a dense layer takes no more: larger maps are pooled
_NARROWEST_IMAGE = 8  # a thinner array of two axes is a signal with channels
_LONGEST_IMAGE = 4  # and so is one whose sides differ by more than this factor
_WIDEST_MAP = 256  # channels


def as_map(shape: Sequence[int]) -> tuple[tuple[int, ...], list[keras.Layer]]:
    """Reads a sample as (*sizes, channels). Returns that shape, and the layers that make it so.

    >>> [as_map(shape)[0] for shape in [(30,), (500, 16), (28, 28), (3, 32, 32)]]
    [(30, 1), (500, 16), (28, 28, 1), (32, 32, 3)]
    """
    shape = tuple(shape)
    if layouts.has_channels_first(shape):
        return (*shape[1:], shape[0]), [keras.layers.Permute((*range(2, len(shape) + 1), 1))]
    image = len(shape) == 2 and min(shape) >= max(_NARROWEST_IMAGE, max(shape) / _LONGEST_IMAGE)
    if len(shape) == 1 or image:
        return (*shape, 1), [keras.layers.Reshape((*shape, 1))]
    return shape, []


def mlp(
    input_shape: Sequence[int],
    classes: int,
    *,
    width: int = 256,
    depth: int = 3,
    data: np.ndarray | Rows | None = None,
    tolerance: Any = None,
    metadata: dict[str, Any] | None = None,
) -> Sequential:
    """Orthogonal dense layers with `GroupSort2`, and a `FrobeniusDense` head.

    Args:
        input_shape: that of one sample. Images and signals of more than 4,096 values are pooled.
        classes: the number of outputs.
        width: the even size of each hidden layer.
        depth: how many there are.
        data: training inputs. The model then subtracts their mean and divides by a constant, which
            its `k_coef_lip` undoes. So one learning rate suits data in any units.
        tolerance: a number or an array, as for `certify`. Each entry is then divided by its own,
            so that the constant is 1 for changes that count in tolerances.
        metadata: as for `Sequential`.

    >>> mlp((4, 4), 3, width=8, depth=1).output_shape
    (None, 3)
    """
    model = scaling.started(input_shape, data, tolerance, metadata, "lipschitz_mlp")
    shape, reshaping = as_map(model.input_shape[1:])
    if math.prod(shape) > _MOST_FEATURES and len(model.input_shape) > 2:
        _add(model, *reshaping, *_pooling(shape))
    return _finished(model, classes, width, depth)


def convnet(
    input_shape: Sequence[int],
    classes: int,
    *,
    filters: int = 16,
    stages: int | None = None,
    width: int = 256,
    depth: int = 2,
    data: np.ndarray | Rows | None = None,
    tolerance: Any = None,
    metadata: dict[str, Any] | None = None,
) -> Sequential:
    """Orthogonal convolutions at stride 2, then the layers of `mlp`. It takes 1 to 3 spatial axes.

    Args:
        input_shape: that of one sample. The channels are last, or first if that axis has at most
            4 and the last has more. One axis is spatial, and so are two that look like an image's.
        filters: the even number of channels after the first stage. Each further stage has as many
            values as the one before it, up to 256 channels.
        stages: how many times to halve the sizes. By default, until none is above 8.
        classes, width, depth, data, tolerance, metadata: as for `mlp`.

    >>> convnet((50, 3), 2, filters=4, width=8).output_shape
    (None, 2)
    """
    model = scaling.started(input_shape, data, tolerance, metadata, "lipschitz_convnet")
    (*sizes, _), reshaping = as_map(model.input_shape[1:])
    if len(sizes) > 3:
        raise ValueError(f"A convolution takes 1 to 3 spatial axes, but the input has {sizes}.")
    if stages is None:
        stages = halvings(sizes)
    _add(model, *reshaping)
    convolution = getattr(layers, f"OrthoConv{len(sizes)}D")
    for stage in range(arguments.positive_integer("stages", stages)):
        channels = min(filters * 2 ** (stage * len(sizes)), max(filters, _WIDEST_MAP))
        size = 4 if stage == 0 else 2
        kernel = convolution(channels, size, 2, padding="same", data_format="channels_last")
        _add(model, kernel, layers.GroupSort2("channels_last"))
    _add(model, *_pooling(model.output_shape[1:]))
    return _finished(model, classes, width, depth)


def relu_network(
    input_shape: Sequence[int],
    classes: int,
    *,
    filters: int = 16,
    stages: int = 0,
    width: int = 256,
    depth: int = 1,
    data: np.ndarray | Rows | None = None,
    tolerance: Any = None,
    metadata: dict[str, Any] | None = None,
) -> Sequential:
    """Stock layers with no constraint, to train with `VerifiableModel` and prove with `verify`.

    Args:
        filters: the channels of the first convolution. Each further one has twice as many.
        stages: the number of convolutions, each of size 4 at stride 2 and followed by ReLU.
        input_shape, classes, width, depth, data, tolerance, metadata: as for `convnet`.

    >>> relu_network((8, 8), 3, stages=1, width=8).output_shape
    (None, 3)
    """
    model, stock = (
        scaling.started(input_shape, data, tolerance, metadata, "relu_network"),
        keras.layers,
    )
    shape, reshaping = as_map(model.input_shape[1:])
    if stages or (math.prod(shape) > _MOST_FEATURES and len(model.input_shape) > 2):
        _add(model, *reshaping)
        for stage in range(arguments.positive_integer("stages", stages, least=0)):
            kind, channels = (
                getattr(stock, f"Conv{len(shape) - 1}D"),
                min(filters << stage, _WIDEST_MAP),
            )
            model.add(kind(channels, 4, 2, "same", "channels_last", activation="relu"))
        _add(model, *_pooling(model.output_shape[1:]))
    hidden = range(arguments.positive_integer("depth", depth, least=0))
    dense = [stock.Dense(width, "relu") for _ in hidden]
    _add(model, stock.Flatten(data_format="channels_last"), *dense, stock.Dense(classes))
    return model


def rnn(
    input_shape: Sequence[int],
    classes: int,
    *,
    units: int = 128,
    width: int = 128,
    depth: int = 1,
    data: np.ndarray | Rows | None = None,
    tolerance: Any = None,
    metadata: dict[str, Any] | None = None,
) -> Sequential:
    """A `LipschitzRNN`, and then the layers of `mlp` on its last state.

    Args:
        input_shape: (steps, channels), or as a signal is for `convnet`. An image is read row by
            row.
        units: the even size of the state.
        data, tolerance: as for `mlp`, but every step is scaled alike, so that `export_step` works.
        classes, width, depth, metadata: as for `mlp`.

    >>> rnn((50, 3), 2, units=8, width=8).output_shape
    (None, 2)
    """
    shape = tuple(input_shape)
    first = len(shape) == 2 and layouts.has_channels_first(shape)
    model = scaling.started(
        shape, data, tolerance, metadata, "lipschitz_rnn", alike_along=int(first)
    )
    if len(shape) != 2 or first:
        _add(model, keras.layers.Permute((2, 1)) if first else keras.layers.Reshape((shape[0], -1)))
    model.add(layers.LipschitzRNN(units))
    return _finished(model, classes, width, depth)


def halvings(sizes: Sequence[int]) -> int:
    """How many convolutions at stride 2 bring every size down to 8 or less."""
    return max(1, math.ceil(math.log2(max(sizes) / 8)))


def _pooling(shape: Sequence[int]) -> list[keras.Layer]:
    """What brings a map down to about `_MOST_FEATURES` values."""
    sizes = shape[:-1]
    if math.prod(shape) <= _MOST_FEATURES or not 1 <= len(sizes) <= 3:
        return []
    side = math.ceil((math.prod(shape) / _MOST_FEATURES) ** (1 / len(sizes)))
    kind = getattr(layers, f"ScaledAveragePooling{len(sizes)}D")
    return [kind([min(side, size) for size in sizes], data_format="channels_last")]


def _finished(model: Sequential, classes: int, width: int, depth: int) -> Sequential:
    model.add(keras.layers.Flatten(data_format="channels_last"), rebuild=False)
    for _ in range(arguments.positive_integer("depth", depth, least=0)):
        for layer in (layers.SpectralDense(width), layers.GroupSort2()):
            model.add(layer, rebuild=False)
    model.add(layers.FrobeniusDense(classes))
    return model


def _add(model: Sequential, *added: keras.Layer) -> None:
    for layer in added:
        model.add(layer)
