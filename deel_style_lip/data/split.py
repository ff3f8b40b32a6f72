"""Labelled samples as they were read, before any scaling."""

import dataclasses
import math

import numpy as np

from deel_style_lip.data import labels

MOST_VALUES = 10**9  # in one split; it is held in memory, in the end as float32


@dataclasses.dataclass(frozen=True, eq=False)
class Split:
    """Samples `x` and the name of each one's class, as text."""

    x: np.ndarray
    names: np.ndarray

    def __len__(self) -> int:
        return len(self.x)

    def hold_out(self, share: float, seed: int = 0) -> tuple["Split", "Split"]:
        """Returns the rest, and `share` of each class."""
        held = held_out(self.names, share, seed)
        return Split(self.x[~held], self.names[~held]), Split(self.x[held], self.names[held])


@dataclasses.dataclass(frozen=True)
class Dataset:
    """The splits of one source. At least one of the two is there.

    Attributes:
        train: the training split, or all the samples of a source without splits.
        test: the test split.
        full_scale: the value of a white pixel, if the source says what it is.
        classes: the class names, if the source gives them an order.
        notes: what reading did to the data, for the user to see.
    """

    train: Split | None
    test: Split | None
    full_scale: float | None = None
    classes: tuple[str, ...] = ()
    notes: tuple[str, ...] = ()


def held_out(names: np.ndarray, share: float, seed: int) -> np.ndarray:
    """Marks `share` of each class. Every class keeps a sample in the rest."""
    order = np.random.default_rng(seed).permutation(len(names))
    held = np.zeros(len(names), bool)
    _, classes = np.unique(names[order], return_inverse=True)
    by_class = order[np.argsort(classes, kind="stable")]
    for members in np.split(by_class, np.cumsum(np.bincount(classes))[:-1]):
        held[members[: min(math.ceil(share * len(members)), len(members) - 1)]] = True
    if not held.any():
        raise ValueError("No class has enough samples to hold one out. Add more data.")
    return held


def split_of(x: np.ndarray, y: np.ndarray, where: str) -> Split:
    """Checks arrays from a user, and names the classes of `y`."""
    if x.dtype.kind not in "biuf":
        raise ValueError(f"{where}: the inputs must be numbers, but have dtype {x.dtype}.")
    if x.size == 0 or x.ndim == 0:
        raise ValueError(f"{where}: there are no samples.")
    if y.ndim == 0 or len(x) != len(y):
        raise ValueError(f"{where}: inputs of shape {x.shape} do not match labels of {y.shape}.")
    x = x[:, None] if x.ndim == 1 else x
    finite = np.isfinite(x).all(axis=tuple(range(1, x.ndim)))
    if not finite.all():
        raise ValueError(f"{where}: input {finite.argmin()} holds NaN or infinity.")
    return Split(x, _class_names(y, where))


def check_size(shape: tuple[int, ...], where: str) -> None:
    if math.prod(shape) > MOST_VALUES:
        raise ValueError(
            f"{where}: data of shape {shape} is past the limit of {MOST_VALUES:,} values. "
            "Use fewer or smaller samples, or stream them through the Python API."
        )


def _class_names(y: np.ndarray, where: str) -> np.ndarray:
    if y.ndim == 2 and y.shape[1] > 1:
        y = labels.class_numbers(y, y.shape[1])
    if y.size != len(y):
        raise ValueError(f"{where}: each sample needs one label, but labels have shape {y.shape}.")
    y = y.ravel()
    if y.dtype.kind in "SU":
        return np.char.strip(np.char.decode(y, "utf-8") if y.dtype.kind == "S" else y)
    whole = np.isfinite(y) & (y == np.round(y.astype(float)))
    if not whole.all():
        raise ValueError(f"{where}: labels must be classes, but one is {y[whole.argmin()]}.")
    return y.astype(np.int64).astype(str)
