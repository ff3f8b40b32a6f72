"""Foolbox's attacks, each turned into a search for the nearest input with another prediction.

Foolbox's steps and constants suit images in [0, 1]. So each input is attacked in coordinates of
its own, in which it lies at 0 and the nearest boundary at about 1, whatever the data's units
and tolerances.
"""

import copy
import math
import os
import types
from typing import Any

import numpy as np
from keras import ops

from deel_style_lip.attacks.victim import Victim
from deel_style_lip.backend import Tensor
from deel_style_lip.data import tolerances
from deel_style_lip.linalg import scores

ATTACKS = ("deepfool", "fgm", "pgd", "cw")

_LEAD = 8.0  # the prediction's lead in those coordinates, at which cross-entropy sees near rivals
_REACH = 1000.0  # the half-width of the box that Foolbox asks for
_ROUNDS = 8  # of the search over the radius of FGM and PGD
_HALVINGS = 16  # of the line from an input to its adversarial example
_PROBES = 4  # runs that measure the rounding of the logits

Bounds = tuple[float, float] | None


class Target:
    """A batch of inputs under attack.

    A rival class counts as having won only by a margin that rounding cannot undo, since a model
    rounds differently in a batch of another size.

    Args:
        model, inputs, predictions: what is attacked.
        bounds: the lowest and highest value that an input may take, if there are any.

    Attributes:
        tied: for each input, whether a rival's logit equals that of the prediction.
    """

    def __init__(
        self, model: Victim, inputs: np.ndarray, predictions: np.ndarray, bounds: Bounds
    ) -> None:
        self._model, self.inputs, self.predictions = model, inputs, predictions
        self._bounds = bounds
        self._origin = ops.convert_to_tensor(inputs)
        self.size = inputs[0].size
        logits = self._results(inputs)[0]
        self._own = (np.arange(logits.shape[1]) == predictions[:, None]).astype(logits.dtype)

        def lead(x: Tensor) -> Tensor:
            return scores.lead(self._own, model.run(x)[0])

        leads = np.abs(_array(lead(self._origin)))
        self.tied = leads == 0
        self._tolerance = model.reach(inputs)
        slopes = tolerances.distances(_array(ops.grad(lead)(self._origin)) * self._tolerance, None)
        sizes = tolerances.distances(inputs * (self._tolerance > 0), model.tolerance)
        typical = np.sqrt(np.mean(sizes**2)) or 1.0
        margins = np.maximum(self._margins(logits), self.tied * slopes * 1e-6 * typical)
        self._handicap = self._own * margins.astype(logits.dtype)[:, None]
        leads += 2 * margins
        with np.errstate(divide="ignore", invalid="ignore"):  # where the model is flat
            distances = np.nan_to_num(leads / slopes, nan=typical, posinf=typical)
        self.units = np.clip(distances, 1e-6 * typical, 10 * (typical + np.median(distances)))
        self._gains = _LEAD / np.maximum(np.maximum(leads, slopes * self.units), 1e-30)

    def stretched(self, factors: np.ndarray) -> "Target":
        """The same, in coordinates whose units are longer by these factors."""
        other = copy.copy(self)
        other.units = self.units * factors
        return other

    def points(self, offsets: Tensor) -> Tensor:
        """The inputs at these coordinates, of shape (batch, `size`)."""
        dtype = self.inputs.dtype.name
        moves = ops.cast(offsets, dtype) * self.units.astype(dtype)[:, None]
        points = self._origin + ops.reshape(moves, self.inputs.shape) * self._tolerance
        return points if self._bounds is None else ops.clip(points, *self._bounds)

    def scores(self, offsets: Tensor) -> Tensor:
        # Twice the margin, since an attack can stall on the very boundary that it aims at.
        z = self._model.run(self.points(offsets))[0] + 2 * self._handicap
        # Without the shift, the cast could merge two scores that differ.
        z = z - ops.stop_gradient(ops.max(z, axis=1, keepdims=True))
        return ops.cast(z * self._gains.astype(self._own.dtype)[:, None], "float32")

    def classes(self, points: Any) -> np.ndarray:
        """The model's prediction, where that is clearly another than at the input."""
        logits, final = self._results(points)
        clear = (logits + self._handicap).argmax(axis=1) != self.predictions
        clear &= np.isfinite(logits).all(axis=1)
        return np.where(clear, final.argmax(axis=1), self.predictions)

    def fooled(self, points: Any) -> np.ndarray:
        return self.classes(points) != self.predictions

    def _results(self, points: Any) -> list[np.ndarray]:
        return [_array(y) for y in self._model.run(ops.convert_to_tensor(points))]

    def _margins(self, logits: np.ndarray) -> np.ndarray:
        """Several times the logits' rounding. A change in an input's last digit draws that anew."""
        unit, rng = self._model.rounding, np.random.default_rng(0)
        noise = unit * np.abs(logits).max(axis=1)
        change = unit * self._model.movable(self.inputs)
        for _ in range(_PROBES):
            nearby = self.inputs * (1 + change * rng.choice([-1, 1], self.inputs.shape[1:]))
            changes = self._results(nearby.astype(self.inputs.dtype))[0] - logits
            noise = np.fmax(noise, np.abs(changes).max(axis=1))
        # Sums of 16-bit numbers are mostly taken in float32, so their order matters less.
        return (8 if unit < 1e-6 else 2) * np.maximum(noise, np.median(noise))


