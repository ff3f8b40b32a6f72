"""The decision that a user takes from a model's outputs, as a choice among scores.

Each task comes down to one rule: the largest score along a last axis wins. A label, or a single
output, is a choice between the scores 0 and its logit less the threshold.
"""

import dataclasses
import math
from typing import Any

import keras
import numpy as np
from keras import ops
from scipy import special

from deel_style_lip import backend
from deel_style_lip.backend import Shape, Tensor
from deel_style_lip.certificates import classifier, rounding, tasks
from deel_style_lip.core.operators import layout
from deel_style_lip.data import targets
from deel_style_lip.data.encoding import class_names
from deel_style_lip.data.schema import Schema
from deel_style_lip.data.task import Settings
from deel_style_lip.linalg import scores
from deel_style_lip.program.primitives.groups import Distributed, Softmax
from deel_style_lip.program.steps import Program, Step

# A lead of this many roundings of 1 survives a softmax, or a sigmoid that is compared with 0.5.
_SQUASHING_ROUNDINGS = 24
_SIGMOID_ROUNDINGS = 8  # its error in any runtime, with the rounding of a threshold


@dataclasses.dataclass(frozen=True, eq=False)
class Decision:
    """Make one with `Decision.of`.

    Attributes:
        task: one of `TASKS`.
        program: the steps up to the logits, which for a regression are its outputs.
        outputs: the number of logits behind one prediction.
        squashing: the name of a final softmax or sigmoid that was set aside.
        threshold: what the model's own outputs are compared with, if the user said.
        offset: the same, as a logit.
        tie: the lead that the squashing, or the rounding of the threshold, may undo.
        channels_first: whether the model's output has the classes on axis 1. The logits do not.
        names: of the classes; or of the outputs, for labels and regression.
        ignore_class: a label that stands for none.
        is_of_a_table: whether labels are the values of a column, and so may be missing.
    """

    task: str
    program: Program
    outputs: int = 1
    squashing: str | None = None
    threshold: np.ndarray | None = None
    offset: Any = 0.0
    tie: Any = 0.0
    channels_first: bool = False
    names: list[str] | None = None
    ignore_class: int | None = None
    is_of_a_table: bool = False

    @classmethod
    def of(cls, model: keras.Layer, program: Program, settings: Settings) -> "Decision":
        """It raises `ValueError` where the decision is in doubt, or does not fit the model."""
        task = tasks.chosen(model, program, settings)
        found = cls(task, program)
        if task == "classes":
            found = cls(task, program, classifier.output_count(program))
        if task == "pixels":
            found = found._for_maps()
        if task != "regression" and found.by_entry:
            found = found._by_threshold(model, settings)
        elif settings.threshold is not None:
            raise ValueError(
                f"A `threshold` is for labels or for a classifier of one output, but the task is "
                f"{task!r} and the output has the shape {found.shape}."
            )
        elif task != "regression":
            found = found._without_softmax()
        if found.channels_first:
            found = found._with_channels_last()
        count = found.classes if task in ("classes", "pixels") else found.shape[-1]
        return dataclasses.replace(
            found,
            names=None if settings.names is None else class_names(settings.names, count or 0),
            ignore_class=tasks.ignored_label(model, settings),
            is_of_a_table=Schema.of_model(model) is not None,
        )

    @property
    def shape(self) -> Shape:
        """That of a batch of logits."""
        return self.program.outputs[0].shape

    @property
    def by_entry(self) -> bool:
        """Whether each logit is judged alone, and not against the others."""
        return self.outputs == 1

    @property
    def classes(self) -> int:
        """The number of scores among which a prediction is chosen."""
        return max(self.outputs, 2)

    @property
    def score_axes(self) -> int:
        """The number of axes of one sample's scores."""
        return len(self.shape) - (self.task in ("classes", "pixels"))

    def check_task(self, user: str, *allowed: str) -> None:
        """Raises `ValueError` if the task is not one of those that this function is for."""
        if self.task not in allowed:
            raise ValueError(
                f"{user} is for {' or '.join(allowed)}, but the task of model "
                f"{self.program.name!r} "
                f'is {self.task}. If its largest output is its prediction, pass `task="classes"`.'
            )

    def beside_scores(self, by_logit: Any) -> Any:
        """Values that broadcast to the logits, so that they broadcast to the scores."""
        return by_logit if self.task in ("classes", "pixels") else np.asarray(by_logit)[..., None]

    def scores(self, logits: Tensor, offset: Any = None) -> Tensor:
        """Of shape (batch, …, `classes`). `offset` replaces the decision's own."""
        offset = self.offset if offset is None else offset
        if np.any(offset):
            logits = logits - np.asarray(offset, backend.dtype_of(logits))
        if self.task in ("labels", "regression"):
            logits = ops.expand_dims(logits, -1)
        return scores.per_class(logits)

    def probabilities(self, logits: Tensor, temperature: float) -> Tensor:
        """The softmax of the scores or, for labels, the probability of a yes."""
        shares = ops.softmax(self.scores(ops.convert_to_tensor(logits), offset=0) / temperature)
        return shares[..., 1] if self.task == "labels" else shares

    def truth(self, y: np.ndarray | None, shape: tuple[int, ...]) -> np.ndarray | None:
        """A batch of a user's labels or targets, laid out as predictions of this shape."""
        if y is None:
            return None
        if self.task == "regression":
            return targets.quantities(y, shape)
        if self.task == "labels":
            return targets.yes_or_no(y, shape, self.ignore_class)
        if self.names and targets.are_names(y, self.names if self.is_of_a_table else ()):
            y = targets.by_name(y, self.names, self.ignore_class)
            return targets.classes(y, shape, self.classes, None, gaps=True)
        if self.channels_first and y.ndim > len(shape):
            y = np.moveaxis(y, 1, -1)
        return targets.classes(y, shape, self.outputs, self.ignore_class, self.is_of_a_table)

    def _for_maps(self) -> "Decision":
        last, name = classifier.last_step(self.program)
        behind = self.program.until(*last.inputs) if last and name else self.program
        first = _is_to_channels_first(classifier.last_step(behind)[0])
        if last and name and "softmax" in name:
            class_axis = _softmax_axis(last)
            is_clear = class_axis == len(self.shape) - 1 or (first and class_axis == 1)
            first = first and class_axis == 1
        else:
            is_clear = first or not any(map(_is_to_channels_first, self.program.steps))
        found = dataclasses.replace(
            self, outputs=self.shape[1 if first else -1] or 0, channels_first=first
        )
        if len(self.shape) < 3 or not is_clear or not 0 < found.outputs <= scores.MOST_IN_A_TABLE:
            raise ValueError(
                f"Pixels need an output of shape (batch, …, classes), with at most "
                f"{scores.MOST_IN_A_TABLE} classes and any softmax along them, or a last "
                f"layer that has its channels first. Model {self.program.name!r} has the shape "
                f"{self.shape}."
            )
        return found

    def _with_channels_last(self) -> "Decision":
        last, _ = classifier.last_step(self.program)
        if last is None or not _is_to_channels_first(last) or np.ndim(self.offset):
            raise ValueError(
                f"Model {self.program.name!r} has its channels first, so its pixels must end with "
                "logits, a softmax, or the sigmoid of one channel at one threshold."
            )
        return dataclasses.replace(self, program=self.program.until(*last.inputs))

    def _without_softmax(self) -> "Decision":
        """Sigmoids of several classes stay, since in float32 they can tie distant logits."""
        last, name = classifier.last_step(self.program)
        return self._before(last, name) if last and name and "softmax" in name else self

    def _before(self, last: Step, name: str) -> "Decision":
        tie = _SQUASHING_ROUNDINGS * rounding.unit("float32")
        return dataclasses.replace(
            self, program=self.program.until(*last.inputs), squashing=name, tie=tie
        )

    def _by_threshold(self, model: keras.Layer, settings: Settings) -> "Decision":
        last, name = classifier.last_step(self.program)
        if last and name and "softmax" in name and self.task != "labels":
            raise ValueError(
                f"Layer {last.call.name!r} is a softmax of one output, which is constant."
            )
        if settings.threshold is None:
            if last and name and "sigmoid" in name:
                return self._before(last, name)
            tasks.check_zero_is_the_threshold(model, self.program, settings.task)
            return self
        threshold, u = self._checked(settings.threshold), rounding.unit("float32")
        found = dataclasses.replace(self, threshold=threshold, offset=threshold)
        if last is None or name != "sigmoid":
            return dataclasses.replace(found, tie=4 * u * np.abs(threshold) + 1e-37)
        if not ((threshold > 0) & (threshold < 1)).all():
            raise ValueError(
                f"Model {model.name!r} ends in a sigmoid, so `threshold` is a probability "
                f"between 0 and 1, but received {settings.threshold!r}."
            )
        below, offset, above = (
            special.logit(np.clip(threshold + side * _SIGMOID_ROUNDINGS * u, 0, 1))
            for side in (-1, 0, 1)
        )
        tie = np.maximum(above - offset, offset - below) + 4 * u * np.abs(offset)
        return dataclasses.replace(found._before(last, name), offset=offset, tie=tie)

    def _checked(self, threshold: Any) -> np.ndarray:
        try:
            values = np.array(threshold, np.float64)
        except (TypeError, ValueError):
            values = np.array(math.nan)
        count = self.shape[-1] if self.task == "labels" else 1
        if values.shape not in ((), (1,), (count,)) or not (np.abs(values) < 1e38).all():
            raise ValueError(
                f"`threshold` must be a finite number, or one for each label, but is {threshold!r}."
            )
        return values.reshape(()) if values.size == 1 else values


def _is_to_channels_first(step: Step | None) -> bool:
    return step is not None and getattr(step.primitive, "function", None) is layout.channels_first


def _softmax_axis(step: Step) -> int | None:
    primitive, depth = step.primitive, 0
    while isinstance(primitive, Distributed):
        primitive, depth = primitive.inner, depth + 1
    assert isinstance(primitive, Softmax)
    return primitive.axes[0] + depth if len(primitive.axes) == 1 else None
