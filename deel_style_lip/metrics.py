"""Metrics for models trained with a margin. None depends on how the data is batched.

The provable ones are monitors: they assume a constant, and leave out rounding. In a compiled model
they refuse to run unless its layers keep that constant.
"""

import abc
import math
import weakref
from typing import Any, ClassVar

import keras
from keras import ops

from deel_style_lip import backend
from deel_style_lip.backend import Tensor, internals
from deel_style_lip.certificates import targets
from deel_style_lip.core.layer import PACKAGE, ScaledContainer, serializable
from deel_style_lip.data import labels
from deel_style_lip.linalg import scores
from deel_style_lip.program.heads import by_output
from deel_style_lip.user_io import arguments

__all__ = [
    "KR",
    "BinaryProvableAvgRobustness",
    "BinaryProvableRobustAccuracy",
    "CategoricalProvableAvgRobustness",
    "CategoricalProvableRobustAccuracy",
    "FromLogits",
    "MulticlassKR",
    "SignAccuracy",
]

_SLACK = 1 + 1e-4  # for constants that are rounded up
_GAP = 0.006  # around 0.5, for one of the 200 thresholds of a curve on either side
# For the names that a loss has too.
_serializable_apart = keras.saving.register_keras_serializable(f"{PACKAGE}.metrics")


class _PerSample(keras.metrics.Mean, metaclass=abc.ABCMeta):
    multiclass: ClassVar[bool] = False

    def __init__(self, name: str | None = None, dtype: Any = None) -> None:
        super().__init__(name=name or type(self).__name__, dtype=dtype)
        self._direction = "up"  # read by EarlyStopping and ModelCheckpoint

    @abc.abstractmethod
    def per_sample(self, truth: Tensor, logits: Tensor) -> Tensor:
        """What is averaged; `truth` is 1 for a sample's true outputs, else 0."""

    def update_state(self, y_true: Tensor, y_pred: Tensor, sample_weight: Tensor = None) -> None:
        y_true, y_pred, sample_weight = _by_pixel(y_true, y_pred, sample_weight)
        truth, logits, valid = _decoded(self, y_true, y_pred)
        values = ops.cast(self.per_sample(truth, logits), self.dtype)
        super().update_state(ops.where(valid, values, math.nan), sample_weight)


@serializable
class SignAccuracy(_PerSample):
    """The share of samples whose outputs all have the sign of their labels.

    A hinge separates classes at 0, but Keras's `"accuracy"` thresholds one output at 0.5.
    `deel_style_lip.Sequential` and `Model` put this metric in its place under a binary loss.

    >>> float(SignAccuracy()([1, -1], [[0.1], [0.1]]))
    0.5
    """

    def __init__(self, name: str = "sign_accuracy", dtype: Any = None) -> None:
        super().__init__(name, dtype)

    def per_sample(self, truth: Tensor, logits: Tensor) -> Tensor:
        return ops.all(ops.equal(truth > 0, logits > 0), axis=-1)


