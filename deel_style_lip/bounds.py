"""A proven upper bound on the Lipschitz constant of a model."""

import dataclasses
import decimal
import math
from collections.abc import Callable
from typing import Any

import keras

from deel_style_lip import arguments, graph, stock_rules
from deel_style_lip.contract import Gain
from deel_style_lip.graph import Call, Graph
from deel_style_lip.stock_rules import NoBound

_registered: dict[Any, stock_rules.Rule] = {}


class UnboundedError(ValueError):
    """A model holds something for which no constant is proven."""


@dataclasses.dataclass(frozen=True)
class Share:
    """One call's part in a bound: its own constant, and the bound from the input to its output."""

    name: str
    kind: str
    constant: float
    cumulative: float


@dataclasses.dataclass(frozen=True, repr=False)
class LipschitzBound:
    """‖f(x) − f(y)‖ ≤ `value`·‖x − y‖ for all x and y. Printing it shows the `shares`."""

    value: float
    shares: tuple[Share, ...]

    def __float__(self) -> float:
        return self.value

    def __repr__(self) -> str:
        rows = [("layer", "type", "constant", "from the input")]
        rows += [(s.name, s.kind, _upward(s.constant), _upward(s.cumulative)) for s in self.shares]
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        lines = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
        return "\n".join([f"Lipschitz bound (L2): {_upward(self.value)}", *lines])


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
    traced = graph.trace(model)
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


def gains_of(traced: Graph) -> dict[Call, Gain]:
    """The proven gain of each call."""
    for tensor in keras.tree.flatten(traced.inputs):
        if tensor.ndim < 2 or not keras.backend.is_float_dtype(tensor.dtype):
            raise UnboundedError(
                f"Input {tensor.name!r} must be a batch of floats with at least one feature axis, "
                f"but has dtype {tensor.dtype} and shape {tensor.shape}."
            )
    return {call: _gain(call) for call in traced.calls}


def bound_of(traced: Graph, gains: dict[Call, Gain]) -> LipschitzBound:
    shares = []

    def visit(call: Call, bounds: list[float]) -> list[float]:
        gain = gains[call]
        bound = gain.of(bounds)
        if [bound] != bounds:
            bound *= 1 + len(bounds) * 2.0**-51  # for float64's own rounding
        shares.append(Share(call.name, _kind_name(call), gain.constant, bound))
        return [bound] * len(call.outputs)

    outputs = traced.run([1.0] * len(keras.tree.flatten(traced.inputs)), visit)
    value = outputs[0] if len(outputs) == 1 else math.nextafter(math.hypot(*outputs), math.inf)
    return LipschitzBound(value, tuple(shares))


def _gain(call: Call) -> Gain:
    try:
        gain = _rule(call)(call)
        if not math.isfinite(gain.constant):
            raise NoBound("its weights are not finite")
    except NoBound as reason:
        raise UnboundedError(
            f"Cannot bound layer {call.name!r} ({_kind_name(call)}): {reason}."
        ) from None
    return gain


def _rule(call: Call) -> stock_rules.Rule:
    if graph.answers_for_itself(call.operation):
        return lambda call: call.operation.gain(call.inputs[0].shape)
    if call.kwargs.get("training") or call.kwargs.get("mask") is not None:
        raise NoBound("it is called with `training=True` or with a mask")
    rule = _registered.get(call.kind) or stock_rules.RULES.get(call.kind)
    if rule is None:
        raise NoBound(
            "no Lipschitz constant is known for it. If you can prove one, declare it with "
            f"`deel_style_lip.register_rule({_kind_name(call)}, constant)`"
        )
    return rule


def _kind_name(call: Call) -> str:
    return getattr(call.kind, "__name__", type(call.kind).__name__)


def _upward(bound: float) -> str:
    """Seven digits, rounded up, so that what is printed is still a bound."""
    return f"{decimal.Context(7, decimal.ROUND_CEILING).create_decimal(repr(bound)):g}"
