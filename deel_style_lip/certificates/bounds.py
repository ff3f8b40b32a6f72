"""The pass that bounds the Lipschitz constant of a program."""

import collections
import dataclasses
import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from deel_style_lip.certificates import folding, pieces
from deel_style_lip.core.layer import Gain, rounded_up
from deel_style_lip.program import lowering
from deel_style_lip.program.primitives.affine import Scale
from deel_style_lip.program.primitives.base import NoBound
from deel_style_lip.program.primitives.piecewise import copying
from deel_style_lip.program.steps import Program, Step, Value
from deel_style_lip.user_io.formatting import upward

_SIDE_BY_SIDE = Gain(1.0, stacks=True)
_FLOAT32 = np.finfo(np.float32)


@dataclasses.dataclass(frozen=True)
class Share:
    """One call's part in a bound.

    Attributes:
        constant: its own or, if it is bounded together with the calls before it, what it adds.
        cumulative: the bound from the model's input to its output.
        cost: the factor that it puts on the model's bound. In a chain that is its constant. A sum
            adds what it gains over its larger input, and a branch counts by its share of the sum.
    """

    name: str
    kind: str
    constant: float
    cumulative: float
    cost: float


@dataclasses.dataclass(frozen=True, repr=False)
class LipschitzBound:
    """‖f(x) − f(y)‖ ≤ `value`·‖x − y‖ for all x and y. Printing it shows the `shares`.

    If the model `is_masked`, that holds for the x and y whose padding is at the same steps.
    """

    value: float
    shares: tuple[Share, ...]
    is_masked: bool = False

    def __float__(self) -> float:
        return self.value

    def costliest(self, count: int = 5) -> list[Share]:
        """The calls that raise the bound the most, in falling order."""
        raising = [share for share in self.shares if share.cost > 1.001]
        return sorted(raising, key=lambda share: -share.cost)[:count]

    def __repr__(self) -> str:
        rows = [("layer", "type", "constant", "from the input")]
        rows += [(s.name, s.kind, upward(s.constant), upward(s.cumulative)) for s in self.shares]
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        lines = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
        if costliest := self.costliest():
            lines.append("Costliest: " + ", ".join(f"{s.name} (x{s.cost:.4g})" for s in costliest))
        if self.is_masked:
            lines.append("It holds between inputs whose padding is at the same steps.")
        return "\n".join([f"Lipschitz bound (L2): {upward(self.value)}", *lines])


def propagate(program: Program, gains: Mapping[Step, Gain]) -> dict[Value, Any]:
    """The constant from the inputs to each value. The gains may hold floats or tensors."""

    def visit(step: Step, bounds: list[Any]) -> list[Any]:
        bound = gains[step].of(bounds)
        if isinstance(bound, float) and (len(bounds) > 1 or gains[step].constant != 1):
            # Up, for float64's own rounding. NaN comes of 0 times infinity.
            bound = math.inf if math.isnan(bound) else bound * (1 + len(bounds) * 2.0**-50)
        return [bound] * len(step.outputs)

    return program.interpret([1.0] * len(program.inputs), visit)


def of_outputs(program: Program, bounds: Mapping[Value, Any]) -> Any:
    """Several outputs count as one vector."""
    first, *others = ends = [bounds[value] for value in program.outputs]
    return _SIDE_BY_SIDE.of(ends) * (1 + len(ends) * 2.0**-50) if others else first


def own_gain(step: Step) -> Gain:
    """The proven gain of a step on its own, with its present weights."""
    try:
        gain = step.primitive.gain(step.inputs[0].shape)
        if not 0 <= gain.constant < math.inf:
            raise NoBound("its weights are not finite")
    except NoBound as reason:
        raise lowering.refusal(step.call, reason) from None
    return dataclasses.replace(gain, constant=float(gain.constant) * copying(step.copies))


