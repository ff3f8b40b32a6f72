"""Carries out a plan: holds data out, builds the network, and trains it so that it can resume."""

import dataclasses
import functools
import math
import os
from collections.abc import Callable
from typing import Any

import keras
import numpy as np

from deel_style_lip import losses, models
from deel_style_lip.certificates.certification import Certificate, certify
from deel_style_lip.certificates.classifier import MOST_CLASSES
from deel_style_lip.data import batches, labels, split
from deel_style_lip.models import families
from deel_style_lip.recipes import plans
from deel_style_lip.recipes.plans import Plan
from deel_style_lip.training.containers import Sequential
from deel_style_lip.training.resuming import resumable_fit
from deel_style_lip.user_io import arguments

_VALIDATION_SHARE, _MOST_HELD_OUT = 0.1, 2000
_WARM_UP = 0.03  # the share of the steps
_PROGRESS_CALLS = 10

Progress = Callable[[int, int, Certificate], None]


@dataclasses.dataclass(frozen=True, eq=False)
class Trained:
    """What `train` returns.

    Attributes:
        model: it takes inputs as they were given.
        validation: its certificate on the samples that were held out.
    """

    model: Sequential
    validation: Certificate
    epsilon: float
    plan: Plan


def train(
    x: Any,
    y: Any,
    epsilon: float | None = None,
    recipe: str | Plan = "quick",
    *,
    classes: int | None = None,
    epochs: int | None = None,
    validation_data: tuple[Any, Any] | None = None,
    backup_dir: str | os.PathLike[str] | None = None,
    progress: Progress | None = None,
    metadata: dict[str, Any] | None = None,
    seed: int = 0,
) -> Trained:
    """Trains a classifier for certified accuracy at the radius `epsilon`.

    Args:
        x: an array of rows, signals or images, in the units that the model is to take.
        y: class numbers from 0, one-hot rows, or binary labels.
        epsilon: the L2 radius; by default a tenth of the data's spread.
        recipe: `"quick"`, `"best"`, `"paper"`, or a `Plan`.
        classes: how many there are, if `y` may lack the last ones.
        epochs: instead of the plan's.
        validation_data: `(x, y)`. By default a tenth of each class is held out, up to about 2,000
            samples in all.
        backup_dir: a folder in which to keep the state after each epoch. The same call then goes
            on from there, and ends on the weights of an unbroken run.
        progress: called about ten times, with the epochs done, their total, and the certificate on
            the validation data.
        metadata: as for `Sequential`.
        seed: it is passed to `keras.utils.set_random_seed`.
    """
    seed = arguments.positive_integer("seed", seed, least=0)
    x, y, classes = _checked(x, y, classes)
    if validation_data is None:
        held = split.held_out(y, min(_VALIDATION_SHARE, _MOST_HELD_OUT / len(y)), seed)
        (x, y), validation_data = (x[~held], y[~held]), (x[held], y[held])
    epsilon = plans.default_epsilon(x) if epsilon is None else epsilon
    epsilon = arguments.positive_number("epsilon", epsilon)
    plan = recipe if isinstance(recipe, Plan) else plans.plan(x, epsilon, recipe)
    if epochs is not None:
        plan = dataclasses.replace(plan, epochs=arguments.positive_integer("epochs", epochs))

    keras.utils.set_random_seed(seed)
    model, trainer = _built(plan, x, classes, epsilon, metadata)
    certify(
        model, *(part[:1] for part in validation_data), float32=True
    )  # any error comes before the work

    def report(done: int) -> None:
        every = math.ceil(plan.epochs / _PROGRESS_CALLS)
        if progress and (done in (1, plan.epochs) or done % every == 0):
            progress(done, plan.epochs, certify(model, *validation_data, float32=True))

    options: dict[str, Any] = {
        "batch_size": plan.batch_size,
        "sample_weight": _weights(y),
        "epochs": plan.epochs,
        "seed": seed,
        "settings": {**dataclasses.asdict(plan), "epsilon": epsilon},
        "callbacks": [_Epochs(report)],
    }
    resumable_fit(trainer, x, y, backup_dir=backup_dir, verbose=0, **options)
    return Trained(model, certify(model, *validation_data, float32=True), epsilon, plan)


