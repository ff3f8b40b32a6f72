"""The worst shift of a batch, as a term of the loss."""

import math
from typing import Any

import keras
import numpy as np
from keras import ops

from deel_style_lip import backend
from deel_style_lip.backend import Tensor, internals
from deel_style_lip.data import labels
from deel_style_lip.dro import objectives
from deel_style_lip.dro.label_costs import SOFT_LABELS, LabelCosts
from deel_style_lip.dro.penalty import Penalty
from deel_style_lip.linalg import scores
from deel_style_lip.program import lowering

_BISECTIONS = 16


class Terms:
    """What a wrapper adds to the loss that it is compiled with."""

    def __init__(
        self, model: keras.Layer, loss: Any, form: str, kappa: float, label_metric: Any
    ) -> None:
        whole = lowering.lower(model)
        if len(whole.outputs) > 1:
            raise ValueError(f"Robust training takes one output, but {model.name!r} has more.")
        self.objective = objectives.objective_of(loss, compiled=True)
        program, self.outputs = objectives.scored_program(self.objective, whole)
        self.squashed = program is not whole
        classes = max(self.outputs, 2) if isinstance(self.objective, objectives.Margin) else None
        self.costs = LabelCosts(kappa, label_metric, classes)
        penalty = Penalty(program, form)
        self.slope = backend.without_autograph(lambda *a: penalty(self.objective, self.outputs, *a))
        self.body = backend.without_autograph(lambda *a: penalty.body(*a))

    def logits(self, y_pred: Any) -> Tensor:
        """Those of the model's outputs, up to a shift that no softmax sees."""
        outputs = backend.widened(y_pred)
        if not self.squashed:
            return outputs
        if (exact := internals.logits_behind(y_pred)) is not None:
            return backend.widened(exact)
        least = float(np.finfo(backend.dtype_of(outputs)).tiny)
        logits = ops.log(ops.maximum(outputs, least))
        return logits if self.outputs > 1 else logits - ops.log(ops.maximum(1 - outputs, least))

    def outputs_of(self, logits: Tensor) -> Tensor:
        """What the compiled loss takes for these logits."""
        squash = keras.activations.softmax if self.outputs > 1 else keras.activations.sigmoid
        return squash(logits) if self.squashed else logits

    def worst_shift(self, slope: Tensor, rho: float, y: Any, y_pred: Any, weights: Any) -> Tensor:
        """The most that a mean cost of `rho` can add to the batch's mean loss."""
        heaviest = 1.0 if weights is None else ops.max(ops.cast(weights, slope.dtype), initial=0.0)
        if isinstance(self.objective, objectives.AbsoluteError):
            return rho * heaviest * ops.maximum(slope, 1 / self.costs.kappa)
        slope *= heaviest  # a weight moves with its sample, so the heaviest is the one to move
        if self.costs.fixed:
            return rho * slope
        logits = self.logits(y_pred)
        truth = ops.cast(labels.decode(y, self.outputs, exclusive=True, soft=True)[0], logits.dtype)
        hard = ops.all(ops.equal(truth * (1 - truth), 0))
        if backend.is_traced(hard):
            hard = backend.asserted(hard, SOFT_LABELS, truth)
        elif not hard:
            raise ValueError(SOFT_LABELS)
        truth = truth if self.outputs > 1 else ops.concatenate([1 - truth, truth], axis=1)
        table = self.objective.table(logits)
        gains = table - scores.own(truth, table)[:, None]
        distances = 1 - truth
        if self.costs.metric is not None:
            metric = ops.cast(np.minimum(self.costs.metric, 1e20), logits.dtype)
            distances = ops.take(metric, ops.argmax(truth, axis=1), axis=0)
        if weights is not None:
            gains *= ops.reshape(ops.cast(weights, table.dtype), (-1, 1))
        share = ops.where(
            hard, 1 / ops.maximum(ops.cast(ops.shape(table)[0], table.dtype), 1), math.nan
        )
        costs = self.costs.kappa * distances
        return _best_spending(gains, costs, share, ops.cast(slope, table.dtype), rho)


def _best_spending(
    gains: Tensor, costs: Tensor, share: Tensor, slope: Tensor, budget: float
) -> Tensor:
    """min over λ ≥ `slope` of λ·`budget` + `share`·Σ max(gains − λ·costs), with its gradient.

    Bisection brackets λ. The labels chosen at its two ends are mixed so as to spend the budget,
    which gives the kink its right gradient.
    """

    def chosen(price: Tensor) -> tuple[Tensor, Tensor]:
        choice = ops.one_hot(ops.argmax(gains - price * costs, axis=1), gains.shape[1])
        weighted = ops.cast(choice, gains.dtype) * share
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
