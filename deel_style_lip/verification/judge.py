"""Joins the checker's bound on the exact network to the allowance for the model's rounding."""

import dataclasses
import math
from typing import Any

import numpy as np
from keras import ops

from deel_style_lip.certificates import rounding
from deel_style_lip.certificates.radii import RadiusFunction
from deel_style_lip.linalg import scores
from deel_style_lip.program.steps import Step, Value
from deel_style_lip.verification import checker, rewriting
from deel_style_lip.verification.checker import Multipliers, Region
from deel_style_lip.verification.network import Anchor


@dataclasses.dataclass(frozen=True, eq=False)
class Claim:
    """That within `radius` of `x`, the first of `classes` stays ahead of the second.

    Attributes:
        index: the input's, among those that are verified together.
        reference: a point of that region, where the units that are not piecewise linear are run.
        split: the form of the network that the multipliers are for; see `rewriting.rewritten`.
    """

    index: int
    x: np.ndarray
    classes: tuple[int, int]
    radius: float
    reference: np.ndarray
    split: bool = False


class Judge:
    """Decides whether multipliers prove a claim about a classifier.

    Args:
        function: the classifier.
        sample: an input of the size that the claims will have.
        norm, limits, split: those of the claims.
    """

    def __init__(
        self,
        function: RadiusFunction,
        sample: np.ndarray,
        norm: str,
        limits: tuple[float, float],
        split: bool,
    ) -> None:
        self._function, self.norm, self.limits = function, norm, limits
        shapes = {value: tuple(tensor.shape) for value, tensor in self._run(sample).items()}
        self.network = rewriting.rewritten(function, shapes, split)
        self._is_anchored = any(layer.step for layer in self.network.layers)
        # Multiplying the matrices out rounds in float64. An allowance for float32 covers that a
        # million times over, and one for float64 must be widened to.
        self._coarse, proof = None, function.proof
        if any(value.dtype == "float64" for value in function.program.producers):
            self._coarse = rounding.Allowance(proof.program, proof.constants, finest=2.0**-33)

    def accepts(self, claim: Claim, multipliers: Multipliers) -> bool:
        anchors, allowance = self.anchors(claim.reference), self.allowance(claim)
        self._compare(claim, anchors, allowance)
        region = self.region(claim)
        return (
            checker.lower_bound(self.network, region, anchors, claim.classes, multipliers)
            > allowance
        )

    def column(self, x: np.ndarray) -> np.ndarray:
        return x.astype(np.float64).reshape(-1, 1) / self._function.input_scale

    def region(self, claim: Claim) -> Region:
        """A little wider than the claim's, since the user's input may have been rounded to `x`."""
        centre, scale, (low, high) = self.column(claim.x), self._function.input_scale, self.limits
        size = np.linalg.norm(centre[:, 0], math.inf if self.norm == "linf" else 2)
        radius = claim.radius / scale + 2 * rounding.unit(claim.x.dtype.name) * float(size)
        return Region(centre, radius, self.norm, (low / scale, high / scale))

    def anchors(self, point: np.ndarray) -> list[Anchor]:
        tensors = self._run(point) if self._is_anchored else {}

        def stacked(values: tuple[Value, ...]) -> np.ndarray:
            return np.vstack([np.asarray(tensors[v], np.float64).reshape(-1, 1) for v in values])

        steps = (layer.step for layer in self.network.layers)
        return [(stacked(step.inputs), stacked(step.outputs)) if step else None for step in steps]

    def allowance(self, claim: Claim) -> float:
        """The lead that rounding could undo anywhere in the region, or ∞ if the claim is amiss."""
        function, region, (own, rival) = self._function, self.region(claim), claim.classes
        found = function.by_rival(tensors := self._run(claim.x))
        radii, error, growth = (np.broadcast_to(v, found.radii.shape)[0] for v in found[1:])
        distance = region.l2_radius * (1 + 2.0**-20)
        if not (
            int(found.prediction[0]) == own
            and distance * function.input_scale < radii[own]  # beyond that, something may overflow
            and np.linalg.norm(self.column(claim.reference) - region.centre) <= distance
            and self.limits[0] <= claim.x.min() <= claim.x.max() <= self.limits[1]
        ):
            return math.inf
        lead = float(error[rival] + distance * growth[rival])
        if self._coarse is not None:
            form = self._coarse.errors[function.program.outputs[0]] / function.logit_scale
            offset, slope = self._coarse.evaluate([form], tensors, "float64")
            lead += math.sqrt(2) * float(offset[0, 0] + distance * slope[0])
        # Twice if there are anchors, which come from a rounded run too.
        return (1 + self._is_anchored) * (1 + 2.0**-10) * lead + function.tie

    def _compare(self, claim: Claim, anchors: list[Anchor], allowance: float) -> None:
        """A net under the rewriting: at the reference, the network must have the program's lead."""
        _, nodes = self.network.run(self.column(claim.reference), anchors)
        logits = self._function.logits(ops.convert_to_tensor(claim.reference[None]))
        expected = np.asarray(scores.per_class(logits), np.float64)[0] / self._function.logit_scale
        own, rival = (self.network.logits(nodes)[:, 0] - expected)[[*claim.classes]]
        if abs(own - rival) > 2 * allowance:
            raise RuntimeError(
                "The matrices of the bound do not compute what the model does. That is a bug in "
                "deel_style_lip: please report it, with the model."
            )

    def _run(self, x: np.ndarray) -> dict[Value, Any]:
        return self._function.program.interpret([ops.convert_to_tensor(x[None])], Step.apply)
