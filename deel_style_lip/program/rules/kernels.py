"""Dense layers and convolutions."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any

import numpy as np
from keras import KerasTensor, layers, ops

from deel_style_lip.backend import Tensor
from deel_style_lip.core import operators
from deel_style_lip.core.layer import Gain
from deel_style_lip.program import Call, operation_type
from deel_style_lip.program.rules import base
from deel_style_lip.program.rules.base import NoBound, Rule, by_rank, each

_MATMUL = operation_type(lambda x: ops.matmul(x, np.ones((2, 1), "float32")))
_SEPARABLE = by_rank("SeparableConv{}D", (1, 2))
_OPERATORS: dict[type, Any] = {
    **dict.fromkeys(by_rank("Conv{}D") + _SEPARABLE, operators.Convolution),
    **dict.fromkeys(by_rank("Conv{}DTranspose"), operators.Transposed),
    **dict.fromkeys(by_rank("DepthwiseConv{}D", (1, 2)), operators.Depthwise),
}
_WIDEST_FOLD = 256  # channels up to which the spectrum of a whole separable kernel is cheap


def linear_map(call: Call) -> tuple[operators.Operator, np.ndarray]:
    """The operator and the kernel of a call whose kind is in `RULES`."""
    layer = call.operation
    if call.kind is _MATMUL:
        if isinstance(call.args[1], KerasTensor) or np.ndim(call.args[1]) != 2:
            raise NoBound("only a product with a constant matrix on the right has a constant")
        base.within_sample(call, -1)
        return operators.Dense(units=np.shape(call.args[1])[1]), base.array(call.args[1])
    (operator, read), *rest = factors(layer)
    if not rest:
        return operator, ops.convert_to_numpy(read())
    depthwise, pointwise = base.array(layer.depthwise_kernel), base.array(layer.pointwise_kernel)
    mixing = pointwise.reshape(*depthwise.shape[-2:], -1)
    return _operator(operators.Convolution, layer), np.einsum("...cm,cmf->...cf", depthwise, mixing)


def factors(layer: Any) -> list[tuple[operators.Operator, Callable[[], Tensor]]]:
    """The maps that a layer in `RULES` applies in turn, each with a way to its present kernel."""
    if layer.dtype_policy.quantization_mode:
        raise NoBound("it is quantised, which makes it discontinuous")
    if type(layer) is layers.Dense:
        return [(operators.Dense(units=layer.units), lambda: layer.kernel)]
    if type(layer) not in _SEPARABLE:
        return [(_operator(_OPERATORS[type(layer)], layer), lambda: layer.kernel)]
    return [
        (_operator(operators.Depthwise, layer), lambda: layer.depthwise_kernel),
        (
            operators.Dense(units=layer.filters),
            lambda: ops.reshape(layer.pointwise_kernel, (-1, layer.filters)),
        ),
    ]


def _operator(kind: Any, layer: Any) -> operators.Sliding:
    """The operator's fields are named as the layer's settings are."""
    settings = layer.get_config()
    names = {field.name for field in dataclasses.fields(kind)} & settings.keys()
    return kind(**{name: getattr(layer, name) for name in names})


def _linear(call: Call) -> Gain:
    operator, kernel = linear_map(call)
    return operator.gain(kernel)


def _separable(call: Call) -> Gain:
    parts = [(operator, base.array(read())) for operator, read in factors(call.operation)]
    first, second = (operator.gain(kernel) for operator, kernel in parts)
    _, mixing = parts[1]
    product = first.constant * second.constant
    roundings = (first.roundings or 0) + (second.roundings or 0)
    whole = _linear(call).constant + 1e-12 * product if min(mixing.shape) <= _WIDEST_FOLD else None
    if whole is None or not whole < product:
        return Gain(product, roundings)
    return Gain(whole, math.ceil(roundings * product / whole))  # the two parts round apart


RULES: dict[Any, Rule] = {
    **each(_linear, layers.Dense, _MATMUL, *_OPERATORS),
    **each(_separable, *_SEPARABLE),
}
