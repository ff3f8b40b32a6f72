"""Joins the checker's bound on the exact network to the allowance for the model's rounding."""

import dataclasses
import math
from typing import Any

import numpy as np
from keras import ops

from deel_style_lip.certificates import rounding
from deel_style_lip.certificates.entrywise import Scalings
from deel_style_lip.certificates.radii import RadiusFunction
from deel_style_lip.program import inference
from deel_style_lip.program.steps import Value
from deel_style_lip.verification import checker, rewriting
from deel_style_lip.verification.checker import Multipliers, Region
from deel_style_lip.verification.network import Anchor


@dataclasses.dataclass(frozen=True, eq=False)
class Claim:
    """That within `radius` of `x`, the first of `classes` stays ahead of the second.

    The two are places among all the scores of one input; see `Decision`.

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
    """Decides whether multipliers prove a claim about a model.

    Args:
        function: the model and its decision, in L2.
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
        self._units, self._is_fixed = _units(function, sample.shape)
        self.network = rewriting.rewritten(function, shapes, self._units, split)
        self._is_anchored = any(layer.step for layer in self.network.layers)
        # Multiplying the matrices out rounds in float64. An allowance for float32 covers that a
        # million times over, and one for float64 must be widened to.
        self._coarse, proof = None, function.proof
        if any(value.dtype == "float64" for value in function.program.producers):
            self._coarse = rounding.Allowance(proof.program, proof.constants, finest=2.0**-33)

    def accepts(self, claim: Claim, multipliers: Multipliers) -> bool:
        return self.least_lead(claim, multipliers) > 0

    def least_lead(self, claim: Claim, multipliers: Multipliers) -> float:
        """A bound on the lead anywhere in the region, after rounding; −∞ if nothing is proven."""
        anchors, allowance = self.anchors(claim.reference), self.allowance(claim)
        self._compare(claim, anchors, allowance)
        region = self.region(claim)
        bound = checker.lower_bound(self.network, region, anchors, claim.classes, multipliers)
        return bound - allowance if bound - allowance > -math.inf else -math.inf  # also for NaN

    def column(self, x: np.ndarray) -> np.ndarray:
        return x.astype(np.float64).reshape(-1, 1) / self._units

    def region(self, claim: Claim) -> Region:
        """A little wider than the claim's, since the user's input may have been rounded to `x`."""
        function, centre = self._function, self.column(claim.x)
        size = np.linalg.norm(centre[:, 0], math.inf if self.norm == "linf" else 2)
        # The division by a tolerance rounds too.
        share = (2 if function.tolerance is None else 4) * rounding.unit(claim.x.dtype.name)
        radius = claim.radius / function.input_scale + share * float(size)
        low, high = (
            np.nextafter(
                np.where(self._is_fixed, centre + side * share * abs(centre), end / self._units),
                side * math.inf,
            )
            for side, end in zip((-1, 1), self.limits, strict=True)
        )
        return Region(centre, radius, self.norm, (low, high))

    def anchors(self, point: np.ndarray) -> list[Anchor]:
        tensors = self._run(point) if self._is_anchored else {}

        def stacked(values: tuple[Value, ...]) -> np.ndarray:
            return np.vstack([np.asarray(tensors[v], np.float64).reshape(-1, 1) for v in values])

        steps = (layer.step for layer in self.network.layers)
        return [(stacked(step.inputs), stacked(step.results)) if step else None for step in steps]

    def allowance(self, claim: Claim) -> float:
        """The lead that rounding could undo anywhere in the region, or ∞ if the claim is amiss."""
        function, region, (own, rival) = self._function, self.region(claim), claim.classes
        tensors, (place, winner) = self._run(claim.x), divmod(own, function.decision.classes)
        if function.decision.task == "regression":
            rates, is_ahead = function.rates(tensors), True
        else:
            prediction, *_, rates = function.by_rival(tensors)
            is_ahead = np.ravel(prediction)[place] == winner
        shape = function.decision.scores(tensors[function.program.outputs[0]]).shape
        error, growth, limit, tie = (
            float(np.broadcast_to(v, shape).flat[rival])
            for v in (rates.error, rates.growth, rates.limit, function.tie)
        )
        distance, move = (
            region.l2_radius * (1 + 2.0**-20),
            self.column(claim.reference) - region.centre,
        )
        if not (
            is_ahead
            and rival // function.decision.classes == place
            and distance < limit * (1 - 2.0**-18)  # beyond that, something may overflow
            and np.linalg.norm(move) <= distance
            and not move[self._is_fixed].any()
            and np.array_equal(*map(self._movable, (claim.x, claim.reference)))  # one mask for both
            and self.limits[0] <= claim.x.min() <= claim.x.max() <= self.limits[1]
        ):
            return math.inf
        lead = error + distance * growth
        if self._coarse is not None:
            form = self._coarse.errors[function.program.outputs[0]] / function.logit_scale
            offset, slope = self._coarse.evaluate([form], tensors, "float64", function.speeds)
            lead += math.sqrt(2) * float(offset[0, 0] + distance * slope[0])
        # Twice if there are anchors, which come from a rounded run too.
        return (1 + self._is_anchored) * (1 + 2.0**-10) * lead + tie

    def _compare(self, claim: Claim, anchors: list[Anchor], allowance: float) -> None:
        """A net under the rewriting: at the reference, the network must have the program's lead."""
        _, nodes = self.network.run(self.column(claim.reference), anchors)
        logits = self._function.logits(ops.convert_to_tensor(claim.reference[None]))
        scores = np.asarray(self._function.decision.scores(logits), np.float64)
        expected = scores.ravel() / self._function.logit_scale
        own, rival = (self.network.logits(nodes)[:, 0] - expected)[[*claim.classes]]
        # Subtracting a threshold rounds at the size of the result.
        if abs(own - rival) > 2 * allowance + 2.0**-22 * np.abs(expected[[*claim.classes]]).max():
            raise RuntimeError(
                "The matrices of the bound do not compute what the model does. That is a bug in "
                "deel_style_lip: please report it, with the model."
            )

    def _movable(self, x: np.ndarray) -> Any:
        function = self._function
        return inference.movable(function.program, function.inputs, ops.convert_to_tensor(x[None]))

    def _run(self, x: np.ndarray) -> dict[Value, Any]:
        return self._function.run(ops.convert_to_tensor(x[None]))


def _units(function: RadiusFunction, shape: tuple[int, ...]) -> tuple[np.ndarray, np.ndarray]:
    """Columns with the unit of each entry of the input, and with a mark on those that never move.

    Any unit is sound for those. A small one keeps them from adding to the first layer's norm.
    """
    given = 1.0 if function.tolerance is None else function.tolerance
    units = np.broadcast_to(given, shape).reshape(-1, 1) * function.input_scale
    is_fixed, weights = units == 0, np.ones_like(units)
    if not function.inputs.are_several:
        *_, last = [Scalings(), *function.proof.allowance.scaled_inputs.values()]
        weights = np.broadcast_to(np.where(last.factor, last.factor, 1), (1, *shape)).reshape(-1, 1)
    typical = np.median((units * weights)[~is_fixed])
    return np.where(is_fixed, 0.1 * typical / weights, units), is_fixed
