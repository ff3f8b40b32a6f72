"""Reads the cells of one column of a table, as numbers or as the names of categories."""

import re
from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd

# How spreadsheets, R, SQL and people write a missing number. In a column of names, only an empty
# cell and the first of these are missing, since "NA" or "None" may well be a category.
_MISSING = ("?", "", "na", "n/a", "#n/a", "<na>", "nan", "null", "none", "nil", "-", "--", ".", "–")
_DRESSED_NUMBER = re.compile(r"[-+(<>~'$€£¥ ]*\d[\d.,'’_\s]*\)?\s*([%€$£-]|°\w|(?<=\s)\S{1,4})?")
_DATE = re.compile(r"(\d{1,4}([-/.])(\d\d?|[A-Za-z]{3})\2\d{2,4}|\d\d?:\d\d)(\D.*)?")
_BOOLEANS = {"true": "True", "false": "False"}


def numbers(column: pd.Series) -> np.ndarray:
    """Float64, with NaN where a value is missing. Any other text is an error that names it."""
    values, unread = _parsed(column)
    if unread.any():
        cell = column.iloc[unread.argmax()]
        raise ValueError(
            f"Column {column.name!r} must hold numbers, but {place(column, unread)} has {cell!r}. "
            "Write plain numbers, with a decimal point and no unit or thousands separator, and "
            "leave a missing one empty. A column of codes can be named as `categorical`."
        )
    with np.errstate(over="ignore"):
        if (huge := np.isinf(values.astype(np.float32))).any():
            raise ValueError(
                f"Column {column.name!r} has {values[huge.argmax()]:g} in {place(column, huge)}, "
                "which float32 cannot hold."
            )
    return values


def is_numeric(column: pd.Series) -> bool:
    """Whether most cells that are filled look like numbers, perhaps with a unit or a separator."""
    if _has_number_dtype(column):
        return True
    if isinstance(column.dtype, pd.CategoricalDtype) or is_date(column):
        return False
    values, unread = _parsed(column)
    others = column[unread].astype(str).str.strip().value_counts()
    dressed = sum(count for text, count in others.items() if _DRESSED_NUMBER.fullmatch(text))
    return 2 * (np.isfinite(values).sum() + dressed) > np.isfinite(values).sum() + unread.sum()


def are_numbers(texts: Sequence[str]) -> np.ndarray:
    """Marks the texts that are numbers, or that stand for a missing one."""
    return ~_parsed(pd.Series(texts, dtype=str))[1]


def without(column: pd.Series, ignored: int | None) -> pd.Series:
    """The column with its cells of this value missing."""
    if ignored is None:
        return column
    codes, names = categories(column)
    return column.mask(codes == names.index(str(ignored))) if str(ignored) in names else column


def is_date(column: pd.Series) -> bool:
    if column.dtype.kind in "mM":
        return True
    first = column.dropna().head(100).astype(str).str.strip()
    return 2 * sum(bool(_DATE.fullmatch(text)) for text in first) > len(first)


def categories(column: pd.Series) -> tuple[np.ndarray, list[str]]:
    """The different names, and for each cell the number of its name, or −1 if it is missing."""
    codes, values = pd.factorize(column)
    names = [name_of(value) for value in values]
    kept = {name: i for i, name in enumerate(dict.fromkeys(n for n in names if n not in ("", "?")))}
    return np.array([*(kept.get(name, -1) for name in names), -1])[codes], list(kept)


def name_of(value: Any) -> str:
    """One spelling for a category, whether a file or a frame held it.

    >>> [name_of(value) for value in (3, 3.0, "3.0", " north ", True, "TRUE", "007")]
    ['3', '3', '3', 'north', 'True', 'True', '007']
    """
    text = re.sub(r"^(-?\d+)\.0+$", r"\1", str(value).strip())
    return _BOOLEANS.get(text.lower(), text)


def place(column: pd.Series, marked: np.ndarray) -> str:
    """Names the first marked cell, by its line in a file or its index in a frame."""
    return f"{'line' if column.index.name == 'line' else 'row'} {column.index[marked.argmax()]}"


def _has_number_dtype(column: pd.Series) -> bool:
    return column.dtype.kind in "iuf"


def _parsed(column: pd.Series) -> tuple[np.ndarray, np.ndarray]:
    """The numbers, and a mark on each cell that is neither a number nor missing."""
    if _has_number_dtype(column):
        return column.to_numpy(np.float64, na_value=np.nan), np.zeros(len(column), bool)
    text = column.astype(str).str.strip().str.replace("−", "-")
    missing = (text.isna() | text.str.lower().isin(_MISSING)).to_numpy()
    values = pd.to_numeric(text.mask(missing), errors="coerce").to_numpy(
        np.float64, na_value=np.nan
    )
    return values, np.isnan(values) & ~missing
