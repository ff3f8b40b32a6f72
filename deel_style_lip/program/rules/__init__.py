"""Which primitives each of Keras's own layers, ops and activations is; and users' own rules."""

from collections.abc import Callable
from typing import Any

import keras

from deel_style_lip.core.layer import Gain
from deel_style_lip.program import copies
from deel_style_lip.program.primitives.base import NoBound, Primitive
from deel_style_lip.program.primitives.groups import Declared
from deel_style_lip.program.rules import activations, arithmetic, kernels, pooling, recurrent
from deel_style_lip.program.rules.base import RULES, check, check_dtypes, check_makes_no_mask
from deel_style_lip.program.rules.moving import AUGMENTATIONS
from deel_style_lip.program.walk import Call
from deel_style_lip.user_io import arguments

__all__ = ["AUGMENTATIONS", "RULES", "activations", "arithmetic", "kernels", "pooling"]

_registered: dict[Any, Any] = {}


def register_rule(kind: Any, rule: float | Gain | Callable[[Any], float | Gain]) -> None:
    """Declares the constant of a layer class or an activation function. You vouch for it.

    Args:
        kind: the exact class, or the function.
        rule: an upper bound on its L2 constant, or a function from the layer to one. It must hold
            for each sample on its own and, for a layer of several inputs, in each of them. A `Gain`
            in place of the number can also say how little it rounds.
    """
    if isinstance(kind, keras.Layer) or not callable(kind):
        raise TypeError(f"`kind` must be a layer class or a function, but received {kind!r}.")
    _registered[kind] = rule


def primitives_of(call: Call) -> list[Primitive]:
    """By a user's rule or by a stock one. It raises `NoBound` if neither understands the call."""
    if call.kind in _registered:
        return [_declared(call, _registered[call.kind])]
    if call.stock_name in recurrent.UNPROVEN:
        raise NoBound(recurrent.UNPROVEN[call.stock_name])
    if call.stock_name not in RULES:
        raise NoBound(
            "no Lipschitz constant is known for it. If you can prove one, declare it with "
            f"`deel_style_lip.register_rule({call.kind_name}, constant)`. A `LipschitzLayer` that "
            "changes its function must instead write `gain` and `frozen` anew"
        )
    check(call, RULES[call.stock_name])
    return RULES[call.stock_name].translate(call)


def _declared(call: Call, rule: Any) -> Declared:
    if call.kwargs.get("training") or call.kwargs.get("mask") is not None:
        raise NoBound("it is called with `training=True` or with a mask")
    check_dtypes(call)
    check_makes_no_mask(call.operation)
    gain = rule(call.operation) if callable(rule) else rule
    if not isinstance(gain, Gain):
        gain = Gain(arguments.positive_number(f"the rule for {call.name}", gain, zero=True))
    return Declared(copies.copied(call), gain, gain.broadcasts)
