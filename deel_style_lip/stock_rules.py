"""The proven constants of Keras's own layers, ops and activations.

A rule takes a call and returns its gain, or raises `NoBound` with the reason that it has none.
"""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
from keras import KerasTensor, activations, config, layers, ops

from deel_style_lip import operators
from deel_style_lip.contract import Gain, rounded_up, scaling_gain
from deel_style_lip.graph import Call, ContainerScale, operation_type

Rule = Callable[[Call], Gain]

_ACTIVATION_ROUNDINGS = 16  # library approximations of exp, tanh and erf are good to a few units


class NoBound(Exception):
    """Why a rule cannot bound this call."""


def _moves_values(call: Call) -> Gain:
    return Gain(1.0)


def _smooth(slope: float) -> Rule:
    return lambda call: Gain(slope, _ACTIVATION_ROUNDINGS)


def _kernel(call: Call) -> np.ndarray:
    if call.operation.dtype_policy.quantization_mode:
        raise NoBound("it is quantised, which makes it discontinuous")
    return ops.convert_to_numpy(call.operation.kernel)


def _dense(call: Call) -> Gain:
    return operators.Dense(call.operation.units).gain(_kernel(call))


def _convolution(call: Call) -> Gain:
    layer = call.operation
    operator = operators.Convolution(
        layer.filters // layer.groups,
        layer.kernel_size,
        layer.strides,
        layer.padding,
        layer.data_format,
        layer.dilation_rate,
    )
    gains = [operator.gain(part) for part in np.split(_kernel(call), layer.groups, axis=-1)]
    constant = float(np.max([gain.constant for gain in gains]))  # NaN, if any is
    return Gain(constant, max(gain.roundings or 0 for gain in gains))


def _relu(call: Call) -> Gain:
    if call.operation.threshold != 0:
        raise NoBound("it jumps at its threshold")
    return _leaky_relu(call) if call.operation.negative_slope else Gain(1.0)


def _leaky_relu(call: Call) -> Gain:
    return Gain(max(1.0, rounded_up(abs(call.operation.negative_slope))), roundings=2)


def _softmax(call: Call) -> Gain:
    if type(call.operation) is layers.Softmax:
        _refuse_batch_axis(call, call.operation.axis)
    return Gain(0.5, roundings=None)


def _max_pooling(call: Call) -> Gain:
    overlap = operators.window_overlap(call.operation.pool_size, call.operation.strides)
    return Gain(1.0 if overlap == 1 else rounded_up(overlap))


def _average_pooling(call: Call) -> Gain:
    size = math.prod(call.operation.pool_size)
    fewest = size if call.operation.padding == "valid" else 1  # padding is not averaged in
    return Gain(rounded_up(_max_pooling(call).constant / math.sqrt(fewest)), roundings=size + 1)


def _global_average_pooling(call: Call) -> Gain:
    shape = call.inputs[0].shape
    sizes = shape[1:-1] if call.operation.data_format == "channels_last" else shape[2:]
    fewest = math.prod(size or 1 for size in sizes)
    return Gain(rounded_up(1 / math.sqrt(fewest)), None if None in sizes else fewest + 1)


def _rescaling(call: Call) -> Gain:
    scale, offset = (_array(value) for value in (call.operation.scale, call.operation.offset))
    if scale.ndim and config.image_data_format() == "channels_first":  # as the layer does
        scale = scale.reshape(scale.shape + (1,) * (3 - scale.ndim))
    shape = ops.add(ops.add(KerasTensor(call.inputs[0].shape), scale), offset).shape
    return Gain(rounded_up(float(np.abs(scale).max()) * _spread(call, shape)), roundings=2)


def _normalization(call: Call) -> Gain:
    _refuse_batch_axis(call, call.operation.axis)
    deviation = np.maximum(np.sqrt(_array(call.operation.variance)), config.epsilon())
    factor = deviation.max() if call.operation.invert else 1 / deviation.min()
    return Gain(rounded_up(float(factor)), roundings=4)


def _sum(call: Call) -> Gain:
    return Gain(_spread(call), roundings=len(call.inputs))


