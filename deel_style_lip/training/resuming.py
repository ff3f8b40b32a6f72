"""Training that can be killed at any moment and started again, on one worker or on many."""

import json
import os
from pathlib import Path
from typing import Any

import keras
import numpy as np

from deel_style_lip.backend import replicas
from deel_style_lip.data import pipelines
from deel_style_lip.losses.base import ours
from deel_style_lip.user_io import arguments, files

BACKUP = "backup.npz"
_ADVICE = "Remove it to start afresh, or choose another folder."
_OWNED = ("initial_epoch", "shuffle", "validation_split")


def resumable_fit(
    model: keras.Model,
    x: Any,
    y: Any = None,
    *,
    backup_dir: str | os.PathLike[str] | None,
    epochs: int,
    batch_size: int | None = None,
    sample_weight: Any = None,
    seed: int = 0,
    drop_remainder: bool = False,
    settings: Any = None,
    keep_backup: bool = False,
    **kwargs: Any,
) -> keras.callbacks.History:
    """`model.fit`, which goes on from its last whole epoch when the program is run again.

    It ends on the weights of an unbroken run. After each epoch one file is replaced, whole or not
    at all, with the weights and the state of the optimizer, the loss and the random layers. It is
    removed at the end. Callbacks start afresh, and the history holds this run's epochs.

    Under `MultiWorkerMirroredStrategy` every worker calls this with all the data and the same
    folder, which they must share. After one dies, start them all again.

    Args:
        model: built and compiled. On several workers, a `deel_style_lip.Sequential` or `Model`.
        x: arrays, which are shuffled in an order that depends only on `seed` and the epoch. Or a
            batched dataset, which must then give the same batches in each epoch of each run.
        y, sample_weight: those of the arrays.
        backup_dir: the folder for the backup, or `None` for the same run without one.
        epochs: how many in all.
        batch_size: for arrays, over all workers together; by default 32.
        seed: of the order.
        drop_remainder: whether to leave out a last, smaller batch, as JAX's `DataParallel` needs.
        settings: JSON data, such as hyper-parameters. A backup with others is refused.
        keep_backup: whether to leave the backup of the last epoch, so that the same call restores
            the trained model at once. Remove `backup.npz` when your own results are written.
        **kwargs: for `model.fit`, such as `callbacks` and `validation_data`.
    """
    epochs = arguments.positive_integer("epochs", epochs)
    if owned := [name for name in _OWNED if name in kwargs]:
        raise TypeError(f"`resumable_fit` orders the data itself, and takes no {owned}.")
    if not (model.built and model.compiled):
        raise ValueError(f"Start model {model.name!r} with `keras.Input`, and compile it, first.")

    batches = None
    if pipelines.are_arrays(x):
        batches = pipelines.Shuffled((x, y, sample_weight), batch_size or 32, seed, drop_remainder)
        if "steps_per_epoch" in kwargs or batches.steps % model.steps_per_execution:
            raise ValueError(
                f"An epoch of these arrays has {batches.steps} steps. Pass no `steps_per_epoch`, "
                "and compile with a `steps_per_execution` that divides them."
            )
    callbacks, first = list(kwargs.pop("callbacks", None) or []), 0
    if backup_dir is not None:
        run = {"data": batches and batches.fingerprint()}
        run |= {} if settings is None else {"settings": json.loads(json.dumps(settings))}
        backup = _Backup(model, Path(backup_dir, BACKUP), run, epochs, keep_backup)
        callbacks, first = [*callbacks, backup], backup.restore()
    if batches is None:
        kwargs.update(x=x, y=y, sample_weight=sample_weight, batch_size=batch_size)
    else:
        kwargs.update(x=batches.dataset(first, epochs), steps_per_epoch=batches.steps)
        kwargs.setdefault("validation_batch_size", batches.size)
    return model.fit(
        epochs=epochs, initial_epoch=first, callbacks=callbacks, shuffle=False, **kwargs
    )


def is_finished(backup_dir: str | os.PathLike[str]) -> bool:
    """Whether this folder holds a backup that `keep_backup` left after the last epoch."""
    path = Path(backup_dir, BACKUP)
    return path.exists() and _read(path)[0].get("finished", False)


def _read(path: Path) -> tuple[dict[str, Any], list[np.ndarray]]:
    try:
        with np.load(path) as saved:
            header = json.loads(str(saved["header"]))
            return header, [saved[f"arr_{index}"] for index in range(len(saved) - 1)]
    except Exception as error:
        raise ValueError(f"{path} is no backup that can be read. {_ADVICE}") from error


class _Backup(keras.callbacks.Callback):
    """Keras's `BackupAndRestore` writes two files, from every worker, and omits random states."""

    def __init__(
        self, model: keras.Model, path: Path, run: dict[str, Any], epochs: int, keep: bool
    ) -> None:
        super().__init__()
        self.set_model(model)
        self.path, self.epochs, self.keep = path, epochs, keep
        with replicas.scope_of(model):
            if not model.optimizer.built:
                model.optimizer.build(model.trainable_variables)
        state = [variable for loss in ours(model.loss) for variable in loss.state]
        self.variables = [*model.variables, *model.optimizer.variables, *state]
        self.run = {**run, "shapes": [list(v.shape) for v in self.variables]}

    def restore(self) -> int:
        """Loads the backup, if there is one, and returns the number of epochs that it has done."""
        done, values = self._checked() if self.path.exists() else (0, [])
        if not replicas.workers_agree(self.model, done):
            raise ValueError(f"The workers see different backups, so {self.path} is not shared.")
        for variable, value in zip(self.variables, values, strict=False):
            variable.assign(value)
        return done

    def on_epoch_end(self, epoch: int, logs: dict[str, Any] | None = None) -> None:
        # Reading `self.model` brings JAX's variables up to date.
        finished = epoch + 1 == self.epochs
        if replicas.is_chief(self.model) and (self.keep or not finished):
            header = json.dumps({"epochs": epoch + 1, "finished": finished, **self.run})
            with files.staged(self.path) as draft:
                np.savez(draft, *map(np.array, self.variables), header=header)

    def on_train_end(self, logs: dict[str, Any] | None = None) -> None:
        if replicas.is_chief(self.model) and not self.keep:
            self.path.unlink(missing_ok=True)

    def _checked(self) -> tuple[int, list[np.ndarray]]:
        header, values = _read(self.path)
        done, finished = header.pop("epochs"), header.pop("finished", False)
        if header != self.run or (done >= self.epochs and (done, finished) != (self.epochs, True)):
            raise ValueError(
                f"{self.path} is from another run: its model, optimizer, data, batch size, seed "
                f"or settings differ, or it has done {self.epochs} epochs already. {_ADVICE}"
            )
        return done, values
