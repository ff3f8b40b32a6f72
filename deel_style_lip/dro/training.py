"""Training a model for its worst case."""

import math
from typing import Any

import keras
import numpy as np
from keras import ops

from deel_style_lip import backend
from deel_style_lip.backend import Tensor, replicas
from deel_style_lip.core.layer import serializable
from deel_style_lip.dro.penalty import FORMS, Penalty
from deel_style_lip.dro.terms import Terms
from deel_style_lip.program import lowering, walk
from deel_style_lip.training import containers
from deel_style_lip.user_io import arguments


@serializable
class RobustModel(containers.Model):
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
        inputs = keras.tree.map_structure(
            lambda x: keras.Input(batch_shape=x.shape, dtype=x.dtype, name=x.name),
            walk.declared_inputs(model),
        )
        saved = (
            model.metadata if isinstance(model, containers.Model | containers.Sequential) else {}
        )
        super().__init__(inputs, model(inputs), name=name, metadata=saved)
        self.rho = arguments.positive_number("rho", rho, zero=True)
        self.kappa = arguments.positive_number("kappa", kappa, infinite=True)
        self.penalty = arguments.one_of("penalty", penalty, FORMS)
        self.iterations = arguments.positive_integer("iterations", iterations)
        self._label_metric = None if label_metric is None else np.array(label_metric, np.float64)
        self._vectors = [
            self.add_weight(
                shape=start.shape,
                initializer=keras.initializers.Constant(ops.convert_to_numpy(start)),
                dtype=backend.dtype_of(start),
                trainable=False,
                autocast=False,
                aggregation="only_first_replica",
            )
            for start in Penalty(lowering.lower(model), self.penalty).first_vectors()
        ]
        self._slope_tracker = keras.metrics.Mean(name="slope")

    @property
    def model(self) -> keras.Layer:
        """The model inside, to save, certify or export."""
        return self.layers[-1]

    def make_train_function(self, force: bool = False) -> None:
        self._refresh()
        super().make_train_function(force)

    def make_test_function(self, force: bool = False) -> None:
        self._refresh()
        super().make_test_function(force)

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
            for variable, vector in zip(self._vectors, vectors, strict=True):
                variable.assign(ops.cast(vector, variable.dtype))
        self._slope_tracker.update_state(slope)
        extra = self._terms.worst_shift(slope, self.rho, y, y_pred, sample_weight)
        return loss + ops.cast(extra, loss.dtype) / replicas.count()

    def get_config(self) -> dict[str, Any]:
        return {
            "model": keras.saving.serialize_keras_object(self.model),
            "rho": self.rho,
            "kappa": self.kappa,
            "penalty": self.penalty,
            "label_metric": None if self._label_metric is None else self._label_metric.tolist(),
            "iterations": self.iterations,
            "name": self.name,
        }

    @classmethod
    def from_config(cls, config: dict[str, Any], custom_objects: Any = None) -> "RobustModel":
        model = keras.saving.deserialize_keras_object(config["model"], custom_objects)
        return cls(**{**config, "model": model})

    def _compile(self, given: dict[str, Any]) -> None:
        if given.get("loss_weights") is not None:
            raise ValueError("A RobustModel takes no `loss_weights`: its penalty is for one loss.")
        self._terms = self._terms_for(given.get("loss"))
        super()._compile(given)

    def _refresh(self) -> None:
        """Reads again the constants that training does not change."""
        if self.compiled:
            self._terms = self._terms_for(self.loss)

    def _terms_for(self, loss: Any) -> Terms:
        return Terms(self.model, loss, self.penalty, self.kappa, self._label_metric)
