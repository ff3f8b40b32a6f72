"""Checks of the numbers that users pass, with errors that name the argument."""

import math
import numbers
from collections.abc import Sequence
from typing import Any

import keras
import numpy as np


def positive_number(name: str, value: Any, *, zero: bool = False, infinite: bool = False) -> float:
    """Returns `value` as a float above 0; the flags also admit 0 and infinity."""
    if not (
        isinstance(value, numbers.Real)
        and (float(value) > 0 or (zero and value == 0))
        and (infinite or math.isfinite(value))
    ):
        kind = "a number" if infinite else "a finite number"
        limit = "of at least 0" if zero else "above 0"
        raise ValueError(f"`{name}` must be {kind} {limit}, but received {value!r}.")
    return float(value)


def fraction(name: str, value: Any, *, zero: bool = False) -> float:
    """Returns `value` as a float strictly between 0 and 1; the flag also admits 0."""
    if positive_number(name, value, zero=zero) >= 1:
        raise ValueError(f"`{name}` must be below 1, but received {value!r}.")
    return float(value)


def value_range(name: str, value: Any) -> tuple[float, float] | None:
    """Returns `None`, or the least and the greatest value that an input may take."""
    if value is None:
        return None
    ends = np.ravel(np.asarray(value, object)).tolist()
    if (
        len(ends) != 2
        or not all(isinstance(end, numbers.Real) for end in ends)
        or not ends[0] < ends[1]
    ):
        raise ValueError(f"`{name}` must be two rising numbers, as (0, 1), but received {value!r}.")
    return float(ends[0]), float(ends[1])


def positive_integer(name: str, value: Any, least: int = 1) -> int:
    if not isinstance(value, numbers.Integral) or isinstance(value, bool) or int(value) < least:
        raise ValueError(
            f"`{name}` must be an integer of at least {least}, but received {value!r}."
        )
    return int(value)


def optional_integer(name: str, value: Any) -> int | None:
    if value is not None and (not isinstance(value, numbers.Integral) or isinstance(value, bool)):
        raise ValueError(f"`{name}` must be an integer or `None`, but received {value!r}.")
    return None if value is None else int(value)


def per_axis(name: str, value: int | Sequence[int], rank: int, least: int = 1) -> tuple[int, ...]:
    """Returns one integer of at least `least` for each of `rank` spatial axes."""
    values = np.ravel(value).tolist() * (rank if np.ndim(value) == 0 else 1)
    if len(values) != rank:
        raise ValueError(f"`{name}` must be one integer or {rank}, but received {value!r}.")
    return tuple(positive_integer(name, item, least) for item in values)


def one_of(name: str, value: Any, choices: Sequence[str]) -> str:
    if not isinstance(value, str) or value.lower() not in choices:
        raise ValueError(f"`{name}` must be one of {list(choices)}, but received {value!r}.")
    return value.lower()


def image_data_format(value: str | None) -> str:
    """Returns the layout asked for, or Keras's global one for `None`."""
    chosen = keras.config.image_data_format() if value is None else value
    return one_of("data_format", chosen, ("channels_last", "channels_first"))
