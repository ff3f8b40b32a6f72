"""Makes the metrics that have a threshold decide as the loss of their output does."""

from typing import Any

import keras
from keras import metrics, tree

from deel_style_lip.backend import internals
from deel_style_lip.layers import FrobeniusDense, SpectralDense
from deel_style_lip.losses.base import LipschitzLoss
from deel_style_lip.metrics import FromLogits, SignAccuracy
from deel_style_lip.program.heads import by_output

_DENSE = (FrobeniusDense, SpectralDense, keras.layers.Dense)
_ON_PROBABILITIES = (
    metrics.AUC,
    metrics.BinaryAccuracy,
    metrics.BinaryIoU,
    metrics.FalseNegatives,
    metrics.FalsePositives,
    metrics.FBetaScore,
    metrics.Precision,
    metrics.PrecisionAtRecall,
    metrics.Recall,
    metrics.RecallAtPrecision,
    metrics.SensitivityAtSpecificity,
    metrics.SpecificityAtSensitivity,
    metrics.TrueNegatives,
    metrics.TruePositives,
)


def adapted(model: keras.Model, losses: Any, given: Any) -> Any:
    """The `metrics` or `weighted_metrics` of `compile`, for a model that has these losses."""
    graph, leaves = internals.functional_of(model) or model, tree.flatten(given)
    numbers = by_output(graph, tree.pack_sequence_as(given, list(range(len(leaves)))))
    decisions: list[set[str | None]] = [set() for _ in leaves]
    outputs = zip(numbers, by_output(graph, losses), output_widths(model), strict=True)
    for own_numbers, own_losses, width in outputs:
        own = {_decision(loss, width) for loss in tree.flatten(own_losses) if loss is not None}
        for number in tree.flatten(own_numbers):
            if number is not None:
                decisions[number] |= own
    return tree.pack_sequence_as(given, list(map(_adapted, leaves, decisions)))


def ignored_label(losses: Any) -> int | None:
    """That of a model's one loss, if that is ours."""
    loss, *others = tree.flatten(losses) or [None]
    return loss.ignore_class if isinstance(loss, LipschitzLoss) and not others else None


def output_widths(model: keras.Model) -> list[int | None]:
    """The number of logits of each output, where that is known yet."""
    if (graph := internals.functional_of(model)) is not None:
        return [y.shape[-1] if y.ndim > 1 else 1 for y in graph.outputs]
    dense = [layer for layer in model.layers if not isinstance(layer, keras.layers.Activation)][-1:]
    return [dense[0].units if dense and isinstance(dense[0], _DENSE) else None]


def _decision(loss: Any, width: int | None) -> str | None:
    """How a loss of ours reads its output: by `"sign"` or by the `"largest"`."""
    if not issubclass(loss if isinstance(loss, type) else type(loss), LipschitzLoss):
        return None
    return "largest" if loss.multiclass and width != 1 else "sign"


def _adapted(metric: Any, decisions: set[str | None]) -> Any:
    if metric is None or decisions <= {None}:
        return metric
    accuracy = isinstance(metric, str) and metric.lower() in ("accuracy", "acc")
    made = None if accuracy or metric in ("crossentropy", "ce") else metrics.get(metric)
    if not (accuracy or isinstance(made, _ON_PROBABILITIES) or made is metrics.binary_accuracy):
        return metric
    if len(decisions) > 1:
        raise ValueError(
            f"The losses decide in different ways, and it is not clear which one the metric "
            f"{metric!r} goes with. Give `loss` and `metrics` one entry for each output, or pass "
            "`deel_style_lip.metrics.SignAccuracy()` or `FromLogits(metric)` yourself."
        )
    by_sign = decisions == {"sign"}
    if accuracy:
        return SignAccuracy(metric) if by_sign else metric
    name = metric if isinstance(metric, str) else None
    if by_sign and isinstance(made, metrics.FBetaScore) and made.threshold is None:
        made = made.from_config({**made.get_config(), "threshold": 0.5})  # in place of an argmax
    return FromLogits(made, not by_sign, name)
