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
    reaches a compiled step. Outputs may be maps with the classes last, with a label for each pixel.

    Args:
        ignore_class: a label that stands for none, such as 255 for unmarked pixels.
        reduction, name, dtype: as for any Keras loss. The name defaults to that of the class.
    """

    multiclass: bool = False  # whether each sample has exactly one true output
    binary: ClassVar[bool] = True  # whether the model may have a single output
    soft: ClassVar[bool] = False  # whether smoothed labels stay so

    def __init__(
        self, *, ignore_class: int | None = None, name: str | None = None, **kwargs: Any
    ) -> None:
        super().__init__(name=name or type(self).__name__, **kwargs)
        self.ignore_class = arguments.optional_integer("ignore_class", ignore_class)
        self.checks: dict[str, Callable[[Any], float]] = {}

    @abc.abstractmethod
    def per_sample(self, truth: Tensor, logits: Tensor) -> Tensor:
        """The loss of each sample; `truth` is 1 for its true outputs, else 0."""

    def among(self, counted: Tensor | None, truth: Tensor, logits: Tensor) -> Tensor:
        """`per_sample`, where only the rows with a 1 in the column `counted` have labels.

        A loss that takes statistics of the batch overrides this.
        """
        return self.per_sample(truth, logits)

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
        y_pred = ops.convert_to_tensor(y_pred)
        y_true, logits = labels.flattened_maps(y_true, y_pred)
        logits = backend.widened(labels.as_logits(logits))
        counted = None
        if self.ignore_class is not None:
            if tuple(y_true.shape[1:]) not in ((), (1,)):
                raise ValueError(
                    "`ignore_class` needs one class number for each sample or pixel, but the "
                    f"labels have {y_true.shape[-1]} values for each."
                )
            y_true, marks = labels.without_ignored(y_true, self.ignore_class)
            counted = ops.reshape(ops.cast(marks, logits.dtype), (-1, 1))
            logits = ops.where(counted > 0, logits, 0)
        truth, valid = self.decode(y_true, logits.shape[1])
        labels.check_count(truth, logits)
        losses = self.among(counted, ops.cast(truth, logits.dtype), logits)
        if counted is not None:  # so that the mean is over the others
            share = 1 if self.reduction in ("sum", "none", None) else ops.mean(counted)
            losses = ops.divide_no_nan(losses * counted[:, 0], share)
        losses = ops.where(valid, losses, math.nan)
        return ops.reshape(losses, ops.shape(y_pred)[:-1]) if len(y_pred.shape) > 2 else losses

    def __call__(self, y_true: Any, y_pred: Any, sample_weight: Any = None) -> Tensor:
        if sample_weight is not None:
            sample_weight = labels.by_pixel(sample_weight, ops.convert_to_tensor(y_pred))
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
        ignored = {} if self.ignore_class is None else {"ignore_class": self.ignore_class}
        return {**super().get_config(), **dtype, **ignored, **values}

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
