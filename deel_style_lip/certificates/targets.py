"""The constants that a model keeps however it is trained.

These are targets, from the layers' `k_coef_lip`. A bound is of the present weights, and says
nothing of the next ones.
"""

import dataclasses
import math
from collections.abc import Callable
from typing import Any

import keras

from deel_style_lip.certificates import bounds, classifier
from deel_style_lip.constraints import BoundingConstraint
from deel_style_lip.core.layer import Gain, LipschitzLayer
from deel_style_lip.program import classes, lowering
from deel_style_lip.program.blocks import Block
from deel_style_lip.program.primitive_layer import PrimitiveLayer
from deel_style_lip.program.primitives.affine import Scale
from deel_style_lip.program.primitives.piecewise import Move
from deel_style_lip.program.rules import kernels
from deel_style_lip.program.steps import Program, Step, Value
from deel_style_lip.program.walk import Call


@dataclasses.dataclass(frozen=True)
class Target:
    """What one output of a model keeps.

    Attributes:
        whole, each: the constant of all its entries together, and that of each alone.
        probability: whether it comes from a sigmoid or a softmax.
        free: a layer before it whose weights nothing constrains.
    """

    whole: float
    each: float
    probability: bool
    free: str | None


def targets(model: keras.Layer) -> list[Target]:
    """One for each output."""
    program = lowering.lower(model)
    gains = gains_by_call(program, _kept)
    wholes = bounds.propagate(program, gains)

    def each(value: Value) -> float:
        if (step := program.producers.get(value)) is None:
            return 1.0
        layer, whole = step.call.operation, wholes[value]
        if isinstance(layer, PrimitiveLayer) and layer.has_kernel and isinstance(gains[step], Kept):
            return layer.target([wholes[x] for x in step.inputs])[1]
        if isinstance(step.primitive, Scale | Move) and not getattr(layer, "weights", None):
            return min(whole, bounds.own_gain(step).constant * max(map(each, step.inputs)))
        return whole

    def target(part: Program) -> Target:
        free = (step.call.name for step in part.steps if math.isinf(wholes[step.outputs[0]]))
        probability = classifier.probabilities_in(part) is not None
        return Target(wholes[part.outputs[0]], each(*part.outputs), probability, next(free, None))

    return [target(program.until(output)) for output in program.outputs]


def gains_by_call(program: Program, gain_of: Callable[[Call], Gain | None]) -> dict[Step, Gain]:
    """The steps' own gains, except where `gain_of` gives one for a whole call."""
    gains = {}
    for call, steps in program.by_call():
        if (gain := gain_of(call)) is None:
            gains.update({step: bounds.own_gain(step) for step in steps})
        else:
            gains.update({**dict.fromkeys(steps, Gain(1.0)), steps[0]: gain})
    return gains


@dataclasses.dataclass(frozen=True, kw_only=True)
class Kept(Gain):
    """The gain that a `LipschitzLayer` keeps under any weights."""

    layer: LipschitzLayer

    def of(self, sizes: list[Any]) -> Any:
        return self.layer.target(sizes)[0]


def _kept(call: Call) -> Gain | None:
    layer = call.operation
    if classes.declares_its_gain(layer):
        # A user's layer may have declared more than its `k_coef_lip`.
        shapes = [x.shape for x in call.inputs]
        shape: Any = shapes if len(shapes) > 1 else shapes[0]
        ones, ours = [1.0] * len(shapes), not classes.overridden(layer)
        kept = ours or layer.gain(shape).of(ones) <= layer.target(ones)[0]
        return Kept(layer.k_coef_lip, layer=layer) if kept else None
    if not (drifting := trainable_weights(call)):
        return None
    if kernels.has_kernel(call) and len(drifting) == 1:
        constraint = drifting[0].constraint
        if isinstance(constraint, BoundingConstraint) and len(maps := kernels.factors(call)) == 1:
            # The first step applies the constraint, whatever the initializer drew.
            return Gain(constraint.constant(maps[0][0], tuple(drifting[0].shape)))
    return Gain(math.inf)


def trainable_weights(call: Call) -> list[keras.Variable]:
    """The weights by which training can change the constant of a stock layer."""
    layer = call.operation
    if call.stock_name == "layers.BatchNormalization":
        return [layer.moving_variance] * layer.trainable
    own = getattr(layer, "trainable_weights", []) if call.stock_name or call.kind is Block else []
    # An activation is a call of its own.
    return [weight for weight in own if "kernel" in weight.name or not call.bare]
