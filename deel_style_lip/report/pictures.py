"""An input as something to look at: a small PNG, or a row of values to draw as a line."""

import base64
import io
from typing import Any

import numpy as np
from PIL import Image

_LONGEST_SIDE = 128
_NARROWEST = 5  # an array that is thinner than this is a signal with channels
_MOST_VALUES = 256


def picture(sample: np.ndarray, extent: tuple[float, float]) -> dict[str, Any]:
    """`extent` is the range of all the data, which becomes black to white."""
    low, high = map(float, extent)
    values = np.squeeze((sample.astype(np.float64) - low) / (high - low or 1))
    if values.ndim == 3 and values.shape[0] == 3 != values.shape[-1]:
        values = np.moveaxis(values, 0, -1)
    while values.ndim > 2 and not (values.ndim == 3 and values.shape[-1] == 3):
        values = values.mean(axis=int(np.argmin(values.shape)))
    if values.ndim < 2 or min(values.shape[:2]) < _NARROWEST:
        line = np.ravel(values, order="F")  # one channel after another
        return {"values": line[:: -(-len(line) // _MOST_VALUES)].round(3).tolist()}
    image = Image.fromarray(np.round(255 * values.clip(0, 1)).astype(np.uint8))
    image.thumbnail((_LONGEST_SIDE, _LONGEST_SIDE))
    encoded = io.BytesIO()
    image.save(encoded, "png")
    return {"png": base64.b64encode(encoded.getvalue()).decode()}
