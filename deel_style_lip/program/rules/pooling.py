"""Pooling, reductions and changes of resolution."""

import math
from typing import Any

import numpy as np
from keras import layers, ops

from deel_style_lip import backend
from deel_style_lip.core import operators
from deel_style_lip.core.layer import Gain, rounded_up
from deel_style_lip.core.operators import borders
from deel_style_lip.linalg import norms
from deel_style_lip.program import Call, operation_type
from deel_style_lip.program.rules import base
from deel_style_lip.program.rules.base import NoBound, Rule, by_rank, copying, each

_LONGEST_RESIZE = 4096  # pixels on one axis, whose interpolation is measured as a dense matrix


def _spatial_axes(call: Call) -> list[int]:
    return list(operators.spatial_axes(call.operation.data_format, call.inputs[0].ndim))


def _sizes(call: Call) -> list[int | None]:
    return [call.inputs[0].shape[axis] for axis in _spatial_axes(call)]


def _max_pooling(call: Call) -> Gain:
    overlap = borders.window_overlap(call.operation.pool_size, call.operation.strides)
    return Gain(1.0 if overlap == 1 else rounded_up(overlap))


def _average_pooling(call: Call) -> Gain:
    """Each output's weights sum to 1, so the squared norm is at most the weight of one pixel."""
    layer = call.operation
    heaviest = _max_pooling(call).constant ** 2 / math.prod(layer.pool_size)
    if layer.padding == "same":
        axes = zip(_sizes(call), layer.pool_size, layer.strides, strict=True)
        heaviest = math.prod(_heaviest_pixel(*axis) for axis in axes)
    return Gain(rounded_up(math.sqrt(heaviest)), roundings=math.prod(layer.pool_size) + 1)


def _heaviest_pixel(size: int | None, window: int, stride: int) -> float:
    """Padding is not averaged in, so the pixels near a border weigh more."""
    if size is None:  # from the last of these on, the ends are independent and the pattern repeats
        return max(_heaviest_pixel(n, window, stride) for n in range(1, 4 * window + 2 * stride))
    starts = np.arange(0, size, stride)
    starts -= max(starts[-1] + window - size, 0) // 2
    first, last = np.maximum(starts, 0), np.minimum(starts + window, size)
    entering, leaving = (np.bincount(end, 1 / (last - first), size + 1) for end in (first, last))
    return float(np.cumsum(entering - leaving).max())


def _mean(sizes: list[int | None]) -> Gain:
    fewest = math.prod(size or 1 for size in sizes)
    return Gain(rounded_up(1 / math.sqrt(fewest)), None if None in sizes else fewest + 1)


def _mean_op(call: Call) -> Gain:
    axes = base.within_sample(call, call.operation.axis)
    return _mean([call.inputs[0].shape[axis] for axis in axes])


def _sum_op(call: Call) -> Gain:
    terms = base.known_size(call, call.operation.axis)
    return Gain(copying(terms), roundings=terms)


def _extreme_op(call: Call) -> Gain:
    base.within_sample(call, call.operation.axis)
    return Gain(1.0)


def _upsampling(call: Call) -> Gain:
    layer = call.operation
    factors = np.ravel(layer.size).tolist()
    if call.kind is not layers.UpSampling2D or layer.interpolation == "nearest":
        return Gain(copying(math.prod(factors)))
    if layer.interpolation == "bilinear" and all(factor.bit_count() == 1 for factor in factors):
        # The weights are then exact: each pixel's sum to the factor, and each output's to 1.
        return Gain(copying(math.prod(factors)), roundings=16)
    return _interpolation(call)


def _resizing(call: Call) -> Gain:
    layer = call.operation
    if call.inputs[0].ndim != 4 or layer.crop_to_aspect_ratio or layer.pad_to_aspect_ratio:
        raise NoBound("only plain resizing of a batch of images has a rule")
    return _interpolation(call, antialias=layer.antialias)


def _interpolation(call: Call, **options: Any) -> Gain:
    """Resizing is linear and acts on each axis alone, so its matrices are read off impulses."""
    constant, widest, terms = 1.0, 1.0, 8
    for axis in _spatial_axes(call):
        size, resized = base.known_size(call, axis), call.outputs[0].shape[axis]
        if max(size, resized) > _LONGEST_RESIZE:
            raise NoBound(f"it resizes more than {_LONGEST_RESIZE} pixels along one axis")
        impulses = np.eye(size, dtype="float32")[None, :, None, :]
        method = call.operation.interpolation
        with backend.full_precision():
            responses = ops.image.resize(
                impulses, (resized, 1), method, data_format="channels_last", **options
            )
        matrix = base.array(responses)[0, :, 0]
        constant *= norms.proven_norm(matrix) * (1 + 1e-5)  # for the rounding of the responses
        widest *= norms.proven_norm(np.abs(matrix))
        terms += 4 * int(np.count_nonzero(matrix, axis=1).max())
    return Gain(constant, math.ceil(terms * widest / constant))


RULES: dict[Any, Rule] = {
    **each(_max_pooling, *by_rank("MaxPooling{}D")),
    **each(_average_pooling, *by_rank("AveragePooling{}D")),
    **each(base.moves_values, *by_rank("GlobalMaxPooling{}D")),
    **each(lambda call: _mean(_sizes(call)), *by_rank("GlobalAveragePooling{}D")),
    operation_type(ops.mean): _mean_op,
    operation_type(ops.sum): _sum_op,
    **each(_extreme_op, operation_type(ops.max), operation_type(ops.min)),
    **each(_upsampling, *by_rank("UpSampling{}D")),
    layers.Resizing: _resizing,
}
