"""Runs the search on the open pairs of inputs and rivals, and hands its results to the judge."""

import dataclasses
import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
import threadpoolctl

from deel_style_lip.verification.checker import Multipliers
from deel_style_lip.verification.judge import Claim, Judge
from deel_style_lip.verification.problem import Problem, problem_of
from deel_style_lip.verification.search import Search, State

_UNITS_PER_BATCH = 2**18
_WIDTHS = (4, 16, 64)  # of a batch; each is compiled apart
_LOOSENINGS = (1.0, 1.01, 1.05)  # tried in turn, where Lanczos has missed a norm


class Outcome(NamedTuple):
    """A claim with its proof, or with `None` and whether a tighter bound might still prove it."""

    claim: Claim
    multipliers: Multipliers | None
    is_close: bool = False


@dataclasses.dataclass(eq=False)
class _Job:
    claim: Claim
    allowance: float
    problem: Problem
    state: State
    best: float = -math.inf  # of its bounds so far, which rise and fall with Adam's steps


class Prover:
    """Keeps a batch of claims in the search. Each leaves it once it is proven or hopeless."""

    def __init__(self, judge: Judge, steps: int) -> None:
        self._judge, self._width = judge, _WIDTHS[0]
        self._search = Search(judge.network, judge.norm, steps)

    def proofs(self, claims: list[Claim], goes_on: Callable[[], bool]) -> Iterator[Outcome]:
        """Yields the outcome of each claim, until one of its input fails or `goes_on` says no."""
        self._widen(len(claims))
        waiting, failed, jobs = iter(claims), set(), list[_Job]()
        while goes_on():
            jobs = [job for job in jobs if job.claim.index not in failed]
            while len(jobs) < self._width and (claim := next(waiting, None)):
                if claim.index in failed:
                    continue
                if (job := self._job(claim)).allowance < job.problem.attacked:
                    jobs.append(job)
                else:  # no bound can be above the lead at the attack's point
                    failed.add(claim.index)
                    yield Outcome(claim, None)
            if not jobs:
                return
            bounds, multipliers_of = self._round(jobs)
            for column, job in enumerate(list(jobs)):
                spare = bounds[column] - job.allowance
                share, problem = job.state.done.item() / self._search.steps, job.problem
                job.best = max(job.best, spare)
                # The later steps seldom close half of the gap to the attack.
                is_hopeless = share >= 0.5 and job.best < -max(problem.attacked, problem.drop / 2)
                if spare > 0 and (
                    checked := self._checked(job.claim, multipliers_of(column), 0)[0]
                ):
                    jobs.remove(job)
                    yield Outcome(job.claim, checked)
                elif share >= 1 or is_hopeless:
                    failed.add(job.claim.index)
                    yield Outcome(job.claim, None, job.best > -problem.attacked * (1.5 - share))

    def least_leads(self, claims: list[Claim], goes_on: Callable[[], bool]) -> Iterator[float]:
        """Runs each search to its end. Yields in turn the lead that is proven, or −∞."""
        self._widen(len(claims))
        for start in range(0, len(claims), self._width):
            jobs = list(map(self._job, claims[start : start + self._width]))
            while np.max(jobs[0].state.done) < self._search.steps:
                if not goes_on():
                    return
                _, multipliers_of = self._round(jobs)
            for column, job in enumerate(jobs):
                yield self._checked(job.claim, multipliers_of(column), -math.inf)[1]

    def _widen(self, claims: int) -> None:
        for width in _WIDTHS:
            if self._width < min(claims, width) and width * self._search.units <= _UNITS_PER_BATCH:
                self._width = width

    def _round(self, jobs: list[_Job]) -> tuple[Any, Callable[[int], Multipliers]]:
        problems, states = [job.problem for job in jobs], [job.state for job in jobs]
        states, bounds, multipliers_of = self._search.round(problems, states, self._width)
        for job, state in zip(jobs, states, strict=False):
            job.state = state
        return bounds, multipliers_of

    def _job(self, claim: Claim) -> _Job:
        judge = self._judge
        problem = problem_of(
            judge.network,
            judge.region(claim),
            claim.classes,
            judge.anchors(claim.x),
            judge.column(claim.reference),
            judge.anchors(claim.reference),
        )
        return _Job(claim, judge.allowance(claim), problem, self._search.first_state())

    @threadpoolctl.threadpool_limits.wrap(limits=1, user_api="blas")  # its blocks are small
    def _checked(
        self, claim: Claim, found: Multipliers, needed: float
    ) -> tuple[Multipliers | None, float]:
        """Multipliers that prove a lead above `needed`, and that lead; or `None` and −∞."""
        for factor in _LOOSENINGS:
            # Each layer's Q gains the factor on its P, and the earlier layers make room for that.
            powers = [factor**n for n in range(len(found.p), -1, -1)]
            loosened = found._replace(
                mu=[mu * power for mu, power in zip(found.mu, powers, strict=True)],
                p=[p * power for p, power in zip(found.p, powers[1:], strict=True)],
                q=[q * power for q, power in zip(found.q, powers, strict=False)],
            )
            if (lead := self._judge.least_lead(claim, loosened)) > needed:
                return loosened, lead
        return None, -math.inf
