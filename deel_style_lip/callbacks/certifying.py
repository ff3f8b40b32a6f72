"""Certified accuracy after each epoch."""

import numbers
from collections.abc import Iterable, Iterator
from typing import Any

import keras

from deel_style_lip.certificates.certification import certify
from deel_style_lip.certificates.radii import RadiusFunction
from deel_style_lip.certificates.result import Certificate
from deel_style_lip.data.task import Settings
from deel_style_lip.user_io import arguments


class CertificationCallback(keras.callbacks.Callback):
    """Certifies the model on held-out data after each epoch, and adds the results to the logs.

    The logs gain `certified_accuracy@<epsilon>` for each radius, such as `certified_accuracy@0.3`,
    and `certified_accuracy` for the first. `EarlyStopping` and `ModelCheckpoint` can monitor any
    of them with `mode="max"`. Our models run this callback before all others; with a plain Keras
    model, list it before those that read it. Under a 16-bit policy it certifies the float32 export.

    Args:
        data: `(x, y)`, or a batched dataset of such pairs.
        epsilons: one radius or several, in the units of the model's input.
        batch_size, task: as for `certify`.

    Attributes:
        certificate: that of the latest epoch.
    """

    def __init__(
        self,
        data: Any,
        epsilons: float | Iterable[float],
        *,
        batch_size: int | None = None,
        task: str | None = None,
    ) -> None:
        super().__init__()
        listed: Any = [epsilons] if isinstance(epsilons, numbers.Real) else epsilons
        self.epsilons = [arguments.positive_number("epsilons", e, zero=True) for e in listed]
        if not self.epsilons:
            raise ValueError("`epsilons` must hold at least one radius, but is empty.")
        paired = isinstance(data, tuple | list)
        if (paired and len(data) != 2) or isinstance(data, Iterator) or hasattr(data, "__array__"):
            raise ValueError(
                "`data` must be a pair (x, y), or a dataset of such pairs that can be read once "
                f"in every epoch, but received this {type(data).__name__}."
            )
        self.data = tuple(data) if paired else (data,)
        self.batch_size, self.task = batch_size, task
        self.certificate: Certificate | None = None

    def on_train_begin(self, logs: dict[str, Any] | None = None) -> None:
        if self.model.built:  # refuse a model without a bound now, not after an epoch
            function = RadiusFunction(self.model, Settings(self.task), float32=True)
            function.decision.check_task("A certified accuracy", "classes", "labels", "pixels")

    def on_epoch_end(self, epoch: int, logs: dict[str, Any] | None = None) -> None:
        self.certificate = certificate = certify(
            self.model, *self.data, batch_size=self.batch_size, task=self.task, float32=True
        )
        if logs is not None:
            shares = [certificate.certified_accuracy(epsilon) for epsilon in self.epsilons]
            logs["certified_accuracy"] = shares[0]
            for epsilon, share in zip(self.epsilons, shares, strict=True):
                logs[f"certified_accuracy@{epsilon:g}"] = share
