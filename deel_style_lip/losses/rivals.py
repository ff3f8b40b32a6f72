"""Multiclass margin losses that set the true class against its rivals, sample by sample."""

import math
from typing import Any

import numpy as np
from keras import ops

from deel_style_lip.backend import Tensor, replicas, trainer_hooks
from deel_style_lip.core.layer import serializable
from deel_style_lip.linalg import scores
from deel_style_lip.losses.base import LipschitzLoss, hinge, hinge_and_kr
from deel_style_lip.user_io import arguments


class _Rivals(LipschitzLoss):
    multiclass, binary = True, False

    def __init__(self, min_margin: float = 1.0, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self._parameter("min_margin", min_margin, zero=True)


@serializable
class MultiMargin(_Rivals):
    """The sum over the rivals j of (`min_margin` − z_y + zⱼ)₊, divided by the number of classes.

    >>> float(MultiMargin(2)([0], [[1.0, 0.0, -0.5, -3.0]]))
    0.375
    """

    def per_sample(self, truth: Tensor, logits: Tensor) -> Tensor:
        leads = scores.own(truth, logits)[:, None] - logits
        return ops.mean((1 - truth) * ops.relu(self._value("min_margin") - leads), axis=-1)


@serializable
class CategoricalHinge(_Rivals):
    """(`min_margin` − z_y + the best rival)₊.

    >>> float(CategoricalHinge(2)([0], [[1.0, 0.0, -0.5, -3.0]]))
    1.0
    """

    def per_sample(self, truth: Tensor, logits: Tensor) -> Tensor:
        return ops.relu(self._value("min_margin") - scores.lead(truth, logits))


@serializable
class MulticlassLseHKR(_Rivals):
    """`HKR` of the true class against one smooth maximum of its rivals, n = logsumexp(t·z)/t.

    It is `alpha`·[(m/2 − z_y)₊ + (m/2 + n)₊] − (z_y − n), with m the margin.

    Args:
        alpha, min_margin: as for `HKR`.
        penalty: sets t, so that n is at most `penalty`·m/2 above the best rival.

    >>> float(MulticlassLseHKR(alpha=10, min_margin=2)([0], [[0.5, -3.0]]))
    1.5
    """

    def __init__(
        self, alpha: float = 10.0, min_margin: float = 1.0, *, penalty: float = 1.0, **kwargs: Any
    ) -> None:
        super().__init__(**kwargs)
        self._parameter("min_margin", min_margin)
        self._parameter("alpha", alpha, zero=True, infinite=True)
        self._parameter("penalty", penalty)

    def per_sample(self, truth: Tensor, logits: Tensor) -> Tensor:
        margin, own = self._value("min_margin"), scores.own(truth, logits)
        sharpness = 2 * math.log(max(logits.shape[1] - 1, 2)) / (margin * self._value("penalty"))
        rival = ops.logsumexp(scores.rivals(truth, sharpness * logits), axis=-1) / sharpness
        hinges = hinge(margin, own) + hinge(margin, -rival)
        return hinge_and_kr(self._value("alpha"), hinges, own - rival)


@serializable
class MulticlassSoftHKR(_Rivals):
    """Σₖ aₖ[(m/2 − sₖzₖ)₊ − sₖzₖ/`alpha`], which spends its effort on the closest rivals.

    The true class has sₖ = 1 and aₖ = 1. The others have sₖ = −1, and the weights of a softmax of
    their logits times `temperature`·m/μ. Here μ is a running mean of |z|, of at least the margin m,
    which each call updates, and which is saved with the model's weights.

    Args:
        alpha, min_margin: as for `HKR`.
        alpha_mean: the share of μ that a call keeps.
        temperature: higher puts more of the weight on the best rival.

    >>> round(float(MulticlassSoftHKR(alpha=10, min_margin=2)([0], [[0.5, -3.0]])), 4)
    0.15
    """

    def __init__(
        self,
        alpha: float = 10.0,
        min_margin: float = 1.0,
        alpha_mean: float = 0.99,
        temperature: float = 1.0,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self._parameter("min_margin", min_margin)
        self._parameter("alpha", alpha, infinite=True)
        self._parameter("temperature", temperature)
        self.alpha_mean = arguments.fraction("alpha_mean", alpha_mean, zero=True)
        self.current_mean = self._variable("current_mean", float(min_margin))

    def per_sample(self, truth: Tensor, logits: Tensor) -> Tensor:
        margin = self._value("min_margin")
        scale = ops.clip(self._running_mean(ops.stop_gradient(logits)), margin, 20_000)
        sharpness = ops.clip(self._value("temperature") * margin / scale, 0.005, 250)
        weights = truth + ops.softmax(scores.rivals(truth, sharpness * logits))
        signed = (2 * truth - 1) * logits
        return ops.sum(weights * (hinge(margin, signed) - signed / self._value("alpha")), axis=-1)

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), "alpha_mean": self.alpha_mean}

    def save_own_variables(self, store: Any) -> None:
        store["current_mean"] = np.array(self.current_mean)

    def load_own_variables(self, store: Any) -> None:
        if "current_mean" in store.keys():  # noqa: SIM118 - the weights may be of another loss's
            self.current_mean.assign(store["current_mean"])

    def _running_mean(self, logits: Tensor) -> Tensor:
        before = self._value("current_mean")
        sums = ops.stack([ops.sum(ops.abs(logits)), ops.cast(ops.size(logits), logits.dtype)])
        total, count = ops.unstack(replicas.total(sums))
        if not trainer_hooks.keeps_updates(self.current_mean):
            return total / count  # which the running mean would settle near
        mean = self.alpha_mean * before + (1 - self.alpha_mean) * total / count
        mean = ops.where(ops.isfinite(mean), mean, before)  # loss scaling skips such a step
        self.current_mean.assign(ops.clip(mean, 0.005, 1000))
        return mean
