"""Hinge and Kantorovich-Rubinstein losses (Serrurier et al., 2021), one class against the rest."""

from typing import Any

from keras import ops

from deel_style_lip.backend import Tensor, replicas
from deel_style_lip.core.layer import serializable
from deel_style_lip.losses.base import LipschitzLoss, hinge, hinge_and_kr


class _KR(LipschitzLoss):
    def per_sample(self, truth: Tensor, logits: Tensor) -> Tensor:
        return self.among(None, truth, logits)

    def among(self, counted: Tensor | None, truth: Tensor, logits: Tensor) -> Tensor:
        return _kr(counted, truth, logits)


class _Hinge(LipschitzLoss):
    def __init__(self, min_margin: float = 1.0, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self._parameter("min_margin", min_margin, zero=True)

    def per_sample(self, truth: Tensor, logits: Tensor) -> Tensor:
        hinges = hinge(self._value("min_margin"), (2 * truth - 1) * logits)
        if self.multiclass:  # among q classes the true one weighs q − 1: as much as all its rivals
            hinges = hinges * (1 + (logits.shape[1] - 2) * truth)
        return ops.mean(hinges, axis=-1)


class _HKR(_Hinge):
    def __init__(self, alpha: float = 10.0, min_margin: float = 1.0, **kwargs: Any) -> None:
        super().__init__(min_margin, **kwargs)
        self._parameter("alpha", alpha, zero=True, infinite=True)

    def per_sample(self, truth: Tensor, logits: Tensor) -> Tensor:
        return self.among(None, truth, logits)

    def among(self, counted: Tensor | None, truth: Tensor, logits: Tensor) -> Tensor:
        hinges = super().per_sample(truth, logits)
        return hinge_and_kr(self._value("alpha"), hinges, _kr(counted, truth, logits))


def _kr(counted: Tensor | None, positive: Tensor, logits: Tensor) -> Tensor:
    """Terms whose mean over the batch is E₊[f] − E₋[f]. A side with no sample adds nothing."""
    negative = 1 - positive
    if counted is not None:
        positive, negative = positive * counted, negative * counted
    counts = ops.stack([ops.sum(positive, axis=0), ops.sum(negative, axis=0)])
    counts = replicas.total(counts)
    weights = ops.sum(counts, axis=0) / ops.maximum(counts, 1.0)
    return ops.mean(logits * (positive * weights[0] - negative * weights[1]), axis=-1)


@serializable
class KR(_KR):
    """E₊[f] − E₋[f]: for a 1-Lipschitz f, a lower bound on the classes' Wasserstein-1 distance.

    Higher is better: `metrics.KR` monitors it, and `HKR(alpha=0)` is its negative, to train on.
    Several outputs count as separate binary tasks, and are averaged.

    >>> float(KR()([1, 1, 0], [[2.0], [1.0], [-1.0]]))
    2.5
    """


@serializable
class MulticlassKR(_KR):
    """`KR` of each class against the rest, averaged over the classes.

    >>> float(MulticlassKR()([0, 1], [[2.0, 0.0], [0.0, 1.0]]))
    1.5
    """

    multiclass, binary = True, False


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

    multiclass, binary = True, False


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

    multiclass, binary = True, False
