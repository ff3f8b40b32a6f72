"""Loads a saved model in a new process, predicts, and takes one more training step."""

import sys
from pathlib import Path

import keras
import numpy as np

import deel_style_lip  # noqa: F401  (registers the classes)

folder = Path(sys.argv[1])
x, y = np.load(folder / "data.npz").values()
model = keras.models.load_model(folder / "model.keras")
clone = keras.models.clone_model(model)
clone.load_weights(folder / "model.weights.h5")
before = model(x)
model.train_on_batch(x, y)
np.savez(folder / "results.npz", before=before, clone=clone(x), after=model(x))
