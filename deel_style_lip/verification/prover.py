"""Runs the search on the open pairs of inputs and rivals, and hands its results to the checker."""

import dataclasses
import math
import time
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import threadpoolctl
from keras import ops

from deel_style_lip.certificates import rounding
from deel_style_lip.certificates.radii import RadiusFunction
from deel_style_lip.program.steps import Step, Value
from deel_style_lip.verification import checker, rewriting, search
from deel_style_lip.verification.checker import Multipliers, Region
from deel_style_lip.verification.network import Anchor
from deel_style_lip.verification.search import Problem, Search, State

_UNITS_PER_BATCH = 2**17
_WIDTHS = (4, 16, 64)  # of a batch; each is compiled apart
_LOOSENINGS = (1.0, 1.01, 1.05)  # tried in turn, where Lanczos has missed a norm


@dataclasses.dataclass(frozen=True, eq=False)
class Claim:
    """That within `radius` of `x`, the first of `classes` stays ahead of the second.

    Attributes:
        index: the input's, among those that are verified together.
        reference: a point of that region, at which the units that are not piecewise linear are run.
    """

    index: int
    x: np.ndarray
    classes: tuple[int, int]
    radius: float
    reference: np.ndarray


class Judge:
    """Decides whether multipliers prove a claim about a classifier, with its rounding.

    Args:
        function: the classifier.
        sample: an input of the size that the claims will have.
        norm, limits: those of their regions.
    """

    def __init__(
        self, function: RadiusFunction, sample: np.ndarray, norm: str, limits: tuple[float, float]
    ) -> None:
        self._function, self.norm, self.limits = function, norm, limits
        tensors = self._run(sample)
        self.network = rewriting.rewritten(
            function, {v: tuple(t.shape) for v, t in tensors.items()}
        )
        self._is_anchored = any(layer.step for layer in self.network.layers)
        self._cache: tuple[Any, Any] = (None, None)

    def column(self, x: np.ndarray) -> np.ndarray:
        return x.astype(np.float64).reshape(-1, 1) / self._function.input_scale

    def region(self, claim: Claim) -> Region:
        scale, (low, high) = self._function.input_scale, self.limits
        return Region(
            self.column(claim.x), claim.radius / scale, self.norm, (low / scale, high / scale)
        )

    def anchors(self, point: np.ndarray) -> list[Anchor]:
        tensors = self._run(point) if self._is_anchored else {}

        def stacked(values: tuple[Value, ...]) -> np.ndarray:
            return np.vstack([np.asarray(tensors[v], np.float64).reshape(-1, 1) for v in values])

        steps = (layer.step for layer in self.network.layers)
        return [step and (stacked(step.inputs), stacked(step.outputs)) for step in steps]

    def allowance(self, claim: Claim) -> float:
        """The lead that rounding could undo anywhere in the region, or ∞ if the claim is amiss."""
        if self._cache[0] is not claim.x:
            self._cache = (
                claim.x,
                [np.asarray(v) for v in self._function.by_rival(self._run(claim.x))],
            )
        (own,), (radii,), (error,), growth = self._cache[1]
        region, rival = self.region(claim), claim.classes[1]
        distance = region.l2_radius * (1 + 2.0**-20)
        away = np.linalg.norm(self.column(claim.reference) - region.centre)
        # The radius of the prediction itself is the distance at which something could overflow.
        if own != claim.classes[0] or not (
            away <= distance and distance * self._function.input_scale < radii[own]
        ):
            return math.inf
        if not self.limits[0] <= claim.x.min() <= claim.x.max() <= self.limits[1]:
            return math.inf
        rounded = (
            np.broadcast_to(error, radii.shape)[rival]
            + distance * np.broadcast_to(growth, (1, len(radii)))[0, rival]
        )
        # An anchor is a rounded run, too. A float64 model also pays for multiplying its matrices out.
        times = (1 + self._is_anchored) * max(1.0, 2.0**-33 / rounding.unit(self._function.dtype))
        return float(rounded) * times * (1 + 2.0**-10) + self._function.tie

    def accepts(self, claim: Claim, multipliers: Multipliers) -> bool:
        region, anchors = self.region(claim), self.anchors(claim.reference)
        allowance = self.allowance(claim)
        self._compare(claim, anchors, allowance)
        return (
            checker.lower_bound(self.network, region, anchors, claim.classes, multipliers)
            > allowance
        )

    def _compare(self, claim: Claim, anchors: list[Anchor], allowance: float) -> None:
        """A net under the rewriting: at the reference, the network must have the program's lead."""
        _, nodes = self.network.run(self.column(claim.reference), anchors)
        found = self.network.logits(nodes)[[*claim.classes], 0]
        logits = np.asarray(self._function.logits(ops.convert_to_tensor(claim.reference[None])))[0]
        expected = (
            np.pad(logits, (int(len(logits) == 1), 0))[[*claim.classes]]
            / self._function.logit_scale
        )
        if abs(np.diff(found - expected)) > 2 * allowance:
            raise RuntimeError(
                "The matrices of the bound do not compute what the model does. That is a bug in "
                "deel_style_lip: please report it, with the model."
            )

    def _run(self, x: np.ndarray) -> dict[Value, Any]:
        return self._function.program.interpret([ops.convert_to_tensor(x[None])], Step.apply)


