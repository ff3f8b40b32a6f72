"""A model's inputs as one array, from whatever a user passes: arrays, several, or a table."""

import dataclasses
import functools
import math
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import keras
import numpy as np
import pandas as pd

from deel_style_lip.backend import Shape, Tensor
from deel_style_lip.data import batches, rows, schema, sequences
from deel_style_lip.data.schema import Schema
from deel_style_lip.data.sequences import Padding


@dataclasses.dataclass(frozen=True, eq=False)
class Inputs:
    """Several inputs are flattened and set side by side, so that they count as one vector.

    Attributes:
        structure: the model's symbolic inputs, in its own list or dictionary.
        dtype: that in which they are held.
        table: the schema, if the model records one.
        padding: what goes before a short sequence, if the model records that.
    """

    structure: Any
    dtype: str
    table: Schema | None = None
    padding: Padding | None = None

    def __post_init__(self) -> None:
        if self.are_several and any(None in shape for shape in self.shapes):
            raise ValueError(f"Several inputs need fixed sizes, but theirs are {self.shapes}.")
        if self.table and self.shapes != [(len(self.table.feature_names),)]:
            raise ValueError("The model's input does not fit the table that its metadata records.")

    @functools.cached_property
    def shapes(self) -> list[Any]:
        """That of one sample of each input."""
        return [tuple(x.shape[1:]) for x in keras.tree.flatten(self.structure)]

    @property
    def names(self) -> list[str]:
        if isinstance(self.structure, Mapping):
            return [".".join(map(str, p)) for p, _ in keras.tree.flatten_with_path(self.structure)]
        return [x.name for x in keras.tree.flatten(self.structure)]

    @property
    def are_several(self) -> bool:
        return len(self.shapes) > 1

    @property
    def shape(self) -> Shape:
        """That of a batch of the one array."""
        return None, *((sum(map(math.prod, self.shapes)),) if self.are_several else self.shapes[0])

    def split(self, x: Tensor, library: Any = keras.ops) -> list[Tensor]:
        """The model's inputs, from the one array. `library` is `keras.ops` or NumPy."""
        if not self.are_several:
            return [x]
        ends = np.cumsum([0, *map(math.prod, self.shapes)]).tolist()
        spans = zip(ends, ends[1:], self.shapes, strict=False)
        return [library.reshape(x[:, start:end], (-1, *shape)) for start, end, shape in spans]

    def joined(self, parts: list[Tensor], library: Any = keras.ops) -> Tensor:
        """The inverse of `split`."""
        if not self.are_several:
            return parts[0]
        pairs = zip(parts, self.shapes, strict=True)
        flat = [library.reshape(x, (-1, math.prod(shape))) for x, shape in pairs]
        return library.concatenate(flat, axis=1)

    def as_given(self, x: np.ndarray) -> Any:
        """Samples of the one array, along any leading axes, as the model's `predict` takes them."""
        if not self.are_several:
            return x
        parts = self.split(x.reshape(-1, x.shape[-1]), np)
        shaped = [part.reshape(*x.shape[:-1], *part.shape[1:]) for part in parts]
        return keras.tree.pack_sequence_as(self.structure, shaped)

    def read(self, x: Any, y: Any) -> tuple[Any, Any]:
        """A user's data as `batches.stream` takes it. A plain array or dataset stays as it is."""
        if isinstance(x, pd.DataFrame):
            x, y = self._with_targets(x, y)
        if self.table and isinstance(y, pd.DataFrame):
            y = pd.concat(self.table.in_target_order([c for _, c in y.items()]), axis=1)
        if isinstance(x, pd.DataFrame):
            return self._in_parts([x], y), None
        if self._is_structure(x):
            return self._in_parts(self._ordered(x), y), None
        if self.padding and self.padding.is_needed(x):
            return self.padding.padded(x), y
        if sequences.are_unequal(x):  # each is a batch of its own
            labels = [None] * len(x) if y is None else np.asarray(y)[:, None]
            if len(labels) != len(x):
                raise ValueError(f"Received {len(labels)} labels for {len(x)} sequences.")
            return zip((np.asarray(sequence)[None] for sequence in x), labels, strict=True), None
        if hasattr(x, "__array__") or isinstance(x, list | tuple | rows.Rows):
            return x, y
        if not (
            self.table or self.padding or self.are_several or isinstance(self.structure, Mapping)
        ):
            return x, y
        return self._each_batch(batches.of_dataset(x, y)), None

    def _is_structure(self, x: Any) -> bool:
        return isinstance(x, Mapping) or (self.are_several and isinstance(x, list | tuple))

    def _each_batch(self, dataset: Iterable[tuple[Any, Any, Any]]) -> Iterator[tuple]:
        for x, y, weights in dataset:
            inputs, labels = self.read(x, y)
            yield from inputs if isinstance(inputs, Iterator) else [(inputs, labels, weights)]

    def _with_targets(self, frame: pd.DataFrame, y: Any) -> tuple[pd.DataFrame, Any]:
        """`y` may name columns. Without it, those that the model predicts serve, if present."""
        if (
            y is None
            and self.table
            and self.table.targets
            and schema.has(frame, self.table.targets)
        ):
            y = self.table.targets
        if (names := column_names(frame, y)) is not None:
            y = pd.concat(schema.select(frame, names), axis=1)
            frame = frame.drop(columns=y.columns)
        return frame, y

    def _ordered(self, x: Any) -> list[Any]:
        if isinstance(x, Mapping):
            if missing := [name for name in self.names if name not in x]:
                raise TypeError(
                    f"The model takes the input {missing[0]!r}, but received a dictionary of "
                    f"{list(x)}. With TensorFlow Datasets, pass `as_supervised=True`."
                )
            return [x[name] for name in self.names]
        if len(x) != len(self.shapes):
            raise ValueError(f"The model takes {len(self.shapes)} inputs, but received {len(x)}.")
        return list(x)

    def _in_parts(self, parts: list[Any], y: Any) -> Iterator[tuple[np.ndarray, Any]]:
        parts, y = [np.asarray(p) if isinstance(p, list | tuple) else p for p in parts], as_array(y)
        counts = [part.shape[0] for part in parts] + ([] if y is None else [len(y)])
        if len(set(counts)) > 1:
            raise ValueError(f"Each input and the labels need one length, but have {counts}.")
        size = rows.chunk_size(tuple(n or 1 for n in self.shape[1:]))
        for cut in (slice(start, start + size) for start in range(0, counts[0], size)):
            arrays = [self._array(part, cut, s) for part, s in zip(parts, self.shapes, strict=True)]
            yield self.joined(arrays, np), None if y is None else y[cut]

    def _array(self, part: Any, cut: slice, shape: Shape) -> np.ndarray:
        if isinstance(part, pd.DataFrame) and self.table:
            return self.table.encode(part.iloc[cut])
        values = batches.real(np.asarray(part.iloc[cut] if hasattr(part, "iloc") else part[cut]))
        return values.reshape(len(values), *batches.sample_shape(values.shape, (None, *shape)))


def column_names(frame: Any, y: Any) -> list[str] | None:
    """The columns that `y` names, or `None` if it holds the targets themselves."""
    if not isinstance(frame, pd.DataFrame) or not isinstance(y, str | list | tuple):
        return None
    if isinstance(y, str):
        return [y]
    are_text = 0 < len(y) <= frame.shape[1] and all(isinstance(name, str) for name in y)
    return list(y) if are_text and (len(y) != len(frame) or schema.has(frame, y)) else None


def feature_columns(x: Any, y: Any) -> list[str] | None:
    """The names of a frame's columns, without those that `y` names."""
    if not isinstance(x, pd.DataFrame):
        return None
    targets = {column.name for column in schema.select(x, column_names(x, y) or [])}
    return [str(name) for name in x.columns if name not in targets]


def as_array(y: Any) -> np.ndarray | None:
    return None if y is None else np.asarray(y)