class _Epochs(keras.callbacks.Callback):
    def __init__(self, report: Callable[[int], None]) -> None:
        super().__init__()
        self._report = report

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        _ = self.model  # reading it brings JAX's variables up to date
        self._report(epoch + 1)


def _checked(x: Any, y: Any, classes: int | None) -> tuple[np.ndarray, np.ndarray, int]:
    x, y = np.asarray(x), np.asarray(y)
    if x.ndim < 2 or x.size == 0 or y.shape[:1] != x.shape[:1]:
        raise ValueError(
            "A recipe takes an array of samples and one label for each, but received the shapes "
            f"{x.shape} and {y.shape}."
        )
    if classes is None:
        numbered = y.size == len(y) and y.dtype.kind in "iuf" and np.isfinite(y).all()
        classes = max(2, int(y.max()) + 1) if numbered else max(2, y.size // len(y))
    if arguments.positive_integer("classes", classes, least=2) > MOST_CLASSES:
        raise ValueError(f"At most {MOST_CLASSES} classes can be certified, not {classes}.")
    y = labels.class_numbers(y, 1 if classes == 2 and y.size == len(y) else classes)
    if (y == y[0]).all():
        raise ValueError(f"Training needs two classes or more, but all labels are {y[0]}.")
    return batches.finite(x, "float32", 0), y, classes


def _weights(y: np.ndarray) -> np.ndarray | None:
    """A class weighs the root of its size: rare ones are heard, and common ones still lead."""
    counts = np.bincount(y)[y]
    if counts.max() < 2 * counts.min():
        return None
    return counts**-0.5 / np.mean(counts**-0.5)


def _built(
    plan: Plan, x: np.ndarray, classes: int, epsilon: float, metadata: dict[str, Any] | None
) -> tuple[Sequential, Sequential]:
    """The model, and a compiled one that trains its weights."""
    shape = x.shape[1:]
    if plan.network in models.ARCHITECTURES:
        model = models.from_paper(
            plan.network,
            epsilon=epsilon,
            input_shape=shape,
            classes=classes,
            learning_rate=plan.learning_rate,
            metadata=metadata,
        )
        return model, model
    builders = {
        "mlp": models.mlp,
        "convnet": functools.partial(models.convnet, filters=plan.filters),
    }
    family: Any = builders[arguments.one_of("network", plan.network, list(builders))]
    model = family(shape, classes, width=plan.width, depth=plan.depth, data=x, metadata=metadata)
    # The loss sees the units inside the model, so that nothing depends on those of the data.
    stack = [keras.Input(shape), *_shifts(shape, plan.shifted), model]
    trainer, radius = Sequential(stack, k_coef_lip=1 / model.k_coef_lip), epsilon / model.k_coef_lip
    steps = plan.epochs * math.ceil(len(x) / plan.batch_size)
    warm_up = math.ceil(_WARM_UP * steps)
    rate = keras.optimizers.schedules.CosineDecay(
        plan.learning_rate / 10,
        max(steps - warm_up, 1),
        warmup_target=plan.learning_rate,
        warmup_steps=warm_up,
    )
    loss = losses.RadiusLoss(plan.aim * radius, temperature=plan.temperature * radius)
    trainer.compile(keras.optimizers.Adam(rate), loss)
    return model, trainer


def _shifts(shape: tuple[int, ...], share: float) -> list[keras.Layer]:
    """Layers that move this share of the images by one pixel, on one axis or both."""
    if not arguments.fraction("shifted", share, zero=True):
        return []
    seen, reshaping = families.as_map(shape)
    if len(seen) != 3:
        raise ValueError(f"Only images can be shifted, but a sample has shape {shape}.")
    first = bool(reshaping) and len(shape) == 3  # whether the channels are
    # A move is uniform and is rounded, so each axis stays with a chance of 0.5 over the reach.
    reach = 0.5 / math.sqrt(1 - share)
    moving = keras.layers.RandomTranslation(
        reach / seen[0],
        reach / seen[1],
        fill_mode="nearest",
        interpolation="nearest",
        data_format="channels_first" if first else "channels_last",
    )
    return [moving] if len(shape) == 3 else [*reshaping, moving, keras.layers.Reshape(shape)]
