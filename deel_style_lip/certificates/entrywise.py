"""Rounding errors entry by entry, through scalings whose factors differ widely.

The allowance for rounding measures errors by their norm. Where one column is in thousands and
another in thousandths, that would charge the error of the first to the second.
"""

import dataclasses
from collections.abc import Sequence
from typing import Any

import numpy as np

from deel_style_lip.program.primitives.affine import Scale
from deel_style_lip.program.primitives.base import array
from deel_style_lip.program.steps import Step

_FLUSHED = 1e-30  # counted in roundings, this covers a subnormal number that is read as 0
_LEAST_FACTOR, _LARGEST_FACTOR = 1e-18, 1e18
_WIDELY = 4  # the ratio of the largest factor to the least


@dataclasses.dataclass(frozen=True)
class Scalings:
    """A run of scalings x ↦ y. With u the unit of rounding, it adds at most
    u·(`count`·|y| + `constant`) to the error of each entry, to first order.

    Attributes:
        factor: the size of the whole run's.
        shift: that of all that it adds, with nothing cancelled.
    """

    steps: tuple[Step, ...] = ()
    count: float = 1.0  # the first is for a rounding of x itself
    constant: Any = _FLUSHED
    factor: Any = 1.0
    shift: Any = 0.0

    @classmethod
    def of(cls, steps: Sequence[Step]) -> "Scalings | None":
        found: Scalings | None = cls()
        for step in steps:
            found = found and found.then(step)
        return found

    def then(self, step: Step) -> "Scalings | None":
        """The run with one more step, unless that is no scaling, or an extreme one."""
        scale = step.primitive
        if not isinstance(scale, Scale) or step.inputs[0].shape != step.outputs[0].shape:
            return None
        factor = np.abs(array(scale.factor))
        for sizes in (factor, factor * self.factor):
            if not ((sizes == 0) | (sizes > _LEAST_FACTOR) & (sizes < _LARGEST_FACTOR)).all():
                return None
        shift, cancelled = (np.abs(0.0 if v is None else v) for v in (scale.shift, scale.cancelled))
        added, own = np.maximum(shift, cancelled), scale.rounding(step.inputs[0].shape)
        # A compiler may reorder the additions, so that this one rounds at the size of the others.
        earlier = 0 if scale.shift is None else len(self.steps)
        constant = factor * (self.constant + 5 * earlier * self.shift) + _FLUSHED
        constant = (
            constant + (self.count + earlier) * shift + own.count * 2 * added * (own.absolute > 0)
        )
        count = self.count + earlier + own.count
        whole = factor * self.factor, factor * self.shift + added
        return Scalings((*self.steps, step), count, constant, *whole)

    @property
    def differ_widely(self) -> bool:
        return bool(np.max(self.factor) > _WIDELY * np.min(self.factor))
