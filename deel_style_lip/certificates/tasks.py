"""Works out which task a model is for, and asks where its outputs could be read in two ways."""

from typing import Any

import keras

from deel_style_lip.certificates import classifier
from deel_style_lip.data.task import TASKS, Settings
from deel_style_lip.losses.base import LipschitzLoss
from deel_style_lip.program.steps import Program
from deel_style_lip.user_io import arguments

# Keras's losses, by their names in lower case and without underscores.
_REGRESSION = """meansquarederror meanabsoluteerror meanabsolutepercentageerror huber logcosh
    poisson meansquaredlogarithmicerror cosinesimilarity"""
_ON_PROBABILITIES = "binarycrossentropy binaryfocalcrossentropy dice tversky"
_SEPARATE_LABELS = f"{_ON_PROBABILITIES} hinge squaredhinge"


def chosen(model: keras.Layer, program: Program, settings: Settings) -> str:
    """The task that the user names or the model records, or else that its loss or end shows."""
    if len(program.outputs) != 1 or len(program.outputs[0].shape) < 2:
        raise ValueError(
            f"A certificate is for one output of shape (batch, …), but model {program.name!r} has "
            f"outputs of shape {[y.shape for y in program.outputs]}. For one of several, certify "
            "`keras.Model(model.inputs, model.outputs[i])`."
        )
    if settings.task is not None:
        return arguments.one_of("task", settings.task, TASKS)
    shape, (_, end) = program.outputs[0].shape, classifier.last_step(program)
    several, one_class = shape[-1] != 1, "classes" if len(shape) == 2 else "pixels"
    kinds = set(map(_kind, _losses(model)))
    if settings.threshold is not None:
        return "labels" if several else one_class
    if several and end and "softmax" in end:
        return one_class  # a softmax chooses one class, whatever it was trained with
    if "regression" in kinds:
        return "regression"
    if "labels" in kinds:
        return "labels" if several else one_class
    if "classes" in kinds or (not several and end):
        return one_class
    if several and (step := classifier.probabilities_in(program, "sigmoid")):
        doubt = f"ends in the sigmoids of {step.call.name!r}, which may be separate labels"
    elif one_class == "pixels":
        doubt = f"has an output of shape {shape}, and no loss that says what it is"
    else:
        return one_class
    raise ValueError(
        f"Model {model.name!r} {doubt}. Pass `task=` (--task in the command): "
        f'"{one_class}" if the largest output wins, "labels" if each is a yes or a no, or '
        '"regression" if each is a quantity.'
    )


def check_zero_is_the_threshold(model: keras.Layer, program: Program, task: str | None) -> None:
    """Raises `ValueError` if the raw outputs may be probabilities, and so be decided elsewhere."""
    if source := classifier.probabilities_in(program):
        doubt = f"has an output that comes from the probabilities of {source.call.name!r}"
    elif task != "classes" and any(map(_takes_probabilities, _losses(model))):
        doubt = "is compiled with a loss that takes its output for a probability, decided at 0.5"
    else:
        return
    raise ValueError(
        f"Model {model.name!r} {doubt}, so its threshold is not known. Pass `threshold=` "
        "(--threshold in the command), or end the model with logits or a sigmoid."
    )


def ignored_label(model: keras.Layer, settings: Settings) -> int | None:
    """The one that the user names or the model records, or else that of its loss."""
    if settings.ignore_class is not None:
        return arguments.optional_integer("ignore_class", settings.ignore_class)
    return next((getattr(loss, "ignore_class", None) for loss in _losses(model)), None)


def _losses(model: keras.Layer) -> list[Any]:
    compiled = keras.tree.flatten(model.loss) if getattr(model, "compiled", False) else []
    return [keras.losses.get(loss) for loss in compiled if loss is not None]


def _kind(loss: Any) -> str | None:
    """The task that a loss trains for. For one output, `"labels"` and `"classes"` are the same."""
    if isinstance(loss, LipschitzLoss):
        return "classes" if loss.multiclass else "labels"
    if (name := _keras_name(loss)) in _REGRESSION.split():
        return "regression"
    if name in _SEPARATE_LABELS.split():
        return "labels"
    return "classes" if "categorical" in name else None


def _takes_probabilities(loss: Any) -> bool:
    from_logits = isinstance(loss, keras.Loss) and loss.get_config().get("from_logits", False)
    return _keras_name(loss) in _ON_PROBABILITIES.split() and not from_logits


def _keras_name(loss: Any) -> str:
    kinds = type(loss).__mro__ if isinstance(loss, keras.Loss) else [loss]
    names = (
        kind.__name__ for kind in kinds if getattr(kind, "__module__", "").startswith("keras.")
    )
    return next(names, "").lower().replace("_", "")
