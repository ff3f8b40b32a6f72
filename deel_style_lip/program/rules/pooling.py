"""Pooling, reductions and changes of resolution."""

import functools
import math

import numpy as np
from keras import ops

from deel_style_lip.core import operators
from deel_style_lip.core.operators import borders
from deel_style_lip.program import copies
from deel_style_lip.program.primitives.averages import AveragePool, Reduction, Resize
from deel_style_lip.program.primitives.base import NoBound, Primitive
from deel_style_lip.program.primitives.piecewise import Extreme, Move, Select, in_layout
from deel_style_lip.program.rules.base import rule, within_sample
from deel_style_lip.program.walk import Call

_WINDOW = "pool_size strides padding data_format"


def _spatial_axes(call: Call) -> tuple[int, ...]:
    return tuple(operators.spatial_axes(call.operation.data_format, call.inputs[0].ndim))


@rule("layers.MaxPooling{}D", _WINDOW)
def _max_pooling(call: Call) -> list[Primitive]:
    layer = call.operation
    geometry = layer.pool_size, layer.strides, layer.padding, "channels_last"
    readers = round(borders.window_overlap(layer.pool_size, layer.strides) ** 2)
    pooling = Extreme(lambda x: ops.max_pool(x, *geometry), readers, windows=geometry[:3])
    return in_layout(layer.data_format, call.inputs[0].shape, [pooling])


@rule("layers.AveragePooling{}D", _WINDOW)
def _average_pooling(call: Call) -> list[Primitive]:
    layer = call.operation
    pooling = AveragePool(tuple(layer.pool_size), tuple(layer.strides), layer.padding)
    return in_layout(layer.data_format, call.inputs[0].shape, [pooling])


@rule("layers.GlobalMaxPooling{}D layers.GlobalAveragePooling{}D", "data_format keepdims")
def _global_pooling(call: Call) -> list[Primitive]:
    axes, keepdims = _spatial_axes(call), call.operation.keepdims
    if "Max" in call.kind_name:
        return [Extreme(functools.partial(ops.max, axis=axes, keepdims=keepdims), axes=axes)]
    return [Reduction(axes, keepdims, 1)]


@rule("ops.Mean ops.Sum", "axis keepdims")
def _sum(call: Call) -> list[Primitive]:
    axes = within_sample(call, call.operation.axis)
    return [Reduction(axes, call.operation.keepdims, int(call.kind_name == "Mean"))]


@rule("ops.Max ops.Min", "axis keepdims initial")
@rule("ops.Sort", "axis")
def _selection(call: Call) -> list[Primitive]:
    axes = within_sample(call, call.operation.axis)
    if call.kind_name == "Sort" or call.operation.initial is not None or not axes:
        return [Select(copies.copied(call))]
    return [Extreme(copies.copied(call), greatest=call.kind_name == "Max", axes=axes)]


@rule("layers.UpSampling{}D", "size data_format interpolation")
def _upsampling(call: Call) -> list[Primitive]:
    factors = tuple(np.ravel(call.operation.size).tolist())
    if getattr(call.operation, "interpolation", "nearest") == "nearest":
        return [Move(copies.copied(call), math.prod(factors))]
    return [_resize(call, factors=factors)]


@rule(
    "layers.Resizing",
    """height width interpolation antialias data_format fill_mode fill_value factor
    bounding_box_format""",
    defaults_only="crop_to_aspect_ratio pad_to_aspect_ratio",
    arguments="training",
)
def _resizing(call: Call) -> list[Primitive]:
    if call.inputs[0].ndim != 4:
        raise NoBound("it takes a batch of this rank for one image")
    return [_resize(call, antialias=call.operation.antialias)]


def _resize(call: Call, antialias: bool = False, factors: tuple[int, ...] = ()) -> Resize:
    sizes = [
        (call.inputs[0].shape[axis], call.outputs[0].shape[axis]) for axis in _spatial_axes(call)
    ]
    return Resize(
        copies.copied(call), tuple(sizes), call.operation.interpolation, antialias, factors
    )