def _average(call: Call) -> Gain:
    count = len(call.args[0] if call.args else call.kwargs["inputs"])
    return Gain(rounded_up(_spread(call) / count), roundings=count + 1)


def _concatenate(call: Call) -> Gain:
    _refuse_batch_axis(call, call.operation.axis)
    return Gain(1.0, stacks=True)


def _multiply(call: Call) -> Gain:
    constants = [arg for arg in call.args if not isinstance(arg, KerasTensor)]
    if len(constants) != 1:
        raise NoBound("a product of two varying tensors has no constant")
    return scaling_gain(float(np.abs(_array(constants[0])).max()) * _spread(call))


def _divide(call: Call) -> Gain:
    if isinstance(call.args[1], KerasTensor) or not _array(call.args[1]).all():
        raise NoBound("its divisor can be zero")
    return scaling_gain(_spread(call) / float(np.abs(_array(call.args[1])).min()))


def _spread(call: Call, output_shape: tuple | None = None) -> float:
    """The root of the most copies that broadcasting makes of one input entry."""
    output = output_shape or call.outputs[0].shape
    copies = 1
    for tensor in call.inputs:
        if tensor.ndim != len(output) or output[0] is not None:
            raise NoBound("it broadcasts across the batch axis")
        pairs = list(zip(tensor.shape[1:], output[1:], strict=True))
        # A free size may turn out to be 1, and then be broadcast against the other operand.
        if any(None in pair and (pair != (None, None) or len(call.inputs) > 1) for pair in pairs):
            raise NoBound("it may broadcast along an axis of unknown size")
        copies = max(copies, math.prod(new // old for old, new in pairs if old))
    return 1.0 if copies == 1 else rounded_up(math.sqrt(copies))


def _refuse_batch_axis(call: Call, axes: Any) -> None:
    rank = call.inputs[0].ndim
    if axes is None or any(axis % rank == 0 for axis in np.ravel(axes)):
        raise NoBound("it mixes the samples of a batch")


def _array(constant: Any) -> np.ndarray:
    return np.asarray(constant, dtype=np.float64)


def _each(rule: Rule, *kinds: Any) -> dict[Any, Rule]:
    return dict.fromkeys(kinds, rule)


# By exact type, since a subclass may change `call`; for an `Activation`, by its function.
RULES: dict[Any, Rule] = {
    layers.Dense: _dense,
    **_each(_convolution, layers.Conv1D, layers.Conv2D, layers.Conv3D),
    **_each(_moves_values, layers.Flatten, layers.Reshape, layers.Permute, layers.Identity),
    **_each(_moves_values, layers.Dropout, activations.linear, activations.relu, activations.relu6),
    **_each(_moves_values, operation_type(lambda x: -x)),
    **_each(_max_pooling, layers.MaxPooling1D, layers.MaxPooling2D, layers.MaxPooling3D),
    **_each(
        _average_pooling, layers.AveragePooling1D, layers.AveragePooling2D, layers.AveragePooling3D
    ),
    **_each(
        _global_average_pooling,
        layers.GlobalAveragePooling1D,
        layers.GlobalAveragePooling2D,
        layers.GlobalAveragePooling3D,
    ),
    **_each(_rescaling, layers.Rescaling, ContainerScale),
    layers.Normalization: _normalization,
    **_each(_sum, layers.Add, layers.Subtract),
    **_each(_sum, operation_type(lambda x: x + x), operation_type(lambda x: x - x)),
    layers.Average: _average,
    layers.Concatenate: _concatenate,
    operation_type(lambda x: x * 2): _multiply,
    **_each(_divide, operation_type(lambda x: x / 2), operation_type(lambda x: ops.divide(x, 2))),
    layers.ReLU: _relu,
    layers.LeakyReLU: _leaky_relu,
    **_each(_softmax, layers.Softmax, activations.softmax),
    **_each(_smooth(1.0), activations.tanh, activations.softplus, activations.softsign),
    **_each(_smooth(1.0), activations.elu, activations.leaky_relu),
    activations.sigmoid: _smooth(0.25),
    activations.silu: _smooth(1.09984),
    activations.gelu: _smooth(1.12891),
    activations.selu: _smooth(1.7581),
}
