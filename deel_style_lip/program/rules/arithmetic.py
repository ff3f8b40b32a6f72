"""Operations on each entry: scaling, normalising and merging."""

import functools
from typing import Any

import numpy as np
from keras import KerasTensor, config, ops, tree

from deel_style_lip.program.primitives import affine
from deel_style_lip.program.primitives.affine import Scale, Sum
from deel_style_lip.program.primitives.base import NoBound, Primitive, array
from deel_style_lip.program.primitives.piecewise import IDENTITY, NEGATIVE, Clip, Extreme, Select
from deel_style_lip.program.rules.base import constant, rule, within_sample
from deel_style_lip.program.walk import Call


@rule("layers.Rescaling", "scale offset")
def _rescaling(call: Call) -> list[Primitive]:
    """It reads its settings as the layer does, which rounds a Python number to float32."""
    settings = (call.operation.scale, call.operation.offset)
    scale, offset = (array(ops.cast(value, call.inputs[0].dtype)) for value in settings)
    if scale.ndim and config.image_data_format() == "channels_first":
        scale = scale.reshape(scale.shape + (1,) * (3 - scale.ndim))
    return [Scale(scale, offset if offset.ndim or offset else None)]


@rule("layers.Normalization", "axis mean variance invert")
def _normalization(call: Call) -> list[Primitive]:
    """It applies cached values, not its weights."""
    layer = call.operation
    within_sample(call, layer.axis or ())
    mean, variance = array(layer.mean), array(layer.variance)
    if not (variance >= 0).all():
        raise NoBound("its variance is negative")
    deviation = np.maximum(np.sqrt(variance), config.epsilon())
    return [Scale(deviation, mean)] if layer.invert else [Scale(shift=-mean), Scale(1 / deviation)]


@rule(
    "layers.BatchNormalization",
    "axis momentum epsilon center scale renorm renorm_clipping renorm_momentum synchronized",
)
def _batch_normalization(call: Call) -> list[Primitive]:
    layer = call.operation
    (axis,) = within_sample(call, layer.axis)

    def along_axis(weight: Any) -> np.ndarray:
        return array(weight).reshape(-1, *[1] * (call.inputs[0].ndim - 1 - axis))

    variance = along_axis(layer.moving_variance)
    if not ((variance >= 0) & (variance + layer.epsilon > 1e-37)).all() or layer.epsilon < 0:
        raise NoBound("its moving variance is not positive")
    factor = (along_axis(layer.gamma) if layer.scale else 1) / np.sqrt(variance + layer.epsilon)
    moved, beta = (
        factor * along_axis(layer.moving_mean),
        along_axis(layer.beta if layer.center else 0),
    )
    return [Scale(factor, beta - moved, cancelled=np.abs(beta) + np.abs(moved))]


@rule("layers.Add layers.Subtract layers.Average")
@rule("ops.Add ops.Subtract", arguments="x2")
def _sum(call: Call) -> list[Primitive]:
    operands = _operands(call)
    count = len(operands)
    weights = {"Subtract": [1.0, -1.0], "Average": [1 / count] * count}.get(
        call.kind_name, [1.0] * count
    )
    pairs = list(zip(weights, operands, strict=True))
    varying = tuple(weight for weight, x in pairs if isinstance(x, KerasTensor))
    fixed = [weight * constant(call, x) for weight, x in pairs if not isinstance(x, KerasTensor)]
    if len(varying) > 1 and fixed or len(fixed) > 1:
        raise NoBound("it merges a constant with more than one other input")
    return [*_promoted(call), Scale(*varying, *fixed)] if fixed else [Sum(varying)]


@rule("layers.Maximum layers.Minimum")
@rule("ops.Maximum ops.Minimum", arguments="x2")
def _extreme(call: Call) -> list[Primitive]:
    """Each entry moves no more than one of its inputs does."""
    choose = ops.maximum if call.kind_name == "Maximum" else ops.minimum
    dtype = call.outputs[0].dtype if call.outputs[0].dtype == "float64" else "float32"
    fixed = [np.array(x, dtype) for x in _operands(call) if not isinstance(x, KerasTensor)]

    def chosen(*xs: Any) -> Any:
        return functools.reduce(choose, [*xs, *fixed])

    if not fixed:
        return [Extreme(chosen, broadcasts=True, greatest=choose is ops.maximum)]
    if len(fixed) > 1 or len(call.inputs) > 1:
        return [Select(chosen, broadcasts=True)]
    limits = (fixed[0], np.inf) if choose is ops.maximum else (-np.inf, fixed[0])
    return [Clip(chosen, broadcasts=True, low=limits[0], high=limits[1])]


@rule("ops.Multiply", arguments="x2")
def _multiply(call: Call) -> list[Primitive]:
    if len(call.inputs) > 1:
        raise NoBound("a product of two varying tensors has no constant")
    (factor,) = (array(x) for x in call.args if not isinstance(x, KerasTensor))
    return [*_promoted(call), Scale(factor)]


@rule("ops.Divide ops.TrueDivide", arguments="x2")
def _divide(call: Call) -> list[Primitive]:
    if isinstance(call.args[1], KerasTensor) or not (np.abs(array(call.args[1])) > 1e-37).all():
        raise NoBound("its divisor can be zero")
    return [*_promoted(call), Scale(1 / array(call.args[1]))]


@rule("ops.Negative")
def _negative(call: Call) -> list[Primitive]:
    return [NEGATIVE]


@rule("ops.Diff", "n axis")
def _diff(call: Call) -> list[Primitive]:
    return [affine.Difference(call.operation.n, *within_sample(call, call.operation.axis))]


@rule("ops.Cast", "dtype")
def _cast(call: Call) -> list[Primitive]:
    if (dtype := call.outputs[0].dtype) not in ("float32", "float64"):
        raise NoBound(f"rounding to {dtype} makes it jump")
    return affine.cast(call.inputs[0], dtype) or [IDENTITY]


def _operands(call: Call) -> list[Any]:
    is_op = call.kind_name == (call.stock_name or "").removeprefix("ops.")
    return list(call.args if is_op else tree.flatten((call.args, call.kwargs.get("inputs", []))))


def _promoted(call: Call) -> list[Primitive]:
    """An array of float64 makes the result one."""
    return affine.cast(call.inputs[0], call.outputs[0].dtype)
