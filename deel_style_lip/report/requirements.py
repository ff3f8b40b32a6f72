"""A certified accuracy that a model must reach at a radius, for a pipeline to gate on."""

import dataclasses
import decimal
import math
from collections.abc import Sequence
from typing import Any

from deel_style_lip.certificates.certification import Certificate
from deel_style_lip.verification.result import Verification


@dataclasses.dataclass(frozen=True)
class Requirement:
    accuracy: float
    epsilon: float

    def verdict(self, found: Certificate | Verification) -> dict[str, Any]:
        if isinstance(found, Verification):
            measured = found.at(self.epsilon).verified_accuracy
        else:
            measured = found.certified_accuracy(self.epsilon)
        return {**dataclasses.asdict(self), "measured": measured, "met": measured >= self.accuracy}


def parsed(require: str | Sequence[str]) -> list[Requirement]:
    """Reads `"0.9@0.3"` or `"90%@0.3"`, or several of them.

    >>> parsed("95.5%@1")
    [Requirement(accuracy=0.955, epsilon=1.0)]
    """
    return [_one(text) for text in ([require] if isinstance(require, str) else require)]


def _one(text: Any) -> Requirement:
    share, _, radius = (part.strip() for part in str(text).partition("@"))
    try:
        percent = 100 if share.endswith("%") else 1
        accuracy, epsilon = float(decimal.Decimal(share.removesuffix("%")) / percent), float(radius)
    except (ValueError, decimal.InvalidOperation):
        accuracy = epsilon = math.nan
    if not (0 <= accuracy <= 1 and 0 <= epsilon < math.inf):
        raise ValueError(
            "A requirement is a certified accuracy from 0 to 1 at a radius, such as 0.9@0.3 or "
            f"90%@0.3, but received {text!r}."
        )
    return Requirement(accuracy, epsilon)
