"""Gathers everything that a report says, as plain JSON data. docs/report.md lists the keys."""

import dataclasses
import datetime
import hashlib
import importlib.metadata
import itertools
import math
import platform
from collections.abc import Mapping, Sequence
from typing import Any

import keras
import numpy as np
from scipy import special

from deel_style_lip import attacks
from deel_style_lip.attacks.comparison import attack_function
from deel_style_lip.attacks.searches import Bounds
from deel_style_lip.certificates import certification, curves
from deel_style_lip.certificates.certification import Certificate
from deel_style_lip.certificates.radii import RadiusFunction
from deel_style_lip.data import record
from deel_style_lip.data.encoding import class_names
from deel_style_lip.data.record import TrainingData
from deel_style_lip.dro import objectives, risk
from deel_style_lip.dro.label_costs import LabelCosts
from deel_style_lip.report import pictures, requirements
from deel_style_lip.report.document import FORMAT, Report
from deel_style_lip.report.survey import Shortlist, Survey
from deel_style_lip.user_io import arguments
from deel_style_lip.verification.result import Verification

_POINTS = 101  # on each curve
_ORDERS = {"l1": 1, "l2": 2, "linf": math.inf}


def audit(
    model: keras.Layer,
    x: Any,
    y: Any = None,
    *,
    epsilons: float | Sequence[float] = (),
    require: str | Sequence[str] = (),
    norm: str = "l2",
    classes: Sequence[Any] | None = None,
    attacked: int | None = None,
    verification: Verification | None = None,
    bounds: Bounds = None,
    loss: Any = "crossentropy",
    kappa: float = math.inf,
    confidence: float | None = 0.95,
    notes: Mapping[str, Any] | None = None,
    picture_shape: Sequence[int] | None = None,
    seed: int = 0,
    batch_size: int | None = None,
    task: str | None = None,
    float32: bool = False,
) -> Report:
    """Certifies a classifier on labelled data, attacks a sample, and bounds its risk under shift.

    The data is read once. `.save("out.html")` writes the page, and the JSON beside it.

    Args:
        model, x, y, batch_size, task, float32: as for `certify`.
        epsilons: the radii of the tables, with those of `require`. By default, three round ones
            that suit the model.
        require: certified accuracies that decide `.passed`, such as `"0.9@0.3"`.
        norm: of all these radii: `"l2"`, `"l1"` or `"linf"`.
        classes: the name of each class, in the order of the outputs.
        attacked: how many inputs to draw for the attacks, or 0. By default from 16 to 1,000,
            fewer for a larger model.
        verification: that of `verify` on the same model and data. The requirements then use it,
            and the curve shows the band from verified to not refuted.
        bounds: as for `attacks.attack`.
        loss, kappa: as for `dro.robust_risk`.
        confidence: the level of the intervals. `None` leaves them out, as is right for data that
            the model was trained on. That is also done if a recipe's model recognises its data.
        notes: further facts to print, such as `{"Data": "the test set of March"}`.
        picture_shape: the shape in which to draw an input, if the model takes it flattened.
        seed: of the draw.

    Raises:
        RefutedCertificateError: if an attack lands inside a radius.

    >>> model = keras.Sequential([keras.Input((2,)), keras.layers.Identity()])
    >>> audit(model, [[3.0, 1.0], [0.0, 1.0]], [0, 1], require="1@1", attacked=0).passed
    False
    """
    norm = arguments.one_of("norm", norm, tuple(curves.NORMS))
    required = requirements.parsed(require)
    given = [*np.ravel(epsilons).tolist(), *(item.epsilon for item in required)]
    radii = sorted({arguments.positive_number("epsilons", value, zero=True) for value in given})
    confidence = None if confidence is None else arguments.fraction("confidence", confidence)
    if attacked is not None:
        attacked = arguments.positive_integer("attacked", attacked, least=0)
    objective = objectives.objective_of(loss)
    if not isinstance(objective, objectives.Margin):
        raise ValueError("An audit is of a classifier: `loss` must be a cross-entropy or a hinge.")
    function = RadiusFunction(model, task, float32)
    objectives.scored_program(objective, function.proof.program)
    names = class_names(classes, max(function.outputs, 2))
    costs = LabelCosts(kappa, None, len(names))

    survey = Survey(
        function,
        x,
        y,
        norm=norm,
        objective=objective,
        costs=costs,
        attacked=attacked,
        seed=seed,
        batch_size=batch_size,
    )
    certificate = survey.certificate
    if verification is not None:
        _check_same(verification.certificate, certificate)
    trained_on = TrainingData.from_metadata(record.metadata_of(model))
    if trained_on and trained_on.sha256 == str(survey.inputs_digest):
        confidence, notes = None, {**(notes or {}), "Caution": record.TRAINED_ON_THESE}
    found = _Attacks(function, survey, bounds) if survey.drawn.count else None
    radii = radii or _round_radii(certificate)
    reach = max(_reach(certificate), 1.05 * radii[-1])
    grid = np.linspace(0, reach, _POINTS)
    if verification is not None:  # its radii step down just past those of the table
        grid = np.union1d(grid, [*radii, *np.multiply(radii, 1.001)])
    gallery = _Gallery(survey, found, picture_shape)
    shifts = np.linspace(0, _reach(survey.l2) / 2, _POINTS)
    data = {
        "format": FORMAT,
        "created": datetime.datetime.now(datetime.UTC).isoformat(timespec="seconds"),
        "versions": _versions(),
        "notes": {str(key): str(value) for key, value in (notes or {}).items()},
        "model": {
            "name": model.name,
            "subject": certificate.subject,
            "input_shape": function.input_shape[1:],
            "dtype": function.dtype,
            "parameters": sum(math.prod(weight.shape) for weight in model.weights),
            "weights_sha256": _weights_digest(model),
        },
        "data": {"samples": len(certificate.radii), "sha256": survey.digest},
        "norm": norm,
        "confidence": confidence,
        "requirements": [item.verdict(verification or certificate) for item in required],
        "bound": dataclasses.asdict(certificate.bound),
        "accuracy": _shares(certificate.right.sum(), len(certificate.radii), confidence),
        "median_radius": certificate.median_radius,
        "table": _accuracies(certificate, verification, found, np.array(radii), confidence),
        "curve": _accuracies(certificate, verification, found, grid, confidence),
        "attacks": found and {**found.summary(), "bounds": bounds, "seed": seed},
        "verification": verification and {"input_range": verification.input_range},
        "classes": _by_class(certificate, names, radii),
        "least_robust": gallery.of(survey.weakest),
        "most_robust_errors": gallery.of(survey.stubborn),
        "shift": {
            "rho": shifts,
            "kappa": costs.kappa,
            "loss": objective.name,
            "slope": survey.risk.slope,
            "risk": survey.risk.at(shifts).value,
            "error": risk.error_frontier(survey.l2, costs).at(shifts).value,
        },
    }
    return Report(_plain(data))


