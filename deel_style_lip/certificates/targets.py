"""The constant that a model keeps however it is trained, against which metrics are checked.

This is a target, from the layers' `k_coef_lip`. A bound is of the present weights, and says
nothing of the next ones.
"""

import dataclasses
import math
from typing import Any

import keras

from deel_style_lip import program
from deel_style_lip.certificates import bounds
from deel_style_lip.certificates.classifier import IDENTITIES
from deel_style_lip.constraints import BoundingConstraint
from deel_style_lip.core.layer import Gain
from deel_style_lip.layers.kernel import KernelLayer
from deel_style_lip.metrics import Provable
from deel_style_lip.program import Call
from deel_style_lip.program.rules import RULES, activations, kernels

_SLACK = 1 + 1e-4  # for constants that are rounded up
# In these, each output follows one input.
_ENTRYWISE = (*IDENTITIES, program.ContainerScale, keras.layers.Rescaling, keras.layers.Concatenate)


@dataclasses.dataclass(frozen=True)
class _Target:
    """For one tensor: the constant of all its entries together, and that of each alone."""

    whole: float
    each: float
    probability: bool = False
    free: str | None = None  # a layer before it whose weights nothing constrains


def check_metrics(model: keras.Model, metrics: Any) -> None:
    """Raises `ValueError` if a provable metric assumes a constant that the model does not keep."""
    if not (provable := _provable(metrics)):
        return
    try:
        traced = program.trace(model)
        targets = _targets(traced)
    except ValueError as error:
        raise type(error)(f"{provable[0].name} assumes a constant of the model. {error}") from None
    for target, own in zip(targets, _by_output(model, traced, metrics), strict=True):
        for metric in _provable(own):
            if fault := _fault(metric, target):
                raise ValueError(
                    f"{metric.name} assumes `lip_const={metric.lip_const:g}`, but {fault}. "
                    "`CertificationCallback` measures the constant instead of assuming it."
                )


def _provable(metrics: Any) -> list[Provable]:
    leaves = keras.tree.flatten(metrics)
    classes: list[Any] = [m for m in leaves if isinstance(m, type) and issubclass(m, Provable)]
    made = [*leaves, *(kind() for kind in classes)]  # Keras takes a class for its default instance
    return [metric for metric in made if isinstance(metric, Provable)]


def _by_output(model: keras.Model, traced: program.Graph, metrics: Any) -> list[Any]:
    count = len(keras.tree.flatten(traced.outputs))
    if count > 1 and isinstance(metrics, dict):
        names = sorted(traced.outputs) if isinstance(traced.outputs, dict) else model.output_names
        if len(names) == count and metrics.keys() <= set(names):
            return [metrics.get(name) for name in names]
    elif count > 1 and isinstance(metrics, list | tuple) and len(metrics) == count:
        return list(metrics)
    return [metrics] * count


def _fault(metric: Provable, target: _Target) -> str | None:
    if target.free:
        return f"nothing holds the constant of layer {target.free!r} while it trains"
    if target.probability and not metric.multiclass:
        return "it reads the sign of a logit, and the model ends in a probability"
    lead = min(2 * target.each, math.sqrt(2) * target.whole) if metric.multiclass else target.each
    if lead <= metric.slope * _SLACK:
        return None
    if 2 * metric.lip_const * _SLACK >= lead and metric.multiclass:
        return "the model keeps that only for each output alone: pass `disjoint_neurons=True`"
    needed = metric.lip_const * lead / metric.slope
    return f"the model's layers keep only {needed:.5g}: pass that as `lip_const`"


def _targets(traced: program.Graph) -> list[_Target]:
    ours = {call for call in traced.calls if program.declares_its_gain(call.operation)}
    free = {call for call in traced.calls if call not in ours and _drifts(call)}
    with_kernel = [call for call in ours if isinstance(call.operation, KernelLayer)]
    gains = bounds.gains_of(traced, skip={*with_kernel, *free})

    def visit(call: Call, inputs: list[_Target]) -> list[_Target]:
        wholes = [x.whole for x in inputs]
        culprit = next((x.free for x in inputs if x.free), None)
        whole = each = math.inf if call in free else 0.0
        if call in gains:
            gain = _constrained(call, gains[call])
            whole = each = gain.of(wholes)
            if call.kind in _ENTRYWISE:
                each = min(whole, gain.constant * max(x.each for x in inputs))
        if call in ours:
            whole, each = map(max, (whole, each), call.operation.target(wholes))
        culprit = culprit or (call.name if math.isinf(whole) else None)
        passed_on = call.kind in _ENTRYWISE and any(x.probability for x in inputs)
        probability = passed_on or call.kind in activations.PROBABILITIES
        return [_Target(whole, each, probability, culprit)] * len(call.outputs)

    return traced.run([_Target(1.0, 1.0)] * len(keras.tree.flatten(traced.inputs)), visit)


def _drifts(call: Call) -> bool:
    """Whether training can raise a stock layer's constant without limit."""
    layer = call.operation
    if call.kind not in RULES or not isinstance(layer, keras.Layer):
        return False
    if call.kind is keras.layers.BatchNormalization:
        return layer.trainable
    own = [weight for weight in layer.trainable_weights if weight.name != "bias"]
    if call.kind in kernels.RULES:
        own = [weight for weight in own if "kernel" in weight.name]  # not an activation's
        return len(own) > 1 or any(not isinstance(w.constraint, BoundingConstraint) for w in own)
    return bool(own)


def _constrained(call: Call, gain: Gain) -> Gain:
    """A stock kernel's gain, raised to what its constraint allows."""
    if call.kind not in kernels.RULES or not isinstance(call.operation, keras.Layer):
        return gain
    for weight in call.operation.trainable_weights:
        if isinstance(weight.constraint, BoundingConstraint):
            operator, _ = kernels.linear_map(call)
            # The first step applies the constraint, whatever the initializer drew.
            return Gain(weight.constraint.constant(operator, tuple(weight.shape)))
    return gain
