"""Operations on each entry: scaling, normalising and merging."""

import math
from typing import Any

import numpy as np
from keras import KerasTensor, config, layers, ops

from deel_style_lip import backend
from deel_style_lip.core.layer import Gain, rounded_up, scaling_gain
from deel_style_lip.program import Call, ContainerScale, operation_type
from deel_style_lip.program.rules import base
from deel_style_lip.program.rules.base import NoBound, Rule, array, each


def _rescaling(call: Call) -> Gain:
    scale, offset = (array(value) for value in (call.operation.scale, call.operation.offset))
    if scale.ndim and config.image_data_format() == "channels_first":  # as the layer does
        scale = scale.reshape(scale.shape + (1,) * (3 - scale.ndim))
    shape = ops.add(ops.add(KerasTensor(call.inputs[0].shape), scale), offset).shape
    return Gain(rounded_up(float(np.abs(scale).max()) * _spread(call, shape)), roundings=2)


def _normalization(call: Call) -> Gain:
    base.within_sample(call, call.operation.axis)
    base.fitting(call, call.operation.mean)
    deviation = np.maximum(np.sqrt(array(call.operation.variance)), config.epsilon())
    factor = deviation.max() if call.operation.invert else 1 / deviation.min()
    return Gain(rounded_up(float(factor)), roundings=4)


def _batch_normalization(call: Call) -> Gain:
    layer = call.operation
    base.within_sample(call, layer.axis)
    variance = array(layer.moving_variance) + layer.epsilon
    if not (variance > 0).all():
        raise NoBound("its moving variance is not positive")
    factors = np.abs(array(layer.gamma) if layer.scale else 1) / np.sqrt(variance)
    shifts = factors * np.abs(array(layer.moving_mean))
    shifts += np.abs(array(layer.beta)) if layer.center else 0
    offset = float(np.sqrt(np.mean(shifts**2)))
    return Gain(rounded_up(float(factors.max())), roundings=8, offset=offset)


def _sum(call: Call) -> Gain:
    return Gain(_spread(call), roundings=len(call.inputs), broadcasts=True)


def _average(call: Call) -> Gain:
    count = len(call.args[0] if call.args else call.kwargs["inputs"])
    return Gain(rounded_up(_spread(call) / count), roundings=count + 1, broadcasts=True)


def _extreme(call: Call) -> Gain:
    """Each entry moves no more than one of its inputs does."""
    return Gain(_spread(call), stacks=True, broadcasts=True)


def _multiply(call: Call) -> Gain:
    constants = [arg for arg in call.args if not isinstance(arg, KerasTensor)]
    if len(constants) != 1:
        raise NoBound("a product of two varying tensors has no constant")
    return scaling_gain(float(np.abs(array(constants[0])).max()) * _spread(call))


def _divide(call: Call) -> Gain:
    if isinstance(call.args[1], KerasTensor) or not array(call.args[1]).all():
        raise NoBound("its divisor can be zero")
    return scaling_gain(_spread(call) / float(np.abs(array(call.args[1])).min()))


def _cast(call: Call) -> Gain:
    dtype = backend.dtype_of(call.outputs[0])
    if dtype not in ("float32", "float64"):
        raise NoBound(f"rounding to {dtype} makes it jump")
    return Gain(1.0, roundings=1)


def _spread(call: Call, output_shape: tuple | None = None) -> float:
    """The root of the most copies that broadcasting makes of one input entry.

    Sizes that are unknown in every input are taken as equal; `free_sizes` proves that they are.
    """
    output = output_shape or call.outputs[0].shape
    copies = 1
    for tensor in call.inputs:
        if tensor.ndim != len(output) or output[0] is not None:
            raise NoBound("it broadcasts across the batch axis")
        pairs = list(zip(tensor.shape[1:], output[1:], strict=True))
        if any(pair.count(None) == 1 for pair in pairs):
            raise NoBound("it may broadcast along an axis of unknown size")
        copies = max(copies, math.prod(new // old for old, new in pairs if old))
    return base.copying(copies)


def _of_two(function: Any) -> type:
    return operation_type(lambda x: function(x, x))


RULES: dict[Any, Rule] = {
    **each(_rescaling, layers.Rescaling, ContainerScale),
    layers.Normalization: _normalization,
    layers.BatchNormalization: _batch_normalization,
    **each(_sum, layers.Add, layers.Subtract, _of_two(ops.add), _of_two(ops.subtract)),
    layers.Average: _average,
    **each(_extreme, layers.Maximum, layers.Minimum, _of_two(ops.maximum), _of_two(ops.minimum)),
    _of_two(ops.multiply): _multiply,
    **each(_divide, _of_two(ops.divide), _of_two(ops.true_divide)),
    operation_type(ops.negative): base.moves_values,
    operation_type(lambda x: ops.cast(x, "float64")): _cast,
}
