"""How far each entry of a model's input may be off, from the ways in which users say it."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd

from deel_style_lip.data import schema
from deel_style_lip.data.inputs import Inputs

_SMALLEST, _LARGEST = 1e-30, 1e30


def resolved(
    given: Any, recorded: Any, inputs: Inputs, columns: Sequence[Any] | None = None
) -> np.ndarray | None:
    """A float64 array that broadcasts to one sample, or `None` if neither says anything.

    Args:
        given: the user's `tolerance`.
        recorded: the model's own. It also serves for the columns that `given` does not name.
        inputs: the model's.
        columns: their names, where the model records none and the data is a frame.
    """
    if given is None and recorded is None:
        return None
    given = recorded if given is None else given
    given = given.to_dict() if isinstance(given, pd.Series) else given
    values: Any
    if inputs.are_several:
        values = _by_input(given, inputs)
    elif inputs.table:
        values = for_table(given, recorded, inputs.table)
    elif isinstance(given, Mapping):
        if columns is None:
            raise ValueError(
                "`tolerance` names columns, but the model records none. Pass the data as a pandas "
                "frame, or the tolerances as an array."
            )
        values = _by_name(given, dict.fromkeys(map(str, columns)), "column")
    else:
        values = given
    return checked(values, inputs.shape[1:])


def for_table(given: Any, defaults: Any, table: schema.Schema) -> np.ndarray:
    """One for each entry of the input. Categories, and marks of missing values, never move."""
    numeric, values = table.numeric, np.zeros(len(table.feature_names))
    if isinstance(given, Mapping):
        known: dict[str, Any] = {column.name: 0.0 for column in table.columns}
        known |= {name: None if defaults is None else defaults[i] for name, i in numeric.items()}
        by_column = _by_name(given, known, "column")
    elif np.shape(given) == values.shape:
        return _numbers(given)
    elif np.shape(given) == (len(table.columns),):
        by_column = list(given)
    elif np.shape(given) in ((), (len(numeric),)):
        values[list(numeric.values())] = _numbers(given)
        return values
    else:
        raise ValueError(
            f"`tolerance` needs one number for each of the columns {schema.shortened([*numeric])}, "
            f"but has shape {np.shape(given)}."
        )
    for column, value in zip(table.columns, _numbers(by_column), strict=True):
        if column.name in numeric:
            values[numeric[column.name]] = value
        elif value:
            raise ValueError(f"Column {column.name!r} holds categories, which have no tolerance.")
    return values


def checked(given: Any, shape: Sequence[int | None]) -> np.ndarray:
    """The tolerances with one axis for each of a sample's."""
    values = _numbers(given)
    if values.ndim == len(shape) - 1 and shape[-1] == 1 and values.shape[-1:] > (1,):
        values = values[..., None]  # as for the data, a last axis of size 1 may be left out
    pairs = zip(values.shape[::-1], shape[::-1], strict=False)
    if values.ndim > len(shape) or any(size not in (1, wanted) for size, wanted in pairs):
        raise ValueError(
            f"`tolerance` has shape {values.shape}, which does not broadcast to a sample's, "
            f"{tuple(shape)}."
        )
    if not values.any():
        raise ValueError("Every tolerance is 0, so nothing can move. Give at least one above 0.")
    return values.reshape((1,) * (len(shape) - values.ndim) + values.shape)


def distances(moves: np.ndarray, tolerance: np.ndarray | None, norm: str = "l2") -> np.ndarray:
    """The size of each change in a batch. It is infinite if one moves what must not."""
    if tolerance is not None:
        with np.errstate(divide="ignore", invalid="ignore"):
            moves = np.where(moves == 0, 0, moves / tolerance)
    flat = moves.reshape(len(moves), -1).astype(np.float64)
    return np.linalg.norm(flat, {"l1": 1, "l2": 2, "linf": np.inf}[norm], axis=1)


def _numbers(given: Any) -> np.ndarray:
    try:
        values = np.array(given, np.float64)
    except (TypeError, ValueError):
        values = np.array(np.nan)
    if not ((values == 0) | (values >= _SMALLEST) & (values <= _LARGEST)).all():
        raise ValueError(
            f"Each `tolerance` must be 0, or a number from {_SMALLEST:g} to {_LARGEST:g}, but "
            f"received {given!r}."
        )
    return values


def _by_name(given: Mapping[Any, Any], defaults: Mapping[str, Any], kind: str) -> list[Any]:
    """In the order of the defaults, among which `None` is none."""
    if unknown := [name for name in given if not schema.has(_header(defaults), [name])]:
        raise ValueError(
            f"`tolerance` names the {kind} {unknown[0]!r}, but the model takes "
            f"{schema.shortened([*defaults])}."
        )
    names = [column.name for column in schema.select(_header(defaults), given)]
    values = {**defaults, **dict(zip(names, given.values(), strict=True))}
    if missing := [name for name, value in values.items() if value is None]:
        raise ValueError(
            f"`tolerance` lacks the {kind}s {schema.shortened(missing)}. Give each one, and 0 for "
            "those that never move."
        )
    return list(values.values())


def _header(names: Mapping[str, Any]) -> pd.DataFrame:
    return pd.DataFrame(columns=list(names))


def _by_input(given: Any, inputs: Inputs) -> np.ndarray:
    if isinstance(given, Mapping):
        given = _by_name(given, dict.fromkeys(inputs.names), "input")
    elif not isinstance(given, list | tuple) or len(given) != len(inputs.shapes):
        return _numbers(given)  # one number, or one for each entry of them all
    elif isinstance(inputs.structure, Mapping):
        raise ValueError(f"The inputs {inputs.names} have no order, so give `tolerance` by name.")
    parts = [
        np.broadcast_to(checked(part, shape) if np.any(part) else 0.0, shape)[None]
        for part, shape in zip(given, inputs.shapes, strict=True)
    ]
    return inputs.joined(parts, np)[0]
