"""Sets of classes that hold the true one with a chosen probability, also under attack."""

import fractions
import math
from typing import Any

import keras
import numpy as np
from keras import ops

from deel_style_lip.backend import Tensor
from deel_style_lip.certificates import certification
from deel_style_lip.certificates.radii import RadiusFunction
from deel_style_lip.data.inputs import feature_columns
from deel_style_lip.data.targets import UNLABELLED
from deel_style_lip.data.task import Settings
from deel_style_lip.program.inference import Runner
from deel_style_lip.user_io import arguments

_ROUNDED_UP = 1 + 2.0**-19


class ConformalPredictor:
    """What `conformal` returns. It is of the model as it was then.

    A class's score is its lead over its best rival, which is negative unless it is the prediction.

    Attributes:
        alpha, epsilon: as they were given.
        least_score: that which a class must be able to reach to be in a set.
    """

    def __init__(
        self, function: RadiusFunction, x: Any, y: Any, alpha: float, epsilon: float
    ) -> None:
        self._function, self.alpha, self.epsilon = function, alpha, epsilon
        self._runner = Runner(self._leads, function.program, inputs=function.inputs)
        found = []
        for given, results in self._runner.over_batches(x, y, None):
            truth = certification.checked_batch(function, given, results).truth
            if truth is None:
                raise ValueError("Conformal sets need labels: pass `y`, or (x, y) batches.")
            found.append(_least_true_scores(results, truth)[truth != UNLABELLED])
        scores = np.sort(np.concatenate(found))
        rank = math.floor(fractions.Fraction(repr(alpha)) * (len(scores) + 1))
        if rank < 1:
            raise ValueError(
                f"An `alpha` of {alpha:g} needs at least {math.ceil(1 / alpha) - 1} labelled "
                f"inputs to calibrate on, but received {len(scores)}."
            )
        self.least_score = float(scores[rank - 1])

    def sets(self, x: Any) -> np.ndarray:
        """Booleans of shape (inputs, classes). A set is empty if no class fits the input."""
        batches = self._runner.over_batches(x, None, None)
        return np.concatenate([~(self._greatest_scores(r) < self.least_score) for _, r in batches])

    def __repr__(self) -> str:
        return (
            f"<Conformal sets for {self._function.subject}: {100 * (1 - self.alpha):g}% coverage "
            f"within radius {self.epsilon:g}>"
        )

    def _greatest_scores(self, results: dict[str, np.ndarray]) -> np.ndarray:
        """The most that each class's exact score can be, at an input within `epsilon`."""
        leads, own = results["leads"].astype(np.float64), _own(results, results["prediction"])
        distance = self.epsilon / self._function.input_scale
        with np.errstate(invalid="ignore"):
            change = (
                results["error"] + distance * results["rate"].astype(np.float64)
            ) * _ROUNDED_UP
            best = np.where(own, np.inf, leads * _ROUNDED_UP + change).min(axis=1, keepdims=True)
            scores = np.where(own, best, change - leads / _ROUNDED_UP)
        return np.where(results["limit"] > np.float64(self.epsilon), scores, np.inf)

    def _leads(self, inputs: Tensor) -> dict[str, Tensor]:
        prediction, radii, leads, rates = self._function.by_rival(self._function.run(inputs))
        return {
            "prediction": prediction,
            "leads": leads,
            "error": rates.error + ops.zeros_like(leads),
            "rate": rates.whole + ops.zeros_like(leads),
            "limit": ops.take_along_axis(radii, prediction[:, None], axis=1),
        }


def conformal(
    model: keras.Layer,
    x: Any,
    y: Any = None,
    alpha: float = 0.1,
    epsilon: float = 0.0,
    *,
    norm: str | None = None,
    task: str | None = None,
    tolerance: Any = None,
    float32: bool = False,
) -> ConformalPredictor:
    """Calibrates sets of classes that hold the true one with a probability of at least 1 − `alpha`.

    That holds even if each new input has been changed by up to `epsilon`, by anyone. The
    probability is over the calibration data and the new input, which must be drawn independently
    from one distribution before that change.

    Args:
        model, norm, task, tolerance, float32: as for `certify`. The task must be classes.
        x, y: unchanged data that the model was neither trained nor chosen on.
        alpha: the share of the sets that may miss the true class.
        epsilon: the size of the change to allow for.

    >>> model = keras.Sequential([keras.Input((2,)), keras.layers.Identity()])
    >>> predictor = conformal(model, [[1.0, 0.0]] * 19, [0] * 19, alpha=0.1, epsilon=1.0)
    >>> predictor.sets([[3.0, 0.0], [0.1, 0.0]])
    array([[ True, False],
           [ True,  True]])
    """
    alpha, epsilon = (
        arguments.fraction("alpha", alpha),
        arguments.positive_number("epsilon", epsilon, zero=True),
    )
    settings = Settings(task, tolerance=tolerance, norm=norm)
    function = RadiusFunction(model, settings, float32, feature_columns(x, y))
    function.decision.check_task("A conformal set", "classes")
    return ConformalPredictor(function, x, y, alpha, epsilon)


def _least_true_scores(results: dict[str, np.ndarray], truth: np.ndarray) -> np.ndarray:
    """The least that the exact score of each input's true class can be."""
    leads, is_true = results["leads"].astype(np.float64), _own(results, truth)
    with np.errstate(invalid="ignore"):
        own = np.where(is_true, leads, 0).sum(axis=1) * _ROUNDED_UP
        best = np.where(is_true, np.inf, leads).min(axis=1) / _ROUNDED_UP
        # A lead over any rival is the difference of two leads of the prediction.
        scores = best - own - 2 * _ROUNDED_UP * results["error"].max(axis=1).astype(np.float64)
    return np.where((results["limit"][:, 0] > 0) & ~np.isnan(scores), scores, -np.inf)


def _own(results: dict[str, np.ndarray], classes: np.ndarray) -> np.ndarray:
    return np.arange(results["leads"].shape[1]) == classes[:, None]
