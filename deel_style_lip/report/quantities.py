"""The sections of a report on a regression."""

from typing import Any

import numpy as np

from deel_style_lip.attacks.comparison import attack_function
from deel_style_lip.attacks.searches import Bounds
from deel_style_lip.certificates.intervals import RegressionCertificate
from deel_style_lip.report.choices import Picture
from deel_style_lip.report.survey import Survey
from deel_style_lip.verification.intervals import RegressionVerification

_POINTS = 11  # on the curve, which is straight
_MOST_OUTPUTS, _MOST_PLOTTED = 100, 150


def sections(
    survey: Survey,
    radii: list[float],
    verification: RegressionVerification | None,
    bounds: Bounds,
    picture: Picture,
) -> dict[str, Any]:
    certificate: RegressionCertificate = survey.certificate
    assert certificate.targets is not None
    radii = radii or [certificate.typical_radius * factor for factor in (0.5, 1, 2)]
    grid = np.linspace(0, 1.5 * radii[-1] or 1, _POINTS)
    table = {
        "epsilon": radii,
        "certified": [certificate.certified_error(radius) for radius in radii],
        "certified_r2": [certificate.certified_r2(radius) for radius in radii],
    }
    if places := list(survey.drawn.inputs):
        inputs, truth = np.stack(list(survey.drawn.inputs.values())), certificate.targets[places]
        results = [
            attack_function(survey.function, inputs, truth, bounds, places, r) for r in radii
        ]
        table["attacked"] = [result.attacked_error for result in results]
        table["certified_of_attacked"] = [
            np.nanmean(certificate.worst_errors(r)[places]) for r in radii
        ]
    interval = certificate.interval(radii[0])
    return {
        "mean_error": certificate.mean_error,
        "r2": certificate.r2,
        "table": table,
        "curve": {"epsilon": grid, "certified": [certificate.certified_error(e) for e in grid]},
        "attacks": {"samples": len(places)} if places else None,
        "verified": verification
        and {
            "epsilon": verification.epsilon,
            "error": verification.verified_error(),
            "attacked": verification.attacked_error(),
        },
        "outputs": _by_output(certificate, radii),
        "points": _points(certificate, interval),
        "largest_errors": [
            {"index": index, **picture(sample), **_worst_output(certificate, interval, index)}
            for index, sample in survey.weakest.inputs.items()
        ],
    }


def _by_output(certificate: RegressionCertificate, radii: list[float]) -> list[Any]:
    """Along the last axis."""
    predictions, count = certificate.predictions, certificate.predictions.shape[-1]
    errors = [
        certificate.farthest((predictions, predictions)),
        *map(certificate.worst_errors, radii),
    ]
    names, rows = certificate.names or [str(number) for number in range(count)], []
    for number, name in enumerate(names[:_MOST_OUTPUTS]):
        own = [part[..., number][~np.isnan(part[..., number])] for part in errors]
        clean, *certified = (part.mean() if part.size else np.nan for part in own)
        slope = certificate.slopes[..., number].max()
        rows.append({"name": name, "mean_error": clean, "slope": slope, "certified": certified})
    return rows


def _points(certificate: RegressionCertificate, interval: Any) -> dict[str, Any]:
    """The first output of evenly spaced inputs, to plot."""
    arrays: Any = (certificate.targets, certificate.predictions, *interval)
    step = -(-len(certificate.predictions) // _MOST_PLOTTED)
    columns = (values.reshape(len(values), -1)[::step, 0] for values in arrays)
    return dict(zip(("target", "prediction", "lower", "upper"), columns, strict=True))


def _worst_output(certificate: RegressionCertificate, interval: Any, index: int) -> dict[str, Any]:
    assert certificate.targets is not None
    targets, predictions = certificate.targets[index], certificate.predictions[index]
    place = np.unravel_index(np.nanargmax(np.abs(predictions - targets)), targets.shape)
    values = (targets, predictions, *(end[index] for end in interval))
    keys = ("target", "prediction", "lower", "upper")
    return {"output": place[-1]} | {key: v[place] for key, v in zip(keys, values, strict=True)}