@serializable
class FromLogits(keras.metrics.Metric):
    """Runs a Keras metric that expects probabilities and 0/1 labels on logits and any labels.

    The metric is given the sigmoid of each output, so that its threshold of 0.5 is the sign.
    `deel_style_lip.Sequential` and `Model` wrap such metrics themselves under a loss of ours.

    Args:
        metric: such as `"Recall"` or `keras.metrics.AUC()`. One that is set up for logits, by
            `from_logits=True` or by a threshold that is no probability, is given the outputs.
        multiclass: whether the largest output is the prediction. The sigmoid is then that of each
            class's lead over its best rival.
        name, dtype: by default the metric's.

    >>> float(FromLogits("Recall")([1, 1, -1], [[0.1], [-0.1], [-0.2]]))
    0.5
    """

    def __init__(
        self, metric: Any, multiclass: bool = False, name: str | None = None, dtype: Any = None
    ) -> None:
        inner = keras.metrics.get(metric)
        if not isinstance(inner, keras.metrics.Metric):
            inner = keras.metrics.MeanMetricWrapper(inner, name=inner.__name__)
        name = name or (metric if isinstance(metric, str) else inner.name)
        super().__init__(name=name, dtype=dtype or backend.at_least_float32(inner.dtype))
        self.metric, self.multiclass = inner, bool(multiclass)
        self._direction = getattr(inner, "_direction", None)
        config = inner.get_config()
        chosen = keras.tree.flatten([config.get("thresholds"), config.get("threshold")])
        chosen = [value for value in chosen if value is not None]
        self._is_curve = "num_thresholds" in config and not chosen
        self._takes_logits = config.get("from_logits") or (
            "num_thresholds" not in config and any(not 0 < value < 1 for value in chosen)
        )

    def update_state(self, y_true: Tensor, y_pred: Tensor, sample_weight: Tensor = None) -> None:
        y_true, y_pred, sample_weight = _by_pixel(y_true, y_pred, sample_weight)
        logits = ops.cast(labels.as_logits(y_pred), self.dtype)
        one_class = self.multiclass and logits.shape[1] > 1
        truth, _ = labels.decode(y_true, logits.shape[1], exclusive=one_class)
        labels.check_count(truth, logits)
        if not self._takes_logits:
            logits = self._probabilities(_leads(logits) if one_class else logits)
        self.metric.update_state(ops.cast(truth, self.dtype), logits, sample_weight=sample_weight)

    def result(self) -> Tensor:
        return self.metric.result()

    def reset_state(self) -> None:
        self.metric.reset_state()

    def get_config(self) -> dict[str, Any]:
        metric = keras.metrics.serialize(self.metric)
        return {**super().get_config(), "metric": metric, "multiclass": self.multiclass}

    def _probabilities(self, logits: Tensor) -> Tensor:
        """They are on the side of 0.5 that the sign says, however small a logit is."""
        gap, values = 1e-7, ops.sigmoid(logits)
        if self._is_curve:
            # Only the order counts. A sigmoid would put all the outputs of a model in large or
            # small units between the same two thresholds.
            gap, values = _GAP, 0.5 + ops.sign(logits) * (0.5 - 0.5 / (1 + ops.abs(logits) ** 0.5))
        return ops.where(logits > 0, ops.maximum(values, 0.5 + gap), ops.minimum(values, 0.5 - gap))


class Provable(_PerSample):
    """A metric of the signed radii that follow from an assumed constant, `lip_const`."""

    def __init__(self, lip_const: float, disjoint_neurons: bool, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.lip_const = arguments.positive_number("lip_const", lip_const)
        self.disjoint_neurons = bool(disjoint_neurons)
        self._checked: weakref.WeakSet[keras.Model] = weakref.WeakSet()

    @backend.without_autograph
    def update_state(self, y_true: Tensor, y_pred: Tensor, sample_weight: Tensor = None) -> None:
        model = internals.running_model()
        # This package's containers have checked their metrics in `compile`.
        if not (model is None or isinstance(model, ScaledContainer) or model in self._checked):
            with backend.eagerly():
                for metrics in internals.compiled_metrics(model):
                    check_assumptions(model, metrics)
            self._checked.add(model)
        super().update_state(y_true, y_pred, sample_weight)

    def fault(self, target: targets.Target) -> str | None:
        """Why an output that keeps this target does not meet the assumption."""
        if target.free:
            return f"nothing holds the constant of layer {target.free!r} while it trains"
        if target.probability and not self.multiclass:
            return "it reads the sign of a logit, and the model ends in a probability"
        lead = min(2 * target.each, math.sqrt(2) * target.whole) if self.multiclass else target.each
        if lead <= self.slope * _SLACK:
            return None
        if 2 * self.lip_const * _SLACK >= lead and self.multiclass:
            return "the model keeps that only for each output alone: pass `disjoint_neurons=True`"
        needed = self.lip_const * lead / self.slope
        return f"the model's layers keep only {needed:.5g}: pass that as `lip_const`"

    @property
    def slope(self) -> float:
        """The assumed constant of the lead of one class over another."""
        if not self.multiclass:
            return self.lip_const
        return self.lip_const * (2 if self.disjoint_neurons else math.sqrt(2))

    def radii(self, truth: Tensor, logits: Tensor) -> Tensor:
        """Of shape (batch, tasks), and negative where the prediction is wrong."""
        leads = scores.lead(truth, logits)[:, None] if self.multiclass else (2 * truth - 1) * logits
        return leads / self.slope

    def get_config(self) -> dict[str, Any]:
        heads = {"disjoint_neurons": self.disjoint_neurons} if self.multiclass else {}
        return {**super().get_config(), "lip_const": self.lip_const, **heads}


class _Accuracy(Provable):
    def __init__(self, epsilon: float, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.epsilon = arguments.positive_number("epsilon", epsilon, zero=True)

    def per_sample(self, truth: Tensor, logits: Tensor) -> Tensor:
        return ops.mean(ops.cast(self.radii(truth, logits) > self.epsilon, self.dtype), axis=-1)

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), "epsilon": self.epsilon}


