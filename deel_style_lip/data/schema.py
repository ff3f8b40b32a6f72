"""The columns of a table that a model takes, and how they become its inputs."""

import collections
import dataclasses
import functools
import re
import unicodedata
from collections.abc import Collection, Sequence
from typing import Any

import numpy as np
import pandas as pd

from deel_style_lip.backend import Tensor
from deel_style_lip.data import cells, labels, record

_KEY, _FORMAT = "table", 1
_GAP = float(np.finfo(np.float32).min)  # stands for NaN in a comparison
_NAMES_ROWS = "it identifies the rows"
_MOST_CATEGORIES = 200  # unless the user names the column as categorical
_FEWEST_ROWS_TO_JUDGE = 20  # in fewer, values may all differ by chance
_IDENTIFIER = re.compile(r"(.*[\W_])?(id|uuid|index|serial|no\.|nr)|id[\W_].*|unnamed: \d+|#")


@dataclasses.dataclass(frozen=True)
class Column:
    """One column that the model takes.

    Attributes:
        categories: their names, or `None` for a column of numbers.
        fill: what stands for a missing number: the median in training.
        has_gaps: whether training saw missing values. The model is then told which are missing.
    """

    name: str
    categories: tuple[str, ...] | None = None
    fill: float = 0.0
    has_gaps: bool = False

    def values(self, column: pd.Series) -> np.ndarray:
        """Its numbers, or the numbers of its categories, with NaN where one is missing."""
        if self.categories is None:
            return cells.numbers(column)
        return numbered(column, self.categories, f"Column {self.name!r} has the category")


