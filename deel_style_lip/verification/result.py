"""What `verify` returns."""

import dataclasses
import os
from typing import Any

import numpy as np

from deel_style_lip.certificates.result import Certificate, lower_median
from deel_style_lip.user_io import arguments
from deel_style_lip.user_io.formatting import downward, percent


@dataclasses.dataclass(frozen=True, repr=False, eq=False)
class Verification:
    """For each prediction, a radius inside which it cannot change, and a distance at which it does.

    For labels and pixels the arrays have an entry for each, and each is judged on its own.

    Attributes:
        radii: no change below `radii[i]` can alter the prediction. It is never less than that of
            `certificate`. With an `epsilon`, nothing larger than that was tried.
        distances: from each input to its example, or infinity where no attack succeeded.
        examples: for each input, a point that the model predicts differently, or else the input.
            Each label has its own; for pixels it is the nearest that changes any.
            Past 256 MB, they are mapped from a temporary file.
        certificate: that of `certify`, which has the predictions, the labels and the norm.
        epsilon: the radius that `proven`, `refuted` and the accuracies speak of; see `at`.
        input_range: the range that changed inputs were taken to stay in.
    """

    radii: np.ndarray
    distances: np.ndarray
    examples: Any
    certificate: Certificate
    epsilon: float | None
    input_range: tuple[float, float] | None

    def at(self, epsilon: float) -> "Verification":
        """The same findings, read at another radius. It does no further work."""
        return dataclasses.replace(
            self, epsilon=arguments.positive_number("epsilon", epsilon, zero=True)
        )

    @property
    def predictions(self) -> np.ndarray:
        return self.certificate.predictions

    @property
    def proven(self) -> np.ndarray:
        """For each input, whether no change of at most `epsilon` can alter its prediction."""
        return self.radii > self._radius

    @property
    def refuted(self) -> np.ndarray:
        """For each input, whether its example is within `epsilon`."""
        return self.distances <= self._radius

    @property
    def undecided(self) -> np.ndarray:
        return ~self.proven & ~self.refuted

    @property
    def verified_accuracy(self) -> float:
        """The share of predictions that are right and proven."""
        return self.certificate.share(self.certificate.right & self.proven)

    @property
    def accuracy_ceiling(self) -> float:
        """The share that are right and not refuted. The true robust accuracy is at most this."""
        return self.certificate.share(self.certificate.right & ~self.refuted)

    def plot(self, path: str | os.PathLike[str] | None = None, *, ax: Any = None) -> Any:
        """As `Certificate.plot`, with curves for what is verified and what is not refuted."""
        others = {"Verified": self.radii, "Not refuted": self.distances}
        return self.certificate.plot_beside(others, path, ax)

    @property
    def _radius(self) -> float:
        if self.epsilon is None:
            raise ValueError(
                "This needs one radius: pass `epsilon` to `verify`, or use `.at(0.3)`."
            )
        return self.epsilon

    def __repr__(self) -> str:
        start = f"<Verification for {self.certificate.subject}: {self.radii.size} predictions"
        if self.epsilon is None:
            return f"{start}, median radius {downward(lower_median(self.radii))}>"
        return (
            f"{start} at radius {self.epsilon:g}, {percent(self.proven.mean())} proven, "
            f"{percent(self.refuted.mean())} refuted>"
        )
