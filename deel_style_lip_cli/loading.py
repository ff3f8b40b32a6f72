"""Opens the model file that a command names."""

import warnings
from pathlib import Path
from typing import Any

import keras

import deel_style_lip as lip
from deel_style_lip.data import record


def load(path: Path) -> tuple[keras.Model, dict[str, Any]]:
    """The model and its metadata."""
    try:
        with warnings.catch_warnings(action="ignore"):  # Keras's are about the optimizer's state
            model = lip.load_model(path)  # with its loss, which tells what the outputs are
    except ValueError:
        model = lip.load_model(path, compile=False)  # a user's own loss or metric is not at hand
    return model, record.metadata_of(model)
