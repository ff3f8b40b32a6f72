"""The network of a plan, and the compiled model that trains it."""

import functools
import math
from typing import Any

import keras
import numpy as np

from deel_style_lip import losses, models
from deel_style_lip.data import statistics, targets
from deel_style_lip.data.rows import Rows
from deel_style_lip.dro.verifiable import VerifiableModel
from deel_style_lip.models import families, scaling
from deel_style_lip.recipes.examples import Examples
from deel_style_lip.recipes.plans import Plan
from deel_style_lip.training.containers import Sequential
from deel_style_lip.user_io import arguments

_WARM_UP = 0.03  # the share of the steps
_PIXELS_THAT_SHARE = 9  # about how many of an image's pixels an attack may turn


def built(
    plan: Plan,
    examples: Examples,
    epsilon: float,
    tolerance: np.ndarray | None,
    metadata: dict[str, Any] | None,
    steps: int | None = None,
) -> tuple[Any, keras.Model]:
    """The model, and a compiled one that trains its weights in this many steps, or the plan's."""
    x, classes, shape = examples.x, examples.classes, examples.x.shape[1:]
    is_for_classes = plan.network in models.ARCHITECTURES or plan.network == "relu_network"
    if (plan.network == "unet") != (examples.task == "pixels") or (
        is_for_classes and examples.task != "classes"
    ):
        raise ValueError(f"The network {plan.network!r} is not for the task {examples.task!r}.")
    if plan.network in models.ARCHITECTURES:
        if tolerance is not None:
            raise ValueError("The paper's networks take no tolerances, and so no tables.")
        return _of_the_paper(plan, x, classes, epsilon, metadata)
    dense: dict[str, Any] = {"width": plan.width, "depth": plan.depth}
    builders = {
        "mlp": functools.partial(models.mlp, **dense),
        "convnet": functools.partial(models.convnet, filters=plan.filters, **dense),
        "relu_network": functools.partial(
            models.relu_network, filters=plan.filters, stages=plan.stages, **dense
        ),
        "rnn": functools.partial(models.rnn, units=plan.width, **dense),
        "unet": functools.partial(models.unet, filters=plan.filters, stages=plan.stages),
    }
    family: Any = builders[arguments.one_of("network", plan.network, list(builders))]
    model = family(shape, classes, data=x, tolerance=tolerance, metadata=metadata)
    steps = steps or plan.epochs * math.ceil(len(x) / plan.batch_size)
    warm_up = math.ceil(_WARM_UP * steps)
    rate = keras.optimizers.schedules.CosineDecay(
        plan.learning_rate / 10,
        max(steps - warm_up, 1),
        warmup_target=plan.learning_rate,
        warmup_steps=warm_up,
    )
    # The loss sees the units inside the model, so that nothing depends on those of the data.
    unit, shifts = model.k_coef_lip, _shifts(shape, plan.shifted)
    loss: keras.Loss
    if plan.network == "relu_network":
        trainer: keras.Model = VerifiableModel(
            Sequential([keras.Input(shape), model], k_coef_lip=1 / unit)
            if tolerance is None
            else _for_divided_inputs(model, statistics.mean(x) / attack_units(plan, x, tolerance)),
            plan.aim * epsilon,
            plan.strength,
            augmentation=keras.Sequential([keras.Input(shape), *shifts]) if shifts else None,
        )
        loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    else:
        trainer = Sequential([keras.Input(shape), *shifts, model], k_coef_lip=1 / unit)
        radius = epsilon / unit
        if examples.task == "pixels":  # one change of that size is shared among them all
            radius /= math.sqrt(_PIXELS_THAT_SHARE)
        loss = losses.RadiusLoss(
            plan.aim * radius,
            temperature=plan.temperature * radius,
            multi_label=examples.task == "labels",
            ignore_class=None if examples.ignore_class is None else targets.UNLABELLED,
        )
        loss = keras.losses.MeanSquaredError() if examples.task == "regression" else loss
    trainer.compile(keras.optimizers.Adam(rate), loss)
    return model, trainer


def attack_units(plan: Plan, x: Rows, tolerance: np.ndarray | None) -> Any:
    """What the trainer's inputs are divided by, so that its attack counts in tolerances."""
    return scaling.units_and_spread(x, tolerance)[0] if plan.network == "relu_network" else 1.0


def _for_divided_inputs(model: Sequential, mean: np.ndarray) -> Sequential:
    """The same weights, for inputs in `attack_units` that have this mean.

    It replaces the model's own scaling. To undo the division in front of that would make the
    penalty, which is a product of norms, grow with the ratio of the largest unit to the smallest.
    """
    start = [type(layer) for layer in model.layers].index(keras.layers.Normalization) + 1
    centring = scaling.normalising(mean, model.k_coef_lip)
    return Sequential([keras.Input(mean.shape), *centring, *model.layers[start:]])


def _of_the_paper(
    plan: Plan, x: Rows, classes: int, epsilon: float, metadata: dict[str, Any] | None
) -> tuple[Sequential, Sequential]:
    """Its learning rates are for pixels in [0, 1], so data far from that scale is brought to it."""
    scale, shape = statistics.spread(x) / scaling.SPREAD, x.shape[1:]
    unit = 1.0 if 1 / 32 < scale < 32 else scaling.nearest_power_of_two(scale)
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
