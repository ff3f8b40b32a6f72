"""Cross-entropy with a temperature, which a network of bounded slope needs to fit its data."""

from typing import Any

from keras import ops

from deel_style_lip.backend import Tensor
from deel_style_lip.core.layer import serializable
from deel_style_lip.linalg import scores
from deel_style_lip.losses.base import LipschitzLoss
from deel_style_lip.user_io import arguments


class _Tau(LipschitzLoss):
    soft = True

    def __init__(self, tau: float, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self._parameter("tau", tau)


@serializable
class TauCategoricalCrossentropy(_Tau):
    """CE(`tau`·z)/`tau`.

    Args:
        tau: the inverse temperature. Higher favours accuracy, and lower favours large radii.

    >>> round(float(TauCategoricalCrossentropy(2)([0], [[1.0, 1.0]])), 4)
    0.3466
    """

    multiclass, binary = True, False

    def per_sample(self, truth: Tensor, logits: Tensor) -> Tensor:
        return _crossentropy(truth, logits, 1 / self._value("tau"))


@serializable
class TauSparseCategoricalCrossentropy(TauCategoricalCrossentropy):
    """`TauCategoricalCrossentropy` under deel-lip's name for class numbers. Each takes both."""


@serializable
class TauBinaryCrossentropy(_Tau):
    """`TauCategoricalCrossentropy` for one output, or averaged over several binary ones.

    >>> round(float(TauBinaryCrossentropy(2)([-1], [[0.0]])), 4)
    0.3466
    """

    def per_sample(self, truth: Tensor, logits: Tensor) -> Tensor:
        tau = self._value("tau")
        terms = truth * ops.softplus(-tau * logits) + (1 - truth) * ops.softplus(tau * logits)
        return ops.mean(terms, axis=-1) / tau


@serializable
class OffsetCrossentropy(LipschitzLoss):
    """T·CE((z − `offset`·onehot)/T): cross-entropy that wants the true class to lead by `offset`.

    One output f counts as the two logits (0, f).

    Args:
        offset: the lead. For a radius ε, start from 2ε, or from ε with one output.
        temperature: T; by default a sixth of the starting offset.

    >>> round(float(OffsetCrossentropy(3, 2)([1], [[0.0, 3.0]])), 4)
    1.3863
    """

    multiclass = soft = True

    def __init__(self, offset: float, temperature: float | None = None, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self._parameter("offset", offset, zero=True)
        if temperature is None:
            temperature = arguments.positive_number("offset", offset) / 6
        self._parameter("temperature", temperature)

    def per_sample(self, truth: Tensor, logits: Tensor) -> Tensor:
        truth, logits = scores.as_classes(truth, logits)
        shifted = logits - self._value("offset") * truth
        return _crossentropy(truth, shifted, self._value("temperature"))


def _crossentropy(truth: Tensor, logits: Tensor, temperature: Tensor) -> Tensor:
    return -temperature * ops.sum(truth * ops.log_softmax(logits / temperature), axis=-1)
