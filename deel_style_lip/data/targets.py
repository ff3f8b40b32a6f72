"""Reads what a model should have predicted, for each task."""

from collections.abc import Sequence

import numpy as np
import pandas as pd

from deel_style_lip.data import cells, labels, schema

UNLABELLED = -1  # in place of a class number; a regression's target is NaN there
_YES_OR_NO = {"True": 1, "False": 0, "yes": 1, "no": 0, "y": 1, "n": 0, "1": 1, "0": 0, "-1": -1}


def quantities(y: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    """A regression's targets in float64, in the shape of its outputs."""
    y = _reshaped(y, shape, "targets")
    if y.dtype.kind not in "biuf":
        columns = y.reshape(len(y), -1).T
        y = np.stack([cells.numbers(pd.Series(c, name="target")) for c in columns], 1).reshape(
            shape
        )
    if np.isinf(y).any():
        raise ValueError("The targets hold infinity. Write a missing one as NaN.")
    return y.astype(np.float64)


def yes_or_no(y: np.ndarray, shape: tuple[int, ...], ignored: int | None) -> np.ndarray:
    """A 1 or a 0 for each output, from 0/1, ±1, booleans, or words such as `yes`."""
    y = _reshaped(y, shape, "labels")
    if y.dtype.kind not in "biuf":
        codes, names = cells.categories(cells.without(pd.Series(y.ravel()), ignored))
        values = [_YES_OR_NO.get(name, _YES_OR_NO.get(name.lower())) for name in names]
        if None in values:
            raise ValueError(
                f"Each label must be 1 or 0, but one is {names[values.index(None)]!r}."
            )
        y = np.array([*values, np.nan])[codes].reshape(shape)
        ignored = None
    return classes(y, shape, 1, ignored, gaps=True)


def classes(
    y: np.ndarray, shape: tuple[int, ...], outputs: int, ignored: int | None, gaps: bool = False
) -> np.ndarray:
    """Class numbers of this shape, from numbers or from one-hot rows along a further axis.

    Args:
        y, shape: the labels, and the shape of the predictions.
        outputs: the number of logits behind each prediction.
        ignored: a label that stands for none.
        gaps: whether NaN stands for none too.
    """
    if len(shape) > 1:
        width = outputs if y.shape == (*shape, outputs) else 1
        y = (y if width > 1 else _reshaped(y, shape, "labels")).reshape(-1, width)
    known = np.ones(len(y), bool)
    if y.size == len(y) and y.dtype.kind in "iuf":
        known = (y.ravel() != (np.nan if ignored is None else ignored)) & ~(
            gaps & np.isnan(y.ravel())
        )
    found = np.full(len(y), UNLABELLED, np.int32)
    if known.any():
        found[known] = labels.class_numbers(y if known.all() else y[known], outputs)
    return found.reshape(shape)


def are_names(y: np.ndarray, names: Sequence[str]) -> bool:
    """Whether labels name their classes: as text does, or numbers where a name is one."""
    is_numbered = pd.to_numeric(pd.Series(names), errors="coerce").notna().any()
    return y.dtype.kind not in "biuf" or bool(is_numbered and y.size == len(y))


def by_name(y: np.ndarray, names: Sequence[str], ignored: int | None) -> np.ndarray:
    """The number of each named class, or NaN where a label is missing or ignored."""
    return schema.numbered(
        cells.without(pd.Series(y.ravel()), ignored), names, "The labels hold"
    ).reshape(y.shape)


def _reshaped(y: np.ndarray, shape: tuple[int, ...], kind: str) -> np.ndarray:
    """Axes of size 1 may be left out."""
    if [n for n in y.shape[1:] if n != 1] != [n for n in shape[1:] if n != 1] or len(y) != shape[0]:
        raise ValueError(
            f"The model predicts the shape {shape[1:]} for each input, but the {kind} have "
            f"{y.shape[1:]}."
        )
    return y.reshape(shape)
