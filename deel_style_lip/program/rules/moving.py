"""Operations that move, drop or repeat the values of each sample."""

import math
from typing import Any

import numpy as np
from keras import layers, ops

from deel_style_lip import program
from deel_style_lip.core import operators
from deel_style_lip.core.layer import Gain
from deel_style_lip.program import Call, operation_type
from deel_style_lip.program.rules import base
from deel_style_lip.program.rules.base import NoBound, Rule, by_rank, copying, each, within_sample


def _along(*attributes: str) -> Rule:
    """For an operation that stays within each sample unless these attributes name axis 0."""

    def rule(call: Call) -> Gain:
        ndim = max(call.inputs[0].ndim, call.outputs[0].ndim)
        for attribute in attributes:
            within_sample(call, getattr(call.operation, attribute), ndim)
        return Gain(1.0, stacks=len(call.inputs) > 1)

    return rule


def _reshape(call: Call) -> Gain:
    before, after = call.inputs[0].shape, call.outputs[0].shape
    sizes = (*before[1:], *after[1:])
    if after[:1] != (None,) or None in sizes or math.prod(before[1:]) != math.prod(after[1:]):
        raise NoBound("it may mix the samples of a batch, which `keras.layers.Reshape` cannot")
    return Gain(1.0)


def _transpose(call: Call) -> Gain:
    within_sample(call, call.operation.axes and call.operation.axes[1:])
    return Gain(1.0)


def _get_item(call: Call) -> Gain:
    key = call.args[1] if isinstance(call.args[1], tuple) else (call.args[1],)
    if not all(part is None or part is ... or isinstance(part, int | slice) for part in key):
        raise NoBound("only integers and slices are known not to repeat values")
    indexed = sum(isinstance(part, int | slice) for part in key)
    if key[:1] != (slice(None),) and (key[:1] != (...,) or indexed == call.inputs[0].ndim):
        raise NoBound("it mixes the samples of a batch")
    return Gain(1.0)


def _take(call: Call) -> Gain:
    if len(call.inputs) > 1 or call.args[0] is not call.inputs[0]:
        raise NoBound("its indices vary")
    size, indices = base.known_size(call, call.operation.axis), np.ravel(call.args[1])
    if not ((-size <= indices) & (indices < size)).all():
        raise NoBound("an index is out of range")
    return Gain(copying(np.bincount(indices % size).max()))


def _pad(call: Call) -> Gain:
    shape, mode = call.inputs[0].shape, call.operation.mode
    margins = np.broadcast_to(call.operation.pad_width, (len(shape), 2)).tolist()
    if any(margins[0]):
        raise NoBound("it mixes the samples of a batch")
    if len(call.inputs) > 1 or mode not in ("constant", "reflect", "symmetric", "wrap", "edge"):
        raise NoBound("it pads with values that vary")
    if mode == "constant":
        return Gain(1.0)
    # An unknown size may be 1.
    pixels = (np.pad(np.arange(n or 1), pair, mode) for n, pair in zip(shape, margins, strict=True))
    return Gain(copying(math.prod(int(np.bincount(axis).max()) for axis in pixels)))


def _repeat(call: Call) -> Gain:
    within_sample(call, call.operation.axis)
    return Gain(copying(np.max(call.operation.repeats)))


def _tile(call: Call) -> Gain:
    repeats, ndim = np.ravel(call.operation.repeats), call.inputs[0].ndim
    if len(repeats) > ndim or (len(repeats) == ndim and repeats[0] != 1):
        raise NoBound("it mixes the samples of a batch")
    return Gain(copying(repeats.prod()))


def _center_crop(call: Call) -> Gain:
    shape, layer = _images(call), call.operation
    sizes = [shape[axis] or 0 for axis in operators.spatial_axes(layer.data_format, 4)]
    if sizes[0] < layer.height or sizes[1] < layer.width:
        raise NoBound("it resizes an input that is smaller than the crop, as this one may be")
    return Gain(1.0)


def _augmentation(call: Call) -> Gain:
    if call.outputs[0].shape != call.inputs[0].shape:
        raise NoBound("at inference it returns its input, which has not the shape that it declares")
    return Gain(1.0)


def _images(call: Call) -> tuple:
    if call.inputs[0].ndim != 4:
        raise NoBound("it takes a batch of this rank for one image")
    return call.inputs[0].shape


def _op(function: Any, *args: Any) -> type:
    return operation_type(lambda x: function(x, *args))


RULES: dict[Any, Rule] = {
    **each(base.moves_values, layers.Flatten, layers.Reshape, layers.Permute, layers.Identity),
    **each(base.moves_values, *by_rank("ZeroPadding{}D"), *by_rank("Cropping{}D")),
    **each(base.moves_values, _op(ops.stop_gradient), _op(ops.copy), layers.ActivityRegularization),
    **each(base.moves_values, layers.Dropout, *by_rank("SpatialDropout{}D"), layers.AlphaDropout),
    **each(base.moves_values, layers.GaussianNoise, layers.GaussianDropout),
    **each(_augmentation, *program.AUGMENTATIONS),
    layers.CenterCrop: _center_crop,
    layers.RepeatVector: lambda call: Gain(copying(call.operation.n)),
    **each(
        _along("axis"),
        layers.Concatenate,
        operation_type(lambda x: ops.concatenate([x, x], 1)),
        operation_type(lambda x: ops.stack([x, x], 1)),
        operation_type(lambda x: ops.split(x, 1, 1)[0]),
        operation_type(lambda x: ops.unstack(x, axis=1)[0]),
        operation_type(lambda x: ops.squeeze(x[:, :1], 1)),
        *(_op(function, 1) for function in (ops.expand_dims, ops.flip, ops.sort)),
        _op(ops.roll, 1, 1),
    ),
    _op(ops.swapaxes, 0, 1): _along("axis1", "axis2"),
    _op(ops.moveaxis, 0, 1): _along("source", "destination"),
    _op(ops.transpose): _transpose,
    _op(ops.reshape, (-1,)): _reshape,
    operation_type(lambda x: x[:, 0]): _get_item,
    _op(ops.take, np.zeros(1, int), 1): _take,
    _op(ops.pad, 1): _pad,
    _op(ops.repeat, 2, 1): _repeat,
    _op(ops.tile, (1, 2)): _tile,
}
