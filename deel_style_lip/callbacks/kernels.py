"""Callbacks that condense or watch the kernels of a model."""

import abc
import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import keras

from deel_style_lip.backend import summaries
from deel_style_lip.callbacks.schedules import steps_taken
from deel_style_lip.certificates import singular_values
from deel_style_lip.core.layer import condense
from deel_style_lip.user_io import arguments


class _Periodic(keras.callbacks.Callback, metaclass=abc.ABCMeta):
    def __init__(self, on_epoch: bool, on_batch: bool) -> None:
        super().__init__()
        self.on_epoch, self.on_batch = bool(on_epoch), bool(on_batch)

    @abc.abstractmethod
    def _act(self) -> None:
        """What is done after each batch or each epoch."""

    def on_train_batch_end(self, batch: int, logs: dict[str, Any] | None = None) -> None:
        if self.on_batch:
            self._act()

    def on_epoch_end(self, epoch: int, logs: dict[str, Any] | None = None) -> None:
        if self.on_epoch and not self.on_batch:
            self._act()


class CondenseCallback(_Periodic):
    """Overwrites the free weights of our layers, in any Keras model, with the constrained ones.

    No layer needs it to keep its constant, and the Björck layers condense in every step anyway. For
    the others it keeps the free weights from growing, which would slow their learning.

    Args:
        on_epoch, on_batch: whether to do so after each epoch, and after each batch.
    """

    def __init__(self, on_epoch: bool = True, on_batch: bool = False) -> None:
        super().__init__(on_epoch, on_batch)

    def _act(self) -> None:
        condense(self.model)


class MonitorCallback(_Periodic):
    """Writes singular values for TensorBoard, as `<layer>_<target>_sigmas`, by optimizer step.

    Args:
        monitored_layers: names of dense layers and convolutions, or `None` for all of them.
        logdir: the folder, in whose `metrics` the events go.
        target: `"kernel"` for the free kernel as a matrix, or `"wbar"` for the map that the layer
            applies, as in `singular_values`.
        what: `"max"` for the largest value, or `"all"` for a histogram.
        on_epoch, on_batch: whether to write after each epoch, or after each batch.
    """

    def __init__(
        self,
        monitored_layers: Iterable[str] | str | None,
        logdir: str | os.PathLike[str],
        target: str = "kernel",
        what: str = "max",
        on_epoch: bool = True,
        on_batch: bool = False,
    ) -> None:
        super().__init__(on_epoch, on_batch)
        names = [monitored_layers] if isinstance(monitored_layers, str) else monitored_layers
        self.monitored_layers = None if names is None else list(names)
        self.logdir = logdir
        self.target = arguments.one_of("target", target, ("kernel", "wbar"))
        self.what = arguments.one_of("what", what, ("max", "all"))

    def on_train_begin(self, logs: dict[str, Any] | None = None) -> None:
        if self.model.built:  # refuse a wrong name now, not after an epoch
            singular_values.linear_calls(self.model, self.monitored_layers)
        self._writer = summaries.Writer(Path(self.logdir, "metrics"))

    def on_train_end(self, logs: dict[str, Any] | None = None) -> None:
        self._writer.close()

    def _act(self) -> None:
        step = steps_taken(self.model)
        for name, call in singular_values.linear_calls(self.model, self.monitored_layers).items():
            applied = self.target == "wbar"
            values = (
                singular_values.of_call(call).values
                if applied
                else singular_values.of_free_kernel(call)
            )
            self._writer.write(
                f"{name}_{self.target}_sigmas", values.max() if self.what == "max" else values, step
            )
