"""Certified radii for a model's predictions on data."""

import dataclasses
import math
import os
from collections.abc import Iterator
from typing import Any

import keras
import numpy as np

from deel_style_lip.certificates import curves
from deel_style_lip.certificates.bounds import LipschitzBound
from deel_style_lip.certificates.curves import NORMS
from deel_style_lip.certificates.radii import RadiusFunction
from deel_style_lip.certificates.snapshot import Snapshot
from deel_style_lip.data import batches, labels
from deel_style_lip.user_io import arguments
from deel_style_lip.user_io.formatting import downward


@dataclasses.dataclass(frozen=True, repr=False, eq=False)
class Certificate:
    """What is proven about each prediction.

    Attributes:
        radii: no change to input i whose `norm` is below `radii[i]`, in the units of the model's
            input, can change `predictions[i]`, be that right or wrong.
        predictions: class numbers. With one output, 1 where it is positive, else 0.
        labels: the true class numbers, if they were given.
        bound: the Lipschitz bound of the logits.
        subject: what the radii hold for: the model, or its float32 export.
        norm: `"l2"`, `"l1"` or `"linf"`.
    """

    radii: np.ndarray
    predictions: np.ndarray
    labels: np.ndarray | None
    bound: LipschitzBound
    subject: str
    norm: str = "l2"

    @property
    def accuracy(self) -> float:
        """The share of predictions that are right."""
        return float(self.right.mean())

    @property
    def median_radius(self) -> float:
        """A radius that half of the predictions reach."""
        return lower_median(self.radii)

    def certified_accuracy(self, epsilon: float) -> float:
        """The share of predictions that are right and have a radius above `epsilon`."""
        epsilon = arguments.positive_number("epsilon", epsilon, zero=True, infinite=True)
        return float((self.right & (self.radii > np.float64(epsilon))).mean())

    def plot(self, path: str | os.PathLike[str] | None = None, *, ax: Any = None) -> Any:
        """Draws certified accuracy against radius, and returns the Matplotlib figure.

        Without labels it draws the share of predictions that are certified.

        Args:
            path: a file to save the figure to, in the format of its extension.
            ax: the axes to draw on, instead of a new figure.
        """
        right = None if self.labels is None else self.right
        return curves.plot({"Certified": self.radii}, right, self.norm, path, ax)

    def __repr__(self) -> str:
        accuracy = "" if self.labels is None else f", accuracy {self.accuracy:.2%}"
        return (
            f"<Certificate for {self.subject}: {len(self.radii)} predictions{accuracy}, "
            f"median radius {downward(self.median_radius)}>"
        )

    @property
    def right(self) -> np.ndarray:
        """For each prediction, whether it is right."""
        if self.labels is None:
            raise ValueError("Accuracy needs labels: pass them to `certify` with the inputs.")
        return self.predictions == self.labels


def certify(
    model: keras.Layer,
    x: Any,
    y: Any = None,
    *,
    norm: str = "l2",
    batch_size: int | None = None,
    task: str | None = None,
    float32: bool = False,
) -> Certificate:
    """Proves, for each input, a radius inside which the model's prediction cannot change.

    The constants come from the model's own weights. The data is read one batch at a time, so
    memory grows only by the results.

    Args:
        model: any classifier that `lipschitz_bound` accepts, with one input and one output.
        x: an array, in the units that the model takes; or a batched `tf.data.Dataset`,
            `keras.utils.PyDataset` or generator, of inputs or of `(inputs, labels)`.
        y: the labels of an array, in any spelling that the losses take.
        norm: `"l1"` and `"linf"` give the radii that follow from those in `"l2"`.
        batch_size: how many inputs to run at once; by default chosen from the model's size.
        task: `"classes"` says that the prediction is the largest output, or the sign of the only
            one. It is needed where the model's loss or its sigmoids suggest another reading.
        float32: whether to certify the float32 export of a model that computes in 16 bits.

    Raises:
        UnboundedError: if the model holds something that is not understood, or if it does not
            compute what its layers' rules say on the first inputs and near them.

    >>> model = keras.Sequential([keras.Input((2,)), keras.layers.Identity()])
    >>> certify(model, [[3.0, 1.0]]).radii.round(3)
    array([1.414], dtype=float32)
    """
    return Certifier(model, norm=norm, batch_size=batch_size, task=task, float32=float32)(x, y)


class Certifier:
    """`certify` for many calls: it bounds the model once, and again only if the model changes.

    Args:
        model, norm, batch_size, task, float32: as for `certify`.

    >>> certifier = Certifier(keras.Sequential([keras.Input((1,)), keras.layers.Rescaling(2.0)]))
    >>> [round(float(certifier([[x]]).radii[0]), 3) for x in (1.0, -3.0)]
    [1.0, 3.0]
    """

    def __init__(
        self,
        model: keras.Layer,
        *,
        norm: str = "l2",
        batch_size: int | None = None,
        task: str | None = None,
        float32: bool = False,
    ) -> None:
        self._model, self._options = model, (task, float32)
        self._norm, self._batch_size = arguments.one_of("norm", norm, tuple(NORMS)), batch_size
        self._lower()

    def __call__(
        self, x: Any, y: Any = None, *, norm: str | None = None, batch_size: int | None = None
    ) -> Certificate:
        """The certificate of these inputs. The keywords replace those of the constructor."""
        norm = arguments.one_of("norm", norm or self._norm, tuple(NORMS))
        if self._snapshot.is_stale():
            self._lower()
        size = self._batch_size if batch_size is None else batch_size
        found = [batch.in_norm(norm) for *_, batch in certified_batches(self._function, x, y, size)]
        return certificate_of(self._function, found, norm)

    def _lower(self) -> None:
        self._function = RadiusFunction(self._model, *self._options)
        self._snapshot = Snapshot(self._model, self._function.proof.program)


def lower_median(values: np.ndarray) -> float:
    """Of two in the middle it is the lesser, since their mean may be no sample's."""
    return float(np.quantile(values, 0.5, method="lower"))


@dataclasses.dataclass(frozen=True, eq=False)
class Batch:
    """What is kept of a batch of inputs that each have `size` values."""

    radii: np.ndarray
    predictions: np.ndarray
    labels: np.ndarray | None
    size: int

    def in_norm(self, norm: str) -> "Batch":
        """An L2 ball holds the L1 ball of its radius, and the L∞ ball of that over √size."""
        if norm != "linf":
            return self
        radii = self.radii.astype(np.float64) / math.sqrt(self.size) * (1 - 2.0**-22)
        return dataclasses.replace(self, radii=radii.astype(self.radii.dtype))


def certified_batches(
    function: RadiusFunction, x: Any, y: Any, batch_size: int | None
) -> Iterator[tuple[batches.Batch, np.ndarray, Batch]]:
    """Yields the data of each batch, its logits and its L2 radii."""
    for given, result in function.runner.over_batches(x, y, batch_size):
        function.proof.compare_once([given.inputs])
        truth = (
            None if given.labels is None else labels.class_numbers(given.labels, function.outputs)
        )
        batch = Batch(result["radius"], result["prediction"], truth, given.inputs[0].size)
        yield given, result["logits"], batch


def certificate_of(function: RadiusFunction, found: list[Batch], norm: str = "l2") -> Certificate:
    truths = [batch.labels for batch in found if batch.labels is not None]
    return Certificate(
        radii=np.concatenate([batch.radii for batch in found]),
        predictions=np.concatenate([batch.predictions for batch in found]),
        labels=np.concatenate(truths) if truths else None,
        bound=function.bound,
        subject=function.subject,
        norm=norm,
    )
