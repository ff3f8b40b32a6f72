"""What a model must be proven to reach at a radius, for a pipeline to gate on."""

import dataclasses
import decimal
import math
from collections.abc import Sequence
from typing import Any

from deel_style_lip.certificates.result import number_of
from deel_style_lip.user_io.formatting import percent, upward
from deel_style_lip.verification.intervals import RegressionVerification
from deel_style_lip.verification.result import Verification

_ALL_OUTPUTS = "error"


@dataclasses.dataclass(frozen=True)
class Requirement:
    """A least certified accuracy or, for a regression, a largest certified mean error.

    Attributes:
        of: the one class, label or output that it is about.
    """

    value: float
    epsilon: float
    of: str | None = None

    def check(self, task: str, names: list[str] | None) -> None:
        """Raises `ValueError` if it does not fit the model."""
        if (self.of is None) if task == "regression" else self.value > 1:
            raise ValueError(
                f"The task is {task}. A requirement is an accuracy from 0 to 1, such as 0.9@0.3 or "
                "fault=0.9@0.3, or for a regression a mean absolute error, such as error=2.5@1."
            )
        if self.of is not None and (task, self.of) != ("regression", _ALL_OUTPUTS):
            number_of(self.of, names)

    def verdict(self, found: Any) -> dict[str, Any]:
        """For a certificate or a verification."""
        is_verified = isinstance(found, Verification | RegressionVerification)
        certificate, of = found.certificate if is_verified else found, self.of
        if certificate.task == "regression":
            of = None if of == _ALL_OUTPUTS else of
            measured = certificate.certified_error(self.epsilon, of)
            if is_verified and self.epsilon <= found.epsilon:
                measured = min(measured, found.verified_error(of))
            result = {"error": self.value, "met": measured <= self.value}
        else:
            measured = certificate.certified_accuracy(self.epsilon, of)
            if is_verified:
                proven = certificate.right & found.at(self.epsilon).proven
                measured = max(measured, certificate.share(proven, of))
            result = {"accuracy": self.value, "met": measured >= self.value}
        return {**result, "epsilon": self.epsilon, "measured": measured} | (
            {} if of is None else {"of": of}
        )


def parsed(require: str | Sequence[str]) -> list[Requirement]:
    """Reads `"0.9@0.3"`, `"90%@0.3"`, `"fault=0.9@0.3"` or `"error=2.5@1"`, or several of them.

    >>> parsed("95.5%@1")
    [Requirement(value=0.955, epsilon=1.0, of=None)]
    """
    return [_one(text) for text in ([require] if isinstance(require, str) else require)]


def described(verdict: dict[str, Any], is_verified: bool) -> tuple[str, str]:
    """What is required, and what was measured."""
    kind, of = "verified" if is_verified else "certified", verdict.get("of")
    where = f"at radius {verdict['epsilon']:g}" + ("" if of is None else f" for {of}")
    if "error" in verdict:
        measured = "∞" if verdict["measured"] is None else upward(verdict["measured"], 4)
        return f"a {kind} mean error of at most {verdict['error']:g} {where}", measured
    return f"{100 * verdict['accuracy']:.10g}% {kind} {where}", percent(verdict["measured"])


def _one(text: Any) -> Requirement:
    name, has_name, rest = str(text).rpartition("=")
    share, _, radius = (part.strip() for part in rest.partition("@"))
    try:
        scale = 100 if share.endswith("%") else 1
        value, epsilon = float(decimal.Decimal(share.removesuffix("%")) / scale), float(radius)
    except (ValueError, decimal.InvalidOperation):
        value = epsilon = math.nan
    if not (0 <= value <= (math.inf if has_name else 1) and 0 <= epsilon < math.inf):
        raise ValueError(
            "A requirement is a certified accuracy from 0 to 1 at a radius, such as 0.9@0.3 or "
            "90%@0.3; fault=0.9@0.3 for one class; or error=2.5@1 for a regression. Received "
            f"{text!r}."
        )
    return Requirement(value, epsilon, name.strip() if has_name else None)
