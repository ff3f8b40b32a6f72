"""A pandas frame as the examples of a recipe."""

import dataclasses
from collections.abc import Collection, Sequence
from typing import Any

import numpy as np
import pandas as pd

from deel_style_lip.data import cells, inputs, labels, schema, statistics, targets, tolerances
from deel_style_lip.data.rows import Rows
from deel_style_lip.data.schema import Schema
from deel_style_lip.recipes.examples import Examples

_MOST_WITHOUT_DOUBT = 20  # whole numbers that count as classes unasked


def examples_of(
    frame: pd.DataFrame,
    y: Any,
    task: str | None,
    categorical: Collection[str] = (),
    drop: Collection[str] = (),
) -> tuple[Examples, list[str]]:
    """The rows that have a target, and notes on what was done to the table.

    Args:
        frame, y, task, categorical, drop: as for `recipes.train`.
    """
    categorical, drop = ([v] if isinstance(v, str) else list(v) for v in (categorical, drop))
    names = inputs.column_names(frame, y)
    columns = _columns_of(frame, y) if names is None else schema.select(frame, names)
    # A target that is passed apart from the frame, and is still in it, must not be learned from.
    names = [
        str(c.name)
        for c in columns
        if names or (c.name is not None and schema.has(frame, [str(c.name)]))
    ]
    task = task or _task_of(columns)
    values, classes = _targets(columns, task)
    known = ~np.isnan(values).any(axis=1)
    if known.sum() < 2:
        raise ValueError("A recipe needs two rows or more that have a target.")
    table, notes = Schema.inferred(frame[known], names, categorical, drop)
    notes += [f"Left out {(~known).sum()} row(s) that have no target."] * (not known.all())
    x, values = Rows.of(table.encode(frame[known])), values[known]
    examples = Examples.of(x, values, len(classes or []) if task == "classes" else None, None, task)
    return dataclasses.replace(examples, table=table, names=classes), notes


def read_like(examples: Examples, frame: pd.DataFrame, y: Any) -> Examples:
    """A further table, read as the first was."""
    assert examples.table is not None
    y = examples.table.targets if y is None else y
    names = inputs.column_names(frame, y)
    columns = _columns_of(frame, y) if names is None else schema.select(frame, names)
    columns = examples.table.in_target_order(columns)
    if examples.task == "classes" and len(columns) == 1:
        values = schema.numbered(columns[0], examples.names or [], "The labels hold")[:, None]
    else:
        values, _ = _targets(columns, examples.task)
    known = ~np.isnan(values).any(axis=1)
    return examples.like(examples.table.encode(frame[known]), values[known], None)


def tolerance_of(examples: Examples, given: Any) -> np.ndarray:
    """The user's tolerances. A column that they do not name gets a tenth of its spread."""
    tenths = statistics.deviations(examples.x) / 10
    defaults = np.array([float(f"{value:.2g}") for value in tenths])
    if examples.table is None:
        return tolerances.checked(defaults, tenths.shape)
    if not examples.table.numeric:
        raise ValueError("The table has only categories, which never move, so no radius applies.")
    given = given.to_dict() if isinstance(given, pd.Series) else {} if given is None else given
    return tolerances.checked(tolerances.for_table(given, defaults, examples.table), tenths.shape)


def _columns_of(frame: pd.DataFrame, y: Any) -> list[pd.Series]:
    if y is None or np.ndim(y) not in (1, 2) or len(y) != len(frame):
        raise ValueError(
            "A table needs a target: the name of a column, or one value for each of its "
            f"{len(frame)} rows."
        )
    if isinstance(y, pd.DataFrame):
        return [y.iloc[:, place] for place in range(y.shape[1])]
    return (
        [y]
        if isinstance(y, pd.Series)
        else list(map(pd.Series, np.asarray(y).reshape(len(y), -1).T))
    )


def _task_of(columns: Sequence[pd.Series]) -> str:
    """Several columns of two values each are labels, and fractions are quantities."""
    counts = [len(cells.categories(column)[1]) for column in columns]
    if len(columns) > 1:
        return "labels" if max(counts) <= 2 else "regression"
    has_words = not cells.are_numbers(cells.categories(columns[0])[1]).all()
    if counts[0] <= (_MOST_WITHOUT_DOUBT if has_words else 2) or not cells.is_numeric(columns[0]):
        return "classes"
    if np.nansum(cells.numbers(columns[0]) % 1):
        return "regression"
    if counts[0] > _MOST_WITHOUT_DOUBT:
        raise ValueError(
            f"The target takes {counts[0]} whole numbers, which may be a quantity or classes. Pass "
            '`task="regression"` or `task="classes"` (--task in the command).'
        )
    return "classes"


def _targets(columns: Sequence[pd.Series], task: str) -> tuple[np.ndarray, list[str] | None]:
    """A row of numbers for each of the table's, with NaN for a missing one; and their names."""
    named = None if any(c.name is None for c in columns) else [str(c.name) for c in columns]
    if task == "regression":
        return np.stack(list(map(cells.numbers, columns)), axis=1), named
    if task == "labels":
        values = [targets.yes_or_no(c.to_numpy(object), (len(c),), None) for c in columns]
        return np.where(np.array(values) == targets.UNLABELLED, np.nan, values).T, named
    if task != "classes":
        raise ValueError(f"A table can be trained for classes, labels or regression, not {task}.")
    if len(columns) > 1:  # one-hot rows
        return labels.class_numbers(np.stack(columns, axis=1), len(columns))[:, None], named or [
            *map(str, range(len(columns)))
        ]
    classes = sorted(cells.categories(columns[0])[1], key=labels.natural_order)
    if len(classes) < 2:
        raise ValueError(f"Training needs two classes or more, but the target has {classes}.")
    return schema.numbered(columns[0], classes, "The target has")[:, None], classes