class _Attacks:
    """The attacks on the drawn inputs, and on those that the report pictures."""

    def __init__(self, function: RadiusFunction, survey: Survey, bounds: Bounds) -> None:
        inputs = {**survey.drawn.inputs, **survey.weakest.inputs, **survey.stubborn.inputs}
        places = sorted(inputs, key=lambda index: (inputs[index].shape, index))
        self.distances: dict[int, float] = {}  # in the report's norm
        self.classes: dict[int, int] = {}
        self.drawn = list(survey.drawn.inputs)
        by_attack: dict[str, dict[int, float]] = {name: {} for name in attacks.ATTACKS}
        for _, same_shape in itertools.groupby(places, key=lambda index: inputs[index].shape):
            group = list(same_shape)
            batch = np.stack([inputs[index] for index in group])
            result = attack_function(function, batch, None, bounds=bounds, places=group)
            moves = (result.examples.astype(np.float64) - batch).reshape(len(batch), -1)
            sizes = np.linalg.norm(moves, _ORDERS[survey.certificate.norm], axis=1)
            sizes[np.isinf(result.distances)] = math.inf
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
            "median_l2_radius": _median(self._radii),
            "median_ratio": _median(ratios),
            "least_ratio": ratios.min(initial=math.inf),
            "by_attack": {
                name: {"succeeded": np.isfinite(sizes).sum(), "median_l2": _median(sizes)}
                for name, sizes in self._l2.items()
            },
        }


