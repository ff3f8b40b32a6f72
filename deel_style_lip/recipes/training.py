"""Carries out a plan: holds data out, builds the network, and trains it so that it can resume."""

import dataclasses
import math
import os
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import keras

from deel_style_lip.certificates import rounding
from deel_style_lip.certificates.certification import Certificate, certify
from deel_style_lip.data.record import TrainingData
from deel_style_lip.recipes import plans
from deel_style_lip.recipes.examples import Examples
from deel_style_lip.recipes.networks import built
from deel_style_lip.recipes.plans import Plan
from deel_style_lip.training.containers import Sequential
from deel_style_lip.training.resuming import BACKUP, resumable_fit
from deel_style_lip.user_io import arguments
from deel_style_lip.verification.result import Verification
from deel_style_lip.verification.verifying import verify

_VALIDATION_SHARE, _MOST_HELD_OUT = 0.1, 2000
_PROGRESS_CALLS = 10
_MOST_VERIFIED = 200

Progress = Callable[[int, int, Certificate], None]


@dataclasses.dataclass(frozen=True, eq=False)
class Trained:
    """What `train` returns.

    Attributes:
        model: it takes inputs as they were given.
        validation: its certificate on the samples that were held out.
        verification: for a ReLU network, that of `verify` on up to 200 of them.
    """

    model: Sequential
    validation: Certificate
    epsilon: float
    plan: Plan
    verification: Verification | None = None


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
        recipe: `"quick"`, `"best"`, `"verified"`, `"paper"`, or a `Plan`.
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
    model, trainer = built(plan, x, examples.classes, epsilon, metadata)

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
    if plan.network == "relu_network":
        some = slice(None, None, math.ceil(len(validation.y) / _MOST_VERIFIED))
        found = verify(
            model,
            validation.x.subset(some),
            validation.y[some],
            epsilon,
            verbose=False,
            float32=True,
        )
        trained = dataclasses.replace(trained, verification=found)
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
