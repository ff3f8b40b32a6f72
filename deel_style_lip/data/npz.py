"""Streams the arrays of an `.npz` file."""

import contextlib
import math
import re
import zipfile
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import IO

import numpy as np
from numpy.lib import format as npy

from deel_style_lip.data import rows
from deel_style_lip.data.split import WHOLE, Source, Split, role

_MOST_FORTRAN_BYTES = 2**30  # such an array cannot be read by rows
_KINDS = {"x": "images?|inputs?|features|data|x", "y": "labels?|targets?|y"}


def source(path: Path) -> Source:
    """Pairs the arrays by their names: `x` with `y`, `x_valid` with `y_valid`, and the like."""
    if not zipfile.is_zipfile(path):
        raise ValueError(f"{path}: not an .npz file, or a damaged one.")
    with _explained(str(path)), zipfile.ZipFile(path) as archive:
        keys = [name.removesuffix(".npy") for name in archive.namelist()]
    inputs, labels = (_by_split(keys, kind) for kind in _KINDS.values())
    pairs = {name: (inputs[name], labels[name]) for name in inputs if name in labels}
    if named := [pair for name, pair in pairs.items() if role(name)]:
        # A pair of another name may be a split only if its samples are alike, unlike `x_mean`.
        like = _sample_shape(path, named[0][0])
        pairs = {n: p for n, p in pairs.items() if role(n) or _sample_shape(path, p[0]) == like}
    if not pairs:
        raise ValueError(
            f"{path}: expected the arrays x and y, or x_train and y_train, but found "
            f"{', '.join(keys) or 'none'}."
        )
    others = [key for key in keys if not any(key in pair for pair in pairs.values())]
    return Source(
        str(path),
        tuple(pairs),
        lambda names: [_split(path, name, *pairs[name]) for name in names],
        unlabelled=tuple(
            key
            for name, key in inputs.items()
            if key in others and role(name) in ("test", "validation")
        ),
        notes=(f"Skipped the arrays {', '.join(others)}.",) if others else (),
    )


def _by_split(keys: list[str], kind: str) -> dict[str, str]:
    """The arrays of one kind, by the rest of their names. A short name, such as `x`, wins."""
    found: dict[str, str] = {}
    for key in sorted(keys, key=len):
        pattern = rf"(?:{kind})[-_ ]?(.*)|(.*?)[-_ ](?:{kind})|(train|test|val|valid)(?:{kind})"
        if match := re.fullmatch(pattern, key.lower()):
            found.setdefault(match[1] or match[2] or match[3] or WHOLE, key)
    return found


def _sample_shape(path: Path, key: str) -> tuple[int, ...] | None:
    with contextlib.suppress(ValueError), _Array.opened(path, key) as array:
        return array.shape[1:]
    return None


def _split(path: Path, name: str, x: str, y: str) -> Split:
    with _Array.opened(path, x) as inputs, _Array.opened(path, y) as labels:
        if inputs.shape[:1] != labels.shape[:1]:
            raise ValueError(
                f"{inputs.where}: inputs of shape {inputs.shape} do not match labels of "
                f"{labels.shape}."
            )
        size = min(inputs.chunk_size, labels.chunk_size)

    def read() -> Iterator[tuple[np.ndarray, np.ndarray]]:
        with _Array.opened(path, x) as inputs, _Array.opened(path, y) as labels:
            yield from zip(inputs.chunks(size), labels.chunks(size), strict=True)

    return Split(name, f"{path} ({x}, {y})", inputs.shape, inputs.dtype, read)


class _Array:
    """One open array of the file. NumPy itself reads only whole ones."""

    def __init__(self, member: IO[bytes], where: str) -> None:
        self._member, self.where = member, where
        with _explained(where):
            first_version = npy.read_magic(member) == (1, 0)
            header = npy.read_array_header_1_0 if first_version else npy.read_array_header_2_0
            self.shape, self._fortran, self.dtype = header(member)
        self._row_bytes = math.prod(self.shape[1:]) * self.dtype.itemsize
        self.chunk_size = rows.chunk_size((self._row_bytes // min(self.dtype.itemsize or 1, 8),))
        if self.dtype.hasobject:
            raise ValueError(
                f"{where}: holds pickled Python objects, which are not safe to load. "
                "Save it with `.astype(str)` or a numeric type."
            )
        if self._fortran and self.shape[0] * self._row_bytes > _MOST_FORTRAN_BYTES:
            raise ValueError(
                f"{where}: it is stored by columns, and is past the limit of 1 GB for that. "
                "Save it with `np.ascontiguousarray`."
            )

    @classmethod
    @contextlib.contextmanager
    def opened(cls, path: Path, key: str) -> Iterator["_Array"]:
        with contextlib.ExitStack() as stack:
            with _explained(f"{path} ({key})"):
                member = stack.enter_context(zipfile.Path(path, f"{key}.npy").open("rb"))
            yield cls(member, f"{path} ({key})")

    def chunks(self, size: int) -> Iterator[np.ndarray]:
        count = self.shape[0]
        whole = self._next(count) if self._fortran else None
        for start in range(0, count, size):
            length = min(size, count - start)
            yield self._next(length) if whole is None else whole[start : start + length]

    def _next(self, count: int) -> np.ndarray:
        with _explained(self.where):
            values = np.frombuffer(self._member.read(count * self._row_bytes), self.dtype)
            return values.reshape(count, *self.shape[1:], order="F" if self._fortran else "C")


@contextlib.contextmanager
def _explained(where: str) -> Iterator[None]:
    try:
        yield
    except (zipfile.BadZipFile, zlib.error, EOFError, FileNotFoundError, ValueError) as error:
        raise ValueError(f"{where}: the file is damaged ({error}).") from error