def nearest(name: str, target: Target, effort: float) -> np.ndarray:
    """The nearest adversarial example that this attack finds, or the input where it finds none."""
    os.environ.setdefault("GIT_PYTHON_REFRESH", "quiet")  # or Foolbox's import needs git
    from foolbox import attacks  # slow to import

    def steps(count: int) -> int:
        return math.ceil(count * effort)

    if name == "deepfool":
        points = _run(attacks.L2DeepFoolAttack(steps=steps(50)), target)
    elif name == "fgm":
        points = _smallest_radius(attacks.L2FastGradientAttack(), target)
    elif name == "pgd":
        descent = attacks.L2PGD(rel_stepsize=0.5, steps=steps(12), random_start=False)
        points = _smallest_radius(descent, target)
    else:
        # Adam moves every coordinate by about its step, in a space that the box scales.
        step = 0.05 / math.sqrt(target.size) / _REACH
        search = attacks.L2CarliniWagnerAttack(
            4, steps(80), step, initial_const=4 / _LEAD, abort_early=False
        )
        points = _run(search, target)
    return _drawn_in(target, points)


def where(condition: np.ndarray, if_true: np.ndarray, if_false: np.ndarray) -> np.ndarray:
    """Chooses whole samples."""
    return np.where(condition.reshape(-1, *[1] * (if_true.ndim - 1)), if_true, if_false)


def _run(search: Any, target: Target, **options: float) -> np.ndarray:
    import eagerpy
    from foolbox.types import Bounds

    class Model(types.SimpleNamespace):
        def __call__(self, offsets: Any) -> Any:
            return eagerpy.astensor(target.scores(offsets.raw))

    start = ops.zeros((len(target.inputs), target.size), "float32")
    # In the type of the backend's argmax: EagerPy cannot compare mixed types under NumPy 2.
    classes = ops.convert_to_tensor(target.predictions.astype(np.int64))
    offsets = search.run(Model(bounds=Bounds(-_REACH, _REACH)), start, classes, **options)
    return _array(target.points(offsets))


def _smallest_radius(search: Any, target: Target) -> np.ndarray:
    """Runs an attack of fixed radius, with a radius for each input that doubles, then bisects."""
    count = len(target.inputs)
    best, low, high = target.inputs, np.zeros(count), np.full(count, math.inf)
    radii = np.full(count, 1.05)
    for _ in range(_ROUNDS):
        points = _run(search, target.stretched(radii), epsilon=1.0)
        fooled = target.fooled(points)
        best = where(fooled, points, best)
        low, high = np.where(fooled, low, radii), np.where(fooled, radii, high)
        radii = np.where(np.isinf(high), 2 * low, (np.maximum(low, high / 2) + high) / 2)
    return best


def _drawn_in(target: Target, points: np.ndarray) -> np.ndarray:
    """Moves each adversarial example towards its input for as long as it stays one."""
    near, far = target.inputs, where(target.fooled(points), points, target.inputs)
    for _ in range(_HALVINGS):
        middle = near + (far - near) / 2
        fooled = target.fooled(middle)
        near, far = where(fooled, near, middle), where(fooled, middle, far)
    return far


def _array(tensor: Tensor) -> np.ndarray:
    return ops.convert_to_numpy(tensor)
