"""The one decoder from any ordinary spelling of labels to a mask of the true outputs."""

import numpy as np
from keras import ops

from deel_style_lip import backend
from deel_style_lip.backend import Tensor

_MOST_WITHOUT_DOUBT = 20  # classes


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
    labels = np.asarray(labels)
    if outputs > 1 and labels.ndim in (1, 2) and labels.size == len(labels):
        numbers = labels.ravel()
        if numbers.dtype.kind in "biuf":  # a mask of them all could fill the memory
            if (known := np.isin(numbers, np.arange(outputs))).all():
                return numbers.astype(np.int32)
            some = [np.unique(numbers[part])[:6] for part in (known, ~known)]
            labels = np.concatenate(some)  # which `decode` refuses, and lists
    mask = ops.convert_to_numpy(decode(labels, outputs, exclusive=True)[0])
    return (mask[:, 0] if outputs == 1 else mask.argmax(axis=1)).astype(np.int32)


def as_classes(stored: np.ndarray, where: str) -> np.ndarray:
    """Labels from a file as one integer or one text for each sample."""
    if stored.dtype.kind not in "biufSU":
        raise ValueError(
            f"{where}: labels must be whole numbers or text, but have dtype {stored.dtype}. "
            "Save only the field or column that holds the class."
        )
    if stored.ndim == 2 and stored.shape[1] > 1:
        stored = class_numbers(stored, stored.shape[1])
    if stored.size != len(stored):
        raise ValueError(
            f"{where}: each sample needs one label, but has {stored.shape[1:]}. For a map or a "
            "vector of targets, name the task with --task."
        )
    stored = stored.ravel()
    if stored.dtype.kind in "SU":
        try:
            return np.char.strip(np.char.decode(stored) if stored.dtype.kind == "S" else stored)
        except UnicodeDecodeError as error:
            raise ValueError(
                f"{where}: the label {error.object!r} is not UTF-8. Save the labels as text, with "
                "`np.char.decode(y, encoding)`."
            ) from error
    if (
        stored.dtype.kind == "f"
        and not (whole := np.isfinite(stored) & (stored == stored.round())).all()
    ):
        raise ValueError(
            f"{where}: labels must be classes, but one is {stored[whole.argmin()]}. For a "
            'continuous target, pass `task="regression"` (--task regression in the command).'
        )
    return stored.astype(np.int64)


def is_number(name: str) -> bool:
    """Whether a class's name is a whole number."""
    return name.removeprefix("-").isdecimal()


def natural_order(name: str) -> tuple[int, int, str]:
    """A sort key: numbers in their order, so that class 10 comes after class 9; then names."""
    return (0, int(name), name) if is_number(name) else (1, 0, name)


def check_not_a_quantity(values: np.ndarray, counts: np.ndarray, how_to_insist: str) -> None:
    """Raises if these whole-number labels, with these counts, look like a regression's target."""
    if len(values) <= _MOST_WITHOUT_DOUBT:
        return
    low, high = float(values.min()), float(values.max())
    numbered = abs(low) <= 1 + high / 100 and 2 * len(values) > high - low
    if not numbered and (counts.min() == 1 or counts.mean() < 10):
        raise ValueError(
            f"The labels take {len(values)} values from {low:g} to {high:g} on {counts.sum()} "
            "samples, which looks like a continuous target for regression. If it is one, pass "
            f'`task="regression"` (--task regression). If each value is a class, {how_to_insist}.'
        )


def flattened_maps(labels: Tensor, logits: Tensor) -> tuple[Tensor, Tensor]:
    """Makes each pixel of a map a sample. Labels and logits that are no maps stay as they are.

    The logits have the shape (batch, *sizes, outputs). So have the labels, or they lack the last
    axis.
    """
    logits = ops.convert_to_tensor(logits)
    if len(logits.shape) <= 2:
        return labels, logits
    labels, rank = ops.convert_to_tensor(labels), len(logits.shape) - 1
    sizes = zip(labels.shape[1:rank], logits.shape[1:rank], strict=False)
    if len(labels.shape) not in (rank, rank + 1) or any(
        None not in p and p[0] != p[1] for p in sizes
    ):
        raise ValueError(
            f"Predictions of shape {tuple(logits.shape)} are maps with the classes last, and need "
            f"a label for each pixel, but the labels have shape {tuple(labels.shape)}."
        )
    width = labels.shape[-1] if len(labels.shape) > rank else 1
    return ops.reshape(labels, (-1, width)), ops.reshape(logits, (-1, logits.shape[-1]))


def by_pixel(weights: Tensor, logits: Tensor) -> Tensor:
    """Sample weights with one for each pixel of a map, where they may have one for each map."""
    if weights is None or len(logits.shape) <= 2:
        return weights
    weights = ops.convert_to_tensor(weights)
    shape = (*ops.shape(weights), *[1] * (len(logits.shape) - len(weights.shape)))
    return ops.broadcast_to(ops.reshape(weights, shape), (*ops.shape(logits)[:-1], 1))[..., 0]


def without_ignored(labels: Tensor, ignored: int) -> tuple[Tensor, Tensor]:
    """The labels with 1 in place of each that is ignored, and floats that are 1 for the others."""
    values = ops.cast(labels, "float32")
    counted = ops.not_equal(values, ignored)
    return ops.where(counted, values, 1), ops.cast(counted, "float32")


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
