"""Which decision a user takes from a model's outputs. Only the choice of one class is certified."""

from typing import Any

import keras

from deel_style_lip.certificates import classifier
from deel_style_lip.losses.base import LipschitzLoss
from deel_style_lip.program.steps import Program
from deel_style_lip.user_io import arguments

# Keras's losses, by their names in lower case and without underscores.
_REGRESSION = """meansquarederror meanabsoluteerror meanabsolutepercentageerror huber logcosh
    poisson meansquaredlogarithmicerror cosinesimilarity"""
_ON_PROBABILITIES = "binarycrossentropy binaryfocalcrossentropy dice tversky"
_SEPARATE_LABELS = f"{_ON_PROBABILITIES} hinge squaredhinge"


def check_classes(
    model: keras.Layer, logits: Program, squashing: str | None, task: str | None
) -> None:
    """Raises `ValueError` if the outputs may not be a classifier's, unless `task` says so."""
    if task is not None:
        arguments.one_of("task", task, ("classes",))
    elif doubt := _doubt(model, logits, squashing):
        raise ValueError(
            f"Model {model.name!r} {doubt}, and only the choice of one class can be certified. If "
            "its prediction is its largest output, or the sign of its only one, pass "
            '`task="classes"` (--task classes in the command).'
        )


def _doubt(model: keras.Layer, logits: Program, squashing: str | None) -> str | None:
    several = classifier.output_count(logits) > 1
    if squashing and several:
        return None  # a softmax chooses one class, whatever it was trained with
    compiled = keras.tree.flatten(model.loss) if getattr(model, "compiled", False) else []
    losses = [keras.losses.get(loss) for loss in compiled if loss is not None]
    for loss in losses:
        name = _keras_name(loss)
        if name in _REGRESSION.split():
            return "is compiled with a loss for regression"
        binary = isinstance(loss, LipschitzLoss) and not loss.multiclass
        if several and (binary or name in _SEPARATE_LABELS.split()):
            return "is compiled with a loss that takes each output for a label of its own"
        if name in _ON_PROBABILITIES.split() and not (squashing or _from_logits(loss)):
            return "is compiled with a loss that takes its output for a probability, decided at 0.5"
    one_class = any(
        "categorical" in _keras_name(loss) or getattr(loss, "multiclass", False) for loss in losses
    )
    if several and not one_class and (step := classifier.probabilities_in(logits, "sigmoid")):
        return f"ends in the sigmoids of {step.call.name!r}, which may be separate labels"
    return None


def _keras_name(loss: Any) -> str:
    kinds = type(loss).__mro__ if isinstance(loss, keras.Loss) else [loss]
    names = (
        kind.__name__ for kind in kinds if getattr(kind, "__module__", "").startswith("keras.")
    )
    return next(names, "").lower().replace("_", "")


def _from_logits(loss: Any) -> bool:
    return isinstance(loss, keras.Loss) and loss.get_config().get("from_logits", False)
