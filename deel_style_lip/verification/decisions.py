"""Decides one batch of inputs, and spends work only where the cheaper steps leave a doubt."""

import dataclasses
import math
from collections.abc import Callable, Iterator

import numpy as np

from deel_style_lip.verification.attack import Attack, Found
from deel_style_lip.verification.checker import Multipliers
from deel_style_lip.verification.judge import Claim
from deel_style_lip.verification.prover import Prover

_JUST_ABOVE = 1 + 2.0**-40  # a radius holds below itself, and `epsilon` is to be included
_RIVALS_FOR_THE_NEAREST = 9
_MOST_PAIR_VALUES = 2**24  # of the attack's points that are held at once
_INPUTS_PER_TURN = 64  # which are finished before the next, in case the time runs out
_FIRST_SHARE = 0.9  # of the distance of the best attack, where the search for a radius starts


@dataclasses.dataclass(frozen=True)
class Tools:
    """What all batches share.

    Attributes:
        provers: yields those for an input of this size, the cheapest first, each with its `split`.
        goes_on: whether there is time for more work.
        on_proof: called with each proof.
    """

    attack: Attack
    provers: Callable[[np.ndarray], Iterator[tuple[bool, Prover]]]
    goes_on: Callable[[], bool]
    on_proof: Callable[[Claim, Multipliers], None]


class Decisions:
    """What is known of a batch so far. An input has one row for each of its labels or pixels.

    Args:
        x, predictions: the inputs, and the model's classes for them.
        places: which label or pixel each row is about.
        radii: for each input and class, the radius within which that class cannot win.
        worth_proving: the inputs on which to spend the bound.

    Attributes:
        radii, distances, examples: as they stand.
    """

    def __init__(
        self,
        tools: Tools,
        x: np.ndarray,
        predictions: np.ndarray,
        places: np.ndarray,
        radii: np.ndarray,
        worth_proving: np.ndarray,
    ) -> None:
        self._tools, self._x, self._predictions, self._worth = tools, x, predictions, worth_proving
        self.radii, self.distances, self.examples = (
            radii.copy(),
            np.full(len(x), math.inf),
            x.copy(),
        )
        self._classes = radii.shape[1]
        self._first_scores = places * self._classes
        self._rivals = np.arange(radii.shape[1]) != predictions[:, None]

    def decide(self, targets: np.ndarray, hardest_only: bool = False) -> np.ndarray:
        """Tries to prove or refute each input at its radius. Returns whether all it tried held."""
        doubtful = self._rivals & (self.radii <= targets[:, None])
        doubtful &= ((self.distances > targets) & (targets > 0))[:, None]
        # As many inputs at a time as the points of all their rivals leave room for.
        groups = np.cumsum(doubtful.sum(axis=1)) * self._x[0].size // _MOST_PAIR_VALUES
        for group in np.unique(groups):
            inputs, rivals = np.nonzero(doubtful & (groups == group)[:, None])
            if not len(inputs) or not self._tools.goes_on():
                continue
            found = self._attack(inputs, rivals, targets[inputs], nearest=False)
            # Each input's hardest rival comes first: if that fails, the others need no proof.
            order = np.lexsort((found.leads, inputs))
            ranks = np.arange(len(order)) - np.searchsorted(inputs, inputs[order])
            claims = []
            turns = inputs[order] // _INPUTS_PER_TURN
            for _, rank, pair in sorted(zip(turns, ranks, order, strict=True)):
                index, rival = inputs[pair], rivals[pair]
                if rank and hardest_only:
                    doubtful[index, rival] = False
                elif self._worth[index] and self.distances[index] > targets[index]:
                    first, radius = self._first_scores[index], targets[index] * _JUST_ABOVE
                    classes = first + self._predictions[index], first + rival
                    claims.append(Claim(index, self._x[index], classes, radius, found.points[pair]))
            self._prove(claims)
        failed = doubtful & (self.radii <= targets[:, None])
        return (self.distances > targets) & ~failed.any(axis=1)

    def _prove(self, claims: list[Claim]) -> None:
        provers = self._tools.provers(self._x[0])
        while claims and self._tools.goes_on() and (found := next(provers, None)):
            (split, prover), hopeless = found, set()
            claims = [dataclasses.replace(claim, split=split) for claim in claims]
            for claim, multipliers, is_close in prover.proofs(claims, self._tools.goes_on):
                if multipliers:
                    self.radii[claim.index, claim.classes[1] % self._classes] = claim.radius
                    self._tools.on_proof(claim, multipliers)
                elif not is_close:
                    hopeless.add(claim.index)
            claims = [
                claim
                for claim in claims
                if claim.index not in hopeless
                and self.radii[claim.index, claim.classes[1] % self._classes] < claim.radius
            ]

    def attack_nearest(self) -> None:
        """Looks for the nearest example of each input, among its closest rivals."""
        closest = np.argsort(np.where(self._rivals, self.radii, math.inf), axis=1, kind="stable")
        for rivals in closest[:, : min(_RIVALS_FOR_THE_NEAREST, closest.shape[1] - 1)].T:
            starts = self.radii[np.arange(len(rivals)), rivals]
            inputs = np.flatnonzero(starts < self.distances)
            if len(inputs) and self._tools.goes_on():
                typical = self._tools.attack.typical_size(self._x)
                starts = np.clip(starts, 1e-3 * typical, 1e6 * typical)
                self._attack(inputs, rivals[inputs], starts[inputs], nearest=True)

    def maximise_radii(self, rounds: int) -> None:
        """Bisects on each input's hardest rival, and then proves the others at that radius."""
        low = self.radii.min(axis=1)
        unattacked = np.maximum(10 * low, self._tools.attack.typical_size(self._x))
        high = np.minimum(
            np.where(np.isinf(self.distances), unattacked, self.distances),
            self.radii[~self._rivals],
        )
        start = low
        for done in range(rounds):
            targets = low + (0.5 if done else _FIRST_SHARE) * (high - low)
            targets = np.where(self._worth & (high - low > 0.005 * high), targets, 0)
            held = self.decide(targets, hardest_only=True)
            low = np.where(held & (targets > 0), targets, low)
            high = np.minimum(np.where(~held & (targets > 0), targets, high), self.distances)
        for share in (1, 0.9, 0.7, 0.4):
            targets = start + share * (np.minimum(low, self.distances) - start)
            self.decide(np.where(self._worth & (targets > self.radii.min(axis=1)), targets, 0))

    def _attack(
        self, inputs: np.ndarray, rivals: np.ndarray, radii: np.ndarray, nearest: bool
    ) -> Found:
        x, classes = self._x[inputs], np.stack([self._predictions[inputs], rivals], axis=1)
        found = self._tools.attack(x, classes + self._first_scores[inputs, None], radii, nearest)
        distances = self._tools.attack.distances(x, found.points)
        for pair in np.flatnonzero(found.won):
            if distances[pair] < self.distances[inputs[pair]]:
                self.distances[inputs[pair]] = distances[pair]
                self.examples[inputs[pair]] = found.points[pair]
        return found
