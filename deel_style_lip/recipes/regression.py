"""The Lipschitz constant of a regression, chosen on held-out parts of the training data."""

import dataclasses
import math
from collections.abc import Iterator

import keras
import numpy as np

from deel_style_lip.models import scaling
from deel_style_lip.recipes import networks
from deel_style_lip.recipes.examples import Examples
from deel_style_lip.recipes.plans import Plan
from deel_style_lip.recipes.trials import Trials, steps_of
from deel_style_lip.training.containers import Sequential

_MOST_TRIAL_SAMPLES = 20_000
_FOLDS, _ENOUGH_HELD_OUT = 4, 500  # folds are added until this many samples have been held out
_FACTORS = [2.0 ** (power * 2 / 3) for power in range(-3, 12)]  # on the slope of a plain line
_SLACK = 0.004  # the share of the variance that a smaller constant may leave unexplained


@dataclasses.dataclass(frozen=True, eq=False)
class Scale:
    """A network of constant 1 learns (y − `mean`)/(`constant`·`deviation`), with y flattened."""

    mean: np.ndarray
    deviation: np.ndarray
    constant: float = 1.0

    @classmethod
    def of(cls, y: np.ndarray) -> "Scale":
        flat = y.reshape(len(y), -1)
        if not (deviation := flat.std(axis=0)).any():
            raise ValueError("All the targets are equal, so there is nothing to learn.")
        return cls(
            flat.mean(axis=0), np.where(deviation, deviation, deviation[deviation > 0].min())
        )

    def inside(self, y: np.ndarray) -> np.ndarray:
        return ((y.reshape(len(y), -1) - self.mean) / (self.constant * self.deviation)).astype("f4")

    def around(self, network: Sequential, shape: tuple[int, ...]) -> Sequential:
        """The network, and then layers that give outputs of this shape in the targets' units."""
        back = scaling.normalising(self.mean, self.constant * self.deviation, invert=True)
        reshaping = [keras.layers.Reshape(shape)] * (len(shape) > 1)
        stack = [keras.Input(network.input_shape[1:]), *network.layers, *back, *reshaping]
        return Sequential(stack, network.name, metadata=network.metadata)


def chosen_scale(examples: Examples, plan: Plan, tolerance: np.ndarray | None, seed: int) -> Scale:
    """Trains briefly at rising constants, and keeps the smallest that does about as well as any.

    A smaller constant gives narrower intervals, and on little data it also generalises better.
    """
    scale = Scale.of(examples.y)
    if plan.constant is not None:
        return dataclasses.replace(scale, constant=plan.constant)
    order = np.random.default_rng(seed).permutation(len(examples.y))[:_MOST_TRIAL_SAMPLES]
    folds = np.array_split(order, min(_FOLDS, len(order)))
    folds = folds[: math.ceil(_ENOUGH_HELD_OUT / len(folds[0]))]
    steps = steps_of(plan, examples)
    _, trainer = networks.built(plan, examples, 1.0, tolerance, None, steps)
    trials = Trials(trainer, plan.batch_size, steps, seed)

    def squared_errors(trial: Scale) -> Iterator[np.ndarray]:
        for fold in folds:
            rest = examples.subset(np.setdiff1d(order, fold))
            trials.train(rest, trial.inside(rest.y))
            for part in np.array_split(fold, math.ceil(len(fold) / plan.batch_size)):
                misses = trainer.predict_on_batch(examples.x[part]) - trial.inside(examples.y[part])
                yield np.mean(np.square(misses * trial.constant), axis=1)

    # The slope of a line along one column, where each of a few columns has an equal spread.
    line = min(math.sqrt(math.prod(examples.x.shape[1:])), 5) / scaling.SPREAD
    errors: list[float] = []
    for factor in _FACTORS:
        trial = dataclasses.replace(scale, constant=line * factor)
        errors.append(float(np.concatenate(list(squared_errors(trial))).mean()))
        if len(errors) > 2 and min(errors[-2:]) > min(errors[:-2]) - _SLACK:
            break
    best = next(i for i, error in enumerate(errors) if error <= min(errors) + _SLACK)
    return dataclasses.replace(scale, constant=line * _FACTORS[best])
