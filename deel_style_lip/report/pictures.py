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
    return {"png": _encoded(values)}


def of_classes(classes: np.ndarray) -> str:
    """A map of class numbers, in colours. Class 0 is dark."""
    import matplotlib  # slow to import

    colours = np.array([(0.15, 0.15, 0.18), *matplotlib.colormaps["tab20"].colors])  # type: ignore[attr-defined]
    return _encoded(
        colours[np.where(classes, (2 * classes - 2 + (classes > 10)) % 20 + 1, 0)], True
    )


def of_radii(radii: np.ndarray, right: np.ndarray, largest: float) -> str:
    """A map of radii, from black to white. Wrong pixels are red."""
    greys = (radii / (largest or 1))[..., None] * np.ones(3)
    return _encoded(np.where(right[..., None], greys, (0.85, 0.1, 0.1)), True)


def _encoded(values: np.ndarray, is_map: bool = False) -> str:
    """A PNG of values from 0 to 1. A map of one axis is a strip, and a volume is cut in half."""
    if is_map:
        values = values[None] if values.ndim == 2 else values
        while values.ndim > 3:
            values = values[len(values) // 2]
    image = Image.fromarray(np.round(255 * values.clip(0, 1)).astype(np.uint8))
    resampling = Image.Resampling.NEAREST if is_map else Image.Resampling.BICUBIC
    image.thumbnail((_LONGEST_SIDE, _LONGEST_SIDE), resampling)
    encoded = io.BytesIO()
    image.save(encoded, "png")
    return base64.b64encode(encoded.getvalue()).decode()
