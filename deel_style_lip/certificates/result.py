"""What `certify` returns for classes, labels and pixels."""

import dataclasses
import os
from typing import Any

import numpy as np

from deel_style_lip.certificates import curves
from deel_style_lip.certificates.bounds import LipschitzBound
from deel_style_lip.data import cells
from deel_style_lip.data.targets import UNLABELLED
from deel_style_lip.user_io import arguments
from deel_style_lip.user_io.formatting import downward


@dataclasses.dataclass(frozen=True, repr=False, eq=False)
class Certificate:
    """What is proven about each prediction.

    The arrays have the shape (inputs,) for classes, (inputs, labels) for labels, and
    (inputs, *sizes) for pixels.

    Attributes:
        radii: no change to its input whose `norm` is below a radius can change that prediction, be
            it right or wrong. They are in the units of the model's input, or count in `tolerance`.
        predictions: class numbers. For a label or a single output, 1 above its threshold, else 0.
        labels: the true class numbers, if they were given, with −1 where one is missing or ignored.
        bound: the Lipschitz bound of the logits.
        subject: what the radii hold for: the model, or its float32 export.
        norm: `"l2"`, `"l1"` or `"linf"`.
        task: `"classes"`, `"labels"` or `"pixels"`.
        tolerance: how far each entry of an input can move at radius 1, or `None`.
        names: those of the classes or of the labels, if they are known.
        confidences: the calibrated probability of each prediction, if the model records a
            temperature.
    """

    radii: np.ndarray
    predictions: np.ndarray
    labels: np.ndarray | None
    bound: LipschitzBound
    subject: str
    norm: str = "l2"
    task: str = "classes"
    tolerance: np.ndarray | None = None
    names: list[str] | None = None
    confidences: np.ndarray | None = None

    @property
    def accuracy(self) -> float:
        """The share of predictions that are right."""
        return self.share(self.right)

    @property
    def median_radius(self) -> float:
        """A radius that half of the predictions reach."""
        return lower_median(self.radii)

    @property
    def right(self) -> np.ndarray:
        """For each prediction, whether it is right."""
        return self.predictions == self._labels

    def certified_accuracy(self, epsilon: float, of: Any = None, *, shared: bool = True) -> float:
        """The share of predictions that stay right under any change of at most `epsilon`.

        Args:
            epsilon: the radius.
            of: a class or a label, by its name or number, to count that one alone.
            shared: whether the pixels of an image share one budget, since one change must reach
                them all. That certifies more than their separate radii do.
        """
        epsilon = arguments.positive_number("epsilon", epsilon, zero=True, infinite=True)
        return self.share(self.survival_radii(of, shared) > np.float64(epsilon), of)

    def survival_radii(self, of: Any = None, shared: bool = True) -> np.ndarray:
        """Within ε, at least as many predictions stay right as have a value above ε here.

        They are the radii of the right predictions, and −1 elsewhere. The pixels that change at
        once have Σ radius² ≤ ε², so for them it is the root of that sum, from the smallest radius
        up.
        """
        right = self.right & self.counted(of)
        radii = np.where(right, self.radii, -1)
        if self.task != "pixels" or not shared:
            return radii
        flat = radii.reshape(len(radii), -1)
        order = np.argsort(flat, axis=1)
        squares = np.take_along_axis(flat, order, axis=1).clip(0).astype(np.float64) ** 2
        totals = np.empty(flat.shape)
        np.put_along_axis(totals, order, np.sqrt(squares.cumsum(axis=1)) * (1 - 1e-9), axis=1)
        return np.where(right, totals.reshape(radii.shape), -1)

    def counted(self, of: Any = None) -> np.ndarray:
        """Marks the predictions that have a label; with `of`, only those of that class or label."""
        known = self._labels != UNLABELLED
        if of is None:
            return known
        if self.task != "labels":
            return self._labels == number_of(of, self.names)
        return known & (np.arange(known.shape[-1]) == number_of(of, self.names))

    def share(self, marked: np.ndarray, of: Any = None) -> float:
        """The share of the `counted` predictions that are marked."""
        counted = self.counted(of)
        if not counted.any():
            raise ValueError(f"No prediction has a label{'' if of is None else f' of {of!r}'}.")
        return float(marked[counted].mean())

    def plot(self, path: str | os.PathLike[str] | None = None, *, ax: Any = None) -> Any:
        """Draws certified accuracy against radius, and returns the Matplotlib figure.

        Without labels it draws the share of predictions that are certified.

        Args:
            path: a file to save the figure to, in the format of its extension.
            ax: the axes to draw on, instead of a new figure.
        """
        return self.plot_beside({}, path, ax)

    def plot_beside(self, others: dict[str, np.ndarray], path: Any, ax: Any) -> Any:
        """`plot`, with a curve for each further array of radii."""
        radii, kind = {"Certified": self.radii, **others}, "predictions"
        if self.labels is not None:
            radii = {name: np.where(self.right, values, -1) for name, values in radii.items()}
            radii["Certified"], kind = self.survival_radii(), "accuracy"
            radii = {name: values[self.counted()] for name, values in radii.items()}
        return curves.plot(radii, kind, curves.axis_title(self.norm, self.tolerance), path, ax)

    def __repr__(self) -> str:
        has_labels = self.labels is not None and self.counted().any()
        accuracy = f", accuracy {self.accuracy:.2%}" if has_labels else ""
        return (
            f"<Certificate for {self.subject}: {self.radii.size} predictions{accuracy}, "
            f"median radius {downward(self.median_radius)}"
            f"{'' if self.tolerance is None else ' tolerances'}>"
        )

    @property
    def _labels(self) -> np.ndarray:
        if self.labels is None:
            raise ValueError("Accuracy needs labels: pass them to `certify` with the inputs.")
        return self.labels


def lower_median(values: np.ndarray) -> float:
    """Of two in the middle it is the lesser, since their mean may be no sample's."""
    return float(np.quantile(values, 0.5, method="lower"))


def number_of(which: Any, names: list[str] | None) -> int:
    """The number of a class or an output. Text is a name if it can be, and otherwise a number."""
    if isinstance(which, int | np.integer) and which >= 0:
        return int(which)
    known, name = [cells.name_of(name) for name in names or []], cells.name_of(which)
    if name in known:
        return known.index(name)
    if name.isdecimal() and not any(other.lstrip("-").isdecimal() for other in known):
        return int(name)
    raise ValueError(
        f"The model has no class or output {which!r}. It has {names or 'only numbers'}."
    )
