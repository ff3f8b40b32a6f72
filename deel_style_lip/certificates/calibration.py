"""Temperature scaling: probabilities that are right about as often as they say."""

import dataclasses
import math
from typing import Any

import keras
import numpy as np
from scipy import optimize, special

from deel_style_lip.certificates import certification
from deel_style_lip.certificates.radii import RadiusFunction
from deel_style_lip.data.targets import UNLABELLED
from deel_style_lip.data.task import Settings

_MOST_SCORES = 2**24  # more would not change one number
_SEARCHED = 12.0  # how far the temperature's logarithm may be from that of the scores' spread


@dataclasses.dataclass(frozen=True, eq=False)
class Calibration:
    """What `calibrate` returns.

    Attributes:
        temperature: what the logits are divided by before the softmax. Pass it to an export, for a
            file that also returns probabilities.
    """

    temperature: float
    _function: RadiusFunction = dataclasses.field(repr=False)

    def probabilities(self, x: Any) -> np.ndarray:
        """That of each class along a last axis or, for labels, that of a yes for each.

        They are of the model as it was when it was calibrated.
        """
        batches, decision = (
            self._function.runner.over_batches(x, None, None),
            self._function.decision,
        )
        found = (
            decision.probabilities(results["logits"], self.temperature) for _, results in batches
        )
        return np.concatenate(list(map(np.asarray, found)))


def calibrate(
    model: keras.Layer,
    x: Any,
    y: Any = None,
    *,
    task: str | None = None,
    ignore_class: int | None = None,
    float32: bool = False,
) -> Calibration:
    """Finds the temperature at which the model's probabilities fit labelled data best.

    A Lipschitz model's logits are close together, so that their softmax is far too unsure. The
    temperature leaves the model alone, and so changes no prediction and no radius.

    Args:
        model, task, ignore_class, float32: as for `certify`.
        x, y: data that the model was not trained on, in any form that `certify` takes.

    >>> model = keras.Sequential([keras.Input((1,)), keras.layers.Identity()])
    >>> calibration = calibrate(model, [[0.1]] * 98, [1] * 79 + [0] * 19)
    >>> calibration.probabilities([[0.1]]).round(2)
    array([[0.2, 0.8]], dtype=float32)
    """
    function = RadiusFunction(model, Settings(task, ignore_class=ignore_class), float32)
    function.decision.check_task("Calibration", "classes", "labels", "pixels")
    rows, classes, count = [], [], 0
    for _, logits, batch in certification.certified_batches(function, x, y, None):
        if batch.truth is None:
            raise ValueError("Calibration needs labels: pass `y`, or (x, y) batches.")
        if count < _MOST_SCORES:
            known = batch.truth != UNLABELLED
            rows.append(np.asarray(function.decision.scores(logits, offset=0))[known])
            classes.append(batch.truth[known])
            count += rows[-1].size
    if not count:
        raise ValueError("Calibration needs labels, but all of these are missing or ignored.")
    return Calibration(_temperature(np.concatenate(rows), np.concatenate(classes)), function)


def _temperature(scores: np.ndarray, classes: np.ndarray) -> float:
    """As Platt does, it counts one more error than was seen, so that no data makes it certain."""
    scores = scores.astype(np.float64) - scores.max(axis=1, keepdims=True)
    if not np.isfinite(scores).all():
        raise ValueError("The model's outputs overflow on this data.")
    own, doubt = scores[np.arange(len(scores)), classes], 1 / (len(scores) + 2)
    rivals = (scores.sum(axis=1) - own) / (scores.shape[1] - 1)
    wanted, spread = np.mean((1 - doubt) * own + doubt * rivals), -scores.mean() or 1.0

    def crossentropy(exponent: float) -> float:
        temperature = spread * math.exp(exponent)
        return special.logsumexp(scores / temperature, axis=1).mean() - wanted / temperature

    best = optimize.minimize_scalar(crossentropy, bounds=(-_SEARCHED, _SEARCHED), method="bounded")
    return float(spread * math.exp(best.x))
