"""The worst shift of a batch, as a term of the loss."""

import functools
from typing import Any

import keras
import numpy as np
from keras import ops

from deel_style_lip import backend, program
from deel_style_lip.backend import Tensor
from deel_style_lip.certificates import classifier
from deel_style_lip.data import labels
from deel_style_lip.dro import objectives
from deel_style_lip.dro.label_costs import LabelCosts
from deel_style_lip.dro.penalty import Penalty
from deel_style_lip.linalg import scores
from deel_style_lip.program.rules import activations

_BISECTIONS = 16


class Terms:
    """What a `RobustModel` adds to the loss that it is compiled with."""

    def __init__(
        self, model: keras.Layer, loss: Any, form: str, kappa: float, label_metric: Any
    ) -> None:
        whole = program.trace(model)
        if len(keras.tree.flatten(whole.outputs)) > 1:
            raise ValueError(f"A RobustModel trains one output, but {model.name!r} has more.")
        self.objective = objectives.objective_of(loss)
        traced, self.outputs = objectives.scored_graph(self.objective, whole, model.name)
        self.squashed = traced is not whole
        classes = None
        if isinstance(self.objective, objectives.Margin):
            classes = max(self.outputs, 2)
            self._check_pairing(loss, whole, model.name)
        self.costs = LabelCosts(kappa, label_metric, classes)
        self.penalty = Penalty(traced, form)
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

    def _check_pairing(self, loss: Any, whole: program.Graph, name: str) -> None:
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
