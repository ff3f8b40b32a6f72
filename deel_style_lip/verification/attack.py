"""Projected gradient descent on one class's lead over a rival, for many such pairs at once."""

import math
from typing import Any, NamedTuple

import numpy as np
from keras import ops

from deel_style_lip import backend
from deel_style_lip.backend import Tensor
from deel_style_lip.certificates.radii import RadiusFunction
from deel_style_lip.data import tolerances
from deel_style_lip.linalg import norms
from deel_style_lip.program import inference

_ENTRIES_PER_BATCH = 2**22
_CLEAR = 2.0**-13  # a rival must lead by this share of the logits' size, which rounding cannot undo
_INSIDE = 1 - 2.0**-16  # of the radius, so that a rounded point seldom leaves the ball


class Found(NamedTuple):
    """For each pair, the best point, the lead there, and whether the rival has clearly won."""

    points: np.ndarray
    leads: np.ndarray
    won: np.ndarray


class Attack:
    """The compiled steps for one model, norm and range of values."""

    def __init__(
        self, function: RadiusFunction, norm: str, limits: tuple[float, float], steps: int
    ) -> None:
        self._function, self._norm, self._steps = function, norm, steps
        given = 1 if function.tolerance is None else function.tolerance
        self._tolerance = np.asarray(given, function.dtype)
        largest = float(np.finfo(function.dtype).max)
        ends = np.clip(limits, -largest, largest)
        rounded = ends.astype(function.dtype)  # and then inwards, so that each example is allowed
        self._limits = np.where(
            (rounded - ends) * [1, -1] < 0, np.nextafter(rounded, rounded[::-1]), rounded
        )
        self._step = backend.jitted(self._stepped, xla=False, any_size=True)

    def __call__(
        self, x: np.ndarray, classes: np.ndarray, radii: np.ndarray, nearest: bool = False
    ) -> Found:
        """Finds the lowest lead within each radius, or the `nearest` point where the rival wins.

        Args:
            x: the input of each pair.
            classes: a row for each pair, with the places of the prediction and the rival among
                all the scores.
            radii: one for each pair. For the nearest point, they are where the search starts.
        """
        entries = inference.entries_per_sample(self._function.program, x.shape[1:])
        size = max(1, _ENTRIES_PER_BATCH // entries)
        cuts = [slice(start, start + size) for start in range(0, len(x), size)]
        parts = [self._run(x[cut], classes[cut], radii[cut], nearest) for cut in cuts]
        return Found(*map(np.concatenate, zip(*parts, strict=True)))

    def distances(self, x: np.ndarray, points: np.ndarray) -> np.ndarray:
        moves = points.astype(np.float64) - x
        return tolerances.distances(moves, self._function.tolerance, self._norm)

    def typical_size(self, x: np.ndarray) -> float:
        """That of the largest entry that can move, in the units of a radius."""
        sizes = np.abs(x) / np.where(self._tolerance, self._tolerance, math.inf)
        return float(sizes.max()) or 1.0

    def _run(self, x: np.ndarray, classes: np.ndarray, radii: np.ndarray, nearest: bool) -> Found:
        signs = np.zeros((len(x), self._score_count(x)), x.dtype)
        np.put_along_axis(signs, classes, [1, -1], axis=1)
        reach = (radii * _INSIDE).astype(x.dtype).reshape(-1, *[1] * (x.ndim - 1))
        fixed = [ops.convert_to_tensor(v) for v in (x, signs)]
        state = [ops.convert_to_tensor(v) for v in (x, np.zeros_like(x), reach)]
        best, score = (
            Found(x.copy(), np.full(len(x), math.inf), np.zeros(len(x), bool)),
            np.full(len(x), math.inf),
        )
        for step in range(self._steps):
            points = np.asarray(state[0])
            settings = np.array([1.02 - step / self._steps, nearest], x.dtype)
            *state, leads, won = self._step(*fixed, *state, ops.convert_to_tensor(settings))
            leads, won, distances = np.asarray(leads), np.asarray(won), self.distances(x, points)
            now = (
                np.where(won, distances, math.inf)
                if nearest
                else np.where(distances <= radii, leads, math.inf)
            )
            better = now < score
            for kept, new in zip((*best, score), (points, leads, won, now), strict=True):
                kept[better] = new[better]
        return best

    def _score_count(self, x: np.ndarray) -> int:
        shape: Any = self._function.decision.shape
        if None in shape[1:]:
            shape = self._function.logits(ops.convert_to_tensor(x[:1])).shape
        return math.prod(shape[1:]) * (1 + self._function.decision.by_entry)

    def _stepped(
        self,
        x: Tensor,
        signs: Tensor,
        point: Tensor,
        heading: Tensor,
        reach: Tensor,
        settings: Tensor,
    ) -> tuple[Tensor, ...]:
        """Returns the next point, heading and radius, and the result at this point."""
        axes, (low, high), function = tuple(range(1, len(x.shape))), self._limits, self._function

        def lead(inputs: Tensor) -> tuple[Tensor, Tensor]:
            scores = function.decision.scores(function.logits(inputs))
            logits = ops.reshape(scores, ops.shape(signs)) / function.logit_scale
            return ops.sum(signs * logits, axis=1), logits

        def length(v: Tensor) -> Tensor:
            return norms.nonzero(ops.sqrt(ops.sum(v * v, axis=axes, keepdims=True)))

        try:
            gradient, logits = backend.gradient_with(lead, point)
        except (LookupError, TypeError):  # TensorFlow lacks that of some kinds of resizing
            gradient, logits = ops.zeros_like(point), lead(point)[1]
        gradient *= inference.movable(function.program, function.inputs, x)
        leads = ops.sum(signs * logits, axis=1)
        sizes = ops.max(ops.abs(logits), axis=1) + ops.sum(ops.abs(gradient * point), axes) / 16
        needed = _CLEAR * sizes + 2 * float(np.max(function.tie)) + 1e-30
        gradient, unit = gradient * self._tolerance, np.where(self._tolerance, self._tolerance, 1)
        peak = norms.peak(gradient, axes)
        descent = -gradient / peak
        free = ops.cast(((point > low) | (descent > 0)) & ((point < high) | (descent < 0)), x.dtype)
        steepness = (
            ops.sum(ops.abs(descent) * free, axes, keepdims=True)
            if self._norm == "linf"
            else length(descent * free)
        )
        # For the nearest point, the radius follows Newton's method towards the boundary.
        missing = ops.reshape(leads + 2 * needed, (-1, *[1] * len(axes))) / (
            peak * norms.nonzero(steepness)
        )
        change = (point - x) / unit / reach
        reach += settings[1] * ops.clip(missing, -reach / 2, 4 * reach)
        heading = heading / 2 + descent / length(descent * free)
        if self._norm == "linf":
            change = ops.clip(change + settings[0] ** 2 * ops.sign(heading), -1, 1)
        else:
            change += settings[0] ** 2 * heading
            for _ in range(3):  # what the range cuts off is spent on the other entries
                inside = ops.clip(change, (low - x) / unit / reach, (high - x) / unit / reach)
                change /= ops.maximum(length(inside), 0.5) ** ops.cast(length(inside) > 1, x.dtype)
            change = inside / ops.maximum(length(inside), 1)
        point = ops.clip(x + reach * change * self._tolerance, low, high)
        return point, heading, reach, leads, leads < -needed
