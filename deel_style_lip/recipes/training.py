"""Carries out a plan: holds data out, builds the network, and trains it so that it can resume."""

import dataclasses
import functools
import math
import os
import warnings
from collections.abc import Callable, Collection, Mapping
from pathlib import Path
from typing import Any

import keras
import numpy as np
import pandas as pd

from deel_style_lip.certificates import rounding
from deel_style_lip.certificates.calibration import calibrate
from deel_style_lip.certificates.certification import certify
from deel_style_lip.certificates.curves import NORMS
from deel_style_lip.data import sequences, statistics, tolerances, units
from deel_style_lip.data.record import TrainingData
from deel_style_lip.data.sequences import Padding
from deel_style_lip.data.task import TASKS, Settings
from deel_style_lip.recipes import networks, plans, regression, tables, trials
from deel_style_lip.recipes.examples import Examples
from deel_style_lip.recipes.plans import Plan
from deel_style_lip.training.resuming import BACKUP, resumable_fit
from deel_style_lip.user_io import arguments
from deel_style_lip.verification.result import Verification
from deel_style_lip.verification.verifying import verify

_VALIDATION_SHARE, _MOST_HELD_OUT = 0.1, 2000
_PROGRESS_CALLS = 10
_MOST_VERIFIED = 200

Progress = Callable[[int, int, Any], None]


@dataclasses.dataclass(frozen=True, eq=False)
class Trained:
    """What `train` returns.

    Attributes:
        model: it takes inputs as they were given.
        validation: its certificate on the samples that were held out.
        epsilon: the radius that it was trained for, in tolerances if it has any.
        plan: the one that was carried out, with any constant or network that was chosen.
        verification: for a ReLU network, that of `verify` on up to 200 of them.
    """

    model: Any
    validation: Any
    epsilon: float
    plan: Plan
    verification: Verification | None = None


def train(
    x: Any,
    y: Any = None,
    epsilon: float | None = None,
    recipe: str | Plan = "quick",
    *,
    task: str | None = None,
    tolerance: Any = None,
    norm: str = "l2",
    categorical: Collection[str] = (),
    drop: Collection[str] = (),
    ignore_class: int | None = None,
    classes: int | None = None,
    epochs: int | None = None,
    validation_data: Any = None,
    backup_dir: str | os.PathLike[str] | None = None,
    keep_backup: bool = False,
    progress: Progress | None = None,
    metadata: dict[str, Any] | None = None,
    seed: int = 0,
    verbose: bool = True,
) -> Trained:
    """Trains a model for what can be certified of it at the radius `epsilon`.

    Args:
        x: a pandas frame, or an array of rows, signals or images, in the units that the model is
            to take. Or a list of sequences of unequal length. Or a
            `tf.data.Dataset`, `keras.utils.PyDataset` or generator of `(x, y)` batches, which is
            read once, into a temporary file if it is large.
        y: class numbers from 0, one-hot rows, binary labels, maps of classes, or quantities. For a
            frame, it may be the name of a column, or a list of names.
        epsilon: the radius. By default it is one tolerance or, without any, a tenth of the data's
            spread.
        recipe: `"quick"`, `"best"`, `"verified"`, `"paper"`, or a `Plan`.
        task: as for `certify`. By default it is classes, or what a table's target shows.
        tolerance: as for `certify`. In a table, a column that it does not name gets a tenth of its
            standard deviation. The model records them.
        norm: that of `epsilon`: `"l2"`, `"l1"`, or `"linf"` for all entries at once.
        categorical: a table's columns that hold categories, though they look like numbers.
        drop: its columns to leave out, beside identifiers, dates and free text.
        ignore_class: the label of the pixels that have no class.
        classes: how many there are, if `y` may lack the last ones or looks like a quantity.
        epochs: instead of the plan's.
        validation_data: `(x, y)` or a dataset. By default a tenth of each class is held out, up to
            about 2,000 samples in all.
        backup_dir: a folder in which to keep the state after each epoch. The same call then goes
            on from there, and ends on the weights of an unbroken run.
        keep_backup: as for `resumable_fit`.
        progress: called about ten times, with the epochs done, their total, and the certificate on
            the validation data.
        metadata: as for `Sequential`. The task, and the range and a digest of the inputs, are
            added.
        seed: it is passed to `keras.utils.set_random_seed`.
        verbose: whether to print what is left out of a table, and the tolerances.
    """
    seed = arguments.positive_integer("seed", seed, least=0)
    norm = arguments.one_of("norm", norm, tuple(NORMS))
    task = None if task is None else arguments.one_of("task", task, TASKS)
    notes: list[str] = []
    if isinstance(x, Examples):
        examples = x
    elif isinstance(x, pd.DataFrame):
        examples, notes = tables.examples_of(x, y, task, categorical, drop)
    elif categorical or drop:
        raise ValueError("`categorical` and `drop` name the columns of a pandas frame.")
    else:
        padding = Padding.of(x) if sequences.are_unequal(x) else None
        x = padding.padded(x) if padding else x
        examples = Examples.of(x, y, classes, backup_dir, task or "classes", ignore_class)
        examples = dataclasses.replace(examples, padding=padding)
        examples.check_classes(stated=classes is not None or task is not None)
    record = TrainingData.from_metadata(metadata or {}) or TrainingData.of(examples.x)
    tolerance, epsilon = region(examples, tolerance, epsilon, norm)
    stretch = _stretch(examples, tolerance, norm)
    examples, validation = _split(examples, validation_data, backup_dir, seed)
    if verbose and tolerance is not None:
        print(*notes, units.described(None, examples.table, tolerance, norm), sep="\n", flush=True)
    plan = (
        recipe
        if isinstance(recipe, Plan)
        else plans.plan(
            examples.x, epsilon * stretch, recipe, task=examples.task, tolerance=tolerance
        )
    )
    if epochs is not None:
        plan = dataclasses.replace(plan, epochs=arguments.positive_integer("epochs", epochs))
    if tolerance is None:
        _warn_of_an_offset(record, examples.x.shape[1:], epsilon * stretch)

    settings = Settings(
        task=examples.task,
        tolerance=None if tolerance is None else tolerance.tolist(),
        norm=norm,
        ignore_class=examples.ignore_class,
        names=examples.names,
        epsilon=epsilon,
    )
    metadata = {**record.to_metadata(), **(metadata or {}), **settings.to_metadata()}
    for part in (examples.table, examples.padding):
        metadata |= part.to_metadata() if part else {}
    keras.utils.set_random_seed(seed)
    scale, targets = None, examples.y
    if examples.task == "regression":
        scale = regression.chosen_scale(examples, plan, tolerance, seed)
        plan, targets = dataclasses.replace(plan, constant=scale.constant), scale.inside(targets)

    def built(plan: Plan, steps: int | None = None) -> tuple[Any, keras.Model]:
        keras.utils.set_random_seed(seed)
        model, trainer = networks.built(
            plan, examples, epsilon * stretch, tolerance, metadata, steps
        )
        return scale.around(model, examples.y.shape[1:]) if scale else model, trainer

    def certificate(model: keras.Model, count: int | None = None) -> Any:
        some = validation.subset(slice(count))
        return certify(model, some.x, some.given_labels, float32=True)

    def merit(network: str) -> tuple[float, ...]:
        """That of a short run. On little data accuracies tie, and larger radii then decide."""
        steps = trials.steps_of(plan, examples)
        model, trainer = built(dataclasses.replace(plan, network=network), steps)
        trials.Trials(trainer, plan.batch_size, steps, seed).train(examples, targets)
        found = certificate(model)
        if scale:
            return (-found.certified_error(epsilon),)
        return found.certified_accuracy(epsilon), float(found.survival_radii().clip(0).mean())

    if plan.rivals:
        best = max((plan.network, *plan.rivals), key=merit)
        plan = dataclasses.replace(plan, network=best, rivals=())
    model, trainer = built(plan)
    validated = functools.partial(certificate, model)

    def report(done: int) -> None:
        every = math.ceil(plan.epochs / _PROGRESS_CALLS)
        if progress and (done in (1, plan.epochs) or done % every == 0):
            progress(done, plan.epochs, validated())

    validated(1)  # any error comes before the work
    divisor = examples.x.divisor * networks.attack_units(plan, examples.x, tolerance)
    resumable_fit(
        trainer,
        dataclasses.replace(examples.x, divisor=divisor),
        targets,
        backup_dir=backup_dir,
        keep_backup=True,
        batch_size=plan.batch_size,
        sample_weight=examples.balanced_weights(),
        epochs=plan.epochs,
        seed=seed,
        settings={**dataclasses.asdict(plan), **dataclasses.asdict(settings)},
        callbacks=[_Epochs(report)],
        verbose=0,
    )
    if examples.task != "regression":
        temperature = calibrate(
            model, validation.x, validation.given_labels, float32=True
        ).temperature
        model.update_metadata(dataclasses.replace(settings, temperature=temperature).to_metadata())
    trained = Trained(model, validated(), epsilon, plan)
    if plan.network == "relu_network" and norm != "l1":
        some = validation.subset(slice(None, None, math.ceil(len(validation.y) / _MOST_VERIFIED)))
        found = verify(model, some.x, some.given_labels, epsilon, verbose=False, float32=True)
        trained = dataclasses.replace(trained, verification=found)
    if backup_dir is not None and not keep_backup:
        Path(backup_dir, BACKUP).unlink(missing_ok=True)
    return trained


