"""The sections of a report on classes, labels or pixels."""

import dataclasses
import itertools
import math
from collections.abc import Callable
from typing import Any

import numpy as np
from scipy import special

from deel_style_lip import attacks
from deel_style_lip.attacks.comparison import attack_function
from deel_style_lip.attacks.searches import Bounds
from deel_style_lip.certificates import curves
from deel_style_lip.certificates.result import Certificate, lower_median
from deel_style_lip.data import tolerances
from deel_style_lip.report import pictures
from deel_style_lip.report.survey import Survey
from deel_style_lip.verification.result import Verification

POINTS = 101  # on each curve
_MOST_CONFUSIONS = 1000

Picture = Callable[[np.ndarray], dict[str, Any]]


def sections(
    survey: Survey,
    radii: list[float],
    verification: Verification | None,
    bounds: Bounds,
    confidence: float | None,
    picture: Picture,
) -> dict[str, Any]:
    certificate = survey.certificate
    is_of_pixels, decision = certificate.task == "pixels", survey.function.decision
    count = certificate.radii.shape[-1] if certificate.task == "labels" else decision.classes
    names = certificate.names or [str(number) for number in range(count)]
    radii = radii or sorted({float(f"{reach(certificate) / part:.1g}") for part in (12, 6, 3)})
    grid = np.linspace(0, max(reach(certificate), 1.05 * radii[-1]), POINTS)
    if verification is not None:  # its radii step down just past those of the table
        grid = np.union1d(grid, [*radii, *np.multiply(radii, 1.001)])
    found = _Attacks(survey, bounds) if survey.drawn.count and not is_of_pixels else None
    table = _accuracies(certificate, verification, found, np.array(radii), confidence)
    summary = found and found.summary()
    if survey.drawn.count and is_of_pixels:
        table |= _attacked_pixels(survey, radii, bounds)
        summary = {"samples": len(survey.drawn.inputs)}
    gallery = _Gallery(certificate, found, picture)
    return {
        "accuracy": _shares(certificate.right.sum(), certificate.counted().sum(), confidence),
        "median_radius": certificate.median_radius,
        "table": table,
        "curve": _accuracies(certificate, verification, found, grid, confidence),
        "attacks": summary,
        "classes": _by_class(certificate, names, radii),
        "confusion": None if certificate.task == "labels" else _confusion(certificate, len(names)),
        "least_robust": [gallery.item(*pair, right=True) for pair in survey.weakest.inputs.items()],
        "most_robust_errors": [
            gallery.item(*p, right=False) for p in survey.stubborn.inputs.items()
        ],
    }


def reach(certificate: Certificate) -> float:
    """A radius that few predictions pass."""
    radii = certificate.survival_radii() if certificate.task == "pixels" else certificate.radii
    useful = radii[np.isfinite(radii) & (radii > 0)]
    share = 0.3 if certificate.task == "pixels" else 0.99
    return 1.2 * float(np.quantile(useful, share)) if len(useful) else 1.0


class _Attacks:
    """The attacks on the drawn inputs, and on those that the report pictures."""

    def __init__(self, survey: Survey, bounds: Bounds) -> None:
        inputs = {**survey.drawn.inputs, **survey.weakest.inputs, **survey.stubborn.inputs}
        places, function = sorted(inputs, key=lambda i: (inputs[i].shape, i)), survey.function
        self.distances: dict[int, Any] = {}  # in the report's norm
        self.classes: dict[int, Any] = {}
        self.drawn = list(survey.drawn.inputs)
        by_attack: dict[str, dict[int, Any]] = {name: {} for name in attacks.ATTACKS}
        for _, same_shape in itertools.groupby(places, key=lambda index: inputs[index].shape):
            group = list(same_shape)
            batch = np.stack([inputs[index] for index in group])
            result = attack_function(function.in_norm("l2"), batch, None, bounds, group)
            examples = result.examples.reshape(len(batch), -1, *batch.shape[1:])
            moves = (examples - batch[:, None].astype(np.float64)).reshape(-1, *batch.shape[1:])
            sizes = tolerances.distances(moves, function.tolerance, function.norm)
            sizes = np.where(
                np.isinf(result.distances), math.inf, sizes.reshape(result.classes.shape)
            )
            self.distances.update(zip(group, sizes, strict=True))
            self.classes.update(zip(group, result.classes, strict=True))
            for name, distances in result.by_attack.items():
                by_attack[name].update(zip(group, distances, strict=True))
        self._l2 = {name: np.array([d[i] for i in self.drawn]) for name, d in by_attack.items()}
        self._radii = survey.l2.radii[self.drawn]

    def summary(self) -> dict[str, Any]:
        positive = (self._radii > 0) & np.isfinite(self._radii)
        ratios = np.min(list(self._l2.values()), axis=0)[positive] / self._radii[positive]
        return {
            "samples": len(self.drawn),
            "predictions": self._radii.size,
            "median_l2_radius": _median(self._radii),
            "median_ratio": _median(ratios),
            "least_ratio": ratios.min(initial=math.inf),
            "by_attack": {
                name: {"succeeded": np.isfinite(sizes).sum(), "median_l2": _median(sizes)}
                for name, sizes in self._l2.items()
            },
        }


