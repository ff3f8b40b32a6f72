"""Attacks of a fixed size: on the outputs of a regression, and on many pixels at once."""

import dataclasses
import math
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from keras import ops

from deel_style_lip import backend
from deel_style_lip.attacks.searches import Bounds, where
from deel_style_lip.attacks.victim import Victim
from deel_style_lip.backend import Tensor
from deel_style_lip.certificates.intervals import Interval, RegressionCertificate
from deel_style_lip.certificates.result import Certificate
from deel_style_lip.data import tolerances
from deel_style_lip.data.targets import UNLABELLED
from deel_style_lip.linalg import scores

_STEPS = 30
_MOST_OUTPUTS = 16  # that are attacked one by one. The others are watched meanwhile
_INSIDE = 1 - 2.0**-14  # of the radius, so that a rounded point seldom leaves the ball


@dataclasses.dataclass(frozen=True, repr=False, eq=False)
class RegressionAttack:
    """How far the outputs were moved by changes of at most `epsilon`.

    Attributes:
        certificate: the proven side, or `None` for a model that `certify` refuses.
        reached: the least and the greatest value that was found for each output.
        examples: for each input, the point with the largest error or, without targets, change.
        targets: the true values, if they were given.
    """

    certificate: RegressionCertificate | None
    epsilon: float
    reached: Interval
    examples: Any
    targets: np.ndarray | None

    @property
    def attacked_error(self) -> float:
        """The mean of the worst absolute error that was found for each output."""
        if self.targets is None:
            raise ValueError("An error needs targets: pass them to `attack` with the inputs.")
        return float(np.nanmean(np.maximum(*(np.abs(end - self.targets) for end in self.reached))))

    def refuted(self) -> np.ndarray:
        """Marks the inputs on which an output left its certified interval."""
        if self.certificate is None:
            return np.zeros(len(self.reached[0]), bool)
        lower, upper = self.certificate.interval(self.epsilon)
        outside = (self.reached[0] < lower) | (self.reached[1] > upper)
        return outside.reshape(len(outside), -1).any(axis=1)


@dataclasses.dataclass(frozen=True, repr=False, eq=False)
class PixelAttack:
    """For each input, the one change of at most `epsilon` that turned the most pixels.

    Attributes:
        certificate: the proven side, or `None` for a model that `certify` refuses.
        examples: the changed inputs.
        classes, predictions: what the model predicts for them, and for the inputs.
        labels: the true class numbers, if they were given, with −1 where one is ignored.
    """

    certificate: Certificate | None
    epsilon: float
    examples: Any
    classes: np.ndarray
    predictions: np.ndarray
    labels: np.ndarray | None

    @property
    def attacked_accuracy(self) -> float:
        """The share of pixels that are right both before and after the change."""
        if self.labels is None:
            raise ValueError("Accuracy needs labels: pass them to `attack` with the inputs.")
        right = (self.classes == self.labels) & (self.predictions == self.labels)
        return float(right[self.labels != UNLABELLED].mean())

    def refuted(self) -> np.ndarray:
        """Marks the inputs on which the changed pixels cost more than their shared budget."""
        if self.certificate is None:
            return np.zeros(len(self.classes), bool)
        radii = np.where(self.classes != self.predictions, self.certificate.radii, 0)
        return tolerances.distances(radii, None) > self.epsilon


