"""The labelled samples that a recipe trains on, from arrays or from a dataset."""

import dataclasses
import math
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from deel_style_lip.certificates.classifier import MOST_CLASSES
from deel_style_lip.data import batches, labels, split, targets
from deel_style_lip.data.rows import Rows, Spool, chunks
from deel_style_lip.data.schema import Schema
from deel_style_lip.data.sequences import Padding
from deel_style_lip.models import families
from deel_style_lip.user_io import arguments


@dataclasses.dataclass(frozen=True, eq=False)
class Examples:
    """Inputs and what is to be predicted of them.

    Attributes:
        y: class numbers, with −1 for an ignored pixel; a 0 or a 1 for each label; or quantities.
        classes: the number of classes, or of labels, or of a regression's outputs.
        weights: a dataset's sample weights.
        table, names: for a table, its schema and the names of its classes or targets.
        ignore_class: the user's label for an ignored pixel.
        padding: what was put before the shorter sequences.
    """

    x: Rows
    y: np.ndarray
    classes: int
    weights: np.ndarray | None = None
    task: str = "classes"
    table: Schema | None = None
    names: list[str] | None = None
    ignore_class: int | None = None
    padding: Padding | None = None

    @classmethod
    def of(
        cls,
        x: Any,
        y: Any,
        classes: int | None,
        folder: str | os.PathLike[str] | None,
        task: str = "classes",
        ignore_class: int | None = None,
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
        if ignore_class is not None and task != "pixels":
            raise ValueError("In a recipe, `ignore_class` is for pixels. Leave out other samples.")
        if task == "classes":
            y, classes = _class_numbers(y, classes)
        elif task == "pixels":
            y, classes = _pixel_classes(y, x.shape, classes, ignore_class)
        else:
            y = _outputs(y, task)
            classes = y[0].size
        return cls(x, y, classes, weights, task, ignore_class=ignore_class)

    def like(self, x: Any, y: Any, folder: str | os.PathLike[str] | None) -> "Examples":
        """Further samples for the same task."""
        x = self.padding.padded(x) if self.padding and self.padding.is_needed(x) else x
        other = Examples.of(x, y, self.classes, folder, self.task, self.ignore_class)
        if other.y.shape[1:] != self.y.shape[1:]:
            raise ValueError(f"The targets have the shapes {self.y.shape} and {other.y.shape}.")
        return dataclasses.replace(self, x=other.x, y=other.y, weights=other.weights)

    @property
    def given_labels(self) -> np.ndarray:
        """`y` as `certify` reads it for the trained model."""
        if self.table and self.names and self.task == "classes":
            return np.array(self.names)[self.y]
        if self.ignore_class is not None:
            return np.where(self.y == targets.UNLABELLED, self.ignore_class, self.y)
        return self.y

    def check_classes(self, stated: bool) -> None:
        """Raises if there is nothing to tell apart or, unless `stated`, a quantity to predict."""
        if self.task not in ("classes", "pixels"):
            return
        values, counts = np.unique(self.y[self.y != targets.UNLABELLED], return_counts=True)
        if len(values) < 2:
            found = f"all labels are {values[0]}" if len(values) else "all are ignored"
            raise ValueError(f"Training needs two classes or more, but {found}.")
        if not stated:
            labels.check_not_a_quantity(values, counts, "pass their number as `classes`")

    def hold_out(self, share: float, seed: int = 0) -> tuple["Examples", "Examples"]:
        """Returns the rest, and `share` of each class; or of all, for the other tasks."""
        groups = self.y if self.task == "classes" else np.zeros(len(self.y), int)
        held = split.held_out(groups, share, seed)
        return self.subset(~held), self.subset(held)

    def balanced_weights(self) -> np.ndarray | None:
        """A class weighs the root of its size: rare ones are heard, and common ones still lead."""
        if self.task != "classes":
            return self.weights
        counts = np.bincount(self.y)[self.y]
        if counts.max() < 2 * counts.min():
            return self.weights
        return counts**-0.5 / np.mean(counts**-0.5) * (1 if self.weights is None else self.weights)

    def subset(self, chosen: Any) -> "Examples":
        weights = None if self.weights is None else self.weights[chosen]
        return dataclasses.replace(self, x=self.x.subset(chosen), y=self.y[chosen], weights=weights)


def check_class_count(classes: int) -> None:
    if arguments.positive_integer("classes", classes, least=2) > MOST_CLASSES:
        raise ValueError(f"At most {MOST_CLASSES} classes can be certified, not {classes}.")


def _class_numbers(y: np.ndarray, classes: int | None) -> tuple[np.ndarray, int]:
    numbered = y.size == len(y) and y.dtype.kind in "iuf" and np.isfinite(y).all()
    if y.size != len(y) and (
        y.ndim > 2 or (y.dtype.kind in "biuf" and ((y > 0.5).sum(1) > 1).any())
    ):
        raise ValueError(
            f"Labels of shape {y.shape} do not mark one class for each sample. Pass `task=`: "
            '"labels" for several, "pixels" for maps, or "regression".'
        )
    if classes is None:
        if numbered:
            labels.as_classes(y, "`y`")
        classes = max(2, int(y.max()) + 1) if numbered else max(2, y.size // len(y))
    check_class_count(classes)
    return labels.class_numbers(y, 1 if classes == 2 and y.size == len(y) else classes), classes


def _pixel_classes(
    y: np.ndarray, shape: tuple[int, ...], classes: int | None, ignored: int | None
) -> tuple[np.ndarray, int]:
    sizes = (len(y), *families.as_map(shape[1:])[0][:-1])
    if classes is None and y.size != math.prod(sizes):
        classes = y.shape[-1]  # one-hot
    elif classes is None:
        values = labels.as_classes(np.unique(y), "`y`")
        classes = max(2, int(values[values != ignored].max(initial=0)) + 1)
        if classes > 2 * len(values) + 20:
            raise ValueError(
                f"The pixels have the labels {values[:20].tolist()}. Number the classes from "
                "0, and name a label for unmarked pixels as `ignore_class` (--ignore-class in the "
                "command)."
            )
    check_class_count(classes)
    parts = (targets.classes(part, (len(part), *sizes[1:]), classes, ignored) for part in chunks(y))
    return np.concatenate([part.astype(np.int16) for part in parts]), classes


def _outputs(y: np.ndarray, task: str) -> np.ndarray:
    """Those of labels or of a regression."""
    shape = y.shape if y.ndim > 1 else (len(y), 1)
    if task == "labels" and len(shape) > 2:
        raise ValueError(f"Labels need the shape (samples, labels), but have {shape}.")
    y = targets.quantities(y, shape) if task == "regression" else targets.yes_or_no(y, shape, None)
    missing = np.isnan(y) if task == "regression" else y == targets.UNLABELLED
    if missing.any():
        raise ValueError(
            f"The target of sample {np.argwhere(missing)[0, 0]} is missing. Leave it out."
        )
    return y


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
