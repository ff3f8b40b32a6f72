"""Activations, each as a function, a layer and a bare op."""

import math
from typing import Any

import numpy as np
from keras import activations, layers, ops

from deel_style_lip.core.layer import Gain, rounded_up
from deel_style_lip.program import Call, operation_type
from deel_style_lip.program.rules import base
from deel_style_lip.program.rules.base import NoBound, Rule, each

_ROUNDINGS = 16  # library approximations of exp, tanh and erf are good to a few units

# The steepest slope of each function, whatever its arguments.
_SLOPES = {
    "hard_sigmoid": 0.16667,
    "hard_silu": 1.5,
    "hard_tanh": 1.0,
    "log_sigmoid": 1.0,
    "selu": 1.7581,
    "sigmoid": 0.25,
    "silu": 1.09984,
    "softplus": 1.0,
    "softsign": 1.0,
    "sparse_plus": 1.0,
    "sparse_sigmoid": 0.5,
    "tanh": 1.0,
}


def _smooth(slope: float, offset: float = 0.0) -> Rule:
    return lambda call: Gain(slope, _ROUNDINGS, offset=offset)


def _sloped(attribute: str) -> Rule:
    """For a function whose slope is 1 on one side, and at most this attribute on the other."""

    def rule(call: Call) -> Gain:
        slope = np.abs(base.fitting(call, getattr(call.operation, attribute))).max()
        return Gain(float(np.maximum(1.0, rounded_up(slope))), _ROUNDINGS)

    return rule


def _relu(call: Call) -> Gain:
    if call.operation.threshold != 0:
        raise NoBound("it jumps at its threshold")
    base.fitting(call, call.operation.max_value)
    return _sloped("negative_slope")(call) if call.operation.negative_slope else Gain(1.0)


def _clip(call: Call) -> Gain:
    for limit in (call.operation.x_min, call.operation.x_max):
        base.fitting(call, limit)
    return Gain(1.0)


def _gelu(call: Call) -> Gain:
    return Gain(1.129 if call.operation.approximate else 1.12891, _ROUNDINGS)


def _positive(attribute: str) -> Rule:
    """For a function whose slope is at most 1 so long as this attribute is positive."""

    def rule(call: Call) -> Gain:
        value = getattr(call.operation, attribute)
        if not value > 0:
            raise NoBound(f"its `{attribute}` is not positive")
        return Gain(1.0, _ROUNDINGS, offset=value)

    return rule


def softmax_axis(call: Call) -> Any:
    return -1 if type(call.operation) is layers.Activation else call.operation.axis


def _on_simplex(slope: float) -> Rule:
    def rule(call: Call) -> Gain:
        base.within_sample(call, softmax_axis(call))
        return Gain(slope, roundings=None)

    return rule


def _log_softmax(call: Call) -> Gain:
    """Its Jacobian I − 1pᵀ is a projection, of norm ‖1‖·‖p‖."""
    return Gain(rounded_up(math.sqrt(base.known_size(call, softmax_axis(call)))), roundings=None)


def _both(name: str) -> list[Any]:
    return [getattr(activations, name), operation_type(getattr(ops, name))]


SOFTMAX, SIGMOID = (layers.Softmax, *_both("softmax")), tuple(_both("sigmoid"))
SOFTMAXES = (*SOFTMAX, *_both("log_softmax"))
SIGMOIDS = (*SIGMOID, *_both("log_sigmoid"))
CLIPPED_SIGMOIDS = (*_both("hard_sigmoid"), *_both("sparse_sigmoid"))  # which can tie two classes
PROBABILITIES = (*SOFTMAXES, *SIGMOIDS, *CLIPPED_SIGMOIDS, *_both("sparsemax"))

RULES: dict[Any, Rule] = {
    **{kind: _smooth(slope) for name, slope in _SLOPES.items() for kind in _both(name)},
    **each(base.moves_values, activations.linear, *_both("relu"), *_both("relu6")),
    operation_type(ops.abs): base.moves_values,
    operation_type(lambda x: ops.clip(x, 0, 1)): _clip,
    **each(_relu, layers.ReLU, operation_type(activations.relu)),
    **each(_sloped("negative_slope"), layers.LeakyReLU, operation_type(ops.leaky_relu)),
    **each(_sloped("alpha"), layers.PReLU, layers.ELU, operation_type(ops.elu)),
    **each(_smooth(1.0), activations.elu, activations.leaky_relu, activations.celu),
    **each(_smooth(1.0), activations.soft_shrink, *_both("tanh_shrink")),
    **each(_smooth(1.0), operation_type(ops.sin), operation_type(ops.cos)),
    activations.squareplus: _smooth(1.0, offset=1.0),
    activations.mish: _smooth(1.0885),
    activations.gelu: _smooth(1.12891),
    operation_type(ops.gelu): _gelu,
    operation_type(ops.celu): _positive("alpha"),
    operation_type(ops.soft_shrink): _positive("threshold"),
    **each(_on_simplex(0.5), *SOFTMAX),
    **each(_on_simplex(1.0), *_both("sparsemax")),
    **each(_log_softmax, *_both("log_softmax")),
}