@dataclasses.dataclass(frozen=True)
class Schema:
    """It is saved with a model, so that a later table is matched by name and read the same way.

    The model's input has one entry for each column of numbers, in that column's own units, and a
    0 or 1 for each category. A column that has gaps gets one more entry, which marks them.

    Attributes:
        columns: those that the model takes.
        targets: the names of those that it predicts.
        identifiers: the names of those that were left out since they only name a row.

    >>> frame = pd.DataFrame({"heat": [1.0, None, 3.0], "line": ["a", "b", "a"]})
    >>> schema, notes = Schema.inferred(frame)
    >>> schema.feature_names
    ['heat', 'heat is missing', 'line = a', 'line = b']
    >>> schema.encode(frame)[1]
    array([2., 1., 0., 1.], dtype=float32)
    """

    columns: tuple[Column, ...]
    targets: tuple[str, ...] = ()
    identifiers: tuple[str, ...] = ()

    @classmethod
    def inferred(
        cls,
        frame: pd.DataFrame,
        targets: Sequence[str] = (),
        categorical: Collection[str] = (),
        drop: Collection[str] = (),
    ) -> tuple["Schema", list[str]]:
        """The schema of a training table, and a note on each column that is left out or filled."""
        targets, categorical, drop = (
            [str(column.name) for column in select(frame, names)]
            for names in (targets, categorical, drop)
        )
        columns, identifiers, notes = [], [], []
        for column in select(frame, [name for name in frame if str(name) not in {*targets, *drop}]):
            name = str(column.name)
            found = _column(column, name in categorical)
            if isinstance(found, str):
                notes.append(f"Left out the column {name!r}: {found}.")
                identifiers += [name] * (found == _NAMES_ROWS)
                continue
            columns.append(found)
            if found.has_gaps and found.categories is None:
                notes.append(f"Missing values of {name!r} count as its median, {found.fill:g}.")
        if not columns:
            raise ValueError(" ".join(["The table has no column to learn from.", *notes]))
        return cls(tuple(columns), tuple(targets), tuple(identifiers)), notes

    @classmethod
    def of_model(cls, model: Any) -> "Schema | None":
        """The schema that a model records, if it was trained on a table."""
        saved = record.read_entry(record.metadata_of(model), _KEY, _FORMAT)
        if saved is None:
            return None
        columns = (
            Column(**{**column, "categories": column["categories"] and tuple(column["categories"])})
            for column in saved["columns"]
        )
        return cls(tuple(columns), tuple(saved["targets"]), tuple(saved["identifiers"]))

    def to_metadata(self) -> dict[str, Any]:
        return {_KEY: {"format": _FORMAT, **dataclasses.asdict(self)}}

    def encode(self, frame: pd.DataFrame) -> np.ndarray:
        """The model's float32 inputs for these rows. Columns that it does not take are ignored."""
        return self.features(self.matrix(frame), np)

    def matrix(self, frame: pd.DataFrame) -> np.ndarray:
        """One float32 for each cell, as a served file takes them. See `Column.values`."""
        found = select(frame, [column.name for column in self.columns])
        values = np.empty((len(frame), len(found)), np.float32)
        for index, (column, given) in enumerate(zip(self.columns, found, strict=True)):
            values[:, index] = column.values(given)
        return values

    def features(self, matrix: Tensor, library: Any) -> Tensor:
        """The model's inputs from a `matrix`, exactly. `library` is NumPy or `keras.ops`."""
        sources, fills, codes = self._layout
        values = library.take(matrix, sources, axis=1)
        values = library.where(library.isnan(values), fills, values)
        # A category's entry is 1 or 0, and a number's stays as it is.
        marks = library.where(library.equal(values, codes), np.float32(1), np.float32(0))
        return library.where(np.isnan(codes), values, marks)

    def in_target_order(self, columns: list[pd.Series]) -> list[pd.Series]:
        """Columns of targets in the order of the model's outputs, as far as their names show it."""
        wanted, given = list(map(_loosely, self.targets)), [_loosely(c.name) for c in columns]
        if sorted(wanted) == sorted(given):
            return [columns[given.index(name)] for name in wanted]
        if any(name in wanted and wanted.index(name) != place for place, name in enumerate(given)):
            raise ValueError(
                f"The model predicts {list(self.targets)}, but the targets are "
                f"{[c.name for c in columns]}."
            )
        return columns

    def row_of(self, features: np.ndarray) -> list[Any]:
        """The row behind one input of the model, with `None` for a missing value."""
        row: list[Any] = [None] * len(self.columns)
        for value, (source, code, _) in zip(features, self._entries, strict=True):
            names: Any = self.columns[source].categories
            if code is None or value:
                row[source] = (
                    float(str(value)) if code is None else None if code == _GAP else names[code]
                )
        return row

    def by_column(self, tolerance: np.ndarray) -> list[float]:
        """Those of the input's entries as one for each column. A category's is 0."""
        places = (self.numeric.get(column.name) for column in self.columns)
        return [0.0 if place is None else float(tolerance[place]) for place in places]

    @property
    def feature_names(self) -> list[str]:
        """The meaning of each entry of the model's input."""
        return [name for *_, name in self._entries]

    @functools.cached_property
    def numeric(self) -> dict[str, int]:
        """For each column of numbers, its place in the model's input."""
        return {name: i for i, (_, code, name) in enumerate(self._entries) if code is None}

    @property
    def text_columns(self) -> list[str]:
        """Those whose cells must be read as they are written."""
        return [column.name for column in self.columns if column.categories is not None]

    @functools.cached_property
    def _entries(self) -> list[tuple[int, float | None, str]]:
        """For each entry: its column, the value that it marks unless it is a number, its name."""
        entries: list[tuple[int, float | None, str]] = []
        for index, column in enumerate(self.columns):
            if column.categories is None:
                entries.append((index, None, column.name))
            for code, name in enumerate(column.categories or ()):
                entries.append((index, code, f"{column.name} = {name}"))
            if column.has_gaps:
                entries.append((index, _GAP, f"{column.name} is missing"))
        return entries

    @functools.cached_property
    def _layout(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        sources, codes, _ = zip(*self._entries, strict=True)
        fills = [
            self.columns[source].fill if code is None else _GAP
            for source, code in zip(sources, codes, strict=True)
        ]
        return np.array(sources, np.int32), np.array(fills, "f4"), np.array(codes, "f4")


def select(frame: pd.DataFrame, names: Collection[Any]) -> list[pd.Series]:
    """The columns of these names. Case and spacing may differ, where that leaves no doubt."""
    places: dict[tuple[bool, str], list[int]] = {}
    for place, name in enumerate(frame.columns):
        for key in ((True, str(name)), (False, _loosely(name))):
            places.setdefault(key, []).append(place)
    found = [places.get((True, str(n))) or places.get((False, _loosely(n)), []) for n in names]
    for name, matches in zip(names, found, strict=True):
        if len(matches) != 1:
            problem = "several columns" if matches else "no column"
            raise ValueError(
                f"The table has {problem} named {name!r}. Its columns are "
                f"{shortened(list(map(str, frame.columns)))}."
            )
    return [frame.iloc[:, place] for (place,) in found]


def has(frame: pd.DataFrame, names: Collection[str]) -> bool:
    """Whether the table has all of these columns."""
    return set(map(_loosely, names)) <= set(map(_loosely, frame.columns))


def numbered(column: pd.Series, known: Sequence[str], subject: str) -> np.ndarray:
    """The place of each cell among the known names, or NaN. `subject` starts the error.

    As for columns, case and spacing may differ where that leaves no doubt.
    """
    codes, names = cells.categories(column)
    places = {cells.name_of(name): place for place, name in enumerate(known)}
    loose = collections.Counter(map(_loosely, places))
    alike = {_loosely(name): place for name, place in places.items() if loose[_loosely(name)] == 1}
    places = {name: alike[_loosely(name)] for name in names if _loosely(name) in alike} | places
    if unknown := [name for name in names if name not in places]:
        raise ValueError(
            f"{subject} {unknown[0]!r} in {cells.place(column, codes == names.index(unknown[0]))}, "
            f"which the model does not know. It knows {shortened(known)}."
        )
    return np.array([*(places[name] for name in names), np.nan])[codes]


def shortened(names: Sequence[str]) -> str:
    return f"{list(names[:40])}" + (f" and {len(names) - 40} more" if len(names) > 40 else "")


def _loosely(name: Any) -> str:
    return re.sub(r"[\s_]+", " ", unicodedata.normalize("NFKC", str(name))).strip().casefold()


def _column(column: pd.Series, is_categorical: bool) -> Column | str:
    """What the model takes of a column, or why it is left out."""
    name = str(column.name)
    if not is_categorical and cells.is_date(column):
        return "it holds dates or times. Turn them into numbers if they matter"
    if not is_categorical and cells.is_numeric(column):
        values = cells.numbers(column)
        known = values[~np.isnan(values)]
        if len(known) == 0 or (len(known) == len(values) and np.ptp(known) == 0):
            return "it never varies"
        if _is_identifier(name, known):
            return _NAMES_ROWS
        return Column(name, None, float(np.float32(np.median(known))), len(known) < len(values))
    codes, names = cells.categories(column)
    if len(np.unique(codes)) < 2:
        return "it never varies"
    many = len(names) > min(_MOST_CATEGORIES, max(_FEWEST_ROWS_TO_JUDGE, len(codes) / 5))
    if many and not is_categorical:
        distinct = len(names) == (codes >= 0).sum()
        return _NAMES_ROWS if distinct else f"it is free text, with {len(names)} different values"
    if len(names) > 50 * _MOST_CATEGORIES:
        raise ValueError(
            f"Column {name!r} is past the limit of {50 * _MOST_CATEGORIES:,} categories."
        )
    return Column(
        name, tuple(sorted(names, key=labels.natural_order)), 0.0, bool((codes < 0).any())
    )


def _is_identifier(name: str, values: np.ndarray) -> bool:
    """Whole numbers that count the rows, or that mostly differ under a name such as `id`."""
    if (values % 1 != 0).any():
        return False
    named = _IDENTIFIER.fullmatch(re.sub(r"([a-z])([A-Z])", r"\1 \2", name).lower())
    counts_rows = len(values) >= _FEWEST_ROWS_TO_JUDGE and (np.diff(values) == 1).all()
    return bool(counts_rows or (named and 2 * len(np.unique(values)) > len(values)))
