"""The smallest attack that was found on each input, beside the radius that was proven."""

import dataclasses
from typing import Any

import numpy as np

from deel_style_lip.certificates.result import Certificate
from deel_style_lip.data.targets import UNLABELLED
from deel_style_lip.user_io import arguments


@dataclasses.dataclass(frozen=True, repr=False, eq=False)
class AttackResult:
    """For each input, the true distance to another prediction is from `radii` to `distances`.

    For labels, each array has an entry for each of them.

    Attributes:
        certificate: the proven side, or `None` for a model that `certify` refuses.
        by_attack: for each attack, the size of the smallest change with which it altered the
            prediction, or infinity if it found none. It is 0 where two classes are tied.
        examples: the nearest of those changed inputs, or the input itself.
        classes: what the model predicts for them.
        predictions: what it predicts for the inputs.
        labels: the true class numbers, if they were given.
    """

    certificate: Certificate | None
    by_attack: dict[str, np.ndarray]
    examples: Any
    classes: np.ndarray
    predictions: np.ndarray
    labels: np.ndarray | None

    @property
    def radii(self) -> np.ndarray:
        """Those of the certificate. Without one, all that is proven is 0."""
        return (
            np.zeros(self.predictions.shape) if self.certificate is None else self.certificate.radii
        )

    @property
    def distances(self) -> np.ndarray:
        """The smallest over the attacks."""
        return np.min(list(self.by_attack.values()), axis=0)

    def attacked_accuracy(self, epsilon: float, attack: str | None = None) -> float:
        """The share of predictions that are right, and that no attack changed within `epsilon`."""
        epsilon = arguments.positive_number("epsilon", epsilon, zero=True)
        distances = self.distances
        if attack is not None:
            distances = self.by_attack[arguments.one_of("attack", attack, list(self.by_attack))]
        if self.labels is None:
            raise ValueError("Accuracy needs labels: pass them to `attack` with the inputs.")
        unchanged = (self.predictions == self.labels) & (distances > epsilon)
        return float(unchanged[self.labels != UNLABELLED].mean())

    def refuted(self) -> np.ndarray:
        """Marks the inputs on which an attack landed inside a radius."""
        inside = self.distances < self.radii
        return inside.reshape(len(inside), -1).any(axis=1)

    def __repr__(self) -> str:
        proven = self.certificate and f"median radius {np.median(self.radii):.4g}"
        return (
            f"<Attacks on {len(self.radii)} inputs ({', '.join(self.by_attack)}): "
            f"{proven or 'no certificate'}, median attack {np.median(self.distances):.4g}>"
        )
