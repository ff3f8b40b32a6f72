"""Carries out a plan: holds data out, builds the network, and trains it so that it can resume."""

import dataclasses
import functools
import math
import os
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import keras

from deel_style_lip import losses, models
from deel_style_lip.certificates import rounding
from deel_style_lip.certificates.certification import Certificate, certify
from deel_style_lip.data import statistics
from deel_style_lip.data.record import TrainingData
from deel_style_lip.data.rows import Rows
from deel_style_lip.models import families
from deel_style_lip.recipes import plans
from deel_style_lip.recipes.examples import Examples
from deel_style_lip.recipes.plans import Plan
from deel_style_lip.training.containers import Sequential
from deel_style_lip.training.resuming import BACKUP, resumable_fit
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
    y: Any = None,
    epsilon: float | None = None,
    recipe: str | Plan = "quick",
    *,
    classes: int | None = None,
    epochs: int | None = None,
    validation_data: Any = None,
    backup_dir: str | os.PathLike[str] | None = None,
    keep_backup: bool = False,
    progress: Progress | None = None,
    metadata: dict[str, Any] | None = None,
    seed: int = 0,
) -> Trained:
    """Trains a classifier for certified accuracy at the radius `epsilon`.

    Args:
        x: an array of rows, signals or images, in the units that the model is to take. Or a
            `tf.data.Dataset`, `keras.utils.PyDataset` or generator of `(x, y)` batches, which is
            read once, into a temporary file if it is large.
        y: the labels of an array: class numbers from 0, one-hot rows, or binary labels.
        epsilon: the L2 radius; by default a tenth of the data's spread.
        recipe: `"quick"`, `"best"`, `"paper"`, or a `Plan`.
        classes: how many there are, if `y` may lack the last ones or looks like a quantity.
        epochs: instead of the plan's.
        validation_data: `(x, y)` or a dataset. By default a tenth of each class is held out, up to
            about 2,000 samples in all.
        backup_dir: a folder in which to keep the state after each epoch. The same call then goes
            on from there, and ends on the weights of an unbroken run.
        keep_backup: as for `resumable_fit`.
        progress: called about ten times, with the epochs done, their total, and the certificate on
            the validation data.
        metadata: as for `Sequential`. The range and a digest of the inputs are added to it.
        seed: it is passed to `keras.utils.set_random_seed`.
    """
    seed = arguments.positive_integer("seed", seed, least=0)
    examples = Examples.of(x, y, classes, backup_dir)
    examples.check_classes(stated=classes is not None)
    record = TrainingData.of(examples.x)
    if validation_data is None:
        share = min(_VALIDATION_SHARE, _MOST_HELD_OUT / len(examples.x))
        examples, validation = examples.hold_out(share, seed)
    else:
        given = (
            validation_data
            if isinstance(validation_data, tuple | list)
            else (validation_data, None)
        )
        validation = Examples.of(given[0], given[1], examples.classes, backup_dir)
    x = examples.x
    epsilon = plans.default_epsilon(x) if epsilon is None else epsilon
    epsilon = arguments.positive_number("epsilon", epsilon)
    plan = recipe if isinstance(recipe, Plan) else plans.plan(x, epsilon, recipe)
    if epochs is not None:
        plan = dataclasses.replace(plan, epochs=arguments.positive_integer("epochs", epochs))
    _warn_of_an_offset(record, x.shape[1:], epsilon)

    keras.utils.set_random_seed(seed)
    metadata = {**record.to_metadata(), **(metadata or {})}
    model, trainer = _built(plan, x, examples.classes, epsilon, metadata)

    def validated(count: int | None = None) -> Certificate:
        return certify(model, validation.x.subset(slice(count)), validation.y[:count], float32=True)

    def report(done: int) -> None:
        every = math.ceil(plan.epochs / _PROGRESS_CALLS)
        if progress and (done in (1, plan.epochs) or done % every == 0):
            progress(done, plan.epochs, validated())

    validated(1)  # any error comes before the work
    options: dict[str, Any] = {
        "batch_size": plan.batch_size,
        "sample_weight": examples.balanced_weights(),
        "epochs": plan.epochs,
        "seed": seed,
        "settings": {**dataclasses.asdict(plan), "epsilon": epsilon},
        "callbacks": [_Epochs(report)],
    }
    resumable_fit(
        trainer, x, examples.y, backup_dir=backup_dir, keep_backup=True, verbose=0, **options
    )
    trained = Trained(model, validated(), epsilon, plan)
    if backup_dir is not None and not keep_backup:
        Path(backup_dir, BACKUP).unlink(missing_ok=True)
    return trained


class _Epochs(keras.callbacks.Callback):
    def __init__(self, report: Callable[[int], None]) -> None:
        super().__init__()
        self._report = report

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        _ = self.model  # reading it brings JAX's variables up to date
        self._report(epoch + 1)


def _warn_of_an_offset(record: TrainingData, shape: tuple[int, ...], epsilon: float) -> None:
    """A certificate allows for the rounding of the input itself, at both ends of a radius."""
    lost = 2 * rounding.unit("float32") * (record.magnitude or 0) * math.sqrt(math.prod(shape))
    if lost > epsilon / 100:
        warnings.warn(
            f"The inputs reach {max(-record.low, record.high):g}, where float32 is so coarse that "
            f"rounding takes {lost:.1g} or more off each radius, beside an epsilon of {epsilon:g}. "
            "Subtract a constant from each feature that lies far from 0.",
            stacklevel=3,
        )


def _built(
    plan: Plan, x: Rows, classes: int, epsilon: float, metadata: dict[str, Any] | None
) -> tuple[Sequential, Sequential]:
    """The model, and a compiled one that trains its weights."""
    shape = x.shape[1:]
    if plan.network in models.ARCHITECTURES:
        return _of_the_paper(plan, x, classes, epsilon, metadata)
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


def _of_the_paper(
    plan: Plan, x: Rows, classes: int, epsilon: float, metadata: dict[str, Any] | None
) -> tuple[Sequential, Sequential]:
    """Its learning rates are for pixels in [0, 1], so data far from that scale is brought to it."""
    scale, shape = statistics.spread(x) / families.SPREAD, x.shape[1:]
    unit = 1.0 if 1 / 32 < scale < 32 else families.nearest_power_of_two(scale)
    network = models.from_paper(
        plan.network,
        epsilon=epsilon / unit,
        input_shape=shape,
        classes=classes,
        learning_rate=plan.learning_rate,
        metadata=metadata,
    )
    if unit == 1:
        return network, network
    stack = [keras.layers.Rescaling(1 / unit), *network.layers]
    trainer = Sequential([keras.Input(shape), *stack])
    trainer.compile(network.optimizer, network.loss)
    return Sequential([keras.Input(shape), *stack], network.name, unit, metadata=metadata), trainer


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
