"""Certified radii for a model's predictions on data."""

import dataclasses
import os
from typing import Any

import keras
import numpy as np
from keras import ops

from deel_style_lip import arguments, backend, batches, files, labels
from deel_style_lip.bounds import LipschitzBound
from deel_style_lip.radii import RadiusFunction

_ENTRIES_PER_BATCH = 2**24  # numbers held at once, over all layers
_LARGEST_BATCH = 2048
_ENTRIES_BEFORE_COMPILING = 2**25  # running these eagerly takes about as long as compiling


@dataclasses.dataclass(frozen=True, repr=False, eq=False)
class Certificate:
    """What is proven about each prediction.

    Attributes:
        radii: no change to input i of L2 norm below `radii[i]`, in the units of the model's input,
            can change `predictions[i]`, be that right or wrong.
        predictions: class numbers. With one output, 1 where it is positive, else 0.
        labels: the true class numbers, if they were given.
        bound: the Lipschitz bound of the logits.
        subject: what the radii hold for: the model, or the float32 export of a 16-bit model.
    """

    radii: np.ndarray
    predictions: np.ndarray
    labels: np.ndarray | None
    bound: LipschitzBound
    subject: str

    @property
    def accuracy(self) -> float:
        """The share of predictions that are right."""
        return float(self._right.mean())

    def certified_accuracy(self, epsilon: float) -> float:
        """The share of predictions that are right and have a radius above `epsilon`."""
        epsilon = arguments.positive_number("epsilon", epsilon, zero=True, infinite=True)
        return float((self._right & (self.radii > np.float64(epsilon))).mean())

    def plot(self, path: str | os.PathLike[str] | None = None, *, ax: Any = None) -> Any:
        """Draws certified accuracy against radius, and returns the Matplotlib figure.

        Without labels it draws the share of predictions that are certified.

        Args:
            path: a file to save the figure to, in the format of its extension.
            ax: the axes to draw on, instead of a new figure.
        """
        from matplotlib import figure, pyplot, ticker  # slow to import, and rarely needed

        if ax is None:
            ax = (figure.Figure if path else pyplot.figure)(layout="constrained").subplots()
        counted = np.sort(self.radii if self.labels is None else self.radii[self._right])
        grid = np.linspace(0, 1.05 * float(counted[np.isfinite(counted)].max(initial=0)) or 1, 500)
        above = len(counted) - np.searchsorted(counted, grid, side="right")
        ax.plot(grid, above / len(self.radii))
        ax.set(
            xlabel="L2 radius, in the units of the model's input",
            ylabel="Certified predictions" if self.labels is None else "Certified accuracy",
            xlim=(0, grid[-1]),
            ylim=(0, 1.02),
        )
        ax.yaxis.set_major_formatter(ticker.PercentFormatter(1))
        ax.grid(alpha=0.3)
        if path:
            with files.staged(path) as draft:
                ax.figure.savefig(draft, format=draft.suffix[1:] or None, dpi=150)
        return ax.figure

    def __repr__(self) -> str:
        accuracy = "" if self.labels is None else f", accuracy {self.accuracy:.2%}"
        return (
            f"<Certificate for {self.subject}: {len(self.radii)} predictions{accuracy}, "
            f"median radius {np.median(self.radii):.4g}>"
        )

    @property
    def _right(self) -> np.ndarray:
        if self.labels is None:
            raise ValueError("Accuracy needs labels: pass them to `certify` with the inputs.")
        return self.predictions == self.labels


def certify(
    model: keras.Layer, x: Any, y: Any = None, *, batch_size: int | None = None
) -> Certificate:
    """Proves, for each input, an L2 radius inside which the model's prediction cannot change.

    The constants come from the model's own weights. The data is read one batch at a time, so
    memory grows only by the results.

    Args:
        model: any classifier that `lipschitz_bound` accepts, with one input and one output.
        x: an array, in the units that the model takes; or a batched `tf.data.Dataset`,
            `keras.utils.PyDataset` or generator, of inputs or of `(inputs, labels)`.
        y: the labels of an array, in any spelling that the losses take.
        batch_size: how many inputs to run at once; by default chosen from the model's size.

    >>> model = keras.Sequential([keras.Input((2,)), keras.layers.Identity()])
    >>> certify(model, [[3.0, 1.0]]).radii.round(3)
    array([1.414], dtype=float32)
    """
    if batch_size is not None:
        batch_size = arguments.positive_integer("batch_size", batch_size)
    function = RadiusFunction(model)

    def size_for(sample: tuple[int, ...]) -> int:
        fitting = _ENTRIES_PER_BATCH // function.entries_per_sample(sample)
        return batch_size or min(max(fitting, 1), _LARGEST_BATCH)

    run: Any = function
    radii, predictions, truths, done = [], [], [], 0
    for inputs, batch_labels in batches.stream(x, y, function.input_shape, size_for):
        if batch_labels is not None:
            truths.append(labels.class_numbers(batch_labels, function.outputs))
        work = (done + len(inputs)) * function.entries_per_sample(inputs.shape[1:])
        if run is function and work > _ENTRIES_BEFORE_COMPILING:
            run = backend.compiled(function, function.input_shape, function.dtype)
        with backend.full_precision():
            result = run(ops.convert_to_tensor(batches.finite(inputs, function.dtype, done)))
        radii.append(ops.convert_to_numpy(result["radius"]))
        predictions.append(ops.convert_to_numpy(result["prediction"]))
        done += len(inputs)
    return Certificate(
        radii=np.concatenate(radii),
        predictions=np.concatenate(predictions),
        labels=np.concatenate(truths) if truths else None,
        bound=function.bound,
        subject=("the float32 export of " if function.from_16_bits else "") + repr(model.name),
    )
