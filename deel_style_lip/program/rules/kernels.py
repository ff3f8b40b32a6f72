"""Dense layers and convolutions."""

import dataclasses
from collections.abc import Callable
from typing import Any

import numpy as np
from keras import KerasTensor, ops

from deel_style_lip.backend import Tensor
from deel_style_lip.core import operators
from deel_style_lip.program.primitives import affine
from deel_style_lip.program.primitives.affine import Contraction, Linear, Scale
from deel_style_lip.program.primitives.base import NoBound, Primitive, array
from deel_style_lip.program.primitives.piecewise import in_layout
from deel_style_lip.program.rules.base import RULES, rule, within_sample
from deel_style_lip.program.walk import Call

_COMMON = "activation use_bias lora_rank lora_alpha"
_WINDOW = f"{_COMMON} kernel_size strides padding data_format dilation_rate"


@rule("layers.Dense", f"{_COMMON} units", defaults_only="quantization_config", arguments="training")
@rule("layers.Conv{}D", f"{_WINDOW} filters groups")
@rule("layers.Conv{}DTranspose", f"{_WINDOW} filters output_padding")
@rule("layers.DepthwiseConv{}D", f"{_WINDOW} depth_multiplier")
@rule("layers.SeparableConv{}D", f"{_WINDOW} depth_multiplier filters")
def _linear(call: Call) -> list[Primitive]:
    layer, x = call.operation, call.inputs[0]
    *first, (operator, read) = factors(call)
    kernel, uncertainty = _with_lora(call, read)
    bias = np.array(layer.bias, x.dtype) if layer.use_bias else None
    maps: list[Primitive] = [Linear(part, np.array(own(), x.dtype)) for part, own in first]
    maps.append(Linear(operator, kernel, bias, uncertainty * operator.overlap))
    return in_layout(getattr(layer, "data_format", "channels_last"), x.shape, maps)


def has_kernel(call: Call) -> bool:
    """Whether this is a call of a stock dense layer or convolution."""
    return call.stock_name in RULES and RULES[call.stock_name].translate is _linear


def factors(call: Call) -> list[tuple[operators.Operator, Callable[[], Tensor]]]:
    """The channels-last maps that such a call applies in turn, each with its live kernel."""
    layer, name = call.operation, call.kind_name
    if name == "Dense":
        return [(operators.Dense(units=layer.units), lambda: layer.kernel)]
    kind: Any = operators.Transposed if "Transpose" in name else operators.Convolution
    kind = kind if name.startswith("Conv") else operators.Depthwise
    names = {field.name for field in dataclasses.fields(kind)} & layer.get_config().keys()
    operator = kind(**{name: getattr(layer, name) for name in names}).channels_last()
    if not name.startswith("Separable"):
        return [(operator, lambda: layer.kernel)]
    return [
        (operator, lambda: layer.depthwise_kernel),
        (
            operators.Dense(units=layer.filters),
            lambda: ops.reshape(layer.pointwise_kernel, (-1, layer.filters)),
        ),
    ]


def _with_lora(call: Call, read: Callable[[], Tensor]) -> tuple[np.ndarray, float]:
    """The kernel, and its `Linear.uncertainty`. Under LoRA the layer's own may be of 16 bits."""
    layer, dtype = call.operation, call.inputs[0].dtype
    if not getattr(layer, "lora_enabled", False):
        return np.array(read(), dtype), 0.0
    base = array(next(weight for weight in layer.weights if weight.name == "kernel"))
    left = array(layer.lora_kernel_a) * (layer.lora_alpha / layer.lora_rank)
    right = array(layer.lora_kernel_b)
    magnitudes = np.abs(base) + np.abs(left) @ np.abs(right)
    # The factors are float32 even in a float64 layer, and so is their product.
    roundings = (layer.lora_rank + 4) * (2.0**29 if dtype == "float64" else 1)
    return (base + left @ right).astype(dtype), roundings * float(np.linalg.norm(magnitudes))


@rule(
    "layers.EinsumDense",
    f"{_COMMON} equation output_shape bias_axes",
    defaults_only="quantization_config",
    arguments="training",
)
def _einsum(call: Call) -> list[Primitive]:
    layer = call.operation
    source, own, result = layer.equation.replace("->", ",").split(",")
    if (
        source[0] != result[0]
        or source[0] in own
        or (source[0] == "." and call.inputs[0].ndim <= len(source) - 3)
    ):
        raise NoBound("it mixes the samples of a batch")
    repeats = any(
        len(set(p)) < len(p) for p in (part.replace("...", "") for part in (source, own, result))
    )
    if repeats or set(source) - set(own + result) or set(own) - set(source + result):
        raise NoBound(
            f"its equation {layer.equation!r} sums or repeats an axis of one factor alone"
        )
    product = Contraction(layer.equation, *_with_lora(call, lambda: layer.kernel))
    return [product] if layer.bias is None else [product, Scale(shift=array(layer.bias))]


@rule("ops.Matmul", arguments="x2")
def _matmul(call: Call) -> list[Primitive]:
    if isinstance(call.args[1], KerasTensor) or np.ndim(call.args[1]) != 2:
        raise NoBound("only a product with a constant matrix on the right has a constant")
    within_sample(call, -1)
    matrix = array(call.args[1])  # rounding it to float32 is among the products' roundings
    linear = Linear(operators.Dense(units=matrix.shape[1]), matrix)
    return [*affine.cast(call.inputs[0], call.outputs[0].dtype), linear]
