"""How far each value of a program can move, when its inputs move by one tolerance."""

import dataclasses
import math
from typing import Any

import keras
import numpy as np
from keras import ops

from deel_style_lip.certificates import folding, rounding
from deel_style_lip.certificates.bounds import Constants, LipschitzBound
from deel_style_lip.certificates.proof import Proof
from deel_style_lip.program.primitives.affine import Scale
from deel_style_lip.program.primitives.piecewise import Move
from deel_style_lip.program.steps import Program, Step, Value
from deel_style_lip.program.walk import Call

_NAME = "tolerance"


class Movement:
    """The changed input is x + tolerance·δ, and a radius is the size of δ.

    Args:
        proof: the model's.
        program: a part of its program that starts at the inputs.
        tolerances: an array for each input, which broadcasts to a batch of it; or `None`.

    Attributes:
        program, constants: those of the function of δ, whose first steps apply the tolerances.
        scale: a power of two in which radii are counted, so that float32 can hold them.
        speeds: how far each value can move while δ moves by `scale` in L2.
    """

    def __init__(self, proof: Proof, program: Program, tolerances: list[np.ndarray] | None) -> None:
        self.program, self.constants = program, proof.constants
        self.scale, bounds = proof.allowance.scales[program.inputs[0]], proof.constants.bounds
        if tolerances is not None:
            self.program = _with_tolerances(program, tolerances)
            self.constants = Constants(self.program)
            largest = max(float(tolerance.max()) for tolerance in tolerances)
            self.scale = rounding.scale_of(math.log2(self.scale / largest))
            bounds = {value: bound * largest * (1 + 2.0**-50) for value, bound in bounds.items()}
            for value, bound in self.constants.bounds.items():
                bounds[value] = min(bound, bounds.get(value, math.inf))
        self.speeds = {value: bound * self.scale for value, bound in bounds.items()}

    @property
    def bound(self) -> LipschitzBound:
        """That of the function of δ. A tolerance is only a unit, so it counts as no cost."""
        bound = self.constants.bound(self.program)
        shares = (dataclasses.replace(s, cost=1.0) if s.name == _NAME else s for s in bound.shares)
        return dataclasses.replace(bound, shares=tuple(shares))


def _with_tolerances(program: Program, tolerances: list[np.ndarray]) -> Program:
    """The tolerances go past any first steps that join or reshape the inputs.

    They then stand right before the first scaling or kernel, and are bounded together with it.
    """
    front, steps = dict(zip(program.inputs, tolerances, strict=True)), []
    for step in program.steps:
        if _only_moves(program, step) and all(value in front for value in step.inputs):
            front[step.outputs[0]] = _moved(step, [front.pop(value) for value in step.inputs])
        else:
            steps.append(step)
    call = Call(_NAME, keras.layers.Rescaling(1, name=_NAME), (), {}, None)
    first = [
        Step(Scale(t if np.ptp(t) else t.flat[0]), (Value(x.shape, x.dtype),), (x,), call)
        for x, t in front.items()
    ]
    return Program(
        program.name, tuple(step.inputs[0] for step in first), (*first, *steps), program.outputs
    )


def _only_moves(program: Program, step: Step) -> bool:
    """Whether each entry of its inputs reaches one place at most, and nothing else reads them."""
    return (
        isinstance(step.primitive, Move)
        and step.primitive.copies == step.copies == len(step.outputs) == 1
        and all(len(program.readers[x]) == 1 and x not in program.outputs for x in step.inputs)
        and all(map(folding.can_number, step.inputs))
    )


def _moved(step: Step, tolerances: list[np.ndarray]) -> np.ndarray:
    def moved(factor: float) -> np.ndarray:
        arrays: Any = (
            np.broadcast_to(t * factor, (1, *x.shape[1:])).astype(x.dtype)  # type: ignore[arg-type]
            for t, x in zip(tolerances, step.inputs, strict=True)
        )
        return np.asarray(step.apply(list(map(ops.convert_to_tensor, arrays)))[0], np.float64)

    # Up, since float32 rounds them. The constants of a padding do not move.
    return np.abs(moved(1 + 2.0**-23) - moved(0))
