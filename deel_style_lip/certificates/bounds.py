"""A proven upper bound on the Lipschitz constant of a model."""

import collections
import dataclasses
import functools
import math
from collections.abc import Callable, Collection
from typing import Any, TypeVar

import keras
import numpy as np

from deel_style_lip import program
from deel_style_lip.core.layer import Gain
from deel_style_lip.program import Call, Graph, free_sizes, rules
from deel_style_lip.program.rules import NoBound
from deel_style_lip.user_io import arguments
from deel_style_lip.user_io.formatting import upward

T = TypeVar("T")

_registered: dict[Any, rules.Rule] = {}


class UnboundedError(ValueError):
    """A model holds something for which no constant is proven."""


@dataclasses.dataclass(frozen=True)
class Share:
    """One call's part in a bound.

    Attributes:
        constant: its own.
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
    """‖f(x) − f(y)‖ ≤ `value`·‖x − y‖ for all x and y. Printing it shows the `shares`."""

    value: float
    shares: tuple[Share, ...]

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
        return "\n".join([f"Lipschitz bound (L2): {upward(self.value)}", *lines])


def lipschitz_bound(model: keras.Layer) -> LipschitzBound:
    """Proves an upper bound on the L2 Lipschitz constant of a built model or layer.

    Each constant is computed in float64 from the weights in use, and rounded up. Several inputs,
    or several outputs, count as one vector.

    Raises:
        UnboundedError: if no constant is proven for some layer; see `register_rule`.

    >>> inputs = keras.Input((3,))
    >>> round(lipschitz_bound(keras.Model(inputs, inputs + 2 * inputs)).value, 5)
    3.0
    """
    traced = program.trace(model)
    return bound_of(traced, gains_of(traced))


def register_rule(kind: Any, rule: float | Callable[[Any], float]) -> None:
    """Declares the constant of a layer class or an activation function. You vouch for it.

    Args:
        kind: the exact class, or the function.
        rule: an upper bound on its L2 constant, or a function from the layer to one. It must hold
            for each sample on its own and, for a layer of several inputs, in each of them.
    """
    if isinstance(kind, keras.Layer) or not callable(kind):
        raise TypeError(f"`kind` must be a layer class or a function, but received {kind!r}.")

    def gain(call: Call) -> Gain:
        constant = rule(call.operation) if callable(rule) else rule
        checked = arguments.positive_number(f"the rule for {call.name}", constant, zero=True)
        return Gain(checked, roundings=None)

    _registered[kind] = gain


def gains_of(traced: Graph, skip: Collection[Call] = ()) -> dict[Call, Gain]:
    """The proven gain of each call, but for those to `skip`."""
    for tensor in keras.tree.flatten(traced.inputs):
        if tensor.ndim < 2 or not keras.backend.is_float_dtype(tensor.dtype):
            raise UnboundedError(
                f"Input {tensor.name!r} must be a batch of floats with at least one feature axis, "
                f"but has dtype {tensor.dtype} and shape {tensor.shape}."
            )
    calls = [call for call in traced.calls if call not in skip]
    found = {call: _refusing(call, _rule) for call in calls}  # before any slow work
    gains = {call: _refusing(call, functools.partial(_gain, rule)) for call, rule in found.items()}
    for call in free_sizes.unproven(traced, [call for call in gains if gains[call].broadcasts]):
        raise _refusal(
            call,
            "the unknown sizes of its inputs may differ, and one of size 1 would be broadcast. "
            "Give the model's input a fixed size",
        )
    return gains


def bound_of(traced: Graph, gains: dict[Call, Gain]) -> LipschitzBound:
    incoming: dict[Call, list[float]] = {}
    outgoing: dict[Call, float] = {}

    def visit(call: Call, bounds: list[float]) -> list[float]:
        bound = gains[call].of(bounds)
        if [bound] != bounds:
            bound *= 1 + len(bounds) * 2.0**-50  # for float64's own rounding
        incoming[call], outgoing[call] = bounds, math.inf if math.isnan(bound) else bound
        return [outgoing[call]] * len(call.outputs)

    outputs = traced.run([1.0] * len(keras.tree.flatten(traced.inputs)), visit)
    value = outputs[0] if len(outputs) == 1 else math.nextafter(math.hypot(*outputs), math.inf)
    costs = _costs(traced, gains, incoming, outputs)
    shares = (
        Share(call.name, _kind_name(call), gains[call].constant, outgoing[call], costs[call])
        for call in traced.calls
    )
    return LipschitzBound(value, tuple(shares))


def _costs(
    traced: Graph, gains: dict[Call, Gain], incoming: dict[Call, list[float]], outputs: list[float]
) -> dict[Call, float]:
    """Walks back from the outputs, handing each input its share of the bound."""
    shares: collections.defaultdict[int, float] = collections.defaultdict(float)

    def hand_back(tensors: list[Any], gain: Gain, bounds: list[float], share: float) -> float:
        """Returns what the operation gains over its largest input."""
        largest = max(bounds)
        sizes = [bound / largest if 0 < largest < math.inf else 1.0 for bound in bounds]
        parts = (np.multiply(sizes, gain.weights or 1)) ** (2 if gain.stacks else 1)
        for tensor, part in zip(tensors, parts / (parts.sum() or 1), strict=True):
            shares[id(tensor)] += share * float(part)
        return gain.of(sizes)

    hand_back(keras.tree.flatten(traced.outputs), Gain(1.0, stacks=True), outputs, 1.0)
    costs = {}
    for call in reversed(traced.calls):
        share = min(1.0, sum(shares[id(tensor)] for tensor in call.outputs))
        costs[call] = hand_back(call.inputs, gains[call], incoming[call], share) ** share
    return costs


def _gain(rule: rules.Rule, call: Call) -> Gain:
    gain = rule(call)
    if not math.isfinite(gain.constant):
        raise NoBound("its weights are not finite")
    return gain


def _refusing(call: Call, function: Callable[[Call], T]) -> T:
    try:
        return function(call)
    except NoBound as reason:
        raise _refusal(call, str(reason)) from None


def _refusal(call: Call, reason: str) -> UnboundedError:
    return UnboundedError(f"Cannot bound layer {call.name!r} ({_kind_name(call)}): {reason}.")


def _own_gain(call: Call) -> Gain:
    shapes = [tensor.shape for tensor in call.inputs]
    return call.operation.gain(shapes if len(shapes) > 1 else shapes[0])


def _rule(call: Call) -> rules.Rule:
    training = call.kwargs.get("training")
    if program.declares_its_gain(call.operation) and not (
        training and call.operation.differs_in_training
    ):
        return _own_gain
    if training or call.kwargs.get("mask") is not None:
        raise NoBound("it is called with `training=True` or with a mask")
    rule = _registered.get(call.kind) or rules.RULES.get(call.kind)
    if rule is None:
        raise NoBound(
            "no Lipschitz constant is known for it. If you can prove one, declare it with "
            f"`deel_style_lip.register_rule({_kind_name(call)}, constant)`"
        )
    return rule


def _kind_name(call: Call) -> str:
    return getattr(call.kind, "__name__", type(call.kind).__name__)
