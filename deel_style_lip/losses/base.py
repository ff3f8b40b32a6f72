"""What all our losses share: labels, parameters that can be scheduled, and replicas."""

import abc
import functools
import math
from collections.abc import Callable
from typing import Any, ClassVar

import keras
import numpy as np
from keras import ops

from deel_style_lip import backend
from deel_style_lip.backend import Tensor, replicas
from deel_style_lip.data import labels
from deel_style_lip.user_io import arguments


class LipschitzLoss(keras.losses.Loss, abc.ABC):
    """Decodes labels, and makes one loss of a batch that is split over replicas.

    Its numeric parameters are variables, so that `loss.alpha.assign(…)` or a `LossParamScheduler`
    reaches a compiled step.

    Args:
        reduction, name, dtype: as for any Keras loss. The name defaults to that of the class.
    """

    multiclass: ClassVar[bool] = False  # whether each sample has exactly one true output
    binary: ClassVar[bool] = True  # whether the model may have a single output
    soft: ClassVar[bool] = False  # whether smoothed labels stay so

    def __init__(self, *, name: str | None = None, **kwargs: Any) -> None:
        super().__init__(name=name or type(self).__name__, **kwargs)
        self.checks: dict[str, Callable[[Any], float]] = {}

    @abc.abstractmethod
    def per_sample(self, truth: Tensor, logits: Tensor) -> Tensor:
        """The loss of each sample; `truth` is 1 for its true outputs, else 0."""

    @property
    def variables(self) -> list[keras.Variable]:
        return [value for value in vars(self).values() if isinstance(value, keras.Variable)]

    @property
    def state(self) -> list[keras.Variable]:
        """The variables that the loss itself changes."""
        return [variable for variable in self.variables if variable.name not in self.checks]

    def decode(self, y_true: Tensor, outputs: int) -> tuple[Tensor, Tensor]:
        if not self.binary and outputs == 1:
            raise ValueError(
                f"{type(self).__name__} needs one output per class, but the model has a single "
                "output. Use a binary loss, such as HKR, or RadiusLoss."
            )
        return labels.decode(y_true, outputs, exclusive=self.multiclass, soft=self.soft)

    def call(self, y_true: Tensor, y_pred: Tensor) -> Tensor:
        return self._decoded(self.per_sample, y_true, y_pred)

    def __call__(self, y_true: Any, y_pred: Any, sample_weight: Any = None) -> Tensor:
        loss = super().__call__(y_true, y_pred, sample_weight)
        if replicas.count() == 1 or self.reduction in ("sum", "none", None):
            return loss
        # Keras averages the replicas' means, as if their batches were of one size.
        by_weight = self.reduction == "mean_with_sample_weight" and sample_weight is not None
        size = ops.cast(ops.sum(sample_weight) if by_weight else ops.shape(y_pred)[0], loss.dtype)
        count, weighted = replicas.count(), size * loss
        sums = replicas.total(ops.stop_gradient(ops.stack([weighted, size])))
        # Each returns an equal part of the whole, for the logs, with the gradient of its own part.
        own = count * (weighted - ops.stop_gradient(weighted))
        return ops.divide_no_nan(sums[0] + own, sums[1])

    def get_config(self) -> dict[str, Any]:
        # As text first, so that a float32 0.3 is saved as 0.3.
        values = {name: float(str(np.array(getattr(self, name)))) for name in self.checks}
        dtype = {} if self.dtype == keras.config.floatx() else {"dtype": self.dtype}
        return {**super().get_config(), **dtype, **values}

    def _parameter(self, name: str, value: Any, **limits: bool) -> None:
        """Adds a parameter; `limits` are those of `arguments.positive_number`."""
        self.checks[name] = functools.partial(arguments.positive_number, name, **limits)
        setattr(self, name, self._variable(name, self.checks[name](value)))

    def _variable(self, name: str, value: float) -> Any:
        if not backend.can_make_variables():  # a loss that is made inside a compiled function
            return value
        dtype = backend.at_least_float32(self.dtype)
        return keras.Variable(
            np.array(value, dtype), dtype=dtype, trainable=False, autocast=False, name=name
        )

    def _value(self, name: str) -> Tensor:
        dtype = backend.at_least_float32(self.dtype)
        return ops.convert_to_tensor(getattr(self, name), dtype)

    def _decoded(
        self, function: Callable[[Tensor, Tensor], Tensor], y_true: Tensor, y_pred: Tensor
    ) -> Tensor:
        logits = backend.widened(labels.as_logits(y_pred))
        truth, valid = self.decode(y_true, logits.shape[1])
        labels.check_count(truth, logits)
        return ops.where(valid, function(ops.cast(truth, logits.dtype), logits), math.nan)


def ours(compiled: Any) -> list[LipschitzLoss]:
    """This package's losses among those that a model is compiled with."""
    return [loss for loss in keras.tree.flatten(compiled) if isinstance(loss, LipschitzLoss)]


def hinge(margin: Tensor, signed: Tensor) -> Tensor:
    """How far outputs, signed so that higher is right, fall short of half the margin."""
    return ops.relu(margin / 2 - signed)


def hinge_and_kr(alpha: Tensor, hinges: Tensor, kr: Tensor) -> Tensor:
    """α·hinge − KR, or the hinge alone if α is infinite."""
    alone = ops.isinf(alpha)
    return ops.where(alone, 1.0, alpha) * hinges - ops.cast(~alone, kr.dtype) * kr
