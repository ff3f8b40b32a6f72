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
from deel_style_lip.attacks.classifier import Classifier
from deel_style_lip.attacks.searches import ATTACKS, Bounds
from deel_style_lip.certificates import certification
from deel_style_lip.certificates.certification import Certificate
from deel_style_lip.certificates.radii import RadiusFunction
from deel_style_lip.data import labels
from deel_style_lip.program.lowering import UnboundedError
from deel_style_lip.user_io import arguments


@dataclasses.dataclass(frozen=True, repr=False, eq=False)
class AttackResult:
    """For each input, the true distance to another prediction is from `radii` to `distances`.

    Attributes:
        certificate: the proven side, or `None` for a model that `certify` refuses.
        by_attack: for each attack, the L2 size of the smallest change with which it altered the
            prediction, or infinity if it found none. It is 0 where two classes are tied.
        examples: the nearest of those changed inputs, or the input itself.
        classes: what the model predicts for them.
        predictions: what it predicts for the inputs.
        labels: the true class numbers, if they were given.
    """

    certificate: Certificate | None
    by_attack: dict[str, np.ndarray]
    examples: np.ndarray
    classes: np.ndarray
    predictions: np.ndarray
    labels: np.ndarray | None

    @property
    def radii(self) -> np.ndarray:
        """Those of the certificate. Without one, all that is proven is 0."""
        return np.zeros(len(self.examples)) if self.certificate is None else self.certificate.radii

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
        return float(((self.predictions == self.labels) & (distances > epsilon)).mean())

    def __repr__(self) -> str:
        proven = self.certificate and f"median radius {np.median(self.radii):.4g}"
        return (
            f"<Attacks on {len(self.radii)} inputs ({', '.join(self.by_attack)}): "
            f"{proven or 'no certificate'}, median attack {np.median(self.distances):.4g}>"
        )


class RefutedCertificateError(RuntimeError):
    """An attack changed a prediction inside its radius. `result` holds the evidence."""

    def __init__(self, result: AttackResult, places: Sequence[int] = ()) -> None:
        assert result.certificate is not None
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
    """Searches for the smallest L2 change that alters each prediction, and certifies it if it can.

    The attacks run on the model itself, which needs gradients but no bound. They give the same
    result each time. At the default effort the four take about 500 gradients.

    Args:
        model: any classifier with one input and one output.
        x, y, batch_size, task: as for `certify`.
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
    try:
        function = RadiusFunction(model, task)
    except ValueError:  # `Classifier` refuses again whatever rules out an attack too
        function = None
    victim = Classifier(model, task, function.proof.program if function else None)
    return _attacked(victim, function, x, y, attacks, bounds, effort, batch_size)


def attack_function(
    function: RadiusFunction, x: Any, y: Any, bounds: Bounds, places: Sequence[int]
) -> AttackResult:
    """`attack`, on what `function` certifies. An error names an input by its `places`."""
    victim = Classifier(function.proof.model, "classes", function.proof.program)
    return _attacked(victim, function, x, y, ATTACKS, bounds, 1.0, None, places)


def _attacked(
    victim: Classifier,
    function: RadiusFunction | None,
    x: Any,
    y: Any,
    attacks: str | Sequence[str],
    bounds: Bounds,
    effort: float,
    batch_size: int | None,
    places: Sequence[int] = (),
) -> AttackResult:
    names = [attacks] if isinstance(attacks, str) else list(attacks)
    names = [arguments.one_of("attacks", name, ATTACKS) for name in names or [""]]
    effort = arguments.positive_number("effort", effort)
    proven: list[certification.Batch] = []
    examples, classes, predictions, truths = [], [], [], []
    distances: dict[str, list[np.ndarray]] = {name: [] for name in names}
    for inputs, given, _ in victim.batches(x, y, batch_size):
        if given is not None:
            truths.append(labels.class_numbers(given, victim.outputs))
        if function is not None:
            try:
                found = certification.certified_batches(function, inputs, given, len(inputs))
                proven += [batch for *_, batch in found]
            except UnboundedError:  # the model does not compute what its rules say
                function = None
        with backend.full_precision():
            limits = checked_bounds(bounds, inputs)
            predictions.append(victim.predictions(inputs))
            target = searches.Target(victim, inputs, predictions[-1], limits)
            best, least = inputs, np.full(len(inputs), math.inf)
            for name, sizes in distances.items():
                points = searches.nearest(name, target, effort)
                moved = searches.lengths(points.astype(np.float64) - inputs)
                moved[~target.fooled(points)] = math.inf
                best, least = searches.where(moved < least, points, best), np.minimum(least, moved)
                sizes.append(np.where(target.tied, 0.0, moved))
            classes.append(target.classes(best))
        examples.append(best)
    result = AttackResult(
        certification.certificate_of(function, proven) if function else None,
        {name: np.concatenate(sizes) for name, sizes in distances.items()},
        np.concatenate(examples),
        np.concatenate(classes),
        np.concatenate(predictions),
        np.concatenate(truths) if truths else None,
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
