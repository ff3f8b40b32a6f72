"""What `certify` returns for a regression."""

import dataclasses
import os
from typing import Any

import numpy as np

from deel_style_lip.certificates import curves
from deel_style_lip.certificates.bounds import LipschitzBound
from deel_style_lip.certificates.result import number_of
from deel_style_lip.user_io import arguments
from deel_style_lip.user_io.formatting import upward

Interval = tuple[np.ndarray, np.ndarray]


@dataclasses.dataclass(frozen=True, repr=False, eq=False)
class RegressionCertificate:
    """For each output of each input, an interval that it cannot leave.

    Attributes:
        predictions: the model's outputs.
        slopes: how far each can move, for each unit that its input moves in the `norm`.
        errors: the allowance for rounding, which widens each interval on both sides.
        limits: for each input, the distance at which something could overflow.
        targets: the true values, if they were given, with NaN where one is missing.
        names: those of the outputs, if they are known.
        bound, subject, norm, tolerance: as in a `Certificate`.
    """

    predictions: np.ndarray
    slopes: np.ndarray
    errors: np.ndarray
    limits: np.ndarray
    targets: np.ndarray | None
    bound: LipschitzBound
    subject: str
    norm: str = "l2"
    tolerance: np.ndarray | None = None
    names: list[str] | None = None

    task = "regression"

    def interval(self, epsilon: float) -> Interval:
        """The least and the greatest that each output can be, if inputs move by up to `epsilon`."""
        epsilon = arguments.positive_number("epsilon", epsilon, zero=True)
        half = self.errors + epsilon * self.slopes.astype(np.float64)
        limits = self.limits.reshape(-1, *[1] * (half.ndim - 1))
        holds = (limits > np.float64(epsilon)) & np.isfinite(half) & np.isfinite(self.predictions)
        with np.errstate(invalid="ignore"):
            lower, upper = self.predictions - half, self.predictions + half
        return np.where(holds, lower, -np.inf), np.where(holds, upper, np.inf)

    def worst_errors(self, epsilon: float) -> np.ndarray:
        """For each output, how far from its target it can be within `epsilon`."""
        return self.farthest(self.interval(epsilon))

    @property
    def mean_error(self) -> float:
        """The mean absolute error of the predictions."""
        return self.mean_of(self.farthest((self.predictions, self.predictions)))

    def certified_error(self, epsilon: float, of: Any = None) -> float:
        """The most that the mean absolute error can be, if each input moves by at most `epsilon`.

        `of` is the name or the number of an output, to count that one alone.
        """
        return self.mean_of(self.worst_errors(epsilon), of)

    @property
    def r2(self) -> float:
        """The coefficient of determination, averaged over the outputs along the last axis."""
        return self._r2(self.farthest((self.predictions, self.predictions)))

    def certified_r2(self, epsilon: float) -> float:
        """The least that `r2` can be, if each input moves by at most `epsilon`."""
        return self._r2(self.worst_errors(epsilon))

    def farthest(self, interval: Interval) -> np.ndarray:
        """The distance from each target to the farther end of its interval."""
        return np.maximum(*(np.abs(end - self._targets) for end in interval))

    def mean_of(self, errors: np.ndarray, of: Any = None) -> float:
        """The mean over the outputs that have a target; with `of`, over that output alone."""
        counted = ~np.isnan(self._targets)
        if of is not None:
            counted &= np.arange(counted.shape[-1]) == number_of(of, self.names)
        if not counted.any():
            raise ValueError(f"No prediction has a target{'' if of is None else f' of {of!r}'}.")
        return float(errors[counted].mean())

    def plot(self, path: str | os.PathLike[str] | None = None, *, ax: Any = None) -> Any:
        """Draws the certified error against the radius. The arguments are a `Certificate`'s."""
        grid = np.linspace(0, self.typical_radius * 3, 50)
        errors = [self.certified_error(epsilon) for epsilon in grid]
        with curves.drawing(path, ax) as axes:
            axes.plot(grid, errors)
            title = curves.axis_title(self.norm, self.tolerance)
            axes.set(
                xlabel=title, ylabel="Certified mean absolute error", xmargin=0, ylim=(0, None)
            )
        return axes.figure

    @property
    def typical_radius(self) -> float:
        """One tolerance or, without any, about the radius at which the mean error doubles."""
        if self.tolerance is not None:
            return 1.0
        radius = self.mean_error / float(np.median(self.slopes))
        return float(f"{radius:.1g}") if 0 < radius < np.inf else 1.0

    def __repr__(self) -> str:
        has_targets = self.targets is not None and not np.isnan(self.targets).all()
        error = f", mean error {upward(self.mean_error, 4)}" if has_targets else ""
        return (
            f"<Regression certificate for {self.subject}: {len(self.predictions)} inputs{error}, "
            f"outputs move by at most {upward(self.slopes.max(), 4)} for each "
            f"{'unit' if self.tolerance is None else 'tolerance'}>"
        )

    def _r2(self, errors: np.ndarray) -> float:
        targets = self._targets.reshape(-1, errors.shape[-1])
        squares = np.where(np.isnan(targets), 0, errors.reshape(targets.shape) ** 2).sum(axis=0)
        spread = np.nansum((targets - np.nanmean(targets, axis=0)) ** 2, axis=0)
        return (
            float(np.mean(1 - squares[spread > 0] / spread[spread > 0])) if spread.any() else np.nan
        )

    @property
    def _targets(self) -> np.ndarray:
        if self.targets is None:
            raise ValueError("An error needs targets: pass them to `certify` with the inputs.")
        return self.targets
