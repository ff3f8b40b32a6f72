"""The labelled samples that a recipe trains on, from arrays or from a dataset."""

import dataclasses
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from deel_style_lip.certificates.classifier import MOST_CLASSES
from deel_style_lip.data import batches, labels, split
from deel_style_lip.data.rows import Rows, Spool
from deel_style_lip.user_io import arguments


@dataclasses.dataclass(frozen=True, eq=False)
class Examples:
    """Inputs, their class numbers, the number of classes, and a dataset's sample weights."""

    x: Rows
    y: np.ndarray
    classes: int
    weights: np.ndarray | None = None

    @classmethod
    def of(
        cls, x: Any, y: Any, classes: int | None, folder: str | os.PathLike[str] | None
    ) -> "Examples":
        """An array stays where it is. A dataset is copied, into `folder` if it is large."""
        weights = None
        if isinstance(x, list | tuple) or hasattr(x, "__array__"):
            x = Rows.of(np.atleast_1d(batches.real(np.asarray(x))))
        elif not isinstance(x, Rows):
            x, y, weights = _spooled(x, y, folder)
        y = np.asarray(y)
        if len(x.shape) < 2 or 0 in x.shape or y.shape[:1] != x.shape[:1]:
            raise ValueError(
                "A recipe takes an array of samples and one label for each, but received the "
                f"shapes {x.shape} and {y.shape}."
            )
        if classes is None:
            numbered = y.size == len(y) and y.dtype.kind in "iuf" and np.isfinite(y).all()
            if numbered:
                labels.as_classes(y, "`y`")
            classes = max(2, int(y.max()) + 1) if numbered else max(2, y.size // len(y))
        check_class_count(classes)
        y = labels.class_numbers(y, 1 if classes == 2 and y.size == len(y) else classes)
        return cls(x, y, classes, weights)

    def check_classes(self, stated: bool) -> None:
        """Raises if there is nothing to tell apart or, unless `stated`, a quantity to predict."""
        values, counts = np.unique(self.y, return_counts=True)
        if len(values) < 2:
            raise ValueError(f"Training needs two classes or more, but all labels are {values[0]}.")
        if not stated:
            labels.check_not_a_quantity(values, counts, "pass their number as `classes`")

    def hold_out(self, share: float, seed: int = 0) -> tuple["Examples", "Examples"]:
        """Returns the rest, and `share` of each class."""
        held = split.held_out(self.y, share, seed)
        return self._subset(~held), self._subset(held)

    def balanced_weights(self) -> np.ndarray | None:
        """A class weighs the root of its size: rare ones are heard, and common ones still lead."""
        counts = np.bincount(self.y)[self.y]
        if counts.max() < 2 * counts.min():
            return self.weights
        return counts**-0.5 / np.mean(counts**-0.5) * (1 if self.weights is None else self.weights)

    def _subset(self, chosen: np.ndarray) -> "Examples":
        weights = None if self.weights is None else self.weights[chosen]
        return Examples(self.x.subset(chosen), self.y[chosen], self.classes, weights)


def check_class_count(classes: int) -> None:
    if arguments.positive_integer("classes", classes, least=2) > MOST_CLASSES:
        raise ValueError(f"At most {MOST_CLASSES} classes can be certified, not {classes}.")


def _spooled(
    dataset: Any, y: Any, folder: str | os.PathLike[str] | None
) -> tuple[Rows, np.ndarray, np.ndarray | None]:
    found, weights = [], []

    def inputs() -> Iterator[np.ndarray]:
        for x, truth, weight in batches.sources(dataset, y):
            if truth is None:
                raise ValueError("A recipe needs labels: pass a dataset of (x, y) batches.")
            if len(x):
                found.append(truth)
                weights.extend([] if weight is None else [np.ravel(weight)])
                yield batches.real(x)
        if not found:
            raise ValueError("The data is empty: it holds no sample.")

    if folder is not None:
        Path(folder).mkdir(parents=True, exist_ok=True)
    rows = Rows.of(Spool(inputs(), folder))
    return rows, np.concatenate(found), np.concatenate(weights) if weights else None
