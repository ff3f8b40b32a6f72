"""The proven constants of Keras's own layers, ops and activations."""

from typing import Any

from deel_style_lip.program.rules import activations, arithmetic, kernels, moving, pooling
from deel_style_lip.program.rules.base import NoBound, Rule

# By exact type, since a subclass may change `call`; for an `Activation`, by its function.
RULES: dict[Any, Rule] = {
    **activations.RULES,
    **arithmetic.RULES,
    **kernels.RULES,
    **moving.RULES,
    **pooling.RULES,
}

__all__ = ["RULES", "NoBound", "Rule"]