class _Robustness(Provable):
    def __init__(self, negative_robustness: bool, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.negative_robustness = bool(negative_robustness)

    def per_sample(self, truth: Tensor, logits: Tensor) -> Tensor:
        radii = self.radii(truth, logits)
        return ops.mean(radii if self.negative_robustness else ops.relu(radii), axis=-1)

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), "negative_robustness": self.negative_robustness}


@serializable
class BinaryProvableRobustAccuracy(_Accuracy):
    """The share of outputs with y·f/`lip_const` above `epsilon`, for y = ±1.

    >>> float(BinaryProvableRobustAccuracy(0.5)([1, 0], [[0.4], [-0.6]]))
    0.5
    """

    def __init__(self, epsilon: float = 36 / 255, lip_const: float = 1.0, **kwargs: Any) -> None:
        super().__init__(epsilon, lip_const, True, **kwargs)


@serializable
class CategoricalProvableRobustAccuracy(_Accuracy):
    """The share of samples whose true class leads by more than 2·`lip_const`·`epsilon`.

    Args:
        epsilon: the radius.
        lip_const: the model's constant.
        disjoint_neurons: true if that holds for each output alone, as after a `FrobeniusDense`.
            False if it holds for all together, as after a `SpectralDense`: √2 then replaces the 2.

    >>> float(CategoricalProvableRobustAccuracy(0.5)([0, 1], [[1.1, 0.0], [0.0, 0.9]]))
    0.5
    """

    multiclass = True

    def __init__(
        self,
        epsilon: float = 36 / 255,
        lip_const: float = 1.0,
        disjoint_neurons: bool = True,
        **kwargs: Any,
    ) -> None:
        super().__init__(epsilon, lip_const, disjoint_neurons, **kwargs)


@serializable
class BinaryProvableAvgRobustness(_Robustness):
    """The mean of y·f/`lip_const`. A wrong output counts as 0, unless `negative_robustness`.

    >>> float(BinaryProvableAvgRobustness()([1, 1], [[3.0], [-1.0]]))
    1.5
    """

    def __init__(
        self, lip_const: float = 1.0, negative_robustness: bool = False, **kwargs: Any
    ) -> None:
        super().__init__(negative_robustness, lip_const, True, **kwargs)


@serializable
class CategoricalProvableAvgRobustness(_Robustness):
    """The mean of the radii of `CategoricalProvableRobustAccuracy`.

    A wrong prediction counts as 0, unless `negative_robustness`.

    >>> float(CategoricalProvableAvgRobustness()([0, 0], [[3.0, 0.0], [0.0, 1.0]]))
    0.75
    """

    multiclass = True

    def __init__(
        self,
        lip_const: float = 1.0,
        disjoint_neurons: bool = True,
        negative_robustness: bool = False,
        **kwargs: Any,
    ) -> None:
        super().__init__(negative_robustness, lip_const, disjoint_neurons, **kwargs)