def region(
    examples: Examples, tolerance: Any, epsilon: float | None, norm: str
) -> tuple[np.ndarray | None, float]:
    """The tolerances and the radius to train for, from the user's.

    With neither, an array whose columns are in mixed units gets the tolerances of a table.
    """
    is_open = tolerance is None and epsilon is None
    if examples.table or (is_open and statistics.has_mixed_units(examples.x)):
        tolerance = tables.tolerance_of(examples, tolerance)
    elif isinstance(tolerance, Mapping):
        raise ValueError("`tolerance` names columns, so the data must be a table.")
    elif tolerance is not None:
        tolerance = tolerances.checked(tolerance, examples.x.shape[1:])
    elif epsilon is None:
        epsilon = float(f"{plans.default_epsilon(examples.x) / _stretch(examples, None, norm):.1g}")
    return tolerance, arguments.positive_number("epsilon", 1 if epsilon is None else epsilon)


def _stretch(examples: Examples, tolerance: np.ndarray | None, norm: str) -> float:
    """The L2 radius that covers a radius of 1 in this norm."""
    moving = np.broadcast_to(1 if tolerance is None else tolerance, examples.x.shape[1:]) > 0
    return math.sqrt(moving.sum()) if norm == "linf" else 1.0


def _split(
    examples: Examples, given: Any, folder: str | os.PathLike[str] | None, seed: int
) -> tuple[Examples, Examples]:
    """What to train on, and what to validate on."""
    if given is None:
        return examples.hold_out(min(_VALIDATION_SHARE, _MOST_HELD_OUT / len(examples.x)), seed)
    x, y = given[:2] if isinstance(given, tuple | list) else (given, None)
    if examples.table and not isinstance(x, pd.DataFrame):
        raise ValueError("The training data is a table, so `validation_data` must be one too.")
    return examples, tables.read_like(examples, x, y) if examples.table else examples.like(
        x, y, folder
    )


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
