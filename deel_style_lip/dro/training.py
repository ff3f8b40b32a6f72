"""Training a model for its worst case."""

import functools
import math
from typing import Any

import keras
import numpy as np
from keras import ops

from deel_style_lip import (
    arguments,
    backend,
    classifier,
    containers,
    graph,
    labels,
    replicas,
    scores,
)
from deel_style_lip.backend import Tensor
from deel_style_lip.contract import serializable
from deel_style_lip.dro import objectives
from deel_style_lip.dro.label_costs import LabelCosts
from deel_style_lip.dro.penalty import FORMS, Penalty
from deel_style_lip.stock_rules import activations

_BISECTIONS = 16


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
            graph.declared_inputs(model),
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
            for start in Penalty(graph.trace(model), self.penalty).first_vectors()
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
        self._terms = _Terms(self, given.get("loss"))
        super()._compile(given)

    def _refresh(self) -> None:
        if self.compiled:
            self._terms.penalty.refresh()


class _Terms:
    """What a `RobustModel` adds to the loss that it is compiled with."""

    def __init__(self, owner: RobustModel, loss: Any) -> None:
        model, whole = owner.model, graph.trace(owner.model)
        if len(keras.tree.flatten(whole.outputs)) > 1:
            raise ValueError(f"A RobustModel trains one output, but {model.name!r} has more.")
        self.objective = objectives.objective_of(loss)
        traced, self.outputs = objectives.scored_graph(self.objective, whole, model.name)
        self.squashed = traced is not whole
        classes = None
        if isinstance(self.objective, objectives.Margin):
            classes = max(self.outputs, 2)
            self._check_pairing(loss, whole, model.name)
        self.costs = LabelCosts(owner.kappa, owner._label_metric, classes)
        self.penalty = Penalty(traced, owner.penalty)
        self.slope = functools.partial(self.penalty, self.objective, self.outputs)

    def worst_shift(self, slope: Tensor, rho: float, y: Any, y_pred: Any, weights: Any) -> Tensor:
        """The most that a mean cost of `rho` can add to the batch's mean loss."""
        if isinstance(self.objective, objectives.AbsoluteError):
            return rho * ops.maximum(slope, 1 / self.costs.kappa)
        if self.costs.fixed:
            return rho * slope
        logits = backend.widened(y_pred)
        if self.squashed:
            least = float(np.finfo(backend.dtype_of(logits)).tiny)
            odds = logits if self.outputs > 1 else ops.concatenate([1 - logits, logits], axis=1)
            logits = ops.log(ops.maximum(odds, least))
        mask, _ = labels.decode(y, self.outputs, exclusive=True)
        truth = ops.cast(mask, logits.dtype)
        truth = truth if self.outputs > 1 else ops.concatenate([1 - truth, truth], axis=1)
        table = self.objective.table(logits)
        gains = table - scores.own(truth, table)[:, None]
        distances = 1 - truth
        if self.costs.metric is not None:
            metric = ops.cast(np.minimum(self.costs.metric, 1e20), logits.dtype)
            distances = ops.take(metric, ops.argmax(truth, axis=1), axis=0)
        shares = ops.ones_like(table[:, 0])
        if weights is not None:
            shares = shares * ops.reshape(ops.cast(weights, table.dtype), (-1,))
        shares = shares / ops.maximum(ops.cast(ops.shape(table)[0], table.dtype), 1)
        costs = self.costs.kappa * distances
        return _best_spending(gains, costs, shares, ops.cast(slope, table.dtype), rho)

    def _check_pairing(self, loss: Any, whole: graph.Graph, name: str) -> None:
        """The constant is that of the loss on logits, so that must be what Keras computes."""
        takes_probabilities = self.objective.name == objectives.CROSS_ENTROPY.name and not (
            isinstance(loss, keras.Loss) and loss.get_config()["from_logits"]
        )
        last = classifier.without_tail(whole)[0].calls[-1:] if self.squashed else []
        fitting = activations.SOFTMAX if self.outputs > 1 else activations.SIGMOID
        if takes_probabilities and not (last and last[0].kind in fitting):
            raise ValueError(
                f"This cross-entropy takes probabilities, but model {name!r} does not end in a "
                f"{'softmax' if self.outputs > 1 else 'sigmoid'}. End it with one, or with logits "
                "and pass `from_logits=True` to the loss."
            )
        if self.squashed and not takes_probabilities:
            raise ValueError(
                f"This loss takes logits, but model {name!r} ends in {last[0].name!r}."
            )
        if loss in ("hinge", keras.losses.hinge) and self.outputs > 1:
            raise ValueError("Keras's 'hinge' is for one output. Use 'categorical_hinge'.")


def _best_spending(
    gains: Tensor, costs: Tensor, shares: Tensor, slope: Tensor, budget: float
) -> Tensor:
    """min over λ ≥ `slope` of λ·`budget` + Σ shares·max(gains − λ·costs), with its gradient.

    Bisection brackets λ. The labels chosen at its two ends are mixed so as to spend the budget,
    which gives the kink its right gradient.
    """

    def chosen(price: Tensor) -> tuple[Tensor, Tensor]:
        choice = ops.one_hot(ops.argmax(gains - price * costs, axis=1), gains.shape[1])
        weighted = ops.cast(choice, gains.dtype) * shares[:, None]
        return ops.sum(weighted * gains), ops.sum(weighted * costs)

    floor = ops.stop_gradient(slope)
    rates = ops.stop_gradient(ops.divide_no_nan(gains, costs))
    low, high = floor, ops.maximum(floor, 1.001 * ops.max(rates, initial=0.0))
    for _ in range(_BISECTIONS):
        middle = (low + high) / 2
        over = chosen(middle)[1] > budget
        low, high = ops.where(over, middle, low), ops.where(over, high, middle)
    (rich_gain, rich_cost), (gain, cost) = chosen(low), chosen(high)
    mix = ops.clip(ops.divide_no_nan(budget - cost, rich_cost - cost), 0, 1)
    left = ops.relu(budget - cost - mix * (rich_cost - cost))
    return gain + mix * (rich_gain - gain) + slope * left
