"""Samples that can be read in any order, from memory or from a temporary file."""

import dataclasses
import itertools
import math
import os
import shutil
import tempfile
import weakref
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

_VALUES_PER_CHUNK = 2**22
_MOST_BYTES_IN_MEMORY = 2**28


@dataclasses.dataclass(frozen=True, eq=False)
class Rows:
    """Some rows of a store, which stay in their own dtype until they are read, as float32.

    Attributes:
        store: an array or a `Spool`.
        places: the numbers of these rows in it.
        divisor: what their values are divided by: a number, or an array like one sample.
    """

    store: Any
    places: np.ndarray
    divisor: Any = 1.0

    @classmethod
    def of(cls, store: Any, divisor: float = 1.0) -> "Rows":
        return cls(store, np.arange(store.shape[0]), divisor)

    @property
    def shape(self) -> tuple[int, ...]:
        return len(self), *self.store.shape[1:]

    def __len__(self) -> int:
        return len(self.places)

    def __getitem__(self, which: Any) -> np.ndarray:
        return scaled(self.store[self.places[which]], self.divisor)

    def subset(self, which: Any) -> "Rows":
        return dataclasses.replace(self, places=self.places[which])


class Spool:
    """Keeps a stream of batches, in a file if they are large. The file has no name, so that nothing
    is left of it after a kill.

    Args:
        batches: one or more arrays that differ only in their length.
        folder: on whose disk to keep the file; by default the system's temporary folder.
        count: how many samples will come, if that is known. A disk without room is then refused.
    """

    def __init__(
        self, batches: Iterable[np.ndarray], folder: str | os.PathLike[str] | None, count: int = 0
    ) -> None:
        batches, folder = iter(batches), os.fspath(folder or tempfile.gettempdir())
        first = next(batches)
        _check_room(folder, count * first[0].nbytes)
        self._dtype, count = first.dtype, 0
        self._file: Any = tempfile.SpooledTemporaryFile(_MOST_BYTES_IN_MEMORY, dir=folder)  # noqa: SIM115
        close = weakref.finalize(self, self._file.close)
        for batch in itertools.chain([first], batches):
            if (batch.dtype, batch.shape[1:]) != (first.dtype, first.shape[1:]):
                raise ValueError(
                    f"The samples must be alike, but some are {first.dtype} of shape "
                    f"{first.shape[1:]} and others {batch.dtype} of shape {batch.shape[1:]}."
                )
            self._file.write(batch.tobytes())
            count += len(batch)
        self.shape = (count, *first.shape[1:])
        self._array: np.ndarray | None = None
        self._file.seek(0)
        if count * first[0].nbytes <= _MOST_BYTES_IN_MEMORY:
            self._array = np.frombuffer(self._file.read(), self._dtype).reshape(self.shape)
            close()

    def __getitem__(self, places: np.ndarray) -> np.ndarray:
        # Mapped anew each time, since the pages that a map has read count as the process's memory.
        return np.asarray(self.whole()[places])

    def whole(self) -> np.ndarray:
        """All the samples, read-only."""
        if self._array is not None:
            return self._array
        return np.memmap(self._file, self._dtype, "r", shape=self.shape)


def _check_room(folder: str, size: int) -> None:
    if size > _MOST_BYTES_IN_MEMORY and size > (free := shutil.disk_usage(folder).free):
        raise OSError(
            f"{folder}: training keeps the samples on this disk, and needs {size / 1e9:.1f} GB "
            f"where {free / 1e9:.1f} are free. Use another disk, or fewer or smaller samples."
        )


def scaled(stored: np.ndarray, divisor: Any) -> np.ndarray:
    """Stored values as a model's float32 inputs."""
    with np.errstate(over="ignore"):
        values = stored if stored.dtype.itemsize > 4 else stored.astype(np.float32, copy=False)
        return (values if np.all(divisor == 1) else values / divisor).astype(np.float32, copy=False)


def chunk_size(sample_shape: tuple[int, ...]) -> int:
    """How many samples to hold at once in a pass over the data."""
    return max(1, _VALUES_PER_CHUNK // max(math.prod(sample_shape), 16))


def chunks(x: Any, step: int = 1) -> Iterator[np.ndarray]:
    """Every `step`-th sample of an array or of `Rows`, a few at a time."""
    size = step * chunk_size(x.shape[1:])
    return (np.asarray(x[start : start + size : step]) for start in range(0, len(x), size))