def _attacked_pixels(survey: Survey, radii: list[float], bounds: Bounds) -> dict[str, Any]:
    """One attack for each radius of the table, since it must turn its pixels all at once."""
    places, inputs = list(survey.drawn.inputs), np.stack(list(survey.drawn.inputs.values()))
    truth, survival = survey.certificate.labels[places], survey.certificate.survival_radii()[places]
    results = [attack_function(survey.function, inputs, truth, bounds, places, r) for r in radii]
    count = survey.certificate.counted()[places].sum()
    return {
        "attacked": _shares(np.array([result.attacked_accuracy for result in results]), 1, None),
        "certified_of_attacked": _shares(
            curves.count_above(survival.ravel(), np.array(radii)), count, None
        ),
    }


@dataclasses.dataclass(frozen=True)
class _Gallery:
    certificate: Certificate
    found: _Attacks | None
    picture: Picture

    def item(self, index: int, sample: np.ndarray, right: bool) -> dict[str, Any]:
        """Of several labels, it shows the weakest that is right, or the firmest that is wrong."""
        whole, found, item = self.certificate, self.found, {"index": index, **self.picture(sample)}
        assert whole.labels is not None
        labels, predictions, radii = (
            v[index] for v in (whole.labels, whole.predictions, whole.radii)
        )
        if whole.task == "pixels":
            is_right = labels == predictions
            return item | {
                "accuracy": is_right[labels >= 0].mean(),
                "radius": lower_median(radii),
                "classes_png": pictures.of_classes(predictions),
                "radii_png": pictures.of_radii(
                    radii, is_right | (labels < 0), 2 * whole.median_radius
                ),
            }
        keys = np.where(
            ((labels == predictions) == right) & (labels >= 0), radii if right else -radii, math.inf
        )
        place = np.unravel_index(keys.argmin(), keys.shape)
        item |= {"output": place[-1]} if place else {}
        return item | {
            "label": labels[place],
            "prediction": predictions[place],
            "radius": radii[place],
            "attack": found and found.distances[index][place],
            "attack_class": found and found.classes[index][place],
        }


def _accuracies(
    certificate: Certificate,
    verification: Verification | None,
    found: _Attacks | None,
    radii: np.ndarray,
    confidence: float | None,
) -> dict[str, Any]:
    def surviving(sizes: np.ndarray, inputs: Any = slice(None)) -> dict[str, Any]:
        hits = curves.count_above(sizes[certificate.right[inputs]], radii)
        return _shares(hits, certificate.counted()[inputs].sum(), confidence)

    rows = {"epsilon": radii, "certified": surviving(certificate.survival_radii())}
    if certificate.task == "pixels":
        rows["separately"] = surviving(certificate.radii)
    if verification is not None:
        rows["verified"] = surviving(verification.radii)
        rows["not_refuted"] = surviving(verification.distances)
    if found is not None:
        rows["attacked"] = surviving(
            np.array([found.distances[i] for i in found.drawn]), found.drawn
        )
        rows["certified_of_attacked"] = surviving(certificate.radii[found.drawn], found.drawn)
    return rows


def _shares(hits: Any, count: int, confidence: float | None) -> dict[str, Any]:
    """With the Clopper-Pearson interval, which covers at least as often as it says."""
    if confidence is None:
        return dict.fromkeys(("value", "low", "high"), hits / max(count, 1))
    tail = (1 - confidence) / 2
    low = np.where(hits > 0, special.betaincinv(hits, count - hits + 1, tail), 0.0)
    high = np.where(hits < count, special.betaincinv(hits + 1, count - hits, 1 - tail), 1.0)
    return {"value": hits / max(count, 1), "low": low, "high": high}


def _by_class(certificate: Certificate, names: list[str], radii: list[float]) -> list[Any]:
    labels, right, rows = certificate.labels, certificate.right, []
    assert labels is not None
    order = labels.argsort(axis=None)
    starts = np.searchsorted(labels.ravel()[order], np.arange(len(names) + 1))
    for number, name in enumerate(names):
        members = order[starts[number] : starts[number + 1]]
        if certificate.task == "labels":
            members = np.flatnonzero(certificate.counted(number))
        hits = members[right.flat[members]]
        survival = (
            certificate.survival_radii(number)
            if certificate.task == "pixels"
            else certificate.radii
        )
        rows.append(
            {
                "name": name,
                "samples": len(members),
                "right": len(hits),
                "certified": curves.count_above(survival.flat[hits], np.array(radii)),
                "median_radius": _median(certificate.radii.flat[hits]),
            }
        )
        if certificate.task == "labels":
            pairs = 2 * labels.flat[members] + certificate.predictions.flat[members]
            rows[-1]["confusion"] = np.bincount(pairs, minlength=4).reshape(2, 2)
    return rows


def _confusion(certificate: Certificate, classes: int) -> list[list[int]]:
    """The most frequent triples of a label, a prediction and their count."""
    assert certificate.labels is not None
    codes = (certificate.labels.astype(np.int64) * classes + certificate.predictions)[
        certificate.counted()
    ]
    pairs, counts = np.unique(codes, return_counts=True)
    # Errors come first, so that many classes leave room for them.
    order = np.lexsort((-counts, pairs // classes == pairs % classes))[:_MOST_CONFUSIONS]
    return [[*divmod(int(pairs[i]), classes), int(counts[i])] for i in order]


def _median(values: np.ndarray) -> float | None:
    return lower_median(values) if len(values) else None
