"""Streams a user's arrays or dataset as checked batches of bounded size."""

import numbers
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import keras
import numpy as np

from deel_style_lip.backend import Shape
from deel_style_lip.data.rows import Rows

_REAL = (numbers.Real, np.bool_)
_INFINITE = -1  # `tf.data.INFINITE_CARDINALITY`


class Batch(NamedTuple):
    inputs: np.ndarray
    labels: np.ndarray | None
    weights: np.ndarray | None


def stream(
    x: Any, y: Any, shape: Shape, size_for: Callable[[tuple[int, ...]], int]
) -> Iterator[Batch]:
    """Yields the samples in order, in batches of at most `size_for(shape of one sample)`.

    Args:
        x: an array, or an iterable of batches `x`, `(x, y)` or `(x, y, weights)`.
        y: the labels of an array, or `None`.
        shape: the model's input shape, which every batch is made to have.
        size_for: the wanted batch size. Smaller batches are joined, since each call has a cost.
    """
    pending: list[Batch] = []
    count = 0
    for inputs, *others in sources(x, y):
        start = 0
        while start < inputs.shape[0]:
            sample = sample_shape(tuple(inputs.shape), shape)
            size = size_for(sample)
            if pending and (count >= size or pending[0][0].shape[1:] != sample):
                yield _joined(pending)
                pending, count = [], 0
            part = slice(start, start + size - count)
            values = np.asarray(inputs[part]).reshape(-1, *sample)
            labels, weights = (None if v is None else np.asarray(v[part]) for v in others)
            pending.append(Batch(values, labels, weights))
            start, count = part.stop, count + len(values)
    if not pending:
        raise ValueError("The data is empty: it holds no sample.")
    yield _joined(pending)


def sources(x: Any, y: Any) -> Iterator[tuple[Any, Any, Any]]:
    """Yields the inputs, labels and weights of one array, or of each batch of a dataset."""
    if isinstance(x, list | tuple | Rows) or hasattr(x, "__array__"):
        yield *_pair(x, y), None
        return
    for inputs, labels, weights in of_dataset(x, y):
        if isinstance(inputs, dict):
            raise TypeError(
                f"Expected batches x or (x, y), but received a dictionary of {list(inputs)}. "
                "With TensorFlow Datasets, pass `as_supervised=True`."
            )
        yield *_pair(np.asarray(inputs), None if labels is None else np.asarray(labels)), weights


def of_dataset(x: Any, y: Any) -> Iterator[tuple[Any, Any, Any]]:
    """Yields the inputs, labels and weights of each batch, as they are."""
    if not isinstance(x, Iterable) or isinstance(x, str | dict):
        raise TypeError(f"Expected an array or a batched dataset, but received {type(x).__name__}.")
    if y is not None:
        raise ValueError(
            "A dataset brings its own labels, as (x, y) batches: do not also pass `y`."
        )
    if hasattr(x, "cardinality") and x.cardinality() == _INFINITE:
        raise ValueError("The dataset never ends. Pass it without `.repeat()`.")
    yield from map(keras.utils.unpack_x_y_sample_weight, x)


def _pair(inputs: Any, labels: Any) -> tuple[Any, Any]:
    """Arrays stay as they are, so that one on disk is read a slice at a time."""
    inputs, labels = (np.asarray(v) if isinstance(v, list | tuple) else v for v in (inputs, labels))
    if len(inputs.shape) == 0:
        raise ValueError("The inputs must have a batch axis, but are a single number.")
    if labels is not None and np.shape(labels)[:1] != tuple(inputs.shape[:1]):
        raise ValueError(
            f"Inputs of shape {tuple(inputs.shape)} do not match labels of shape "
            f"{np.shape(labels)}. Each input needs one label, and a dataset must be batched."
        )
    return inputs, labels


def sample_shape(found: tuple[int, ...], wanted: Shape) -> tuple[int, ...]:
    """As in Keras, a last axis of size 1 is added or dropped to suit the model."""
    options = [found, (*found, 1), *([found[:-1]] if found[-1] == 1 else [])]
    for option in options:
        if len(option) == len(wanted) and all(
            want in (None, size) for want, size in zip(wanted, option, strict=True)
        ):
            return option[1:]
    raise ValueError(f"The model takes batches of shape {wanted}, but received shape {found}.")


def _joined(parts: list[Batch]) -> Batch:
    if len(parts) == 1:
        return parts[0]
    columns = ([v for v in column if v is not None] for column in zip(*parts, strict=True))
    inputs, labels, weights = (np.concatenate(column) if column else None for column in columns)
    assert inputs is not None
    return Batch(inputs, labels, weights)


def real(inputs: np.ndarray) -> np.ndarray:
    """An array of numbers. A pandas frame of floats and booleans arrives as one of objects."""
    if inputs.dtype == object:
        others = {kind for kind in {*map(type, inputs.flat)} if not issubclass(kind, _REAL)}
        if not others:
            return inputs.astype(np.float64)
        raise ValueError(f"Inputs must be real numbers, but some are {others.pop().__name__}.")
    if inputs.dtype.kind in "SUcmM" or inputs.dtype.names:
        raise ValueError(f"Inputs must be real numbers, but have dtype {inputs.dtype}.")
    return inputs


def finite(inputs: np.ndarray, dtype: str, first_index: int) -> np.ndarray:
    """The batch in this dtype. An error counts the samples from `first_index`."""
    with np.errstate(over="ignore"):
        inputs = real(inputs).astype(dtype, copy=False)
    good = np.isfinite(inputs).reshape(len(inputs), -1).all(axis=1)
    if not good.all():
        raise ValueError(f"Input {first_index + good.argmin()} holds NaN or infinity in {dtype}.")
    return inputs
