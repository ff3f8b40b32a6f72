"""Hinge and Kantorovich-Rubinstein losses (Serrurier et al., 2021), with deel-lip's values.

All take raw outputs, with no softmax or sigmoid, and any labels that `labels.decode` reads.
"""

import abc
import math
from typing import Any, ClassVar

import keras
from keras import ops

from deel_style_lip import arguments, backend, labels
from deel_style_lip.backend import Tensor
from deel_style_lip.contract import serializable

__all__ = ["HKR", "KR", "HingeMargin", "MulticlassHKR", "MulticlassHinge", "MulticlassKR"]


class MarginLoss(keras.losses.Loss, abc.ABC):
    """The base of our losses: decodes labels, and makes one loss of a batch split over replicas.

    Args:
        reduction, name, dtype: as for any Keras loss. The name defaults to that of the class.
    """

    multiclass: ClassVar[bool] = False  # whether each sample has exactly one true output

    def __init__(self, *, name: str | None = None, **kwargs: Any) -> None:
        super().__init__(name=name or type(self).__name__, **kwargs)

    @abc.abstractmethod
    def terms(self, positive: Tensor, logits: Tensor) -> Tensor:
        """The loss of each output of each sample; `positive` is 1 for true outputs, else 0."""

    def decode(self, y_true: Tensor, outputs: int) -> tuple[Tensor, Tensor]:
        if self.multiclass and outputs == 1:
            raise ValueError(
                f"{type(self).__name__} needs one output per class, but the model has a single "
                "output. Use KR, HingeMargin or HKR for that."
            )
        return labels.decode(y_true, outputs, exclusive=self.multiclass)

    def call(self, y_true: Tensor, y_pred: Tensor) -> Tensor:
        logits = labels.as_logits(y_pred)
        mask, valid = self.decode(y_true, logits.shape[1])
        if None not in (mask.shape[0], logits.shape[0]) and mask.shape[0] != logits.shape[0]:
            raise ValueError(f"Received {mask.shape[0]} labels for {logits.shape[0]} predictions.")
        losses = ops.mean(self.terms(ops.cast(mask, logits.dtype), logits), axis=-1)
        if backend.replica_count() > 1 and self.reduction not in ("sum", "none", None):
            # Keras averages the replicas' means, as if their batches were of one size.
            size = ops.sum(ops.ones_like(losses))
            losses = losses * (backend.replica_count() * size / backend.sum_over_replicas(size))
        return ops.where(valid, losses, math.nan)


class _KR(MarginLoss):
    def terms(self, positive: Tensor, logits: Tensor) -> Tensor:
        return _kr(positive, logits)


class _Hinge(MarginLoss):
    def __init__(self, min_margin: float = 1.0, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.min_margin = arguments.positive_number("min_margin", min_margin, zero=True)

    def terms(self, positive: Tensor, logits: Tensor) -> Tensor:
        hinge = ops.relu(self.min_margin / 2 - (2 * positive - 1) * logits)
        # Among q classes the true one weighs q − 1: as much as all its rivals.
        return hinge * (1 + (logits.shape[1] - 2) * positive) if self.multiclass else hinge

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), "min_margin": self.min_margin}


class _HKR(_Hinge):
    def __init__(self, alpha: float = 10.0, min_margin: float = 1.0, **kwargs: Any) -> None:
        super().__init__(min_margin, **kwargs)
        self.alpha = arguments.positive_number("alpha", alpha, zero=True, infinite=True)

    def terms(self, positive: Tensor, logits: Tensor) -> Tensor:
        hinge = super().terms(positive, logits)
        return hinge if self.alpha == math.inf else self.alpha * hinge - _kr(positive, logits)

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), "alpha": self.alpha}


def _kr(positive: Tensor, logits: Tensor) -> Tensor:
    """Terms whose mean over the batch is E₊[f] − E₋[f]. A side with no sample adds nothing."""
    negative = 1 - positive
    counts = ops.stack([ops.sum(positive, axis=0), ops.sum(negative, axis=0)])
    counts = backend.sum_over_replicas(counts)
    weights = ops.sum(counts, axis=0) / ops.maximum(counts, 1.0)
    return logits * (positive * weights[0] - negative * weights[1])


@serializable
class KR(_KR):
    """E₊[f] − E₋[f]: for a 1-Lipschitz f, a lower bound on the classes' Wasserstein-1 distance.

    Higher is better: use it as a metric. `HKR(alpha=0)` is its negative, to train on. Several
    outputs count as separate binary tasks, and are averaged.

    >>> float(KR()([1, 1, 0], [[2.0], [1.0], [-1.0]]))
    2.5
    """


@serializable
class MulticlassKR(_KR):
    """`KR` of each class against the rest, averaged over the classes.

    >>> float(MulticlassKR()([0, 1], [[2.0, 0.0], [0.0, 1.0]]))
    1.5
    """

    multiclass = True


@serializable
class HingeMargin(_Hinge):
    """E(`min_margin`/2 − y·f)₊ with y = ±1.

    Args:
        min_margin: the gap to open between the classes, in the units of the input. A
            1-Lipschitz model that meets it has radii of at least half this.

    >>> float(HingeMargin(min_margin=2)([1, 0], [[0.5], [-3.0]]))
    0.25
    """


@serializable
class MulticlassHinge(_Hinge):
    """`HingeMargin` of each class against the rest; among q classes the true one weighs q − 1.

    >>> float(MulticlassHinge(min_margin=2)([0], [[0.0, -1.0, -1.0, -1.0]]))
    0.75
    """

    multiclass = True


@serializable
class HKR(_HKR):
    """`alpha`·`HingeMargin` − `KR`, for a model with one output or several binary ones.

    Args:
        alpha: the weight of the hinge. Higher favours accuracy, lower favours large radii, and
            infinity leaves the hinge alone.
        min_margin: as for `HingeMargin`. The paper's margin is 2.

    >>> float(HKR(alpha=10, min_margin=2)([1, 0], [[0.5], [-3.0]]))
    -1.0
    """


@serializable
class MulticlassHKR(_HKR):
    """`alpha`·`MulticlassHinge` − `MulticlassKR`, with the arguments of `HKR`.

    >>> float(MulticlassHKR(alpha=10, min_margin=1)([0, 1], [[2.0, -1.0], [-1.0, 1.0]]))
    -2.5
    """

    multiclass = True
