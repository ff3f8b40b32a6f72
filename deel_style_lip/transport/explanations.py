"""Counterfactuals: inputs moved along a classifier's gradient, into another class."""

import dataclasses
from collections.abc import Callable
from typing import Any

import keras
import numpy as np
from keras import ops

from deel_style_lip import backend
from deel_style_lip.backend import Tensor
from deel_style_lip.certificates import classifier
from deel_style_lip.data import labels
from deel_style_lip.linalg import scores
from deel_style_lip.program import lowering
from deel_style_lip.program.inference import Runner
from deel_style_lip.user_io import arguments

_CANDIDATES = 10  # the nearest rival is sought among this many, since each takes a backward pass


@dataclasses.dataclass(frozen=True, repr=False, eq=False)
class Counterfactuals:
    """Where each input was moved to, and what the model makes of it there.

    Attributes:
        points: the moved inputs, in the shape that the model takes.
        distances: the L2 length of each move.
        predictions: the class of each original input. With one output, 1 where it is positive.
        targets: the class that each was moved towards.
        reached: whether the model gives that class to the moved input.
    """

    points: np.ndarray
    distances: np.ndarray
    predictions: np.ndarray
    targets: np.ndarray
    reached: np.ndarray

    def __repr__(self) -> str:
        return (
            f"<{len(self.points)} counterfactuals: {self.reached.mean():.2%} reach their target, "
            f"median distance {np.median(self.distances):.4g}>"
        )


def counterfactuals(
    model: keras.Layer,
    x: Any,
    t: float = 2.0,
    *,
    target: Any = None,
    clip: tuple[float, float] | None = None,
    batch_size: int | None = None,
) -> Counterfactuals:
    """Moves each input to x − t·f(x)∇f(x)/‖∇f(x)‖², with f the lead of its class on the target.

    A model that is optimal for hKR has ‖∇f‖ = 1, and −f∇f points along the transport plan
    (Serrurier et al., 2021, Proposition 1). For any other model, the division keeps the step in
    the units of the input. An input stays where it is if it is in its target class, or ∇f is 0.

    Args:
        model: a classifier with one input and one output. It need not have a bound. A final
            sigmoid or softmax is left out.
        x: an array or a batched dataset, as for `certify`. Labels in a dataset are ignored.
        t: how far to go. For a linear model 1 lands on the boundary, and 2 on the mirror image.
        target: the class to move towards: one number, or a label for each input. By default it is
            the rival with the least f/‖∇f‖, among the ten with the highest logits.
        clip: the lowest and the highest value that a moved input may hold, as for pixels.
        batch_size: how many inputs to run at once; by default chosen from the model's size.

    >>> model = keras.Sequential([keras.Input((2,)), keras.layers.Softmax()])
    >>> counterfactuals(model, [[3.0, 1.0]]).points
    array([[1., 3.]], dtype=float32)
    """
    t = arguments.positive_number("t", t, zero=True)
    limits = _limits(clip)
    program = lowering.lower_to_run(model)
    _, outputs = classifier.ends(program)
    program, _ = classifier.logits_of(program)
    chosen = None if target is None else _classes(target, outputs)

    def logits(inputs: Tensor) -> Tensor:
        return scores.per_class(backend.widened(*program.run(inputs)))

    parts, done = [], 0
    for (inputs, *_), values in Runner(logits, program).over_batches(x, None, batch_size):
        if not (finite := np.isfinite(values).all(axis=1)).all():
            raise ValueError(f"The logits of input {done + finite.argmin()} are not finite.")
        if chosen is None:  # a stable sort puts the predicted class first
            rivals = np.argsort(-values, axis=1, kind="stable")[:, 1 : 1 + _CANDIDATES]
        elif chosen.ndim == 0:
            rivals = np.full((len(inputs), 1), chosen)
        else:
            rivals = chosen[done : done + len(inputs), None]
            if len(rivals) < len(inputs):
                raise ValueError(f"`target` has {len(chosen)} labels, but there are more inputs.")
        with backend.full_precision():
            parts.append(_moved(logits, inputs, values, rivals, t, limits))
        done += len(inputs)
    if chosen is not None and chosen.ndim and len(chosen) != done:
        raise ValueError(f"`target` has {len(chosen)} labels, but there are {done} inputs.")
    return Counterfactuals(*map(np.concatenate, zip(*parts, strict=True)))


def _moved(
    logits: Callable[[Tensor], Tensor],
    inputs: np.ndarray,
    values: np.ndarray,
    rivals: np.ndarray,
    t: float,
    limits: tuple[float, float],
) -> tuple[np.ndarray, ...]:
    """The fields of `Counterfactuals` for one batch, each input going to its nearest rival."""
    predictions, rows = values.argmax(axis=1), np.arange(len(inputs))
    start = inputs.reshape(len(inputs), -1)
    nearest, targets = np.full(len(inputs), np.inf), rivals[:, 0].copy()
    steps = np.zeros(start.shape)
    for rival in rivals.T:
        leads = values[rows, predictions].astype(np.float64) - values[rows, rival]
        gradients = _lead_gradients(logits, inputs, predictions, rival)
        with np.errstate(all="ignore"):  # a gradient of 0 gives no distance that is closer
            norms = np.linalg.norm(gradients, axis=1)
            distances = np.where(np.isfinite(norms), leads / norms, np.inf)
        closer = distances < nearest
        nearest[closer], targets[closer] = distances[closer], rival[closer]
        steps[closer] = gradients[closer] * (distances[closer] / norms[closer])[:, None]

    largest = np.finfo(inputs.dtype).max
    ends = np.clip(start - t * steps, *np.clip(limits, -largest, largest)).astype(inputs.dtype)
    points = ends.reshape(inputs.shape)
    landed = ops.convert_to_numpy(ops.argmax(logits(ops.convert_to_tensor(points)), axis=1))
    lengths = np.linalg.norm(ends.astype(np.float64) - start, axis=1)
    return points, lengths, predictions, targets, landed == targets


def _lead_gradients(
    logits: Callable[[Tensor], Tensor], inputs: np.ndarray, ahead: np.ndarray, behind: np.ndarray
) -> np.ndarray:
    """The gradient of one class's logit less another's, as a float64 row for each input."""

    def lead(point: Tensor) -> Tensor:
        z = logits(point)
        first, second = (ops.one_hot(c, z.shape[1], dtype=z.dtype) for c in (ahead, behind))
        return scores.own(first - second, z)

    gradients = ops.convert_to_numpy(ops.grad(lead)(ops.convert_to_tensor(inputs)))
    return gradients.reshape(len(inputs), -1).astype(np.float64)


def _classes(target: Any, outputs: int) -> np.ndarray:
    """Class numbers: a scalar for all the inputs, or one for each."""
    try:
        numbers = labels.class_numbers(np.atleast_1d(target), outputs).astype(np.intp)
    except ValueError as error:
        raise ValueError(f"In `target`: {error}") from None
    return numbers if np.ndim(target) else numbers.reshape(())


def _limits(clip: Any) -> tuple[float, float]:
    if clip is None:
        return -np.inf, np.inf
    ends = np.asarray(clip)
    if ends.shape != (2,) or ends.dtype.kind not in "iuf" or not ends[0] < ends[1]:
        raise ValueError(f"`clip` must be two numbers, the lower first, but received {clip!r}.")
    return float(ends[0]), float(ends[1])
