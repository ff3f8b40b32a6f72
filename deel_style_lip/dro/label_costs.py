"""What it costs to change a label: κ times a distance between labels."""

import math
from typing import Any

import numpy as np

from deel_style_lip.user_io import arguments

SOFT_LABELS = "Soft labels need a plain cross-entropy and an infinite `kappa`."


class LabelCosts:
    """Checks `kappa` and `label_metric` for this many classes, or for a regression if `None`.

    Attributes:
        metric: the distance from each class to each, or `None` if all differ by 1.
    """

    def __init__(self, kappa: Any, label_metric: Any, classes: int | None) -> None:
        self.kappa = arguments.positive_number("kappa", kappa, infinite=True)
        self.classes = classes or 0
        self.metric = None if label_metric is None else _checked(label_metric, classes)

    @property
    def fixed(self) -> bool:
        """Whether no label can change."""
        return math.isinf(self.kappa)

    def of(self, labels: np.ndarray) -> np.ndarray:
        """For each of these labels, the cost of changing it to each class."""
        if self.metric is not None:
            return self.kappa * self.metric[labels]
        return np.where(labels[:, None] == np.arange(self.classes), 0.0, self.kappa)

    def cheapest(self, labels: np.ndarray) -> np.ndarray | float:
        """For each of these labels, the cost of changing it at all."""
        if self.metric is None:
            return self.kappa
        return self.kappa * np.where(self.metric > 0, self.metric, math.inf).min(axis=1)[labels]


def _checked(label_metric: Any, classes: int | None) -> np.ndarray:
    if classes is None:
        raise ValueError(
            "A regression takes no `label_metric`: two targets differ by their absolute error."
        )
    metric = np.array(label_metric, dtype=np.float64)
    if metric.shape != (classes, classes):
        raise ValueError(
            f"`label_metric` must hold the distance between each two of the {classes} classes, "
            f"but has shape {metric.shape}."
        )
    if not np.where(np.eye(classes, dtype=bool), metric == 0, metric > 0).all():
        raise ValueError("`label_metric` must be 0 on its diagonal, and above 0 elsewhere.")
    return metric