@dataclasses.dataclass(frozen=True)
class Search:
    """Projected gradient descent around a batch of inputs."""

    victim: Victim
    inputs: np.ndarray
    epsilon: float
    bounds: Bounds
    effort: float

    def outputs(self, targets: np.ndarray | None) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """For a regression: the least and the greatest value of each output, and the examples."""
        clean = np.asarray(self.victim.run(ops.convert_to_tensor(self.inputs))[0], np.float64)
        truth = clean if targets is None else np.where(np.isnan(targets), clean, targets)
        lowest, highest, examples, worst = clean, clean, self.inputs, np.zeros(len(clean))
        count = clean[0].size
        chosen = np.unique(np.linspace(0, count - 1, _MOST_OUTPUTS).astype(int))
        ones = [np.eye(1, count, place).reshape(1, *clean.shape[1:]) for place in chosen]
        together = [np.where(clean > truth, -1, 1)] * (count > 1)
        for weights in (*ones, *(-one for one in ones), *together):
            for points, values in self._descent(lambda y, w=weights: y * w.astype("f4")):  # type: ignore[misc]
                lowest, highest = np.fmin(lowest, values), np.fmax(highest, values)
                errors = np.abs(values - truth).reshape(len(truth), -1).sum(axis=1)
                examples, worst = where(errors > worst, points, examples), np.fmax(errors, worst)
        return lowest, highest, examples

    def pixels(self, predictions: np.ndarray, labels: np.ndarray | None) -> tuple[np.ndarray, ...]:
        """For a map of classes: the examples, and the model's predictions for them."""
        clean = np.asarray(self.victim.run(ops.convert_to_tensor(self.inputs))[0])
        own = (np.arange(clean.shape[-1]) == predictions[..., None]).astype(clean.dtype)
        right = predictions == (predictions if labels is None else labels)
        axes = tuple(range(1, predictions.ndim))
        typical = np.median(np.abs(scores.lead(own, clean)), axes, keepdims=True) + 1e-30
        examples, classes, most = self.inputs, predictions, np.zeros(len(clean))
        for softness in (0.5, 0.1):  # of the count of right pixels, as a share of a typical lead
            unit = (softness * typical).astype(clean.dtype)

            def count(z: Tensor, unit: np.ndarray = unit) -> Tensor:
                return ops.sigmoid(scores.lead(own, z) / unit) * right.astype(clean.dtype)

            for points, final in self._descent(count):
                turned = ((final.argmax(axis=-1) != predictions) & right).sum(axis=axes)
                better, most = turned > most, np.maximum(turned, most)
                examples = where(better, points, examples)
                classes = where(better, final.argmax(axis=-1).astype(np.int32), classes)
        return examples, classes

    def _descent(self, cost: Callable[[Tensor], Tensor]) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Lowers a cost of the logits. Yields each allowed point, and the model's own outputs."""
        x, norm, given = self.inputs, self.victim.norm, self.victim.tolerance
        tolerance, steps = self.victim.reach(x), math.ceil(_STEPS * self.effort)

        def size(change: np.ndarray, norm: str) -> np.ndarray:
            return tolerances.distances(change, None, norm).reshape(-1, *[1] * (x.ndim - 1))

        def with_cost(points: Tensor) -> tuple[Tensor, Tensor]:
            logits, final = self.victim.run(points)
            return cost(logits), final

        change, heading, points = np.zeros(x.shape), np.zeros(x.shape), x
        for step in range(steps + 1):
            gradient, final = backend.gradient_with(with_cost, ops.convert_to_tensor(points))
            yield points, np.asarray(final)
            descent = -np.nan_to_num(np.asarray(gradient, np.float64)) * tolerance
            heading = heading / 2 + descent / (size(descent, "l2") + 1e-300)
            change += (1 - step / (steps + 1)) ** 2 * (
                np.sign(heading) if norm == "linf" else heading
            )
            change = change.clip(-1, 1) if norm == "linf" else change / size(change, norm).clip(1)
            moved = (x + change * tolerance * self.epsilon * _INSIDE).astype(x.dtype)
            # Towards the input, so that rounding does not carry a point out of the ball.
            moved = np.where(moved == x, x, np.nextafter(moved, x))
            moved = moved if self.bounds is None else moved.clip(*self.bounds)
            inside = tolerances.distances(moved.astype(np.float64) - x, given, norm) <= self.epsilon
            points = where(inside, moved, points)