class Constants:
    """The proven constants of a program.

    Attributes:
        own: the gain of each step on its own.
        gains: what each step adds to the bound, which is less where it undoes the steps before it.
        magnified: for the steps that are so undone, how much more than that their errors gain.
        chains: see `folding.chains`.
        bounds: the constant from the inputs to each value.
    """

    def __init__(self, program: Program) -> None:
        self.own = {step: own_gain(step) for step in program.steps}
        self.gains, self.chains = dict(self.own), folding.chains(program)
        self.magnified: dict[Step, float] = collections.defaultdict(lambda: 1.0)
        for step in program.steps:
            if step in self.chains:
                self._fold(self.chains[step])
            elif origin := folding.rejoined(program, step):
                self._rejoin(program, step, *origin)
        self.bounds: dict[Value, float] = propagate(program, self.gains)
        # The gain of a rejoining step holds only for the sum over its inputs that `propagate`
        # takes.
        folded = {step: self.gains[step] for step in self.chains}
        for value, bound in pieces.bounds(program, self.own | folded).items():
            self.bounds[value] = min(self.bounds[value], bound)

    def _fold(self, chain: folding.Chain) -> None:
        *earlier, last = chain.steps
        if isinstance(chain.map, Scale) and earlier and not _in_range(chain.map.factor):
            self.magnified[earlier[-1]] = math.inf  # a compiler may multiply the factors first
        if not chain.tighter:
            return
        before = math.prod(self.gains[step].constant for step in earlier)
        apart = before * self.own[last].constant
        # Each factor of a scale may have been rounded, and a sum in the kernel may have cancelled.
        whole = chain.map.gain(last.inputs[0].shape).constant * rounded_up(1) ** len(earlier)
        if (whole := whole + 1e-12 * apart) < apart:
            self.gains[last] = Gain(whole / before)
            for step in earlier:
                self.magnified[step] *= apart / whole

    def _rejoin(self, program: Program, step: Step, origin: Value, copies: int) -> None:
        """All the steps from `origin` are exact, so its errors pass as its changes do."""
        bounds = propagate(program.until(*step.inputs), self.gains)
        apart, whole = (
            self.own[step].of([bounds[x] for x in step.inputs]),
            bounds[origin] * copying(copies),
        )
        if 0 < whole < apart < math.inf:
            self.gains[step] = Gain(whole / apart * (1 + 2.0**-50), stacks=True)

    def bound(self, program: Program) -> LipschitzBound:
        """That of the program, or of a part of it that starts at its inputs."""
        costs = self._costs(program)
        shares = (
            Share(
                call.name,
                call.kind_name,
                math.prod(self.gains[step].constant for step in steps),
                self.bounds[steps[-1].outputs[0]],
                math.prod(costs[step] for step in steps),
            )
            for call, steps in program.by_call()
        )
        return LipschitzBound(of_outputs(program, self.bounds), tuple(shares), bool(program.masks))

    def _costs(self, program: Program) -> dict[Step, float]:
        """Walks back from the outputs, handing each input its share of the bound."""
        shares: collections.defaultdict[Value, float] = collections.defaultdict(float)

        def hand_back(values: Sequence[Value], gain: Gain, share: float) -> float:
            """Returns what the step gains over its largest input."""
            largest = max(self.bounds[value] for value in values)
            sizes = [self.bounds[v] / largest if 0 < largest < math.inf else 1.0 for v in values]
            parts = (np.multiply(sizes, gain.weights or 1)) ** (2 if gain.stacks else 1)
            for value, part in zip(values, parts / (parts.sum() or 1), strict=True):
                shares[value] += share * float(part)
            return gain.of(sizes)

        hand_back(program.outputs, _SIDE_BY_SIDE, 1.0)
        costs = {}
        for step in reversed(program.steps):
            share = min(1.0, sum(shares[value] for value in step.outputs))
            gained = hand_back(step.inputs, self.gains[step], share)
            if (
                len(step.inputs) > 1
                and 0 < (largest := max(self.bounds[x] for x in step.inputs)) < math.inf
            ):
                gained = min(gained, self.bounds[step.outputs[0]] / largest)  # see `pieces`
            costs[step] = gained**share
        return costs


def _in_range(factors: np.ndarray) -> bool:
    sizes = np.abs(factors)
    return bool(((sizes == 0) | (sizes > _FLOAT32.tiny) & (sizes < _FLOAT32.max)).all())
