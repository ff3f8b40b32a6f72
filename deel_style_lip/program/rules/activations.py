"""Activations, each as a function, a layer and a bare op."""

import functools

import numpy as np
from keras import ops

from deel_style_lip.program.primitives import smooth
from deel_style_lip.program.primitives.base import NoBound, Primitive, like
from deel_style_lip.program.primitives.groups import Softmax
from deel_style_lip.program.primitives.piecewise import ABS, IDENTITY, Clip, Leaky
from deel_style_lip.program.rules.base import constant, rule, within_sample
from deel_style_lip.program.walk import Call

# An `Activation` is ruled by its function, so its one option is understood.
_function_rule = functools.partial(rule, options="activation")


def _clipped(low: np.ndarray | float, high: np.ndarray | float) -> Clip:
    return Clip(
        lambda x: ops.maximum(ops.minimum(x, like(high, x)), like(low, x)),
        broadcasts=True,
        low=low,
        high=high,
    )


_FIXED: dict[str, Primitive] = {
    **smooth.FUNCTIONS,
    "absolute": ABS,
    "hard_tanh": _clipped(-1.0, 1.0),
    "linear": IDENTITY,
    "relu": Clip(ops.relu, low=0.0),
    "relu6": Clip(ops.relu6, low=0.0, high=6.0),
}
# As functions, these have their default parameters. As ops they have rules below.
_DEFAULTS: dict[str, Primitive] = {
    "celu": smooth.celu(1.0),
    "elu": smooth.elu(1.0),
    "gelu": smooth.gelu(False),
    "leaky_relu": Leaky(0.2),
    "soft_shrink": smooth.soft_shrink(0.5),
}

for _name, _primitive in {**_FIXED, **_DEFAULTS}.items():
    _op = f"ops.{_name.title().replace('_', '')}" if _name in _FIXED else ""
    _function_rule(f"activations.{_name} {_op}")(functools.partial(lambda p, _: [p], _primitive))


rule("ops.Squareplus", defaults_only="b")(lambda call: [_FIXED["squareplus"]])


@rule("ops.Clip", "x_min x_max")
def _clip(call: Call) -> list[Primitive]:
    low, high = (constant(call, limit) for limit in (call.operation.x_min, call.operation.x_max))
    if not (low <= high).all():
        raise NoBound("its limits are not in order")
    return [_clipped(low, high)]


@rule("layers.ReLU ops.ReLU", "max_value negative_slope threshold")
def _relu(call: Call) -> list[Primitive]:
    relu = call.operation
    if relu.threshold != 0:
        raise NoBound("it jumps at its threshold")
    first = Leaky(float(relu.negative_slope)) if relu.negative_slope else _FIXED["relu"]
    if relu.max_value is None:
        return [first]
    high = constant(call, relu.max_value)
    if not (high >= 0).all():
        raise NoBound("its `max_value` is negative")
    # The limit comes first, since a negative slope may pass it.
    return [Clip(lambda x: ops.minimum(x, like(high, x)), broadcasts=True, high=high), first]


@rule("layers.LeakyReLU ops.LeakyRelu", "negative_slope")
def _leaky_relu(call: Call) -> list[Primitive]:
    return [Leaky(float(call.operation.negative_slope))]


@rule("layers.PReLU", "shared_axes")
def _prelu(call: Call) -> list[Primitive]:
    return [Leaky(constant(call, call.operation.alpha))]


@rule("layers.ELU ops.Elu", "alpha")
def _elu(call: Call) -> list[Primitive]:
    return [smooth.elu(float(call.operation.alpha))]


@rule("ops.Gelu", "approximate")
def _gelu(call: Call) -> list[Primitive]:
    return [smooth.gelu(bool(call.operation.approximate))]


@rule("ops.Celu", "alpha")
def _celu(call: Call) -> list[Primitive]:
    return [smooth.celu(_positive(call, "alpha"))]


@rule("ops.SoftShrink", "threshold")
def _soft_shrink(call: Call) -> list[Primitive]:
    return [smooth.soft_shrink(_positive(call, "threshold"))]


def _positive(call: Call, option: str) -> float:
    if not (value := float(getattr(call.operation, option))) > 0:
        raise NoBound(f"its `{option}` is not positive")
    return value


@rule("layers.Softmax ops.Softmax ops.LogSoftmax ops.Sparsemax", "axis")
@_function_rule("activations.softmax activations.log_softmax activations.sparsemax")
def _softmax(call: Call) -> list[Primitive]:
    kind = call.kind_name.lower().replace("logsoftmax", "log_softmax")
    return [Softmax(kind, within_sample(call, getattr(call.operation, "axis", -1)))]
