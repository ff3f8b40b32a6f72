"""The sentences that tell a user what a model takes, and so what a radius means."""

import numpy as np

from deel_style_lip.data.encoding import Encoding
from deel_style_lip.data.schema import Schema

_MOST_LISTED = 40  # of the tolerances of an array


def described(
    encoding: Encoding | None, table: Schema | None, tolerance: np.ndarray | None, norm: str
) -> str:
    if table:
        takes = "The model takes each column in its own units."
    else:
        takes = encoding.takes if encoding else ""
    if tolerance is None:
        takes = takes or "The model does not record how its input is scaled."
        units = "those units" if table or encoding else "the units of that input"
        return f"{takes} Radii are {norm.capitalize()} distances in {units}."
    meaning = {
        "l2": "the squares of the changes, each in its tolerance, add up to 1",
        "l1": "the changes, each in its tolerance, add up to 1",
        "linf": "all are off by their tolerance at once",
    }[norm]
    return (
        f"{takes} Radii count in tolerances: {_listed(tolerance, table)}. At radius 1, {meaning}."
    ).lstrip()


def _listed(tolerance: np.ndarray, table: Schema | None) -> str:
    values = np.ravel(tolerance)
    if table:
        return ", ".join(f"{name} ±{values[place]:g}" for name, place in table.numeric.items())
    if np.ptp(values) == 0:
        return f"±{values[0]:g} for each value"
    if values.size <= _MOST_LISTED:
        return ", ".join(f"±{value:g}" for value in values)
    return f"from ±{values.min():g} to ±{values.max():g}"
