"""The outputs of a model in training: the dense layer behind each, and its loss and metrics."""

import dataclasses
from collections.abc import Callable
from typing import Any

import keras
from keras import ops

from deel_style_lip.backend import Tensor
from deel_style_lip.core.operators import Dense
from deel_style_lip.program import walk
from deel_style_lip.program.walk import Call

# On a tensor of shape (batch, classes), at inference.
_IDENTITIES = "activations.linear layers.Identity layers.Dropout layers.Flatten layers.Reshape"


@dataclasses.dataclass(frozen=True)
class DenseHead:
    """A call that maps x to x @ `kernel()` + bias, with the models' `k_coef_lip` folded in."""

    call: Call
    kernel: Callable[[], Tensor]


def dense_head(calls: list[Call], output: Any) -> DenseHead | None:
    """The dense layer that gives this symbolic output of these calls, if one does."""
    scale = 1.0
    for call in reversed(calls):
        if not any(result is output for result in call.outputs):
            continue
        layer = call.operation
        if call.stock_name == "layers.Dense":
            return DenseHead(call, lambda: ops.multiply(layer.kernel, scale))  # noqa: B023
        if call.bare and isinstance(getattr(layer, "operator", None), Dense) and layer.is_linear:
            return DenseHead(call, lambda: layer.effective_kernel() * scale)  # noqa: B023
        passes_on = call.kind is walk.Autocast or call.stock_name in _IDENTITIES.split()
        if call.kind is walk.ContainerScale:
            scale *= layer.scale
        elif not passes_on or call.inputs[0].shape != output.shape:
            break
        (output,) = call.inputs
    return None


def by_output(model: keras.Model, given: Any) -> list[Any]:
    """The part of a `compile` argument that belongs to each of the model's outputs."""
    outputs = model.output if isinstance(model, keras.Function) else None
    count = len(keras.tree.flatten(outputs)) or 1
    if count > 1 and isinstance(given, dict):
        names = sorted(outputs) if isinstance(outputs, dict) else model.output_names
        if len(names) == count and given.keys() <= set(names):
            return [given.get(name) for name in names]
    elif count > 1 and isinstance(given, list | tuple) and len(given) == count:
        return list(given)
    return [given] * count


def output_of(model: keras.Model, losses: Any, loss: Any) -> int | None:
    """The number of the output that a loss is for, among a model's `losses`, if it is for one."""
    places = [
        i for i, own in enumerate(by_output(model, losses)) if loss in keras.tree.flatten(own)
    ]
    return places[0] if len(places) == 1 else None
