"""Short runs of training, by which a recipe chooses among settings."""

import math

import keras
import numpy as np

from deel_style_lip.data import pipelines
from deel_style_lip.recipes.examples import Examples
from deel_style_lip.recipes.plans import Plan

_MOST_STEPS = 500


class Trials:
    """Trains one compiled model again and again, each time from its first weights."""

    def __init__(self, trainer: keras.Model, batch_size: int, steps: int, seed: int) -> None:
        self._trainer, self._batch_size, self._steps, self._seed = trainer, batch_size, steps, seed
        trainer.optimizer.build(trainer.trainable_variables)
        self._start = [(v, v.numpy()) for v in (*trainer.variables, *trainer.optimizer.variables)]

    def train(self, examples: Examples, targets: np.ndarray) -> None:
        for variable, value in self._start:
            variable.assign(value)
        arrays = examples.x, targets, examples.balanced_weights()
        batches = pipelines.Shuffled(arrays, self._batch_size, self._seed, drop_remainder=False)
        data = batches.dataset(0, math.ceil(self._steps / batches.steps))
        self._trainer.fit(data, steps_per_epoch=self._steps, shuffle=False, verbose=0)


def steps_of(plan: Plan, examples: Examples) -> int:
    """The length of a trial, which is never above that of the whole run."""
    return min(_MOST_STEPS, plan.epochs * math.ceil(len(examples.y) / plan.batch_size))
