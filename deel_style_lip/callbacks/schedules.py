"""Callbacks for the parameters of a loss."""

from collections.abc import Sequence
from typing import Any

import keras
import numpy as np

from deel_style_lip.backend import trainer_hooks
from deel_style_lip.losses import LipschitzLoss
from deel_style_lip.user_io import arguments


class LossParamScheduler(keras.callbacks.Callback):
    """Sets a parameter of the loss before each step, by linear interpolation between knots.

    Steps are the optimizer's, as for a learning-rate schedule. So the schedule goes on in the right
    place after `BackupAndRestore`, `resumable_fit` or `load_model`, and in a second `fit`. Under
    `steps_per_execution` it moves once for each execution.

    Args:
        param_name: such as `"alpha"`, `"min_margin"` or `"tau"`. It is set in each of the model's
            losses that has a `keras.Variable` of that name.
        fp: the values at the knots. The first holds before them, and the last after.
        xp: the steps of the knots, in rising order.
        step: where in the schedule the first `fit` with this callback starts, if not at the
            optimizer's own count.
    """

    def __init__(
        self, param_name: str, fp: Sequence[float], xp: Sequence[float], step: int | None = None
    ) -> None:
        super().__init__()
        self.param_name = param_name
        self.fp, self.xp = np.asarray(fp, np.float64), np.asarray(xp, np.float64)
        knots = self.fp.ndim == 1 and self.fp.size and self.fp.shape == self.xp.shape
        if not knots or not np.isfinite([self.fp, self.xp]).all() or (np.diff(self.xp) < 0).any():
            raise ValueError(
                "`fp` and `xp` must be finite values and their steps, of one length and with the "
                f"steps in rising order, but received fp={fp} and xp={xp}."
            )
        self._start = None if step is None else arguments.positive_integer("step", step, least=0)
        self._offset = 0

    def set_model(self, model: keras.Model) -> None:
        """Keras calls this before it compiles a step, and before a backup is restored."""
        super().set_model(model)
        losses = _having(model, self.param_name)
        for loss in losses:
            if isinstance(loss, LipschitzLoss) and self.param_name in loss.checks:
                for value in self.fp.tolist():
                    loss.checks[self.param_name](value)
        self._variables = [getattr(loss, self.param_name) for loss in losses]
        trainer_hooks.carry_variables(model, self._variables)
        if self._start is not None:
            self._offset, self._start = self._start - steps_taken(model), None

    def on_train_batch_begin(self, batch: int, logs: dict[str, Any] | None = None) -> None:
        value = np.interp(self._offset + steps_taken(self.model), self.xp, self.fp)
        for variable in self._variables:
            variable.assign(value.astype(variable.dtype))


class LossParamLog(keras.callbacks.Callback):
    """Adds a parameter of the loss to the logs of each epoch, under its name, and prints it.

    Args:
        param_name: as for `LossParamScheduler`. Of several losses, the first that has it is read.
        rate: how many epochs pass from one print to the next. Under `verbose=0` none is made.
    """

    def __init__(self, param_name: str, rate: int = 1) -> None:
        super().__init__()
        self.param_name = param_name
        self.rate = arguments.positive_integer("rate", rate)

    def on_train_begin(self, logs: dict[str, Any] | None = None) -> None:
        _having(self.model, self.param_name)

    def on_epoch_end(self, epoch: int, logs: dict[str, Any] | None = None) -> None:
        loss, *_ = _having(self.model, self.param_name)
        value = float(np.array(getattr(loss, self.param_name)))
        if logs is not None:
            logs[self.param_name] = value
        if epoch % self.rate == 0 and self.params["verbose"] != 0:
            print(f"\n{loss.name} {self.param_name}: {value:g}")


def steps_taken(model: keras.Model) -> int:
    return int(np.array(model.optimizer.iterations))


def _having(model: keras.Model, name: str) -> list[Any]:
    """The model's losses that have a variable of this name."""
    losses = [loss for loss in keras.tree.flatten(model.loss) if isinstance(loss, keras.Loss)]
    variables = [
        (loss, key)
        for loss in losses
        for key, value in vars(loss).items()
        if isinstance(value, keras.Variable)
    ]
    if found := [loss for loss, key in variables if key == name]:
        return found
    raise ValueError(
        f"No loss of model {model.name!r} has a variable {name!r}. Its losses have "
        f"{sorted({key for _, key in variables})}."
    )
