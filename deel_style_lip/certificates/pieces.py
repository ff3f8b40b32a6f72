"""A tighter bound for a program that splits a tensor, or has several inputs.

The pieces of one tensor share its change: their squared changes add up to its own. So two branches
of constant 1 that are concatenated again have the constant 1, and not √2. For each value v, this
pass finds factors with ‖Δv‖² ≤ Σ (factor·‖Δs‖)², over the inputs and pieces s before it.
"""

import math
from collections.abc import Mapping
from typing import Any

from deel_style_lip.core.layer import Gain
from deel_style_lip.program.primitives.piecewise import Move
from deel_style_lip.program.steps import Program, Step, Value

_ROUNDED_UP = 1 + 2.0**-44

_Factors = dict[Value, float]


def bounds(program: Program, gains: Mapping[Step, Gain]) -> dict[Value, float]:
    """The constant from all the inputs together to each value; or nothing, if nothing is split."""
    if len(program.inputs) == 1 and not any(map(_splits, program.steps)):
        return {}
    wholes: dict[Step, _Factors] = {}

    def total(factors: _Factors) -> float:
        factors = dict(factors)
        for split, whole in reversed(wholes.items()):
            if largest := max(factors.pop(piece, 0.0) for piece in split.outputs):
                factors = _in_squares([factors, whole], [1.0, largest])
        return max(factors.values(), default=0.0)

    def visit(step: Step, inputs: list[_Factors]) -> list[_Factors]:
        gain = gains[step]
        weights = [gain.constant * weight for weight in gain.weights or [1.0] * len(inputs)]
        if len(inputs) > 1 and not gain.stacks:
            # By Cauchy-Schwarz, (Σ aₖ)² ≤ (Σ λₖ)·Σ aₖ²/λₖ for any positive λ.
            sizes = [max(w * total(x), 1e-150) for w, x in zip(weights, inputs, strict=True)]
            weights = [w * math.sqrt(sum(sizes) / s) for w, s in zip(weights, sizes, strict=True)]
        factors = _in_squares(inputs, weights)
        if not _splits(step):
            return [factors] * len(step.outputs)
        wholes[step] = factors
        return [{piece: 1.0} for piece in step.outputs]

    found = program.interpret([{source: 1.0} for source in program.inputs], visit)
    return {value: total(factors) for value, factors in found.items()}


def _splits(step: Step) -> bool:
    """Whether the outputs hold each entry of the input once."""
    if not isinstance(step.primitive, Move) or len(step.inputs) > 1 or len(step.outputs) == 1:
        return False
    shapes: Any = [[size or 1 for size in v.shape] for v in (*step.inputs, *step.outputs)]
    whole, *parts = map(math.prod, shapes)
    return whole == sum(parts)


def _in_squares(parts: list[_Factors], weights: list[float]) -> _Factors:
    found: _Factors = {}
    for part, weight in zip(parts, weights, strict=True):
        for source, factor in part.items():
            both = math.hypot(found.get(source, 0.0), weight * factor) * _ROUNDED_UP
            found[source] = math.inf if math.isnan(both) else both
    return found