@dataclasses.dataclass(eq=False)
class _Job:
    claim: Claim
    allowance: float
    problem: Problem
    state: State


class Prover:
    """Keeps a batch of claims in the search. Each leaves it once it is proven or hopeless."""

    def __init__(self, judge: Judge, steps: int) -> None:
        self._judge = judge
        self._search = Search(judge.network, judge.norm, np.isfinite(judge.limits).any(), steps)
        affordable = [
            w for w in _WIDTHS if w * self._search.units <= 4 * _UNITS_PER_BATCH or w == _WIDTHS[0]
        ]
        self._widths, self._width = affordable, 0

    def proofs(
        self, claims: list[Claim], deadline: float, on_round: Callable[[], None]
    ) -> Iterator[tuple[Claim, Multipliers]]:
        """Yields the claims that it proves. When one fails, the others of its input are dropped."""
        wide_enough = (w for w in self._widths if w >= len(claims))
        self._width = max(self._width, next(wide_enough, self._widths[-1]))
        waiting, failed, jobs = iter(claims), set(), list[_Job]()
        while time.monotonic() < deadline:
            jobs = [job for job in jobs if job.claim.index not in failed]
            while len(jobs) < self._width and (claim := next(waiting, None)):
                if claim.index not in failed:
                    jobs.append(self._job(claim))
            if not jobs:
                return
            problems, states = [job.problem for job in jobs], [job.state for job in jobs]
            states, bounds, multipliers_of = self._search.round(problems, states, self._width)
            on_round()
            for column, job in enumerate(list(jobs)):
                job.state, spare = states[column], bounds[column] - job.allowance
                share = job.state.done.item() / self._search.steps
                if spare > 0 and (checked := self._checked(job.claim, multipliers_of(column))):
                    jobs.remove(job)
                    yield job.claim, checked
                elif share >= 1 or (share >= 0.5 and not spare > -job.problem.drop):
                    failed.add(job.claim.index)

    def _job(self, claim: Claim) -> _Job:
        judge = self._judge
        problem = search.problem_of(
            judge.network,
            judge.region(claim),
            claim.classes,
            judge.anchors(claim.x),
            judge.column(claim.reference),
            judge.anchors(claim.reference),
        )
        return _Job(claim, judge.allowance(claim), problem, self._search.first_state())

    @threadpoolctl.threadpool_limits.wrap(limits=1, user_api="blas")  # its blocks are small
    def _checked(self, claim: Claim, found: Multipliers) -> Multipliers | None:
        for factor in _LOOSENINGS:
            # Each layer's Q gains the factor on its P, and the earlier layers make room for that.
            powers = [factor**n for n in range(len(found.p), -1, -1)]
            loosened = found._replace(
                mu=[mu * power for mu, power in zip(found.mu, powers, strict=True)],
                p=[p * power for p, power in zip(found.p, powers[1:], strict=True)],
                q=[q * power for q, power in zip(found.q, powers, strict=False)],
            )
            if self._judge.accepts(claim, loosened):
                return loosened
        return None
