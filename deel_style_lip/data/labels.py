"""The one decoder from any ordinary spelling of labels to a mask of the true outputs."""

import numpy as np
from keras import ops

from deel_style_lip import backend
from deel_style_lip.backend import Tensor


def decode(
    labels: Tensor, outputs: int, *, exclusive: bool, soft: bool = False
) -> tuple[Tensor, Tensor]:
    """Returns `(mask, valid)`: booleans of shape (batch, outputs), and a boolean scalar.

    With one output, labels are 0/1, ±1 or booleans, of shape (batch,) or (batch, 1). With more,
    they are class numbers of those shapes, or rows that are one-hot, ±1 or, unless `exclusive`,
    multi-hot. Smoothed labels count as the hard ones. With `soft` they stay as they are, ties
    included, and the mask holds probabilities.

    Wrong values raise `ValueError` at once or, in a TensorFlow graph, `InvalidArgumentError` when
    it runs. Code compiled by XLA cannot raise: there `valid` is false, and the caller gives NaN.

    >>> ops.convert_to_numpy(decode([2, 0], 3, exclusive=True)[0]).astype(int)
    array([[0, 0, 1],
           [1, 0, 0]])
    """
    if not ops.is_tensor(labels):
        labels = np.asarray(labels)
        if labels.dtype.kind not in "biuf":
            raise ValueError(
                f"Labels must be numbers, but received {labels.ravel()[:5].tolist()}. "
                "Number the classes from 0."
            )
    shape = tuple(labels.shape)
    if shape[1:] not in ((), (1,), (outputs,)) or not shape:
        raise ValueError(
            f"Labels for a model with {outputs} output(s) must have shape (batch,) or "
            f"(batch, {outputs}), but have shape {shape}."
        )
    values = backend.widened(labels)
    if len(shape) == 1:
        values = ops.expand_dims(values, 1)

    if outputs > 1 and values.shape[1] == 1:
        mask = ops.equal(values, ops.arange(outputs, dtype=values.dtype))
        valid = ops.all(ops.any(mask, axis=1))
        expected = f"class numbers from 0 to {outputs - 1}"
    elif soft:
        mask, valid = _probabilities(values, exclusive and outputs > 1)
        expected = "probabilities, -1/+1 or booleans"
        expected = "rows that mark one class or sum to 1" if exclusive and outputs > 1 else expected
    else:
        mask, valid = _indicators(values)
        expected = "0/1, -1/+1 or booleans"
        if exclusive and outputs > 1:
            valid = valid & ops.all(ops.equal(ops.sum(ops.cast(mask, "int32"), axis=1), 1))
            expected = "rows that mark exactly one class"

    message = f"Labels for a model with {outputs} output(s) must be {expected}, but received"
    if backend.is_traced(valid):
        return mask, backend.asserted(valid, message, values)
    if not valid:
        found = np.unique(ops.convert_to_numpy(values))
        shown = found if len(found) <= 12 else [*found[:6], *found[-6:]]
        raise ValueError(f"{message} the values {', '.join(f'{value:g}' for value in shown)}.")
    return mask, valid


def class_numbers(labels: np.ndarray, outputs: int) -> np.ndarray:
    """The class of each sample, counted from 0. With one output, 1 is the positive class."""
    mask = ops.convert_to_numpy(decode(labels, outputs, exclusive=True)[0])
    return (mask[:, 0] if outputs == 1 else mask.argmax(axis=1)).astype(np.int32)


def as_logits(predictions: Tensor) -> Tensor:
    """A model's output as (batch, outputs)."""
    predictions = ops.convert_to_tensor(predictions)
    if len(predictions.shape) == 1:
        return ops.expand_dims(predictions, 1)
    if len(predictions.shape) != 2:
        raise ValueError(
            f"Predictions must have shape (batch, outputs), but have {tuple(predictions.shape)}."
        )
    return predictions


def check_count(mask: Tensor, logits: Tensor) -> None:
    if None not in (mask.shape[0], logits.shape[0]) and mask.shape[0] != logits.shape[0]:
        raise ValueError(f"Received {mask.shape[0]} labels for {logits.shape[0]} predictions.")


def _probabilities(values: Tensor, one_class: bool) -> tuple[Tensor, Tensor]:
    values = ops.where(ops.all(ops.equal(ops.abs(values), 1)), ops.relu(values), values)
    valid = ops.all((values >= 0) & (values <= 1))
    return values, valid & ops.all(_sum_to_one(values)) if one_class else valid


def _sum_to_one(rows: Tensor) -> Tensor:
    return ops.abs(ops.sum(rows, axis=1, keepdims=True) - 1) < 1e-2


def _indicators(values: Tensor) -> tuple[Tensor, Tensor]:
    """Reads one column per output, as signs or as probabilities."""
    signs = ops.all(ops.equal(ops.abs(values), 1))
    mask, decided = values > 0.5, ops.not_equal(values, 0.5)
    if values.shape[1] > 1:  # a distribution over classes marks its one largest entry
        top = ops.equal(values, ops.max(values, axis=1, keepdims=True))
        single = ops.equal(ops.sum(ops.cast(top, "int32"), axis=1, keepdims=True), 1)
        distribution = _sum_to_one(values) & single
        mask, decided = ops.where(distribution, top, mask), decided | distribution
    return mask, signs | ops.all((values >= 0) & (values <= 1) & decided)
