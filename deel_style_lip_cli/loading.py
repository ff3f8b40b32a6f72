"""Opens the model file that a command names."""

import warnings
from pathlib import Path
from typing import Any

import keras

import deel_style_lip as lip
from deel_style_lip.data import csv_files, record


def load(path: Path) -> tuple[keras.Model, dict[str, Any]]:
    """The model and its metadata."""
    try:
        with warnings.catch_warnings(action="ignore"):  # Keras's are about the optimizer's state
            model = lip.load_model(path)  # with its loss, which tells what the outputs are
    except ValueError:
        model = lip.load_model(path, compile=False)  # a user's own loss or metric is not at hand
    return model, record.metadata_of(model)


def is_table(data: str, target: list[str] | None, **for_arrays: Any) -> bool:
    """Whether `--data` is a CSV file. The options for the other kind of data are refused."""
    if not csv_files.is_csv(data):
        if target:
            raise ValueError(f"{data}: --target names a column, but this is no .csv file.")
        return False
    if given := [name for name, value in for_arrays.items() if value]:
        raise ValueError(f"{data}: --{given[0].replace('_', '-')} is not for a table.")
    return True
