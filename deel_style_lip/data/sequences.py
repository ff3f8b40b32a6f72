"""Sequences of unequal length, which a recipe pads to one."""

import dataclasses
from typing import Any

import numpy as np

from deel_style_lip.data import batches, record

_KEY, _FORMAT = "padding", 1
_MOST_PADDED = 2**30  # values


@dataclasses.dataclass(frozen=True)
class Padding:
    """A short sequence gets steps in front that hold `fill`, which the model centres to about 0.

    They are ordinary inputs and no mask, so a radius also covers changes to them.

    Attributes:
        length: that of the longest sequence in training.
        fill: the mean of each channel there.
    """

    length: int
    fill: tuple[float, ...]

    @classmethod
    def of(cls, sequences: Any) -> "Padding":
        steps = np.concatenate(_as_arrays(sequences))
        return cls(max(map(len, sequences)), tuple(steps.mean(axis=0, dtype=np.float64).tolist()))

    @classmethod
    def of_model(cls, model: Any) -> "Padding | None":
        saved = record.read_entry(record.metadata_of(model), _KEY, _FORMAT)
        return saved and cls(saved["length"], tuple(saved["fill"]))

    def to_metadata(self) -> dict[str, Any]:
        return {_KEY: {"format": _FORMAT, **dataclasses.asdict(self)}}

    def is_needed(self, x: Any) -> bool:
        """Whether these are sequences, of which some have another length."""
        is_held = isinstance(x, list | tuple) or (hasattr(x, "__array__") and len(x.shape) > 0)
        return (
            is_held
            and len(x) > 0
            and (are_unequal(x) or np.shape(x[0])[:1] not in ((), (self.length,)))
        )

    def padded(self, sequences: Any) -> np.ndarray:
        arrays, shape = _as_arrays(sequences), (len(sequences), self.length, len(self.fill))
        if np.prod(shape, dtype=float) > _MOST_PADDED:
            raise ValueError(f"Padding to {shape} is past the limit of {_MOST_PADDED:,} values.")
        x = np.full(shape, self.fill, np.float32)
        for index, (row, steps) in enumerate(zip(x, arrays, strict=True)):
            if len(steps) > self.length or steps.shape[1] != len(self.fill):
                raise ValueError(
                    f"The model takes up to {self.length} steps of {len(self.fill)} "
                    f"channel(s), but sequence {index} has the shape {steps.shape}."
                )
            row[-len(steps) :] = steps
        return x


def are_unequal(x: Any) -> bool:
    """Whether this is a list of sequences that differ in their length."""
    is_list = isinstance(x, list | tuple) or (
        isinstance(x, np.ndarray) and x.dtype == object and x.ndim == 1
    )
    return (
        is_list
        and all(hasattr(part, "__len__") and not isinstance(part, str) for part in x)
        and len(set(map(len, x))) > 1
    )


def _as_arrays(sequences: Any) -> list[np.ndarray]:
    """Each of shape (steps, channels)."""
    arrays = [batches.real(np.asarray(sequence)) for sequence in sequences]
    arrays = [steps[:, None] if steps.ndim == 1 else steps for steps in arrays]
    for index, steps in enumerate(arrays):
        if steps.ndim != 2 or not steps.size or steps.shape[1] != arrays[0].shape[1]:
            raise ValueError(
                f"Each sequence needs the shape (steps, channels), with the same channels, but "
                f"number {index} has {steps.shape} and the first {arrays[0].shape}."
            )
    return arrays
