"""Gathers everything that a report says, as plain JSON data. docs/report.md lists the keys."""

import dataclasses
import datetime
import functools
import hashlib
import importlib.metadata
import math
import platform
from collections.abc import Mapping, Sequence
from typing import Any

import keras
import numpy as np

from deel_style_lip.attacks.searches import Bounds
from deel_style_lip.certificates.radii import RadiusFunction
from deel_style_lip.data import record, units
from deel_style_lip.data.inputs import feature_columns
from deel_style_lip.data.record import TrainingData
from deel_style_lip.data.task import Settings
from deel_style_lip.dro import objectives, risk
from deel_style_lip.dro.label_costs import LabelCosts
from deel_style_lip.report import choices, pictures, quantities, requirements
from deel_style_lip.report.document import FORMAT, Report
from deel_style_lip.report.survey import Survey
from deel_style_lip.user_io import arguments


def audit(
    model: keras.Layer,
    x: Any,
    y: Any = None,
    *,
    epsilons: float | Sequence[float] = (),
    require: str | Sequence[str] = (),
    norm: str | None = None,
    classes: Sequence[Any] | None = None,
    attacked: int | None = None,
    verification: Any = None,
    bounds: Bounds = None,
    loss: Any = "crossentropy",
    kappa: float = math.inf,
    confidence: float | None = 0.95,
    notes: Mapping[str, Any] | None = None,
    picture_shape: Sequence[int] | None = None,
    seed: int = 0,
    batch_size: int | None = None,
    task: str | None = None,
    threshold: Any = None,
    tolerance: Any = None,
    ignore_class: int | None = None,
    columns: Sequence[str] | None = None,
    float32: bool = False,
) -> Report:
    """Certifies a model on labelled data and attacks a sample. For classes, it also bounds a shift.

    The data is read once. `.save("out.html")` writes the page, and the JSON beside it.

    Args:
        model, x, y, batch_size, task, threshold, tolerance, ignore_class, float32: as for
            `certify`.
        epsilons: the radii of the tables, with those of `require`. By default, three round ones
            that suit the model.
        require: certified accuracies that decide `.passed`, such as `"0.9@0.3"`, or
            `"fault=0.9@0.3"` for one class. For a regression, mean errors such as `"error=2.5@1"`.
        norm: of all these radii: `"l2"`, `"l1"` or `"linf"`.
        classes: the name of each class, label or output, in their order.
        columns: the names of an array's columns. A frame brings its own.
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
    required = requirements.parsed(require)
    given = [*np.ravel(epsilons).tolist(), *(item.epsilon for item in required)]
    radii = sorted({arguments.positive_number("epsilons", value, zero=True) for value in given})
    confidence = None if confidence is None else arguments.fraction("confidence", confidence)
    if attacked is not None:
        attacked = arguments.positive_integer("attacked", attacked, least=0)
    names = feature_columns(x, y) if columns is None else list(map(str, columns))
    settings = Settings(task, threshold, tolerance, norm, ignore_class, classes)
    function = RadiusFunction(model, settings, float32, names)
    decision, table = function.decision, function.inputs.table
    for item in required:
        item.check(decision.task, decision.names)
    shift = None
    if decision.task == "classes":
        objective = objectives.objective_of(loss)
        if not isinstance(objective, objectives.Margin):
            raise ValueError(
                "An audit is of a classifier: `loss` must be a cross-entropy or a hinge."
            )
        if decision.threshold is None:  # a loss decides at 0
            objectives.scored_program(objective, function.proof.program)
            shift = objective, LabelCosts(kappa, None, decision.classes)

    survey = Survey(
        function, x, y, shift=shift, attacked=attacked, seed=seed, batch_size=batch_size
    )
    certificate = survey.certificate
    if verification is not None:
        _check_same(verification.certificate, certificate)
    trained_on = TrainingData.from_metadata(record.metadata_of(model))
    if trained_on and trained_on.sha256 == str(survey.inputs_digest):
        confidence, notes = None, {**(notes or {}), "Caution": record.TRAINED_ON_THESE}
    if decision.task != "classes":  # the labels or pixels of one input are not independent
        confidence = None
    if not radii and function.settings.epsilon and function.tolerance is not None:
        radii = [factor * function.settings.epsilon for factor in (1, 2, 4)]
    described = _columns(function, names)
    picture = functools.partial(_picture, survey, described, picture_shape)
    if decision.task == "regression":
        sections = quantities.sections(survey, radii, verification, bounds, picture)
    else:
        sections = choices.sections(survey, radii, verification, bounds, confidence, picture)
    data = {
        "format": FORMAT,
        "created": datetime.datetime.now(datetime.UTC).isoformat(timespec="seconds"),
        "versions": _versions(),
        "notes": {str(key): str(value) for key, value in (notes or {}).items()},
        "model": {
            "name": model.name,
            "subject": certificate.subject,
            "input_shape": function.inputs.shape[1:],
            "dtype": function.dtype,
            "parameters": sum(math.prod(weight.shape) for weight in model.weights),
            "weights_sha256": _weights_digest(model),
        },
        "data": {"samples": len(certificate.predictions), "sha256": survey.digest},
        "task": decision.task,
        "threshold": decision.threshold,
        "columns": described,
        "tolerance": None
        if function.tolerance is None
        else units.described(None, table, function.tolerance, function.norm),
        "norm": function.norm,
        "confidence": confidence,
        "requirements": [item.verdict(verification or certificate) for item in required],
        "bound": dataclasses.asdict(certificate.bound),
        "verification": verification and {"input_range": verification.input_range},
        "shift": shift and _shift(survey, *shift),
        **sections,
        "attacks": sections["attacks"] and {**sections["attacks"], "bounds": bounds, "seed": seed},
    }
    return Report(_plain(data))


def _picture(
    survey: Survey, columns: list[Any] | None, shape: Sequence[int] | None, sample: np.ndarray
) -> dict[str, Any]:
    """A row of a table shows its cells, and several inputs show the first."""
    inputs = survey.function.inputs
    if columns:
        return {"cells": inputs.table.row_of(sample) if inputs.table else sample.ravel()}
    first = inputs.split(sample[None], np)[0][0]
    return pictures.picture(first.reshape(shape or first.shape), survey.extent)


def _columns(function: RadiusFunction, names: list[str] | None) -> list[dict[str, Any]] | None:
    table, tolerance = function.inputs.table, function.tolerance
    if table:
        values = (
            table.by_column(tolerance) if tolerance is not None else [None] * len(table.columns)
        )
        pairs = zip(table.columns, values, strict=True)
        return [
            {"name": c.name, "categories": c.categories, "tolerance": value} for c, value in pairs
        ]
    if names is None:
        return None
    each = np.broadcast_to(np.array(None) if tolerance is None else tolerance.ravel(), len(names))
    return [
        {"name": n, "categories": None, "tolerance": t} for n, t in zip(names, each, strict=True)
    ]


def _shift(survey: Survey, objective: objectives.Margin, costs: LabelCosts) -> dict[str, Any]:
    distances = np.linspace(0, choices.reach(survey.l2) / 2, choices.POINTS)
    return {
        "rho": distances,
        "kappa": costs.kappa,
        "loss": objective.name,
        "slope": survey.risk.slope,
        "risk": survey.risk.at(distances).value,
        "error": risk.error_frontier(survey.l2, costs).at(distances).value,
    }


def _check_same(given: Any, own: Any) -> None:
    """Batches of another size round differently, so the results need only be close."""
    truth, result = ("targets", "predictions") if own.task == "regression" else ("labels", "radii")
    mine = getattr(own, result)
    if not (
        (given.task, given.norm, given.subject) == (own.task, own.norm, own.subject)
        and np.array_equal(given.tolerance, own.tolerance)
        and getattr(given, truth) is not None
        and np.array_equal(getattr(given, truth), getattr(own, truth), equal_nan=True)
        and np.allclose(getattr(given, result), mine, rtol=1e-3, atol=1e-3 * np.abs(mine).max())
    ):
        raise ValueError(
            "`verification` is of another model, other data or labels, or another norm or "
            "tolerance."
        )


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
