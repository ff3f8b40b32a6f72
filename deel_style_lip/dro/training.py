"""Training a model for its worst case."""

import math
from typing import Any

import keras
import numpy as np
from keras import ops

from deel_style_lip.backend import Tensor, replicas
from deel_style_lip.core.layer import serializable
from deel_style_lip.dro.penalty import FORMS
from deel_style_lip.dro.terms import Terms
from deel_style_lip.dro.wrapper import PenalizedModel
from deel_style_lip.user_io import arguments


@serializable
class RobustModel(PenalizedModel):
    """Wraps a model so that `fit` minimises its `robust_risk`. The two share their weights.

    Compile it with a cross-entropy, a hinge or the mean absolute error. To that loss it adds
    `rho`·Λ, with Λ estimated by power iteration, and, if `kappa` is finite, what the worst changes
    of labels in the batch would add. The logs show Λ as `slope`.

    Args:
        model: any that `lipschitz_bound` accepts, such as an ordinary `keras.Sequential`.
        rho, kappa, label_metric: as for `robust_risk`.
        penalty: `"pairwise"` takes the body's norms times the largest distance between two class
            vectors (Eq. 7). `"product"` takes the loss's constant times all l norms, and `"sum"`
            that constant times the mean of their l-th powers (the two sides of Eq. 8).
        iterations: the steps of power iteration in each training step, from the last one's vectors.
        name: the wrapper's name.

    >>> model = keras.Sequential([keras.Input((2,)), keras.layers.Dense(2, activation="softmax")])
    >>> robust = RobustModel(model, rho=0.1)
    >>> robust.compile("adam", "sparse_categorical_crossentropy")
    >>> sorted(robust.fit(np.eye(2), np.arange(2), verbose=0).history)
    ['loss', 'slope']
    """

    def __init__(
        self,
        model: keras.Layer,
        rho: float,
        kappa: float = math.inf,
        *,
        penalty: str = "pairwise",
        label_metric: Any = None,
        iterations: int = 5,
        name: str | None = None,
    ) -> None:
        super().__init__(model, arguments.one_of("penalty", penalty, FORMS), iterations, name)
        self.rho = arguments.positive_number("rho", rho, zero=True)
        self.kappa = arguments.positive_number("kappa", kappa, infinite=True)
        self.penalty = penalty.lower()
        self._label_metric = None if label_metric is None else np.array(label_metric, np.float64)
        self._slope_tracker = keras.metrics.Mean(name="slope")

    def compute_loss(
        self,
        x: Any = None,
        y: Any = None,
        y_pred: Any = None,
        sample_weight: Any = None,
        training: bool = True,
    ) -> Tensor:
        loss = super().compute_loss(x, y, y_pred, sample_weight, training)
        slope, vectors = self._terms.slope(list(self._vectors), self.iterations)
        if training:
            self._keep(vectors)
        self._slope_tracker.update_state(slope)
        extra = self._terms.worst_shift(slope, self.rho, y, y_pred, sample_weight)
        return loss + ops.cast(extra, loss.dtype) / replicas.count()

    def get_config(self) -> dict[str, Any]:
        return {
            **super().get_config(),
            "rho": self.rho,
            "kappa": self.kappa,
            "penalty": self.penalty,
            "label_metric": None if self._label_metric is None else self._label_metric.tolist(),
        }

    def _terms_for(self, loss: Any) -> Terms:
        return Terms(self.model, loss, self.penalty, self.kappa, self._label_metric)