@_serializable_apart
class KR(keras.metrics.Metric):
    """E₊[f] − E₋[f] over all the data, averaged over the outputs. Sample weights weigh the means.

    `losses.KR` as a metric is instead a mean over batches, which small batches bias.

    >>> metric = KR()
    >>> [float(metric(y, f)) for y, f in [([1], [[2.0]]), ([0], [[-1.0]])]]
    [2.0, 3.0]
    """

    multiclass: ClassVar[bool] = False

    def __init__(self, name: str | None = None, dtype: Any = None) -> None:
        super().__init__(name=name or type(self).__name__, dtype=dtype)
        self._direction = "up"
        self.sums: keras.Variable | None = None  # (of f and of 1, positive and negative, outputs)

    def update_state(self, y_true: Tensor, y_pred: Tensor, sample_weight: Tensor = None) -> None:
        truth, logits, valid = _decoded(self, y_true, y_pred)
        if self.sums is None:
            self.sums = self.add_variable((2, 2, logits.shape[1]), "zeros", name="sums")
        sides = ops.stack([truth, 1 - truth])
        if sample_weight is not None:
            sides = sides * ops.reshape(ops.cast(sample_weight, self.dtype), (-1, 1))
        sums = ops.sum(ops.stack([sides * logits, sides]), axis=2)
        self.sums.assign(self.sums + ops.where(valid, sums, math.nan))

    def result(self) -> Tensor:
        if self.sums is None:
            return ops.zeros((), self.dtype)
        positive, negative = ops.unstack(ops.divide_no_nan(*ops.unstack(self.sums)))
        return ops.mean(positive - negative)


@_serializable_apart
class MulticlassKR(KR):
    """`KR` of each class against the rest, averaged over the classes."""

    multiclass = True


def check_assumptions(model: keras.Model, metrics: Any) -> None:
    """Raises `ValueError` if a provable metric assumes a constant that the model does not keep."""
    if not (provable := _provable(metrics)):
        return
    try:
        kept = targets.targets(model)
    except ValueError as error:
        raise type(error)(f"{provable[0].name} assumes a constant of the model. {error}") from None
    for target, own in zip(kept, by_output(model, metrics), strict=True):
        for metric in _provable(own):
            if fault := metric.fault(target):
                raise ValueError(
                    f"{metric.name} assumes `lip_const={metric.lip_const:g}`, but {fault}. "
                    "`CertificationCallback` measures the constant instead of assuming it."
                )


def _provable(metrics: Any) -> list[Provable]:
    leaves = keras.tree.flatten(metrics)
    classes: list[Any] = [m for m in leaves if isinstance(m, type) and issubclass(m, Provable)]
    made = [*leaves, *(kind() for kind in classes)]  # Keras takes a class for its default instance
    return [metric for metric in made if isinstance(metric, Provable)]


def _leads(logits: Tensor) -> Tensor:
    """By how much each class is ahead of its best rival."""
    top = ops.one_hot(ops.argmax(logits, axis=1), logits.shape[1], dtype=logits.dtype)
    behind = logits - ops.max(logits, axis=1, keepdims=True)
    return ops.where(top > 0, scores.lead(top, logits)[:, None], behind)


def _by_pixel(y_true: Tensor, y_pred: Tensor, weights: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """For maps, each pixel counts as a sample."""
    y_pred = ops.convert_to_tensor(y_pred)
    if weights is not None and len(y_pred.shape) > 2:
        weights = ops.ravel(labels.by_pixel(weights, y_pred))
    return *labels.flattened_maps(y_true, y_pred), weights


def _decoded(metric: Any, y_true: Tensor, y_pred: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    logits = ops.cast(labels.as_logits(y_pred), metric.dtype)
    if metric.multiclass and logits.shape[1] == 1:
        raise ValueError(
            f"{type(metric).__name__} needs one output per class, but the model has a single "
            "output. Use the binary metric."
        )
    truth, valid = labels.decode(y_true, logits.shape[1], exclusive=metric.multiclass)
    labels.check_count(truth, logits)
    return ops.cast(truth, metric.dtype), logits, valid
