"""What a model records of its training data, to recognise that data and to check the scale."""

import dataclasses
import hashlib
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from deel_style_lip.data import batches, rows
from deel_style_lip.data.statistics import Profile

TRAINED_ON_THESE = (
    "This is the training data of the model, so these figures say little about new data."
)
_KEY = "training_data"
_FORMAT = 1
_DIGESTED_VALUES = 1024  # of each sample, at least
_MARGIN = 0.25  # a value is outside the range if it is this share of its width beyond it
_MOST_OUTSIDE = 0.05  # the share of the values
_MOST_RATIO = 5  # between the mean magnitudes of two sets of samples at one scale
_FEWEST_FOR_A_MEAN = 100  # values


class Digest:
    """The SHA-256 of a model's float32 inputs, whatever their shape and batch size."""

    def __init__(self) -> None:
        self._hash = hashlib.sha256()

    def add(self, inputs: np.ndarray) -> np.ndarray:
        """Returns the batch, so that this can sit in a stream."""
        flat = inputs.reshape(len(inputs), -1)
        self._hash.update(flat[:, :: max(1, flat.shape[1] // _DIGESTED_VALUES)].tobytes())
        return inputs

    def __str__(self) -> str:
        return self._hash.hexdigest()


@dataclasses.dataclass(frozen=True)
class TrainingData:
    """The record, in the units of the model's input.

    Attributes:
        low, high: the least and the greatest value.
        magnitude: the mean absolute value, or `None` if that is not known.
        sha256: see `Digest`.
    """

    low: float
    high: float
    magnitude: float | None = None
    sha256: str | None = None

    @classmethod
    def of(cls, x: rows.Rows) -> "TrainingData":
        """Reads all the samples, and refuses any that float32 cannot hold."""
        digest = Digest()
        profile = Profile.of(map(digest.add, _finite(rows.chunks(x))), x.shape)
        return cls(profile.low, profile.high, float(np.abs(profile.drawn).mean()), str(digest))

    @classmethod
    def from_metadata(cls, metadata: dict[str, Any]) -> "TrainingData | None":
        saved = read_entry(metadata, _KEY, _FORMAT)
        return saved and cls(saved["low"], saved["high"], saved["magnitude"], saved["sha256"])

    def to_metadata(self) -> dict[str, Any]:
        return {_KEY: {"format": _FORMAT, **dataclasses.asdict(self)}}

    def is_like(self, inputs: Profile) -> bool:
        """Whether these inputs seem to be at the same scale. A few outliers do not count."""
        margin = _MARGIN * (self.high - self.low)
        outside = (inputs.drawn < self.low - margin) | (inputs.drawn > self.high + margin)
        if outside.mean() > _MOST_OUTSIDE:
            return False
        if not self.magnitude:
            return inputs.high < self.high + 40 * margin
        ratio = float(np.abs(inputs.drawn).mean()) / self.magnitude
        return inputs.drawn.size < _FEWEST_FOR_A_MEAN or 1 / _MOST_RATIO < ratio < _MOST_RATIO


def metadata_of(model: Any) -> dict[str, Any]:
    """Only this package's models have any."""
    metadata = getattr(model, "metadata", None)
    return metadata if isinstance(metadata, dict) else {}


def read_entry(metadata: dict[str, Any], key: str, newest_format: int) -> Any:
    """One of this package's entries in a model's metadata, or `None`."""
    saved = metadata.get(key)
    if not isinstance(saved, dict) or "format" not in saved:
        return None
    if saved["format"] != newest_format:
        raise ValueError("The model was saved by a newer deel_style_lip. Upgrade to read it.")
    return saved


def _finite(chunks: Iterable[np.ndarray]) -> Iterator[np.ndarray]:
    done = 0
    for chunk in chunks:
        yield batches.finite(chunk, "float32", done)
        done += len(chunk)
