"""`verify` for a regression: it narrows each certified interval towards what an attack reaches."""

import dataclasses
from typing import Any

import numpy as np

from deel_style_lip import backend
from deel_style_lip.backend import tracing
from deel_style_lip.certificates import certification
from deel_style_lip.certificates.intervals import Interval, RegressionCertificate
from deel_style_lip.verification.batches import Batches
from deel_style_lip.verification.decisions import Tools
from deel_style_lip.verification.judge import Claim

_CLOSE = 0.02  # the share of an output's move that is not worth a further proof
_VALUES_PER_TURN, _ENDS_PER_TURN = 2**22, 256


@dataclasses.dataclass(frozen=True, repr=False, eq=False)
class RegressionVerification:
    """Within `epsilon`, each output stays in `interval`, and can take the values in `reached`.

    Attributes:
        interval: the lower and the upper ends. It is never wider than that of `certificate`.
        reached: the least and the greatest values that the attack found.
        certificate: that of `certify`, which has the predictions, the targets and the norm.
        epsilon, input_range: the region that the inputs were taken to stay in.
    """

    interval: Interval
    reached: Interval
    certificate: RegressionCertificate
    epsilon: float
    input_range: tuple[float, float] | None

    def verified_error(self, of: Any = None) -> float:
        """The most that the mean absolute error can be; with `of`, that of one output."""
        return self.certificate.mean_of(self.certificate.farthest(self.interval), of)

    def attacked_error(self, of: Any = None) -> float:
        """The same for the values that were reached. The true worst error lies between the two."""
        return self.certificate.mean_of(self.certificate.farthest(self.reached), of)

    def plot(self, path: Any = None, *, ax: Any = None) -> Any:
        """That of the certificate."""
        return self.certificate.plot(path, ax=ax)

    def __repr__(self) -> str:
        proven, found = (np.mean(upper - lower) for lower, upper in (self.interval, self.reached))
        return (
            f"<Verification for {self.certificate.subject} at radius {self.epsilon:g}: intervals "
            f"are {proven:.4g} wide on average, and attacks reach {found:.4g}>"
        )


def verified(
    batches: Batches, tools: Tools, x: Any, y: Any, epsilon: float
) -> RegressionVerification:
    proven, reached = [], []
    for inputs, batch, _ in batches.over(x, y):
        own = certification.certificate_of(batches.function, [batch])
        # An upper end is the lower one of the negated output.
        lower, upper = own.interval(epsilon)
        proven.append(np.stack([lower, -upper], axis=-1))
        reached.append(np.stack([own.predictions, -own.predictions], axis=-1).astype(np.float64))
        size = max(1, min(_ENDS_PER_TURN, _VALUES_PER_TURN // inputs[0].size))
        for start in range(0, proven[-1].size * (epsilon > 0), size):
            if tools.goes_on():
                ends = np.arange(start, min(start + size, proven[-1].size))
                with backend.full_precision(), tracing.custom_ops(False):
                    _narrow(batches, tools, inputs, epsilon, ends, proven[-1], reached[-1])
        batches.done += len(inputs)
    least, found = np.concatenate(proven), np.concatenate(reached)
    if (wrong := found < least).any():
        raise RuntimeError(
            f"An attack on input {np.argwhere(wrong)[0, 0]} left its proven interval. That is "
            "a bug in deel_style_lip: please report it, with the model."
        )
    inner, outer = ((ends[..., 0], -ends[..., 1]) for ends in (found, least))
    return RegressionVerification(outer, inner, batches.certificate(), epsilon, batches.input_range)


def _narrow(
    batches: Batches,
    tools: Tools,
    inputs: np.ndarray,
    epsilon: float,
    ends: np.ndarray,
    proven: np.ndarray,
    reached: np.ndarray,
) -> None:
    """Attacks these flat places of `reached`, and then raises the same ones of `proven`."""
    rows, places = np.divmod(ends, proven[0].size)
    # An output has the scores (0, f). So f is the lead of its second, and −f that of its first.
    classes, scale = np.stack([places ^ 1, places], axis=1), batches.function.logit_scale
    found, clean = (
        tools.attack(inputs[rows], classes, np.full(len(ends), epsilon)),
        reached.flat[ends],
    )
    reached.flat[ends] = np.fmin(clean, found.leads * scale)
    for split, prover in tools.provers(inputs[0]):
        gaps = reached.flat[ends] - proven.flat[ends]
        worth = np.flatnonzero(gaps > _CLOSE * (clean - reached.flat[ends]))
        claims = [
            Claim(int(i), inputs[rows[i]], tuple(classes[i]), epsilon, found.points[i], split)
            for i in worth
        ]
        for i, lead in zip(worth, prover.least_leads(claims, tools.goes_on), strict=False):
            proven.flat[ends[i]] = max(proven.flat[ends[i]], np.nextafter(lead, -np.inf) * scale)
        if not len(worth):
            break
