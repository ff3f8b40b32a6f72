"""A loss on the very radii that `certify` proves."""

import functools
import math
from typing import Any

from keras import ops

from deel_style_lip import program
from deel_style_lip.backend import Tensor, replicas
from deel_style_lip.core.layer import serializable
from deel_style_lip.linalg import norms, scores
from deel_style_lip.losses.base import LipschitzLoss
from deel_style_lip.user_io import arguments

_CLOSEST = 1e-3  # the distance below which two class vectors count as that far apart


@serializable
class RadiusLoss(LipschitzLoss):
    """Trains for certified accuracy at the radius `epsilon`, with one output or one per class.

    With rⱼ = (z_y − zⱼ)/(L‖w_y − wⱼ‖) the signed radius against rival j, it is T(1 − e^(−γc))/γ,
    where c = log(1 + Σⱼ exp((`epsilon` − rⱼ)/T)). The class vectors w are those of a last
    `FrobeniusDense` or `SpectralDense` with no activation. After any other layer they count as
    orthonormal.

    Args:
        epsilon: the radius that you care about, in the units of the model's input.
        temperature: T, how far around `epsilon` a point still counts; by default a quarter of it.
        gamma: how fast the loss gives up on points that it cannot certify; 0 for never. For each
            sample, γ is this times the batch's accuracy on its class. So it rises as the model
            learns, and no class is ever given up whole.
        lip_const: L, the constant of the model before that last layer.

    >>> round(float(RadiusLoss(1.0, temperature=2, gamma=0)([1], [[1.0]])), 4)
    1.3863
    """

    multiclass = True

    def __init__(
        self,
        epsilon: float,
        *,
        temperature: float | None = None,
        gamma: float = 0.3,
        lip_const: float = 1.0,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self._parameter("epsilon", epsilon, zero=True)
        if temperature is None:
            temperature = arguments.positive_number("epsilon", epsilon) / 4
        self._parameter("temperature", temperature)
        self._parameter("gamma", gamma, zero=True)
        self._parameter("lip_const", lip_const)

    def __call__(self, y_true: Any, y_pred: Any, sample_weight: Any = None) -> Tensor:
        kernel = program.class_vectors(y_pred)
        if kernel is not None:  # Keras's own cast would lose the mark
            y_pred = program.with_class_vectors(ops.cast(y_pred, self.dtype), kernel)
        return super().__call__(y_true, y_pred, sample_weight)

    def call(self, y_true: Tensor, y_pred: Tensor) -> Tensor:
        kernel = program.class_vectors(y_pred)
        per_sample = functools.partial(self.per_sample, kernel=kernel() if kernel else None)
        return self._decoded(per_sample, y_true, y_pred)

    def per_sample(self, truth: Tensor, logits: Tensor, kernel: Tensor | None = None) -> Tensor:
        distances = self._value("lip_const") * _distances(truth, kernel)
        truth, logits = scores.as_classes(truth, logits)
        radii = (scores.own(truth, logits)[:, None] - logits) / distances
        temperature = self._value("temperature")
        # The true class's own entry is the 1 inside the logarithm.
        costs = ops.logsumexp((1 - truth) * (self._value("epsilon") - radii) / temperature, axis=-1)
        gamma = ops.maximum(self._value("gamma") * _class_accuracy(truth, logits), 1e-9)
        return -temperature * ops.expm1(-gamma * costs) / gamma


def _distances(truth: Tensor, kernel: Tensor | None) -> Any:
    """‖w_y − wⱼ‖ for each sample and class."""
    if kernel is None:
        return 1.0 if truth.shape[1] == 1 else math.sqrt(2)
    kernel = ops.cast(kernel, truth.dtype)
    squares = ops.sum(ops.square(kernel), axis=0)
    if truth.shape[1] > 1:
        products = ops.matmul(ops.matmul(truth, norms.transposed(kernel)), kernel)
        squares = scores.own(truth, squares)[:, None] - 2 * products + squares
    return ops.sqrt(ops.maximum(squares, _CLOSEST**2))


def _class_accuracy(truth: Tensor, logits: Tensor) -> Tensor:
    """For each sample, the share of its class that the whole batch gets right."""
    right = ops.cast(scores.lead(truth, logits) > 0, truth.dtype)
    counts = ops.stack([ops.sum(truth * right[:, None], axis=0), ops.sum(truth, axis=0)])
    hits, sizes = ops.unstack(replicas.total(counts))
    return scores.own(truth, hits / ops.maximum(sizes, 1))