@dataclasses.dataclass(frozen=True)
class _Gallery:
    survey: Survey
    found: _Attacks | None
    shape: Sequence[int] | None

    def of(self, shortlist: Shortlist) -> list[dict[str, Any]]:
        certificate, found = self.survey.certificate, self.found
        assert certificate.labels is not None
        return [
            {
                "index": index,
                "label": certificate.labels[index],
                "prediction": certificate.predictions[index],
                "radius": certificate.radii[index],
                "attack": found and found.distances[index],
                "attack_class": found and found.classes[index],
                **pictures.picture(sample.reshape(self.shape or sample.shape), self.survey.extent),
            }
            for index, sample in shortlist.inputs.items()
        ]


def _check_same(given: Certificate, own: Certificate) -> None:
    """Batches of another size round differently, so the radii need only be close."""
    if not (
        (given.norm, given.subject) == (own.norm, own.subject)
        and np.array_equal(given.labels, own.labels)  # type: ignore[arg-type]
        and np.allclose(given.radii, own.radii, rtol=1e-3, atol=1e-3 * own.radii.max())
    ):
        raise ValueError(
            "`verification` is of another model, other data or labels, or another norm."
        )


def _accuracies(
    certificate: Certificate,
    verification: Verification | None,
    found: _Attacks | None,
    radii: np.ndarray,
    confidence: float | None,
) -> dict[str, Any]:
    def surviving(sizes: np.ndarray, right: np.ndarray) -> dict[str, Any]:
        return _shares(curves.count_above(sizes[right], radii), len(right), confidence)

    rows = {"epsilon": radii, "certified": surviving(certificate.radii, certificate.right)}
    if verification is not None:
        rows["verified"] = surviving(verification.radii, certificate.right)
        rows["not_refuted"] = surviving(verification.distances, certificate.right)
    if found is not None:
        right = certificate.right[found.drawn]
        rows["attacked"] = surviving(np.array([found.distances[i] for i in found.drawn]), right)
        rows["certified_of_attacked"] = surviving(certificate.radii[found.drawn], right)
    return rows


def _shares(hits: Any, count: int, confidence: float | None) -> dict[str, Any]:
    """With the Clopper-Pearson interval, which covers at least as often as it says."""
    if confidence is None:
        return dict.fromkeys(("value", "low", "high"), hits / count)
    tail = (1 - confidence) / 2
    low = np.where(hits > 0, special.betaincinv(hits, count - hits + 1, tail), 0.0)
    high = np.where(hits < count, special.betaincinv(hits + 1, count - hits, 1 - tail), 1.0)
    return {"value": hits / count, "low": low, "high": high}


def _by_class(certificate: Certificate, names: list[str], radii: list[float]) -> list[Any]:
    assert certificate.labels is not None
    ends = np.cumsum(np.bincount(certificate.labels, minlength=len(names)))
    rows, right = [], certificate.right
    for name, members in zip(names, np.split(certificate.labels.argsort(), ends), strict=False):
        own = certificate.radii[members][right[members]]
        rows.append(
            {
                "name": name,
                "samples": len(members),
                "right": len(own),
                "certified": curves.count_above(own, np.array(radii)),
                "median_radius": _median(own),
            }
        )
    return rows


def _reach(certificate: Certificate) -> float:
    """A radius that few predictions pass."""
    useful = certificate.radii[np.isfinite(certificate.radii) & (certificate.radii > 0)]
    return 1.2 * float(np.quantile(useful, 0.99)) if len(useful) else 1.0


def _round_radii(certificate: Certificate) -> list[float]:
    return sorted({float(f"{_reach(certificate) / part:.1g}") for part in (12, 6, 3)})


def _median(values: np.ndarray) -> float | None:
    return certification.lower_median(values) if len(values) else None


def _weights_digest(model: keras.Layer) -> str:
    digest = hashlib.sha256()
    for weight in model.weights:
        values = np.ascontiguousarray(weight.numpy())
        digest.update(f"{values.dtype.name}{list(values.shape)}".encode() + values.tobytes())
    return digest.hexdigest()


def _versions() -> dict[str, str]:
    names = ("deel_style_lip", "keras", keras.backend.backend(), "numpy", "foolbox")
    versions = {name: importlib.metadata.version(name) for name in names}
    return {**versions, "python": platform.python_version()}


def _plain(value: Any) -> Any:
    """As JSON has it: infinity is `null`."""
    if isinstance(value, np.ndarray | np.generic):
        value = value.tolist()
    if isinstance(value, dict):
        return {key: _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value
