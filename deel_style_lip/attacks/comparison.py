"""The smallest attack that was found on each input, beside the radius that was proven."""

import dataclasses
import math
import numbers
from collections.abc import Sequence
from typing import Any

import keras
import numpy as np

from deel_style_lip import backend
from deel_style_lip.attacks import searches
from deel_style_lip.attacks.searches import ATTACKS, Bounds
from deel_style_lip.backend import tracing
from deel_style_lip.certificates import certification
from deel_style_lip.certificates.certification import Certificate
from deel_style_lip.certificates.radii import RadiusFunction
from deel_style_lip.user_io import arguments


@dataclasses.dataclass(frozen=True, repr=False, eq=False)
class AttackResult:
    """For each input, the true distance to another prediction is from `radii` to `distances`.

    Attributes:
        certificate: the proven side.
        by_attack: for each attack, the L2 size of the smallest change with which it altered the
            prediction, or infinity if it found none.
        examples: the nearest of those changed inputs, or the input itself.
        classes: what the model predicts for them.
    """

    certificate: Certificate
    by_attack: dict[str, np.ndarray]
    examples: np.ndarray
    classes: np.ndarray

    @property
    def radii(self) -> np.ndarray:
        return self.certificate.radii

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
        return float((self.certificate.right & (distances > epsilon)).mean())

    def __repr__(self) -> str:
        return (
            f"<Attacks on {len(self.radii)} inputs ({', '.join(self.by_attack)}): median radius "
            f"{np.median(self.radii):.4g}, median attack {np.median(self.distances):.4g}>"
        )


class RefutedCertificateError(RuntimeError):
    """An attack changed a prediction inside its radius. `result` holds the evidence."""

    def __init__(self, result: AttackResult, places: Sequence[int] = ()) -> None:
        inside = np.flatnonzero(result.distances < result.radii)
        first = inside[0]
        super().__init__(
            f"An attack refuted {len(inside)} certificate(s) of {result.certificate.subject}: "
            f"input {places[first] if places else first} has the radius {result.radii[first]:.7g}, "
            f"but a change of {result.distances[first]:.7g} alters its prediction. Do not rely on "
            "this model's radii. Check any constant of your own (`register_rule`, `gain`); if "
            "there is none, this is a bug in deel_style_lip."
        )
        self.result = result


def attack(
    model: keras.Layer,
    x: Any,
    y: Any = None,
    *,
    attacks: str | Sequence[str] = ATTACKS,
    bounds: Bounds = None,
    effort: float = 1.0,
    batch_size: int | None = None,
    task: str | None = None,
) -> AttackResult:
    """Certifies each prediction, and searches for the smallest L2 change that alters it.

    The attacks use no randomness. At the default effort the four take about 500 gradients.

    Args:
        model, x, y, batch_size, task: as for `certify`.
        attacks: some of `"deepfool"`, `"fgm"`, `"pgd"` and `"cw"` (Carlini-Wagner).
        bounds: the range that inputs must stay in, such as `(0, 1)`. By default there is none, as
            there is none for a certificate.
        effort: a factor on the attacks' numbers of steps.

    Raises:
        RefutedCertificateError: if an attack lands inside a radius.

    >>> model = keras.Sequential([keras.Input((2,)), keras.layers.Identity()])
    >>> attack(model, [[3.0, 1.0]], attacks="deepfool").distances.round(3)
    array([1.414])
    """
    return attack_function(RadiusFunction(model, task), x, y, attacks, bounds, effort, batch_size)


def attack_function(
    function: RadiusFunction,
    x: Any,
    y: Any,
    attacks: str | Sequence[str] = ATTACKS,
    bounds: Bounds = None,
    effort: float = 1.0,
    batch_size: int | None = None,
    places: Sequence[int] = (),
) -> AttackResult:
    """`attack`, on a snapshot that was taken already. An error names an input by its `places`."""
    names = [attacks] if isinstance(attacks, str) else list(attacks)
    names = [arguments.one_of("attacks", name, ATTACKS) for name in names or [""]]
    effort = arguments.positive_number("effort", effort)
    with tracing.custom_ops(True):
        logits = backend.compiled(function.logits, function.input_shape, function.dtype)
    found, examples, classes = [], [], []
    distances: dict[str, list[np.ndarray]] = {name: [] for name in names}
    for (inputs, *_), _, batch in certification.certified_batches(function, x, y, batch_size):
        with backend.full_precision():
            limits = checked_bounds(bounds, inputs)
            target = searches.Target(logits, inputs, batch.predictions, limits)
            best, least = inputs, np.full(len(inputs), math.inf)
            for name, sizes in distances.items():
                points = searches.nearest(name, target, effort)
                moved = searches.lengths(points.astype(np.float64) - inputs)
                sizes.append(np.where(target.fooled(points), moved, math.inf))
                best = searches.where(sizes[-1] < least, points, best)
                least = np.minimum(least, sizes[-1])
            classes.append(target.classes(best))
        found.append(batch)
        examples.append(best)
    result = AttackResult(
        certification.certificate_of(function, found),
        {name: np.concatenate(sizes) for name, sizes in distances.items()},
        np.concatenate(examples),
        np.concatenate(classes),
    )
    if (result.distances < result.radii).any():
        raise RefutedCertificateError(result, places)
    return result


def checked_bounds(bounds: Any, inputs: np.ndarray) -> Bounds:
    if bounds is None:
        return None
    pair = np.ravel(bounds).tolist()
    if len(pair) != 2 or not all(isinstance(v, numbers.Real) for v in pair) or pair[0] >= pair[1]:
        raise ValueError(f"`bounds` must be (lowest, highest), but received {bounds!r}.")
    low, high = np.array(pair, inputs.dtype)
    if not low <= inputs.min() <= inputs.max() <= high:
        raise ValueError(
            f"`bounds` is {bounds!r}, but the inputs reach from {inputs.min():g} to "
            f"{inputs.max():g}."
        )
    return float(low), float(high)
